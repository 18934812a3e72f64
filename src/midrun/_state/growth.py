"""How a state's structure has changed since its run was started or resumed.

A restart builds the state as the script first built it, so a table that has gained keys, or a buffer that has taken a
shape, does not fit it. Nor does another model, which must be refused. To tell the two apart, a checkpoint lists each
node that training has changed, with a signature of what it was at the start. Only a target that has that signature
takes the saved structure.
"""

import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

import xxhash

from midrun._array import dtypes
from midrun._io import names
from midrun._io.tree import Branch, Saved
from midrun._state import nodes, recreate
from midrun._state.nodes import Array, Group, Mode, Node, Stateful
from midrun._state.walk import type_name

REPLACED, RESIZED = "replaced", "resized"  # by something of another kind; or given other keys, shape or dtype
REVERSED = "reversed"  # replaced, if what was saved is of another kind


class Structure(NamedTuple):
    """A node's structure. It keeps none of its objects."""

    kind: str
    size: Hashable
    children: "dict[str, Structure]"
    is_live: bool  # it could not be made again

    def signature(self) -> str:
        return f"{self.kind} {xxhash.xxh3_64_hexdigest(ascii(self.size).encode())}"


class Change(NamedTuple):
    name: str
    signature: str
    how: str


def structure_of(node: Node) -> Structure:
    if isinstance(node, Array):
        return Structure("array", _size(node), {}, False)
    children = {segment: structure_of(child) for segment, child in _below(node).items()}
    is_live = isinstance(node, Stateful | Group) and next(recreate.obstacles(node, ""), (0, None))[1] is node
    return Structure(_kind(node), _size(node), children, is_live)


def signature(node: Node) -> str:
    return Structure(_kind(node), _size(node), {}, False).signature()


def reversal(root: Node, changed: set[str]) -> list[Change]:
    """The changes that let a state which has been trained take any saved structure under these names."""
    found = ((name, node) for name, node in nodes.every(root) if name in changed and not isinstance(node, Stateful))
    return [Change(name, signature(node), how) for name, node in found for how in (RESIZED, REVERSED)]


def _kind(node: Node) -> str:
    if isinstance(node, Array):
        return "array"
    if isinstance(node, Group):
        return node.kind if node.of is None or node.of.startswith(recreate.ONLY_NAMED) else _class_name(node.of)
    if isinstance(node, Stateful):
        return "any" if node.is_placeholder else "object" if node.in_place else _class_name(node.of or "value")
    # A list of plain values is one leaf, and one with an array in it a group.
    return "number" if isinstance(node.obj, int | float) else f"plain {type(node.obj).__name__}"


def _class_name(label: str) -> str:
    """Without its module, which is `__main__` or not by how the script was started."""
    family, _, rest = label.partition(":")
    return f"{family}:{rest.rpartition(':')[2]}"


def _size(node: Node) -> Hashable:
    if isinstance(node, Array):
        return node.dtype, node.shape, node.order
    if isinstance(node, Group):
        return node.structure()
    return _class_name(node.of) if isinstance(node, Stateful) and node.closed and node.of else None


def _below(node: Node) -> dict[str, Node]:
    """The tree that a `Stateful` shows is under the empty segment, since it adds no name."""
    if isinstance(node, Stateful):
        return {} if node.mode is Mode.OPAQUE else {"": node.inner}
    return node.children if isinstance(node, Group) and not node.adapts else {}


class Growth:
    """Compares each save with the start."""

    def __init__(self, start: Node) -> None:
        self._start = structure_of(start)
        self._special = {name for name, leaf in nodes.every(start) if isinstance(leaf, Array) and not leaf.is_ordinary}
        self._arrays: list[Any] = []
        self._steady: dict[str, Saved] = {}  # the branches of the last save in which nothing had changed

    def changes(
        self, root: Node, saved: Saved | None = None, arrays: list[Any] | None = None
    ) -> tuple[list[Change], list[tuple[str, str]]]:
        """The changes, and by name those that a restart could not follow.

        With the tree and the arrays that `root` is saved as, whatever equals the last save is passed over quickly.
        """
        if arrays is None or arrays != self._arrays:
            self._steady, self._arrays = {}, list(arrays or ())
        self._root: Node | None = root
        self._found: list[Change] = []
        self._problems: list[tuple[str, str]] = []
        self._compare(self._start, root, saved, "")
        self._root = None
        return self._found, self._problems

    def _compare(self, start: Structure, node: Node, saved: Saved | None, name: str) -> None:
        if isinstance(node, Array) and start.size == (node.dtype, node.shape, node.order):
            return
        is_branch = type(saved) is Branch and isinstance(node, Group)
        if start.kind == "any" or (is_branch and self._steady.get(name) == saved):
            return
        count = len(self._found) + len(self._problems)
        if start.kind != _kind(node):
            self._replaced(start, node, name)
            return
        if start.size != _size(node):
            self._resized(start, node, name)
        items = saved.items if type(saved) is Branch else {}
        for segment, child in _below(node).items():
            if segment in start.children:
                below = (items.get(segment), names.join(name, segment)) if segment else (saved, name)
                self._compare(start.children[segment], child, *below)
        if is_branch and saved is not None and count == len(self._found) + len(self._problems):
            self._steady[name] = saved

    def _replaced(self, start: Structure, node: Node, name: str) -> None:
        self._found.append(Change(name, start.signature(), REPLACED))
        if start.is_live:
            self._problems.append((name, f"was an object at resume, and is now a {type_name(node.obj)}"))
        else:
            self._require_recreatable(node, name)

    def _resized(self, start: Structure, node: Node, name: str) -> None:
        self._found.append(Change(name, start.signature(), RESIZED))
        if isinstance(node, Array):
            if node.reshaped(node.dtype, node.shape) is None:
                then: Any = start.size
                old, new = dtypes.describe(*then[:2]), dtypes.describe(node.dtype, node.shape)
                self._problems.append((name, f"was {old} at resume, and is now {new}"))
        elif isinstance(node, Stateful):
            self._problems.append((name, f"was another kind of object at resume, and is now a {type_name(node.obj)}"))
        elif isinstance(node, Group) and (problems := node.resize_problems(start.size)) is not None:
            self._problems += [(names.join(name, segment) if segment else name, text) for segment, text in problems]
        elif isinstance(node, Group):
            for segment in node.children.keys() - start.children.keys():
                self._require_recreatable(node.children[segment], names.join(name, segment))
            gone = (segment for segment in start.children if segment not in node.children)
            self._problems += [
                (names.join(name, each), "was in the state at resume, and is not now")
                for each in gone
                if start.children[each].is_live
            ]

    def _require_recreatable(self, node: Node, name: str) -> None:
        if not (obstacles := list(recreate.obstacles(node, name))) or self._root is None:
            return
        # A further name for a weight that the script builds is restored as that weight.
        built = {id(leaf.obj) for at, leaf in nodes.every(self._root) if at in self._special}
        for at, obstacle in itertools.islice((each for each in obstacles if id(each[1].obj) not in built), 3):
            self._problems.append((at, f"is a {type_name(obstacle.obj)} that was not in the state at resume"))
