"""Keras 3, on its jax and torch backends."""

from typing import Any

import keras

from midrun._state.adapters.adapter import Adapter
from midrun._state.adapters.keras import naming
from midrun._state.adapters.keras.model import layer_node, metric_node, optimizer_node, variable_node
from midrun._state.nodes import Mode, Node, Stateful
from midrun._state.walk import Handler, Walker


def rule(obj: Any) -> Handler | None:
    if isinstance(obj, keras.Layer):
        return layer_node
    if isinstance(obj, keras.Optimizer):
        return optimizer_node
    if isinstance(obj, keras.Metric):
        return metric_node
    return _lone_variable if isinstance(obj, keras.Variable | keras.random.SeedGenerator) else None


def _lone_variable(walker: Walker, obj: Any, name: str) -> Node:
    variable = obj if isinstance(obj, keras.Variable) else obj.state
    return Stateful(obj, variable_node(walker, variable, name), lambda _: None, Mode.LIVE)


def _sublayers(obj: Any) -> list[tuple[str, Any]]:
    return (
        [("/".join(path), layer) for path, layer in naming.layers(obj) if path] if isinstance(obj, keras.Layer) else []
    )


ADAPTER = Adapter(rule=rule, hidden_parts=_sublayers)
