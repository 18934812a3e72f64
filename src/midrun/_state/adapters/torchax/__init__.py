"""torchax: tensors that hold JAX arrays, and its random key."""

from typing import Any

import jax
import numpy as np
import torchax

from midrun._errors import UnsupportedState
from midrun._state.adapters.torchax.tensor import JaxTensor, blank
from midrun._state.nodes import Node
from midrun._state.walk import Handler, Unsupported, Walker

__all__ = ["blank", "get_generators", "rule", "seed_generators", "set_generators"]


def rule(obj: Any) -> Handler | None:
    if isinstance(obj, torchax.view.View):
        return _view
    return _tensor if isinstance(obj, torchax.tensor.Tensor) else None


def _tensor(walker: Walker, obj: Any, name: str) -> Node:
    if isinstance(obj._elem, jax.core.Tracer):
        raise Unsupported("holds a tracer; save and load outside jit and other transformations")
    return JaxTensor(obj)


def _view(walker: Walker, obj: Any, name: str) -> Node:
    raise Unsupported("is a view of a torchax tensor; put its source, or view.torch(), in the state")


def get_generators() -> dict[str, Any]:
    """The key is this thread's. It starts typed, and `manual_seed` makes it raw; jit tells the two apart."""
    key = torchax.default_env().param.prng
    if isinstance(key, jax.core.Tracer):
        raise UnsupportedState(
            "torchax's random key is a tracer: this call is within jit, or a jitted function has leaked one. "
            "Use torchax.interop.jax_jit of torchax 0.0.14 or later; torchax.default_env().manual_seed(n) clears it."
        )
    typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    return {"torchax": {"typed": bool(typed), "words": np.array(jax.random.key_data(key))}}


def set_generators(states: dict[str, Any]) -> None:
    if state := states.get("torchax"):
        words = jax.numpy.array(state["words"])
        torchax.default_env().param.prng = jax.random.wrap_key_data(words) if state["typed"] else words


def seed_generators(seeds: dict[str, int]) -> None:
    if "torchax" in seeds:
        torchax.default_env().manual_seed(seeds["torchax"] % 2**31)
