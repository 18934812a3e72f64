"""PyTorch/XLA's random generator.

Each random operation advances a running seed, which `get_rng_state` shows. Each `sync()` advances a base seed, and
starts the running one from that. `set_rng_state` sets both, so with it alone later steps would get other numbers.
"""

import sys
from typing import Any

import torch

from midrun._introspect.private import gone

_OPERATIONS = 10_000  # of one step, that are looked through before the device is asked
_bases: dict[str, int] = {}  # the last that was seen on each device
_checked: set[str] = set()


def model() -> Any:
    return sys.modules["torch_xla"].core.xla_model


def devices_in_use() -> list[torch.device]:
    xla = sys.modules.get("torch_xla")
    return [] if xla is None or not xla._XLAC._xla_runtime_is_initialized() else [xla.device()]


def get_state(device: torch.device) -> list[int]:
    name, running = str(device), model().get_rng_state(device)
    if name not in _bases or _distance(_bases[name], running, _OPERATIONS) is None:
        # This also sets the running seed back.
        _bases[name] = sys.modules["torch_xla"]._XLAC._get_base_seed_as_tensor(name).item() % 2**64
        set_state(device, [_bases[name], running])
    return [_bases[name], running]


def set_state(device: torch.device, state: list[int]) -> None:
    base, running = state
    distance = _distance(base, running, 100 * _OPERATIONS)
    _bases[str(device)] = base = running if distance is None else base
    model().set_rng_state(base, device)
    for _ in range(distance or 0):
        torch.rand((), device=device)  # never run, since nothing uses it
    if str(device) not in _checked:
        _check_recurrence(device)
        set_state(device, state)


def _check_recurrence(device: torch.device) -> None:
    """Or no distance would be found, and the steps after a replay would get other numbers."""
    seed = model().get_rng_state(device)
    torch.rand((), device=device)
    if _distance(seed, model().get_rng_state(device), 2) != 1:
        raise gone("torch_xla", "the linear recurrence by which XLA's seed advances")
    _checked.add(str(device))


def _distance(seed: int, running: int, limit: int) -> int | None:
    for count in range(limit):
        if seed == running:
            return count
        seed = (2531011 + 214013 * seed) % 2**64
    return None
