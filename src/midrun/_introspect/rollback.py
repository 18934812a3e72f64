"""The rollback engine: record the state of some objects, and later return them to it.

Recompute uses it to run a region again as its forward ran, and the data loader to undo a dry run and to rewind a
sampler. Each caller finds the objects that matter to it with `walk`, and hands them to a `RestorePoint`. Every object
is recorded one level deep and restored in place, so all references to it stay valid, and nothing is deep-copied.

Only what was handed over is rolled back. State inside compiled code needs an `Accessor`, and an iterator that has been
advanced cannot be rewound at all. Nothing here is locked against other threads.

Two callers keep a loop of their own beside it. `_recompute/torch/settings.py` also applies its `Accessor`s on another
thread, and `_data/attributes.py` must give its record as plain values that a checkpoint can hold.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

from midrun._introspect.contents import Contents, holds
from midrun._introspect.walk import set_items

# A namespace and a name in it. The namespace is a dict, such as a module's globals, or a class.
Variable = tuple[Any, str]

_UNBOUND = object()


class Accessor(NamedTuple):
    """Reads and writes a piece of state that is no Python attribute, such as an RNG's state or a file's offset."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]


class RestorePoint:
    """The state of some objects at the moment when this is made.

    Args:
        containers: dicts, lists, sets and deques. `contents` could take these too, but this is several times cheaper,
            and recompute records hundreds at each call.
        contents: records of any other objects, arrays or RNGs.
        variables: globals and class attributes, each of which is bound to the same object again.
        accessors: state that is read and written through functions.
    """

    __slots__ = ("_accessed", "_accessors", "_containers", "_values", "_variables", "container_copies", "contents")

    def __init__(
        self,
        *,
        containers: Iterable[Any] = (),
        contents: Iterable[Contents] = (),
        variables: Iterable[Variable] = (),
        accessors: Iterable[Accessor] = (),
    ) -> None:
        self._containers = list(containers)
        self.container_copies = list(map(_shallow_copy, self._containers))
        self.contents = list(contents)
        self._variables = list(variables)
        self._values = [value_of(namespace, name) for namespace, name in self._variables]
        self._accessors = list(accessors)
        self._accessed = [accessor.get() for accessor in self._accessors]

    def add_accessor(self, accessor: Accessor, value: Any) -> None:
        """Also roll back this state, to a value that the caller has read already."""
        self._accessors.append(accessor)
        self._accessed.append(value)

    def add_prefix(self, container: Any, length: int) -> None:
        """Also roll back this list or dict, to its first `length` items."""
        is_dict = isinstance(container, dict)
        prefix = dict(islice(container.items(), length)) if is_dict else list(islice(container, length))
        self._containers.append(container)
        self.container_copies.append(prefix)

    def roll_back(self) -> None:
        """Return everything to its recorded state, in place. This may be called any number of times."""
        for container, items in zip(self._containers, self.container_copies, strict=True):
            if (items or container) and not holds(container, items or ()):
                set_items(container, items or ())
        for each in self.contents:
            each.put_back()
        for (namespace, name), value in zip(self._variables, self._values, strict=True):
            bind(namespace, name, value)
        for accessor, value in zip(self._accessors, self._accessed, strict=True):
            accessor.set(value)

    @contextmanager
    def rolled_back(self) -> Iterator[None]:
        """Roll back for the length of a `with` block, then return to the state from just before the block."""
        present = RestorePoint(
            containers=self._containers,
            contents=[Contents(each.obj) for each in self.contents],
            variables=self._variables,
            accessors=self._accessors,
        )
        try:
            self.roll_back()
            yield
        finally:
            present.roll_back()


def bind(namespace: Any, name: str, value: Any) -> None:
    """Set a `Variable`."""
    if value_of(namespace, name) is value:
        return
    if not isinstance(namespace, dict):
        delattr(namespace, name) if value is _UNBOUND else setattr(namespace, name, value)
    elif value is _UNBOUND:
        del namespace[name]
    else:
        namespace[name] = value


def value_of(namespace: Any, name: str) -> Any:
    """Read a `Variable`. For one that does not exist, this gives a marker that makes `bind` delete it."""
    return (namespace if isinstance(namespace, dict) else vars(namespace)).get(name, _UNBOUND)


def _shallow_copy(container: Any) -> Any:
    """None for an empty container. Most are: each torch module has a dozen empty dicts of hooks."""
    return (dict(container) if isinstance(container, dict) else list(container)) if container else None
