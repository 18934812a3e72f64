"""What a tree of nodes saves anyway, so that a change to it is not reported as lost."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any

from midrun._errors import UnsupportedState
from midrun._introspect.digests import digest
from midrun._introspect.kinds import SCALARS, Kind, kind_of
from midrun._state import adapters, nodes
from midrun._state.nodes import Array, Node
from midrun._state.tracking import compat


def node_of(value: Any) -> Node | None:
    """The node for a value, or None if it cannot be saved."""
    try:
        return adapters.walker().walk(value, "saved")
    except UnsupportedState:
        return None


class SavedObjects:
    def __init__(self, *roots: Node) -> None:
        self._roots = roots

    @cached_property
    def _nodes(self) -> list[Node]:
        return [node for root in self._roots for _, node in nodes.every(root)]

    @cached_property
    def objects(self) -> dict[int, Any]:
        """The objects of all nodes, by id."""
        shared = (each for node in self._nodes if node.is_watched for each in compat.optimizer_state(node.obj))
        return {id(obj): obj for obj in (*(node.obj for node in self._nodes), *shared) if type(obj) not in SCALARS}

    @cached_property
    def _aliases(self) -> set[Hashable]:
        return {node.alias for node in self._nodes if isinstance(node, Array)} - {None}

    def has_memory(self, array: Any) -> bool:
        """Whether the array is the same memory as a saved one."""
        node = node_of(array)
        return isinstance(node, Array) and node.alias in self._aliases

    def has_copy(self, leaf: Array) -> bool:
        """Whether the array is the same memory as a saved one, or has the same values."""
        if leaf.alias in self._aliases:
            return True
        if kind_of(leaf.obj) is not Kind.ARRAY:
            return False
        wanted = digest(leaf.obj)
        alike = (each.obj for each in self._nodes if isinstance(each, Array) and each.shape == leaf.shape)
        return any(kind_of(each) is Kind.ARRAY and digest(each) == wanted for each in alike)

    def has_value(self, value: Any) -> bool:
        """Whether an equal plain value is saved."""
        return any(
            type(node.obj) is type(value) and isinstance(node, nodes.Plain) and node.obj == value
            for node in self._nodes
        )
