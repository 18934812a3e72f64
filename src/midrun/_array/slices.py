"""Rectangular parts of an array, and the grid of pieces that an array is stored as."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

Shape = tuple[int, ...]
Box = tuple[range, ...]
Index = tuple[slice, ...]
# For each axis, the positions at which a new piece starts, 0 left out. Empty for an array in one piece.
Cuts = tuple[tuple[int, ...], ...]


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def extent(box: Box) -> Shape:
    return tuple(map(len, box))


def index(box: Box) -> Index:
    return tuple(slice(axis.start, axis.stop) for axis in box)


def strides(shape: Shape) -> Shape:
    """Row-major, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def strided(box: Box) -> tuple[Any, ...]:
    """An index that keeps the box's steps, and gives an array even with no axes."""
    return (*(slice(axis.start, axis.stop, axis.step) for axis in box), ...)


def grid(boxes: Sequence[Box]) -> Cuts:
    """The grid that these boxes tile."""
    cuts = tuple(tuple(sorted({axis.start for axis in axes} - {0})) for axes in zip(*boxes, strict=True))
    return cuts if any(cuts) else ()


def cell_count(cuts: Cuts) -> int:
    return math.prod(len(points) + 1 for points in cuts)


def cells(shape: Shape, cuts: Cuts, box: Box) -> Iterator[tuple[int, Box]]:
    """The number and box of each cell of the grid that lies within the bounds of `box`, in row-major order."""
    if not all(box):
        return
    axes = []
    for size, points, wanted in zip(shape, cuts or ((),) * len(shape), box, strict=True):
        numbers = range(bisect_right(points, wanted[0]), bisect_right(points, wanted[-1]) + 1)
        last = len(points)
        axes.append([(n, last + 1, range(points[n - 1] if n else 0, points[n] if n < last else size)) for n in numbers])
    for cell in itertools.product(*axes):
        number = 0
        for position, count, _ in cell:
            number = number * count + position
        yield number, tuple(axis for _, _, axis in cell)


def cover(box: Box, start: int, stop: int) -> Iterator[Box]:
    """The few boxes that together hold elements `start` to `stop` of `box`, in row-major order."""
    if start >= stop:
        return
    if not box:
        yield ()
        return
    rows, rest = box[0], box[1:]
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


def contains(box: Box, inner: Box) -> bool:
    return all(a.step == 1 and a.start <= b.start and b.stop <= a.stop for a, b in zip(box, inner, strict=True))


def overlap(solid: Box, other: Box) -> tuple[Index, Index] | None:
    """What two boxes share, as an index into each. `other` may have steps."""
    in_solid, in_other = [], []
    for a, b in zip(solid, other, strict=True):
        first = max(0, -((b.start - a.start) // b.step))
        shared = range(b.start + first * b.step, min(a.stop, b.stop), b.step)
        if not shared:
            return None
        in_solid.append(slice(shared.start - a.start, shared.stop - a.start, b.step))
        in_other.append(slice(first, first + len(shared)))
    return tuple(in_solid), tuple(in_other)
