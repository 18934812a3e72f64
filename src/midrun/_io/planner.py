"""The save planner: which rank writes which piece, so that what ranks have in common is written once.

1. Rank 0 broadcasts a `StateSummary` of its snapshot.
2. Each rank answers with a `RankReport`: where its tree differs from that, and which pieces it holds, with checksums.
3. Rank 0 makes the `GlobalPlan`, in time linear in the number of pieces, and sends each rank its `Assignment`.
4. Each rank turns that into its `LocalPlan`: the packs that it writes.

A node that differs between ranks is *per-rank*. Nothing is averaged or dropped: each rank's value is stored.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct, structs

from midrun._array import dtypes, slices
from midrun._array.info import ArrayInfo
from midrun._array.slices import Cuts, Shape
from midrun._errors import UnsupportedState
from midrun._io import names, tree
from midrun._io.formats.native import checksums
from midrun._io.formats.native.manifest import Layout
from midrun._io.snapshot import PackPlan, Snapshot, hash_packs
from midrun._io.tree import Branch, Saved, Value

# Small pieces go to the first few of their holders, since every reader opens the files of each writer.
_SMALL = 1 << 20
_FEW = 8

Bounds = tuple[int, ...]  # start and stop of each axis in turn


class ArrayKey(Struct, array_like=True, frozen=True, gc=False):
    """Arrays of different ranks are the same one if they agree in all of this."""

    name: str
    dtype: str
    shape: Shape
    origin: str
    cuts: Cuts | None  # None for one that is sharded over ranks


class StateSummary(Struct):
    roots: dict[str, Saved]
    entries: list[ArrayKey]
    no_local_shard: list[int]  # the arrays that this rank has no part of
    on_first_rank: list[int] = []  # those that it must write


class RankReport(Struct):
    differs: list[str]  # the nodes that are not as in the summary
    entries: list[int | ArrayKey]  # for each array; by its place in the summary if it has one
    no_local_shard: list[int]
    distinct_bounds: list[Bounds]
    # For each piece:
    arrays: list[int]
    bounds: list[int]  # by their place in `distinct_bounds`
    digests: list[str]  # empty for a piece that no other rank should have


class Assignment(Struct):
    numbers: list[int | None]  # each array's number in the manifest; None if it goes in the rank's own index
    pieces: list[int]  # three for each piece to write: its row in the report, and the array and cell that it becomes


class ArrayTable(NamedTuple):
    """For the manifest: the arrays that are not one rank's alone, and who has written each piece of them."""

    arrays: list[ArrayInfo]
    layouts: list[Layout]


def summarize(snapshot: Snapshot) -> StateSummary:
    entries = [
        ArrayKey(
            name, info.dtype, info.shape, info.origin, None if number in snapshot.sharded else snapshot.cuts(number)
        )
        for number, (name, info) in enumerate(zip(snapshot.names, snapshot.arrays, strict=True))
    ]
    return StateSummary(snapshot.roots(), entries, snapshot.no_local_shard, snapshot.on_first_rank)


def report(snapshot: Snapshot, first: StateSummary) -> RankReport:
    mine, known = summarize(snapshot), {entry: number for number, entry in enumerate(first.entries)}
    result = RankReport([], [known.get(entry, entry) for entry in mine.entries], mine.no_local_shard, [], [], [], [])
    if mine.no_local_shard or first.no_local_shard:
        # An array that lies wholly on one rank looks there like that rank's own.
        loosely = {structs.replace(entry, cuts=None): number for number, entry in enumerate(first.entries)}
        ours, theirs = set(mine.no_local_shard), set(first.no_local_shard)
        for number, entry in enumerate(mine.entries):
            if (other := loosely.get(structs.replace(entry, cuts=None))) is not None and (
                number in ours or other in theirs
            ):
                result.entries[number] = other

    def compare(node: Saved, other: Saved, name: str) -> None:
        if type(node) is Branch and type(other) is Branch and _alike(node, other):
            result.differs += [names.join(name, segment) for segment in node.items.keys() ^ other.items.keys()]
            for segment, child in node.items.items():
                if segment in other.items:
                    compare(child, other.items[segment], names.join(name, segment))
        elif type(node) is int:
            if type(other) is not int or result.entries[node] != other:
                result.differs.append(name)
        # By repr, since 1 == 1.0 == True and 0.0 == -0.0.
        elif type(node) is not Value or repr(node) != repr(other):
            result.differs.append(name)

    for name, node in mine.roots.items():
        compare(node, first.roots[name], name)
    hash_packs([pack for pack in snapshot.packs if not pack.is_unique])
    distinct: dict[Bounds, int] = {}
    for pack in snapshot.packs:
        for piece, joined in zip(pack.pieces, pack.checksums or itertools.repeat(None), strict=False):
            slice_ = piece.slice or slices.whole(piece.shape)
            result.arrays.append(piece.array)
            bounds = tuple([end for axis in slice_ for end in (axis.start, axis.stop)])
            result.bounds.append(distinct.setdefault(bounds, len(distinct)))
            result.digests.append("" if joined is None else checksums.digest(joined.encode()))
    result.distinct_bounds = list(distinct)
    return result


def _alike(a: Branch, b: Branch) -> bool:
    """Whether they can be compared item by item. Mappings may each have string keys that the other lacks."""
    if (a.kind, a.converted, a.of) != (b.kind, b.converted, b.of):
        return False
    if a.kind == "ordered" or a.kind in tree.SEQUENCES:
        return list(a.items) == list(b.items)
    return not any(segment.startswith("#") for segment in a.items.keys() ^ b.items.keys())


class _Run(NamedTuple):
    """The pieces in one row of the reports of some neighboring ranks."""

    ranks: list[int]
    row: int
    bounds: Sequence[Bounds]
    digests: Sequence[str]


def _runs(reports: Sequence[RankReport], keyed: list[list[int]]) -> dict[int, list[_Run]]:
    """By each array's key. Ranks mostly list the same arrays in the same order, and are then taken in one go."""
    runs: dict[int, list[_Run]] = defaultdict(list)
    for (local, arrays), alike in itertools.groupby(range(len(reports)), lambda n: (keyed[n], reports[n].arrays)):
        ranks = list(alike)
        bounds = zip(*(map(reports[n].distinct_bounds.__getitem__, reports[n].bounds) for n in ranks), strict=True)
        digests = zip(*(reports[n].digests for n in ranks), strict=True)
        for row, (array, *columns) in enumerate(zip(arrays, bounds, digests, strict=True)):
            runs[local[array]].append(_Run(ranks, row, *columns))
    return runs


class _AllCopies:
    """Every copy of every piece of one array."""

    __slots__ = ("bounds", "digests", "entry", "ranks", "rows")

    def __init__(self, entry: ArrayKey, runs: list[_Run]) -> None:
        self.entry, self.ranks, self.rows = entry, list[int](), list[int]()
        self.bounds, self.digests = list[Bounds](), list[str]()
        for run in runs:
            self.ranks += run.ranks
            self.rows += [run.row] * len(run.ranks)
            self.bounds += run.bounds
            self.digests += run.digests


Copies = list[list[int]]  # for each cell, the places in a `_AllCopies` of its equal copies


class GlobalPlan:
    def __init__(self, first: StateSummary, reports: Sequence[RankReport]) -> None:
        self.arrays: list[ArrayInfo] = []
        self.layouts: dict[Layout, int] = {Layout((), (0,)): 0}
        self.assignments = [Assignment([], []) for _ in reports]
        self._loads = [0] * len(reports)
        self._on_first_rank = {first.entries[number].name for number in first.on_first_rank}
        self._grids: dict[tuple[Shape, tuple[Bounds, ...]], tuple[Cuts, Copies]] = {}

        keys = {entry: key for key, entry in enumerate(first.entries)}
        keyed = [[e if type(e) is int else keys.setdefault(e, len(keys)) for e in r.entries] for r in reports]  # type: ignore[arg-type]
        runs = _runs(reports, keyed)
        sharded = {local[array] for each, local in zip(reports, keyed, strict=True) for array in each.no_local_shard}
        common: list[int | None] = [None] * len(keys)
        special: dict[int, dict[int, int | None]] = {}
        # The largest first, so that the small ones even out the load.
        for entry, key in sorted(keys.items(), key=lambda item: -_size(item[0].dtype, item[0].shape)):
            found = _AllCopies(structs.replace(entry, cuts=None) if key in sharded else entry, runs.pop(key, []))
            common[key], by_rank = self._place(found)
            if by_rank:
                special[key] = by_rank
        for rank, (assignment, local) in enumerate(zip(self.assignments, keyed, strict=True)):
            assignment.numbers = [
                special[key].get(rank, common[key]) if key in special else common[key] for key in local
            ]

        self.per_rank = {name for each in reports for name in each.differs}  # the per-rank nodes
        for root, node in first.roots.items():
            leaves = tree.leaves(node, root)
            self.per_rank |= {
                name for name, key in leaves if type(key) is int and (key in special or common[key] is None)
            }

    def table(self) -> ArrayTable:
        return ArrayTable(self.arrays, list(self.layouts))

    def _place(self, found: _AllCopies) -> tuple[int | None, dict[int, int | None]]:
        """The array's number, and that of each rank that has its own version of it."""
        entry, digests = found.entry, found.digests
        if entry.cuts == () and len(set(digests)) == len(digests):
            return None, {}
        cuts, copies = self._grid(found)
        if len(copies) == len(digests) or (all(digests) and all(len({digests[i] for i in c}) == 1 for c in copies)):
            return self._store(found, cuts, copies, spread=entry.name not in self._on_first_rank), {}
        numbers: dict[int, int | None] = {}
        for version, ranks in _versions(found, copies):
            number = (
                None
                if entry.cuts == () and len(ranks) == 1
                else self._store(found, cuts, version, spread=entry.cuts != ())
            )
            numbers |= dict.fromkeys(ranks, number)
        return next(iter(numbers.values())), numbers

    def _grid(self, found: _AllCopies) -> tuple[Cuts, Copies]:
        key = found.entry.shape, tuple(found.bounds)
        return self._grids.get(key) or self._grids.setdefault(key, _tiling(found))

    def _store(self, found: _AllCopies, cuts: Cuts, copies: Copies, *, spread: bool) -> int:
        """Unless the load is to be `spread`, the lowest rank that has a piece writes it."""
        entry, number, loads, writers = found.entry, len(self.arrays), self._loads, []
        size = _size(entry.dtype, entry.shape) // len(copies)
        for cell, places in enumerate(copies):
            place = places[0]
            if spread and len(places) > 1:
                place = min(places[:_FEW] if size < _SMALL else places, key=lambda i: loads[found.ranks[i]])
            rank = found.ranks[place]
            loads[rank] += size
            writers.append(rank)
            self.assignments[rank].pieces += found.rows[place], number, cell
        layout = self.layouts.setdefault(Layout(cuts, tuple(writers)), len(self.layouts))
        self.arrays.append(ArrayInfo(entry.dtype, entry.shape, entry.origin, layout))
        return number


def _size(dtype: str, shape: Shape) -> int:
    return math.prod(shape) * dtypes.itemsize(dtype)


def _tiling(found: _AllCopies) -> tuple[Cuts, Copies]:
    shape = found.entry.shape
    places: dict[Bounds, list[int]] = defaultdict(list)
    for place, bounds in enumerate(found.bounds):
        places[bounds].append(place)
    edges = [[*sorted({0, *(bounds[2 * axis] for bounds in places)}), size] for axis, size in enumerate(shape)]
    if math.prod(len(points) - 1 for points in edges) == len(places):
        cells = [sum(cell, ()) for cell in itertools.product(*map(itertools.pairwise, edges))]
        if all(cell in places for cell in cells):
            cuts = tuple(tuple(points[1:-1]) for points in edges)
            return cuts if len(cells) > 1 else (), [places[cell] for cell in cells]
    raise UnsupportedState(
        f"The processes' shards of {found.entry.name or 'the array'} do not make up the whole "
        f"{dtypes.describe(found.entry.dtype, shape)}; nothing was saved. Give it the same name and sharding on each."
    )


def _versions(found: _AllCopies, copies: Copies) -> list[tuple[Copies, list[int]]]:
    """Whole versions of an array whose copies differ, each with the ranks whose own pieces it has."""
    cell_of = {place: cell for cell, places in enumerate(copies) for place in places}
    by_rank: dict[int, list[int]] = defaultdict(list)
    for place in sorted(cell_of, key=cell_of.__getitem__):
        by_rank[found.ranks[place]].append(place)
    groups: dict[tuple[int, ...], list[int]] = defaultdict(list)  # the ranks that hold the same cells
    for rank in sorted(by_rank):
        groups[tuple(cell_of[place] for place in by_rank[rank])].append(rank)
    if sum(map(len, groups)) != len(copies):
        raise UnsupportedState(
            f"The processes' replicas of {found.entry.name or 'the array'} differ; nothing was saved. Synchronize them."
        )
    versions: dict[object, tuple[Copies, list[int]]] = {}
    # In a mesh, the nth rank of each group belongs to the nth replica.
    for n in range(max(map(len, groups.values()))):
        replica = [ranks[n if n < len(ranks) else 0] for ranks in groups.values()]
        places = sorted((place for rank in replica for place in by_rank[rank]), key=cell_of.__getitem__)
        digests = tuple(found.digests[place] for place in places)
        version, holders = versions.setdefault(digests if all(digests) else n, ([[] for _ in copies], []))
        holders += [ranks[n] for ranks in groups.values() if n < len(ranks)]
        for cell, place in enumerate(places):
            version[cell].append(place)
    return list(versions.values())


@dataclass
class LocalPlan:
    """What one rank writes."""

    packs: list[PackPlan]
    roots: dict[str, Saved]  # for the manifest, with `PerRank` in the place of each per-rank node
    per_rank_nodes: dict[str, Saved] = field(default_factory=dict)  # this rank's values of those, for its index
    per_rank_arrays: list[ArrayInfo] = field(default_factory=list)  # the arrays that only those nodes have


def plan_alone(snapshot: Snapshot) -> tuple[LocalPlan, ArrayTable]:
    """A rank that is alone writes everything, and need not hash it first."""
    arrays, layouts = list(snapshot.arrays), {Layout((), (0,)): 0}
    for number, cuts in snapshot.grids.items():
        layout = layouts.setdefault(Layout(cuts, (0,) * slices.cell_count(cuts)), len(layouts))
        arrays[number] = structs.replace(arrays[number], layout=layout)
    return LocalPlan(snapshot.packs, snapshot.roots()), ArrayTable(arrays, list(layouts))


def local_plan(snapshot: Snapshot, per_rank: set[str], assignment: Assignment, rank: int) -> LocalPlan:
    """`per_rank` are the names of the per-rank nodes. Of those, only rank 0's values are exported."""
    own_numbers = itertools.count(-1, -1)
    numbers = [next(own_numbers) if number is None else number for number in assignment.numbers]
    splitter = _TreeSplitter(per_rank, numbers)
    roots = {name: splitter.split(node, name) for name, node in snapshot.roots().items()}

    stored: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for row, array, cell in zip(*(assignment.pieces[n::3] for n in range(3)), strict=True):
        stored[row].append((array, cell))
    forms = []
    for row, piece in enumerate(piece for pack in snapshot.packs for piece in pack.pieces):
        number = numbers[piece.array]
        piece.export = None if rank and piece.name in per_rank else piece.export
        forms.append(
            [
                # A piece that fills a gap in another rank's version needs a second name in its pack.
                structs.replace(piece, array=array, cell=cell, name=piece.name + f"/@{array}" * (array != number))
                for array, cell in ([(number, 0)] if number < 0 else stored.get(row, ()))
            ]
        )
    own_arrays = [info for info, number in zip(snapshot.arrays, numbers, strict=True) if number < 0]
    return LocalPlan(snapshot.repacked(forms), roots, splitter.local, own_arrays)


class _TreeSplitter:
    """Takes the per-rank nodes out of a tree, into `local`, and gives its arrays their stored numbers."""

    def __init__(self, per_rank: set[str], numbers: list[int]) -> None:
        self._per_rank, self._numbers = per_rank, numbers
        self._per_rank_below: dict[str, list[str]] = defaultdict(list)
        for name in sorted(per_rank - {"", names.INTERNAL}):
            parent, _, segment = name.rpartition("/")
            self._per_rank_below[parent].append(segment)
        self.local: dict[str, Saved] = {}

    def split(self, node: Saved, name: str | None) -> Saved:
        """`name` is None within a per-rank node."""
        if name in self._per_rank:
            self.local[name] = self.split(node, None)
            return tree.PerRank()
        if type(node) is Branch:
            items = {s: self.split(n, None if name is None else names.join(name, s)) for s, n in node.items.items()}
            if name is not None:
                items |= {segment: tree.PerRank() for segment in self._per_rank_below.get(name, ())}
            return structs.replace(node, items=items)
        return self._numbers[node] if type(node) is int else node
