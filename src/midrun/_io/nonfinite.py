"""Finding NaN and infinity in a pack's pieces, in the pass that hashes them, while each chunk is in the cache.

The bits of a float, less its sign, grow with its size, and infinity and then NaN come last. So the largest value of a
chunk as signed and as unsigned integers tells both, in any float type, with no temporary array.
"""

import itertools
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

FINITE, INFINITE, NAN = 0, 1, 2


class _Layout(NamedTuple):
    width: int  # in bytes; of each half of a complex number
    largest: int  # the bits of the largest finite value
    infinity: int | None


_FLOAT32, _FLOAT64 = _Layout(4, 0x7F7FFFFF, 0x7F800000), _Layout(8, (0x7FF << 52) - 1, 0x7FF << 52)
LAYOUTS = {
    "float32": _FLOAT32,
    "float64": _FLOAT64,
    "complex64": _FLOAT32,
    "complex128": _FLOAT64,
    "float16": _Layout(2, 0x7BFF, 0x7C00),
    "bfloat16": _Layout(2, 0x7F7F, 0x7F80),
    "float8_e5m2": _Layout(1, 0x7B, 0x7C),
    "float8_e4m3fn": _Layout(1, 0x7E, None),
}


class Scannable(Protocol):
    dtype: str
    size: int
    is_scanned: bool
    worst: int


class Scanner:
    """Sets `worst` on the pieces that are to be scanned. Chunks must be cut between elements."""

    def __init__(self, pieces: Sequence[Scannable], offsets: Sequence[int]) -> None:
        self._pieces, self._offsets = pieces, offsets
        # Neighbors of one type are looked at together, and one by one only if something is found.
        self._runs: list[tuple[int, int, _Layout]] = []
        position = 0
        for layout, run in itertools.groupby(pieces, lambda piece: piece.is_scanned and LAYOUTS.get(piece.dtype)):
            start, position = position, position + sum(piece.size for piece in run)
            self._runs += [(start, position, layout)] if layout else []
        self._stops = [stop for _, stop, _ in self._runs]

    def feed(self, start: int, chunk: memoryview) -> None:
        def worst(first: int, stop: int, layout: _Layout) -> int:
            return _worst(chunk[max(first - start, 0) : stop - start], layout)

        end = start + len(chunk)
        for first, stop, layout in self._runs[bisect_right(self._stops, start) : bisect_right(self._stops, end) + 1]:
            if first >= end or not worst(first, stop, layout):
                continue
            for row in range(bisect_right(self._offsets, max(first, start)) - 1, len(self._pieces)):
                if (offset := self._offsets[row]) >= min(stop, end):
                    break
                piece = self._pieces[row]
                piece.worst = max(piece.worst, worst(offset, offset + piece.size, layout))


def of_array(values: np.ndarray, dtype: str) -> int:
    """FINITE, INFINITE or NAN."""
    return _worst(np.ravel(values).view(np.uint8).data, LAYOUTS[dtype]) if dtype in LAYOUTS else FINITE


def _worst(data: memoryview, layout: _Layout) -> int:
    if not data:
        return FINITE
    positive, negative = (int(np.frombuffer(data, f"{kind}{layout.width}").max()) for kind in "iu")
    bits = max(positive, negative - (1 << 8 * layout.width - 1))
    return FINITE if bits <= layout.largest else INFINITE if bits == layout.infinity else NAN
