"""One object of the state: which of the changes below it are saved, and which the user is told of."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from midrun._format import dtypes, names
from midrun._introspect.kinds import SCALARS, Kind, is_a, is_library, kind_of
from midrun._tracking import libraries, modes
from midrun._tracking.covered import Covered, node_of
from midrun._tracking.watch import ABSENT, Change, Watch, shown_name
from midrun._tree import nodes, recreate
from midrun._tree.nodes import Array, Generator, Group, Node, Owner, Stateful
from midrun._tree.walk import type_name

_MOST_BYTES = 64 << 20  # of all its attributes
_MOST_LEAVES = 10_000  # of one attribute
# An attribute of up to this size is saved even if the state_dict seems to have it, which may be by chance.
_SMALL_BYTES, _SMALL_LEAVES = 64 << 10, 100


@dataclass
class Findings:
    """Of one save, by name."""

    values: dict[str, Any] = field(default_factory=dict)
    replaced: dict[str, Node] = field(default_factory=dict)
    contents: dict[str, Node] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)
    unsaved: list[tuple[str, str]] = field(default_factory=list)  # with the reason


class Tracked:
    """`seen` is shared by the objects of a state, so that what several of them hold is watched once."""

    def __init__(
        self, name: str, node: Node, covered: Covered, seen: dict[int, Any], scratch: Callable[[str], bool]
    ) -> None:
        self.obj = node.obj
        self.left: set[str] = set()  # names that are no longer looked at
        self._incomplete: set[int] = set()  # objects with a change that is not saved
        self._steady: tuple[Any, bool, dict[str, Any]] = None, False, {}
        is_nnx = is_a(node.obj, "flax.nnx", "Pytree")
        # It finds its place again in its own way, which a counter that is set behind its back would spoil.
        self._is_loader = isinstance(node, Stateful) and libraries.is_loader(node.obj)
        roots = [*node.watched(), *libraries.sublayers(node.obj)]
        keys = set() if is_nnx else _keys_of_state_dict(node)
        self.watch = Watch(
            [] if self._is_loader and is_library(type(node.obj)) else [(_prefix(name, at), obj) for at, obj in roots],
            seen,
            is_saved=covered.has_memory,
            shown_keys=keys,
            skips=lambda name: name in self.left or scratch(shown_name(name)),
            sampled=node.holds_dataset,
        )
        flag = self.watch.first_attribute(modes.FLAGS)
        self.mode = None if flag is None else modes.Mode(*flag)

    def collect(self, node: Node, findings: Findings) -> dict[str, Any]:
        """Adds to the findings, but for the values that have been steady. Those it returns, in a dict that is the same
        object while they are."""
        settled, moving = self.watch.changes()
        evaluating = self.mode is not None and self.mode.is_passing_evaluation()
        if self._is_loader:
            settled, moving = [], settled + moving
        own, budget, told = Covered(node), _MOST_BYTES, len(findings.unsaved)
        values = [change for change in moving if _is_scalar(change) and not self._is_loader]
        for change in moving:
            if self._is_loader or not _is_scalar(change):
                budget -= self._save_or_tell(change, own, budget, findings)
        if self._steady[0] is not settled or self._steady[1] != evaluating or len(findings.unsaved) > told:
            self._steady = settled, evaluating, self._values(settled, evaluating)
        findings.values |= self._values(values, evaluating)
        return self._steady[2]

    def _values(self, changes: list[Change], evaluating: bool) -> dict[str, Any]:
        def counts(change: Change) -> bool:
            if change.key in modes.FLAGS:
                return not (evaluating and change.new is modes.FLAGS[change.key])
            # A flag such as `is_built` must not come back without what it stands for.
            return not (change.new is True and change.owner in self._incomplete)

        return {change.name: change.new for change in changes if counts(change)}

    def _save_or_tell(self, change: Change, own: Covered, budget: int, findings: Findings) -> int:
        """Returns the bytes that are saved."""
        node = None if change.new is ABSENT else node_of(change.new)
        # A dict with tensors for keys, as an optimizer's state is, has no node.
        parts = node or (node_of(list(change.new.values())) if isinstance(change.new, dict) else None)
        leaves = [] if parts is None else [leaf for _, leaf in nodes.leaves(parts)]
        arrays = [leaf for leaf in leaves if isinstance(leaf, Array)]
        size = sum(math.prod(each.shape) * dtypes.itemsize(each.dtype) for each in arrays)
        problem = self._problem(change, node, arrays)
        if problem or size > _SMALL_BYTES or len(leaves) > _SMALL_LEAVES:
            if arrays and all(map(own.has_copy, arrays)):
                self.left.add(change.name)
                return 0
            if own.has_value(change.new) or (self._is_loader and _may_be_in_any_form(change.new)):
                return 0
        if not problem and (size > budget or len(leaves) > _MOST_LEAVES):
            problem = f"has changed, and is too large to be saved unasked ({size >> 20} MiB, {len(leaves):,} parts)"
        if problem:
            self.left.add(change.name)
            self._incomplete.add(change.owner)
            findings.unsaved.append((shown_name(change.name), problem))
            return 0
        if node is None:
            findings.removed.append(change.name)
        else:
            (findings.contents if change.holder is None else findings.replaced)[change.name] = node
        return size

    def _problem(self, change: Change, node: Node | None, arrays: list[Array]) -> str:
        """Why a resume could not put it back, if it could not."""
        in_place = change.holder is None
        if self._is_loader:
            return "has changed, and is not in the state_dict"
        if in_place and kind_of(change.new) is Kind.STREAM:
            return "is an iterator that has moved on"
        was_object = not in_place and change.old is not ABSENT and not self.watch.is_data(change.old)
        if was_object and type(change.old) is not type(change.new):
            return f"was a {type_name(change.old)}, and has been {'removed' if change.new is ABSENT else 'replaced'}"
        if change.new is ABSENT:
            return ""
        if node is not None and all(leaf.holding == "own" and not leaf.abstract for leaf in arrays):
            # What is filled in place need not be made.
            is_filled = in_place and isinstance(node, Array | Generator)
            obstacles = (each for _, each in recreate.obstacles(node, "") if not (in_place and each is node))
            if is_filled or (next(obstacles, None) is None and not (in_place and isinstance(node, Owner))):
                return ""
        return f"{'has changed' if in_place else 'is new'}, and is a {type_name(change.new)} that midrun cannot rebuild"


def _prefix(name: str, below: str) -> str:
    return names.join(name, below and f"{below}.")


def _keys_of_state_dict(node: Node) -> set[str]:
    inner = node.inner if isinstance(node, Owner) else node.children.get("extra") if isinstance(node, Group) else None
    return {segment.strip("_") for segment in getattr(inner, "children", ())}


def _is_scalar(change: Change) -> bool:
    return type(change.new) in SCALARS and (
        change.old is ABSENT or kind_of(change.old) in (Kind.OPAQUE, Kind.ARRAY, Kind.CONTAINER)
    )


def _may_be_in_any_form(value: Any) -> bool:
    """A loader shows its iterators and generators as seeds and counts."""
    is_source = kind_of(value) in (Kind.STREAM, Kind.RNG) or hasattr(type(value), "__next__")
    return is_source or value is None or type(value) is bool
