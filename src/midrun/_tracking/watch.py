"""Finding what has changed below one object of the state, such as a model, since some time.

Every object and container that it leads to gets an `_Entry`, which remembers its members. Most never change, so a
save first compares all their members at once, by identity, with those at the save before. Only if that fails are they
looked at one by one. Arrays and generators change in place, and are compared by a digest.
"""

import gc
import operator
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from midrun._introspect import rng
from midrun._introspect.contents import Contents, is_same_value
from midrun._introspect.kinds import SCALARS, Kind, is_a, is_shared, kind_of, slots
from midrun._introspect.walk import members, nested, sample, walk
from midrun._tracking import libraries

ABSENT: Any = type("Absent", (), {})()
_OBJECTS = (Kind.OBJECT, Kind.FRAMEWORK)
_INTERNAL = re.compile(r"(?<=[./])_(buffers|modules|parameters)\.")


class Change(NamedTuple):
    name: str
    owner: int  # the id of the nearest object above it
    holder: Any  # None if `new` is the same object, changed in place
    key: Any
    old: Any
    new: Any


class _Entry:
    """Its name is `prefix` without the last character."""

    __slots__ = ("changes", "contents", "ignores", "key", "obj", "owner", "parent", "prefix", "then", "unit")

    def __init__(self, prefix: str, obj: Any, parent: "_Entry | None", key: Any) -> None:
        self.prefix, self.obj, self.parent, self.key = prefix, obj, parent, key
        self.owner: int = id(obj) if parent is None or kind_of(obj) in (Kind.OBJECT, Kind.FRAMEWORK) else parent.owner
        self.unit: _Entry | None = None  # the outermost container of mere data around it, which is saved whole
        self.ignores: Callable[[Any], Any] = _never
        self.then: dict[Any, Any] | None = None  # its members, if they are looked at one by one
        self.contents: Contents | None = None  # otherwise
        self.changes: list[Change] = []

    def is_attached(self) -> bool:
        """Whether its name still leads to it."""
        entry = self
        while (parent := entry.parent) is not None:
            if isinstance(parent.obj, list | tuple | deque):
                held = parent.obj[entry.key] if entry.key < len(parent.obj) else ABSENT
            else:
                held = entry.obj if entry.key is None else members(parent.obj).get(entry.key, ABSENT)
            if held is not entry.obj:
                return False
            entry = parent
        return True


def _never(key: Any) -> bool:
    return False


class Watch:
    """Remembers all that can be reached from some objects.

    Args:
        roots: those objects, by the prefix of their attributes' names.
        seen: objects by id that are saved, or watched already. Those found here are added.
        is_saved: whether an array is the same memory as one that is saved.
        shown_keys: those of the root's `state_dict`, without underscores at their ends.
        skips: a test for names that are not to be watched.
        sampled: follow only a `sample` of long containers and of large arrays, as for a dataset.
    """

    def __init__(
        self,
        roots: list[tuple[str, Any]],
        seen: dict[int, Any],
        *,
        is_saved: Callable[[Any], bool],
        shown_keys: set[str],
        skips: Callable[[str], bool],
        sampled: bool,
    ) -> None:
        self._seen, self._is_saved, self._shown_keys = seen, is_saved, shown_keys
        self._skips, self._sampled = skips, sampled
        self._nested: set[int] = set()  # objects whose state_dict is a part of a root's
        self._roots = {id(root) for _, root in roots}
        self.entries: list[_Entry] = []
        for _, root in roots:
            seen.pop(id(root), None)
        start = [(_Entry(prefix, root, None, None), root) for prefix, root in roots]
        for _ in walk(start, self._expand, seen):
            pass
        # Not kept, since it has every array of the state.
        del self._seen, self._is_saved
        self._hot = [entry for entry in self.entries if self._is_hot(entry)]
        self._cold = [entry for entry in self.entries if not self._is_hot(entry)]
        self._settled: list[Change] = []
        self._remember()

    def _is_hot(self, entry: _Entry) -> bool:
        is_plain = kind_of(entry.obj) in (Kind.CONTAINER, Kind.OBJECT, Kind.FRAMEWORK) and not slots(entry.obj)
        # An object that shows a state may replace that at each step, and the old one must not be kept alive.
        return not is_plain or (entry.parent is None and len(self._roots) == 1)

    def _expand(self, entry: _Entry, obj: Any) -> Iterable[tuple[_Entry, Any]]:
        kind = kind_of(obj)
        if kind is Kind.OPAQUE or libraries.is_closed(obj):
            return ()
        if kind in (Kind.ARRAY, Kind.RNG, Kind.STREAM):
            if not (self._is_saved(obj) if kind is Kind.ARRAY else kind is Kind.RNG and rng.is_global(obj)):
                # Training changes all of a weight, if any.
                sampled = kind is Kind.ARRAY and (self._sampled or is_a(obj, "torch.nn", "Parameter"))
                entry.contents = Contents(obj, copies=False, sampled=sampled)
                self.entries.append(entry)
            return ()
        items = self._container(entry) if kind is Kind.CONTAINER else self._object(entry)
        return self._children(entry, items)

    def _container(self, entry: _Entry) -> Iterable[tuple[Any, Any]]:
        obj, parent = entry.obj, entry.parent
        in_module = parent is not None and is_a(parent.obj, "torch.nn", "Module")
        if in_module and entry.key in libraries.HOOKS:
            entry.ignores = lambda key: libraries.is_library_code(obj.get(key, print))
        elif in_module and entry.key == "_buffers" and parent is not None:
            unsaved = parent.obj._non_persistent_buffers_set
            entry.ignores = lambda key: key not in unsaved
        elif entry.unit is None and not isinstance(obj, tuple) and not (in_module and entry.key == "_modules"):
            entry.unit = entry if self.is_data(obj) else None
        by_key = entry.unit is None and isinstance(obj, dict)
        if by_key and (entry.ignores is not _never or all(type(key) is str for key in obj)):
            entry.then = {key: value for key, value in obj.items() if not entry.ignores(key)}
            self.entries.append(entry)
            return entry.then.items()
        if not isinstance(obj, tuple) and not (self._sampled and len(obj) > 100_000):
            entry.contents = Contents(obj)
            self.entries.append(entry)
        return sample(obj) if self._sampled else members(obj).items()

    def _object(self, entry: _Entry) -> Iterable[tuple[Any, Any]]:
        obj, is_root = entry.obj, entry.parent is None
        held = members(obj)
        if kind_of(obj) is Kind.CODE:  # a closure's variables could not be found again by name
            return ((None, value) for key, value in held.items() if key == "__self__")
        is_foreign = kind_of(obj) is Kind.FRAMEWORK and not libraries.is_training_object(obj)
        if not is_root and (is_foreign or is_shared(held.values())):
            return ()
        # A trainer shows its model's state_dict, which leaves out as much as it does anywhere.
        shown = {key: value for key, value in held.items() if is_root and self._is_shown(key, value)}
        parts = {
            key: each for key, each in shown.items() if kind_of(each) in _OBJECTS and not libraries.is_loader(each)
        }
        self._nested |= set(map(id, parts.values()))
        ignored, keys = libraries.ignored(obj, is_saved=is_root or id(obj) in self._nested), set(shown)
        later = self._shown_keys if is_root else ()
        entry.ignores = lambda key: key in keys or ignored(key) or key.strip("_") in later
        entry.then = {key: value for key, value in held.items() if not entry.ignores(key)}
        self.entries.append(entry)
        weights = held["_parameters"].items() if is_a(obj, "torch.nn", "Module") and "_parameters" in held else ()
        return [*entry.then.items(), *parts.items(), *((f"_parameters.{key}", value) for key, value in weights)]

    def _is_shown(self, key: str, value: Any) -> bool:
        return key.strip("_") in self._shown_keys or (bool(self._shown_keys) and id(value) in self._seen)

    def _children(self, entry: _Entry, items: Iterable[tuple[Any, Any]]) -> Iterator[tuple[_Entry, Any]]:
        for position, (key, value) in enumerate(items):
            if type(value) in SCALARS or id(value) in self._seen:
                continue
            name = entry.prefix + (str(key) if type(key) in SCALARS else f"#{position}")
            if not self._skips(name):
                child = _Entry(
                    name + ".", value, entry, None if type(key) is str and key.startswith("_parameters.") else key
                )
                child.unit = entry.unit if kind_of(value) is Kind.CONTAINER else None
                yield child, value

    def is_data(self, value: Any) -> bool:
        """Whether it holds no object with attributes, and no code."""
        parts = nested(value, sample if self._sampled else None)
        return all(
            kind_of(each) in (Kind.CONTAINER, Kind.ARRAY, Kind.RNG, Kind.OPAQUE) or _is_value(each) for each in parts
        )

    def _remember(self) -> None:
        self._holders = [each.obj if kind_of(each.obj) is Kind.CONTAINER else vars(each.obj) for each in self._cold]
        self._members = gc.get_referents(*self._holders)

    def changes(self) -> tuple[list[Change], list[Change]]:
        """Changes to numbers and flags that have stayed as they are, in a list that is the same object until they do
        not; and all other changes."""
        now = gc.get_referents(*self._holders)
        if len(now) != len(self._members) or not all(map(operator.is_, now, self._members)):
            self._sort()
        units: dict[int, Change] = {}
        moving = []
        for entry in self._hot:
            for change in self._compare(entry):
                moving.append(change) if change.holder is not None else units.setdefault(id(change.new), change)
        return self._settled, [*moving, *units.values()]

    def _sort(self) -> None:
        """An entry that changes again and again, or in more than a flag, is looked at in each save from now on."""
        cold, self._settled = [], []
        for entry in self._cold:
            before, entry.changes = entry.changes, self._compare(entry)
            is_steady = not before or [(c.name, c.new) for c in before] == [
                (c.name, c.new) for c in entry.changes if type(c.new) in SCALARS
            ]
            only_flags = all(type(change.new) is bool for change in entry.changes)
            is_simple = all(
                type(c.new) in SCALARS and (type(c.old) in SCALARS or c.old is ABSENT) for c in entry.changes
            )
            if is_simple and (only_flags or is_steady) and not self._was_rebuilt(entry):
                cold.append(entry)
                self._settled += entry.changes
            else:
                self._hot.append(entry)
                entry.changes = []
        self._cold = cold
        self._remember()

    def _was_rebuilt(self, entry: _Entry) -> bool:
        """Whether it has a new container in the place of an equal one. That one has no entry, and may change."""
        then, held = entry.then or {}, members(entry.obj) if entry.then else {}
        return any(type(old) not in SCALARS and held.get(key) is not old for key, old in then.items())

    def _compare(self, entry: _Entry) -> list[Change]:
        if entry.then is None:
            if entry.contents is not None and entry.contents.is_same():
                return []
            entry.contents = None if kind_of(entry.obj) is Kind.ARRAY else entry.contents  # once changed, always saved
            unit = entry.unit or entry
            found = [Change(unit.prefix[:-1], unit.owner, None, None, unit.obj, unit.obj)]
            return found if unit.is_attached() and not self._skips(found[0].name) else []
        then, now, found = entry.then, members(entry.obj), []
        for key, new in [*now.items(), *((key, ABSENT) for key in then if key not in now)]:
            old = then.get(key, ABSENT)
            if old is new or (old is ABSENT and entry.ignores(key)) or _is_equal(old, new):
                continue
            name = f"{entry.prefix}{key}"
            if not self._skips(name) and not libraries.is_incidental(
                entry.obj, key, None if old is ABSENT else old, new
            ):
                found.append(Change(name, entry.owner, entry.obj, key, old, new))
        return found if found and entry.is_attached() else []

    def first_attribute(self, among: Iterable[str]) -> tuple[Any, str] | None:
        """The outermost object with one of these attributes, and which."""
        found = ((entry.obj, key) for entry in self.entries for key in among if key in (entry.then or ()))
        return next((pair for pair in found if not isinstance(pair[0], dict)), None)

    def places(self) -> Mapping[str, Any]:
        """The watched objects, by the prefix of their members' names."""
        return {entry.prefix: entry.obj for entry in reversed(self.entries)}


def shown_name(name: str) -> str:
    """Without the dicts in which a torch module keeps its members."""
    return _INTERNAL.sub("", f"/{name}")[1:]


def _is_value(obj: Any) -> bool:
    return is_a(obj, "jax", "Array")


def _is_equal(old: Any, new: Any) -> bool:
    """Frameworks rebuild containers and frozen records, as NNX does after each jitted call."""
    is_frozen = getattr(getattr(old, "__dataclass_params__", None), "frozen", False)
    if old is new or type(old) is not type(new) or not (is_frozen or isinstance(old, tuple | list | Mapping)):
        return is_same_value(old, new)
    then, now = members(old), members(new)
    return then.keys() == now.keys() and all(_is_equal(then[key], now[key]) for key in then)
