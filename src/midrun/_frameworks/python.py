"""Python's and NumPy's random generators."""

import random
from typing import Any

import numpy as np

from midrun._tree.nodes import Controls, Generator, Group, Mode, Node
from midrun._tree.walk import Handler, Unsupported, Walker, fixed


def rule(obj: Any) -> Handler | None:
    return _node if isinstance(obj, random.SystemRandom) or controls(obj) else None


def controls(obj: Any) -> Controls | None:
    if isinstance(obj, random.Random) and not isinstance(obj, random.SystemRandom):
        return Controls(lambda: _pack(obj.getstate()), lambda state: obj.setstate(_unpack(state)), obj.seed)
    if isinstance(obj, np.random.RandomState):
        return Controls(
            lambda: obj.get_state(legacy=False),
            obj.set_state,
            lambda seed: obj.set_state(_seeded(obj._bit_generator, seed).state),
        )
    if isinstance(obj, np.random.Generator | np.random.BitGenerator):
        return _modern(getattr(obj, "bit_generator", obj))
    return None


def get_generators() -> dict[str, Any]:
    return {"python": _pack(random.getstate()), "numpy": np.random.get_state(legacy=False)}


def set_generators(states: dict[str, Any]) -> None:
    if "python" in states:
        random.setstate(_unpack(states["python"]))
    if "numpy" in states:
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


def _node(walker: Walker, obj: Any, name: str) -> Node:
    if (found := controls(obj)) is None:
        raise Unsupported("is a SystemRandom, which has no state; use random.Random")
    inner = walker.inner(obj, state := found.get(), name)
    if "bit_generator" in state:
        assert isinstance(inner, Group)
        inner.children["bit_generator"] = fixed(state["bit_generator"], "Use the same kind of bit generator.")
    return Generator(obj, inner, found, Mode.OWNED)


def _modern(bits: Any) -> Controls:
    def get() -> Any:
        # `spawn` draws on the seed sequence, not on the state.
        sequence = getattr(bits.seed_seq, "state", None)
        if sequence is not None:
            sequence = sequence | {"entropy": np.asarray(sequence["entropy"], object).tolist()}
        return bits.state | {"seed_sequence": sequence}

    def put(state: dict[str, Any]) -> None:
        sequence = state["seed_sequence"]
        bits.__setstate__((state, sequence and np.random.SeedSequence(**sequence)))

    return Controls(get, put, lambda seed: bits.__setstate__(_seeded(bits, seed).__getstate__()))
