"""A checkpoint in midrun's own format, as a `Source`."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from msgspec import structs

from midrun._array import slices
from midrun._array.info import ArrayInfo
from midrun._array.slices import Slice
from midrun._io import limits, names, tree, values
from midrun._io.formats.native import annotations, extras
from midrun._io.formats.native.index import PackIndex
from midrun._io.formats.native.read import PackReadPlan, verify_pack
from midrun._io.plan_read import ReadPlan
from midrun._io.source import Source, Wanted
from midrun._io.storage import Folder
from midrun._io.tree import Branch, PerRank, Saved


def open_native(folder: Folder, rank: int = 0, world_size: int = 1, chosen: int | None = None) -> "NativeSource":
    """Per-rank nodes show the values of the `chosen` rank; else of `rank`, if the job that saved had this
    `world_size`; else of rank 0."""
    index = PackIndex(folder, rank, world_size) if chosen is None else PackIndex(folder, chosen)
    manifest, per_rank = index.manifest, list[str]()
    return NativeSource(
        index=index,
        folder=index.folder,
        format="midrun",
        tree=_resolve(index, manifest.tree, "", per_rank),
        internal=None if manifest.internal is None else _resolve(index, manifest.internal, names.INTERNAL, per_rank),
        step=manifest.step,
        metadata=values.decode(manifest.metadata) or {},
        metrics=values.decode(manifest.metrics) or {},
        has_late_metrics=True,
        world_size=index.world_size,
        per_rank=tuple(per_rank),
        rank=index.rank,
        rank_was_chosen=chosen is not None,
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class NativeSource(Source):
    index: PackIndex

    def info(self, array: int) -> ArrayInfo:
        return self.lazy[array].info if array in self.lazy else self.index.info(array)

    def plan_read(self) -> ReadPlan:
        return PackReadPlan(self.index, self.lazy)

    def check_allocation(self, wanted: Wanted) -> None:
        index, packed = self.index, [each for each in wanted if each[0] not in self.lazy]
        sizes = [(array, index.info(array).size_of(slice_)) for array, slice_ in packed]
        if (total := sum(size for _, size in sizes)) <= limits.ALLOWANCE:
            return
        cells = []
        for array, slice_ in packed:
            shape, layout = index.info(array).shape, index.layout(array)
            found = slices.cells(shape, layout.cuts, slice_ or slices.whole(shape))
            cells += [(array, cell, layout.writers[cell]) for cell, _ in found]
        index.prefetch({writer for _, _, writer in cells})
        stored = index.size_of_files(index.piece(*cell)[0] for cell in cells)
        if sum(dict(sizes).values()) > stored:
            raise self.damaged(f"its arrays need more than the {stored:,} bytes of its packs")
        if total > limits.EXPANSION * stored:  # a few arrays under very many names
            raise limits.too_large(self.folder, stored, total)

    def current_metrics(self) -> dict[str, float]:
        if not self.has_late_metrics:
            return dict(self.metrics)
        return annotations.metrics(self.folder, self.index.manifest, self.folder.list())

    def verify(self, advance: Callable[[int], None]) -> bool:
        self.current_metrics()
        if path := extras.first_damaged(self.folder, self.index.manifest.files or {}):
            raise self.damaged(f"{path}, which only other tools read, is missing or has changed")
        common = _array_names({"": self.tree})
        for rank in range(self.world_size):
            of_rank = self.index.of_rank(rank)
            array_names = ChainMap(_array_names(of_rank.local), common)
            for pack in of_rank.packs:
                verify_pack(self.index, pack, rank, array_names, advance)
        return True

    def checksums(self, array: int) -> Mapping[Slice | None, str | None]:
        shape, cuts = self.info(array).shape, () if array in self.lazy else self.index.layout(array).cuts
        pieces = [slice_ for _, slice_ in slices.cells(shape, cuts, slices.whole(shape))] if cuts else [None]
        return {slice_: self.checksum(array, slice_) for slice_ in pieces}

    def checksum(self, array: int, slice_: Slice | None) -> str | None:
        if array in self.lazy:
            return None
        layout, cell = self.index.layout(array), 0
        if (slice_ is None) != (not layout.cuts):
            return None
        if slice_ is not None:
            cell, found = next(slices.cells(self.info(array).shape, layout.cuts, slice_))
            if found != slice_:
                return None
        pack, row = self.index.piece(array, cell, layout.writers[cell])
        return pack.checksums[row]

    def nodes_of(self, ranks: Iterable[int]) -> list[Mapping[str, Saved]]:
        self.index.prefetch(ranks := list(ranks))
        return [self.index.of_rank(rank).local for rank in ranks]

    def array_of(self, rank: int, array: int) -> int:
        return self.index.array_of(rank, array)


def _resolve(index: PackIndex, node: Saved, name: str, per_rank: list[str]) -> Saved:
    """The node with the index's rank's value of each per-rank node. Their names are added to `per_rank`."""
    if type(node) is PerRank:
        if (local := index.of_rank(index.rank).local.get(name)) is None:
            raise index.damaged(f"the index of process {index.rank} lacks its value of {name}")
        per_rank.append(name)
        return local
    if type(node) is not Branch:
        return node
    items = dict(node.items)
    for segment, child in node.items.items():
        if type(child) is int:
            continue
        below = names.join(name, segment)
        if type(child) is PerRank and below not in index.of_rank(index.rank).local:  # only other ranks had this key
            per_rank.append(below)
            del items[segment]
        else:
            items[segment] = _resolve(index, child, below, per_rank)
    return structs.replace(node, items=items)


def _array_names(roots: Mapping[str, Saved]) -> dict[int, str]:
    return {leaf: name for at, node in roots.items() for name, leaf in tree.leaves(node, at) if type(leaf) is int}
