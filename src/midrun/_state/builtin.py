"""The rules for what needs no framework: plain values, containers, records, NumPy and `state_dict`."""

import copy
import dataclasses
import enum
import functools
import inspect
import types
from argparse import Namespace
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np

from midrun._array import dtypes
from midrun._introspect.contents import Contents
from midrun._introspect.kinds import Kind as ObjectKind
from midrun._introspect.kinds import is_a, kind_of
from midrun._introspect.walk import members
from midrun._io import names, values
from midrun._io.tree import Kind
from midrun._state import recreate
from midrun._state.nodes import Code, Group, Mode, Node, Plain, Stateful, WatchedStateful
from midrun._state.numpy_arrays import HostArray
from midrun._state.walk import Handler, Unsupported, Walker, type_name

_LARGE_BYTES = 1 << 16


def exact(obj: Any) -> Handler | None:
    """The built-in types themselves. Their subclasses may be somebody's own, and wait for `general`."""
    return EXACT.get(type(obj))


def stateful(obj: Any) -> Handler | None:
    if callable(getattr(obj, "state_dict", None)) and callable(getattr(obj, "load_state_dict", None)):
        return state_dict_node
    return None


def is_record_or_container(obj: Any) -> bool:
    """Whether `general` knows the type better than a framework's tree registry does."""
    return (isinstance(obj, tuple) and hasattr(obj, "_fields")) or type(obj).__module__ == "collections"


def general(obj: Any) -> Handler:
    if isinstance(obj, np.ndarray | np.generic):
        return _numpy
    if isinstance(obj, enum.Enum):
        return lambda walker, obj, name: converted(
            walker, obj, obj.value, type(obj), recreate.label("enum", type(obj)), name
        )
    if of := next((of for of, each in recreate.EVERYDAY.items() if isinstance(obj, each.kind)), None):
        return functools.partial(_everyday, of)
    if isinstance(obj, np.dtype):
        return _dtype
    if isinstance(obj, str | int | float) or is_a(obj, "packaging.version", "Version"):
        return _subclassed
    if isinstance(obj, tuple) and hasattr(obj, "_fields"):
        return _named_tuple
    if isinstance(obj, MutableMapping):
        return mapping
    if isinstance(obj, list | tuple | deque):
        return _sequence
    if isinstance(obj, Namespace | types.SimpleNamespace):
        return lambda walker, obj, name: _record(walker, obj, list(vars(obj)), name)
    if dataclasses.is_dataclass(obj) and not isinstance(obj, type):
        return lambda walker, obj, name: _record(walker, obj, _attributes(obj), name)
    return _unknown


def _attributes(obj: Any) -> list[str]:
    """A dataclass's fields, and whatever else it has set on itself, caches aside."""
    others = [
        name
        for name in getattr(obj, "__dict__", ())
        if not name.startswith("__") and not isinstance(getattr(type(obj), name, None), functools.cached_property)
    ]
    return list(dict.fromkeys([*(field.name for field in dataclasses.fields(obj)), *others]))


def state_dict_node(walker: Walker, obj: Any, name: str, *, closed: bool = False) -> Node:
    if isinstance(obj, type):
        raise Unsupported(f"is the class {obj.__qualname__}; pass an instance of it")
    if walker.helpers_of is not None:
        return _unknown(walker, obj, name)
    # Asked for its state before its first batch, a loader may start an iterator, which then ignores what is loaded.
    before = (
        Contents(obj)
        if walker.action == "restored" and hasattr(type(obj), "__iter__") and kind_of(obj) is ObjectKind.OBJECT
        else None
    )
    state = obj.state_dict()
    if before is not None:
        before.put_back()
    if closed:  # SWALR of torch 2.8 shows a function of its own, and keeps that if it is not given one
        state = {key: value for key, value in state.items() if not inspect.isroutine(value)}
    of = recreate.label("class", type(obj)) if closed else None
    return WatchedStateful(obj, walker.inner(obj, state, name), obj.load_state_dict, Mode.OWNED, closed=closed, of=of)


def mapping(walker: Walker, obj: MutableMapping[Any, Any], name: str) -> Node:
    by_segment, encoded = segments(obj)

    def rebuild(children: dict[str, Any], in_place: bool) -> Any:
        result = obj if in_place else copy.copy(obj)
        for segment, child in children.items():
            result[by_segment[segment]] = child
            if isinstance(result, OrderedDict):
                result.move_to_end(by_segment[segment])
        return result

    kind: Kind = "ordered" if isinstance(obj, OrderedDict) else "counter" if isinstance(obj, Counter) else "dict"
    children = walker.children(obj, zip(by_segment, obj.values(), strict=True), name)
    return Group(obj, kind, children, rebuild, encoded, of=recreate.container_label(obj))


def segments(keys: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each key by its segment, and the encoded form of those that are not strings."""
    keys = list(keys)
    if names.are_segments(keys) and len(by_segment := dict(zip(keys, keys, strict=True))) == len(keys):
        return by_segment, {}
    by_segment, encoded = {}, {}
    for key in keys:
        plain = key if type(key) is str else _plain_key(key)
        segment = names.segment(plain)
        if segment in by_segment:
            raise Unsupported(f"has two keys that are both saved as {plain!r}; rename one")
        by_segment[segment] = key
        if type(plain) is not str:
            try:
                encoded[segment] = values.encode(plain)
            except values.NotPlain:
                raise Unsupported(f"has a key of type {type_name(key)}; use strings, numbers or tuples") from None
    return by_segment, encoded


def _plain_key(key: Any) -> Any:
    if type(key) is tuple:
        return tuple(map(_plain_key, key))
    return key.value if isinstance(key, enum.Enum) else key.item() if isinstance(key, np.generic) else key


def _plain(walker: Walker, obj: Any, name: str) -> Node:
    try:
        return Plain(obj, values.encode(obj))
    except values.NotPlain as error:
        raise Unsupported(f"is a set with a {error.args[0].__name__} in it; sets hold plain values only") from None


def _bytes(walker: Walker, obj: bytes, name: str) -> Node:
    return Blob(obj, None) if len(obj) > _LARGE_BYTES else _plain(walker, obj, name)


class Blob(Plain):
    """Bytes that are too many for the manifest, and go in a pack."""

    __slots__ = ()

    def array(self) -> HostArray:
        return HostArray(np.frombuffer(self.obj, np.uint8), "uint8", (len(self.obj),), "bytes")


def _sequence(walker: Walker, obj: Any, name: str) -> Node:
    kind: Kind = "tuple" if isinstance(obj, tuple) else "list" if isinstance(obj, list) else "deque"
    try:
        return Plain(obj, values.encode(obj if type(obj).__name__ == kind or kind == "deque" else list(obj)))
    except (values.NotPlain, RecursionError):
        pass
    children = walker.children(obj, ((str(i), item) for i, item in enumerate(obj)), name)
    if kind == "list" and children and (whole := children["0"].as_list(obj, list(children.values()))):
        return whole
    of = recreate.container_label(obj)
    return Group(obj, kind, children, lambda restored, in_place: refill(obj, restored.values(), in_place), of=of)


def refill(container: Any, items: Any, in_place: bool) -> Any:
    """The container, or one of its type, with these items and no others."""
    if isinstance(container, tuple | frozenset | bytes):
        return type(container)(items)
    result = container if in_place else copy.copy(container)
    result.clear()
    if isinstance(result, Mapping):
        for key, item in items.items():
            result[key] = item  # type: ignore[index]
    else:
        (result.update if isinstance(result, set) else result.extend)(items)
    return result


def _named_tuple(walker: Walker, obj: Any, name: str) -> Node:
    children = walker.children(obj, zip(obj._fields, obj, strict=True), name)
    return Group(
        obj,
        "record",
        children,
        lambda restored, _: obj._make(restored.values()),
        of=recreate.label("namedtuple", type(obj)),
    )


def _record(walker: Walker, obj: Any, fields: list[str], name: str, family: str = "record") -> Node:
    by_segment, _ = segments(field for field in fields if hasattr(obj, field))
    frozen = dataclasses.is_dataclass(obj) and obj.__dataclass_params__.frozen  # type: ignore[union-attr]

    def rebuild(children: dict[str, Any], in_place: bool) -> Any:
        result = obj if in_place and not frozen else copy.copy(obj)
        for segment, child in children.items():
            object.__setattr__(result, by_segment.get(segment, names.string_key(segment)), child)
        for segment in by_segment.keys() - children.keys():
            object.__delattr__(result, by_segment[segment])
        return result

    children = walker.children(obj, ((segment, getattr(obj, field)) for segment, field in by_segment.items()), name)
    is_known = family != "record" or type(obj) in (Namespace, types.SimpleNamespace) or recreate.is_record(type(obj))
    return Group(obj, "record", children, rebuild, of=recreate.label(family, type(obj)) if is_known else None)


def wrapping(walker: Walker, wrapper: Any, wrapped: Any, name: str) -> Node:
    """For an object whose whole state is a live object that it holds."""
    return Stateful(wrapper, walker.inner(wrapper, wrapped, name), lambda _: None, Mode.LIVE)


def converted(walker: Walker, obj: Any, state: Any, make: recreate.Make, of: str | None, name: str) -> Node:
    """An immutable value that is saved as another."""
    return Stateful(obj, walker.inner(obj, state, name), make, Mode.OPAQUE, in_place=False, of=of)


def _everyday(of: str, walker: Walker, obj: Any, name: str) -> Node:
    kind, to_state, from_state = recreate.EVERYDAY[of]
    if to_state is str:
        from_state = type(obj)
    elif type(obj) is not kind:
        raise Unsupported(
            f"is a {type_name(obj)}; convert it to a {kind.__name__}, or call midrun.register for its type"
        )
    return converted(walker, obj, to_state(obj), from_state, of, name)


def _dtype(walker: Walker, obj: Any, name: str) -> Node:
    if walker.pytree_depth:
        return Code(obj)
    if (stored := dtypes.from_numpy(obj)) is None:
        raise Unsupported(f"is the dtype {obj}, which has no name to be saved under; leave it out")
    return converted(walker, obj, stored, dtypes.to_numpy, "numpy.dtype", name)


def _subclassed(walker: Walker, obj: Any, name: str) -> Node:
    """A string or number of another class, such as `torch.__version__`. It is saved as a plain one."""
    plain = (
        int(obj)
        if isinstance(obj, int)
        else float(obj)
        if isinstance(obj, float)
        else str.__str__(obj if isinstance(obj, str) else str(obj))
    )
    return converted(walker, obj, plain, type(obj), "plain", name)


def _numpy(walker: Walker, obj: Any, name: str) -> Node:
    if type(obj).__module__.startswith("numpy.ma"):
        raise Unsupported("is a masked array; save its .data and .mask")
    dtype = dtypes.from_numpy(np.asarray(obj).dtype)
    if dtype is None:
        raise Unsupported(f"has dtype {obj.dtype}, which holds Python objects; use a list or a fixed-size dtype")
    return HostArray(obj, dtype, obj.shape, "numpy" if isinstance(obj, np.ndarray) else "scalar")


def _unknown(walker: Walker, obj: Any, name: str) -> Node:
    # Functions, classes and what wraps them (jit, custom_jvp) have a name; objects with state do not.
    is_code = callable(obj) and (hasattr(obj, "__name__") or isinstance(obj, functools.partial))
    if walker.pytree_depth and is_code:
        return Code(obj)
    if is_code:
        raise Unsupported("is a function or a class, and a checkpoint holds no code; leave it out")
    if walker.helpers_of is not None:
        if recreate.is_helper(walker.helpers_of, type(obj)):
            return _record(walker, obj, list(members(obj)), name, "helper")
        raise Unsupported(recreate.lacking(obj))
    raise Unsupported(
        f"is a {type_name(obj)}; give it state_dict() and load_state_dict(), or call midrun.register for its type"
    )


EXACT: dict[type, Handler] = {
    **dict.fromkeys([int, float, bool, str, complex, type(None), set, frozenset, bytearray], _plain),
    **dict.fromkeys([list, tuple, deque], _sequence),
    **dict.fromkeys([dict, OrderedDict], mapping),
    bytes: _bytes,
}
