"""Making objects for which the target has no counterpart: the items of a container that has grown, say.

A saved node may carry a label, `of`. It is the name of an everyday type, such as "date"; or a family and a class, such
as "record:replay:Transition". A class is only looked for among those that the program has defined already, and only
within its family. Nothing is imported, and a record's or object's own code is not run.
"""

import dataclasses
import datetime
import decimal
import enum
import fractions
import pathlib
import types
import uuid
import zoneinfo
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from midrun._array import dtypes
from midrun._introspect import rng
from midrun._introspect.kinds import package_of
from midrun._introspect.walk import assign, walk
from midrun._io import names, values
from midrun._state.nodes import Array, Code, Group, Node, Stateful
from midrun._state.walk import type_name

Make = Callable[[Any], Any]  # from an object's saved state
# Given what follows the family in a label, and the names of the saved node's items. None if it cannot be made here.
Family = Callable[[str, list[str]], Make | None]

ONLY_NAMED = "class:"  # starts the label of what cannot be made, and is only told apart from other classes


class Everyday(NamedTuple):
    kind: type
    to_state: Callable[[Any], Any]
    from_state: Make


def _moment(value: datetime.datetime | datetime.time) -> str:
    """RFC 9557. An offset alone would lose daylight saving time."""
    zone = getattr(value.tzinfo, "key", None)
    return value.isoformat() + (f"[{zone}]" if zone else "")


def _from_moment(kind: Any, text: str) -> Any:
    moment, _, zone = text.removesuffix("]").partition("[")
    value = kind.fromisoformat(moment)
    if not zone:
        return value
    zoned = (value.replace(tzinfo=zoneinfo.ZoneInfo(zone), fold=fold) for fold in (0, 1))
    return min(zoned, key=lambda each: each.utcoffset() != value.utcoffset())


def _bounds(value: range | slice) -> list[Any]:
    return [value.start, value.stop, value.step]


EVERYDAY = {
    "datetime": Everyday(datetime.datetime, _moment, partial(_from_moment, datetime.datetime)),
    "date": Everyday(datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": Everyday(datetime.time, _moment, partial(_from_moment, datetime.time)),
    "timedelta": Everyday(
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    "path": Everyday(pathlib.Path, str, pathlib.Path),
    "windows-path": Everyday(pathlib.PureWindowsPath, str, pathlib.PureWindowsPath),
    "pure-path": Everyday(pathlib.PurePath, str, pathlib.PurePosixPath),
    "decimal": Everyday(decimal.Decimal, str, decimal.Decimal),
    "fraction": Everyday(
        fractions.Fraction, lambda value: list(value.as_integer_ratio()), lambda pair: fractions.Fraction(*pair)
    ),
    "uuid": Everyday(uuid.UUID, str, uuid.UUID),
    "range": Everyday(range, _bounds, lambda bounds: range(*bounds)),
    "slice": Everyday(slice, _bounds, lambda bounds: slice(*bounds)),
}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set, deque, Counter)}


def label(family: str, kind: type) -> str:
    return f"{family}:{kind.__module__}:{kind.__qualname__}"


def container_label(container: Any) -> str | None:
    """For what a saved container's kind leaves out."""
    if type(container) is deque and container.maxlen is not None:
        return f"deque:{container.maxlen}"
    if type(container) is defaultdict and container.default_factory in _FACTORIES.values():
        return f"defaultdict:{container.default_factory.__name__}"  # type: ignore[union-attr]
    return None


def find_class(base: type, name: str, fits: Callable[[Any], bool] = lambda kind: True) -> Any:
    """The loaded subclass of `base` that a label names, or None. A script may have become a module since."""
    module, _, qualname = name.partition(":")
    loaded = walk([(None, base)], lambda _, kind: [(None, each) for each in type.__subclasses__(kind)])
    named = [kind for _, kind in loaded if kind.__qualname__ == qualname and fits(kind)]
    # Of a class that was defined several times, as in a notebook or a function, the last.
    at_home = [kind for kind in named if kind.__module__ == module]
    return at_home[-1] if at_home else named[0] if len(named) == 1 else None


def _filled(kind: type, attributes: dict[str, Any]) -> Any:
    obj: Any = object.__new__(kind)
    for name, value in attributes.items():
        assign(obj, name, value)
    return obj


def is_fillable(kind: type) -> bool:
    """Whether its attributes are all that there is to an instance."""
    return kind.__new__ is object.__new__ and not hasattr(kind, "__del__")  # type: ignore[comparison-overlap]


def is_record(kind: type) -> bool:
    """Not one that can be called: a checkpoint could put it in the place of a function."""
    return is_fillable(kind) and not _is_callable(kind) and dataclasses.is_dataclass(kind)


def _is_callable(kind: type) -> bool:
    return any("__call__" in vars(base) for base in kind.__mro__)


def _named_tuple(name: str, fields: list[str]) -> Make:
    kind = find_class(tuple, name, lambda kind: list(getattr(kind, "_fields", ())) == fields and not _is_callable(kind))
    kind = kind or namedtuple(name.replace(":", ".").rpartition(".")[2], fields, rename=True)
    return lambda state: tuple.__new__(kind, state.values())


def _record(name: str, _: list[str]) -> Make | None:
    for kind in (Namespace, types.SimpleNamespace):
        if f"record:{name}" == label("record", kind):
            return lambda state: kind(**state)
    found = find_class(object, name, is_record)
    return found and partial(_filled, found)


def helper_family(optimizer: Any) -> Family:
    """For the plain objects in an optimizer's state, such as a preconditioner. See `is_helper`."""

    def family(name: str, _: list[str]) -> Make | None:
        found = find_class(object, name, partial(is_helper, optimizer))
        return found and partial(_filled, found)

    return family


def is_helper(optimizer: Any, kind: type) -> bool:
    """A checkpoint may ask for no object of any other package than its optimizer's."""
    homes = {package_of(base) for base in type(optimizer).__mro__} - {"builtins", "abc", "typing", "torch"}
    return package_of(kind) in homes and is_fillable(kind)


def lacking(obj: Any) -> str:
    return f"is a {type_name(obj)}, which a new optimizer would lack; call midrun.register for its type"


def _enum(name: str, _: list[str]) -> Make | None:
    found: Make | None = find_class(enum.Enum, name)
    return found


FAMILIES: dict[str, Family] = {
    **{name: lambda *_, each=each: each.from_state for name, each in EVERYDAY.items()},
    "namedtuple": _named_tuple,
    "record": _record,
    "enum": _enum,
    "rng": lambda *_: rng.from_state,
    "numpy.dtype": lambda *_: dtypes.to_numpy,
    "plain": lambda *_: lambda value: value,
    "deque": lambda length, _: partial(deque, maxlen=int(length)) if length.isdecimal() and len(length) < 19 else None,
    "defaultdict": lambda name, _: partial(defaultdict, _FACTORIES[name]) if name in _FACTORIES else None,
}
# What a load with no target makes. It gives records as dicts and paths as strings, and needs no class of the user's.
UNTARGETED = {name: FAMILIES[name] for name in EVERYDAY if "path" not in name}


def obstacles(node: Node, name: str) -> Iterator[tuple[str, Node]]:
    """The parts of a node that could not be made again, as they are, with no target."""
    if isinstance(node, Array):
        if not node.is_ordinary:
            yield name, node
    elif isinstance(node, Code):
        yield name, node
    elif isinstance(node, Stateful) and node.is_placeholder:
        yield from obstacles(node.inner, name)
    elif isinstance(node, Stateful | Group):
        is_labelled = node.of is not None and not node.of.startswith(ONLY_NAMED)
        is_builtin = type(node.obj) in (dict, OrderedDict, Counter, list, tuple, deque)
        if not (is_labelled or is_builtin) or (isinstance(node.obj, dict) and not _has_plain_keys(node.obj)):
            yield name, node
        elif isinstance(node, Stateful):
            # An array has no place for a label.
            yield from [(name, node)] if isinstance(node.inner, Array | Stateful) else obstacles(node.inner, name)
        else:
            for segment, child in node.children.items():
                yield from obstacles(child, names.join(name, segment))


def _has_plain_keys(mapping: dict[Any, Any]) -> bool:
    try:
        values.encode([key for key in mapping if not isinstance(key, np.generic)])
    except values.NotPlain:
        return False
    return True
