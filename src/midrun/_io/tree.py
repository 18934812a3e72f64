"""The saved tree. A node is a plain value, a branch, or the number of an array."""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias

from msgspec import Struct, structs

from midrun._io import names, values
from midrun._io.unreadable import Unreadable

Kind = Literal["dict", "ordered", "counter", "record", "list", "tuple", "deque"]

MAPPINGS: dict[str, Callable[[Any], Any]] = {
    "dict": dict,
    "ordered": OrderedDict,
    "counter": lambda items: Counter(dict(items)),
    "record": dict,
}
SEQUENCES: dict[str, Callable[[Any], Any]] = {"list": list, "tuple": tuple, "deque": deque}


class Value(Struct, tag="value", frozen=True, gc=False, omit_defaults=True):
    value: Any  # as `values.encode` gives it
    converted: bool = False  # it stands for an object, such as an enum, that only a target can bring back
    of: str | None = None  # or this label: see `_state/recreate.py`


class PerRank(Struct, tag="per-process", gc=False):
    """Stands for a node that each process keeps in its own index."""


class Branch(Struct, tag="branch", frozen=True, omit_defaults=True):
    kind: Kind
    items: "dict[str, Saved]"  # by segment
    keys: dict[str, Any] = {}  # the encoded keys of those segments that start with "#"
    converted: bool = False
    of: str | None = None
    notes: dict[str, str] = {}  # for exports: see `formats/export_notes.py`

    def key(self, segment: str) -> Any:
        return values.decode(self.keys[segment]) if segment in self.keys else names.string_key(segment)

    def container(self, children: dict[str, Any]) -> Any:
        """The built-in container that this branch loads as."""
        if self.kind in SEQUENCES:
            return SEQUENCES[self.kind](children.values())
        try:
            return MAPPINGS[self.kind]([(self.key(segment), child) for segment, child in children.items()])
        except (TypeError, UnicodeError) as error:
            raise values.MalformedValue(f"a key: {error}") from None


Saved: TypeAlias = int | Value | Branch | PerRank


def leaves(node: Saved, name: str = "") -> Iterator[tuple[str, Saved]]:
    """Each leaf with its name. A branch with no items counts as one."""
    if type(node) is Branch and node.items:
        for segment, child in node.items.items():
            yield from leaves(child, names.join(name, segment))
    else:
        yield name, node


def unreadable(node: Saved) -> Unreadable | None:
    return node.value if type(node) is Value and type(node.value) is Unreadable else None


def find(node: Saved | None, path: str) -> Saved | None:
    """The node at a name below this one, looking into plain containers too."""
    for segment in path.split("/") if path else ():
        branch = None if node is None else as_branch(node)
        node = branch.items.get(segment) if branch else None
    return node


def as_branch(node: Saved) -> Branch | None:
    """The node as a branch, opening one level of a plain container; None if it is no container."""
    if type(node) is Branch:
        return node
    value = values.decode(node.value) if type(node) is Value else None
    if type(value) is dict:
        keys = {names.segment(key): key for key in value}
        items: dict[str, Saved] = {segment: Value(values.encode(value[key])) for segment, key in keys.items()}
        return Branch("dict", items, {s: values.encode(key) for s, key in keys.items() if type(key) is not str})
    if isinstance(value, list | tuple | deque):
        kind: Any = type(value).__name__
        return Branch(kind, {str(i): Value(values.encode(item)) for i, item in enumerate(value)})
    return None


def descend(node: Saved | None, name: str) -> Saved | None:
    """Like `find`, but through branches only: a plain container is one leaf."""
    for segment in name.split("/") if name else ():
        node = node.items.get(segment) if type(node) is Branch else None
    return node


def put(root: Saved, name: str, node: Saved | None) -> Saved:
    """A tree with this node under that name, or for None without one. With no branch above it, the same tree."""
    if not name:
        return root if node is None else node
    segment, _, rest = name.partition("/")
    if type(root) is not Branch or (rest and segment not in root.items):
        return root
    items = dict(root.items)
    if rest:
        items[segment] = put(items[segment], rest, node)
    elif node is None:
        items.pop(segment, None)
    else:
        items[segment] = node
    return structs.replace(root, items=items)


def map_arrays(node: Saved, name: str, change: Callable[[str, int], int], done: dict[int, int] | None = None) -> Saved:
    """The tree with each array's number changed. With `done`, which collects them, each is changed only once."""
    if type(node) is Branch:
        items = {key: map_arrays(child, names.join(name, key), change, done) for key, child in node.items.items()}
        return structs.replace(node, items=items)
    if type(node) is not int:
        return node
    if done is not None and node not in done:
        done[node] = change(name, node)
    return change(name, node) if done is None else done[node]
