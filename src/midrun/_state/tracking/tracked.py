"""One object of the state: which of the changes below it are saved, and which the user is told of."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from midrun._array import dtypes
from midrun._introspect.kinds import SCALARS, Kind, is_a, is_library, kind_of
from midrun._introspect.walk import nested
from midrun._io import names
from midrun._state import adapters, nodes, recreate
from midrun._state.nodes import RNG, Array, Group, Node, Stateful, WatchedStateful
from midrun._state.tracking import libraries, modes
from midrun._state.tracking.covered import Covered, node_of
from midrun._state.tracking.watch import ABSENT, Difference, Watch, shown_name
from midrun._state.walk import type_name

MOST_BYTES = 64 << 20  # of all its attributes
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
        self.left: set[str] = set()  # names that are passed over from now on
        self._caches: set[str] = set()  # the same for all below them, and with any number in place of theirs
        self.loaded: tuple[str, ...] = ()  # the prefixes of what lies in an attribute that its loading code sets
        self._incomplete: set[int] = set()  # objects with a change that is not saved
        self._above_incomplete: set[int] = set()
        self._steady: tuple[Any, bool | None, dict[str, Any]] = None, False, {}
        is_nnx = is_a(node.obj, "flax.nnx", "Pytree")
        # It finds its place again in its own way, which a counter that is set behind its back would spoil.
        self._is_loader = isinstance(node, WatchedStateful) and libraries.is_loader(node.obj)
        roots = [*node.watched(), *adapters.hidden_parts(node.obj)]
        roots += [(at, weight) for at, weight in node.unnamed_weights() if id(weight) not in seen]
        keys = set() if is_nnx else _keys_of_state_dict(node)
        self.watch = Watch(
            [] if self._is_loader and is_library(type(node.obj)) else [(_prefix(name, at), obj) for at, obj in roots],
            seen,
            is_saved=covered.has_memory,
            shown_keys=keys,
            skips=partial(_is_skipped, self.left, self._caches, scratch),
            sampled=node.holds_dataset,
        )
        if node.holds_dataset:
            node.around_first_batch(self.loading)
        flag = self.watch.first_attribute(modes.FLAGS)
        self.mode = None if flag is None else modes.Mode(*flag)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Around a dataset's first batch. What loading changes is a cache: with workers it would be lost too."""
        self.watch.compare_in_full()
        before = {each.name: each.new for part in self.watch.changes() for each in part}
        yield
        self.watch.compare_in_full()
        after = (each for part in self.watch.changes() for each in part)
        found = {each.name for each in after if before.get(each.name, ABSENT) is not each.new}
        self.left |= found
        self._caches |= set(map(_unnumbered, found))

    def collect(self, node: Node, findings: Findings) -> dict[str, Any]:
        """Adds to the findings, but for the values that have been steady. Those it returns, in a dict that is the same
        object while they are."""
        settled, moving = self.watch.changes()
        passing = None if self.mode is None else self.mode.passing()
        is_new = self._steady[0] is not settled or self._steady[1] is not passing
        if not moving and not is_new:
            return self._steady[2]
        told, incomplete = len(findings.unsaved), len(self._incomplete)
        own, budget, good = Covered(node), MOST_BYTES, list[tuple[Difference, Node | None]]()
        for each in (*(settled if is_new else ()), *moving):
            if each.is_shared:
                self._incomplete |= set(each.owners[:2])
            elif (self._is_loader or not _is_scalar(each)) and each.name not in self.left:
                value, size, problem = self._judge(each, own, budget)
                if problem:
                    self._tell(each, problem, findings)
                elif size is not None:
                    good.append((each, value))
                    budget -= size
        if is_new or len(findings.unsaved) > told or len(self._incomplete) > incomplete:
            self._steady = settled, passing, self._values(settled, passing, findings)
        findings.values |= self._values(moving, passing, findings)
        for each, value in good:
            if not self._is_whole(each, findings):
                continue
            if value is None:
                findings.removed.append(each.name)
            else:
                (findings.contents if each.holder is None else findings.replaced)[each.name] = value
        return self._steady[2]

    def _values(self, found: list[Difference], passing: bool | None, findings: Findings) -> dict[str, Any]:
        def counts(each: Difference) -> bool:
            if each.key in modes.FLAGS:
                return passing is None or (each.new is modes.FLAGS[each.key]) is not passing
            return each.name not in self.left and self._is_whole(each, findings)

        scalars = () if self._is_loader else (each for each in found if _is_scalar(each) and not each.is_shared)
        return {each.name: each.new for each in scalars if counts(each)}

    def _is_whole(self, each: Difference, findings: Findings) -> bool:
        """An object's attributes come back all or none: a cache's key must not without the cache. Nor must a flag,
        such as `is_built`, without what it stands for, which may lie further down."""
        if each.owners[0] in self._incomplete or (each.new is True and each.owners[0] in self._above_incomplete):
            self._tell(each, "has changed along with something that is not saved", findings)
            return False
        return True

    def _tell(self, each: Difference, problem: str, findings: Findings) -> None:
        self.left.add(each.name)
        self._incomplete.add(each.owners[0])
        self._above_incomplete.update(each.owners)
        findings.unsaved.append((shown_name(each.name), problem))

    def _judge(self, change: Difference, own: Covered, budget: int) -> tuple[Node | None, int | None, str]:
        """The new value's node; the bytes to save, or None if the state_dict has it; why it cannot be saved."""
        node = None if change.new is ABSENT else node_of(change.new)
        # A dict with tensors for keys, as an optimizer's state is, has no node.
        parts = node or (node_of(list(change.new.values())) if isinstance(change.new, dict) else None)
        leaves = [] if parts is None else [leaf for _, leaf in nodes.leaves(parts)]
        arrays = [leaf for leaf in leaves if isinstance(leaf, Array)]
        size = sum(math.prod(each.shape) * dtypes.itemsize(each.dtype) for each in arrays)
        problem = self._problem(change, node, arrays)
        if problem or size > _SMALL_BYTES or len(leaves) > _SMALL_LEAVES or change.name.startswith(self.loaded):
            if arrays and all(map(own.has_copy, arrays)):
                self.left.add(change.name)
                return node, None, ""
            if own.has_value(change.new) or (self._is_loader and _may_be_in_any_form(change.new)):
                return node, None, ""
        if not problem and (size > budget or len(leaves) > _MOST_LEAVES):
            amount = f"{size >> 20} MiB" if size > budget else f"{len(leaves):,} leaves"
            problem = f"has changed, and is too large to be saved unasked ({amount})"
        return node, size, problem

    def _problem(self, change: Difference, node: Node | None, arrays: list[Array]) -> str:
        """Why a resume could not put it back, if it could not."""
        in_place = change.holder is None
        if self._is_loader:
            return "has changed, and is not in the state_dict"
        if in_place and kind_of(change.new) is Kind.STREAM:
            return "is an iterator that has moved on"
        if not in_place and type(change.key) is not str:
            return "is new, in a dict that holds objects"
        was_object = (
            not in_place and change.old is not ABSENT and (callable(change.old) or not self.watch.is_data(change.old))
        )
        if was_object and type(change.old) is not type(change.new):
            return f"was a {type_name(change.old)}, and has been {'removed' if change.new is ABSENT else 'replaced'}"
        if change.new is ABSENT:
            return ""
        if isinstance(change.new, dict) and any(is_a(key, "torch", "Tensor") for key in change.new):
            return "has changed, and has tensors for keys; if it is an optimizer's, put that in the state"
        if node is not None and all(leaf.replication == "local" and not leaf.abstract for leaf in arrays):
            # What is filled in place need not be made.
            is_filled = in_place and isinstance(node, Array | RNG)
            obstacles = (each for _, each in recreate.obstacles(node, "") if not (in_place and each is node))
            if is_filled or (next(obstacles, None) is None and not (in_place and isinstance(node, Stateful))):
                return ""
        inside = (each for each in nested(change.new) if kind_of(each) in (Kind.OBJECT, Kind.FRAMEWORK))
        culprit = next(inside, change.new)
        what = f"{'is' if culprit is change.new else 'holds'} a {type_name(culprit)}"
        return f"{'has changed' if in_place else 'is new'}, and {what} that midrun cannot rebuild"


def _is_skipped(left: set[str], caches: set[str], scratch: Callable[[str], bool], name: str) -> bool:
    """No method, since a cycle would keep a loader's workers alive until the next collection."""
    is_cache = caches and f"{_unnumbered(name)}.".startswith(tuple(f"{each}." for each in caches))
    return bool(name in left or is_cache or scratch(shown_name(name)))


def _unnumbered(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def _prefix(name: str, below: str) -> str:
    return names.join(name, below and f"{below}.")


def _keys_of_state_dict(node: Node) -> set[str]:
    inner = (
        node.inner if isinstance(node, Stateful) else node.children.get("extra") if isinstance(node, Group) else None
    )
    return set(getattr(inner, "children", ()))


def _is_scalar(change: Difference) -> bool:
    return (
        type(change.new) in SCALARS
        and type(change.key) is str
        and (
            change.old is ABSENT
            or (kind_of(change.old) in (Kind.OPAQUE, Kind.ARRAY, Kind.CONTAINER) and not callable(change.old))
        )
    )


def _may_be_in_any_form(value: Any) -> bool:
    """A loader shows its iterators and generators as seeds and counts."""
    is_source = kind_of(value) in (Kind.STREAM, Kind.RNG) or hasattr(type(value), "__next__")
    return is_source or value is None or type(value) is bool
