"""The RNG of the dropout between the layers of `nn.LSTM`, `nn.GRU` and `nn.RNN` on CUDA.

cuDNN draws it from a buffer of its own, one for each GPU, which `torch.cuda.get_rng_state` leaves out. Whenever the
GPU's generator is set, torch marks that buffer to be seeded from the generator at its next use. The buffer shows only
as an argument of the kernel, so it is found by starting a tiny network and stopping that before the kernel runs.

That loads cuDNN, so it is done only once midrun has met such a network.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from midrun._errors import warn
from midrun._introspect import compat

_UNSEEDED = np.zeros(1, np.uint8)
_is_in_use = False  # by some state
_is_wanted: ContextVar[bool | None] = ContextVar("cudnn", default=None)


def is_used_by(modules: Iterable[Any]) -> bool:
    return torch.cuda.is_initialized() and not torch.version.hip and any(map(_has_dropout, modules))


def notice(modules: Iterable[Any]) -> None:
    """Call with the modules of a state. If they use this RNG, it is among the global ones from then on."""
    global _is_in_use
    _is_in_use = _is_in_use or is_used_by(modules)


@contextmanager
def included(is_wanted: bool) -> Iterator[None]:
    """Within the block, say whether it is among the global RNGs. Reading it waits for the GPU."""
    token = _is_wanted.set(is_wanted)
    try:
        yield
    finally:
        _is_wanted.reset(token)


def get_state(index: int) -> NDArray[Any]:
    """Of this GPU. Empty if there is nothing to keep."""
    is_wanted = _is_in_use if _is_wanted.get() is None else _is_wanted.get()
    if not is_wanted or not torch.cuda.memory_allocated(index) or _is_out_of_reach():
        return _UNSEEDED[:0]
    buffer = _find_buffer(index, may_seed=False)
    with compat.without_dispatch_modes():
        return _UNSEEDED if buffer is None else buffer.cpu().numpy()


def set_state(index: int, state: NDArray[Any]) -> None:
    """Call once the GPU's generator has been set, through `quiet_generator`."""
    if not len(state) or _is_out_of_reach():
        return
    buffer = None if len(state) == len(_UNSEEDED) else _find_buffer(index, may_seed=True)
    if buffer is not None and len(buffer) == len(state):
        with compat.without_dispatch_modes():
            buffer.data.copy_(torch.from_numpy(state))  # autograd may have saved it, and checks its version
        return
    _mark_for_seeding(index)
    if buffer is not None:
        warn("the dropout of recurrent networks was saved on another GPU or cuDNN; its random numbers will differ.")


def quiet_generator(index: int) -> torch.Generator:
    """The GPU's generator, under another handle. Setting this one leaves cuDNN's buffer alone."""
    return torch.cuda.default_generators[index].graphsafe_get_state()


def _has_dropout(module: Any) -> bool:
    is_scripted = isinstance(module, torch.jit.ScriptModule) and module.original_name in ("LSTM", "GRU", "RNN")
    # A traced module does not say.
    return (is_scripted or isinstance(module, torch.nn.RNNBase)) and bool(getattr(module, "dropout", True))


def _is_out_of_reach() -> bool:
    return not torch.backends.cudnn.enabled or torch.cuda.is_current_stream_capturing()


def _mark_for_seeding(index: int) -> None:
    generator = torch.cuda.default_generators[index]
    generator.set_state(generator.get_state())


class _Found(Exception):
    """With the buffer, or with None if torch was about to seed a new one."""


class _Interceptor(compat.dispatch_mode()):  # type: ignore[misc]
    def __init__(self, may_seed: bool) -> None:
        super().__init__()
        self._may_seed = may_seed

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is compat.cudnn_rnn_operation():
            raise _Found(args[-1])
        if op.overloadpacket is torch.ops.aten.random_ and not self._may_seed:
            raise _Found(None)
        return op(*args, **kwargs or {})


def _find_buffer(index: int, *, may_seed: bool) -> torch.Tensor | None:
    """None if it is yet to be seeded. The generator stays as it is."""
    generator, buffer = quiet_generator(index), None
    before = generator.get_state()
    with (
        compat.without_dispatch_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cuda", enabled=False),
        torch.cuda.device(index),
    ):
        network, x = _tiny_network(index)
        try:
            with _Interceptor(may_seed):
                network.forward(x)
        except _Found as found:
            [buffer] = found.args
    generator.set_state(before)
    if buffer is None:
        _mark_for_seeding(index)
    return buffer


@cache
def _tiny_network(index: int) -> tuple[torch.nn.RNN, torch.Tensor]:
    device = torch.device("cuda", index)
    network = torch.nn.RNN(1, 1, num_layers=2, dropout=0.5, device="meta", dtype=torch.float32)
    return network.to_empty(device=device), torch.zeros(1, 1, 1, device=device, dtype=torch.float32)
