"""Keras 3, on its jax and torch backends."""

from typing import Any

import keras
import numpy as np
from keras.src.backend.common import global_state

from midrun._state.adapters.keras.model import layer_node, metric_node, optimizer_node, variable_node
from midrun._state.nodes import Mode, Node, Owner
from midrun._state.walk import Handler, Walker

_GLOBAL = "global_seed_generator"


def rule(obj: Any) -> Handler | None:
    if isinstance(obj, keras.Layer):
        return layer_node
    if isinstance(obj, keras.Optimizer):
        return optimizer_node
    if isinstance(obj, keras.Metric):
        return metric_node
    return _holder if isinstance(obj, keras.Variable | keras.random.SeedGenerator) else None


def _holder(walker: Walker, obj: Any, name: str) -> Node:
    variable = obj if isinstance(obj, keras.Variable) else obj.state
    return Owner(obj, variable_node(walker, variable, name), lambda _: None, Mode.LIVE)


def get_generators() -> dict[str, Any]:
    # Made on first use, with a draw from Python's.
    generator = global_state.get_global_attribute(_GLOBAL)
    return {"keras": None if generator is None else keras.ops.convert_to_numpy(generator.state).astype(np.uint32)}


def set_generators(states: dict[str, Any]) -> None:
    if "keras" in states:
        global_state.set_global_attribute(_GLOBAL, None if states["keras"] is None else _generator(states["keras"]))


def seed_generators(seeds: dict[str, int]) -> None:
    if "keras" in seeds:
        set_generators({"keras": np.array([seeds["keras"] % 2**31, 0], np.uint32)})


def _generator(state: Any) -> Any:
    generator = keras.random.SeedGenerator(0, name=_GLOBAL)
    generator.state.assign(state.astype(generator.state.dtype))
    return generator
