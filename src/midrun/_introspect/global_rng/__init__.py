"""The global RNGs of every library in use. Their names and states are saved, so do not change them."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from midrun._introspect.kinds import is_imported

States = dict[str, Any]  # by the RNG's name, as plain values and NumPy arrays
CUDA_BYTES = 16  # of a CUDA generator's state: a seed and an offset. cuDNN's state, if any, follows them


@dataclass(frozen=True)
class GlobalRNGs:
    """The global RNGs of one library. `set` and `seed` are given the entries of all libraries, and pick their own."""

    get: Callable[[], States]
    set: Callable[[States], None]
    seed: Callable[[dict[str, int]], None]
    # Only for a library with one RNG on each device: the names of the RNGs of the devices that this process uses.
    devices_in_use: Callable[[], list[str]] = list
    # Renames the saved states to the devices in use now. It is given those in use at the save, or None if unknown.
    move: Callable[[States, list[str] | None], States] = lambda states, devices: states


# A library, and the module here whose `RNGS` describes it. That is imported only once the library has been.
_LIBRARIES = {"numpy": "python", "keras": "keras", "torchax": "torchax", "torch": "torch"}


def get_rng_states() -> States:
    return {name: state for each in _in_use() for name, state in each.get().items()}


def set_rng_states(states: States) -> None:
    for each in _in_use():
        each.set(states)


def seed_rngs(seeds: dict[str, int]) -> None:
    for each in _in_use():
        each.seed(seeds)


def devices_in_use() -> list[str]:
    return [name for each in _in_use() for name in each.devices_in_use()]


def move_rng_states(states: States, devices: list[str] | None) -> States:
    for each in _in_use():
        states = each.move(states, devices)
    return states


def has_cudnn_state(states: States) -> bool:
    return any(name.startswith("torch.cuda:") and len(state) > CUDA_BYTES for name, state in states.items())


def _in_use() -> list[GlobalRNGs]:
    modules = (module for library, module in _LIBRARIES.items() if is_imported(library))
    return [importlib.import_module(f"{__name__}.{module}").RNGS for module in modules]
