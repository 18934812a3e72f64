"""JAX: its arrays, and any registered pytree."""

from typing import Any

import jax

from midrun._state import builtin
from midrun._state.adapters.adapter import Adapter
from midrun._state.adapters.jax import shardings
from midrun._state.adapters.jax.array import array_node, blank
from midrun._state.adapters.jax.device import make_room
from midrun._state.nodes import Group, Mode, Node
from midrun._state.walk import Handler, Unsupported, Walker


def rule(obj: Any) -> Handler | None:
    if isinstance(obj, jax.core.Tracer):
        return _tracer
    return array_node if isinstance(obj, jax.Array | jax.ShapeDtypeStruct) else None


def last_rule(obj: Any) -> Handler | None:
    if builtin.is_record_or_container(obj):
        return None
    return None if jax.tree_util.all_leaves([obj]) else _pytree


def _tracer(walker: Walker, obj: Any, name: str) -> Node:
    raise Unsupported("is a tracer; save and load outside jit and other transformations")


class _Pytree(Group):
    __slots__ = ("static",)


def _pytree(walker: Walker, obj: Any, name: str) -> Node:
    entries, structure = jax.tree_util.tree_flatten_with_path(obj, is_leaf=lambda node: node is not obj)
    keys = [_key(entry) for (entry,), _ in entries]
    by_segment, encoded = builtin.segments(keys)
    walker.pytree_depth += 1
    try:
        children = walker.children(obj, zip(by_segment, (child for _, child in entries), strict=True), name)
    finally:
        walker.pytree_depth -= 1
    node = _Pytree(
        obj,
        "record",
        children,
        lambda restored, _: structure.unflatten(restored.values()),
        encoded,
        Mode.PURE,
    )
    node.static = structure
    return node


def _key(entry: Any) -> Any:
    match entry:
        case jax.tree_util.DictKey():
            return entry.key
        case jax.tree_util.GetAttrKey():
            return entry.name
        case jax.tree_util.SequenceKey():
            return str(entry.idx)
        case jax.tree_util.FlattenedIndexKey():
            return str(entry.key)
    return str(entry)


ADAPTER = Adapter(rule=rule, last_rule=last_rule, blank=blank, make_room=make_room, shardings=shardings)
