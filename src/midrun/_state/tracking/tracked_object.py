"""One object of the state, such as a model: which of the changes below it are saved, and which are warned of.

A change is saved if a resume could put it back: the new value is plain data, it is small enough, and it does not
replace an object or a function. It is skipped in silence if the `state_dict` has the value anyway. An object's changes
are saved all together or not at all, since half of them might be worse than none.
"""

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
from midrun._state.tracking import compat, modes
from midrun._state.tracking.detector import ABSENT, ChangeDetector, Difference, display_name
from midrun._state.tracking.saved_objects import SavedObjects, node_of
from midrun._state.walk import type_name

MAX_BYTES = 64 << 20  # saved from all the attributes of one object
_MAX_LEAVES = 10_000  # saved from one attribute
# An attribute of up to this size is saved even if the state_dict has an equal value, which may be a coincidence.
_SMALL_BYTES, _SMALL_LEAVES = 64 << 10, 100


@dataclass
class Findings:
    """What one save has found, by attribute name. The first four are the sections that `attributes.py` describes."""

    values: dict[str, Any] = field(default_factory=dict)
    replaced: dict[str, Node] = field(default_factory=dict)
    contents: dict[str, Node] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)
    unsaved: list[tuple[str, str]] = field(default_factory=list)  # each name, and why it is not saved


class TrackedObject:
    """`seen` is shared by all objects of a state, so that what several of them hold is tracked only once."""

    def __init__(
        self, name: str, node: Node, saved_objects: SavedObjects, seen: dict[int, Any], scratch: Callable[[str], bool]
    ) -> None:
        self.obj = node.obj
        self.excluded: set[str] = set()  # names that are no longer tracked
        self._caches: set[str] = set()  # a dataset's caches, with * for numbers; nothing below them is tracked
        self.set_by_loading: tuple[str, ...] = ()  # prefixes of the attributes that `load_state_dict` sets
        self._incomplete: set[int] = set()  # the ids of objects with a change that is not saved
        self._above_incomplete: set[int] = set()  # and of the objects that lead to those
        # The stable changes and the temporary mode at the last save, and the values that they gave.
        self._stable_values: tuple[Any, bool | None, dict[str, Any]] = None, False, {}
        is_nnx = is_a(node.obj, "flax.nnx", "Pytree")
        # A loader restores its position in its own way, and setting one of its counters could spoil that. So changes
        # to its attributes are only warned of, never saved.
        self._is_loader = isinstance(node, WatchedStateful) and compat.is_loader(node.obj)
        roots = [*node.watched(), *adapters.hidden_parts(node.obj)]
        roots += [(at, weight) for at, weight in node.unnamed_weights() if id(weight) not in seen]
        keys = set() if is_nnx else _keys_of_state_dict(node)
        self.detector = ChangeDetector(
            [] if self._is_loader and is_library(type(node.obj)) else [(_prefix(name, at), obj) for at, obj in roots],
            seen,
            is_saved=saved_objects.has_memory,
            state_dict_keys=keys,
            skips=partial(_is_skipped, self.excluded, self._caches, scratch),
            sampled=node.holds_dataset,
        )
        if node.holds_dataset:
            node.around_first_batch(self._first_batch)
        flag = self.detector.first_attribute(modes.FLAGS)
        self.mode = None if flag is None else modes.TrainEvalMode(*flag)

    @contextmanager
    def _first_batch(self) -> Iterator[None]:
        """Around a dataset's first batch: take whatever loading it changes for a cache, and stop tracking that.

        With worker processes, such a change would be lost anyway.
        """
        self.detector.compare_in_full()
        before = {each.name: each.new for part in self.detector.changes() for each in part}
        yield
        self.detector.compare_in_full()
        after = (each for part in self.detector.changes() for each in part)
        found = {each.name for each in after if before.get(each.name, ABSENT) is not each.new}
        self.excluded |= found
        self._caches |= set(map(_with_wildcards, found))

    def collect(self, node: Node, findings: Findings) -> dict[str, Any]:
        """Add this object's changes to `findings`, except for the stable scalar values, which are returned.

        The same dict object is returned until one of those changes, so that the caller can cache their encoding.
        """
        stable, volatile = self.detector.changes()
        temporary_mode = None if self.mode is None else self.mode.temporary_mode()
        is_new = self._stable_values[0] is not stable or self._stable_values[1] is not temporary_mode
        if not volatile and not is_new:
            return self._stable_values[2]
        warnings_before, incomplete = len(findings.unsaved), len(self._incomplete)
        state_dict, budget, savable = SavedObjects(node), MAX_BYTES, list[tuple[Difference, Node | None]]()
        for each in (*(stable if is_new else ()), *volatile):
            if each.is_shared:
                self._incomplete |= set(each.owners[:2])
            elif (self._is_loader or not _is_scalar(each)) and each.name not in self.excluded:
                value, size, problem = self._assess(each, state_dict, budget)
                if problem:
                    self._give_up_on(each, problem, findings)
                elif size is not None:
                    savable.append((each, value))
                    budget -= size
        if is_new or len(findings.unsaved) > warnings_before or len(self._incomplete) > incomplete:
            self._stable_values = stable, temporary_mode, self._scalar_values(stable, temporary_mode, findings)
        findings.values |= self._scalar_values(volatile, temporary_mode, findings)
        for each, value in savable:
            if not self._is_consistent(each, findings):
                continue
            if value is None:
                findings.removed.append(each.name)
            else:
                (findings.contents if each.holder is None else findings.replaced)[each.name] = value
        return self._stable_values[2]

    def _scalar_values(
        self, found: list[Difference], temporary_mode: bool | None, findings: Findings
    ) -> dict[str, Any]:
        def counts(each: Difference) -> bool:
            if each.key in modes.FLAGS:
                return temporary_mode is None or (each.new is modes.FLAGS[each.key]) is not temporary_mode
            return each.name not in self.excluded and self._is_consistent(each, findings)

        scalars = () if self._is_loader else (each for each in found if _is_scalar(each) and not each.is_shared)
        return {each.name: each.new for each in scalars if counts(each)}

    def _is_consistent(self, each: Difference, findings: Findings) -> bool:
        """Whether a change can be restored without those that are not saved. If not, it is given up on.

        A cache's key must not come back without the cache. Nor must a flag such as `is_built` without what it stands
        for, which may lie further down.
        """
        if each.owners[0] in self._incomplete or (each.new is True and each.owners[0] in self._above_incomplete):
            self._give_up_on(each, "has changed along with something that is not saved", findings)
            return False
        return True

    def _give_up_on(self, each: Difference, problem: str, findings: Findings) -> None:
        """Stop tracking an attribute, and have the user warned of it."""
        self.excluded.add(each.name)
        self._incomplete.add(each.owners[0])
        self._above_incomplete.update(each.owners)
        findings.unsaved.append((display_name(each.name), problem))

    def _assess(self, change: Difference, state_dict: SavedObjects, budget: int) -> tuple[Node | None, int | None, str]:
        """The new value's node; its size, or None if the state_dict has it; and why it cannot be saved, if so."""
        node = None if change.new is ABSENT else node_of(change.new)
        # A dict with tensors for keys, as an optimizer's state is, has no node.
        parts = node or (node_of(list(change.new.values())) if isinstance(change.new, dict) else None)
        leaves = [] if parts is None else [leaf for _, leaf in nodes.leaves(parts)]
        arrays = [leaf for leaf in leaves if isinstance(leaf, Array)]
        size = sum(math.prod(each.shape) * dtypes.itemsize(each.dtype) for each in arrays)
        problem = self._problem(change, node, arrays)
        if problem or size > _SMALL_BYTES or len(leaves) > _SMALL_LEAVES or change.name.startswith(self.set_by_loading):
            if arrays and all(map(state_dict.has_copy, arrays)):
                self.excluded.add(change.name)
                return node, None, ""
            if state_dict.has_value(change.new) or (self._is_loader and _may_be_saved_otherwise(change.new)):
                return node, None, ""
        if not problem and (size > budget or len(leaves) > _MAX_LEAVES):
            amount = f"{size >> 20} MiB" if size > budget else f"{len(leaves):,} leaves"
            problem = f"has changed, and is too large to be saved unasked ({amount})"
        return node, size, problem

    def _problem(self, change: Difference, node: Node | None, arrays: list[Array]) -> str:
        """Why a resume could not put the change back, or "" if it could."""
        in_place = change.holder is None
        if self._is_loader:
            return "has changed, and is not in the state_dict"
        if in_place and kind_of(change.new) is Kind.STREAM:
            return "is an iterator that has moved on"
        if not in_place and type(change.key) is not str:
            return "is new, in a dict that holds objects"
        was_object = (
            not in_place
            and change.old is not ABSENT
            and (callable(change.old) or not self.detector.is_data(change.old))
        )
        if was_object and type(change.old) is not type(change.new):
            return f"was a {type_name(change.old)}, and has been {'removed' if change.new is ABSENT else 'replaced'}"
        if change.new is ABSENT:
            return ""
        if isinstance(change.new, dict) and any(is_a(key, "torch", "Tensor") for key in change.new):
            return "has changed, and has tensors for keys; if it is an optimizer's, put that in the state"
        if node is not None and all(leaf.replication == "local" and not leaf.abstract for leaf in arrays):
            # What a resume fills in place need not be something that midrun can construct.
            is_filled = in_place and isinstance(node, Array | RNG)
            obstacles = (each for _, each in recreate.obstacles(node, "") if not (in_place and each is node))
            if is_filled or (next(obstacles, None) is None and not (in_place and isinstance(node, Stateful))):
                return ""
        inside = (each for each in nested(change.new) if kind_of(each) in (Kind.OBJECT, Kind.FRAMEWORK))
        culprit = next(inside, change.new)
        what = f"{'is' if culprit is change.new else 'holds'} a {type_name(culprit)}"
        return f"{'has changed' if in_place else 'is new'}, and {what} that midrun cannot rebuild"


def _is_skipped(excluded: set[str], caches: set[str], scratch: Callable[[str], bool], name: str) -> bool:
    """Not a method, because the reference cycle would keep a loader's workers alive until a garbage collection."""
    is_cache = caches and f"{_with_wildcards(name)}.".startswith(tuple(f"{each}." for each in caches))
    return bool(name in excluded or is_cache or scratch(display_name(name)))


def _with_wildcards(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def _prefix(name: str, below: str) -> str:
    return names.join(name, below and f"{below}.")


def _keys_of_state_dict(node: Node) -> set[str]:
    inner = (
        node.inner if isinstance(node, Stateful) else node.children.get("extra") if isinstance(node, Group) else None
    )
    return set(getattr(inner, "children", ()))


def _is_scalar(change: Difference) -> bool:
    """Whether the change sets a number, string or flag, in an attribute that was new or held data."""
    return (
        type(change.new) in SCALARS
        and type(change.key) is str
        and (
            change.old is ABSENT
            or (kind_of(change.old) in (Kind.OPAQUE, Kind.ARRAY, Kind.CONTAINER) and not callable(change.old))
        )
    )


def _may_be_saved_otherwise(value: Any) -> bool:
    """Whether a loader's state may hold this in another form, as a seed for an RNG or a count for an iterator."""
    is_stream = kind_of(value) in (Kind.STREAM, Kind.RNG) or hasattr(type(value), "__next__")
    return is_stream or value is None or type(value) is bool
