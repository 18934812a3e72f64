"""`recompute`, `recomputed` and `is_recomputing`."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

from midrun._introspect.kinds import is_a
from midrun._recompute.options import Options, thread

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

_DEFAULT = Options()


def recompute(fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Return `fn(*args, **kwargs)`, dropping its activations and computing them again in backward.

    Outputs, gradients and state are those of the plain call, bit for bit, or there is a `RecomputeMismatch`.
    """
    return run(fn, args, kwargs, _DEFAULT)


@overload
def recomputed(fn: F, *, check: bool | None = None) -> F: ...
@overload
def recomputed(fn: None = None, *, check: bool | None = None) -> Callable[[F], F]: ...
def recomputed(fn: Any = None, *, check: bool | None = None) -> Any:
    """`recompute` as a wrapper or decorator. A torch module gives a module; a Keras layer is changed in place.

    Args:
        check: whether to compare recomputed values with the forward's. By default every call is checked, and the
            first ones in detail; True checks all in detail.
    """
    options = Options(check)
    if fn is None:
        return functools.partial(recomputed, check=check)
    _require_callable(fn)
    if is_a(fn, "keras", "Layer"):
        # Keras tracks, names and serializes only real layers.
        vars(fn)["call"] = Method(fn, "call", options)
        return fn
    if is_a(fn, "torch.nn", "Module"):
        from midrun._recompute.torch.modules import Recomputed

        return Recomputed(fn, options)

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return run(fn, args, kwargs, options)

    return wrapper


def is_recomputing() -> bool:
    """Whether this thread is running a region again, in backward. A hook can then skip its side effects."""
    return thread.recomputing


def run(fn: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any], options: Options) -> R:
    if "torch" in sys.modules:
        from midrun._recompute.torch.region import run_outside_compile

        return run_outside_compile(fn, args, kwargs, options)  # type: ignore[no-any-return]
    return run_without_autograd(fn, args, kwargs)


def run_without_autograd(fn: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
    _require_callable(fn)
    if is_symbolic(args, kwargs):
        raise TypeError(
            "recompute() runs a function, and a functional Keras model only records layers. "
            "Use midrun.recomputed(layer)(inputs)."
        )
    if is_traced():
        from midrun._recompute.jax import traced

        return traced.run(fn, args, kwargs)
    return fn(*args, **kwargs)


def is_symbolic(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    keras = sys.modules.get("keras")
    return keras is not None and any(is_a(each, "keras", "KerasTensor") for each in keras.tree.flatten((args, kwargs)))


def is_traced() -> bool:
    """Whether this is within a transformation of JAX's."""
    return "jax" in sys.modules and not sys.modules["jax._src.core"].trace_state_clean()


def _require_callable(fn: Any) -> None:
    if not callable(fn):
        raise TypeError(
            f"A region is a module or function, then its arguments; got a {type(fn).__name__}. Do not call it."
        )


class Method:
    """Stands in an object's `__dict__` for one of its methods. Unlike a closure, it follows a deep copy."""

    def __init__(self, owner: Any, name: str, options: Options) -> None:
        previous = vars(owner).get(name)
        self.owner, self.name, self.options = owner, name, options
        self.previous: Any = previous.previous if isinstance(previous, Method) else previous
        # Not the bound method, which pickle and torch.compile would look up by name, and so find this.
        self.__wrapped__ = self.previous or functools.partial(getattr(type(owner), name), owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_symbolic(args, kwargs):
            return self.__wrapped__(*args, **kwargs)
        return run(self.__wrapped__, args, kwargs, self.options)

    def remove(self) -> None:
        attributes = vars(self.owner)
        if attributes.get(self.name) is self:
            del attributes[self.name]
            if self.previous is not None:
                attributes[self.name] = self.previous
