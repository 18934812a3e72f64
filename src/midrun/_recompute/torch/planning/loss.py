"""Having a model's own call of `F.cross_entropy` run in chunks, with no change to its code.

From the moment that the model's head has given the logits until its forward ends, a function mode takes over that call.
As a rule the blocks have run by then, and so see no mode.
"""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from midrun._errors import RecomputeMismatch
from midrun._introspect.compat import parameters_of
from midrun._introspect.torch_modules import plain_names
from midrun._recompute.overrides import Override
from midrun._recompute.torch import compat, cross_entropy
from midrun._recompute.torch.planning import ops
from midrun._recompute.torch.settings import Settings

# Its losses begin with `logits.float()`, and let the result go nowhere but to torch's functions.
_UPCASTS_FOR_THE_LOSS = "transformers.loss.loss_utils"
_RESHAPES = (Tensor.view, Tensor.reshape, Tensor.flatten)
_OF_THE_LAYOUT = (Tensor.size, Tensor.shape.__get__, Tensor.device.__get__)  # type: ignore[attr-defined]

# Is given the logits, whether they count as upcast, the FLOPs that will make them again (or 0), and the call to run.
Observer = Callable[[Tensor, bool, int, Callable[..., Tensor | None]], Tensor | None]


def find_head(model: nn.Module, blocks: dict[str, nn.Module]) -> str | None:
    """The name of the widest linear layer, or of the block that has it."""
    layers = {name: each for name, each in plain_names(model) if isinstance(each, nn.Linear)}
    name = max(reversed(layers), key=lambda name: layers[name].out_features, default="")
    return next((block for block in blocks if not block or f"{name}.".startswith(f"{block}.")), name) or None


class LossInChunks(Override):
    """On the whole model. With `remakes`, the logits are dropped too, if the head can make them again."""

    def __init__(self, model: nn.Module, head: nn.Module, *, remakes: bool, observer: Observer) -> None:
        super().__init__(model, "forward")
        self._head, self._remakes, self._observer = head, remakes and _is_plain_linear(head), observer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        mode, outer, hooks = _Mode(self._observer), compat.function_modes(), compat.saved_tensor_hooks()

        def on_logits(head: nn.Module, inputs: tuple[Any, ...], logits: Any) -> None:
            # Not within a mode or a region that will end before the forward does.
            if compat.function_modes() == outer and compat.saved_tensor_hooks() == hooks:
                if self._remakes and inputs and ops.is_simple(logits):
                    mode.head_call = _HeadCall(head, inputs[0], logits)
                mode.__enter__()  # type: ignore[no-untyped-call]

        try:
            with self._head.register_forward_hook(on_logits, prepend=True):
                return self.__wrapped__(*args, **kwargs)
        finally:
            mode.head_call = None
            if mode in compat.function_modes():
                mode.__exit__(None, None, None)  # type: ignore[no-untyped-call]


def _is_plain_linear(head: nn.Module) -> bool:
    """Not one whose weight is computed, as by a parametrization, or whose forward has been replaced."""
    has_own_forward = type(head).forward is not nn.Linear.forward or "forward" in vars(head)
    return not has_own_forward and {"weight", "bias"} <= parameters_of(head).keys()


class _HeadCall:
    """What it takes to make the logits again."""

    def __init__(self, head: Any, hidden: Tensor, logits: Tensor) -> None:
        self._arguments = [hidden, head.weight, head.bias]
        self._storage, self._version = weakref.ref(logits.untyped_storage()), compat.version(logits)
        self._versions, self._settings = self._versions_now(), Settings()
        self.flops = 2 * logits.numel() * hidden.shape[-1]

    def _versions_now(self) -> list[int]:
        return [compat.version(each) for each in self._arguments if each is not None]

    def remaker(self, logits: Tensor) -> Callable[[], Tensor] | None:
        """None unless these are the head's logits, unchanged, and its arguments are still there: FSDP2 frees them."""
        present = (each for each in self._arguments if each is not None)
        if not all(ops.is_simple(each) and each.untyped_storage().nbytes() for each in (logits, *present)):
            return None
        if logits.untyped_storage() is not self._storage() or compat.version(logits) != self._version:
            return None
        if self._versions != self._versions_now() or compat.saved_tensor_hooks():
            return None
        layout = logits.shape, logits.stride(), logits.storage_offset()
        return partial(self._remake, layout, ops.digest(logits.untyped_storage()))

    def _remake(self, layout: Any, digest: Tensor) -> Tensor:
        with self._settings.rolled_back(runs_user_code=False), torch.no_grad():
            logits = F.linear(*self._arguments)
        if ops.differ(digest, ops.digest(logits.untyped_storage())):
            raise RecomputeMismatch(
                "The head gave other logits when it was run again, so the gradients would be wrong. Do not change its "
                "weights or its input before backward."
            )
        return logits.as_strided(*layout)


class _Mode(TorchFunctionMode):
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self.head_call: _HeadCall | None = None
        self._not_upcast: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        upcast = bool(args) and id(args[0]) in self._not_upcast
        if function is F.cross_entropy and (loss := self._loss(upcast, *args, **kwargs)) is not None:
            return loss
        if function is Tensor.float and _is_only_for_the_loss(args[0], sys._getframe(1)):
            return self._put_off(args[0].view(args[0].shape))
        if upcast and function in _RESHAPES and not any(isinstance(each, torch.dtype) for each in args):
            return self._put_off(function(*args, **kwargs))
        if self._not_upcast and function not in _OF_THE_LAYOUT:
            args, kwargs = compat.tree_map(lambda x: x.float() if id(x) in self._not_upcast else x, (args, kwargs))
        return function(*args, **kwargs)

    def _put_off(self, logits: Tensor) -> Tensor:
        self._not_upcast[id(logits)] = logits
        return logits

    def _loss(self, upcast: bool, input: Tensor, target: Tensor, **kwargs: Any) -> Tensor | None:
        if kwargs.get("weight") is not None:  # its memory would depend on which classes a batch has
            return None
        remake = self.head_call.remaker(input) if self.head_call and input.requires_grad else None
        call = partial(cross_entropy.in_chunks, input, target, **kwargs, upcast=upcast, remake=remake)
        flops = self.head_call.flops if self.head_call and remake else 0
        return self._observer(input, upcast, flops, call)


def _is_only_for_the_loss(logits: Tensor, caller: Any) -> bool:
    is_half = logits.dtype in (torch.bfloat16, torch.float16) and logits.is_contiguous() and ops.is_simple(logits)
    return is_half and caller.f_globals.get("__name__") == _UPCASTS_FOR_THE_LOSS
