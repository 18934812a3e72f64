"""Measuring one step, with every block recomputed and traced. All of the step's effects are undone afterwards."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from midrun._errors import RecomputeMismatch
from midrun._introspect.compat import hidden_gradients, submodules_of
from midrun._introspect.torch_modules import plain_names
from midrun._recompute.options import Options, thread
from midrun._recompute.overrides import Override
from midrun._recompute.reachable import Reachable
from midrun._recompute.torch import check, compat, region, transformer_engine
from midrun._recompute.torch.forward_state import ForwardState
from midrun._recompute.torch.planning import loss, ops
from midrun._recompute.torch.planning.blocks import find_blocks
from midrun._recompute.torch.planning.loss_choices import LogitsChanged, LossCall
from midrun._recompute.torch.planning.timeline import Timeline, named
from midrun._recompute.torch.planning.trace import Call


class Measurement(NamedTuple):
    timeline: Timeline
    calls: dict[str, list[Call]]  # by block, in the order of the forward
    head: str | None  # the module after which the loss runs in chunks
    losses: list[LossCall]


class _NotRecomputable(Exception):
    """A block cannot be recomputed, as its forward has shown."""


def measure(model: nn.Module, step: Callable[[], Any]) -> Measurement:
    unfit, has_loss = set[nn.Module](), True
    while True:
        blocks = find_blocks(model, unfit)
        head = loss.find_head(model, blocks) if has_loss else None
        try:
            if _tries_kernels(model):
                _measure(model, step, blocks, head)
            return _measure(model, step, blocks, head)
        except LogitsChanged:
            has_loss = False
        except _NotRecomputable as error:
            # Give up on all blocks of the same structure at once, since each try costs a forward pass.
            unfit |= {each for each in blocks.values() if _structure(each) == _structure(error.args[0])}


def _tries_kernels(model: nn.Module) -> bool:
    """cuDNN's first call with a shape tries its algorithms, in workspaces that no later step needs."""
    return bool(torch.backends.cudnn.benchmark) and any(each.is_cuda for each in model.parameters())


def _structure(block: nn.Module) -> list[type]:
    return [type(each) for each in block.modules()]


def _measure(model: nn.Module, step: Callable[[], Any], blocks: dict[str, nn.Module], head: str | None) -> Measurement:
    reachable = Reachable(model, step)
    leaves = [
        each for each in reachable.arrays if isinstance(each, torch.Tensor) and each.is_leaf and each.requires_grad
    ]
    devices = [each.device for each in model.parameters()]
    timeline = Timeline(next((each for each in devices if each.type != "cpu"), torch.device("cpu")))
    calls: dict[str, list[Call]] = defaultdict(list)
    gradients: set[int] = set()
    losses: list[LossCall] = []

    def observe(logits: torch.Tensor, upcast: bool, flops: int, call: Any) -> torch.Tensor | None:
        if not logits.requires_grad:
            return call()  # type: ignore[no-any-return]
        result = (each := LossCall(timeline, logits, upcast, flops)).run(logits, call)
        losses.extend([each] * (result is not None))
        return result

    with ExitStack() as stack:
        # This also takes the replaced `forward` methods off again.
        stack.callback(ForwardState(reachable, [], Options(), is_new=False).roll_back)
        stack.enter_context(transformer_engine.scales_put_back(reachable.modules))
        stack.enter_context(_without_gradients(leaves))
        stack.enter_context(_without_unreduced_gradients(reachable.modules))
        stack.callback(register_optimizer_step_pre_hook(_refuse_optimizer).remove)
        if head is not None:
            modules = dict(plain_names(model))
            loss.LossInChunks(modules[""], modules[head], remakes=True, observer=observe).install()
        inside = {each for block in blocks.values() for each in block.modules()}
        for name, module in plain_names(model):
            if name in blocks:
                check.forget(module)  # the first calls are checked, and that needs the most memory
                _Traced(module, name, timeline, calls).install()
            elif module not in inside and not submodules_of(module):
                vars(module)["forward"] = partial(named, name, module.forward)
        with timeline.recording(gradients):
            step()
            gradients.update(
                compat.local(each.grad).untyped_storage().data_ptr() for each in leaves if _is_dense(each.grad)
            )
    if not any(call.recompute for each in calls.values() for call in each):
        raise ValueError("step() ran no backward through the model. It is to run one forward and one backward.")
    return Measurement(timeline, dict(calls), head, losses)


class _Traced(Override):
    """Recomputes a block whole, and records each call."""

    def __init__(self, block: nn.Module, name: str, timeline: Timeline, calls: dict[str, list[Call]]) -> None:
        super().__init__(block, "forward")
        self._label, self._timeline, self._calls = name, timeline, calls

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if thread.depth or not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        if compat.is_in_backward() or compat.saved_tensor_hooks():
            raise ValueError(f"{self._label} is recomputed or offloaded already. Turn that off: a plan replaces it.")
        call = Call(self._label, self._timeline, ops.shapes_of(args, kwargs))
        self._calls[self._label].append(call)
        try:
            return named(self._label, region.run, self.__wrapped__, args, kwargs, Options(contexts=call.contexts))
        except RecomputeMismatch as error:
            raise _NotRecomputable(self.owner) from error
        finally:
            call.end = self._timeline.mark()


def _refuse_optimizer(*_: Any) -> None:
    raise ValueError("Planning must not change the weights, so leave the optimizer's step out of step().")


def _is_dense(gradient: torch.Tensor | None) -> bool:
    return gradient is not None and not gradient.is_sparse


@contextmanager
def _without_gradients(leaves: list[torch.Tensor]) -> Iterator[None]:
    """Set the present gradients aside. Free each new one at once, as if it had been accumulated into one of those."""
    before, nodes, hooks = [each.grad for each in leaves], [], []
    # Under DDP they may be views of its buckets, which backward overwrites.
    shared = [compat.local(each) for each in before if _is_dense(each)]
    copies = [
        (each, each.to("cpu", copy=True))
        for each in shared
        if compat.view_base(each) is not None or each.storage_offset()
    ]
    try:
        for leaf in leaves:
            leaf.grad = None
            with torch.enable_grad():
                nodes.append(torch.autograd.graph.get_gradient_edge(leaf).node)
            hooks.append(nodes[-1].register_hook(lambda *_, leaf=leaf: setattr(leaf, "grad", None)))
        yield
    finally:
        for hook in hooks:
            hook.remove()
        for leaf, gradient in zip(leaves, before, strict=True):
            leaf.grad = gradient
        for gradient, copy in copies:
            gradient.detach().copy_(copy)


@contextmanager
def _without_unreduced_gradients(modules: list[Any]) -> Iterator[None]:
    """While gradient sync is off, FSDP2 holds gradients outside `.grad`. Drop those that the step leaves."""

    def pending() -> list[tuple[Any, str]]:
        return [place for module in modules for place in hidden_gradients(module)]

    if pending():
        raise ValueError("FSDP2 holds gradients that it has not reduced yet. Plan between optimizer steps.")
    try:
        yield
    finally:
        for holder, name in pending():
            setattr(holder, name, None)
