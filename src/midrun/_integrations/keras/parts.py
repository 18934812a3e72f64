"""The parts of `fit`'s state besides the model."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
from keras.src.utils.naming import to_snake_case

from midrun._data.attributes import Attributes
from midrun._errors import warn
from midrun._state import builtin
from midrun._state.adapters.keras import naming
from midrun._state.nodes import Mode, Node, PerRankLeaf, Stateful
from midrun._state.walk import Walker, invariant

# `fit` sets the first. Keras flips the sign of the second each time that it sets a monitor up.
_NOT_STATE = ("params", "min_delta")
_SET_BY_FIT = ("training", "stop_training", "stop_evaluating", "stop_predicting")


@dataclass
class Fact:
    """Compared at a resume."""

    value: Any
    advice: str = "Call fit as before, or start a run in another directory."
    is_optional: bool = False

    @staticmethod
    def _midrun_node(walker: Walker, fact: "Fact", name: str) -> Node:
        return invariant(fact.value, fact.advice, is_optional=fact.is_optional)


@dataclass
class Opaque:
    """State of any shape, which is asked for only when a save is due."""

    get: Callable[[], Any]
    put: Callable[[Any], Any]

    @staticmethod
    def _midrun_node(walker: Walker, part: "Opaque", name: str) -> Node:
        return _OpaqueNode(part, walker.inner(part, part.get(), name), part.put, Mode.OPAQUE)


class _OpaqueNode(Stateful):
    __slots__ = ()

    def on_world_size_change(self, leaf: PerRankLeaf) -> str:
        return "taken from process 0"


def of_attributes(attributes: Attributes) -> Opaque:
    return Opaque(attributes.changes, attributes.restore)


@dataclass
class Held:
    """The Keras objects that callbacks keep apart from the model, such as an average of its weights."""

    model: Any
    callbacks: list[Any]

    @staticmethod
    def _midrun_node(walker: Walker, held: "Held", name: str) -> Node:
        model = held.model
        ours = set(map(id, (*model._flatten_layers(), *model.variables, *model.metrics, model.optimizer)))
        found = {
            f"{owner}.{path}": obj
            for owner, callback in _by_name(held.callbacks).items()
            for path, obj in naming.held_by(callback).items()
            if id(obj) not in ours and not builtin.stateful(callback)
        }
        return walker.inner(held, found, name)


def _by_name(callbacks: list[Any]) -> dict[str, Any]:
    counts = Counter[str]()
    kept = (callback for callback in callbacks if not isinstance(callback, keras.callbacks.ProgbarLogger))
    return {naming.numbered(to_snake_case(type(callback).__name__), counts): callback for callback in kept}


def of_layers(model: Any) -> Opaque:
    """Counters and settings in their attributes. A compiled step does not see those change, so has no such state."""
    eager = model.run_eagerly or (keras.backend.backend() == "torch" and not model.jit_compile)
    holders = {".".join((*path, "")): layer for path, layer in naming.layers(model) if eager}
    return of_attributes(Attributes(holders, is_model, lambda name: name[0] != "_" and name not in _SET_BY_FIT))


def of_callbacks(callbacks: list[Any]) -> Opaque:
    parts = {name: _of_callback(callback) for name, callback in _by_name(callbacks).items()}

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

    def variables() -> dict[str, Any]:
        return {"/".join(path): variable for path, variable in naming.metric_variables(model.metrics)}

    def put(values: dict[str, Any]) -> None:
        for name, variable in variables().items() if values else ():
            if name in values and values[name].shape == tuple(variable.shape):
                variable.assign(values[name])
            else:
                warn(f"the metric {name} is new, so for the interrupted epoch it covers only the rest.")

    return Opaque(
        lambda: {name: keras.ops.convert_to_numpy(each) for name, each in variables().items() if in_epoch()}, put
    )


def of_dataset(attributes: Attributes) -> Opaque:
    def get() -> Any:
        attributes.compare_in_full()
        if lost := attributes.replaced_by_objects():
            warn(
                f"the PyDataset has a new or edited {', '.join(lost)}, of a type that cannot be saved, "
                "so a resume will not be exact. To shuffle, keep the order in a NumPy array."
            )
        return attributes.changes()

    return Opaque(get, attributes.restore)
