"""XXH3-128 over blocks that start anew with each piece."""

from collections.abc import Iterable, Iterator

import xxhash

# Small enough to be hashed while it is still in the processor's cache, and to make a slice cheap to read.
BLOCK = 1 << 20
DIGITS = 32

digest = xxhash.xxh3_128_hexdigest


def block_size(block: int, itemsize: int) -> int:
    """A block holds whole elements."""
    return max(itemsize, block - block % itemsize)


class PieceHasher:
    """Checksums pieces that lie end to end, from chunks that may be cut anywhere."""

    def __init__(self, pieces: Iterable[tuple[int, int]], block: int) -> None:
        """`pieces` gives the size and the element size of each."""
        self._digests: list[str] = []
        self._counts: list[int] = []
        self._sizes = self._blocks(pieces, block)
        self._left = next(self._sizes, 0)
        self._partial: xxhash.xxh3_128 | None = None

    def feed(self, chunk: memoryview) -> None:
        position, end = 0, len(chunk)
        while position < end:
            stop = position + self._left
            if self._partial is None and stop <= end:
                self._digests.append(digest(chunk[position:stop]))
            else:
                self._partial = self._partial or xxhash.xxh3_128()
                self._partial.update(chunk[position:stop])
                if stop > end:
                    self._left = stop - end
                    return
                self._digests.append(self._partial.hexdigest())
                self._partial = None
            position, self._left = stop, next(self._sizes, 0)

    def result(self) -> list[str]:
        """For each piece, the checksums of its blocks, joined."""
        joined, position = [], 0
        for count in self._counts:
            joined.append("".join(self._digests[position : position + count]))
            position += count
        return joined

    def _blocks(self, pieces: Iterable[tuple[int, int]], most: int) -> Iterator[int]:
        for size, itemsize in pieces:
            if 0 < size <= most:
                self._counts.append(1)
                yield size
                continue
            block = block_size(most, itemsize)
            self._counts.append(-(-size // block))
            yield from (min(block, size - start) for start in range(0, size, block))
