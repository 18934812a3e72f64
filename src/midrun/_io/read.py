"""Reading one array of a `Source`: whole, a slice, or in parts."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from midrun._array import dtypes, slices
from midrun._array.slices import Slice
from midrun._array.views import NumpyView, ShardView
from midrun._io.plan_read import PART
from midrun._io.source import Source


def parts(source: Source, name: str, array: int) -> Iterator[NDArray[Any]]:
    """Its elements in row-major order, in flat parts whose lengths depend on the shape alone."""
    everything = slices.whole(source.info(array).shape)
    count = math.prod(slices.extent(everything))
    if source.is_coarse(array):
        source.check_allocation([(array, None)])
    whole = source.lazy[array].get(everything) if count and source.is_coarse(array) else None
    for start in range(0, count, PART):
        for slice_ in slices.cover(everything, start, min(count, start + PART)):
            yield np.ravel(read_array(source, name, array, slice_) if whole is None else whole[slices.strided(slice_)])


def read_into(source: Source, name: str, array: int, view: ShardView) -> None:
    plan = source.plan_read()
    plan.add(name, array, [view], source.info(array).dtype)
    plan.run()


def read_array(source: Source, name: str, array: int, slice_: Slice | None = None) -> NDArray[Any]:
    info = source.info(array)
    source.check_allocation([(array, slice_)])
    out = np.empty(info.shape if slice_ is None else slices.extent(slice_), dtypes.to_numpy(info.dtype))
    read_into(source, name, array, NumpyView(out, slice_))
    return out


class Inspector(ShardView):
    """Tests what is read, and keeps none of it."""

    def __init__(self, test: Callable[[NDArray[Any]], bool] = lambda _: True, slice_: Slice | None = None) -> None:
        self.slice, self.raw, self.test, self.passed = slice_, None, test, True

    def put(self, index: slices.Index, values: NDArray[Any]) -> None:
        if self.passed and not self.test(values):
            self.passed = False


def holds_everywhere(source: Source, name: str, array: int, test: Callable[[NDArray[Any]], bool]) -> bool:
    """Apply `test` to a saved array one block at a time."""
    inspector = Inspector(test)
    read_into(source, name, array, inspector)
    return inspector.passed
