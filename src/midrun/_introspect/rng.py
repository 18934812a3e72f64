"""One handle for the random number generators of Python, NumPy and torch. Their states are saved, so this is format."""

import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_BITS = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}


class RNGHandle(NamedTuple):
    """Of one generator. Its state is made of plain values and arrays, and shares nothing with it."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]
    seed: Callable[[int], Any]


def handle(obj: Any) -> RNGHandle | None:
    """None for anything but a generator."""
    if isinstance(obj, random.Random) and not isinstance(obj, random.SystemRandom):
        return RNGHandle(lambda: _pack(obj.getstate()), lambda state: obj.setstate(_unpack(state)), obj.seed)
    if isinstance(obj, np.random.RandomState):
        return RNGHandle(
            lambda: obj.get_state(legacy=False),
            obj.set_state,
            lambda seed: obj.set_state(dict(type(obj._bit_generator)(seed).state)),
        )
    if isinstance(obj, np.random.Generator | np.random.BitGenerator):
        return _modern(getattr(obj, "bit_generator", obj))
    is_torchs = isinstance(obj, getattr(sys.modules.get("torch"), "Generator", ()))
    return RNGHandle(obj.get_state, obj.set_state, obj.manual_seed) if is_torchs else None


def handle_of(generator: Any) -> RNGHandle:
    found = handle(generator)
    assert found is not None
    return found


def is_global(generator: Any) -> bool:
    torchs = getattr(sys.modules.get("torch"), "default_generator", None)
    return any(generator is each for each in (random._inst, np.random.mtrand._rand, torchs))


def from_state(state: Any) -> Any:
    """A new generator, of the kind that has such a state."""
    generator: Any
    if not isinstance(state, dict):
        generator = sys.modules["torch"].Generator()
    elif "bit_generator" not in state:
        generator = random.Random()
    else:
        kind = np.random.RandomState if "has_gauss" in state else np.random.Generator
        generator = kind(_BITS[state["bit_generator"]]())
    handle_of(generator).set(state)
    return generator


def _pack(state: tuple[Any, ...]) -> dict[str, Any]:
    version, words, gauss = state
    return {"version": version, "words": np.array(words, np.uint32), "gauss": gauss}


def _unpack(state: dict[str, Any]) -> tuple[Any, ...]:
    return state["version"], tuple(state["words"].tolist()), state["gauss"]


def _modern(bits: Any) -> RNGHandle:
    def get() -> Any:
        # `spawn` draws on the seed sequence, not on the state.
        sequence = getattr(bits.seed_seq, "state", None)
        if sequence is not None:
            sequence = sequence | {"entropy": np.asarray(sequence["entropy"], object).tolist()}
        return bits.state | {"seed_sequence": sequence}

    def put(state: dict[str, Any]) -> None:
        sequence = state["seed_sequence"]
        bits.__setstate__((state, sequence and np.random.SeedSequence(**sequence)))

    return RNGHandle(get, put, lambda seed: bits.__setstate__(type(bits)(seed).__getstate__()))
