"""Cutting the stream of an array's bytes into blocks, for libraries that are given an array one slice at a time."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from midrun._array import dtypes
from midrun._array.info import ArrayInfo
from midrun._array.slices import Shape

BLOCK_BYTES = 8 << 20


def block_shape(info: ArrayInfo) -> Shape:
    """Blocks of this shape are contiguous in row-major order, and of nearly equal sizes."""
    room, shape = max(1, BLOCK_BYTES // dtypes.itemsize(info.dtype)), list[int]()
    for length in (max(1, each) for each in reversed(info.shape)):
        count = math.ceil(length / room)
        shape.insert(0, math.ceil(length / count))
        room = room // length if count == 1 else 1
    return tuple(shape)


def blocks(info: ArrayInfo, parts: Iterator[memoryview]) -> Iterator[tuple[tuple[slice, ...], NDArray[Any]]]:
    """Each block of `block_shape`, with its place in the array."""
    axes = [
        [slice(start, min(start + step, length)) for start in range(0, length, step)]
        for length, step in zip(info.shape, block_shape(info), strict=True)
    ]
    part = memoryview(b"")
    for index in itertools.product(*axes):
        block = np.empty([axis.stop - axis.start for axis in index], dtypes.to_numpy(info.dtype))
        out = block.reshape(-1).view(np.uint8).data
        while out:
            part = part or next(parts)
            size = min(len(out), len(part))
            out[:size] = part[:size]
            out, part = out[size:], part[size:]
        yield index, block
