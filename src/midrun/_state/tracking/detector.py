"""Finding what has changed below one object of the state, such as a model, since tracking began.

Each object and container that it leads to gets an `_Entry`, which remembers its members. Arrays and RNGs change in
place, so their entries keep a digest instead.

This runs while a save stalls training, and a model has thousands of entries, of which few ever change. So entries are
*cold* or *hot*. The members of all cold entries are compared with those at the previous save in one pass, by identity,
using `gc.get_referents`. Only if that finds a difference are they examined one by one, and an entry that keeps changing
becomes hot. Hot entries, which include all arrays and RNGs, are examined at every save.

Where this falls short: of a dataset's long containers and large arrays, a save compares only a sample. The rest is left
to `compare_in_full`, which runs in the background, so such a change may be noticed a few saves late.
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
from midrun._introspect.kinds import SCALARS, Kind, is_a, is_buffer, is_shared, is_table, kind_of, slots
from midrun._introspect.walk import is_sampled, members, nested, sample, walk
from midrun._state.tracking import compat

ABSENT: Any = type("Absent", (), {})()  # the value of an attribute that does not exist
_UNNAMED = object()  # the key of a torch parameter, which is not in its module's `vars`
_MAX_OTHER_PATHS = 8  # how many further paths to one object are remembered
_OBJECTS = (Kind.OBJECT, Kind.FRAMEWORK)
_INTERNAL = re.compile(rf"(?<=[./])({compat.BUFFERS}|{compat.SUBMODULES}|{compat.PARAMETERS})\.")
_PARAMETER_PREFIX = f"{compat.PARAMETERS}."


class Difference(NamedTuple):
    """One attribute or key that has changed from `old` to `new`, or one object that has changed in place."""

    name: str
    owners: tuple[int, ...]  # the ids of the objects above it, the nearest first
    holder: Any  # None if `new` is the same object, changed in place
    key: Any
    old: Any
    new: Any
    is_shared: bool = False  # within an object that other threads may use


class _Entry:
    """An object, and one path to it. `prefix` is its name, with a separator after it."""

    __slots__ = (
        "baseline",
        "contents",
        "differences",
        "full",
        "ignores",
        "is_shared",
        "key",
        "obj",
        "other_paths",
        "owners",
        "parent",
        "prefix",
        "saved_as",
    )

    def __init__(self, prefix: str, obj: Any, parent: "_Entry | None", key: Any) -> None:
        self.prefix, self.obj, self.parent, self.key = prefix, obj, parent, key
        above = () if parent is None else parent.owners
        self.owners: tuple[int, ...] = (id(obj), *above) if parent is None or kind_of(obj) in _OBJECTS else above
        self.other_paths: tuple[_Entry, ...] = ()  # further paths to it
        self.saved_as: _Entry | None = None  # the outermost container of plain data around it, which is saved whole
        self.is_shared = False
        self.ignores: Callable[[Any], Any] = _never
        self.baseline: dict[Any, Any] | None = None  # its members at the start, if they are compared one by one
        self.contents: Contents | None = None  # a digest or copy, if it is compared as a whole
        self.full: FullDigest | None = None  # for the slow comparison, if `contents` has only a sample
        self.differences: list[Difference] = []

    def is_same(self) -> bool:
        checks = [each for each in (self.contents, self.full) if each is not None]
        return bool(checks) and all(each.is_same() for each in checks)

    def current_prefix(self) -> str | None:
        """The prefix of the first path that still leads to the object, if any does."""
        return next((path.prefix for path in (self, *self.other_paths) if path._follow() is self.obj), None)

    def _follow(self) -> Any:
        """What this path leads to now."""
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


class ChangeDetector:
    """Remembers all that can be reached from some objects, and lists what has changed since.

    Args:
        roots: those objects, each with the prefix of its attributes' names.
        seen: by id, the objects that are saved or tracked already. Those found here are added.
        is_saved: whether an array is the same memory as one that is saved.
        state_dict_keys: the keys of the root's `state_dict`.
        skips: a test for names that are not to be tracked.
        sampled: follow only a `sample` of long containers and of large arrays, as for a dataset.
    """

    def __init__(
        self,
        roots: list[tuple[str, Any]],
        seen: dict[int, Any],
        *,
        is_saved: Callable[[Any], bool],
        state_dict_keys: set[str],
        skips: Callable[[str], bool],
        sampled: bool,
    ) -> None:
        self._seen, self._is_saved, self._state_dict_keys = seen, is_saved, state_dict_keys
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
        # These refer to every array of the state, and would keep alive those that training replaces.
        del self._seen, self._is_saved
        self._hot = [entry for entry in self.entries if self._is_hot(entry)]
        self._cold = [entry for entry in self.entries if not self._is_hot(entry)]
        self._stable: list[Difference] = []
        self._remember_cold_members()

    def _is_hot(self, entry: _Entry) -> bool:
        is_plain = kind_of(entry.obj) in (Kind.CONTAINER, Kind.OBJECT, Kind.FRAMEWORK) and not slots(entry.obj)
        # A lone root may replace its whole state at each step. As a cold entry, it would keep the old one alive.
        is_sampled = entry.full is not None or (entry.contents is not None and entry.contents.then is None)
        return not is_plain or is_sampled or (entry.parent is None and len(self._roots) == 1)

    def _expand(self, entry: _Entry, obj: Any) -> Iterable[tuple[_Entry, Any]]:
        """Record an entry's present value, and return its children, for `walk`."""
        kind = kind_of(obj)
        if is_buffer(obj):
            entry.contents = Contents(obj, copies=False)
            self.entries.append(entry)
        if kind is Kind.OPAQUE or compat.is_opaque(obj):
            return ()
        if is_table(obj):
            entry.full = FullDigest(obj)
            self.entries.append(entry)
            return ()
        if kind in (Kind.ARRAY, Kind.RNG, Kind.STREAM):
            if not (self._is_saved(obj) if kind is Kind.ARRAY else kind is Kind.RNG and rng.is_global(obj)):
                # A sample is enough for a parameter, since training changes all of its values or none.
                sampled = kind is Kind.ARRAY and (self._sampled or is_a(obj, "torch.nn", "Parameter"))
                entry.contents = Contents(obj, copies=False, sampled=sampled)
                entry.full = FullDigest(obj) if sampled and self._sampled and entry.contents.is_partial else None
                self.entries.append(entry)
            return ()
        items = self._expand_container(entry) if kind is Kind.CONTAINER else self._expand_object(entry)
        return self._children(entry, items)

    def _expand_container(self, entry: _Entry) -> Iterable[tuple[Any, Any]]:
        obj, parent = entry.obj, entry.parent
        in_module = parent is not None and compat.is_torch_module(parent.obj)
        if in_module and entry.key in compat.HOOKS:
            entry.ignores = lambda key: compat.is_library_code(obj.get(key, print))
        elif in_module and entry.key == compat.BUFFERS and parent is not None:
            unsaved = compat.non_persistent_buffers(parent.obj)
            entry.ignores = lambda key: key not in unsaved
        elif (
            entry.saved_as is None and not isinstance(obj, tuple) and not (in_module and entry.key == compat.SUBMODULES)
        ):
            entry.saved_as = entry if self.is_data(obj) else None
        sampled = self._sampled and is_sampled(obj)
        by_key = entry.saved_as is None and isinstance(obj, dict)
        if by_key and (entry.ignores is not _never or all(type(key) is str for key in obj)):
            entry.baseline = {key: value for key, value in obj.items() if not entry.ignores(key)}
            self.entries.append(entry)
            return entry.baseline.items()
        if sampled or not isinstance(obj, tuple):
            entry.contents = Contents(obj, sampled=sampled)
            entry.full = FullDigest(obj, entry.owners) if sampled else None
            self.entries.append(entry)
        return sample(obj) if self._sampled else members(obj).items()

    def _expand_object(self, entry: _Entry) -> Iterable[tuple[Any, Any]]:
        obj, is_root = entry.obj, entry.parent is None
        held = members(obj)
        if kind_of(obj) is Kind.CODE:  # a closure's variables could not be found again by name
            return (item for item in held.items() if item[0] == "__self__")
        if not is_root and kind_of(obj) is Kind.FRAMEWORK and not compat.is_training_object(obj):
            return ()
        if not is_root and is_shared(held.values()):
            entry.is_shared, entry.baseline = True, dict(held)
            self.entries.append(entry)
            return ()
        # Attributes that the root's state_dict holds are saved already. But look inside those that are objects: a
        # trainer's state_dict includes its model's, which leaves out the model's other attributes.
        in_state_dict = {
            key: value
            for key, value in held.items()
            if is_root and (self._is_in_state_dict(key, held) or (self._state_dict_keys and id(value) in self._seen))
        }
        parts = {
            key: each for key, each in in_state_dict.items() if kind_of(each) in _OBJECTS and not compat.is_loader(each)
        }
        self._nested |= set(map(id, parts.values()))
        ignored, keys = compat.ignored(obj, is_saved=is_root or id(obj) in self._nested), set(in_state_dict)
        entry.ignores = lambda key: (
            key in keys or ignored(key) or (is_root and self._is_in_state_dict(key, members(obj)))
        )
        entry.baseline = {key: value for key, value in held.items() if not entry.ignores(key)}
        self.entries.append(entry)
        weights = held[compat.PARAMETERS].items() if compat.is_torch_module(obj) and compat.PARAMETERS in held else ()
        return [
            *entry.baseline.items(),
            *parts.items(),
            *((f"{_PARAMETER_PREFIX}{key}", value) for key, value in weights),
        ]

    def _is_in_state_dict(self, key: str, held: Mapping[str, Any]) -> bool:
        """The attribute `_scale` may be there as `scale`, unless that is another attribute."""
        bare = key.strip("_")
        return key in self._state_dict_keys or (bare in self._state_dict_keys and bare not in held)

    def _children(self, entry: _Entry, items: Iterable[tuple[Any, Any]]) -> Iterator[tuple[_Entry, Any]]:
        for position, (key, value) in enumerate(items):
            if type(value) in SCALARS or (id(value) in self._seen and id(value) not in self._by_id):
                continue
            name = entry.prefix + (str(key) if type(key) in SCALARS else f"#{position}")
            if not self._skips(name):
                is_weight = type(key) is str and key.startswith(_PARAMETER_PREFIX)
                child = _Entry(name + ".", value, entry, _UNNAMED if is_weight else key)
                child.saved_as = entry.saved_as if kind_of(value) is Kind.CONTAINER else None
                if (first := self._by_id.setdefault(id(value), child)) is child:
                    yield child, value
                elif len(first.other_paths) < _MAX_OTHER_PATHS:
                    first.other_paths += (child,)

    def is_data(self, value: Any) -> bool:
        """Whether it is plain data: it holds no object with attributes, and no code."""
        parts = nested(value, sample if self._sampled else None)
        return all(
            kind_of(each) in (Kind.CONTAINER, Kind.ARRAY, Kind.RNG, Kind.OPAQUE) or _is_jax_array(each)
            for each in parts
        )

    def _remember_cold_members(self) -> None:
        self._cold_holders = [
            each.obj if kind_of(each.obj) is Kind.CONTAINER else vars(each.obj) for each in self._cold
        ]
        self._cold_members = gc.get_referents(*self._cold_holders)

    def changes(self) -> tuple[list[Difference], list[Difference]]:
        """All changes since tracking began, as two lists: the stable ones and the volatile ones.

        A stable change is one to a number or flag of a cold entry. That list is the same object for as long as no cold
        entry changes.
        """
        now = gc.get_referents(*self._cold_holders)
        if len(now) != len(self._cold_members) or not all(map(operator.is_, now, self._cold_members)):
            self._reclassify()
        containers: dict[int, Difference] = {}
        volatile = []
        for entry in self._hot:
            for change in self._compare(entry):
                volatile.append(change) if change.holder is not None else containers.setdefault(id(change.new), change)
        return self._stable, [*volatile, *containers.values()]

    def _reclassify(self) -> None:
        """Examine each cold entry. One that has changed repeatedly, or in more than a scalar, becomes hot."""
        cold, self._stable = [], []
        for entry in self._cold:
            before, found = entry.differences, self._compare(entry)
            is_simple = all(type(each.new) in SCALARS and _is_scalar(each.old) for each in found) and not _was_rebuilt(
                entry
            )
            if is_simple and (not before or before == found or all(type(each.new) is bool for each in found)):
                entry.differences = found
                cold.append(entry)
                self._stable += found
            else:
                self._hot.append(entry)
        self._cold = cold
        self._remember_cold_members()

    def _compare(self, entry: _Entry) -> list[Difference]:
        if entry.baseline is None:
            if entry.is_same():
                return []
            if kind_of(entry.obj) is Kind.ARRAY:  # once changed it is always saved, and needs no digest
                entry.contents = entry.full = None
            elif entry.full is not None:
                entry.full.has_changed = True
            saved_as = entry.saved_as or entry
            name = (saved_as.current_prefix() or "")[:-1]
            return (
                [Difference(name, saved_as.owners, None, None, saved_as.obj, saved_as.obj)]
                if name and not self._skips(name)
                else []
            )
        baseline, now = entry.baseline, members(entry.obj)
        pairs = [(key, baseline.get(key, ABSENT), now.get(key, ABSENT)) for key in {**now, **baseline}]
        pairs = [
            each for each in pairs if each[1] is not each[2] and not (each[1] is ABSENT and entry.ignores(each[0]))
        ]
        if not pairs or (prefix := entry.current_prefix()) is None:
            return []
        return [
            Difference(f"{prefix}{key}", entry.owners, entry.obj, key, old, new, entry.is_shared)
            for key, old, new in pairs
            if not self._is_equal(old, new) and not self._skips(f"{prefix}{key}")
            if not compat.is_incidental(entry.obj, key, None if old is ABSENT else old, new)
        ]

    def _is_equal(self, old: Any, new: Any) -> bool:
        """Compares containers and frozen records by value, since frameworks rebuild them, as NNX does in each step."""
        is_frozen = getattr(getattr(old, "__dataclass_params__", None), "frozen", False)
        if old is new or type(old) is not type(new) or not (is_frozen or isinstance(old, tuple | list | Mapping)):
            return is_same_value(old, new)
        entry = self._by_id.get(id(old))
        if entry is not None and entry.contents is not None and not entry.is_same():
            return False
        baseline, now = members(old) if entry is None or entry.baseline is None else entry.baseline, members(new)
        return baseline.keys() == now.keys() and all(self._is_equal(baseline[key], now[key]) for key in baseline)

    def compare_in_full(self) -> list[str]:
        """Compare all of what is only sampled. Returns the names that `changes` has missed so far, and now lists."""
        named = [((entry.saved_as or entry).prefix[:-1], entry.full) for entry in self._hot]
        return [display_name(name) for name, full in named if full and not self._skips(name) and full.compare()]

    def first_attribute(self, among: Iterable[str]) -> tuple[Any, str] | None:
        """The outermost object that has one of these attributes, and which one."""
        found = ((entry.obj, key) for entry in self.entries for key in among if key in (entry.baseline or ()))
        return next((pair for pair in found if not isinstance(pair[0], dict)), None)

    def objects_by_prefix(self) -> Mapping[str, Any]:
        """The tracked objects, by the prefix of their members' names."""
        return {path.prefix: entry.obj for entry in reversed(self.entries) for path in (entry, *entry.other_paths)}


def display_name(name: str) -> str:
    """The name as the user would write it, without the dicts in which a torch module keeps its members."""
    return _INTERNAL.sub("", f"/{name}")[1:]


def _is_jax_array(obj: Any) -> bool:
    return is_a(obj, "jax", "Array")


def _is_scalar(value: Any) -> bool:
    return value is ABSENT or type(value) in SCALARS


def _was_rebuilt(entry: _Entry) -> bool:
    """Whether it has a new container in the place of an equal one. That one has no entry, and may change."""
    baseline, held = entry.baseline or {}, members(entry.obj) if entry.baseline else {}
    return any(type(old) not in SCALARS and held.get(key) is not old for key, old in baseline.items())
