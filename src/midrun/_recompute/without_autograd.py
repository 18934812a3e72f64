"""A region that torch's autograd does not record: within a JAX transformation, or with no gradients at all."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from midrun._introspect.kinds import is_a
from midrun._recompute.compat import is_in_jax_transformation
from midrun._recompute.options import Options

R = TypeVar("R")


def run(fn: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any], options: Options) -> R:
    require_callable(fn)
    if is_symbolic(args, kwargs):
        raise TypeError(
            "recompute() runs a function, and a functional Keras model only records layers. "
            "Use midrun.recomputed(layer)(inputs)."
        )
    if is_in_jax_transformation():
        from midrun._recompute.jax import traced

        return traced.run(fn, args, kwargs, options.policy)
    return fn(*args, **kwargs)


def is_symbolic(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether these are the placeholders from which a functional Keras model is built."""
    keras = sys.modules.get("keras")
    return keras is not None and any(is_a(each, "keras", "KerasTensor") for each in keras.tree.flatten((args, kwargs)))


def require_callable(fn: Any) -> None:
    if not callable(fn):
        raise TypeError(
            f"A region is a module or function, then its arguments; got a {type(fn).__name__}. Do not call it."
        )
