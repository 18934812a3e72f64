"""PyTorch/XLA's RNG, whose state is two seeds.

Each random operation advances a running seed, which is what `get_rng_state` shows. Each `sync()` advances a base seed,
and restarts the running seed from it. `set_rng_state` sets both to one value, so with it alone later steps would get
other numbers. To restore the pair, this module sets the base seed, and then issues as many dummy random operations as
lie between the two. That relies on the formula by which XLA advances its seed, which is confirmed at first use.
"""

import sys
from typing import Any

import torch

from midrun._introspect import compat
from midrun._introspect.private import gone

_OPERATIONS = 10_000  # how many random operations to search through before asking the device for the base seed
_bases: dict[str, int] = {}  # the last base seed that was seen on each device
_recurrence_confirmed: set[str] = set()


def model() -> Any:
    return sys.modules["torch_xla"].core.xla_model


def devices_in_use() -> list[torch.device]:
    return [sys.modules["torch_xla"].device()] if compat.xla_has_started() else []


def get_state(device: torch.device) -> list[int]:
    name, running = str(device), model().get_rng_state(device)
    if name not in _bases or _distance(_bases[name], running, _OPERATIONS) is None:
        # Asking resets the running seed, so it has to be set again.
        _bases[name] = compat.xla_base_seed(name)
        set_state(device, [_bases[name], running])
    return [_bases[name], running]


def set_state(device: torch.device, state: list[int]) -> None:
    base, running = state
    distance = _distance(base, running, 100 * _OPERATIONS)
    _bases[str(device)] = base = running if distance is None else base
    model().set_rng_state(base, device)
    for _ in range(distance or 0):
        torch.rand((), device=device)  # never run, since nothing uses it
    if str(device) not in _recurrence_confirmed:
        _require_recurrence(device)
        set_state(device, state)


def _require_recurrence(device: torch.device) -> None:
    """Raise if XLA advances its seed by another formula, with which `_distance` would silently find nothing."""
    seed = model().get_rng_state(device)
    torch.rand((), device=device)
    if _distance(seed, model().get_rng_state(device), 2) != 1:
        raise gone("torch_xla", "the linear recurrence by which XLA's seed advances")
    _recurrence_confirmed.add(str(device))


def _distance(seed: int, running: int, limit: int) -> int | None:
    """How many random operations lead from `seed` to `running`, or None if `limit` is reached first."""
    for count in range(limit):
        if seed == running:
            return count
        seed = (2531011 + 214013 * seed) % 2**64
    return None
