"""`recompute`, `recomputed` and `is_recomputing`."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

from midrun._introspect.kinds import is_a
from midrun._recompute import without_autograd
from midrun._recompute.options import Options, thread
from midrun._recompute.overrides import RecomputedMethod

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

_DEFAULT = Options()


def recompute(fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Call `fn`, dropping its activations and computing them again in backward.

    Outputs, gradients and state are those of the plain call, bit for bit. Where no gradient is being recorded, this is
    just the plain call.

    Args:
        fn: A module, bound method, partial or closure.
        *args: Passed to `fn`.
        **kwargs: Passed to `fn`.

    Returns:
        What `fn` returns.

    Raises:
        RecomputeMismatch: From this call or from backward, if the second run would give other gradients.

    Example:
        >>> import midrun, torch
        >>> block = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
        >>> midrun.recompute(block, torch.randn(8, 4)).sum().backward()
        >>> int(block[1].num_batches_tracked)  # it ran twice, and its statistics were updated once
        1
    """
    return _run(fn, args, kwargs, _DEFAULT)


@overload
def recomputed(fn: F, *, check: bool | None = None, policy: Callable[..., Any] | None = None) -> F: ...
@overload
def recomputed(
    fn: None = None, *, check: bool | None = None, policy: Callable[..., Any] | None = None
) -> Callable[[F], F]: ...
def recomputed(fn: Any = None, *, check: bool | None = None, policy: Callable[..., Any] | None = None) -> Any:
    """`recompute` as a wrapper or decorator.

    Args:
        fn: A function, torch or Flax NNX module, or Keras layer. Leave it out to get a decorator.
        check: How recomputed values are compared with those of the forward pass. By default every call is checked, and
            the first two in enough detail to name the module at fault. True checks all in detail, and False none.
        policy: Under JAX, which values to keep after all: one of `jax.checkpoint_policies`.

    Returns:
        A function for a function, and a module with the same `state_dict` for a torch module. For an NNX module, one
        with the same variables and attributes. A Keras layer is changed in place and returned.

    Raises:
        TypeError: `fn` is not callable.

    Example:
        >>> import midrun, torch
        >>> @midrun.recomputed
        ... def cube(x):
        ...     return x * x * x
        >>> x = torch.tensor(2.0, requires_grad=True)
        >>> torch.autograd.grad(cube(x), x)
        (tensor(12.),)
    """
    options = Options(check, policy=policy)
    if fn is None:
        return functools.partial(recomputed, check=check, policy=policy)
    without_autograd.require_callable(fn)
    if is_a(fn, "keras", "Layer"):
        # Not a wrapper, since Keras tracks, names and serializes only real layers.
        RecomputedMethod(fn, "call", _run, options).install()
        return fn
    if is_a(fn, "torch.nn", "Module"):
        from midrun._recompute.torch.modules import Recomputed

        return Recomputed(fn, options)
    if is_a(fn, "flax.nnx", "Module"):
        from midrun._recompute.jax.nnx import recomputed_module

        return recomputed_module(fn, _run, policy)

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return _run(fn, args, kwargs, options)

    return wrapper


def is_recomputing() -> bool:
    """Tell a region's second run from its first, so that a hook can skip its side effects.

    Returns:
        Whether this thread is running a region again, in backward.

    Example:
        >>> import midrun, torch
        >>> def noisy(x):
        ...     print("again" if midrun.is_recomputing() else "first")
        ...     return x.sin()
        >>> midrun.recompute(noisy, torch.ones(1, requires_grad=True)).backward()
        first
        again
    """
    return thread.recomputing


def _run(fn: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any], options: Options) -> R:
    if "torch" in sys.modules:
        from midrun._recompute.torch import compiled

        return compiled.run(fn, args, kwargs, options)  # type: ignore[no-any-return]
    return without_autograd.run(fn, args, kwargs, options)
