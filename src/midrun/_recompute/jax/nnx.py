"""Flax NNX in a region. Flax lets an object change only under the JAX trace that made it, and a region is another."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from midrun._introspect.kinds import is_a
from midrun._recompute import compat
from midrun._recompute.options import Options


def places(objects: list[Any]) -> list[tuple[Any, str]]:
    """Where they may hold arrays: each variable's value, and each module's other attributes."""
    found = []
    for obj in objects:
        if is_a(obj, "flax.nnx", "Variable"):
            found.append((obj, compat.nnx_value_attribute(obj)))
        else:
            found += [(obj, name) for name, value in vars(obj).items() if is_a(value, "jax", "Array")]
    return found


class Lender:
    """Made outside the region. Lends it those objects that may be changed out there."""

    def __init__(self, objects: list[Any]) -> None:
        self._states = [state for state in map(compat.nnx_trace_state, objects) if state.is_valid()]
        self._outside = compat.new_nnx_trace_state() if objects else None

    @contextmanager
    def lending(self, afterwards: list[Any]) -> Iterator[None]:
        """Within the region. By the end, `afterwards` has the objects that are there then, new ones included."""
        if self._outside is None:
            yield
            return
        inside = compat.new_nnx_trace_state()
        for state in self._states:
            compat.move_nnx_trace_state(state, inside)
        try:
            yield
        finally:
            for state in (*self._states, *map(compat.nnx_trace_state, afterwards)):
                if state.is_valid():
                    compat.move_nnx_trace_state(state, self._outside)


def recomputed_module(module: Any, run: Callable[..., Any], policy: Any) -> Any:
    """An alias of the module whose call is a region. In a parent, a wrapper would hide or rename its variables."""
    base: Any = type(module)
    return _alias(module, _subclass(base, run, policy))


def _alias(module: Any, kind: Any) -> Any:
    alias = object.__new__(kind)
    object.__setattr__(alias, "__dict__", vars(module))
    return alias


@functools.lru_cache(256)  # so that two models have equal graph definitions
def _subclass(base: Any, run: Callable[..., Any], policy: Any) -> Any:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return run(super(subclass, self).__call__, args, kwargs, Options(policy=policy))

    def reduce(self: Any, protocol: int) -> Any:
        return recomputed_module, (_alias(self, base), run, policy)

    names = {"__qualname__": base.__qualname__, "__module__": base.__module__}
    subclass = type(base)(base.__name__, (base,), {"__call__": call, "__reduce_ex__": reduce, **names})
    return subclass
