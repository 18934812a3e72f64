"""One interface to the RNGs of Python, NumPy and torch. Their states are saved as given here, so do not change them."""

import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from midrun._introspect import compat

_BIT_GENERATORS = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}


class RNGHandle(NamedTuple):
    """Reads, sets and seeds one RNG. A state is made of plain values and arrays, and is a copy."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]
    seed: Callable[[int], Any]


def handle(obj: Any) -> RNGHandle | None:
    """The handle of an RNG, or None if `obj` is no RNG."""
    if isinstance(obj, random.Random) and not isinstance(obj, random.SystemRandom):
        return RNGHandle(lambda: _pack(obj.getstate()), lambda state: obj.setstate(_unpack(state)), obj.seed)
    if isinstance(obj, np.random.RandomState):
        return RNGHandle(
            lambda: obj.get_state(legacy=False),
            obj.set_state,
            lambda seed: obj.set_state(dict(type(compat.bit_generator_of(obj))(seed).state)),
        )
    if isinstance(obj, np.random.Generator | np.random.BitGenerator):
        return _bit_generator_handle(getattr(obj, "bit_generator", obj))
    is_torch = isinstance(obj, getattr(sys.modules.get("torch"), "Generator", ()))
    return RNGHandle(obj.get_state, obj.set_state, obj.manual_seed) if is_torch else None


def handle_of(obj: Any) -> RNGHandle:
    """The handle of an object that is known to be an RNG."""
    found = handle(obj)
    assert found is not None
    return found


def is_global(obj: Any) -> bool:
    torch_default = getattr(sys.modules.get("torch"), "default_generator", None)
    return any(obj is each for each in (compat.PYTHON_RNG, compat.NUMPY_RNG, torch_default))


def from_state(state: Any) -> Any:
    """A new RNG with this state. Its type follows from the shape of the state."""
    obj: Any
    if not isinstance(state, dict):
        obj = sys.modules["torch"].Generator()
    elif "bit_generator" not in state:
        obj = random.Random()
    else:
        kind = np.random.RandomState if "has_gauss" in state else np.random.Generator
        obj = kind(_BIT_GENERATORS[state["bit_generator"]]())
    handle_of(obj).set(state)
    return obj


def _pack(state: tuple[Any, ...]) -> dict[str, Any]:
    version, words, gauss = state
    return {"version": version, "words": np.array(words, np.uint32), "gauss": gauss}


def _unpack(state: dict[str, Any]) -> tuple[Any, ...]:
    return state["version"], tuple(state["words"].tolist()), state["gauss"]


def _bit_generator_handle(bits: Any) -> RNGHandle:
    def get() -> Any:
        # `spawn` draws on the seed sequence, not on the state.
        sequence = getattr(bits.seed_seq, "state", None)
        if sequence is not None:
            sequence = sequence | {"entropy": np.asarray(sequence["entropy"], object).tolist()}
        return bits.state | {"seed_sequence": sequence}

    def put(state: dict[str, Any]) -> None:
        sequence = state["seed_sequence"]
        assign(state, sequence and np.random.SeedSequence(**sequence))

    def assign(state: dict[str, Any], sequence: Any) -> None:
        if np.__version__.startswith("1."):  # where only the constructor sets the sequence
            bits.__init__(sequence)
            bits.state = state
        else:
            bits.__setstate__((state, sequence))

    def seed(value: int) -> None:
        seeded = type(bits)(value)
        assign(seeded.state, seeded.seed_seq)

    return RNGHandle(get, put, seed)
