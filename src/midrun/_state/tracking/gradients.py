"""What parameters have besides their values: whether they are trained, and a gradient that no optimizer saves."""

from collections.abc import Callable
from typing import Any

from midrun._state import adapters
from midrun._state.adapters.adapter import Autograd
from midrun._state.nodes import Array, Group, Node
from midrun._state.tracking.saved_objects import SavedObjects, node_of
from midrun._state.tracking.tracked_object import MAX_BYTES, Findings


def gradient_trackers(found: list[tuple[str, Node]], scratch: Callable[[str], bool]) -> "list[GradientTracker]":
    """One for each library in use whose parameters carry gradients. `found` has the state's nodes, with their names."""
    return [GradientTracker(each.autograd, found, scratch) for each in adapters.in_use() if each.autograd]


class GradientTracker:
    """Tracks `<parameter>.requires_grad` and `<parameter>.grad`, which are stored under those names."""

    def __init__(self, autograd: Autograd, found: list[tuple[str, Node]], scratch: Callable[[str], bool]) -> None:
        self._autograd = autograd
        first = {id(node.obj): name for name, node in reversed(found) if autograd.is_parameter(node.obj)}
        parameters = [(name, node.obj) for name, node in found if first.get(id(node.obj)) == name]
        self._by_flag = {at: each for name, each in parameters if not scratch(at := f"{name}.requires_grad")}
        self._initial_flags = autograd.trainable(self._by_flag.values())
        self._toggled: tuple[list[bool], dict[str, bool]] = self._initial_flags, {}
        optimizers = (node.obj for _, node in found if isinstance(node, Group) and node.is_optimizer)
        optimized = {id(each) for optimizer in optimizers for each in autograd.parameters_of(optimizer)}
        self._by_grad = {
            f"{name}.grad": each
            for name, each in parameters
            if id(each) not in optimized and autograd.keeps_gradient(each) and not scratch(f"{name}.grad")
        }

    def toggled(self) -> dict[str, bool]:
        """The flags that have changed. The same dict object is returned until another flag changes."""
        if (flags := self._autograd.trainable(self._by_flag.values())) != self._toggled[0]:
            rows = zip(self._by_flag, flags, self._initial_flags, strict=True)
            self._toggled = flags, {name: now for name, now, initial in rows if now != initial}
        return self._toggled[1]

    def collect_gradients(self, root: Node, findings: Findings) -> None:
        """Add the gradients that nothing else saves: a loop that updates its weights by hand may accumulate them."""
        grads = zip(self._by_grad, self._autograd.gradients(self._by_grad.values()), strict=True)
        if not (present := {name: grad for name, grad in grads if grad is not None}):
            return
        saved = SavedObjects(root).objects
        unsaved = {name: node_of(grad) for name, grad in present.items() if id(grad) not in saved}
        local = {
            name: node for name, node in unsaved.items() if isinstance(node, Array) and node.replication == "local"
        }
        if len(local) == len(unsaved) and sum(present[name].nbytes for name in local) <= MAX_BYTES:
            findings.replaced |= local
            untracked = present.keys() - unsaved.keys()  # an optimizer has gained these parameters, and saves them
        else:
            untracked = set(self._by_grad)  # so that the warning comes once
            owners = {name.rpartition("/")[0] for name in unsaved}
            findings.unsaved += [
                (f"{owner}/*.grad".lstrip("/"), "are gradients of weights that no optimizer in the state has")
                for owner in sorted(owners)
            ]
        self._by_grad = {name: each for name, each in self._by_grad.items() if name not in untracked}

    def put(self, name: str, value: Any) -> bool:
        """Restore a flag or a gradient. Returns False if the name is neither."""
        if name in self._by_flag:
            self._autograd.set_trainable(self._by_flag[name], value)
        elif name in self._by_grad:
            self._autograd.set_gradient(self._by_grad[name], value)
        return name in self._by_flag or name in self._by_grad

    def undo(self, among: Callable[[str], bool]) -> None:
        """Go back to the initial flags and to no gradients, for the names that pass the test `among`."""
        for (name, parameter), flag in zip(self._by_flag.items(), self._initial_flags, strict=True):
            if among(name):
                self._autograd.set_trainable(parameter, flag)
        for name in filter(among, self._by_grad):
            self._autograd.set_gradient(self._by_grad[name], None)
