"""A host's iterators as a part of a midrun state."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from midrun._errors import CheckpointError
from midrun._io import names, values
from midrun._io.source import Source
from midrun._io.tree import Branch, Saved, Value
from midrun._state.adapters.grain.iterators import HostIterators, unwrapped, wait_for_remote
from midrun._state.adapters.grain.position import IncompatiblePosition, Position, SavedPositions
from midrun._state.adapters.grain.position_files import PositionFiles
from midrun._state.match import Matcher
from midrun._state.nodes import Build, Group, Mode, Node, PerRankLeaf, Plain
from midrun._state.walk import Unsupported

_POSITIONS, _STEP = "positions", "remote_step"


def iterators_node(obj: Any, iterators: HostIterators, step: int | None = None) -> Node:
    return _LocalIterators(obj, iterators) if iterators.remote is None else _RemoteIterator(obj, iterators.remote, step)


def _leaf(value: Any) -> Plain:
    return Plain(value, values.encode(value))


class _LocalIterators(Group):
    """Iterators in this process. Their positions are one leaf, which differs between ranks."""

    __slots__ = ("_iterators",)

    adapts = True

    def __init__(self, obj: Any, iterators: HostIterators) -> None:
        positions = [msgspec.structs.asdict(position) for position in iterators.positions()]
        super().__init__(obj, "record", {_POSITIONS: _leaf(positions)}, lambda *_: obj, mode=Mode.LIVE)
        self._iterators = iterators

    def as_list(self, obj: Any, nodes: list[Node]) -> Node | None:
        """A plain list of iterators is one node, so that its length may change along with the number of hosts."""
        are_ordinary = all(isinstance(node, _LocalIterators) and node._iterators.kind == "stream" for node in nodes)
        are_bare = are_ordinary and all(hasattr(unwrapped(item), "get_state") for item in obj)
        return _LocalIterators(obj, HostIterators(obj)) if are_bare else None

    def on_world_size_change(self, leaf: PerRankLeaf) -> str | None:
        # An elastic position that differs between processes has no meaning on another number.
        return None if self._iterators.kind == "elastic" else ""

    def adopt(self, saved: Branch) -> Branch:
        """An item of Orbax's has the text of each of Grain's files."""
        files = {key: leaf.value for key, leaf in saved.items.items() if type(leaf) is Value and key.endswith(".json")}
        texts = {key: values.decode(text) for key, text in files.items()}
        return Branch("record", {_POSITIONS: Value(values.encode(texts))}) if files else saved

    def restore(self, matcher: Matcher, saved: Branch, name: str, mode: Mode) -> Build:
        if _POSITIONS not in saved.items:
            return matcher.by_name(self, saved, name, mode)
        source, leaf = matcher.source, saved.items[_POSITIONS]
        stored: SavedPositions = _CheckpointPositions(source, leaf, names.join(name, _POSITIONS))
        if source.is_foreign and type(leaf) is Value and type(texts := source.decode(leaf.value)) is dict:
            stored = PositionFiles(source.folder, texts, texts.__getitem__, self._iterators)
        try:
            apply = self._iterators.plan_restore(stored, any_index=source.rank_was_chosen)
        except IncompatiblePosition as mismatch:
            for what, problem in mismatch.rows:
                matcher.report.add(names.join(name, what) if what else name, problem, mismatch.advice)
        return lambda: _applied(matcher, name, apply, self.obj)


class _CheckpointPositions:
    """The `SavedPositions` of a midrun checkpoint.

    An iterator may have been saved by another rank. This looks in this rank's leaf first, then in that of the rank that
    most likely had it, and then in all the others.
    """

    def __init__(self, source: Source, own_leaf: Saved, name: str) -> None:
        self._source, self._own_leaf, self._name = source, own_leaf, name

    def first(self) -> Position | None:
        return next(self._search(0), None)

    def get(self, index: int) -> Position | None:
        return next((position for position in self._search(index) if position.index == index), None)

    def _search(self, index: int) -> Iterator[Position]:
        source = self._source
        yield from self._decode(self._own_leaf)
        if self._name in source.per_rank:
            for process in (index % source.world_size, *range(source.world_size)):
                yield from self._decode(source.nodes_of([process])[0].get(self._name))

    def _decode(self, leaf: Saved | None) -> list[Position]:
        try:
            return msgspec.convert(self._source.decode(leaf.value), list[Position]) if type(leaf) is Value else []
        except msgspec.ValidationError:
            return []


class _RemoteIterator(Group):
    """A remote wrapper stores its position itself, under a step number. The checkpoint holds only that number."""

    __slots__ = ("_remote", "_step")

    def __init__(self, obj: Any, remote: Any, step: int | None) -> None:
        super().__init__(obj, "record", {_STEP: _leaf(step)}, lambda *_: obj, mode=Mode.LIVE)
        self._remote, self._step = remote, step

    def on_save(self, step: int | None) -> Callable[[], object]:
        if (step := self._step if step is None else step) is None:
            raise Unsupported(
                "is a remote iterator, which files its position by step; save it with a Checkpointer, or wrap it in "
                "midrun.grain.GrainCheckpointable(iterator, step=...)"
            )
        self.children[_STEP] = _leaf(step)

        def save() -> None:
            try:
                wait_for_remote(self._remote.save_state(step))
            except Exception as error:
                raise CheckpointError(
                    f"A remote iterator's save_state({step}) raised {type(error).__name__}: {error}\n"
                    "Nothing was committed. Fix the cause and save again."
                ) from error

        return save

    def restore(self, matcher: Matcher, saved: Branch, name: str, mode: Mode) -> Build:
        if type(step := saved.items.get(_STEP)) is not Value:
            return matcher.by_name(self, saved, name, mode)
        return lambda: _applied(
            matcher, name, lambda: wait_for_remote(self._remote.restore_state(step.value)), self.obj
        )


def _applied(matcher: Matcher, name: str, apply: Callable[[], None], obj: Any) -> Any:
    with matcher.report.calling(name):
        apply()
    return obj
