"""A region within a JAX transformation, such as a step of Flax, Keras or torchax.

The region becomes a `jax.checkpoint`. That traces it once, so nothing is changed twice. But an array that is made
within may leave only as a result, and these libraries leave arrays in variables, losses and masks. So each one is
returned from the traced function, and the result is put in its place.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax

from midrun._errors import RecomputeMismatch
from midrun._introspect.kinds import is_a
from midrun._recompute import compat
from midrun._recompute.jax import nnx, planned
from midrun._recompute.reachable import Reachable

R = TypeVar("R")


class _Output(NamedTuple):
    """An array that the region has returned or left in some object."""

    array: Any
    replace: Callable[[Any], Any]


def run(fn: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any], policy: Any) -> R:
    roots = (fn, *args, *kwargs.values())
    before = Reachable(*roots)
    if any(not getattr(module, "built", True) for module in before.modules):
        return fn(*args, **kwargs)  # this call makes weights
    decision = planned.Decision(policy) if policy is not None else planned.decide(fn, (args, kwargs))
    if decision.keeps:
        return fn(*args, **kwargs)
    lender = nnx.Lender(before.nnx_objects)
    scope = compat.keras_stateless_scope() if compat.has_keras_3() else None
    from_outside = jax.tree.leaves(([getattr(holder, name) for holder, name in _holders(before)], args, kwargs))
    from_outside += [*scope.state_mapping.values(), *scope.losses] if scope else []
    outer_ids = set(map(id, from_outside))
    leaves: list[Any] = []
    outputs: list[_Output] = []
    structure: Any = None

    def is_inner(array: Any) -> bool:
        return isinstance(array, jax.core.Tracer) and id(array) not in outer_ids

    def region() -> list[Any]:
        nonlocal structure
        with lender.lending(nnx_objects := list[Any]()):
            result = fn(*args, **kwargs)
            # An NNX object stays the same object, and its arrays are put back where they are.
            leaves[:], structure = jax.tree.flatten(result, _is_nnx)
            after = Reachable(*roots, result, *leaves)
            nnx_objects += after.nnx_objects
        outputs[:] = [output for holder, name in _holders(after) for output in _held(holder, name)]
        outputs.extend(_Output(leaf, partial(leaves.__setitem__, number)) for number, leaf in enumerate(leaves))
        outputs.extend(_keras_outputs(scope, after.modules, leaves) if compat.has_keras_3() else ())
        return [array for array, _ in outputs if is_inner(array)]

    program = jax.make_jaxpr(region)()
    if any(isinstance(getattr(each, "aval", None), jax.ref.AbstractRef) for each in program.jaxpr.constvars):
        raise RecomputeMismatch(
            "The region uses a JAX ref from outside it, which backward would read or update a second time. "
            "Read it before the region and pass in the value, and update it after."
        )
    decision.on_traced(program)
    results = iter(_checkpointed(program, decision.policy))
    # Arrays from outside are put back too, since a mask from outside belongs on an output from within.
    for array, replace in outputs:
        if array is not None:
            replace(next(results) if is_inner(array) else array)
    return structure.unflatten(leaves)  # type: ignore[no-any-return]


def _checkpointed(program: Any, policy: Any) -> Any:
    region = jax.checkpoint(partial(jax.core.eval_jaxpr, program.jaxpr, program.consts), policy=policy)
    if jax.default_backend() != "cpu":
        return region()
    # XLA's CPU compiler drops the barriers before it schedules, and then recomputes all regions at once. It cannot move
    # work out of a conditional. If nothing is being compiled, the condition is no tracer.
    condition = jax.lax.optimization_barrier(jax.numpy.bool_(True))
    return jax.lax.cond(condition, region, region) if isinstance(condition, jax.core.Tracer) else region()


def _is_nnx(obj: Any) -> bool:
    return is_a(obj, "flax.nnx", "Variable") or is_a(obj, "flax.nnx", "Pytree")


def _held(holder: Any, name: str) -> list[_Output]:
    """An attribute may hold a tree of arrays, as one that `sow` adds to does."""
    leaves, structure = jax.tree.flatten(getattr(holder, name))

    def replace(number: int, array: Any) -> None:
        if array is not leaves[number]:
            leaves[number] = array
            object.__setattr__(holder, name, structure.unflatten(leaves))

    return [_Output(leaf, partial(replace, number)) for number, leaf in enumerate(leaves)]


def _holders(reachable: Reachable) -> list[tuple[Any, str]]:
    torchax = sys.modules.get("torchax")
    return [
        *reachable.jax_holders,
        *nnx.places(reachable.nnx_objects),
        *([(torchax.default_env().param, "prng")] if torchax else []),
    ]


def _keras_outputs(scope: Any, layers: list[Any], leaves: list[Any]) -> list[_Output]:
    """Updates of variables, added losses, and the masks of the results."""
    layers = [layer for layer in layers if is_a(layer, "keras", "Layer")]
    updates = scope.state_mapping if scope else {}
    outputs = [_Output(value, partial(updates.__setitem__, key)) for key, value in updates.items()]
    for losses in ([scope.losses] if scope else []) + list(map(compat.keras_losses, layers)):
        for number, loss in enumerate(losses):
            outputs.append(_Output(loss, partial(losses.__setitem__, number)))
            owners = [ids for ids in map(compat.keras_loss_ids, layers) if id(loss) in ids]
            outputs += [_Output(loss, partial(_update_loss_id, ids, id(loss), losses, number)) for ids in owners]
    for number, leaf in enumerate(leaves):
        if isinstance(leaf, jax.Array):
            outputs.append(_Output(compat.keras_masking().get_keras_mask(leaf), partial(_set_mask, leaves, number)))
    return outputs


def _update_loss_id(ids: set[int], old: int, losses: list[Any], number: int, _: Any) -> None:
    ids.discard(old)
    ids.add(id(losses[number]))


def _set_mask(leaves: list[Any], number: int, mask: Any) -> None:
    compat.keras_masking().set_keras_mask(leaves[number], mask)
