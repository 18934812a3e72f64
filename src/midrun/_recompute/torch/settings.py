"""The switches of torch and its guests that decide what an operation does: autocast, modes and kernel choices."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils import _python_dispatch as dispatch

from midrun._introspect.private import private

_FLAGS = [
    *(f"{backend}_enabled" for backend in ("cudnn", "mkldnn", "nnpack")),
    *("cudnn_benchmark", "cudnn_deterministic", "mkldnn_deterministic", "math_sdp_allow_fp16_bf16_reduction"),
    *("cublas_allow_fp16_accumulation", "sdp_priority_order", "float32_matmul_precision", "cudnn_allow_tf32"),
]
_ATTENTION = ("flash", "mem_efficient", "math", "cudnn", "overrideable")
_PRECISIONS = [("generic", "all")] + [(at, op) for at in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")]
_DEVICES = ("cpu", "cuda", "xla", "xpu", "mps", "hpu", "mtia", "maia", "ipu")
_KERAS = ("current_call_ctx", "autocast_scope", "stateless_scope")


class Switch(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]


class Settings:
    """As they are when this is made."""

    def __init__(self) -> None:
        self._switches = _switches("keras.src" in sys.modules, "torchax" in sys.modules)
        self._values = [_read(switch) for switch in self._switches]
        # torch's own only watch, as its counter of FLOPs does, or belong to a region further out.
        self._dispatch = [mode for mode in dispatch._get_current_dispatch_mode_stack() if not _is_torchs(mode)]

    def objects(self) -> list[Any]:
        """Those that may have state of their own."""
        context = [switch.get() for switch in self._switches if getattr(switch.get, "args", ()) == _KERAS[:1]]
        return [*_get_current_function_mode_stack(), *self._dispatch, *context]

    @contextmanager
    def as_they_were(self, *, foreign_code: bool = True) -> Iterator[None]:
        """With no `foreign_code` within, nothing there changes them."""
        now = [_read(switch) for switch in self._switches]
        absent = [mode for mode in self._dispatch if mode not in dispatch._get_current_dispatch_mode_stack()]
        differs = now != self._values
        if differs:
            self._set(self._values)
        torch.autocast_increment_nesting()
        for mode in absent:
            dispatch._push_mode(mode)
        try:
            yield
        finally:
            for _ in absent:
                dispatch._pop_mode()
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()
            if differs or foreign_code:
                self._set(now)

    def _set(self, values: list[Any]) -> None:
        # Each is read again, since some set others.
        for switch, value in zip(self._switches, values, strict=True):
            if value is not _UNKNOWN and _read(switch) != value:
                switch.set(value)


_UNKNOWN = object()


def _read(switch: Switch) -> Any:
    try:
        return switch.get()
    except RuntimeError:  # torch's old names for TF32, once the new ones have been used
        return _UNKNOWN


def _is_torchs(mode: Any) -> bool:
    return type(mode).__module__.partition(".")[0] in ("torch", "midrun")


@functools.cache
def _switches(keras: bool, torchax: bool) -> list[Switch]:
    names = [(f"_get_{flag}", f"_set_{flag}") for flag in _FLAGS]
    names += [(f"_get_{kernel}_sdp_enabled", f"_set_sdp_use_{kernel}") for kernel in _ATTENTION]
    switches = [Switch(*(private("torch", torch._C, name) for name in pair)) for pair in names]
    if torch.__version__ >= "2.9":
        get, put = (private("torch", torch._C, f"_{verb}_fp32_precision_{verb}ter") for verb in ("get", "set"))
        switches += [Switch(partial(get, *where), partial(put, *where)) for where in _PRECISIONS]
    for kind in ("fp16", "bf16"):
        name = f"allow_{kind}_reduced_precision_reduction"
        switches.append(
            Switch(
                private("torch", torch._C, f"_get_cublas_{name}"), partial(setattr, torch.backends.cuda.matmul, name)
            )
        )
    for device in (*_DEVICES, torch._C._get_privateuse1_backend_name()):
        switches.append(Switch(partial(torch.is_autocast_enabled, device), partial(torch.set_autocast_enabled, device)))
        switches.append(Switch(partial(torch.get_autocast_dtype, device), partial(torch.set_autocast_dtype, device)))
    switches += [
        Switch(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
        Switch(torch.get_default_dtype, torch.set_default_dtype),
        Switch(torch.get_num_threads, torch.set_num_threads),
        Switch(
            lambda: (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            lambda value: torch.use_deterministic_algorithms(value[0], warn_only=value[1]),
        ),
        Switch(_get_current_function_mode_stack, _set_function_modes),
    ]
    if keras:
        state = sys.modules["keras.src.backend.common.global_state"]
        switches += [
            Switch(partial(state.get_global_attribute, key), partial(state.set_global_attribute, key)) for key in _KERAS
        ]
    if torchax:
        env = sys.modules["torchax"].default_env()
        switches.append(
            Switch(lambda: env.param.autocast_dtype, lambda dtype: setattr(env.param, "autocast_dtype", dtype))
        )
    return switches


def _set_function_modes(modes: list[Any]) -> None:
    for _ in _get_current_function_mode_stack():
        _pop_mode()
    for mode in modes:
        _push_mode(mode)
