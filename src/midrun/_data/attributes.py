"""What a sampler or dataset keeps in its attributes, such as a generator, a counter or a list that it shuffles.

Few offer a `state_dict`, so midrun looks for itself, and saves what has changed since the loader was wrapped.
"""

import copy
import inspect
import io
import itertools
import operator
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sized
from functools import partial
from typing import Any

import numpy as np

from midrun import _frameworks
from midrun._data.fingerprint import fingerprint, is_a
from midrun._tree.builtin import refill
from midrun._tree.nodes import Controls

_HOLDERS = 10_000
_LARGE_BYTES = 64 << 20  # an array beyond this is taken for data that does not change
_LONG = 10_000  # and so are the items of a container beyond this
_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_DICTS = (dict, OrderedDict, defaultdict, Counter)
_BITS = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}

Changes = dict[str, dict[str, Any]]


def is_data(value: Any) -> bool:
    """Whether it can be saved, and loaded again with no target to lend it types."""
    kind = type(value)
    if kind in _DICTS:
        return all(map(_is_plain, value)) and all(map(is_data, value.values()))
    if kind in (list, tuple, deque):
        return all(map(is_data, value))
    if kind is np.ndarray or isinstance(value, np.generic):
        return not value.dtype.hasobject
    return _is_bare_tensor(value) or is_a(value, "jax", "Array") or _is_plain(value)


def _is_bare_tensor(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("torch"), "Tensor", None)


def _is_global(generator: Any) -> bool:
    return generator is np.random.mtrand._rand or generator is getattr(
        sys.modules.get("torch"), "default_generator", None
    )


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) in (tuple, set, frozenset) else type(value) in _SCALARS


def _nothing(obj: Any) -> bool:
    return False


def holders(root: Any, skip: Callable[[Any], bool] = _nothing) -> dict[str, Any]:
    """`root`, and the samplers, datasets, readers and transforms below it, by path."""
    found, seen, queue = dict[str, Any](), set(), deque([("", root)])
    while queue and len(found) < _HOLDERS:
        path, obj = queue.popleft()
        if id(obj) in seen or skip(obj):
            continue
        seen.add(id(obj))
        if isinstance(obj, list | tuple | dict):
            items = obj.items() if isinstance(obj, dict) else enumerate(obj)
            queue += [(f"{path}{key}.", item) for key, item in itertools.islice(items, 1000) if _is_holder(item)]
        elif inspect.ismethod(obj):
            queue.append((path, obj.__self__))
        elif _is_holder(obj):
            found[path] = obj
            queue += [(f"{path}{name}.", value) for name, value in _vars(obj).items()]
    return found


def _vars(holder: Any) -> dict[str, Any]:
    return holder.keywords if isinstance(holder, partial) else vars(holder)


def _is_holder(obj: Any) -> bool:
    if not hasattr(obj, "__dict__") or inspect.isfunction(obj) or inspect.isclass(obj):
        return False
    if isinstance(obj, np.ndarray | io.IOBase) or is_a(obj, "torch", "Tensor") or is_a(obj, "jax", "Array"):
        return False
    # A model is the training loop's, even if a sampler looks at it. Transforms are modules too, with no weights.
    if is_a(obj, "torch.nn", "Module") and next(itertools.chain(obj.parameters(), obj.buffers()), None) is not None:
        return False
    return callable(obj) or any(hasattr(type(obj), name) for name in ("__iter__", "__getitem__", "state_dict"))


def held_generators(root: Any) -> list[Controls]:
    values = {id(value): value for holder in holders(root).values() for value in _vars(holder).values()}
    # The global ones are seeded anyway.
    return list(filter(None, map(_frameworks.generator_finder(), itertools.filterfalse(_is_global, values.values()))))


class _Kept:
    """An object, and what it held at one time."""

    __slots__ = ("contents", "obj", "parts")

    def __init__(self, obj: Any, depth: int = 3) -> None:
        self.obj, self.parts = obj, list[_Kept]()
        self.contents: Any = None
        if isinstance(obj, list | deque | set | dict):
            self.contents = dict(obj) if isinstance(obj, dict) else list(obj)
            if depth and len(obj) <= _LONG:
                self.parts = [_Kept(item, depth - 1) for item in _items(obj) if type(item) not in _SCALARS]
        elif (type(obj) is np.ndarray or _is_bare_tensor(obj)) and _is_small(obj):
            self.contents = _values(obj).copy()

    def is_intact(self) -> bool:
        return self.has_same_items() and all(part.is_intact() for part in self.parts)

    def has_same_items(self) -> bool:
        obj, then = self.obj, self.contents
        if then is None:
            return True
        if isinstance(then, np.ndarray):
            return bool(_values(obj).tobytes() == then.tobytes())
        same_keys = obj.keys() == then.keys() if isinstance(obj, dict) else len(obj) == len(then)
        return same_keys and all(map(operator.is_, _items(obj), _items(then)))

    def put_back(self) -> Any:
        if not self.has_same_items():
            _overwrite(self.obj, self.contents)
        for part in self.parts:
            part.put_back()
        return self.obj


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _is_small(array: Any) -> bool:
    try:
        return array.nbytes <= _LARGE_BYTES and bool(_values(array).flags.writeable)
    except (TypeError, RuntimeError):  # a tensor that NumPy cannot view
        return False


def _values(array: Any) -> Any:
    return array.detach().numpy() if _is_bare_tensor(array) else array


def _overwrite(obj: Any, contents: Any) -> None:
    if isinstance(obj, np.ndarray) or _is_bare_tensor(obj):
        _values(obj)[...] = _values(contents)
    else:
        refill(obj, contents, True)


class Attributes:
    """Those of an object and its `holders`, as they are when this is made. With `only`, just the attributes whose
    names pass it, and `root` is the holders by path."""

    def __init__(
        self, root: Any, skip: Callable[[Any], bool] = _nothing, only: Callable[[str], bool] | None = None
    ) -> None:
        self._root, self._skip, self._only = root, skip, only
        self._kept = [
            (path, holder, {name: _Kept(value) for name, value in self._watched(_vars(holder))})
            for path, holder in (holders(root, skip) if only is None else root).items()
        ]
        self._drawn = {name: (value, controls.get()) for name, value, controls in self._generators()}

    @property
    def _holders(self) -> list[tuple[str, dict[str, Any], dict[str, _Kept]]]:
        # Asked for each time, since a copy that is sent to a worker has other dicts.
        return [(path, _vars(holder), kept) for path, holder, kept in self._kept]

    def _watched(self, attributes: dict[str, Any]) -> list[tuple[str, Any]]:
        named = (item for item in attributes.items() if self._only is None or self._only(item[0]))
        return [(name, value) for name, value in named if not self._skip(value)]

    def now(self) -> "Attributes":
        return Attributes(self._root, self._skip, self._only)

    def put_back(self) -> None:
        """Undo everything since, in place."""
        for _, attributes, kept in self._holders:
            for name in [name for name, _ in self._watched(attributes) if name not in kept]:
                del attributes[name]
            attributes.update({name: each.put_back() for name, each in kept.items()})
        finder = _frameworks.generator_finder()
        for value, state in self._drawn.values():
            finder(value).set(state)  # type: ignore[union-attr]

    def changes(self) -> Changes:
        """Every generator, since it may not have been seeded, and the other data that has changed."""
        changes: Changes = {name: {"generator": controls.get()} for name, _, controls in self._generators()}
        for path, attributes, kept in self._holders:
            for name, value in self._watched(attributes):
                if change := _change(kept.get(name), value):
                    changes[path + name] = change
        return changes

    def replaced_by_objects(self) -> list[str]:
        """Collections, such as a DataFrame, that have been replaced and are not among the `changes`."""
        return [
            path + name
            for path, attributes, kept in self._holders
            for name, value in self._watched(attributes)
            if name in kept and value is not kept[name].obj and isinstance(kept[name].obj, Sized)
            if not _same_scalar(value, kept[name].obj) and not _change(kept[name], value)
        ]

    def settle(self, changes: Changes) -> None:
        """`restore`, touching only what differs: an iterator that is under way may hold the rest."""
        self.restore(changes, differing(changes, self.changes()))

    def restore(self, changes: Changes, among: Collection[str] | None = None) -> None:
        """Make `changes` the only ones, as far as data and generators go."""
        finder = _frameworks.generator_finder()
        for path, attributes, kept in self._holders:
            for name, value in self._watched(attributes):
                made_since = finder(value) and path + name not in self._drawn
                if (among is None or path + name in among) and (made_since or _change(kept.get(name), value)):
                    if name in kept:
                        attributes[name] = kept[name].put_back()
                    else:
                        del attributes[name]
        by_path = {path: attributes for path, attributes, _ in self._holders}
        for full, change in copy.deepcopy(changes).items():
            path, dot, name = full.rpartition(".")
            if (among is None or full in among) and (held := by_path.get(path + dot)) is not None:
                held[name] = _changed(held.get(name), change, finder)

    def _generators(self) -> Iterator[tuple[str, Any, Controls]]:
        finder = _frameworks.generator_finder()
        for path, attributes, _ in self._holders:
            for name, value in self._watched(attributes):
                if (controls := finder(value)) and not _is_global(value):
                    yield path + name, value, controls


def differing(a: Changes, b: Changes) -> set[str]:
    return {name for name in a.keys() | b.keys() if fingerprint(a.get(name)) != fingerprint(b.get(name))}


def _change(kept: _Kept | None, value: Any) -> dict[str, Any] | None:
    """None also for a change that cannot be saved, such as to a cache or an open file."""
    in_place = kept is not None and value is kept.obj
    if kept is not None and (kept.is_intact() if in_place else _same_scalar(value, kept.obj)):
        return None
    listed = kept is not None and type(value) is list and type(kept.obj) is list
    if type(value) is list and set(map(type, value)) == {int}:
        return (
            {"numbers": np.array(value), "in_place": in_place}
            if len(value) > _LONG
            else {"value": list(value), "in_place": in_place}
        )
    if kept and listed and value and all(part.is_intact() for part in kept.parts):
        # A shuffled list is saved as its order, whatever its items are.
        places = {id(item): place for place, item in enumerate(kept.contents)}
        if all(id(item) in places for item in value):
            return {"order": np.array([places[id(item)] for item in value]), "in_place": in_place}
    return {"value": copy.deepcopy(value), "in_place": in_place} if is_data(value) else None


def _same_scalar(a: Any, b: Any) -> bool:
    return type(a) is type(b) and type(a) in _SCALARS and bool(a == b)


def _changed(old: Any, change: dict[str, Any], finder: Callable[[Any], Controls | None]) -> Any:
    if "generator" in change:
        generator = old if finder(old) else _generator_for(change["generator"])
        finder(generator).set(change["generator"])  # type: ignore[union-attr]
        return generator
    if "order" in change:
        new = [old[place] for place in change["order"].tolist()]
    else:
        new = change["numbers"].tolist() if "numbers" in change else change["value"]
    if not change["in_place"]:
        return new
    _overwrite(old, new)
    return old


def _generator_for(state: Any) -> Any:
    """For an object that makes its generator on first use."""
    if _is_bare_tensor(state):
        return sys.modules["torch"].Generator()
    if "bit_generator" not in state:
        return random.Random()
    return (np.random.RandomState if "has_gauss" in state else np.random.Generator)(_BITS[state["bit_generator"]]())
