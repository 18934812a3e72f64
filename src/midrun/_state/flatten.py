"""From nodes to what is saved."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import structs

from midrun._array import slices
from midrun._array.info import ArrayInfo
from midrun._array.views import ShardView
from midrun._io import names
from midrun._io.snapshot import Export, Snapshot
from midrun._io.tree import Branch, Saved, Value
from midrun._state.builtin import Blob
from midrun._state.nodes import Array, Group, Node, Plain, Stateful
from midrun._state.walk import Unsupported, refuse


@dataclass
class Flattened:
    """A snapshot, and what else was found on the way. Only the snapshot may outlive the call of `save`."""

    snapshot: Snapshot = field(default_factory=Snapshot)
    tasks: list[Callable[[], object]] = field(default_factory=list)  # of objects that save themselves elsewhere
    optimizers: list[Any] = field(default_factory=list)
    watched: list[tuple[str, Node]] = field(default_factory=list)  # the nodes that are `is_watched`, by name
    statics: dict[str, Any] = field(default_factory=dict)  # of pytrees, by name
    shardings: dict[Any, list[str]] = field(default_factory=dict)  # the names of the arrays that have each
    weights: list[str] = field(default_factory=list)  # the names for `Group.parameter_segments`
    may_overflow: list[str] = field(default_factory=list)  # and for `Group.overflowing_segments`


def flatten(
    root: Node, internal: Callable[[Flattened], Node] | None = None, *, alone: bool, step: int | None = None
) -> Flattened:
    """The snapshot still looks at the live arrays. A process that saves `alone` must hold each one whole.

    `internal` gives what midrun adds by itself, once it has seen the rest.
    """
    flattener = _Flattener(alone, step)
    snapshot = flattener.found.snapshot
    snapshot.tree = flattener.saved(root, "")
    refuse(flattener.problems, "saved")
    snapshot.internal = None if internal is None else flattener.saved(internal(flattener.found), names.INTERNAL)
    refuse(flattener.problems, "saved")
    snapshot.seal()
    return flattener.found


class _Flattener:
    def __init__(self, alone: bool, step: int | None) -> None:
        self._alone, self._step = alone, step
        self.found = Flattened()
        self.problems: list[tuple[str, str]] = []
        self._stored: dict[Hashable, int] = {}
        self._exports: dict[str, Export] = {}

    def saved(self, node: Node, name: str) -> Saved:
        if isinstance(node, Array):
            return self._array(node, name)
        if node.is_watched:
            self.found.watched.append((name, node))
        if isinstance(node, Group):
            try:
                if task := node.on_save(self._step):
                    self.found.tasks.append(task)
            except Unsupported as problem:
                self.problems.append((name, str(problem)))
            if node.static is not None:
                self.found.statics[name] = node.static
            if node.is_optimizer:
                self.found.optimizers.append(node.obj)
            prefix = names.join(name, "")
            if node.is_watched:
                self.found.weights += [prefix + segment for segment in node.parameter_segments()]
                self.found.may_overflow += [prefix + segment for segment in node.overflowing_segments()]
                self._exports |= {prefix + segment: export for segment, export in node.exports().items()}
            items = {segment: self.saved(child, prefix + segment) for segment, child in node.children.items()}
            return Branch(node.kind, items, node.keys, of=node.of, notes=node.notes or {})
        if isinstance(node, Stateful):
            inner = self.saved(node.inner, name)
            if type(inner) is Branch and inner.kind in ("dict", "ordered") and node.obj is not node.inner.obj:
                inner = structs.replace(inner, kind="record")
            elif isinstance(inner, Value | Branch) and not node.in_place and node.obj is not node.inner.obj:
                inner = structs.replace(inner, converted=True)
            if node.of is not None and isinstance(inner, Value | Branch):
                inner = structs.replace(inner, of=node.of)
            return inner
        if isinstance(node, Blob):
            return self._array(node.array(), name)
        return Value(node.encoded if isinstance(node, Plain) else None)

    def _array(self, node: Array, name: str) -> Saved:
        number = self._stored.get(node.alias)
        if number is None:
            try:
                export, replication = self._exports.get(name), node.replication
                if export and replication != "local":
                    views, replication = node.gathered(is_ours=export.is_ours), "sharded"
                else:
                    views = node.sources()
                if replication != "local" and self._alone:
                    _check_whole(node, views)
                    replication = "local"
                number = self.found.snapshot.add(
                    name, ArrayInfo(node.dtype, node.shape, node.origin), views, replication, export
                )
            except Unsupported as problem:
                self.problems.append((name, str(problem)))
                return Value(None)
            if (sharding := node.sharding()) is not None:
                self.found.shardings.setdefault(sharding, []).append(name)
            if node.alias is not None:
                self._stored[node.alias] = number
        return number


def _check_whole(node: Array, views: Sequence[ShardView]) -> None:
    held = sum(math.prod(node.shape if view.slice is None else slices.extent(view.slice)) for view in views)
    if held < math.prod(node.shape):
        raise Unsupported("lies partly on other processes; call save on every process, with collective=True")
