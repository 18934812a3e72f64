"""`midrun.jax.plan_recompute`."""

from collections.abc import Callable
from typing import Any

from midrun._arguments import as_bytes
from midrun._introspect.kinds import is_a
from midrun._recompute.jax import planner
from midrun._recompute.plan import Plan, filled


def plan_recompute(step: Callable[..., Any], *args: Any, budget: int | str) -> Plan:
    """Choose what each `midrun.recompute` region of a JAX step keeps, so that the step fits with the least extra work.

    It compiles the step a few times, and never runs it.

    Args:
        step: A function that takes a gradient. If you compile it with `jax.jit` or `nnx.jit`, pass the result, so that
            its shardings, static arguments and donations count.
        *args: The step's arguments, for the largest batch. They may be abstract, as from `jax.eval_shape`.
        budget: The most temporary memory for the compiled step on each device: bytes, or as `"6GiB"`.

    Returns:
        A plan, which takes effect when you call its `apply`.

    Raises:
        ValueError: No plan fits, and the message has the smallest budget that would. Or the step has no region that it
            takes a gradient through.

    Example:
        >>> import jax, jax.numpy as jnp, midrun
        >>> def loss(weights, x):
        ...     for w in weights:
        ...         x = midrun.recompute(lambda w, x: jax.nn.gelu(x @ w) @ w.T, w, x)
        ...     return x.sum()
        >>> step = jax.jit(jax.grad(loss))
        >>> weights, x = [jax.ShapeDtypeStruct((64, 256), "float32")] * 4, jax.ShapeDtypeStruct((1024, 64), "float32")
        >>> plan = midrun.jax.plan_recompute(step, weights, x, budget="12MiB").apply()
        >>> print(str(plan).splitlines()[-1])
        Peak ... MiB, within 12.0 MiB. With no recompute, ... MiB.
    """
    if not callable(step) or is_a(step, "torch.nn", "Module"):
        raise TypeError(f"step is a JAX function, followed by its arguments; got a {type(step).__name__}.")
    return filled(step, planner.plan(step, args, as_bytes(budget, "budget")))
