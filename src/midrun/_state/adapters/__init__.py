"""One adapter for each framework. It is imported only if the user has imported that framework.

An adapter offers any of: `rule` and `last_rule` (see `_tree.walk.Rule`; the second comes after `state_dict`),
`blank(saved)`, a target for an array of its origin; `families()`, see `_tree.recreate`; `make_room(arrays)`; and for
the global random generators `get_generators()`, `set_generators(states)`, `seed_generators(seeds)`, `devices_in_use()`
and `move_generators(states, devices)`.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from midrun._array.info import ArrayInfo
from midrun._state import builtin, numpy_arrays, recreate, registry
from midrun._state.nodes import Array
from midrun._state.walk import Handler, Walker

# In order of precedence: the module whose presence wakes an adapter, and the adapter.
# Grain's is always awake: its iterators' wrappers are known by their methods.
_ADAPTERS = [
    ("numpy", "python"),
    ("keras", "keras"),
    ("torchax", "torchax"),
    ("torch", "torch"),
    ("flax.nnx", "nnx"),
    ("omegaconf", "omegaconf"),
    ("numpy", "grain"),
    ("jax", "jax"),
]


def walker() -> Walker:
    first = [builtin.exact, registry.rule, _own_node, *_offered("rule")]
    return Walker([*first, builtin.stateful, *_offered("last_rule"), builtin.general])


def blank(saved: ArrayInfo) -> Array:
    """A target in the framework that the array came from, or in NumPy if that is not in use."""
    framework = saved.origin.partition(":")[0]
    if framework in ("torch", "torchax", "jax") and framework in sys.modules:
        array: Array = importlib.import_module(f"{__name__}.{framework}").blank(saved)
        return array
    return numpy_arrays.blank(saved)


def families() -> dict[str, recreate.Family]:
    """How to make each kind of object that a checkpoint may have a label for."""
    offered = {name: family for get in _offered("families") for name, family in get().items()}
    return recreate.FAMILIES | {"registered": registry.family} | offered


def get_generators() -> dict[str, Any]:
    """The state of every global random generator in use, as plain values and NumPy arrays."""
    return {name: state for get in _offered("get_generators") for name, state in get().items()}


def set_generators(states: dict[str, Any]) -> None:
    for set_states in _offered("set_generators"):
        set_states(states)


def devices_in_use() -> list[str]:
    """The names of the generators of the devices that this process trains on."""
    return [name for get in _offered("devices_in_use") for name in get()]


def move_generators(states: dict[str, Any], devices: list[str] | None) -> dict[str, Any]:
    """From the devices that were in use, if that is known, to those that are."""
    for move in _offered("move_generators"):
        states = move(states, devices)
    return states


def make_room(replaced: list[Any]) -> None:
    """These are about to be replaced by restored arrays, and may be freed."""
    for free in _offered("make_room"):
        free(replaced)


def seed_generators(seeds: dict[str, int]) -> None:
    for seed in _offered("seed_generators"):
        seed(seeds)


def _own_node(obj: Any) -> Handler | None:
    """midrun's own live objects, which sit in a layer above this one."""
    return getattr(type(obj), "_midrun_node", None)


def _is_in_use(name: str) -> bool:
    module = sys.modules.get(name)
    # Keras 2 is TensorFlow's alone.
    return module is not None and (name != "keras" or not getattr(module, "__version__", "2.").startswith("2."))


def _offered(name: str) -> list[Callable[..., Any]]:
    awake = (adapter for module, adapter in _ADAPTERS if _is_in_use(module))
    modules = (importlib.import_module(f"{__name__}.{adapter}") for adapter in awake)
    return [getattr(module, name) for module in modules if hasattr(module, name)]
