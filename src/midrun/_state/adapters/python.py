"""Python's and NumPy's RNG objects."""

import random
from typing import Any

import numpy as np

from midrun._introspect import rng
from midrun._state.adapters.adapter import Adapter
from midrun._state.nodes import RNG, Group, Mode, Node
from midrun._state.walk import Handler, Unsupported, Walker, invariant


def rule(obj: Any) -> Handler | None:
    kinds = random.Random | np.random.RandomState | np.random.Generator | np.random.BitGenerator
    return _node if isinstance(obj, kinds) else None


def _node(walker: Walker, obj: Any, name: str) -> Node:
    if (found := rng.handle(obj)) is None:
        raise Unsupported("is a SystemRandom, which has no state; use random.Random")
    inner = walker.inner(obj, state := found.get(), name)
    if "bit_generator" in state:
        assert isinstance(inner, Group)
        inner.children["bit_generator"] = invariant(state["bit_generator"], "Use the same kind of bit generator.")
    return RNG(obj, inner, found, Mode.OWNED)


ADAPTER = Adapter(rule=rule)
