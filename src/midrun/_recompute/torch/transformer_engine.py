"""Regions with Transformer Engine's modules. Only its own `checkpoint` can bring back their FP8 scales."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from midrun._errors import RecomputeMismatch
from midrun._introspect.kinds import is_transformer_engines
from midrun._introspect.walk import nested
from midrun._recompute.options import Options, enter_region, thread
from midrun._recompute.torch import compat
from midrun._recompute.torch.check import Check, History, describe, module_of
from midrun._recompute.torch.forward_state import ForwardState

_PACKAGE = "transformer_engine.pytorch"
_OUT_OF_ORDER = (
    "A module of Transformer Engine's ran in two regions with different FP8 scales, and it can recompute those only in "
    "the order of their forwards. Call backward after each forward, or run it under no_grad."
)
_waiting = WeakIdKeyDictionary()  # by module, how many of its regions are yet to be recomputed


def is_needed(fn: Callable[..., Any], modules: list[Any]) -> bool:
    if _PACKAGE not in sys.modules:
        return False
    # Any other callable may reach a Transformer Engine module in ways that cannot be seen.
    return module_of(fn) is None or any(map(is_transformer_engines, modules))


def run(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    options: Options,
    state: ForwardState,
    check: Check | None,
) -> Any:
    if thread.depth:
        raise RecomputeMismatch(
            f"{describe(fn)} goes to Transformer Engine's checkpoint, which cannot run within another region. "
            "Recompute only one of the two; or, if it has no part of Transformer Engine's, pass a module."
        )
    # Transformer Engine splits the first input over the ranks only in its reentrant form.
    reentrant = bool(options.engine.get("distribute_saved_activations"))
    if reentrant and not (args and isinstance(args[0], torch.Tensor) and args[0].requires_grad):
        raise ValueError("distribute_saved_activations=True needs a first argument that is a tensor and requires grad.")
    calls, backwards = 0, set[int]()
    # It restores a module's scales first in, first out, and backward may reach the regions in the other order.
    engine_modules = list(filter(is_transformer_engines, state.modules))
    if any(_waiting.get(module) for module in engine_modules) and options.check is not False:
        check = Check(fn, state.modules, History(fn, state.modules))
        check.causes, check.exact = _OUT_OF_ORDER, True
    _count_waiting(engine_modules, 1)

    def enter(given: tuple[Any, ...]) -> Any:
        return enter_region(fn, given if reentrant else args, kwargs)

    def run_again(given: tuple[Any, ...]) -> Any:
        output = enter(given)
        if check:
            check.compare(output)
        return output

    # Transformer Engine would pass a module without its layers on to torch's `checkpoint`, and might take the user's
    # keywords for its own. So it gets a plain function, with no keywords.
    def region(*given: Any) -> Any:
        nonlocal calls
        calls += 1
        if calls > 1:
            _count_waiting(engine_modules, -1)
            return state.replay(lambda: run_again(given))
        output = enter(given)
        flat = output if type(output) is tuple else (output,)
        if reentrant and sum(map(torch.is_tensor, flat)) != sum(map(torch.is_tensor, compat.tree_leaves(output))):
            raise ValueError(
                "With distribute_saved_activations=True, the function must return tensors, not nested ones."
            )
        state.end_forward()
        if check:
            check.returned(output)
        return output

    def refuse_second_backward(gradient: torch.Tensor) -> None:
        backwards.add(compat.backward_id())
        if len(backwards) > 1:
            raise RecomputeMismatch(
                f"{describe(fn)} went to Transformer Engine's checkpoint, which can recompute it for one backward "
                "only. Add up the losses and call backward once, or do not recompute it."
            )

    positional = args if reentrant else ()
    keywords = {"use_reentrant": reentrant, "context_fn": options.contexts} | options.engine
    output = sys.modules[_PACKAGE].checkpoint(region, *positional, **keywords)
    for leaf in compat.tree_leaves(output):
        if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
            leaf.register_hook(refuse_second_backward)
    return output


def _count_waiting(engine_modules: list[Any], change: int) -> None:
    for module in engine_modules:
        _waiting[module] = _waiting.get(module, 0) + change


@contextmanager
def scales_put_back(modules: list[Any]) -> Iterator[None]:
    """Undo what a step does to the state of delayed scaling. In place, since global buffers hold these tensors too."""

    def tensors() -> Iterator[tuple[torch.Tensor, int]]:
        """Yield each tensor with its initial value, for those that the step creates."""
        for module in filter(is_transformer_engines, modules):
            for state in nested(compat.fp8_metadata(module)):
                if isinstance(getattr(state, "amax_history", None), torch.Tensor):
                    yield from ((state.amax_history, 0), (state.scale, 1))

    before = {id(tensor): (tensor, tensor.clone()) for tensor, _ in tensors()}
    try:
        yield
    finally:
        for tensor, start in tensors():
            tensor.copy_(before[id(tensor)][1]) if id(tensor) in before else tensor.fill_(start)
