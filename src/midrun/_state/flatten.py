"""From nodes to what is saved."""

import math
from collections.abc import Callable, Hashable, Sequence

from midrun._array import slices
from midrun._array.info import ArrayInfo
from midrun._array.views import Window
from midrun._io import names
from midrun._io.snapshot import Snapshot
from midrun._io.tree import Branch, Saved, Value
from midrun._state.builtin import Blob
from midrun._state.nodes import Array, Group, Node, Owner, Plain
from midrun._state.walk import Unsupported, refuse


def flatten(root: Node, own: Callable[[Snapshot], Node] | None, *, alone: bool, step: int | None = None) -> Snapshot:
    """The snapshot still looks at the live arrays. A process that saves `alone` must hold each one whole.

    `own` gives what midrun adds by itself, once it has seen the rest.
    """
    flattener = _Flattener(alone, step)
    snapshot = flattener.snapshot
    snapshot.tree = flattener.saved(root, "")
    refuse(flattener.problems, "saved")
    snapshot.own = None if own is None else flattener.saved(own(snapshot), names.OWN)
    refuse(flattener.problems, "saved")
    snapshot.seal()
    return snapshot


class _Flattener:
    def __init__(self, alone: bool, step: int | None) -> None:
        self._alone, self._step = alone, step
        self.snapshot = Snapshot()
        self.problems: list[tuple[str, str]] = []
        self._stored: dict[Hashable, int] = {}

    def saved(self, node: Node, name: str) -> Saved:
        if isinstance(node, Array):
            return self._array(node, name)
        if node.is_watched:
            self.snapshot.watched.append((name, node))
        if isinstance(node, Group):
            try:
                if task := node.on_save(self._step):
                    self.snapshot.tasks.append(task)
            except Unsupported as problem:
                self.problems.append((name, str(problem)))
            if node.static is not None:
                self.snapshot.statics[name] = node.static
            if node.is_optimizer:
                self.snapshot.optimizers.append(node.obj)
            prefix = names.join(name, "")
            items = {segment: self.saved(child, prefix + segment) for segment, child in node.children.items()}
            return Branch(node.kind, items, node.keys, of=node.of)
        if isinstance(node, Owner):
            inner = self.saved(node.inner, name)
            if type(inner) is Branch and inner.kind in ("dict", "ordered") and node.obj is not node.inner.obj:
                inner.kind = "record"
            elif isinstance(inner, Value | Branch) and not node.in_place and node.obj is not node.inner.obj:
                inner.converted = True
            if node.of is not None and isinstance(inner, Value | Branch):
                inner.of = node.of
            return inner
        if isinstance(node, Blob):
            return self._array(node.array(), name)
        return Value(node.encoded if isinstance(node, Plain) else None)

    def _array(self, node: Array, name: str) -> Saved:
        number = self._stored.get(node.alias)
        if number is None:
            try:
                windows, holding = node.sources(), node.holding
                if holding != "own" and self._alone:
                    _check_whole(node, windows)
                    holding = "own"
                number = self.snapshot.add(name, ArrayInfo(node.dtype, node.shape, node.origin), windows, holding)
            except Unsupported as problem:
                self.problems.append((name, str(problem)))
                return Value(None)
            if (sharding := node.sharding()) is not None:
                self.snapshot.shardings.setdefault(sharding, []).append(name)
            if node.alias is not None:
                self._stored[node.alias] = number
        return number


def _check_whole(node: Array, windows: Sequence[Window]) -> None:
    held = sum(math.prod(node.shape if window.box is None else slices.extent(window.box)) for window in windows)
    if held < math.prod(node.shape):
        raise Unsupported("lies partly on other processes; call save on every process, with collective=True")
