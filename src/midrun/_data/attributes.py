"""The state that a sampler or dataset keeps in its attributes, such as an RNG, a counter or a list that it shuffles.

Few of them have a `state_dict`, so midrun looks for itself. `Attributes` records a baseline when the loader is wrapped.
A checkpoint holds only the differences from that baseline, so a large constant dataset costs nothing to save. A
restarted script builds the same baseline, and the saved differences are applied to it.

Only plain data and RNGs can be saved. A change to anything else, such as a cache object or an open file, is ignored,
and so is state in closures and globals. The loader's resume tests find out whether that matters.
"""

import copy
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sized
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from midrun._data.fingerprint import fingerprint
from midrun._data.reachable import attributes_of, is_holder, reachable, skip_nothing
from midrun._introspect import rng
from midrun._introspect.contents import Contents, is_same_value, overwrite
from midrun._introspect.digests import is_large
from midrun._introspect.full import FullDigest
from midrun._introspect.kinds import SCALARS, Kind, is_a, is_table, kind_of, slots
from midrun._introspect.rollback import RestorePoint
from midrun._introspect.walk import assign, is_sampled, nested, remove, sample

_LONG = 10_000  # a longer list of integers is saved as an array
_DICTS = (dict, OrderedDict, defaultdict, Counter)

# By an attribute's path, its new value in one of four forms, which are saved as they are:
#   {"generator": state}    the state of an RNG
#   {"value": value}        a copy of plain data
#   {"numbers": array}      a long list of integers
#   {"order": indices}      a list that has the same items as before, in another order
# The last three also have "in_place": whether the attribute still refers to the same object.
Changes = dict[str, dict[str, Any]]


def is_plain_data(value: Any) -> bool:
    """Whether it can be saved, and then loaded without a target that supplies its types."""

    def is_savable(obj: Any) -> bool:
        if type(obj) in _DICTS:
            return all(map(_is_plain_key, obj))
        if type(obj) is np.ndarray or isinstance(obj, np.generic):
            return not obj.dtype.hasobject
        if isinstance(obj, tuple) and hasattr(obj, "_fields"):  # a named tuple's class is found again by its name
            return True
        is_tensor = type(obj) is getattr(sys.modules.get("torch"), "Tensor", None)
        return type(obj) in (list, tuple, deque) or is_tensor or is_a(obj, "jax", "Array") or _is_plain_key(obj)

    return all(map(is_savable, nested(value)))


def _is_plain_key(value: Any) -> bool:
    return all(map(_is_plain_key, value)) if type(value) in (tuple, set, frozenset) else type(value) in SCALARS


class _Baseline:
    """An attribute's value at one time, with a restore point for the containers and arrays inside it."""

    __slots__ = ("full_digests", "obj", "restore_point")

    def __init__(self, obj: Any, whole: bool) -> None:
        self.obj = obj
        self.full_digests: list[FullDigest] = []  # for what the restore point only samples
        contents = [
            Contents(each) if whole or not is_large(each) else Contents(each, copies=False, sampled=True)
            for each in nested(obj, None if whole else sample)
            if kind_of(each) in (Kind.CONTAINER, Kind.ARRAY) and not isinstance(each, tuple)
        ]
        self.restore_point = RestorePoint(contents=contents)

    def cover_rest(self) -> None:
        """Add digests of the large parts that are only sampled.

        A long container's items are hashed in their present order for good, so that shuffling it later does not count
        as a change to the items.
        """
        for each in nested(self.obj, sample):
            if is_large(each) or is_table(each):
                self.full_digests.append(FullDigest(each))
            elif kind_of(each) is Kind.CONTAINER and is_sampled(each):
                some = [item for _, item in sample(each)]
                if not set(map(type, some)) <= SCALARS and is_plain_data(some):
                    self.full_digests.append(FullDigest(list(each.values() if isinstance(each, dict) else each)))

    def is_intact(self, *, but_for_order: bool = False) -> bool:
        parts = self.restore_point.contents[1:] if but_for_order else self.restore_point.contents
        return all(part.is_same() for part in parts) and all(each.is_same() for each in self.full_digests)

    def put_back(self) -> Any:
        """Undo the changes inside the value, and return it."""
        self.restore_point.roll_back()
        return self.obj


class _HolderRecord(NamedTuple):
    path: str
    holder: Any
    baselines: dict[str, _Baseline]  # by attribute name


class Attributes:
    """A baseline of the attributes of `root` and of everything `reachable` from it, taken when this is made.

    Args:
        root: the object to start from. With `only`, it is instead a dict of all the objects to watch, by path.
        skip: says which values to leave alone.
        only: says which attribute names to watch.
        whole: follow every item of a long container, and copy every array. Not for datasets, which may be huge.
    """

    def __init__(
        self,
        root: Any,
        skip: Callable[[Any], bool] = skip_nothing,
        only: Callable[[str], bool] | None = None,
        *,
        whole: bool = False,
    ) -> None:
        self._root, self._skip, self._only, self._whole = root, skip, only, whole
        found = reachable(root, skip, whole=whole) if only is None else root
        # The first release watched only pipeline stages. A run that it began goes on with `deep` False, since its
        # checkpoints say nothing about the other objects.
        self.deep, self._shallow = True, set(reachable(root, skip, deep=False) if only is None else found)
        self._records = [
            _HolderRecord(path, holder, {name: _Baseline(value, whole) for name, value in self._watched(holder)})
            for path, holder in found.items()
            if only is not None or is_holder(holder)
        ]
        direct = {id(each.obj) for record in self._in_use for each in record.baselines.values()}
        # RNGs that are items of containers, and not the value of any attribute.
        self._rngs_in_containers = {
            path.removesuffix("."): obj
            for path, obj in found.items()
            if kind_of(obj) is Kind.RNG and id(obj) not in direct and not rng.is_global(obj)
        }
        self._saved: set[str] = set()  # the attributes whose full values the last call of `changes` returned
        rngs = dict(self._rngs())
        self._initial_rng_names = set(rngs)
        self._initial_rng_states = RestorePoint(contents=map(Contents, rngs.values()))

    @property
    def _in_use(self) -> list[_HolderRecord]:
        return self._records if self.deep else [each for each in self._records if each.path in self._shallow]

    def _watched(self, holder: Any) -> list[tuple[str, Any]]:
        named = (item for item in attributes_of(holder).items() if self._only is None or self._only(item[0]))
        return [
            (name, value) for name, value in named if not self._skip(value) and (self.deep or name not in slots(holder))
        ]

    def cover_rest(self) -> Self:
        """Also notice changes in the parts of a large dataset that are not sampled. Call it before anything changes."""
        for each in self._baselines().values():
            each.cover_rest()
        return self

    def compare_in_full(self) -> list[str]:
        """Do the slow comparisons that `cover_rest` set up. Returns the names of the newly found changes."""
        unsaved = (item for item in self._baselines().items() if item[0] not in self._saved)
        return [name for name, each in unsaved if sum(digest.compare() for digest in each.full_digests)]

    def _baselines(self) -> dict[str, _Baseline]:
        return {path + name: each for path, _, baselines in self._in_use for name, each in baselines.items()}

    def now(self) -> "Attributes":
        """A new baseline of the same objects, as they are now."""
        now = Attributes(self._root, self._skip, self._only, whole=self._whole)
        now.deep = self.deep
        return now

    def put_back(self) -> None:
        """Return every watched attribute to the baseline, in place."""
        for _, holder, baselines in self._in_use:
            for name in [name for name, _ in self._watched(holder) if name not in baselines]:
                remove(holder, name)
            for name, each in baselines.items():
                assign(holder, name, each.put_back())
        self._initial_rng_states.roll_back()

    def changes(self) -> Changes:
        """The plain data that differs from the baseline, and every RNG: a restart may seed even an unused one
        otherwise.
        """
        changes: Changes = {name: {"generator": rng.handle_of(each).get()} for name, each in self._rngs()}
        for path, holder, baselines in self._in_use:
            for name, value in self._watched(holder):
                if change := _describe_change(baselines.get(name), value):
                    changes[path + name] = change
        self._saved = {name for name, change in changes.items() if "order" not in change}
        return changes

    def replaced_by_objects(self) -> list[str]:
        """The names of collections, such as a DataFrame, that have changed in a way that cannot be saved."""
        return [
            path + name
            for path, holder, baselines in self._in_use
            for name, value in self._watched(holder)
            if name in baselines and isinstance(baselines[name].obj, Sized)
            if not is_same_value(value, baselines[name].obj) or (is_table(value) and not baselines[name].is_intact())
            if not _describe_change(baselines[name], value)
        ]

    def sequences_of_objects(self) -> dict[str, Contents]:
        """A record of each list or deque that cannot be saved, or that is empty and so may become one."""
        return {
            path + name: Contents(value, sampled=True)
            for path, holder, _ in self._in_use
            for name, value in self._watched(holder)
            if isinstance(value, list | deque) and not (value and is_plain_data(value[-1]))
        }

    def restore_differences(self, changes: Changes) -> None:
        """Like `restore`, but leave alone what is right already, since a running iterator may refer to it."""
        self.restore(changes, differing(changes, self.changes()))

    def restore(self, changes: Changes, among: Collection[str] | None = None) -> None:
        """Set the plain data and RNGs to the baseline plus `changes`. `among` limits this to some attributes."""
        for path, holder, baselines in self._in_use:
            for name, value in self._watched(holder):
                made_since = (
                    kind_of(value) is Kind.RNG
                    and path + name not in self._initial_rng_names
                    and not rng.is_global(value)
                )
                if (among is None or path + name in among) and (
                    made_since or _describe_change(baselines.get(name), value)
                ):
                    if name in baselines:
                        assign(holder, name, baselines[name].put_back())
                    else:
                        remove(holder, name)
        by_path = {path: (holder, baselines) for path, holder, baselines in self._in_use}
        for full, change in copy.deepcopy(changes).items():
            path, dot, name = full.rpartition(".")
            if among is not None and full not in among:
                continue
            if full in self._rngs_in_containers:
                _apply_change(self._rngs_in_containers[full], change)
            elif path + dot in by_path:
                holder, baselines = by_path[path + dot]
                if change.get("in_place") and name in baselines and baselines[name].is_intact():
                    baselines[name] = _Baseline(baselines[name].obj, whole=True)  # a large array has had no copy so far
                assign(holder, name, _apply_change(attributes_of(holder).get(name), change))

    def _rngs(self) -> Iterator[tuple[str, Any]]:
        for path, holder, _ in self._in_use:
            for name, value in self._watched(holder):
                if kind_of(value) is Kind.RNG and not rng.is_global(value):
                    yield path + name, value
        yield from self._rngs_in_containers.items() if self.deep else ()


def differing(a: Changes, b: Changes) -> set[str]:
    """The names of the attributes on which `a` and `b` disagree."""
    digest = partial(fingerprint, exact=True)
    return {name for name in a.keys() | b.keys() if digest(a.get(name)) != digest(b.get(name))}


def _describe_change(baseline: _Baseline | None, value: Any) -> dict[str, Any] | None:
    """An entry of `Changes`. None if nothing has changed, or if the change cannot be saved."""
    in_place = baseline is not None and value is baseline.obj and not isinstance(value, tuple)
    if baseline is not None and is_same_value(value, baseline.obj) and baseline.is_intact():
        return None
    if type(value) is list and set(map(type, value)) == {int}:
        return (
            {"numbers": np.array(value), "in_place": in_place}
            if len(value) > _LONG
            else {"value": list(value), "in_place": in_place}
        )
    listed = baseline is not None and type(value) is list and type(baseline.obj) is list
    if baseline and listed and value and baseline.is_intact(but_for_order=True):
        # A shuffled list is saved as its order, whatever its items are.
        indices = {id(item): index for index, item in enumerate(baseline.restore_point.contents[0].then)}
        if all(id(item) in indices for item in value):
            return {"order": np.array([indices[id(item)] for item in value]), "in_place": in_place}
    return {"value": _detached_copy(value), "in_place": in_place} if is_plain_data(value) else None


def _detached_copy(value: Any) -> Any:
    """A deep copy without autograd graphs, which cannot be copied. A loss that was handed to a sampler may have one."""
    graphs = (each for each in nested(value) if getattr(each, "grad_fn", None) is not None)
    return copy.deepcopy(value, {id(each): each.detach().clone() for each in graphs})


def _apply_change(old: Any, change: dict[str, Any]) -> Any:
    """The value that an attribute has after `change`. That is `old` itself, if it was changed in place."""
    if "generator" in change:
        if kind_of(old) is not Kind.RNG:  # the holder creates this RNG on first use
            return rng.from_state(change["generator"])
        new, in_place = change["generator"], True
    elif "order" in change:
        new, in_place = [old[index] for index in change["order"].tolist()], change["in_place"]
    else:
        new, in_place = change["numbers"].tolist() if "numbers" in change else change["value"], change["in_place"]
    if in_place:
        overwrite(old, new)
    return old if in_place else new
