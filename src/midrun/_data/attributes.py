"""What a sampler or dataset keeps in its attributes, such as a generator, a counter or a list that it shuffles.

Few offer a `state_dict`, so midrun looks for itself, and saves what has changed since the loader was wrapped. Each
change is saved under the path by which `reachable` finds it, so those paths and their order are format.
"""

import copy
import inspect
import io
import itertools
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sized
from functools import partial
from typing import Any, Self

import numpy as np

from midrun._data.fingerprint import fingerprint
from midrun._introspect import rng
from midrun._introspect.contents import Contents, is_large, is_same_value, overwrite
from midrun._introspect.full import FullDigest
from midrun._introspect.kinds import SCALARS, Kind, is_a, is_shared, is_table, kind_of, slots
from midrun._introspect.walk import assign, is_sampled, members, nested, remove, sample, walk

_LONG = 10_000  # a longer list of integers is saved as an array
_DICTS = (dict, OrderedDict, defaultdict, Counter)

Changes = dict[str, dict[str, Any]]


def is_data(value: Any) -> bool:
    """Whether it can be saved, and loaded again with no target to lend it types."""

    def is_savable(obj: Any) -> bool:
        if type(obj) in _DICTS:
            return all(map(_is_plain, obj))
        if type(obj) is np.ndarray or isinstance(obj, np.generic):
            return not obj.dtype.hasobject
        is_tensor = type(obj) is getattr(sys.modules.get("torch"), "Tensor", None)
        return type(obj) in (list, tuple, deque) or is_tensor or is_a(obj, "jax", "Array") or _is_plain(obj)

    return all(map(is_savable, nested(value)))


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) in (tuple, set, frozenset) else type(value) in SCALARS


def _nothing(obj: Any) -> bool:
    return False


def reachable(
    root: Any, skip: Callable[[Any], bool] = _nothing, *, whole: bool = False, deep: bool = True
) -> dict[str, Any]:
    """The objects, containers and generators from `root` down, by path.

    Samplers, datasets and transforms come first, then, if `deep`, what only other objects lead to.
    Of a long container only a sample is followed, unless `whole`.
    """
    found, seen, later = dict[str, Any](), dict[int, Any](), list[tuple[str, Any]]()

    def expand(first: bool, path: str, obj: Any) -> Iterator[tuple[str, Any]]:
        if inspect.ismethod(obj):
            yield path, obj.__self__
        elif kind_of(obj) is Kind.CONTAINER:
            items = members(obj).items() if whole else sample(obj)
            for key, item in items:
                if first and not _is_pipeline(item):
                    later.append((f"{path}{key}.", item))
                elif not skip(item):
                    yield f"{path}{key}.", item
        elif is_holder(obj):
            for name, value in _attributes(obj).items():
                leads_on = isinstance(value, list | tuple | dict) or inspect.ismethod(value) or _is_pipeline(value)
                if first and not leads_on:
                    later.append((f"{path}{name}.", value))
                elif not skip(value):
                    yield f"{path}{name}.", value

    found |= walk([] if skip(root) else [("", root)], partial(expand, True), seen)
    found |= walk([item for item in later if deep and not skip(item[1])], partial(expand, False), seen)
    return found


def holders(root: Any, skip: Callable[[Any], bool] = _nothing) -> dict[str, Any]:
    """Those of the `reachable` objects that have attributes to look at."""
    return {path: obj for path, obj in reachable(root, skip).items() if is_holder(obj)}


def _attributes(holder: Any) -> Mapping[str, Any]:
    return holder.keywords if isinstance(holder, partial) else members(holder)


def _is_model(obj: Any) -> bool:
    """A model is the training loop's, even if a sampler looks at it. Transforms are modules too, with no weights."""
    return is_a(obj, "torch.nn", "Module") and next(itertools.chain(obj.parameters(), obj.buffers()), None) is not None


def _is_pipeline(obj: Any) -> bool:
    """Whether it is a stage of a data pipeline: something that is called, iterated over or indexed."""
    if not hasattr(obj, "__dict__") or inspect.isfunction(obj) or inspect.isclass(obj):
        return False
    if kind_of(obj) is Kind.ARRAY or isinstance(obj, io.IOBase) or is_a(obj, "jax", "Array") or _is_model(obj):
        return False
    return callable(obj) or any(hasattr(type(obj), name) for name in ("__iter__", "__getitem__", "state_dict"))


def is_holder(obj: Any) -> bool:
    if kind_of(obj) is Kind.CONTAINER or inspect.ismethod(obj):
        return False
    return _is_pipeline(obj) or (
        kind_of(obj) is Kind.OBJECT and not _is_model(obj) and not is_shared(members(obj).values())
    )


def held_generators(root: Any) -> list[rng.RNGHandle]:
    """But for the global ones, which are seeded anyway. Each gets its seed by its place in this list."""
    found = reachable(root).values()
    values = [*(value for obj in found if is_holder(obj) for value in _attributes(obj).values()), *found]
    generators = {id(value): value for value in values if kind_of(value) is Kind.RNG and not rng.is_global(value)}
    return list(map(rng.handle_of, generators.values()))


class _Kept:
    """An attribute's value, and what the containers and arrays in it held at one time."""

    __slots__ = ("obj", "parts", "rest")

    def __init__(self, obj: Any, whole: bool) -> None:
        self.obj = obj
        self.rest: list[FullDigest] = []  # covers what `parts` leaves out
        self.parts = [
            Contents(each) if whole or not is_large(each) else Contents(each, copies=False, sampled=True)
            for each in nested(obj, None if whole else sample)
            if kind_of(each) in (Kind.CONTAINER, Kind.ARRAY) and not isinstance(each, tuple)
        ]

    def cover_rest(self) -> None:
        """Records are taken in their first order, since `parts` has a list's order."""
        for each in nested(self.obj, sample):
            if is_large(each) or is_table(each):
                self.rest.append(FullDigest(each))
            elif kind_of(each) is Kind.CONTAINER and is_sampled(each):
                some = [item for _, item in sample(each)]
                if not set(map(type, some)) <= SCALARS and is_data(some):
                    self.rest.append(FullDigest(list(each.values() if isinstance(each, dict) else each)))

    def is_intact(self, *, but_for_order: bool = False) -> bool:
        parts = self.parts[1:] if but_for_order else self.parts
        return all(part.is_same() for part in parts) and all(rest.is_same() for rest in self.rest)

    def put_back(self) -> Any:
        for part in self.parts:
            part.put_back()
        return self.obj


class Attributes:
    """Those of an object and of all that is `reachable` from it, as they are when this is made.

    Args:
        only: look at just the attributes whose names pass it. `root` is then the objects by path.
        whole: follow every item of a long container, and copy every array. Not for datasets, which may be huge.
    """

    def __init__(
        self,
        root: Any,
        skip: Callable[[Any], bool] = _nothing,
        only: Callable[[str], bool] | None = None,
        *,
        whole: bool = False,
    ) -> None:
        self._root, self._skip, self._only, self._whole = root, skip, only, whole
        found = reachable(root, skip, whole=whole) if only is None else root
        # A run that format 1 began has saved no more than these, and the rest must not be taken for unchanged.
        self.deep, self._shallow = True, set(reachable(root, skip, deep=False) if only is None else found)
        self._all = [
            (path, holder, {name: _Kept(value, whole) for name, value in self._watched(holder)})
            for path, holder in found.items()
            if only is not None or is_holder(holder)
        ]
        direct = {id(each.obj) for _, _, kept in self._holders for each in kept.values()}
        # Generators that are items of containers.
        self._listed = {
            path.removesuffix("."): obj
            for path, obj in found.items()
            if kind_of(obj) is Kind.RNG and id(obj) not in direct and not rng.is_global(obj)
        }
        self._saved: set[str] = set()  # those whose values the last `changes` had
        self._drawn = {name: Contents(generator) for name, generator in self._generators()}

    @property
    def _holders(self) -> list[tuple[str, Any, dict[str, _Kept]]]:
        return self._all if self.deep else [each for each in self._all if each[0] in self._shallow]

    def _watched(self, holder: Any) -> list[tuple[str, Any]]:
        named = (item for item in _attributes(holder).items() if self._only is None or self._only(item[0]))
        return [
            (name, value) for name, value in named if not self._skip(value) and (self.deep or name not in slots(holder))
        ]

    def cover_rest(self) -> Self:
        """Also notice changes outside the samples. Call it at once."""
        for each in self._kept().values():
            each.cover_rest()
        return self

    def compare_in_full(self) -> list[str]:
        """The slow part of that. Returns the names of what `changes` has not had so far, and now will."""
        unsaved = (item for item in self._kept().items() if item[0] not in self._saved)
        return [name for name, each in unsaved if sum(rest.compare() for rest in each.rest)]

    def _kept(self) -> dict[str, _Kept]:
        return {path + name: each for path, _, kept in self._holders for name, each in kept.items()}

    def now(self) -> "Attributes":
        now = Attributes(self._root, self._skip, self._only, whole=self._whole)
        now.deep = self.deep
        return now

    def put_back(self) -> None:
        """Undo everything since, in place."""
        for _, holder, kept in self._holders:
            for name in [name for name, _ in self._watched(holder) if name not in kept]:
                remove(holder, name)
            for name, each in kept.items():
                assign(holder, name, each.put_back())
        for generator in self._drawn.values():
            generator.put_back()

    def changes(self) -> Changes:
        """Every generator, since it may not have been seeded, and the other data that has changed."""
        changes: Changes = {name: {"generator": rng.handle_of(each).get()} for name, each in self._generators()}
        for path, holder, kept in self._holders:
            for name, value in self._watched(holder):
                if change := _change(kept.get(name), value):
                    changes[path + name] = change
        self._saved = {name for name, change in changes.items() if "order" not in change}
        return changes

    def replaced_by_objects(self) -> list[str]:
        """Collections, such as a DataFrame, that have been replaced or edited and are not among the `changes`."""
        return [
            path + name
            for path, holder, kept in self._holders
            for name, value in self._watched(holder)
            if name in kept and isinstance(kept[name].obj, Sized)
            if not is_same_value(value, kept[name].obj) or (is_table(value) and not kept[name].is_intact())
            if not _change(kept[name], value)
        ]

    def settle(self, changes: Changes) -> None:
        """`restore`, touching only what differs: an iterator that is under way may hold the rest."""
        self.restore(changes, differing(changes, self.changes()))

    def restore(self, changes: Changes, among: Collection[str] | None = None) -> None:
        """Make `changes` the only ones, as far as data and generators go."""
        for path, holder, kept in self._holders:
            for name, value in self._watched(holder):
                made_since = kind_of(value) is Kind.RNG and path + name not in self._drawn and not rng.is_global(value)
                if (among is None or path + name in among) and (made_since or _change(kept.get(name), value)):
                    if name in kept:
                        assign(holder, name, kept[name].put_back())
                    else:
                        remove(holder, name)
        by_path = {path: (holder, kept) for path, holder, kept in self._holders}
        for full, change in copy.deepcopy(changes).items():
            path, dot, name = full.rpartition(".")
            if among is not None and full not in among:
                continue
            if full in self._listed:
                _changed(self._listed[full], change)
            elif path + dot in by_path:
                holder, kept = by_path[path + dot]
                if change.get("in_place") and name in kept and kept[name].is_intact():
                    kept[name] = _Kept(kept[name].obj, whole=True)  # a large array has had no copy so far
                assign(holder, name, _changed(_attributes(holder).get(name), change))

    def _generators(self) -> Iterator[tuple[str, Any]]:
        for path, holder, _ in self._holders:
            for name, value in self._watched(holder):
                if kind_of(value) is Kind.RNG and not rng.is_global(value):
                    yield path + name, value
        yield from self._listed.items() if self.deep else ()


def differing(a: Changes, b: Changes) -> set[str]:
    digest = partial(fingerprint, exact=True)
    return {name for name in a.keys() | b.keys() if digest(a.get(name)) != digest(b.get(name))}


def _change(kept: _Kept | None, value: Any) -> dict[str, Any] | None:
    """None also for a change that cannot be saved, such as to a cache or an open file."""
    in_place = kept is not None and value is kept.obj and not isinstance(value, tuple)
    if kept is not None and is_same_value(value, kept.obj) and kept.is_intact():
        return None
    if type(value) is list and set(map(type, value)) == {int}:
        return (
            {"numbers": np.array(value), "in_place": in_place}
            if len(value) > _LONG
            else {"value": list(value), "in_place": in_place}
        )
    listed = kept is not None and type(value) is list and type(kept.obj) is list
    if kept and listed and value and kept.is_intact(but_for_order=True):
        # A shuffled list is saved as its order, whatever its items are.
        places = {id(item): place for place, item in enumerate(kept.parts[0].then)}
        if all(id(item) in places for item in value):
            return {"order": np.array([places[id(item)] for item in value]), "in_place": in_place}
    return {"value": _copy(value), "in_place": in_place} if is_data(value) else None


def _copy(value: Any) -> Any:
    """A loss that the loop has handed to a sampler may still have its graph, which cannot be copied."""
    graphs = (each for each in nested(value) if getattr(each, "grad_fn", None) is not None)
    return copy.deepcopy(value, {id(each): each.detach().clone() for each in graphs})


def _changed(old: Any, change: dict[str, Any]) -> Any:
    if "generator" in change:
        if kind_of(old) is not Kind.RNG:  # its holder makes it on first use
            return rng.from_state(change["generator"])
        new, in_place = change["generator"], True
    elif "order" in change:
        new, in_place = [old[place] for place in change["order"].tolist()], change["in_place"]
    else:
        new, in_place = change["numbers"].tolist() if "numbers" in change else change["value"], change["in_place"]
    if in_place:
        overwrite(old, new)
    return old if in_place else new
