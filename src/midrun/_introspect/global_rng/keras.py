"""Keras's global seed generator."""

from typing import Any

import keras
import numpy as np

from midrun._introspect.compat import keras_global_state
from midrun._introspect.global_rng import GlobalRNGs

_GLOBAL = "global_seed_generator"


def get_rng_states() -> dict[str, Any]:
    # Keras makes it on first use, with a seed from Python's RNG, so looking must not create it.
    generator = keras_global_state().get_global_attribute(_GLOBAL)
    return {"keras": None if generator is None else keras.ops.convert_to_numpy(generator.state).astype(np.uint32)}


def set_rng_states(states: dict[str, Any]) -> None:
    if "keras" in states:
        keras_global_state().set_global_attribute(
            _GLOBAL, None if states["keras"] is None else _seed_generator(states["keras"])
        )


def seed_rngs(seeds: dict[str, int]) -> None:
    if "keras" in seeds:
        set_rng_states({"keras": np.array([seeds["keras"] % 2**31, 0], np.uint32)})


def _seed_generator(state: Any) -> Any:
    generator = keras.random.SeedGenerator(0, name=_GLOBAL)
    generator.state.assign(state.astype(generator.state.dtype))
    return generator


RNGS = GlobalRNGs(get_rng_states, set_rng_states, seed_rngs)
