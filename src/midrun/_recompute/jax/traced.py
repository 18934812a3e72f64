"""A region within a JAX transformation, such as the step of Keras or torchax.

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
from midrun._recompute.reachable import Reachable

R = TypeVar("R")


class _Output(NamedTuple):
    """An array that the region has returned or left in some object."""

    array: Any
    replace: Callable[[Any], Any]


def run(fn: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
    roots = (fn, *args, *kwargs.values())
    before = Reachable(*roots)
    if any(not getattr(module, "built", True) for module in before.modules):
        return fn(*args, **kwargs)  # this call makes weights
    scope = compat.keras_stateless_scope() if compat.has_keras_3() else None
    from_outside = [getattr(holder, name) for holder, name in _holders(before)] + jax.tree.leaves((args, kwargs))
    from_outside += [*scope.state_mapping.values(), *scope.losses] if scope else []
    outer_ids = set(map(id, from_outside))
    leaves: list[Any] = []
    outputs: list[_Output] = []
    structure: Any = None

    def is_inner(array: Any) -> bool:
        return isinstance(array, jax.core.Tracer) and id(array) not in outer_ids

    def region() -> list[Any]:
        nonlocal structure
        result = fn(*args, **kwargs)
        leaves[:], structure = jax.tree.flatten(result)
        after = Reachable(*roots, result, *leaves)
        outputs[:] = [
            _Output(getattr(holder, name), partial(setattr, holder, name)) for holder, name in _holders(after)
        ]
        outputs.extend(_Output(leaf, partial(leaves.__setitem__, number)) for number, leaf in enumerate(leaves))
        outputs.extend(_keras_outputs(scope, after.modules, leaves) if compat.has_keras_3() else ())
        return [array for array, _ in outputs if is_inner(array)]

    program = jax.make_jaxpr(region)()
    if any(isinstance(getattr(each, "aval", None), jax.ref.AbstractRef) for each in program.jaxpr.constvars):
        raise RecomputeMismatch(
            "The region uses a JAX ref from outside it, which backward would read or update a second time. "
            "Read it before the region and pass in the value, and update it after."
        )
    results = iter(jax.checkpoint(partial(jax.core.eval_jaxpr, program.jaxpr, program.consts))())
    # Arrays from outside are put back too, since a mask from outside belongs on an output from within.
    for array, replace in outputs:
        if array is not None:
            replace(next(results) if is_inner(array) else array)
    return structure.unflatten(leaves)  # type: ignore[no-any-return]


def _holders(reachable: Reachable) -> list[tuple[Any, str]]:
    torchax = sys.modules.get("torchax")
    return reachable.jax_holders + ([(torchax.default_env().param, "prng")] if torchax else [])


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
