"""The private parts of Keras that the adapter uses. One that a Keras version lacks is an error that says so."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras

from midrun._introspect.private import private

_private = partial(private, "keras")

to_snake_case: Callable[[str], str] = _private("keras.src.utils.naming", "to_snake_case")
# Whether a method is the base class's, which does nothing.
is_default: Callable[[Any], bool] = _private("keras.src.utils.python_utils", "is_default")
# Within it, a config records which objects are shared.
ObjectSharingScope = _private("keras.src.saving.serialization_lib", "ObjectSharingScope")
# Within it, a config cannot bring in code, whatever the program has allowed elsewhere.
SafeModeScope = _private("keras.src.saving.serialization_lib", "SafeModeScope")
_SAVING = "keras.src.saving.saving_lib"

VALUE = "_value"  # the attribute of a variable that holds the backend's array

# Attributes in which Keras and torch list what other attributes hold. They make no good names.
BOOKKEEPING = {
    *("_layers", "_metrics", "_seed_generators", "_trainable_variables", "_non_trainable_variables", "_variables"),
    *("_modules", "_parameters", "_torch_params", "_inbound_nodes", "_outbound_nodes"),
}


def value_of(variable: Any) -> Any:
    """The backend's array. On jax it is None within `fit`, until `sync_from_fit`."""
    return _private(variable, VALUE)


def sync_from_fit(model: Any) -> None:
    """On jax, `fit` keeps the arrays outside the variables. Put them back."""
    _private(model, "state_sync", "jax_state_sync")()


def sublayers(holder: Any) -> Any:
    """The layers directly below a layer. A metric or an optimizer has none."""
    return _private(holder, "_layers") if isinstance(holder, keras.Layer) else getattr(holder, "_layers", ())


def all_layers(model: Any) -> Any:
    return _private(model, "_flatten_layers")()


def layer_variables(layer: Any) -> list[Any]:
    """The variables and seed generators of a layer, without those of its sublayers."""
    lists = ("_trainable_variables", "_non_trainable_variables", "_seed_generators")
    return [each for name in lists for each in _private(layer, name)]


def own_variables(optimizer_or_metric: Any) -> Any:
    return _private(optimizer_or_metric, "_variables")


def submetrics(metric: Any) -> Any:
    return _private(metric, "_metrics")


def trained_variables(optimizer: Any) -> Any:
    """The weights that an optimizer was built on."""
    return _private(optimizer, "_trainable_variables")


def torch_tensors(layer: Any) -> Any:
    """On torch, the parameters and buffers that were assigned to a layer directly, by name."""
    return vars(layer).get("_parameters", {}) | vars(layer).get("_buffers", {})


def attributes(holder: Any) -> Any:
    """Like `vars`, with the sublayers that torch keeps apart."""
    return vars(holder) | vars(holder).get("_modules", {})


def stores_of(model: Any) -> dict[str, dict[str, Any]]:
    """Go through the model as `save_weights` does. By its path in the file, what each part has put in its store."""
    stores: dict[str, dict[str, Any]] = {}

    class Recorder(_private(_SAVING, "H5IOStore")):  # type: ignore[misc]
        def __init__(self) -> None:
            pass

        def __bool__(self) -> bool:
            return True

        def make(self, path: str, metadata: Any = None) -> dict[str, Any]:
            return stores.setdefault(path, {})

    # Keras makes a new object each time to list these, since it fills its cache under another key than it reads. That
    # is slow, and an optimizer makes variables, which the scope forbids.
    remember = _private("keras.src.backend.common.global_state", "set_global_attribute")
    for kind in ("Layer", "Optimizer"):
        remember(f"saving_attr_skiplist_{kind}", _private(_SAVING, "get_attr_skipset")(kind))
    with keras.StatelessScope():  # Keras reads every property, and one may draw from a seed generator
        _private(_SAVING, "_save_state")(model, Recorder(), None, "", set())
    return stores
