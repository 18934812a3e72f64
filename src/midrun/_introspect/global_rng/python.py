"""Python's and NumPy's global RNGs."""

from typing import Any

from midrun._introspect import compat, rng
from midrun._introspect.global_rng import GlobalRNGs

_GLOBAL = {"python": rng.handle_of(compat.PYTHON_RNG), "numpy": rng.handle_of(compat.NUMPY_RNG)}


def get_rng_states() -> dict[str, Any]:
    return {name: handle.get() for name, handle in _GLOBAL.items()}


def set_rng_states(states: dict[str, Any]) -> None:
    for name in _GLOBAL.keys() & states.keys():
        _GLOBAL[name].set(states[name])


def seed_rngs(seeds: dict[str, int]) -> None:
    for name in _GLOBAL.keys() & seeds.keys():
        _GLOBAL[name].seed(seeds[name])


RNGS = GlobalRNGs(get_rng_states, set_rng_states, seed_rngs)
