"""Cutting a checkpoint down to some of its leaves, as a new save into the same folder.

It works on the stored pieces, not on arrays, so every rank's values stay and the arrays keep their numbers and layouts.
A pack that stays whole is linked. Any other piece is copied, and must come out with the checksums that it had.
"""

from collections.abc import Callable, Container, Iterable
from contextlib import ExitStack, closing

from msgspec import structs

from midrun import _patterns
from midrun._array import memory, slices
from midrun._array.slices import Shape
from midrun._array.views import ShardView
from midrun._io import names, tree
from midrun._io.formats.native import manifest
from midrun._io.formats.native.index import PackIndex
from midrun._io.formats.native.manifest import Pack
from midrun._io.planner import LocalPlan
from midrun._io.sharing import Link, link_to
from midrun._io.snapshot import PackPlan, Piece
from midrun._io.storage.folder import RangeReader
from midrun._io.tree import Branch, PerRank, Saved
from midrun._io.write import write_rank


class Slim:
    """What stays of a checkpoint."""

    def __init__(self, index: PackIndex, patterns: Iterable[str]) -> None:
        self._index, self._patterns = index, list(patterns)
        self._is_wanted, self._scratch = _patterns.matcher(self._patterns), memory.Scratch()

    def leaves(self) -> dict[str, set[int]]:
        """By name, with the manifest's arrays that each stands for on some rank. This reads every rank's index."""
        self._index.prefetch(ranks := range(self._index.world_size))
        roots = [("", self._index.manifest.tree), *(item for rank in ranks for item in self._local(rank).items())]
        found: dict[str, set[int]] = {}
        for name, leaf in (each for at, node in roots for each in tree.leaves(node, at)):
            if self._is_wanted(name):
                found.setdefault(name, set()).update([leaf] if type(leaf) is int and leaf >= 0 else [])
        return found

    def write_rank(self, token: str, rank: int, arrays: set[int]) -> str:
        """Write the packs and index of one rank of the job that saved, given the `arrays` of `leaves`.

        Returns the checksum of that index.
        """
        index, local = self._index, self._local(rank)
        own = {leaf for node in local.values() for _, leaf in tree.leaves(node) if type(leaf) is int and leaf < 0}
        wanted, packs, expected = arrays | own, list[tuple[PackPlan, Link | None]](), list[list[str]]()
        with ExitStack() as readers:
            for pack in index.of_rank(rank).packs:
                if rows := [row for row, array in enumerate(pack.arrays) if array in wanted]:
                    index.check_file(pack, "arrays")
                    packs.append(self._plan(pack, rank, rows, readers))
                    expected.append([pack.checksums[row] for row in rows])
            plan = LocalPlan([], {}, local, index.of_rank(rank).arrays)
            written, records = write_rank(index.folder, token, rank, plan, packs)
        if [record.checksums for record in records] != expected:
            raise index.damaged(f"an array of process {rank} fails its checksum")
        return written.index_checksum

    def encode_manifest(self, token: str, leaves: Iterable[str], indexes: list[str]) -> bytes:
        old = self._index.manifest
        above = {name[:at] for name in leaves for at in range(len(name)) if name[at] == "/"} | {""}
        root = _only(old.tree, "", self._is_wanted, above)
        changes = {"token": token, "first_token": old.identity, "slim": self._patterns, "indexes": indexes}
        return manifest.encode_manifest(structs.replace(old, tree=root, internal=None, **changes))

    def _local(self, rank: int) -> dict[str, Saved]:
        nodes = self._index.of_rank(rank).local.items()
        cut = {name: _only(node, name, self._is_wanted) for name, node in nodes if not name.startswith(names.INTERNAL)}
        if cut.get("", 0) is None:  # the whole state is per-rank, and this rank has no wanted leaf
            return {"": Branch("dict", {})}
        return {name: node for name, node in cut.items() if node is not None}

    def _plan(self, pack: Pack, rank: int, rows: list[int], readers: ExitStack) -> tuple[PackPlan, Link | None]:
        index = self._index
        if (keys := index.piece_names(pack)) is None:
            raise index.damaged(f"the header of {pack.file} fails its checksum")
        reader = readers.enter_context(closing(index.folder.reader(pack.file)))
        members: list[tuple[Piece, ShardView]] = []
        for row in rows:
            array, cell = pack.arrays[row], pack.cells[row]
            info, cuts = index.info(index.array_of(rank, array)), index.layout(index.array_of(rank, array)).cuts
            shape = slices.cell_shape(info.shape, cuts, cell)
            piece = Piece(keys[row], array, cell, info.dtype, shape, None, info.size_of(slices.whole(shape)))
            members.append((piece, _StoredPiece(reader, pack.offsets[row], self._scratch)))
        plan = PackPlan(members, is_unique=False)
        plan.block = index.manifest.block
        if len(rows) < len(pack.arrays):
            return plan, None
        plan.checksums = pack.checksums
        return plan, link_to(index.folder, pack.file)


def _only(node: Saved, name: str, is_wanted: Callable[[str], bool], above: Container[str] = ()) -> Saved | None:
    """The node with only the wanted leaves, or None if it has none. `above` has the names that lead to one."""
    if is_wanted(name) or (type(node) is PerRank and name in above):
        return node
    if type(node) is not Branch:
        return None
    children = ((key, _only(child, names.join(name, key), is_wanted, above)) for key, child in node.items.items())
    items = {key: child for key, child in children if child is not None}
    has_gaps = node.kind in tree.SEQUENCES and list(items) != list(map(str, range(len(items))))
    return structs.replace(node, kind="dict" if has_gaps else node.kind, items=items) if items else None


class _StoredPiece(ShardView):
    def __init__(self, reader: RangeReader, offset: int, scratch: memory.Scratch) -> None:
        self.slice = self.raw = None
        self._reader, self._offset, self._scratch = reader, offset, scratch

    def export(self, dtype: str, shape: Shape, start: int, out: memoryview) -> None:
        memory.copy(out, self._reader.read(self._offset + start, self._offset + start + len(out), self._scratch))
