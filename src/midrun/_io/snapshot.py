"""A state laid out as packs."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from midrun import _threads
from midrun._array import dtypes, memory, slices
from midrun._array.info import ArrayInfo
from midrun._array.slices import Box, Cuts, Shape
from midrun._array.views import RawWindow, Window
from midrun._io import names
from midrun._io.formats.native import checksums
from midrun._io.formats.native.pack import header, piece_name
from midrun._io.tree import Saved, Value

PACK_BYTES = 256 << 20
PACK_PIECES = 20_000  # keeps a header within what safetensors readers accept
CHUNK = 2 << 20  # of a write: still in cache from being hashed

# Of an array that is spread over processes, this one has parts that others have too, or that none should have.
Holding = Literal["own", "replica", "sole"]


class Piece(Struct, gc=False):
    name: str
    array: int
    cell: int
    dtype: str
    shape: Shape
    box: Box | None
    size: int


class PackPlan:
    """The pieces of one pack, end to end. Their bytes are in the live windows, or in `image` once staged."""

    def __init__(self, members: list[tuple[Piece, Window]], sole: bool) -> None:
        self.sole = sole
        self.checksums: list[str] | None = None  # of each piece, if they were needed ahead of the write
        # Widest elements first, so that every piece is aligned with no gaps.
        alignment = {dtype: (n := dtypes.itemsize(dtype)) & -n for dtype in {piece.dtype for piece, _ in members}}
        if len(set(alignment.values())) > 1:
            members.sort(key=lambda member: -alignment[member[0].dtype])
        self.pieces = [piece for piece, _ in members]
        self.windows = [window for _, window in members]
        *self.offsets, self.size = itertools.accumulate((piece.size for piece in self.pieces), initial=0)
        self.image: memoryview | None = None

    def hasher(self) -> checksums.PieceHasher:
        return checksums.PieceHasher((piece.size, dtypes.itemsize(piece.dtype)) for piece in self.pieces)

    def header(self) -> bytes:
        return header((piece_name(each.name, each.box), each.dtype, each.shape, each.size) for each in self.pieces)

    @property
    def is_live(self) -> bool:
        return self.image is None and not all(type(window) is RawWindow for window in self.windows)

    def window(self, number: int) -> Window:
        """Of a piece, for another pack."""
        start = self.offsets[number]
        return self.windows[number] if self.image is None else RawWindow(self.image[start:][: self.pieces[number].size])

    def chunks(self, scratch: memory.Scratch, lead: int = 0) -> Iterator[tuple[int, int, memoryview]]:
        """The offset and size of each chunk, and page-aligned memory that starts with its bytes.

        Disks are faster with round offsets, so the cuts allow for the `lead` bytes that precede the data.
        """
        cuts = [0, *range(CHUNK - lead % CHUNK, self.size, CHUNK), self.size] if self.size else []
        for start, stop in itertools.pairwise(cuts):
            size = stop - start
            if self.image is not None:
                yield start, size, self.image[start:]
            else:
                buffer = scratch.get(memory.round_up(min(CHUNK, self.size)))
                self.export(start, buffer[:size])
                yield start, size, buffer

    def export(self, start: int, out: memoryview) -> None:
        """Copy the pack's data from `start` on, out of the live windows."""
        number, position, end = bisect_right(self.offsets, start) - 1, 0, len(out)
        skip = start - self.offsets[number]
        while position < end:
            piece, window = self.pieces[number], self.windows[number]
            stop = position + piece.size - skip
            if piece.size < memory.SMALL and not skip and stop <= end and window.raw is not None:
                out[position:stop] = window.raw
            elif piece.size:
                window.export(piece.dtype, piece.shape, skip, out[position:stop])
            number, position, skip = number + 1, stop, 0


class Packer:
    def __init__(self, packs: list[PackPlan], *, sole: bool = False) -> None:
        self._packs, self._sole = packs, sole
        self._members: list[tuple[Piece, Window]] = []
        self._size = 0

    def add(self, piece: Piece, window: Window) -> None:
        if self._size + piece.size > PACK_BYTES or len(self._members) == PACK_PIECES:
            self.seal()
        self._members.append((piece, window))
        self._size += piece.size

    def seal(self) -> None:
        if self._members:
            self._packs.append(PackPlan(self._members, self._sole))
        self._members, self._size = [], 0


class Snapshot:
    """What one process holds: the tree, and the pieces of its arrays."""

    def __init__(self) -> None:
        self.tree: Saved = Value(None)
        self.own: Saved | None = None
        self.names: list[str] = []
        self.arrays: list[ArrayInfo] = []
        self.grids: dict[int, Cuts] = {}  # of the arrays that are all here, but not in one piece
        self.spread: set[int] = set()  # the arrays that other processes have parts of
        self.vacant: list[int] = []  # of those, the ones that this process has no part of
        self.packs: list[PackPlan] = []
        self.tasks: list[Callable[[], object]] = []  # of objects that save themselves elsewhere
        self.optimizers: list[Any] = []  # torch's
        self.watched: list[tuple[str, Any]] = []  # the nodes that are, by name
        self.statics: dict[str, Any] = {}  # of pytrees, by name
        self.shardings: dict[Any, list[str]] = {}  # the names of the arrays that have each
        self.give_back: Callable[[], None] = lambda: None  # called once no live array is needed any more
        # Apart, so that packs which are sure to be written whole need no comparing and no second copy.
        self._packer, self._sole_packer = Packer(self.packs), Packer(self.packs, sole=True)
        self._checksums: dict[int, dict[Box | None, str]] | None = None

    def add(self, name: str, info: ArrayInfo, windows: Sequence[Window], holding: Holding = "own") -> int:
        """Add an array, given windows that do not overlap, and return its number. One's "own" they tile."""
        number, itemsize = len(self.arrays), dtypes.itemsize(info.dtype)
        self.names.append(name)
        self.arrays.append(info)
        packer = self._sole_packer if holding == "sole" else self._packer
        if holding != "own":
            self.spread.add(number)
            self.vacant += [] if windows else [number]
        if len(windows) == 1 and (windows[0].box is None or windows[0].box == slices.whole(info.shape)):
            size = math.prod(info.shape) * itemsize
            packer.add(Piece(name, number, 0, info.dtype, info.shape, None, size), windows[0])
            return number
        by_box = {window.box: window for window in windows if window.box is not None}
        cells: Iterator[tuple[int, Box]] = enumerate(by_box)
        if holding == "own":
            cuts = self.grids[number] = slices.grid(list(by_box))
            cells = slices.cells(info.shape, cuts, slices.whole(info.shape))
        for cell, box in cells:
            shape = slices.extent(box)
            packer.add(Piece(name, number, cell, info.dtype, shape, box, math.prod(shape) * itemsize), by_box[box])
        return number

    def seal(self) -> None:
        self._packer.seal()
        self._sole_packer.seal()

    def roots(self) -> dict[str, Saved]:
        return {"": self.tree} if self.own is None else {"": self.tree, names.OWN: self.own}

    def info(self, array: int) -> ArrayInfo:
        return self.arrays[array]

    def cuts(self, array: int) -> Cuts:
        return self.grids.get(array, ())

    def checksums(self, array: int) -> dict[Box | None, str]:
        """The checksums that this process's pieces of the array would be stored with."""
        if self._checksums is None:
            hash_packs(self.packs)
            self._checksums = {}
            for pack in self.packs:
                for piece, joined in zip(pack.pieces, pack.checksums or (), strict=True):
                    self._checksums.setdefault(piece.array, {})[piece.box] = joined
        return self._checksums.get(array, {})

    def repacked(self, forms: list[list[Piece]]) -> list[PackPlan]:
        """Packs in which each piece, in order, is replaced by its forms: mostly one, or none. Uses up the snapshot."""
        packs: list[PackPlan] = []
        packer, rest = Packer(packs), iter(forms)
        for pack in self.packs:
            wanted = list(itertools.islice(rest, len(pack.pieces)))
            if all(len(pieces) == 1 for pieces in wanted):
                pack.pieces = [piece for [piece] in wanted]
                packs.append(pack)
                continue
            for number, pieces in enumerate(wanted):
                for piece in pieces:
                    packer.add(piece, pack.window(number))
        packer.seal()
        return packs


def hash_packs(packs: list[PackPlan]) -> None:
    scratch = memory.Scratch()

    def one(plan: PackPlan) -> None:
        hasher = plan.hasher()
        for _, size, view in plan.chunks(scratch):
            hasher.feed(view[:size])
        plan.checksums = hasher.result()

    _threads.each(one, [plan for plan in packs if plan.checksums is None], min(_threads.cores(), 8))
