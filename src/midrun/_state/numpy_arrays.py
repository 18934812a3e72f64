"""NumPy arrays and scalars as leaves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from midrun._array import dtypes
from midrun._array.info import ArrayInfo
from midrun._array.slices import Shape
from midrun._array.views import NumpyView, ShardView
from midrun._state.nodes import Array


class HostArray(Array):
    """`origin` is "numpy", "scalar" or "bytes". With no `obj`, a target that is yet to be made."""

    __slots__ = ("_origin", "_values")

    def __init__(self, obj: Any, dtype: str, shape: Shape, origin: str) -> None:
        self.obj, self.dtype, self.shape, self._origin = obj, dtype, shape, origin
        self.alias = None
        if isinstance(obj, np.ndarray) and obj.size:
            self.alias = (obj.ctypes.data, dtype, shape, obj.strides)

    @property
    def origin(self) -> str:
        return self._origin

    @property
    def in_place(self) -> bool:
        return isinstance(self.obj, np.ndarray) and self.obj.flags.writeable

    @property
    def repeats(self) -> tuple[int, ...]:
        if not self.in_place or 0 not in self.obj.strides or not self.obj.size:
            return ()
        return tuple(axis for axis, stride in enumerate(self.obj.strides) if stride == 0)

    def sources(self) -> Sequence[ShardView]:
        return [NumpyView(np.asarray(self.obj))]

    def like(self, dtype: str, shape: Shape) -> Array:
        return HostArray(None, dtype, shape, self._origin)

    def reshaped(self, dtype: str, shape: Shape) -> Array:
        return HostArray(None, dtype, shape, "numpy" if shape else self._origin)

    def open(self, saved: ArrayInfo, device: Any) -> Sequence[ShardView]:
        self._values: NDArray[Any] = (
            np.asarray(self.obj) if self.in_place else np.empty(self.shape, dtypes.to_numpy(self.dtype))
        )
        return [NumpyView(self._values)]

    def close(self, filled: Array) -> Any:
        if self.in_place:
            return self.obj
        if self._origin == "bytes":
            return self._values.tobytes()
        return self._values[()] if self._origin == "scalar" and not self.shape else self._values


def blank(saved: ArrayInfo) -> Array:
    """A NumPy target for any saved array."""
    origin = saved.origin if saved.origin in ("scalar", "bytes") else "numpy"
    return HostArray(None, saved.dtype, saved.shape, origin)
