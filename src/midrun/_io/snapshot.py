"""What one rank has to save: its tree, and its arrays laid out as packs.

A *piece* is an array, or one slice of a sharded one. A *pack* is a file of pieces that lie end to end. A snapshot
copies nothing: it has views of the live arrays, until `staging.py` gives a pack an `image` of its bytes.
"""

import itertools
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from midrun import _threads
from midrun._array import dtypes, memory, slices
from midrun._array.info import ArrayInfo
from midrun._array.slices import Cuts, Shape, Slice
from midrun._array.views import BytesView, ShardView
from midrun._io import names, nonfinite
from midrun._io.formats.native import checksums
from midrun._io.formats.native.pack import header, piece_name
from midrun._io.tree import Saved, Value

PACK_BYTES = 256 << 20
PACK_PIECES = 20_000  # keeps a header within what safetensors readers accept
CHUNK = 2 << 20  # of a write: still in cache from being hashed

# Who else has an array. "local": this rank has all of it. Otherwise it is sharded over ranks, and this rank's shards
# are either "replicated" on others, or it is "sharded" with no copies.
Replication = Literal["local", "replicated", "sharded"]
Digests = dict[tuple[int, int], str]  # by a block's offset in its pack's data, and its size


class Export(NamedTuple):
    """Another tool will read an array straight from its pack. It is stored whole, with only other such arrays."""

    key: str  # in the pack's header
    is_one_file: bool  # whether they must all be in one pack, which rank 0 then writes
    is_ours: bool  # if it is sharded, whether this rank is the one to gather it


class Piece(Struct, gc=False):
    name: str
    array: int
    cell: int
    dtype: str
    shape: Shape
    slice: Slice | None
    size: int
    export: Export | None = None
    is_scanned: bool = False  # for NaN and infinity, whenever it is hashed
    worst: int = nonfinite.FINITE  # what that has found

    @property
    def key(self) -> str:
        return self.export.key if self.export else piece_name(self.name, self.slice)


class PackPlan:
    """The pieces of one pack, end to end. Their bytes are in the live views, or in `image` once staged."""

    def __init__(self, members: list[tuple[Piece, ShardView]], is_unique: bool) -> None:
        self.is_unique, self.block = is_unique, checksums.BLOCK
        self.checksums: list[str] | None = None  # of each piece, if they were needed ahead of the write
        # Widest elements first, so that every piece is aligned with no gaps.
        alignment = {dtype: (n := dtypes.itemsize(dtype)) & -n for dtype in {piece.dtype for piece, _ in members}}
        if len(set(alignment.values())) > 1:
            members.sort(key=lambda member: -alignment[member[0].dtype])
        self.pieces = [piece for piece, _ in members]
        self.views = [view for _, view in members]
        *self.offsets, self.size = itertools.accumulate((piece.size for piece in self.pieces), initial=0)
        self.image: memoryview | None = None
        self.digests: Digests = {}  # of the blocks of the image that staging has hashed

    def header(self) -> bytes:
        return header((each.key, each.dtype, each.shape, each.size) for each in self.pieces)

    @property
    def is_live(self) -> bool:
        return self.image is None and not all(type(view) is BytesView for view in self.views)

    def view(self, number: int) -> ShardView:
        """Of a piece, for another pack."""
        start = self.offsets[number]
        return self.views[number] if self.image is None else BytesView(self.image[start:][: self.pieces[number].size])

    def checksum_in_place(self, number: int, raw: memoryview) -> str:
        """Of a piece whose bytes these are."""
        start, size = self.offsets[number], checksums.block_size(self.block, dtypes.itemsize(self.pieces[number].dtype))
        blocks = ((at, raw[at : at + size]) for at in range(0, len(raw), size))
        return "".join(self.digests.get((start + at, len(block))) or checksums.digest(block) for at, block in blocks)

    def hashed_chunks(
        self, scratch: memory.Scratch, on_end: Callable[[list[str]], None], lead: int = 0, *, scan: bool = True
    ) -> Iterator[tuple[int, int, memoryview]]:
        """`_chunks`, each hashed and scanned on the way. `on_end` is given the checksums of each piece."""
        hasher = checksums.PieceHasher(((each.size, dtypes.itemsize(each.dtype)) for each in self.pieces), self.block)
        scanner = nonfinite.Scanner(self.pieces if scan and self.checksums is None else (), self.offsets)
        for start, size, chunk in self._chunks(scratch, lead):
            hasher.feed(chunk[:size])
            scanner.feed(start, chunk[:size])
            yield start, size, chunk
        on_end(hasher.result())

    def _chunks(self, scratch: memory.Scratch, lead: int) -> Iterator[tuple[int, int, memoryview]]:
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
        """Copy the pack's data from `start` on, out of the live views."""
        number, position, end = bisect_right(self.offsets, start) - 1, 0, len(out)
        skip = start - self.offsets[number]
        while position < end:
            piece, view = self.pieces[number], self.views[number]
            stop = position + piece.size - skip
            if piece.size < memory.SMALL and not skip and stop <= end and view.raw is not None:
                out[position:stop] = view.raw
            elif piece.size:
                view.export(piece.dtype, piece.shape, skip, out[position:stop])
            number, position, skip = number + 1, stop, 0


class Packer:
    def __init__(self, packs: list[PackPlan], *, is_unique: bool = False, is_for_exports: bool = False) -> None:
        self._packs, self._is_unique = packs, is_unique
        self._members: list[tuple[Piece, ShardView]] = []
        self._size = 0
        self._exports = None if is_for_exports else Packer(packs, is_unique=is_unique, is_for_exports=True)

    def add(self, piece: Piece, view: ShardView) -> None:
        if piece.export and self._exports:
            self._exports.add(piece, view)
            return
        is_full = self._size + piece.size > PACK_BYTES or len(self._members) == PACK_PIECES
        if is_full and not (piece.export and piece.export.is_one_file):
            self._end_pack()
        self._members.append((piece, view))
        self._size += piece.size

    def seal(self) -> None:
        if self._exports:
            self._exports.seal()
        self._end_pack()

    def _end_pack(self) -> None:
        if self._members:
            self._packs.append(PackPlan(self._members, self._is_unique))
        self._members, self._size = [], 0


class Snapshot:
    """What one process holds: the tree, and the pieces of its arrays."""

    def __init__(self) -> None:
        self.tree: Saved = Value(None)
        self.internal: Saved | None = None
        self.names: list[str] = []
        self.arrays: list[ArrayInfo] = []
        self.grids: dict[int, Cuts] = {}  # of the arrays that are all here, but not in one piece
        self.sharded: set[int] = set()  # the arrays that other processes have parts of
        self.no_local_shard: list[int] = []  # of those, the ones that this process has no part of
        self.on_first_rank: list[int] = []  # the arrays that rank 0 must write
        self.packs: list[PackPlan] = []
        # Two packers, so that packs which are sure to be written whole need no comparing and no second copy.
        self._packer, self._unique_packer = Packer(self.packs), Packer(self.packs, is_unique=True)
        self._checksums: dict[int, dict[Slice | None, str]] | None = None

    def add(
        self,
        name: str,
        info: ArrayInfo,
        views: Sequence[ShardView],
        replication: Replication = "local",
        export: Export | None = None,
    ) -> int:
        """Add an array, given views that do not overlap, and return its number. Those of a local one tile it."""
        number, itemsize = len(self.arrays), dtypes.itemsize(info.dtype)
        self.names.append(name)
        self.arrays.append(info)
        packer = self._unique_packer if replication == "sharded" and not export else self._packer
        self.on_first_rank += [number] * bool(export and export.is_one_file)
        if replication != "local":
            self.sharded.add(number)
            self.no_local_shard += [] if views else [number]
        if len(views) == 1 and (views[0].slice is None or views[0].slice == slices.whole(info.shape)):
            size = math.prod(info.shape) * itemsize
            packer.add(Piece(name, number, 0, info.dtype, info.shape, None, size, export), views[0])
            return number
        by_slice = {view.slice: view for view in views if view.slice is not None}
        cells: Iterator[tuple[int, Slice]] = enumerate(by_slice)
        if replication == "local":
            cuts = self.grids[number] = slices.grid(list(by_slice))
            cells = slices.cells(info.shape, cuts, slices.whole(info.shape))
        for cell, slice_ in cells:
            shape = slices.extent(slice_)
            packer.add(
                Piece(name, number, cell, info.dtype, shape, slice_, math.prod(shape) * itemsize), by_slice[slice_]
            )
        return number

    def seal(self) -> None:
        self._packer.seal()
        self._unique_packer.seal()

    def roots(self) -> dict[str, Saved]:
        return {"": self.tree} if self.internal is None else {"": self.tree, names.INTERNAL: self.internal}

    def info(self, array: int) -> ArrayInfo:
        return self.arrays[array]

    def cuts(self, array: int) -> Cuts:
        return self.grids.get(array, ())

    def checksums(self, array: int) -> dict[Slice | None, str]:
        """The checksums that this process's pieces of the array would be stored with."""
        if self._checksums is None:
            hash_packs(self.packs)
            self._checksums = {}
            for pack in self.packs:
                for piece, joined in zip(pack.pieces, pack.checksums or (), strict=True):
                    self._checksums.setdefault(piece.array, {})[piece.slice] = joined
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
                    packer.add(piece, pack.view(number))
        packer.seal()
        return packs


def hash_packs(packs: list[PackPlan]) -> None:
    """Scan the packs, and give them their `checksums`."""
    for pack, found in zip(packs, checksums_of(packs, scan=True), strict=True):
        pack.checksums = found


def checksums_of(packs: list[PackPlan], *, scan: bool) -> list[list[str]]:
    """For each pack, those of its pieces. A pack that has its `checksums` is not read."""
    scratch = memory.Scratch()

    def one(plan: PackPlan) -> list[str]:
        if plan.checksums is not None:
            return plan.checksums
        if not scan:
            raws = [raw for number in range(len(plan.pieces)) if (raw := plan.view(number).raw) is not None]
            if len(raws) == len(plan.pieces):
                return [plan.checksum_in_place(number, raw) for number, raw in enumerate(raws)]
        found: list[str] = []
        for _ in plan.hashed_chunks(scratch, found.extend, scan=scan):
            pass
        return found

    return _threads.each(one, packs, min(_threads.cores(), 8))
