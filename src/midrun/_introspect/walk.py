"""The one object walker.

`members` says what an object holds, and `walk` follows that to any depth, without recursion. It has no limit of its
own: it stops only where its caller's `expand` says so.
"""

import dis
import functools
import itertools
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from midrun._introspect.kinds import SCALARS, Kind, is_a, is_library, kind_of, slots

C = TypeVar("C")
# Given an object and the caller's context for it, such as its path: the objects to visit next, with theirs.
Expand = Callable[[C, Any], Iterable[tuple[C, Any]]]

LONG = 1000  # see `sample`


def walk(
    roots: Iterable[tuple[C, Any]], expand: Expand[C], seen: dict[int, Any] | None = None, *, depth_first: bool = False
) -> Iterator[tuple[C, Any]]:
    """Yield each object that `expand` leads to, once, with its context. Numbers and strings are skipped.

    The default order is breadth first, so each object is found by its shortest path. `seen` holds the visited objects
    by id, and may be shared between walks.
    """
    seen = {} if seen is None else seen
    queue = deque(roots)
    while queue:
        context, obj = found = queue.popleft()
        if type(obj) not in SCALARS and id(obj) not in seen:
            seen[id(obj)] = obj
            yield found
            if depth_first:
                queue.extendleft(reversed(list(expand(context, obj))))
            else:
                queue.extend(expand(context, obj))


def walk_tree(context: C, root: Any, expand: Expand[C], *, cuts_cycles: bool = True) -> Iterator[tuple[C, Any]]:
    """Yield everything depth first, scalars included. Unlike in `walk`, an object comes once for each path to it."""
    stack: list[tuple[Any, Iterator[tuple[C, Any]]]] = [(None, iter([(context, root)]))]
    above: set[int] = set()
    while stack:
        if (found := next(stack[-1][1], None)) is None:
            above.discard(id(stack.pop()[0]))
        elif not cuts_cycles or id(found[1]) not in above:
            yield found
            if type(found[1]) not in SCALARS:
                above.add(id(found[1]))
                stack.append((found[1], iter(expand(*found))))


def nested(value: Any, items: Callable[[Any], Iterable[tuple[Any, Any]]] | None = None) -> Iterator[Any]:
    """Yield a value and all that its containers hold, at any depth. `items` may limit that, as `sample` does."""

    def inside(_: Any, obj: Any) -> Iterable[tuple[Any, Any]]:
        return () if kind_of(obj) is not Kind.CONTAINER else items(obj) if items else members(obj).items()

    return (obj for _, obj in walk([(None, value)], inside))


def members(obj: Any) -> Mapping[Any, Any]:
    """A container's items, a function's closure, a partial's arguments or an object's attributes.

    No code of the object's own is run. The result may be the live dict, so change it only through `assign` and
    `remove`.
    """
    if isinstance(obj, dict):
        return obj if type(obj) is dict else dict(_base(obj).items(obj))
    if isinstance(obj, list | tuple | set | deque):
        return dict(enumerate(_base(obj).__iter__(obj)))
    if isinstance(obj, types.FunctionType):
        defaults = dict(enumerate(obj.__defaults__ or ())) | (obj.__kwdefaults__ or {})
        return defaults | {name: cell.cell_contents for name, cell in _cells(obj).items() if _is_filled(cell)}
    if isinstance(obj, types.MethodType | types.BuiltinMethodType):
        return {"__self__": obj.__self__, "__func__": getattr(obj, "__func__", None)}
    if isinstance(obj, functools.partial):
        return {"func": obj.func, "args": obj.args} | obj.keywords
    attributes: dict[str, Any] = getattr(obj, "__dict__", {})
    if not (declared := slots(obj)):
        return attributes
    return attributes | {
        name: value for name, descriptor in declared.items() for value in _value_in_slot(descriptor, obj)
    }


def assign(obj: Any, key: Any, value: Any) -> None:
    """Set one of its `members`. Tuples, sets, bound methods and defaults cannot be assigned to."""
    if isinstance(obj, dict | list | deque):
        _base(obj).__setitem__(obj, key, value)
    elif isinstance(obj, types.FunctionType):
        _cells(obj)[key].cell_contents = value
    elif isinstance(obj, functools.partial):
        obj.keywords[key] = value
    elif descriptor := slots(obj).get(key):
        descriptor.__set__(obj, value)
    else:
        vars(obj)[key] = value


def remove(obj: Any, key: Any) -> None:
    if isinstance(obj, types.FunctionType):
        del _cells(obj)[key].cell_contents
    elif descriptor := slots(obj).get(key):
        descriptor.__delete__(obj)
    else:
        del (obj if isinstance(obj, dict) else obj.keywords if isinstance(obj, functools.partial) else vars(obj))[key]


def set_items(container: Any, items: Any) -> None:
    """Replace a container's items. This uses the built-in type's methods, since a subclass may refuse changes."""
    if type(container) is dict and list(container) == list(items):
        container.update(items)  # without clearing it, since another thread may be reading these attributes
        return
    base = _base(container)
    base.clear(container)
    if isinstance(container, dict):
        for key in items:
            base.__setitem__(container, key, items[key])
    else:
        (base.update if base is set else base.extend)(container, items)


def sample(container: Any) -> Iterable[tuple[Any, Any]]:
    """The `members` of a container; or, if it has more than `LONG`, about that many, evenly spaced.

    This is meant for the records of a dataset, which are alike and may number millions. `FullDigest` notices a change
    among the rest.
    """
    step = -(-len(container) // LONG) if is_sampled(container) else 1
    if isinstance(container, list | tuple) and step > 1:
        return [(index, _base(container).__getitem__(container, index)) for index in range(0, len(container), step)]
    items = _base(container).items(container) if isinstance(container, dict) else members(container).items()
    return itertools.islice(items, 0, None, step)


def is_sampled(container: Any) -> bool:
    """Whether `sample` skips items. It never skips datasets, iterators or RNGs, as each may have state of its own."""
    if len(container) <= LONG:
        return False
    first = next(iter(dict.values(container)) if isinstance(container, dict) else _base(container).__iter__(container))
    return kind_of(first) not in (Kind.RNG, Kind.STREAM) and not is_a(first, "torch.utils.data", "Dataset")


def globals_of(code: Any) -> list[tuple[dict[str, Any], str]]:
    """The global variables that a function or a class's methods use, as (namespace, name)."""
    return [(each.__globals__, name) for each in functions_of(code) for name in _global_names(each.__code__)]


def functions_of(code: Any) -> tuple[types.FunctionType, ...]:
    """A function itself, or the methods that the user wrote for a class."""
    return _user_methods(code) if isinstance(code, type) else (code,)


@functools.lru_cache(4096)
def _user_methods(kind: type) -> tuple[types.FunctionType, ...]:
    written = (each for base in kind.__mro__ if not is_library(base) for each in vars(base).values())
    methods = (getattr(each, "__wrapped__", each) for each in written if callable(each))
    return tuple(each for each in methods if isinstance(each, types.FunctionType) and each.__name__ != "__init__")


@functools.lru_cache(4096)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    own = (each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL"))
    inner = (name for each in code.co_consts if isinstance(each, types.CodeType) for name in _global_names(each))
    return tuple(dict.fromkeys([*own, *inner]))


def _base(container: Any) -> Any:
    return next(kind for kind in (OrderedDict, dict, list, tuple, set, deque) if isinstance(container, kind))


def _cells(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _is_filled(cell: types.CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def _value_in_slot(descriptor: Any, obj: Any) -> list[Any]:
    try:
        return [descriptor.__get__(obj)]
    except AttributeError:
        return []
