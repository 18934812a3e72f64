"""`midrun.torch.checkpoint`: recompute with the signature of `torch.utils.checkpoint.checkpoint`."""

from collections.abc import Callable
from typing import Any, TypeVar

from midrun._recompute.options import Contexts, Options, no_contexts
from midrun._recompute.torch import compiled

R = TypeVar("R")


def checkpoint(
    function: Callable[..., R],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: Contexts | None = None,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    distribute_saved_activations: bool = False,
    get_rng_state_tracker: Callable[[], Any] | None = None,
    tp_group: Any = None,
    **kwargs: Any,
) -> R:
    """`midrun.recompute`, as a drop-in for the `checkpoint` of torch, torch_xla or Transformer Engine.

    Args:
        function: The code to recompute.
        *args: Passed to `function`.
        use_reentrant: Ignored. It always behaves as `False` does.
        preserve_rng_state: Ignored. RNGs are always restored.
        context_fn: As in torch, including selective checkpointing.
        determinism_check: `"none"` turns off the comparison of the two runs, as `check=False` does elsewhere.
        debug: True compares every call in detail, as `check=True` does elsewhere.
        early_stop: Ignored. Stopping early could skip a final random operation or hook.
        distribute_saved_activations: Passed to Transformer Engine. It has no effect on a region that does not use it.
        get_rng_state_tracker: Returns a tracker whose RNG states are restored too.
        tp_group: Passed to Transformer Engine, in the same way.
        **kwargs: Passed to `function`.

    Returns:
        What `function` returns.

    Raises:
        RecomputeMismatch: From this call or from backward, if the second run would give other gradients.

    Example:
        >>> import torch
        >>> from midrun.torch import checkpoint
        >>> x = torch.zeros(2, requires_grad=True)
        >>> checkpoint(torch.sin, x, use_reentrant=False).sum().backward()
        >>> x.grad
        tensor([1., 1.])
    """
    if determinism_check not in ("default", "none"):
        raise ValueError(f"determinism_check is 'default' or 'none'; got {determinism_check!r}.")
    check = True if debug else False if determinism_check == "none" else None
    engine = {
        "distribute_saved_activations": distribute_saved_activations,
        "get_rng_state_tracker": get_rng_state_tracker,
        "tp_group": tp_group,
    }
    options = Options(check, context_fn or no_contexts, engine)
    return compiled.run(function, args, kwargs, options)  # type: ignore[no-any-return]
