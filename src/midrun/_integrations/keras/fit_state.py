"""What a checkpoint of `fit` holds besides the model and the data: callbacks, metrics and attributes of layers."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras

from midrun._data.attributes import Attributes
from midrun._errors import warn
from midrun._integrations.parts import LazyState
from midrun._state import builtin
from midrun._state.adapters.keras import naming
from midrun._state.adapters.keras.compat import all_layers, to_snake_case
from midrun._state.nodes import Node
from midrun._state.walk import Walker

# Attributes of a callback. `fit` sets `params`, and Keras flips the sign of `min_delta` whenever it sets up a monitor.
_NOT_STATE = ("params", "min_delta")
# Attributes of a layer.
_SET_BY_FIT = ("training", "stop_training", "stop_evaluating", "stop_predicting")


def attribute_state(attributes: Attributes) -> LazyState:
    return LazyState(attributes.changes, attributes.restore)


@dataclass
class CallbackObjects:
    """The Keras objects that callbacks hold and the model does not, such as an average of its weights."""

    model: Any
    callbacks: list[Any]

    @staticmethod
    def _midrun_node(walker: Walker, objects: "CallbackObjects", name: str) -> Node:
        model = objects.model
        of_model = set(map(id, (*all_layers(model), *model.variables, *model.metrics, model.optimizer)))
        found = {
            f"{owner}.{path}": obj
            for owner, callback in _by_name(objects.callbacks).items()
            for path, obj in naming.held_by(callback).items()
            if id(obj) not in of_model and not builtin.stateful(callback)
        }
        return walker.inner(objects, found, name)


def _by_name(callbacks: list[Any]) -> dict[str, Any]:
    """Name each callback after its class. The progress bar is left out, so that `verbose` may change."""
    counts = Counter[str]()
    kept = (callback for callback in callbacks if not isinstance(callback, keras.callbacks.ProgbarLogger))
    return {naming.numbered(to_snake_case(type(callback).__name__), counts): callback for callback in kept}


def layer_state(model: Any) -> LazyState:
    """Public attributes of the model's layers that training changes, such as a counter.

    Only if the step runs eagerly: a compiled step would not see them change.
    """
    eager = model.run_eagerly or (keras.backend.backend() == "torch" and not model.jit_compile)
    holders = {".".join((*path, "")): layer for path, layer in naming.layers(model) if eager}
    return attribute_state(Attributes(holders, is_model, lambda name: name[0] != "_" and name not in _SET_BY_FIT))


def callback_states(callbacks: list[Any]) -> LazyState:
    """A callback's state is its `state_dict` if it has one, and otherwise the attributes that have changed."""
    parts = {name: _callback_state(callback) for name, callback in _by_name(callbacks).items()}

    def put(states: dict[str, Any]) -> None:
        for name, state in states.items():
            if name in parts:
                parts[name].put(state)
            elif state:
                warn(f"the checkpoint has the state of the callback {name}, and this fit has no such callback.")

    return LazyState(lambda: {name: part.get() for name, part in parts.items()}, put)


def _callback_state(callback: Any) -> LazyState:
    if builtin.stateful(callback):
        return LazyState(callback.state_dict, callback.load_state_dict)
    # Stored on the callback, so that what an earlier `fit` has changed still counts as changed.
    if "_midrun_attributes" not in vars(callback):
        callback._midrun_attributes = Attributes({"": callback}, is_model, _is_state)
    return attribute_state(callback._midrun_attributes)


def _is_state(name: str) -> bool:
    return name not in (*_NOT_STATE, "_midrun_attributes")


def is_model(obj: Any) -> bool:
    return isinstance(obj, keras.Layer)


def metric_state(model: Any, in_epoch: Callable[[], bool]) -> LazyState:
    """The running totals of the model's metrics, which are saved only in mid-epoch."""

    def variables() -> dict[str, Any]:
        return {"/".join(path): variable for path, variable in naming.metric_variables(model.metrics)}

    def put(values: dict[str, Any]) -> None:
        for name, variable in variables().items() if values else ():
            if name in values and values[name].shape == tuple(variable.shape):
                variable.assign(values[name])
            else:
                warn(f"the metric {name} is new, so for the interrupted epoch it covers only the rest.")

    return LazyState(
        lambda: {name: keras.ops.convert_to_numpy(each) for name, each in variables().items() if in_epoch()}, put
    )


def dataset_state(attributes: Attributes) -> LazyState:
    """The attributes of a `PyDataset` that have changed."""

    def get() -> Any:
        attributes.compare_in_full()
        if lost := attributes.replaced_by_objects():
            warn(
                f"the PyDataset has a new or edited {', '.join(lost)}, of a type that cannot be saved, "
                "so a resume will not be exact. To shuffle, keep the order in a NumPy array."
            )
        return attributes.changes()

    return LazyState(get, attributes.restore)
