"""Python's and NumPy's RNG objects, and the standard library's `array.array`."""

import array
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from midrun._array import dtypes
from midrun._array.info import ArrayInfo
from midrun._array.slices import Shape
from midrun._array.views import NumpyView, ShardView
from midrun._introspect import rng
from midrun._state.adapters.adapter import Adapter
from midrun._state.nodes import RNG, Array, Group, Mode, Node
from midrun._state.walk import Handler, Unsupported, Walker, invariant


def rule(obj: Any) -> Handler | None:
    kinds = random.Random | np.random.RandomState | np.random.Generator | np.random.BitGenerator
    return _rng_node if isinstance(obj, kinds) else _array_node if type(obj) is array.array else None


def _rng_node(walker: Walker, obj: Any, name: str) -> Node:
    if (found := rng.handle(obj)) is None:
        raise Unsupported("is a SystemRandom, which has no state; use random.Random")
    inner = walker.inner(obj, state := found.get(), name)
    if "bit_generator" in state:
        assert isinstance(inner, Group)
        inner.children["bit_generator"] = invariant(state["bit_generator"], "Use the same kind of bit generator.")
    return RNG(obj, inner, found, Mode.OWNED)


def _array_node(walker: Walker, obj: "array.array[Any]", name: str) -> Node:
    if obj.typecode in "uw":
        raise Unsupported("is an array of characters; use a str")
    return _StandardArray(obj, np.dtype(obj.typecode).name, (len(obj),))


class _StandardArray(Array):
    """With no `obj`, a target that is yet to be made."""

    def __init__(self, obj: Any, dtype: str, shape: Shape) -> None:
        self.obj, self.dtype, self.shape = obj, dtype, shape
        self.alias = None if obj is None else id(obj)

    @property
    def origin(self) -> str:
        return "python"

    @property
    def in_place(self) -> bool:
        return self.obj is not None

    def sources(self) -> Sequence[ShardView]:
        return [NumpyView(np.array(self.obj))]  # a copy, since an array cannot grow while a view of it exists

    def like(self, dtype: str, shape: Shape) -> Array:
        return _StandardArray(None, dtype, shape)

    def reshaped(self, dtype: str, shape: Shape) -> Array | None:
        return self.like(dtype, shape) if len(shape) == 1 and dtypes.to_numpy(dtype).char in array.typecodes else None

    def open(self, saved: ArrayInfo, device: Any) -> Sequence[ShardView]:
        self._values = np.empty(self.shape, dtypes.to_numpy(self.dtype))
        return [NumpyView(self._values)]

    def close(self, filled: Array) -> Any:
        assert isinstance(filled, _StandardArray)
        made = array.array(self.obj.typecode if self.in_place else filled._values.dtype.char, filled._values.tobytes())
        if self.in_place:
            self.obj[:] = made
        return self.obj if self.in_place else made


ADAPTER = Adapter(rule=rule, blank=lambda saved: _StandardArray(None, saved.dtype, saved.shape))
