"""A region within a transformation of JAX's, as of Keras or torchax.

`jax.checkpoint` traces it once, so nothing is changed twice. But whatever it changes must leave it as a result.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax

from midrun._errors import RecomputeMismatch
from midrun._introspect.kinds import is_a
from midrun._introspect.private import private
from midrun._recompute.torch.reachable import Reach

R = TypeVar("R")

Exit = tuple[Any, Callable[[Any], Any]]  # an array that was made within, and what puts the one outside in its place


def run(fn: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
    roots = (fn, *args, *kwargs.values())
    reach = Reach(*roots)
    if any(not getattr(module, "built", True) for module in reach.modules):
        return fn(*args, **kwargs)  # this call makes weights
    scope = _keras_scope()
    known = [getattr(holder, name) for holder, name in _holders(reach)] + jax.tree.leaves((args, kwargs))
    known += [*scope.state_mapping.values(), *scope.losses] if scope else []
    leaves: list[Any] = []
    exits: list[tuple[Any, Callable[[Any], Any], bool]] = []
    structure: Any = None

    def region() -> list[Any]:
        nonlocal structure
        output = fn(*args, **kwargs)
        leaves[:], structure = jax.tree.flatten(output)
        after = Reach(*roots, output, *leaves)
        found: list[Exit] = [
            (getattr(holder, name), partial(setattr, holder, name)) for holder, name in _holders(after)
        ]
        found += [(leaf, partial(leaves.__setitem__, number)) for number, leaf in enumerate(leaves)]
        found += _of_keras(scope, after.modules, leaves)
        outer = set(map(id, known))
        exits[:] = [(array, put, isinstance(array, jax.core.Tracer) and id(array) not in outer) for array, put in found]
        return [array for array, _, is_inner in exits if is_inner]

    program = jax.make_jaxpr(region)()
    if any(isinstance(getattr(each, "aval", None), jax.ref.AbstractRef) for each in program.jaxpr.constvars):
        raise RecomputeMismatch(
            "The region uses a JAX ref from outside it, which backward would read or update a second time. "
            "Read it before the region and pass in the value, and update it after."
        )
    results = iter(jax.checkpoint(partial(jax.core.eval_jaxpr, program.jaxpr, program.consts))())
    # The others too: a mask from outside belongs on an output from within.
    for array, put, is_inner in exits:
        if array is not None:
            put(next(results) if is_inner else array)
    return structure.unflatten(leaves)  # type: ignore[no-any-return]


def _holders(reach: Reach) -> list[tuple[Any, str]]:
    torchax = sys.modules.get("torchax")
    return reach.holders + ([(torchax.default_env().param, "prng")] if torchax else [])


def _keras_scope() -> Any:
    """Where Keras keeps the variables' values during a step."""
    return (
        private("keras", "keras.src.backend.common.stateless_scope", "get_stateless_scope")() if _has_keras() else None
    )


def _has_keras() -> bool:
    return hasattr(sys.modules.get("keras"), "StatelessScope")  # Keras 2 has none


def _of_keras(scope: Any, layers: list[Any], leaves: list[Any]) -> list[Exit]:
    """Updates of variables, added losses, and the masks of the outputs."""
    if not _has_keras():
        return []
    masks = private("keras", "keras.src.backend.common", "masking")
    layers = [layer for layer in layers if is_a(layer, "keras", "Layer")]
    exits: list[Exit] = []
    if scope:
        exits += [(value, partial(scope.state_mapping.__setitem__, key)) for key, value in scope.state_mapping.items()]
    for losses in ([scope.losses] if scope else []) + [private("keras", layer, "_losses") for layer in layers]:
        for number, loss in enumerate(losses):
            exits.append((loss, partial(losses.__setitem__, number)))
            # A layer knows its own by their ids.
            owners = [ids for layer in layers if id(loss) in (ids := private("keras", layer, "_loss_ids"))]
            exits += [(loss, partial(_renumber, ids, id(loss), losses, number)) for ids in owners]
    for number, leaf in enumerate(leaves):
        if isinstance(leaf, jax.Array):
            exits.append((masks.get_keras_mask(leaf), partial(_set_mask, masks, leaves, number)))
    return exits


def _renumber(ids: set[int], old: int, losses: list[Any], number: int, _: Any) -> None:
    ids.discard(old)
    ids.add(id(losses[number]))


def _set_mask(masks: Any, leaves: list[Any], number: int, mask: Any) -> None:
    masks.set_keras_mask(leaves[number], mask)
