"""torchax: torch tensors that hold JAX arrays. Its modules are handled by the torch adapter."""

from typing import Any

import jax
import torchax

from midrun._state.adapters.adapter import Adapter
from midrun._state.adapters.torchax import compat
from midrun._state.adapters.torchax.tensor import JaxTensor, blank
from midrun._state.nodes import Node
from midrun._state.walk import Handler, Unsupported, Walker


def rule(obj: Any) -> Handler | None:
    if isinstance(obj, torchax.view.View):
        return _view
    return _tensor if isinstance(obj, torchax.tensor.Tensor) else None


def _tensor(walker: Walker, obj: Any, name: str) -> Node:
    if isinstance(compat.array_of(obj), jax.core.Tracer):
        raise Unsupported("holds a tracer; save and load outside jit and other transformations")
    return JaxTensor(obj)


def _view(walker: Walker, obj: Any, name: str) -> Node:
    raise Unsupported("is a view of a torchax tensor; put its source, or view.torch(), in the state")


ADAPTER = Adapter(rule=rule, blank=blank)
