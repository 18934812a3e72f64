"""The table of adapters, one for each library. `adapter.py` says what an adapter is."""

import importlib
from typing import Any

from midrun._array.info import ArrayInfo
from midrun._introspect.kinds import is_imported
from midrun._state import builtin, numpy_arrays, recreate, registry
from midrun._state.adapters.adapter import Adapter, Overlap, SavedLayout, Shardings
from midrun._state.nodes import Array, Node, leaves
from midrun._state.walk import Handler, Walker

# Each module here that has an `ADAPTER`, and the library that the program must have imported before midrun imports
# that module. With None it is always in use, and imports no library. Where two rules take an object, the first wins.
ADAPTERS: dict[str, str | None] = {
    "python": None,
    "keras": "keras",
    "torchax": "torchax",
    "accelerate": "accelerate",
    "fabric": None,  # which is in two packages
    "torch": "torch",
    "torch_layout": None,
    "nnx": "flax.nnx",
    "omegaconf": "omegaconf",
    "grain": None,  # the wrappers of its iterators are known by their methods
    "jax": "jax",
}


def in_use() -> list[Adapter]:
    modules = (module for module, library in ADAPTERS.items() if library is None or is_imported(library))
    return [importlib.import_module(f"{__name__}.{module}").ADAPTER for module in modules]


def walker() -> Walker:
    """One with every rule, in order of precedence."""
    adapters = in_use()
    rules = [each.rule for each in adapters if each.rule]
    last_rules = [each.last_rule for each in adapters if each.last_rule]
    return Walker(
        [builtin.exact, registry.rule, _midrun_object, *rules, builtin.stateful, *last_rules, builtin.general]
    )


def blank(saved: ArrayInfo) -> Array:
    """A target in the library that the array came from, or in NumPy if that is not in use."""
    library = saved.origin.partition(":")[0]
    if library in ADAPTERS and is_imported(ADAPTERS[library] or "numpy"):
        adapter: Adapter = importlib.import_module(f"{__name__}.{library}").ADAPTER
        if adapter.blank is not None:
            return adapter.blank(saved)
    return numpy_arrays.blank(saved)


def families() -> dict[str, recreate.Family]:
    """How to make each kind of object that a checkpoint may have a label for."""
    offered = {name: family for each in in_use() for name, family in each.families.items()}
    return recreate.FAMILIES | {"registered": registry.family} | offered


def hidden_parts(obj: Any) -> list[tuple[str, Any]]:
    return [part for each in in_use() if each.hidden_parts for part in each.hidden_parts(obj)]


def synchronize(root: Node) -> None:
    for wait in filter(None, (each.synchronize for each in in_use())):
        wait(leaf.obj for _, leaf in leaves(root))


def overlap() -> Overlap | None:
    return next((each.overlap for each in in_use() if each.overlap), None)


def saved_layouts() -> list[SavedLayout]:
    return [each.saved_layout for each in in_use() if each.saved_layout]


def shardings() -> Shardings | None:
    return next((each.shardings for each in in_use() if each.shardings), None)


def _midrun_object(obj: Any) -> Handler | None:
    """midrun's own live objects, such as a resumable loader, make their nodes themselves."""
    return getattr(type(obj), "_midrun_node", None)
