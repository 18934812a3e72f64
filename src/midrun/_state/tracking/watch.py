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
from midrun._introspect.full import FullDigest
from midrun._introspect.kinds import SCALARS, Kind, is_a, is_shared, is_table, kind_of, slots
from midrun._introspect.walk import is_sampled, members, nested, sample, walk
from midrun._state.tracking import libraries

ABSENT: Any = type("Absent", (), {})()
_UNNAMED = object()  # the key of a module's parameter, which is no member of the module itself
_PATHS = 8  # further ones that are kept to one object
_OBJECTS = (Kind.OBJECT, Kind.FRAMEWORK)
_INTERNAL = re.compile(r"(?<=[./])_(buffers|modules|parameters)\.")


class Difference(NamedTuple):
    name: str
    owners: tuple[int, ...]  # the ids of the objects above it, the nearest first
    holder: Any  # None if `new` is the same object, changed in place
    key: Any
    old: Any
    new: Any
    is_shared: bool = False  # within an object that other threads may use


class _Entry:
    """An object, and one path to it. Its name is `prefix` without the last character."""

    __slots__ = (
        "contents",
        "differences",
        "full",
        "ignores",
        "is_shared",
        "key",
        "obj",
        "others",
        "owners",
        "parent",
        "prefix",
        "then",
        "unit",
    )

    def __init__(self, prefix: str, obj: Any, parent: "_Entry | None", key: Any) -> None:
        self.prefix, self.obj, self.parent, self.key = prefix, obj, parent, key
        above = () if parent is None else parent.owners
        self.owners: tuple[int, ...] = (id(obj), *above) if parent is None or kind_of(obj) in _OBJECTS else above
        self.others: tuple[_Entry, ...] = ()  # further paths to it
        self.unit: _Entry | None = None  # the outermost container of mere data around it, which is saved whole
        self.is_shared = False
        self.ignores: Callable[[Any], Any] = _never
        self.then: dict[Any, Any] | None = None  # its members, if they are looked at one by one
        self.contents: Contents | None = None  # otherwise
        self.full: FullDigest | None = None  # if `contents` has only a sample
        self.differences: list[Difference] = []

    def is_same(self) -> bool:
        checks = [each for each in (self.contents, self.full) if each is not None]
        return bool(checks) and all(each.is_same() for each in checks)

    def current_prefix(self) -> str | None:
        """Of the first path that still leads to it."""
        return next((path.prefix for path in (self, *self.others) if path._follow() is self.obj), None)

    def _follow(self) -> Any:
        keys, root = [], self
        while root.parent is not None:
            if root.key is _UNNAMED:
                return self.obj
            keys.append(root.key)
            root = root.parent
        obj = root.obj
        for key in reversed(keys):
            if isinstance(obj, list | tuple | deque):
                obj = obj[key] if type(key) is int and key < len(obj) else ABSENT
            else:
                obj = members(obj).get(key, ABSENT)
        return obj


def _never(key: Any) -> bool:
    return False


class Watch:
    """Remembers all that can be reached from some objects.

    Args:
        roots: those objects, by the prefix of their attributes' names.
        seen: objects by id that are saved, or watched already. Those found here are added.
        is_saved: whether an array is the same memory as one that is saved.
        shown_keys: those of the root's `state_dict`.
        skips: a test for names that are not to be watched.
        sampled: follow only a `sample` of long containers and of large arrays, as for a dataset. See `compare_in_full`.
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
        self._by_id: dict[int, _Entry] = {}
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
        self._settled: list[Difference] = []
        self._remember()

    def _is_hot(self, entry: _Entry) -> bool:
        is_plain = kind_of(entry.obj) in (Kind.CONTAINER, Kind.OBJECT, Kind.FRAMEWORK) and not slots(entry.obj)
        # An object that shows a state may replace that at each step, and the old one must not be kept alive.
        is_sampled = entry.full is not None or (entry.contents is not None and entry.contents.then is None)
        return not is_plain or is_sampled or (entry.parent is None and len(self._roots) == 1)

    def _expand(self, entry: _Entry, obj: Any) -> Iterable[tuple[_Entry, Any]]:
        kind = kind_of(obj)
        if kind is Kind.OPAQUE or libraries.is_closed(obj):
            return ()
        if is_table(obj):
            entry.full = FullDigest(obj)
            self.entries.append(entry)
            return ()
        if kind in (Kind.ARRAY, Kind.RNG, Kind.STREAM):
            if not (self._is_saved(obj) if kind is Kind.ARRAY else kind is Kind.RNG and rng.is_global(obj)):
                # Training changes all of a weight, if any.
                sampled = kind is Kind.ARRAY and (self._sampled or is_a(obj, "torch.nn", "Parameter"))
                entry.contents = Contents(obj, copies=False, sampled=sampled)
                entry.full = FullDigest(obj) if sampled and self._sampled and entry.contents.is_partial else None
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
        sampled = self._sampled and is_sampled(obj)
        by_key = entry.unit is None and isinstance(obj, dict)
        if by_key and (entry.ignores is not _never or all(type(key) is str for key in obj)):
            entry.then = {key: value for key, value in obj.items() if not entry.ignores(key)}
            self.entries.append(entry)
            return entry.then.items()
        if sampled or not isinstance(obj, tuple):
            entry.contents = Contents(obj, sampled=sampled)
            entry.full = FullDigest(obj, entry.owners) if sampled else None
            self.entries.append(entry)
        return sample(obj) if self._sampled else members(obj).items()

    def _object(self, entry: _Entry) -> Iterable[tuple[Any, Any]]:
        obj, is_root = entry.obj, entry.parent is None
        held = members(obj)
        if kind_of(obj) is Kind.CODE:  # a closure's variables could not be found again by name
            return (item for item in held.items() if item[0] == "__self__")
        if not is_root and kind_of(obj) is Kind.FRAMEWORK and not libraries.is_training_object(obj):
            return ()
        if not is_root and is_shared(held.values()):
            entry.is_shared, entry.then = True, dict(held)
            self.entries.append(entry)
            return ()
        # A trainer shows its model's state_dict, which leaves out as much as it does anywhere.
        shown = {
            key: value
            for key, value in held.items()
            if is_root and (self._is_shown(key, held) or (self._shown_keys and id(value) in self._seen))
        }
        parts = {
            key: each for key, each in shown.items() if kind_of(each) in _OBJECTS and not libraries.is_loader(each)
        }
        self._nested |= set(map(id, parts.values()))
        ignored, keys = libraries.ignored(obj, is_saved=is_root or id(obj) in self._nested), set(shown)
        entry.ignores = lambda key: key in keys or ignored(key) or (is_root and self._is_shown(key, members(obj)))
        entry.then = {key: value for key, value in held.items() if not entry.ignores(key)}
        self.entries.append(entry)
        weights = held["_parameters"].items() if is_a(obj, "torch.nn", "Module") and "_parameters" in held else ()
        return [*entry.then.items(), *parts.items(), *((f"_parameters.{key}", value) for key, value in weights)]

    def _is_shown(self, key: str, held: Mapping[str, Any]) -> bool:
        """`_scale` may be shown as `scale`, unless that is another attribute."""
        bare = key.strip("_")
        return key in self._shown_keys or (bare in self._shown_keys and bare not in held)

    def _children(self, entry: _Entry, items: Iterable[tuple[Any, Any]]) -> Iterator[tuple[_Entry, Any]]:
        for position, (key, value) in enumerate(items):
            if type(value) in SCALARS or (id(value) in self._seen and id(value) not in self._by_id):
                continue
            name = entry.prefix + (str(key) if type(key) in SCALARS else f"#{position}")
            if not self._skips(name):
                is_weight = type(key) is str and key.startswith("_parameters.")
                child = _Entry(name + ".", value, entry, _UNNAMED if is_weight else key)
                child.unit = entry.unit if kind_of(value) is Kind.CONTAINER else None
                if (first := self._by_id.setdefault(id(value), child)) is child:
                    yield child, value
                elif len(first.others) < _PATHS:
                    first.others += (child,)

    def is_data(self, value: Any) -> bool:
        """Whether it holds no object with attributes, and no code."""
        parts = nested(value, sample if self._sampled else None)
        return all(
            kind_of(each) in (Kind.CONTAINER, Kind.ARRAY, Kind.RNG, Kind.OPAQUE) or _is_value(each) for each in parts
        )

    def _remember(self) -> None:
        self._holders = [each.obj if kind_of(each.obj) is Kind.CONTAINER else vars(each.obj) for each in self._cold]
        self._members = gc.get_referents(*self._holders)

    def changes(self) -> tuple[list[Difference], list[Difference]]:
        """Changes to numbers and flags that have stayed as they are, in a list that is the same object until they do
        not; and all other changes."""
        now = gc.get_referents(*self._holders)
        if len(now) != len(self._members) or not all(map(operator.is_, now, self._members)):
            self._sort()
        units: dict[int, Difference] = {}
        moving = []
        for entry in self._hot:
            for change in self._compare(entry):
                moving.append(change) if change.holder is not None else units.setdefault(id(change.new), change)
        return self._settled, [*moving, *units.values()]

    def _sort(self) -> None:
        """An entry that changes again and again, or in more than a flag, is looked at in each save from now on."""
        cold, self._settled = [], []
        for entry in self._cold:
            before, found = entry.differences, self._compare(entry)
            is_simple = all(type(each.new) in SCALARS and _is_scalar(each.old) for each in found) and not _was_rebuilt(
                entry
            )
            if is_simple and (not before or before == found or all(type(each.new) is bool for each in found)):
                entry.differences = found
                cold.append(entry)
                self._settled += found
            else:
                self._hot.append(entry)
        self._cold = cold
        self._remember()

    def _compare(self, entry: _Entry) -> list[Difference]:
        if entry.then is None:
            if entry.is_same():
                return []
            if kind_of(entry.obj) is Kind.ARRAY:  # once changed it is always saved, and needs no digest
                entry.contents = entry.full = None
            elif entry.full is not None:
                entry.full.has_changed = True
            unit = entry.unit or entry
            name = (unit.current_prefix() or "")[:-1]
            return (
                [Difference(name, unit.owners, None, None, unit.obj, unit.obj)]
                if name and not self._skips(name)
                else []
            )
        then, now = entry.then, members(entry.obj)
        pairs = [(key, then.get(key, ABSENT), now.get(key, ABSENT)) for key in {**now, **then}]
        pairs = [
            each for each in pairs if each[1] is not each[2] and not (each[1] is ABSENT and entry.ignores(each[0]))
        ]
        if not pairs or (prefix := entry.current_prefix()) is None:
            return []
        return [
            Difference(f"{prefix}{key}", entry.owners, entry.obj, key, old, new, entry.is_shared)
            for key, old, new in pairs
            if not self._is_equal(old, new) and not self._skips(f"{prefix}{key}")
            if not libraries.is_incidental(entry.obj, key, None if old is ABSENT else old, new)
        ]

    def _is_equal(self, old: Any, new: Any) -> bool:
        """Frameworks rebuild containers and frozen records, as NNX does after each jitted call."""
        is_frozen = getattr(getattr(old, "__dataclass_params__", None), "frozen", False)
        if old is new or type(old) is not type(new) or not (is_frozen or isinstance(old, tuple | list | Mapping)):
            return is_same_value(old, new)
        entry = self._by_id.get(id(old))
        if entry is not None and entry.contents is not None and not entry.is_same():
            return False
        then, now = members(old) if entry is None or entry.then is None else entry.then, members(new)
        return then.keys() == now.keys() and all(self._is_equal(then[key], now[key]) for key in then)

    def compare_in_full(self) -> list[str]:
        """The slow part of the comparison. Returns the names of what `changes` has not shown so far, and now will."""
        named = [((entry.unit or entry).prefix[:-1], entry.full) for entry in self._hot]
        return [shown_name(name) for name, full in named if full and not self._skips(name) and full.compare()]

    def first_attribute(self, among: Iterable[str]) -> tuple[Any, str] | None:
        """The outermost object with one of these attributes, and which."""
        found = ((entry.obj, key) for entry in self.entries for key in among if key in (entry.then or ()))
        return next((pair for pair in found if not isinstance(pair[0], dict)), None)

    def places(self) -> Mapping[str, Any]:
        """The watched objects, by the prefix of their members' names."""
        return {path.prefix: entry.obj for entry in reversed(self.entries) for path in (entry, *entry.others)}


def shown_name(name: str) -> str:
    """Without the dicts in which a torch module keeps its members."""
    return _INTERNAL.sub("", f"/{name}")[1:]


def _is_value(obj: Any) -> bool:
    return is_a(obj, "jax", "Array")


def _is_scalar(value: Any) -> bool:
    return value is ABSENT or type(value) in SCALARS


def _was_rebuilt(entry: _Entry) -> bool:
    """Whether it has a new container in the place of an equal one. That one has no entry, and may change."""
    then, held = entry.then or {}, members(entry.obj) if entry.then else {}
    return any(type(old) not in SCALARS and held.get(key) is not old for key, old in then.items())
