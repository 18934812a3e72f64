"""Flax NNX: modules, optimizers and variables, updated in place."""

from functools import partial
from typing import Any

from flax import nnx

from midrun._state.adapters.adapter import Adapter
from midrun._state.nodes import Mode, Node, Stateful, WatchedStateful
from midrun._state.walk import Handler, Walker


def rule(obj: Any) -> Handler | None:
    return _variable if isinstance(obj, nnx.Variable) else _graph if isinstance(obj, nnx.Pytree) else None


def _variable(walker: Walker, variable: Any, name: str) -> Node:
    # The raw value, so that the variable's get and set hooks play no part.
    if hasattr(nnx.Variable, "get_raw_value"):  # from Flax 0.12.1 on
        value, accept = variable.get_raw_value(), variable.set_raw_value
    else:
        value, accept = variable.raw_value, partial(setattr, variable, "raw_value")
    return Stateful(variable, walker.inner(variable, value, name), accept, Mode.PURE)


def _graph(walker: Walker, obj: Any, name: str) -> Node:
    return WatchedStateful(
        obj, walker.inner(obj, nnx.state(obj).raw_mapping, name), partial(nnx.update, obj), Mode.PURE
    )


ADAPTER = Adapter(rule=rule)
