"""Which part of a checkpoint each entry of the state takes, when a run starts from another one.

Scripts name their entries as they like: "opt" here may be "optimizer_states/0" there. An entry takes the part that has
its name. Failing that, it takes the part that has the most names of its leaves. Where two parts would do, as a model
and its moving average do, it takes neither.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from midrun._array import dtypes
from midrun._io import names, tree
from midrun._io.source import Source
from midrun._io.tree import Branch, Saved
from midrun._state import nodes
from midrun._state.align import align
from midrun._state.nodes import Array, Group, Node, Stateful
from midrun._state.report import Mismatches
from midrun._state.surgery import Outcome, Surgery

_DEPTH = 2  # as in "app/model"
_PARTS = 32  # a branch with more items is a model, and is not searched for entries


@dataclass
class Placement:
    """Filled in by `apply`."""

    origins: dict[str, str] = field(default_factory=dict)  # the saved name of each entry that was found
    lacking: list[str] = field(default_factory=list)  # the other entries
    left: list[str] = field(default_factory=list)  # the saved parts that no entry takes
    on_placed: Callable[[Source], None] = lambda source: None  # is given the tree before any part has moved
    _taken: set[str] = field(default_factory=set)
    _opened: set[str] = field(default_factory=set)  # the branches that a part has been taken from

    def apply(self, outcome: Outcome, target: Node, report: Mismatches) -> Outcome:
        """The outcome of the user's surgery, with each part under the name of its entry."""
        source, entries = outcome.source, _entries(target)
        parts = {name: node for name, node in _parts(source.tree) if not (name and report.may_skip(name))}
        self._place_by_name(source, entries, parts)
        unsure = [each for each in entries if each not in self.origins and isinstance(entries[each], Group | Stateful)]
        self._place_by_likeness(source, {entry: entries[entry] for entry in unsure}, parts, report)
        self.lacking = [entry for entry in entries if entry not in self.origins]
        moves = self._moves(source, entries)
        self.left = list(_left(source.tree, "", moves, self._opened))
        self._check(source, entries, moves, report)
        self.on_placed(source)
        report.allow_unused({name for name in self.left if name not in entries})

        def may_miss(name: str) -> bool:
            entry, rest = ("", name) if "" in entries else name.partition("/")[::2]
            return entry not in self.origins or outcome.may_miss("/".join(filter(None, (self.origins[entry], rest))))

        return Outcome(Surgery(rename=lambda name: _moved(name, moves)).apply(source).source, may_miss)

    def is_beside_entries(self, name: str) -> bool:
        """Whether this saved leaf lies at the top, or in a part that entries were taken from."""
        parent = name.rpartition("/")[0]
        return not parent or parent in self._opened

    def _take(self, entry: str, name: str) -> None:
        self.origins[entry] = name
        self._taken.add(name)
        self._opened.add(name.rpartition("/")[0])

    def _is_free(self, name: str) -> bool:
        """The root always is, since a model's weights may lie there beside other parts."""
        parent = name.rpartition("/")[0]
        return not name or not (name in self._taken or name in self._opened or (parent and parent in self._taken))

    def _place_by_name(self, source: Source, entries: dict[str, Node], parts: dict[str, Saved]) -> None:
        if "" in entries:
            return
        nested = defaultdict(list)
        for name in parts:
            nested[name.rpartition("/")[2]].append(name)
        for entry in entries:
            if entry in parts:
                self._take(entry, entry)
        for entry, node in entries.items():
            if entry not in self.origins and len(found := list(filter(self._is_free, nested[entry]))) == 1:
                # "ema/model" is not the model, if "state_dict" fits too.
                others = (name for name in parts if name and "/" not in name and name != found[0].partition("/")[0])
                rivals = (name for name in others if self._is_free(name) and type(parts[name]) is Branch)
                if isinstance(node, Array) or not any(_likeness(source, node, parts[name]) for name in rivals):
                    self._take(entry, found[0])

    def _place_by_likeness(
        self, source: Source, entries: dict[str, Node], parts: dict[str, Saved], report: Mismatches
    ) -> None:
        free = {name: node for name, node in parts.items() if entries and type(node) is Branch and self._is_free(name)}
        best: dict[str, list[str]] = {}
        for entry, node in entries.items():
            scores = {
                name: (score, name in (f"{entry}_state_dict", f"{entry}_state"))
                for name, saved in free.items()
                if (score := _likeness(source, node, saved))
            }
            best[entry] = [name for name, score in scores.items() if score == max(scores.values())]
        for entry, found in best.items():
            rivals = [other for other in best if other != entry and set(best[other]) & set(found)]
            if len(found) == 1 and not rivals and self._is_free(found[0]):
                self._take(entry, found[0])
            elif found and not report.may_miss(entry):
                problem = f"could be the saved {' or '.join(name or 'root' for name in found)}"
                advice = "Say which part each entry takes, with rename={<the saved part>: <the entry>}."
                report.add(entry, problem + "".join(f", and so could {each}" for each in rivals[:1]), advice)

    def _moves(self, source: Source, entries: dict[str, Node]) -> dict[str, str]:
        """The new name of each saved node that is taken. At the root, a model's weights may lie beside other parts."""
        moves = {origin: entry for entry, origin in self.origins.items()}
        if (entry := moves.get("")) and type(source.tree) is Branch:
            own = {name.partition("/")[0] for name, _ in nodes.leaves(entries[entry])}
            taken = {origin.partition("/")[0] for origin in moves}
            items = (key for key, node in source.tree.items.items() if key in own or type(node) is int)
            moves = {key: names.join(entry, key) for key in items if key not in taken} | moves
            del moves[""]
        return moves

    def _check(self, source: Source, entries: dict[str, Node], moves: dict[str, str], report: Mismatches) -> None:
        """Weights on both sides that have found no partner are more likely a mistake than a choice."""
        if not report.clean:
            return
        spare = [name for name in self.left if not report.may_skip(name) and _holds_weights(source, name)]
        for entry in self.lacking:
            if not self.origins or (spare and _needs_weights(entries[entry]) and not report.may_miss(entry)):
                listed = ", ".join((spare or self.left)[:6]) or "nothing"
                ours = next(nodes.leaves(entries[entry], entry))[0]
                theirs = (name for name, _ in tree.leaves(source.tree) if _moved(name, moves) is None)
                near = "".join(
                    f". It has {ours}, and the closest saved name is {each}"
                    for each in names.closest([ours], theirs, 1, 0.4)[0]
                )
                advice = "Pass rename= to say which part an entry takes, or allow_missing= to leave it as it is."
                report.add(entry, f"is like no part of the checkpoint, which has {listed} left over{near}", advice)


def _entries(target: Node) -> dict[str, Node]:
    """A state that is one object, such as a model, is one entry with no name."""
    return dict(target.children) if isinstance(target, Group) and not target.is_watched else {"": target}


def _parts(node: Saved, name: str = "", depth: int = 0) -> Iterator[tuple[str, Saved]]:
    yield name, node
    if type(node) is Branch and depth < _DEPTH and (not depth or len(node.items) <= _PARTS):
        for segment, child in node.items.items():
            yield from _parts(child, names.join(name, segment), depth + 1)


def _likeness(source: Source, target: Node, saved: Saved) -> int:
    """How many names of leaves they share; 0 unless that is over a third of those of one of them."""
    ours = {name for name, _ in nodes.leaves(target)}
    theirs = {name for name, _ in tree.leaves(align(target, saved) if source.is_foreign else saved)}
    shared = len(ours & theirs)
    return shared if 3 * shared > min(len(ours), len(theirs)) else 0


def _moved(name: str, moves: dict[str, str]) -> str | None:
    segments = name.split("/")
    for depth in range(min(len(segments), _DEPTH), -1, -1):
        if (new := moves.get("/".join(segments[:depth]))) is not None:
            return "/".join(filter(None, (new, *segments[depth:])))
    return None


def _left(node: Saved, name: str, moves: dict[str, str], opened: set[str]) -> Iterator[str]:
    if name in moves:
        return
    if type(node) is Branch and (not name or name in opened):
        for segment, child in node.items.items():
            yield from _left(child, names.join(name, segment), moves, opened)
    else:
        yield name


def _holds_weights(source: Source, name: str) -> bool:
    part = tree.descend(source.tree, name)
    infos = (source.info(leaf) for _, leaf in (() if part is None else tree.leaves(part)) if type(leaf) is int)
    return any(info.shape and dtypes.category(info.dtype) == "float" for info in infos)


def _needs_weights(target: Node) -> bool:
    return any(
        (isinstance(node, Group) and node.is_optimizer)
        or (isinstance(node, Array) and bool(node.shape) and dtypes.category(node.dtype) == "float")
        for _, node in nodes.every(target)
    )
