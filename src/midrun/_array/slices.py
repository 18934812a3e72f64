"""Rectangular parts of an array, and the grid of pieces that an array is stored as."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

Shape = tuple[int, ...]
Slice = tuple[range, ...]  # the positions along each axis
Index = tuple[slice, ...]
# For each axis, the positions at which a new piece starts, 0 left out. Empty for an array in one piece.
Cuts = tuple[tuple[int, ...], ...]


def whole(shape: Shape) -> Slice:
    return tuple(map(range, shape))


def extent(slice_: Slice) -> Shape:
    return tuple(map(len, slice_))


def index(slice_: Slice) -> Index:
    return tuple(slice(axis.start, axis.stop) for axis in slice_)


def strides(shape: Shape) -> Shape:
    """Row-major, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def strided(slice_: Slice) -> tuple[Any, ...]:
    """An index that keeps the slice's steps, and gives an array even with no axes."""
    return (*(slice(axis.start, axis.stop, axis.step) for axis in slice_), ...)


def grid(slices: Sequence[Slice]) -> Cuts:
    """The grid that these slices tile."""
    cuts = tuple(tuple(sorted({axis.start for axis in axes} - {0})) for axes in zip(*slices, strict=True))
    return cuts if any(cuts) else ()


def cell_count(cuts: Cuts) -> int:
    return math.prod(len(points) + 1 for points in cuts)


def cell_shape(shape: Shape, cuts: Cuts, cell: int) -> Shape:
    """Of the cell with this number."""
    sizes = []
    for size, points in reversed(list(zip(shape, cuts or ((),) * len(shape), strict=True))):
        cell, position = divmod(cell, len(points) + 1)
        edges = (0, *points, size)
        sizes.append(edges[position + 1] - edges[position])
    return tuple(reversed(sizes))


def cells(shape: Shape, cuts: Cuts, slice_: Slice) -> Iterator[tuple[int, Slice]]:
    """The number and slice of each cell of the grid that lies within the bounds of `slice_`, in row-major order."""
    if not all(slice_):
        return
    axes = []
    for size, points, wanted in zip(shape, cuts or ((),) * len(shape), slice_, strict=True):
        numbers = range(bisect_right(points, wanted[0]), bisect_right(points, wanted[-1]) + 1)
        last = len(points)
        axes.append([(n, last + 1, range(points[n - 1] if n else 0, points[n] if n < last else size)) for n in numbers])
    for cell in itertools.product(*axes):
        number = 0
        for position, count, _ in cell:
            number = number * count + position
        yield number, tuple(axis for _, _, axis in cell)


def cover(slice_: Slice, start: int, stop: int) -> Iterator[Slice]:
    """The few slices that together hold elements `start` to `stop` of `slice_`, in row-major order."""
    if start >= stop:
        return
    if not slice_:
        yield ()
        return
    rows, rest = slice_[0], slice_[1:]
    width = math.prod(extent(rest))
    while start < stop:
        row, column = divmod(start, width)
        if column == 0 and (count := (stop - start) // width):
            yield (rows[row : row + count], *rest)
            start += count * width
        else:
            end = min(width, column + stop - start)
            yield from ((rows[row : row + 1], *inner) for inner in cover(rest, column, end))
            start += end - column


def contains(slice_: Slice, inner: Slice) -> bool:
    return all(a.step == 1 and a.start <= b.start and b.stop <= a.stop for a, b in zip(slice_, inner, strict=True))


def overlap(solid: Slice, other: Slice) -> tuple[Index, Index] | None:
    """What two slices share, as an index into each. `other` may have steps."""
    in_solid, in_other = [], []
    for a, b in zip(solid, other, strict=True):
        first = max(0, -((b.start - a.start) // b.step))
        shared = range(b.start + first * b.step, min(a.stop, b.stop), b.step)
        if not shared:
            return None
        in_solid.append(slice(shared.start - a.start, shared.stop - a.start, b.step))
        in_other.append(slice(first, first + len(shared)))
    return tuple(in_solid), tuple(in_other)
