"""Python's and NumPy's random generators."""

import random
from typing import Any

import numpy as np

from midrun._introspect import rng
from midrun._state.nodes import Generator, Group, Mode, Node
from midrun._state.walk import Handler, Unsupported, Walker, fixed

_GLOBAL = {"python": rng.controls_of(random._inst), "numpy": rng.controls_of(np.random.mtrand._rand)}


def rule(obj: Any) -> Handler | None:
    kinds = random.Random | np.random.RandomState | np.random.Generator | np.random.BitGenerator
    return _node if isinstance(obj, kinds) else None


def get_generators() -> dict[str, Any]:
    return {name: controls.get() for name, controls in _GLOBAL.items()}


def set_generators(states: dict[str, Any]) -> None:
    for name in _GLOBAL.keys() & states.keys():
        _GLOBAL[name].set(states[name])


def seed_generators(seeds: dict[str, int]) -> None:
    for name in _GLOBAL.keys() & seeds.keys():
        _GLOBAL[name].seed(seeds[name])


def _node(walker: Walker, obj: Any, name: str) -> Node:
    if (found := rng.controls(obj)) is None:
        raise Unsupported("is a SystemRandom, which has no state; use random.Random")
    inner = walker.inner(obj, state := found.get(), name)
    if "bit_generator" in state:
        assert isinstance(inner, Group)
        inner.children["bit_generator"] = fixed(state["bit_generator"], "Use the same kind of bit generator.")
    return Generator(obj, inner, found, Mode.OWNED)
