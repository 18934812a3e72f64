"""Keras's global seed generator."""

from typing import Any

import keras
import numpy as np
from keras.src.backend.common import global_state

from midrun._introspect.global_rng import GlobalRNGs

_GLOBAL = "global_seed_generator"


def get_rng_states() -> dict[str, Any]:
    # Made on first use, with a draw from Python's.
    generator = global_state.get_global_attribute(_GLOBAL)
    return {"keras": None if generator is None else keras.ops.convert_to_numpy(generator.state).astype(np.uint32)}


def set_rng_states(states: dict[str, Any]) -> None:
    if "keras" in states:
        global_state.set_global_attribute(_GLOBAL, None if states["keras"] is None else _generator(states["keras"]))


def seed_rngs(seeds: dict[str, int]) -> None:
    if "keras" in seeds:
        set_rng_states({"keras": np.array([seeds["keras"] % 2**31, 0], np.uint32)})


def _generator(state: Any) -> Any:
    generator = keras.random.SeedGenerator(0, name=_GLOBAL)
    generator.state.assign(state.astype(generator.state.dtype))
    return generator


RNGS = GlobalRNGs(get_rng_states, set_rng_states, seed_rngs)
