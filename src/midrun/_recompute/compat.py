"""The private names of JAX, Flax, Keras and torchax that recompute uses. torch's own are in `torch/compat.py`.

This module imports no framework. A name that is gone is an error that says so.
"""

import sys
from typing import Any

from midrun._introspect.kinds import is_a
from midrun._introspect.private import private

# JAX and torchax


def is_in_jax_transformation() -> bool:
    return "jax" in sys.modules and not private("jax", "jax._src.core", "trace_state_clean")()


def jax_array_attribute(holder: Any) -> str:
    """The attribute in which a Keras variable or a torchax tensor holds its array."""
    return "_value" if is_a(holder, "keras", "Variable") else "_elem"


# Flax NNX


def nnx_value_attribute(variable: Any) -> str:
    return "_raw_value" if hasattr(type(variable), "get_raw_value") else "raw_value"  # the first from Flax 0.12.1 on


def nnx_trace_state(obj: Any) -> Any:
    """It says under which JAX trace a variable or module may be changed."""
    if is_a(obj, "flax.nnx", "Variable"):
        return private("flax", obj, "_trace_state")
    return private("flax", obj, "_pytree__state").trace_state


def move_nnx_trace_state(state: Any, to: Any) -> None:
    """`to` is another such state."""
    state._jax_trace = private("flax", to, "_jax_trace")


def new_nnx_trace_state() -> Any:
    return private("flax", "flax.nnx.tracers", "TraceState")()


# Keras

# The attributes that lead from one layer to the whole model.
KERAS_LINKS = frozenset(["_inbound_nodes", "_outbound_nodes", "_tracker", "entry_layer"])
# The keys of its thread-local state that decide what a layer does.
KERAS_CALL_CONTEXT = "current_call_ctx"
KERAS_SCOPES = ("autocast_scope", "stateless_scope")


def has_keras_3() -> bool:
    return hasattr(sys.modules.get("keras"), "StatelessScope")


def is_unbuilt_keras_layer(module: Any) -> bool:
    return "_tracker" in vars(module) and not module.built


def keras_variable_value(variable: Any) -> Any:
    """None for a variable that has no value yet, and for any other object."""
    return vars(variable).get("_value")


def keras_stateless_scope() -> Any:
    """Where Keras keeps the variables' values during a step, or None."""
    return private("keras", "keras.src.backend.common.stateless_scope", "get_stateless_scope")()


def keras_masking() -> Any:
    """The module with `get_keras_mask` and `set_keras_mask`."""
    return private("keras", "keras.src.backend.common", "masking")


def keras_losses(layer: Any) -> list[Any]:
    return private("keras", layer, "_losses")  # type: ignore[no-any-return]


def keras_loss_ids(layer: Any) -> set[int]:
    """The ids by which a layer knows which of a scope's losses are its own."""
    return private("keras", layer, "_loss_ids")  # type: ignore[no-any-return]
