"""`midrun.torch.checkpoint`: recompute with the signature of `torch.utils.checkpoint.checkpoint`."""

from collections.abc import Callable
from typing import Any, TypeVar

from midrun._recompute.api import run
from midrun._recompute.options import Contexts, Options, no_contexts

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
    """`midrun.recompute`, with the keywords of torch's, torch_xla's and Transformer Engine's `checkpoint`.

    Other keywords go to `function`. `use_reentrant`, `preserve_rng_state` and `early_stop` change nothing.
    """
    if determinism_check not in ("default", "none"):
        raise ValueError(f"determinism_check is 'default' or 'none'; got {determinism_check!r}.")
    check = True if debug else False if determinism_check == "none" else None
    engine = {
        "distribute_saved_activations": distribute_saved_activations,
        "get_rng_state_tracker": get_rng_state_tracker,
        "tp_group": tp_group,
    }
    return run(function, args, kwargs, Options(check, context_fn or no_contexts, engine))
