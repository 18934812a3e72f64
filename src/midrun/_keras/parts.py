"""The parts of `fit`'s state besides the model."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
from keras.src.utils.naming import to_snake_case

from midrun._data.attributes import Attributes
from midrun._errors import warn
from midrun._frameworks.keras.naming import numbered
from midrun._tree import builtin
from midrun._tree.nodes import Mode, Node, Owner, Regrouping
from midrun._tree.walk import Walker, fixed

# `fit` sets the first. Keras flips the sign of the second each time that it sets a monitor up.
_NOT_STATE = ("params", "min_delta")


@dataclass
class Fact:
    """Compared at a resume."""

    value: Any
    advice: str = "Call fit as before, or start a run in another directory."

    @staticmethod
    def _midrun_node(walker: Walker, fact: "Fact", name: str) -> Node:
        return fixed(fact.value, fact.advice)


@dataclass
class Opaque:
    """State of any shape, which is asked for only when a save is due."""

    get: Callable[[], Any]
    put: Callable[[Any], Any]

    @staticmethod
    def _midrun_node(walker: Walker, part: "Opaque", name: str) -> Node:
        return _OpaqueNode(part, walker.inner(part, part.get(), name), part.put, Mode.OPAQUE)


class _OpaqueNode(Owner):
    __slots__ = ()

    def regroup(self, leaf: Regrouping) -> str:
        return "taken from process 0"


def of_attributes(attributes: Attributes) -> Opaque:
    return Opaque(attributes.changes, attributes.restore)


def of_callbacks(callbacks: list[Any]) -> Opaque:
    counts = Counter[str]()
    kept = (callback for callback in callbacks if not isinstance(callback, keras.callbacks.ProgbarLogger))
    parts = {numbered(to_snake_case(type(callback).__name__), counts): _of_callback(callback) for callback in kept}

    def put(states: dict[str, Any]) -> None:
        for name, state in states.items():
            if name in parts:
                parts[name].put(state)
            elif state:
                warn(f"the checkpoint has the state of the callback {name}, and this fit has no such callback.")

    return Opaque(lambda: {name: part.get() for name, part in parts.items()}, put)


def _of_callback(callback: Any) -> Opaque:
    if builtin.stateful(callback):
        return Opaque(callback.state_dict, callback.load_state_dict)
    # Kept with the callback, so that what an earlier `fit` has changed still counts as changed.
    if "_midrun_attributes" not in vars(callback):
        callback._midrun_attributes = Attributes({"": callback}, is_model, _is_state)
    return of_attributes(callback._midrun_attributes)


def _is_state(name: str) -> bool:
    return name not in (*_NOT_STATE, "_midrun_attributes")


def is_model(obj: Any) -> bool:
    return isinstance(obj, keras.Layer)


def of_metrics(model: Any, in_epoch: Callable[[], bool]) -> Opaque:
    """Their running totals, which matter only within an epoch."""

    def put(values: list[Any]) -> None:
        variables = model.metrics_variables
        if [value.shape for value in values] == [tuple(variable.shape) for variable in variables]:
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
        elif values:
            warn("the model's metrics have changed, so those of the interrupted epoch cover only its rest.")

    return Opaque(lambda: [keras.ops.convert_to_numpy(each) for each in model.metrics_variables if in_epoch()], put)
