"""Dividing a save among processes, so that what they have in common is written once and nothing else is merged.

Process 0 shows its `Outline`. Each process answers with a `Report` of how it differs and what it holds. From
those, process 0 makes the `Plan`, in time linear in the number of pieces, and hands each process its `Part`.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, structs

from midrun._array import dtypes, slices
from midrun._array.info import ArrayInfo
from midrun._array.slices import Cuts, Shape
from midrun._errors import UnsupportedState
from midrun._io import names, tree
from midrun._io.formats.native import checksums
from midrun._io.formats.native.manifest import Layout
from midrun._io.snapshot import Snapshot, hash_packs
from midrun._io.tree import Branch, Saved, Value

# Small pieces go to the first few of their holders, since every reader opens the files of each writer.
_SMALL = 1 << 20
_FEW = 8

Bounds = tuple[int, ...]  # start and stop of each axis in turn


class Entry(Struct, array_like=True, frozen=True, gc=False):
    """Arrays of different processes are the same one if they agree in all of this."""

    name: str
    dtype: str
    shape: Shape
    origin: str
    cuts: Cuts | None  # None for one that is spread over processes


class Outline(Struct):
    roots: dict[str, Saved]
    entries: list[Entry]
    vacant: list[int]  # the arrays that this process has no part of


class Report(Struct):
    differs: list[str]  # the nodes that are not as in the outline
    entries: list[int | Entry]  # for each array; by its place in the outline if it has one
    vacant: list[int]
    # For each piece:
    arrays: list[int]
    bounds: list[Bounds]
    digests: list[str]  # empty for a piece that no other process should have


class Part(Struct):
    numbers: list[int | None]  # each array's number in the manifest; None if it goes in the process's own index
    # For each piece to write, its place in the report and what it is stored as:
    rows: list[int]
    arrays: list[int]
    cells: list[int]


def outline(snapshot: Snapshot) -> Outline:
    entries = [
        Entry(name, info.dtype, info.shape, info.origin, None if number in snapshot.spread else snapshot.cuts(number))
        for number, (name, info) in enumerate(zip(snapshot.names, snapshot.arrays, strict=True))
    ]
    return Outline(snapshot.roots(), entries, snapshot.vacant)


def report(snapshot: Snapshot, first: Outline) -> Report:
    mine, known = outline(snapshot), {entry: number for number, entry in enumerate(first.entries)}
    result = Report([], [known.get(entry, entry) for entry in mine.entries], mine.vacant, [], [], [])
    if mine.vacant or first.vacant:
        # An array that lies wholly on one process looks there like that process's own.
        loosely = {structs.replace(entry, cuts=None): number for number, entry in enumerate(first.entries)}
        ours, theirs = set(mine.vacant), set(first.vacant)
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
    hash_packs([pack for pack in snapshot.packs if not pack.sole])
    for pack in snapshot.packs:
        for piece, joined in zip(pack.pieces, pack.checksums or itertools.repeat(None), strict=False):
            box = piece.box or slices.whole(piece.shape)
            result.arrays.append(piece.array)
            result.bounds.append(tuple([end for axis in box for end in (axis.start, axis.stop)]))
            result.digests.append("" if joined is None else checksums.digest(joined.encode()))
    return result


def _alike(a: Branch, b: Branch) -> bool:
    """Whether they can be compared item by item. Mappings may each have string keys that the other lacks."""
    if (a.kind, a.converted, a.of) != (b.kind, b.converted, b.of):
        return False
    if a.kind == "ordered" or a.kind in tree.SEQUENCES:
        return list(a.items) == list(b.items)
    return not any(segment.startswith("#") for segment in a.items.keys() ^ b.items.keys())


class _Held:
    """Every copy of every piece of one array."""

    __slots__ = ("bounds", "digests", "entry", "processes", "rows")

    def __init__(self, entry: Entry, pieces: list[tuple[int, int, Bounds, str]]) -> None:
        self.entry = entry
        columns: list[Any] = list(zip(*pieces, strict=True)) or [()] * 4
        self.processes, self.rows, self.bounds, self.digests = columns


Copies = list[list[int]]  # for each cell, the places in a `_Held` of its equal copies


class Plan:
    def __init__(self, first: Outline, reports: Sequence[Report]) -> None:
        self.arrays: list[ArrayInfo] = []
        self.layouts: dict[Layout, int] = {Layout((), (0,)): 0}
        self.parts = [Part([], [], [], []) for _ in reports]
        self._loads = [0] * len(reports)
        self._grids: dict[tuple[Shape, tuple[Bounds, ...]], tuple[Cuts, Copies]] = {}

        keys = {entry: key for key, entry in enumerate(first.entries)}
        pieces: dict[int, list[tuple[int, int, Bounds, str]]] = defaultdict(list)
        keyed = [[e if type(e) is int else keys.setdefault(e, len(keys)) for e in r.entries] for r in reports]  # type: ignore[arg-type]
        for process, (each, own) in enumerate(zip(reports, keyed, strict=True)):
            for row, (array, bounds, digest) in enumerate(zip(each.arrays, each.bounds, each.digests, strict=True)):
                pieces[own[array]].append((process, row, bounds, digest))

        spread = {own[array] for each, own in zip(reports, keyed, strict=True) for array in each.vacant}
        common: list[int | None] = [None] * len(keys)
        special: dict[int, dict[int, int | None]] = {}
        # The largest first, so that the small ones even out the load.
        for entry, key in sorted(keys.items(), key=lambda item: -_size(item[0].dtype, item[0].shape)):
            held = _Held(structs.replace(entry, cuts=None) if key in spread else entry, pieces.pop(key, []))
            common[key], by_process = self._place(held)
            if by_process:
                special[key] = by_process
        for process, (part, own) in enumerate(zip(self.parts, keyed, strict=True)):
            part.numbers = [special[key].get(process, common[key]) if key in special else common[key] for key in own]

        self.apart = {name for each in reports for name in each.differs}  # the per-process nodes
        for root, node in first.roots.items():
            leaves = tree.leaves(node, root)
            self.apart |= {name for name, key in leaves if type(key) is int and (key in special or common[key] is None)}

    def _place(self, held: _Held) -> tuple[int | None, dict[int, int | None]]:
        """The array's number, and that of each process that has its own version of it."""
        entry, digests = held.entry, held.digests
        if entry.cuts == () and len(set(digests)) == len(digests):
            return None, {}
        cuts, copies = self._grid(held)
        if len(copies) == len(digests) or (all(digests) and all(len({digests[i] for i in c}) == 1 for c in copies)):
            return self._store(held, cuts, copies), {}
        numbers: dict[int, int | None] = {}
        for version, processes in _versions(held, copies):
            number = None if entry.cuts == () and len(processes) == 1 else self._store(held, cuts, version)
            numbers |= dict.fromkeys(processes, number)
        return next(iter(numbers.values())), numbers

    def _grid(self, held: _Held) -> tuple[Cuts, Copies]:
        key = held.entry.shape, held.bounds
        if key not in self._grids:
            self._grids[key] = _tiling(held)
        return self._grids[key]

    def _store(self, held: _Held, cuts: Cuts, copies: Copies) -> int:
        entry, number, loads, writers = held.entry, len(self.arrays), self._loads, []
        size = _size(entry.dtype, entry.shape) // len(copies)
        for cell, places in enumerate(copies):
            place = places[0]
            if len(places) > 1:
                place = min(places[:_FEW] if size < _SMALL else places, key=lambda i: loads[held.processes[i]])
            process = held.processes[place]
            loads[process] += size
            writers.append(process)
            part = self.parts[process]
            part.rows.append(held.rows[place])
            part.arrays.append(number)
            part.cells.append(cell)
        layout = self.layouts.setdefault(Layout(cuts, tuple(writers)), len(self.layouts))
        self.arrays.append(ArrayInfo(entry.dtype, entry.shape, entry.origin, layout))
        return number


def _size(dtype: str, shape: Shape) -> int:
    return math.prod(shape) * dtypes.itemsize(dtype)


def _tiling(held: _Held) -> tuple[Cuts, Copies]:
    shape = held.entry.shape
    places: dict[Bounds, list[int]] = defaultdict(list)
    for place, bounds in enumerate(held.bounds):
        places[bounds].append(place)
    edges = [[*sorted({0, *(bounds[2 * axis] for bounds in places)}), size] for axis, size in enumerate(shape)]
    if math.prod(len(points) - 1 for points in edges) == len(places):
        cells = [sum(cell, ()) for cell in itertools.product(*map(itertools.pairwise, edges))]
        if all(cell in places for cell in cells):
            cuts = tuple(tuple(points[1:-1]) for points in edges)
            return cuts if len(cells) > 1 else (), [places[cell] for cell in cells]
    raise UnsupportedState(
        f"The processes' shards of {held.entry.name or 'the array'} do not make up the whole "
        f"{dtypes.describe(held.entry.dtype, shape)}; nothing was saved. Give it the same name and sharding on each."
    )


def _versions(held: _Held, copies: Copies) -> list[tuple[Copies, list[int]]]:
    """Whole versions of an array whose copies differ, each with the processes whose own pieces it has."""
    cell_of = {place: cell for cell, places in enumerate(copies) for place in places}
    by_process: dict[int, list[int]] = defaultdict(list)
    for place in sorted(cell_of, key=cell_of.__getitem__):
        by_process[held.processes[place]].append(place)
    stations: dict[tuple[int, ...], list[int]] = defaultdict(list)  # the processes that hold the same cells
    for process in sorted(by_process):
        stations[tuple(cell_of[place] for place in by_process[process])].append(process)
    if sum(map(len, stations)) != len(copies):
        raise UnsupportedState(
            f"The processes' replicas of {held.entry.name or 'the array'} differ; nothing was saved. Synchronize them."
        )
    versions: dict[object, tuple[Copies, list[int]]] = {}
    # In a mesh, the nth process of each station belongs to the nth replica.
    for n in range(max(map(len, stations.values()))):
        replica = [processes[n if n < len(processes) else 0] for processes in stations.values()]
        places = sorted((place for process in replica for place in by_process[process]), key=cell_of.__getitem__)
        digests = tuple(held.digests[place] for place in places)
        version, owners = versions.setdefault(digests if all(digests) else n, ([[] for _ in copies], []))
        owners += [processes[n] for processes in stations.values() if n < len(processes)]
        for cell, place in enumerate(places):
            version[cell].append(place)
    return list(versions.values())


class Share:
    """What one process writes: its packs, its own nodes and arrays, and its view of the common tree."""

    def __init__(self, snapshot: Snapshot, apart: set[str], part: Part) -> None:
        self.arrays = [info for info, number in zip(snapshot.arrays, part.numbers, strict=True) if number is None]
        own = itertools.count(-1, -1)
        self._numbers = [next(own) if number is None else number for number in part.numbers]
        self._apart = apart
        self._apart_below: dict[str, list[str]] = defaultdict(list)
        for name in sorted(apart - {"", names.OWN}):
            parent, _, segment = name.rpartition("/")
            self._apart_below[parent].append(segment)
        self.local: dict[str, Saved] = {}
        self.roots = {name: self._split(node, name) for name, node in snapshot.roots().items()}

        stored: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for row, array, cell in zip(part.rows, part.arrays, part.cells, strict=True):
            stored[row].append((array, cell))
        forms = []
        for row, piece in enumerate(piece for pack in snapshot.packs for piece in pack.pieces):
            number = self._numbers[piece.array]
            forms.append(
                [
                    # A piece that fills a gap in another process's version needs a second name in its pack.
                    structs.replace(piece, array=array, cell=cell, name=piece.name + f"/@{array}" * (array != number))
                    for array, cell in ([(number, 0)] if number < 0 else stored.get(row, ()))
                ]
            )
        self.packs = snapshot.repacked(forms)

    def _split(self, node: Saved, name: str | None) -> Saved:
        """`name` is None within a per-process node."""
        if name in self._apart:
            self.local[name] = self._split(node, None)
            return tree.PerProcess()
        if type(node) is Branch:
            items = {s: self._split(n, None if name is None else names.join(name, s)) for s, n in node.items.items()}
            if name is not None:
                items |= {segment: tree.PerProcess() for segment in self._apart_below.get(name, ())}
            return structs.replace(node, items=items)
        return self._numbers[node] if type(node) is int else node
