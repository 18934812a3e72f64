"""Reading from a dataset without leaving a trace, so that a resume can be tested before any training is at stake.

Everything that the dataset can reach is rolled back afterwards: attributes, closures, class attributes, the globals of
the user's code, and the offsets of open files. What cannot be rolled back, such as a running Python generator or a
queue, is replaced meanwhile by a tripwire that stops the dry run as soon as it is touched.

The global RNGs are left to the caller. Effects outside Python objects, such as written files, are not undone, and nor
are changes to a model's parameters. Of a long container only a sample of the items is followed.
"""

import io
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

import numpy as np

from midrun._data.reachable import is_holder, is_model
from midrun._introspect import rng
from midrun._introspect.contents import Contents
from midrun._introspect.digests import is_large
from midrun._introspect.kinds import Kind, is_a, is_library, kind_of
from midrun._introspect.rollback import Accessor, RestorePoint, Variable, bind, value_of
from midrun._introspect.walk import assign, globals_of, members, sample, walk


class Irreversible(BaseException):
    """The dataset was about to do what cannot be undone. Not an `Exception`, which the dataset might catch."""

    def __init__(self, consumes: bool) -> None:
        self.consumes = consumes  # True if it read from a stream; False if it wrote to an array too large to copy


class _Tripwire:
    def _stop(self, *_: Any) -> NoReturn:
        raise Irreversible(consumes=True)

    __getattr__ = __iter__ = __next__ = __enter__ = _stop


@contextmanager
def dry_run(*roots: Any) -> Iterator[Callable[[], None]]:
    """Undo what a `with` block does to `roots`. Yields a function that also does so, at any point in the block.

    Raises:
        Irreversible: if the block tries something that could not be undone.
    """
    objects, variables = _find_state(roots)
    files = {id(obj): obj for obj in objects if _is_rewindable_file(obj)}

    def is_one_way(obj: Any) -> bool:
        is_log = isinstance(obj, io.IOBase) and (obj.closed or obj.writable())
        return kind_of(obj) is Kind.STREAM and id(obj) not in files and not is_log

    with ExitStack() as cleanup:
        _install_tripwires(objects, variables, is_one_way, cleanup)
        _lock_large_arrays(objects, cleanup)
        start = RestorePoint(
            contents=[Contents(obj) for obj in objects if kind_of(obj) is not Kind.STREAM and not is_large(obj)],
            variables=variables,
            accessors=[Accessor(file.tell, partial(_seek, file)) for file in files.values()],
        )
        cleanup.callback(start.roll_back)
        try:
            yield start.roll_back
        except ValueError as error:
            if "read-only" not in str(error):
                raise
            raise Irreversible(consumes=False) from None


def changes_a_model(read: Callable[[], object], *roots: Any) -> bool:
    """Within a dry run: whether `read` changes a model that `roots` lead to. Filling a cache is no change."""
    everything = _find_state(roots)[0]
    if not any(map(is_model, everything)):
        return False
    read()
    apart = set(map(id, _find_state(roots, follows_models=False)[0]))
    owned = [obj for obj in _find_state(roots)[0] if is_model(obj) or id(obj) not in apart]
    before = [Contents(obj, copies=False) for obj in owned if kind_of(obj) is not Kind.STREAM and not is_large(obj)]
    read()
    return not all(each.is_same() for each in before)


def _find_state(roots: tuple[Any, ...], *, follows_models: bool = True) -> tuple[list[Any], list[Variable]]:
    """The mutable objects that `roots` lead to, and the globals and class attributes that their code uses."""
    variables: dict[tuple[int, str], Variable] = {}

    def expand(_: None, obj: Any) -> Iterator[tuple[None, Any]]:
        if kind_of(obj) is Kind.CONTAINER:
            yield from ((None, item) for _, item in sample(obj))
        elif _has_members(obj) and (follows_models or not is_model(obj)):
            yield from ((None, value) for value in members(obj).values())
            for namespace, name in _variables_of(obj):
                variables[id(namespace), name] = namespace, name
                yield None, value_of(namespace, name)

    objects = [obj for _, obj in walk([(None, root) for root in roots], expand) if _can_change(obj)]
    return objects, list(variables.values())


def _variables_of(obj: Any) -> Iterator[Variable]:
    """The globals and class attributes of a function or an object, unless a library defines it."""
    code = obj if isinstance(obj, types.FunctionType) else type(obj)
    if is_library(code):
        return
    yield from ((namespace, name) for namespace, name in globals_of(code) if name in namespace)
    for base in (base for base in getattr(code, "__mro__", ()) if not is_library(base)):
        for name, value in vars(base).items():
            if not name.startswith("__") and not hasattr(type(value), "__get__"):
                yield base, name


def _install_tripwires(
    objects: list[Any], variables: list[Variable], is_one_way: Callable[[Any], bool], cleanup: ExitStack
) -> None:
    """Replace each reference to a stream that cannot be rewound, until `cleanup` closes."""
    for holder in objects:
        if isinstance(holder, dict | list) or _has_members(holder):
            for key, value in list(sample(holder) if isinstance(holder, dict | list) else members(holder).items()):
                if is_one_way(value):
                    with suppress(KeyError, TypeError):  # a default argument cannot be assigned to
                        assign(holder, key, _Tripwire())
                        cleanup.callback(assign, holder, key, value)
    for namespace, name in variables:
        if is_one_way(value := value_of(namespace, name)):
            bind(namespace, name, _Tripwire())
            cleanup.callback(bind, namespace, name, value)


def _lock_large_arrays(objects: list[Any], cleanup: ExitStack) -> None:
    """Make the arrays that are too large to copy read-only, until `cleanup` closes."""
    large = [each for each in objects if isinstance(each, np.ndarray) and is_large(each) and _can_lock(each)]
    # Views first. They are then unlocked last, and NumPy unlocks a view only if its base is writable.
    for array in sorted(large, key=lambda each: each.base is None):
        array.setflags(write=False)
        cleanup.callback(partial(array.setflags, write=True))


def _can_lock(array: Any) -> bool:
    """Whether it could be made writable again. A view of foreign memory, such as a tensor's, could not."""
    base = array if array.base is None else array.base
    return bool(array.flags.writeable and type(base) is np.ndarray and base.flags.owndata and base.flags.writeable)


def _has_members(obj: Any) -> bool:
    return kind_of(obj) is Kind.CODE or is_holder(obj) or is_model(obj)


def _can_change(obj: Any) -> bool:
    if kind_of(obj) is Kind.RNG:
        return not rng.is_global(obj)
    if isinstance(obj, tuple | types.MethodType | types.BuiltinMethodType) or is_a(obj, "torch.nn", "Parameter"):
        return False
    return kind_of(obj) in (Kind.CONTAINER, Kind.ARRAY, Kind.STREAM) or _has_members(obj)


def _is_rewindable_file(obj: Any) -> bool:
    with suppress(OSError, ValueError):
        # `tell` raises in a text file that is being iterated over.
        return isinstance(obj, io.IOBase) and not obj.writable() and obj.seekable() and obj.tell() is not None
    return False


def _seek(file: Any, offset: int) -> None:
    if not file.closed:
        file.seek(offset)
