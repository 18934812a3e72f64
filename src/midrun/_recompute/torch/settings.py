"""The settings that decide what an operation does: autocast, modes, kernel choices, and Keras's scopes."""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from midrun._introspect.compat import keras_global_state
from midrun._introspect.rollback import Accessor
from midrun._recompute.compat import KERAS_CALL_CONTEXT, KERAS_SCOPES
from midrun._recompute.torch import compat

_DEVICES = ("cpu", "cuda", "xla", "xpu", "mps", "hpu", "mtia", "maia", "ipu")
_UNKNOWN = object()


class Settings:
    """The settings at the moment when this is made.

    A `RestorePoint` would write them all. Here each is written only if it differs, since setting one can set others.
    """

    def __init__(self) -> None:
        self._has_keras = "keras.src" in sys.modules
        self._accessors = _accessors(self._has_keras, "torchax" in sys.modules)
        self._values = list(map(_read, self._accessors))
        # torch's own modes only watch, as its FLOP counter does. midrun's belong to a region further out.
        self._dispatch_modes = [mode for mode in compat.dispatch_modes() if not _is_torchs_or_ours(mode)]

    def objects(self) -> list[Any]:
        """The settings that are objects, and so may have state of their own."""
        keras_context = [keras_global_state().get_global_attribute(KERAS_CALL_CONTEXT)] if self._has_keras else []
        return [*compat.function_modes(), *self._dispatch_modes, *keras_context]

    @contextmanager
    def rolled_back(self, *, runs_user_code: bool = True) -> Iterator[None]:
        """Apply the recorded settings for the length of a `with` block. Only user code can change them meanwhile."""
        now = list(map(_read, self._accessors))
        absent = [mode for mode in self._dispatch_modes if mode not in compat.dispatch_modes()]
        differs = now != self._values
        if differs:
            self._set(self._values)
        torch.autocast_increment_nesting()
        for mode in absent:
            compat.push_dispatch_mode(mode)
        try:
            yield
        finally:
            for _ in absent:
                compat.pop_dispatch_mode()
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()
            if differs or runs_user_code:
                self._set(now)

    def _set(self, values: list[Any]) -> None:
        for accessor, value in zip(self._accessors, values, strict=True):
            if value is not _UNKNOWN and _read(accessor) != value:
                accessor.set(value)


def _read(accessor: Accessor) -> Any:
    try:
        return accessor.get()
    except RuntimeError:  # torch's old names for TF32, once the new ones have been used
        return _UNKNOWN


def _is_torchs_or_ours(mode: Any) -> bool:
    return type(mode).__module__.partition(".")[0] in ("torch", "midrun")


@functools.cache
def _accessors(has_keras: bool, has_torchax: bool) -> list[Accessor]:
    found = compat.kernel_flags()
    for device in (*_DEVICES, compat.custom_device_type()):
        found.append(Accessor(partial(torch.is_autocast_enabled, device), partial(torch.set_autocast_enabled, device)))
        found.append(Accessor(partial(torch.get_autocast_dtype, device), partial(torch.set_autocast_dtype, device)))
    found += [
        Accessor(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
        Accessor(torch.get_default_dtype, torch.set_default_dtype),
        Accessor(torch.get_num_threads, torch.set_num_threads),
        Accessor(
            lambda: (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            lambda value: torch.use_deterministic_algorithms(value[0], warn_only=value[1]),
        ),
        Accessor(compat.function_modes, compat.set_function_modes),
    ]
    if has_keras:
        state = keras_global_state()
        found += [
            Accessor(partial(state.get_global_attribute, key), partial(state.set_global_attribute, key))
            for key in (KERAS_CALL_CONTEXT, *KERAS_SCOPES)
        ]
    if has_torchax:
        env = sys.modules["torchax"].default_env()
        found.append(
            Accessor(lambda: env.param.autocast_dtype, lambda dtype: setattr(env.param, "autocast_dtype", dtype))
        )
    return found
