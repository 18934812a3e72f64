"""Python's and NumPy's random generators."""

import random
from typing import Any

import numpy as np

from midrun._tree.nodes import Generator, Group, Mode, Node
from midrun._tree.walk import Handler, Unsupported, Walker, fixed


def rule(obj: Any) -> Handler | None:
    if isinstance(obj, random.Random):
        return _python
    if isinstance(obj, np.random.RandomState):
        return _legacy
    return _generator if isinstance(obj, np.random.Generator | np.random.BitGenerator) else None


def get_generators() -> dict[str, Any]:
    return {"python": _pack(random.getstate()), "numpy": np.random.get_state(legacy=False)}


def set_generators(states: dict[str, Any]) -> None:
    random.setstate(_unpack(states["python"]))
    np.random.set_state(states["numpy"])


def seed_generators(seeds: dict[str, int]) -> None:
    if "python" in seeds:
        random.seed(seeds["python"])
    if "numpy" in seeds:
        np.random.set_state(_seeded(np.random.mtrand.get_bit_generator(), seeds["numpy"]).state)


def _seeded(bits: Any, seed: int) -> Any:
    return type(bits)(seed)


def _pack(state: tuple[Any, ...]) -> dict[str, Any]:
    version, words, gauss = state
    return {"version": version, "words": np.array(words, np.uint32), "gauss": gauss}


def _unpack(state: dict[str, Any]) -> tuple[Any, ...]:
    return state["version"], tuple(state["words"].tolist()), state["gauss"]


def _python(walker: Walker, obj: random.Random, name: str) -> Node:
    if isinstance(obj, random.SystemRandom):
        raise Unsupported("is a SystemRandom, which has no state; use random.Random")
    inner = walker.inner(obj, _pack(obj.getstate()), name)
    return Generator(obj, inner, lambda state: obj.setstate(_unpack(state)), obj.seed, Mode.OWNED)


def _legacy(walker: Walker, obj: "np.random.RandomState", name: str) -> Node:
    def reseed(seed: int) -> None:
        obj.set_state(_seeded(obj._bit_generator, seed).state)

    return _of_one_kind(walker, obj, dict(obj.get_state(legacy=False)), obj.set_state, reseed, name)


def _generator(walker: Walker, obj: Any, name: str) -> Node:
    bits = getattr(obj, "bit_generator", obj)
    # `spawn` draws on the seed sequence, not on the state.
    sequence = getattr(bits.seed_seq, "state", None)
    if sequence is not None:
        sequence = sequence | {"entropy": np.asarray(sequence["entropy"], object).tolist()}

    def accept(state: dict[str, Any]) -> None:
        saved = state.pop("seed_sequence")
        bits.__setstate__((state, saved and np.random.SeedSequence(**saved)))

    def reseed(seed: int) -> None:
        bits.__setstate__(_seeded(bits, seed).__getstate__())

    return _of_one_kind(walker, obj, bits.state | {"seed_sequence": sequence}, accept, reseed, name)


def _of_one_kind(walker: Walker, obj: Any, state: dict[str, Any], accept: Any, reseed: Any, name: str) -> Node:
    inner = walker.inner(obj, state, name)
    assert isinstance(inner, Group)
    inner.children["bit_generator"] = fixed(state["bit_generator"], "Use the same kind of bit generator.")
    return Generator(obj, inner, accept, reseed, Mode.OWNED)
