"""Parts of the state that an integration builds for a trainer.

It builds that state at every step, whether or not a save is due. So each class here is only a cheap wrapper, and does
its work in `_midrun_node`, which is called when the state is really saved or restored.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from midrun._state.nodes import Group, Mode, Node, PerRankLeaf, Stateful
from midrun._state.walk import Walker, invariant


@dataclass
class MustMatch:
    """A value that a resume compares with the saved one, and never restores. It becomes an `Invariant` node."""

    value: Any
    advice: str = "Train as before, or start a run in another directory."
    is_optional: bool = False

    @staticmethod
    def _midrun_node(walker: Walker, match: "MustMatch", name: str) -> Node:
        return invariant(match.value, match.advice, is_optional=match.is_optional)


@dataclass
class LazyState:
    """State of any structure, which `get` returns when a save is due, and `put` takes back at a resume."""

    get: Callable[[], Any]
    put: Callable[[Any], Any]

    @staticmethod
    def _midrun_node(walker: Walker, part: "LazyState", name: str) -> Node:
        return _LazyStateNode(part, walker.inner(part, part.get(), name), part.put, Mode.OPAQUE)


class _LazyStateNode(Stateful):
    __slots__ = ()

    def on_world_size_change(self, leaf: PerRankLeaf) -> str:
        return "taken from process 0"


@dataclass(eq=False)
class Tracked:
    """Objects with no `state_dict`, by name. What training changes in them is saved or warned of, as in a model."""

    objects: Mapping[str, Any]

    @staticmethod
    def _midrun_node(walker: Walker, tracked: "Tracked", name: str) -> Node:
        return _TrackedNode(tracked, "record", {}, lambda *_: tracked, mode=Mode.LIVE)


class _TrackedNode(Group):
    __slots__ = ()

    is_watched = True

    def watched(self) -> list[tuple[str, Any]]:
        return list(self.obj.objects.items())


def by_class_name(objects: Iterable[Any]) -> dict[str, Any]:
    """A second object of one class is named as in "Timer_1"."""
    named, counts = dict[str, Any](), Counter[str]()
    for each in objects:
        name = type(each).__name__
        named[f"{name}_{counts[name]}" if counts[name] else name] = each
        counts[name] += 1
    return named


@contextmanager
def replacing(obj: Any, **methods: Any) -> Iterator[None]:
    """Gives one instance other methods for a while."""
    before = {name: vars(obj)[name] for name in methods if name in vars(obj)}
    vars(obj).update(methods)
    try:
        yield
    finally:
        for name in methods:
            del vars(obj)[name]
        vars(obj).update(before)
