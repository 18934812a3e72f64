"""What torch's weights have besides their values: `requires_grad`, and a gradient that no optimizer saves."""

import operator
from collections.abc import Callable
from typing import Any

from midrun._introspect.kinds import is_a
from midrun._state.nodes import Array, Group, Node
from midrun._state.tracking.covered import Covered, node_of
from midrun._state.tracking.tracked import MOST_BYTES, Findings

_REQUIRES_GRAD, _GRAD = operator.attrgetter("requires_grad"), operator.attrgetter("grad")


class Weights:
    """Of the nodes in `found`, by name."""

    def __init__(self, found: list[tuple[str, Node]], scratch: Callable[[str], bool]) -> None:
        first = {id(node.obj): name for name, node in reversed(found) if is_a(node.obj, "torch.nn", "Parameter")}
        weights = [(name, node.obj) for name, node in found if first.get(id(node.obj)) == name]
        self._by_flag = {at: weight for name, weight in weights if not scratch(at := f"{name}.requires_grad")}
        self._trainable = list(map(_REQUIRES_GRAD, self._by_flag.values()))
        self._toggled: tuple[list[bool], dict[str, bool]] = self._trainable, {}
        optimizers = (node.obj for _, node in found if isinstance(node, Group) and node.is_optimizer)
        held = {id(weight) for each in optimizers for group in each.param_groups for weight in group["params"]}
        others = ((f"{name}.grad", weight) for name, weight in weights if id(weight) not in held and weight.is_leaf)
        self._by_grad = {name: weight for name, weight in others if not scratch(name)}

    def toggled(self) -> dict[str, bool]:
        """The flags that have changed, in a dict that is the same object until another does."""
        if (flags := list(map(_REQUIRES_GRAD, self._by_flag.values()))) != self._toggled[0]:
            rows = zip(self._by_flag, flags, self._trainable, strict=True)
            self._toggled = flags, {name: now for name, now, then in rows if now != then}
        return self._toggled[1]

    def collect_gradients(self, root: Node, findings: Findings) -> None:
        """A loop that updates its weights by hand may be accumulating them."""
        grads = zip(self._by_grad, map(_GRAD, self._by_grad.values()), strict=True)
        if not (present := {name: grad for name, grad in grads if grad is not None}):
            return
        covered = Covered(root).objects
        unsaved = {name: node_of(grad) for name, grad in present.items() if id(grad) not in covered}
        plain = {
            name: node for name, node in unsaved.items() if isinstance(node, Array) and node.replication == "local"
        }
        if len(plain) == len(unsaved) and sum(present[name].nbytes for name in plain) <= MOST_BYTES:
            findings.replaced |= plain
            kept = present.keys() - unsaved.keys()  # by an optimizer that has gained these weights
        else:
            kept = set(self._by_grad)
            owners = {name.rpartition("/")[0] for name in unsaved}
            findings.unsaved += [
                (f"{owner}/*.grad".lstrip("/"), "are gradients of weights that no optimizer in the state has")
                for owner in sorted(owners)
            ]
        self._by_grad = {name: weight for name, weight in self._by_grad.items() if name not in kept}

    def put(self, name: str, value: Any) -> bool:
        """False if the name is none of these."""
        if name in self._by_flag:
            self._by_flag[name].requires_grad_(value)
        elif name in self._by_grad:
            self._by_grad[name].grad = value.to(self._by_grad[name].device)
        return name in self._by_flag or name in self._by_grad

    def undo(self, among: Callable[[str], bool]) -> None:
        for (name, weight), flag in zip(self._by_flag.items(), self._trainable, strict=True):
            if among(name):
                weight.requires_grad_(flag)
        for name in filter(among, self._by_grad):
            self._by_grad[name].grad = None
