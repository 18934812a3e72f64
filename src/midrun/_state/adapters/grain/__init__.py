"""Grain iterators, and the wrappers that hosts put around them. Grain itself is never imported."""

from typing import Any

from midrun._state.adapters.adapter import Adapter
from midrun._state.adapters.grain.compat import is_grain
from midrun._state.adapters.grain.iterators import HostIterators, is_remote, is_round_robin
from midrun._state.adapters.grain.node import iterators_node
from midrun._state.nodes import Node
from midrun._state.walk import Handler, Unsupported, Walker


def rule(obj: Any) -> Handler | None:
    if is_grain(obj, "DatasetIterator", "DataLoaderIterator"):
        return _iterators
    return _dataset if is_grain(obj, "MapDataset", "IterDataset", "DataLoader") else None


def last_rule(obj: Any) -> Handler | None:
    return _iterators if is_remote(obj) or is_round_robin(obj) or hasattr(obj, "local_iterator") else None


def _dataset(walker: Walker, obj: Any, name: str) -> Node:
    raise Unsupported("is a Grain dataset or loader, which has no position; put iter(it) in the state")


def _iterators(walker: Walker, obj: Any, name: str) -> Node:
    return iterators_node(obj, HostIterators(obj))


ADAPTER = Adapter(rule=rule, last_rule=last_rule)
