"""A read of many arrays into shard views, and arrays whose values come from a function."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from midrun._array import dtypes, slices
from midrun._array.info import ArrayInfo
from midrun._array.slices import Slice
from midrun._array.views import ShardView

Advance = Callable[[int], None]  # is told of each so many bytes that are done, on any thread

PART = 2 << 20  # the elements of an array that are in memory at a time, where it is read in parts


@dataclass(frozen=True)
class LazyArray:
    """An array in another tool's file, or one that is computed from others. `get` is given no empty slice."""

    info: ArrayInfo
    get: Callable[[Slice], NDArray[Any]]
    coarse: bool = False  # a part may cost as much as the whole


class ReadPlan:
    """Collects what is wanted, so that it can be checked before any view is written to.

    This one reads `LazyArray`s. midrun's own format extends it, to batch reads from its packs.
    """

    def __init__(self, lazy: Mapping[int, LazyArray]) -> None:
        self._lazy = lazy
        self._transfers: list[Callable[[Advance], None]] = []

    def add(self, name: str, array: int, views: Sequence[ShardView], dtype: str) -> None:
        """Plan to read an array into views whose elements are `dtype`. `name` is for errors."""
        self._transfers.append(partial(_transfer, self._lazy[array], views, dtype))

    def check_files(self) -> None:
        """Raise for the damage that can be found without reading, such as a missing or short file."""

    def run(self, advance: Advance = lambda count: None) -> None:
        for transfer in self._transfers:
            transfer(advance)


def convert(values: NDArray[Any], dtype: dtypes.DType) -> NDArray[Any]:
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        if np.can_cast(values.dtype, dtype, "unsafe"):
            return values.astype(dtype)
        # Some pairs of small types have no cast of their own.
        return values.astype(np.float64).astype(dtype)


def _transfer(array: LazyArray, views: Sequence[ShardView], dtype: str, advance: Advance) -> None:
    everything = slices.whole(array.info.shape)
    held = [(view, everything if view.slice is None else view.slice) for view in views]
    # For several shards, once.
    whole = array.get(everything) if array.coarse and len(held) > 1 and all(everything) else None
    for view, slice_ in held:
        count, inner = math.prod(slices.extent(slice_)), slices.whole(slices.extent(slice_))
        step = count if array.coarse else PART
        for start in range(0, count, step or 1):
            for some in slices.cover(inner, start, min(count, start + step)):
                wanted = tuple(axis[at.start : at.stop] for axis, at in zip(slice_, some, strict=True))
                values = array.get(wanted) if whole is None else whole[slices.strided(wanted)]
                view.put(slices.index(some), convert(values, dtypes.to_numpy(dtype)))
                advance(values.nbytes)
