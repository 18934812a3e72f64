"""A `ShardView` is all that reads and writes see of a live array: memory, on any device, that holds a slice of it."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from midrun._array import dtypes, memory, slices
from midrun._array.slices import Index, Shape, Slice

_LAST_NUMBER = np.dtype(np.complex128).num


class ShardView:
    """Either it has `raw` bytes, or it implements `get` and `put`, which any thread may call.

    An `Index` counts from the start of the view, not of the whole array.
    """

    __slots__ = ("raw", "slice")

    slice: Slice | None  # None for the whole array
    raw: memoryview | None  # its bytes, if they lie in host memory in row-major order

    def get(self, index: Index, out: NDArray[Any]) -> None:
        """Copy those elements to `out`."""
        raise NotImplementedError

    def put(self, index: Index, values: NDArray[Any]) -> None:
        """Overwrite those elements."""
        raise NotImplementedError

    def pinner(self) -> "Pinner | None":
        """What makes staging memory fast for this view's device, if anything does."""
        return None

    def export(self, dtype: str, shape: Shape, start: int, out: memoryview) -> None:
        """Copy the view's row-major bytes from `start` on."""
        if self.raw is not None:
            memory.copy(out, self.raw[start : start + len(out)])
            return
        element = dtypes.to_numpy(dtype)
        first, lead = divmod(start, element.itemsize)
        count = -(-(lead + len(out)) // element.itemsize)
        # Only an element of an odd size, such as a string, is ever cut in two.
        exact = count * element.itemsize == len(out)
        flat = np.frombuffer(out, element) if exact else np.zeros(count, element)
        position = 0
        for slice_ in slices.cover(slices.whole(shape), first, first + count):
            size = math.prod(slices.extent(slice_))
            self.get(slices.index(slice_), flat[position : position + size].reshape(slices.extent(slice_)))
            position += size
        if not exact:
            out[:] = flat.view(np.uint8).data[lead : lead + len(out)]


def part(array: NDArray[Any], index: Index) -> NDArray[Any]:
    """`array[index]` as a view, even with no axes."""
    return array[index] if index else array


class Pinner:
    """Page-locks host memory, so that a device can copy to it directly."""

    def pin(self, address: int, size: int) -> None:
        raise NotImplementedError

    def unpin(self, address: int) -> None:
        raise NotImplementedError


class BytesView(ShardView):
    """Of bytes that have been copied to staging memory."""

    __slots__ = ()

    def __init__(self, raw: memoryview) -> None:
        self.slice, self.raw = None, raw


class NumpyView(ShardView):
    """A NumPy array."""

    __slots__ = ("array",)

    def __init__(self, array: NDArray[Any], slice_: Slice | None = None) -> None:
        self.array, self.slice = array, slice_
        self.raw = _bytes_of(array) if array.flags.c_contiguous else None

    def get(self, index: Index, out: NDArray[Any]) -> None:
        np.copyto(out, part(self.array, index))

    def put(self, index: Index, values: NDArray[Any]) -> None:
        np.copyto(part(self.array, index), values)


def _bytes_of(array: NDArray[Any]) -> memoryview:
    # The first is twice as fast, but only NumPy's own numbers have a buffer format, and no empty buffer can be cast.
    return array.data.cast("B") if array.dtype.num <= _LAST_NUMBER and array.size else array.ravel().view(np.uint8).data
