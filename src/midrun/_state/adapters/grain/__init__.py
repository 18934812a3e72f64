"""Grain iterators, and the wrappers that hosts put around them. Grain itself is never imported."""

from typing import Any

from midrun._state.adapters.adapter import Adapter
from midrun._state.adapters.grain.facts import is_a
from midrun._state.adapters.grain.host import Host, is_remote, takes_turns
from midrun._state.adapters.grain.node import host_node
from midrun._state.nodes import Node
from midrun._state.walk import Handler, Unsupported, Walker


def rule(obj: Any) -> Handler | None:
    if is_a(obj, "DatasetIterator", "DataLoaderIterator"):
        return _iterators
    return _dataset if is_a(obj, "MapDataset", "IterDataset", "DataLoader") else None


def last_rule(obj: Any) -> Handler | None:
    return _iterators if is_remote(obj) or takes_turns(obj) or hasattr(obj, "local_iterator") else None


def _dataset(walker: Walker, obj: Any, name: str) -> Node:
    raise Unsupported("is a Grain dataset or loader, which has no position; put iter(it) in the state")


def _iterators(walker: Walker, obj: Any, name: str) -> Node:
    return host_node(obj, Host(obj))


ADAPTER = Adapter(rule=rule, last_rule=last_rule)
