"""torchax's random key."""

from typing import Any

import jax
import numpy as np
import torchax

from midrun._errors import UnsupportedState
from midrun._introspect.global_rng import GlobalRNGs


def get_rng_states() -> dict[str, Any]:
    """This thread's key. It is a typed key at first and a raw one after `manual_seed`, and jit tells the two apart."""
    key = torchax.default_env().param.prng
    if isinstance(key, jax.core.Tracer):
        raise UnsupportedState(
            "torchax's random key is a tracer: this call is within jit, or a jitted function has leaked one. "
            "Use torchax.interop.jax_jit of torchax 0.0.14 or later; torchax.default_env().manual_seed(n) clears it."
        )
    typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    return {"torchax": {"typed": bool(typed), "words": np.array(jax.random.key_data(key))}}


def set_rng_states(states: dict[str, Any]) -> None:
    if state := states.get("torchax"):
        words = jax.numpy.array(state["words"])
        torchax.default_env().param.prng = jax.random.wrap_key_data(words) if state["typed"] else words


def seed_rngs(seeds: dict[str, int]) -> None:
    if "torchax" in seeds:
        torchax.default_env().manual_seed(seeds["torchax"] % 2**31)


RNGS = GlobalRNGs(get_rng_states, set_rng_states, seed_rngs)
