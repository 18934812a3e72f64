"""Reading from a dataset in a way that leaves no trace, to try a resume before any training is at stake.

Everything that the dataset can reach is put back afterwards: attributes, closures, class attributes and the globals
of the user's code. What cannot be put back, such as a generator that is under way or a queue, is replaced meanwhile by
a stand-in that stops the dry run as soon as it is touched.
"""

import io
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

import numpy as np

from midrun._data.attributes import is_holder
from midrun._introspect import rng
from midrun._introspect.contents import Contents, is_large
from midrun._introspect.kinds import Kind, is_library, kind_of
from midrun._introspect.walk import assign, globals_of, members, sample, walk


class Irreversible(BaseException):
    """The dataset was about to do what cannot be undone. No `Exception`, which the dataset might catch."""

    def __init__(self, consumes: bool) -> None:
        self.consumes = consumes  # otherwise it writes to an array that is too large to copy


class _StandIn:
    def _stop(self, *_: Any) -> NoReturn:
        raise Irreversible(consumes=True)

    __getattr__ = __iter__ = __next__ = __enter__ = _stop


@contextmanager
def dry_run(*roots: Any) -> Iterator[Callable[[], None]]:
    """Yields a function that goes back to the start, as leaving the block does. May raise `Irreversible`."""
    variables: dict[tuple[int, str], tuple[Any, str, Any]] = {}  # globals and class attributes

    def expand(_: None, obj: Any) -> Iterator[tuple[None, Any]]:
        if kind_of(obj) is Kind.CONTAINER:
            yield from ((None, item) for _, item in sample(obj))
        elif _has_members(obj):
            yield from ((None, value) for value in members(obj).values())
            for home, name, value in _variables(obj):
                variables[id(home), name] = home, name, value
                yield None, value

    found = [obj for _, obj in walk([(None, root) for root in roots], expand) if _can_change(obj)]
    files = {id(obj): (obj, place) for obj in found if (place := _place_in_file(obj)) is not None}

    def is_one_way(obj: Any) -> bool:
        is_log = isinstance(obj, io.IOBase) and (obj.closed or obj.writable())
        return kind_of(obj) is Kind.STREAM and id(obj) not in files and not is_log

    with ExitStack() as stack:
        for home, name, value in variables.values():
            if is_one_way(value):
                stack.callback(_set, home, name, value)
                variables[id(home), name] = home, name, _StandIn()
        for holder in found:
            if isinstance(holder, dict | list) or _has_members(holder):
                for key, value in list(sample(holder) if isinstance(holder, dict | list) else members(holder).items()):
                    if is_one_way(value):
                        with suppress(KeyError, TypeError):  # a default argument
                            assign(holder, key, _StandIn())
                            stack.callback(assign, holder, key, value)
        large = [each for each in found if isinstance(each, np.ndarray) and is_large(each) and _can_lock(each)]
        # A view can be unlocked only after the array that it is of.
        for array in sorted(large, key=lambda each: each.base is None):
            array.setflags(write=False)
            stack.callback(partial(array.setflags, write=True))
        kept = [Contents(obj) for obj in found if kind_of(obj) is not Kind.STREAM and not is_large(obj)]

        def rewind() -> None:
            for contents in kept:
                contents.put_back()
            for home, name, value in variables.values():
                _set(home, name, value)
            for file, place in files.values():
                if not file.closed:
                    file.seek(place)

        rewind()
        stack.callback(rewind)
        try:
            yield rewind
        except ValueError as error:
            if "read-only" not in str(error):
                raise
            raise Irreversible(consumes=False) from None


def _can_lock(array: Any) -> bool:
    """One that views foreign memory, such as a tensor's, could not be unlocked."""
    base = array if array.base is None else array.base
    return bool(array.flags.writeable and type(base) is np.ndarray and base.flags.owndata and base.flags.writeable)


def _has_members(obj: Any) -> bool:
    return kind_of(obj) is Kind.CODE or is_holder(obj)


def _can_change(obj: Any) -> bool:
    if kind_of(obj) is Kind.RNG:
        return not rng.is_global(obj)
    if isinstance(obj, tuple | types.MethodType | types.BuiltinMethodType):
        return False
    return kind_of(obj) in (Kind.CONTAINER, Kind.ARRAY, Kind.STREAM) or _has_members(obj)


def _variables(obj: Any) -> Iterator[tuple[Any, str, Any]]:
    code = obj if isinstance(obj, types.FunctionType) else type(obj)
    if is_library(code):
        return
    yield from ((home, name, home[name]) for home, name in globals_of(code) if name in home)
    for base in (base for base in getattr(code, "__mro__", ()) if not is_library(base)):
        for name, value in vars(base).items():
            if not name.startswith("__") and not hasattr(type(value), "__get__"):
                yield base, name, value


def _set(home: Any, name: str, value: Any) -> None:
    if isinstance(home, dict):
        home[name] = value
    elif vars(home).get(name) is not value:
        setattr(home, name, value)


def _place_in_file(obj: Any) -> int | None:
    with suppress(OSError, ValueError):
        return obj.tell() if isinstance(obj, io.IOBase) and not obj.writable() and obj.seekable() else None
    return None
