"""What tracking knows of each library's objects, and their private attributes.

Mostly it is which attributes to leave alone, because they are the library's bookkeeping or an adapter saves them. If a
library renames one, nothing is lost: midrun then tracks it like an attribute of the user's. No library is imported.
"""

import functools
import re
import sys
import time
import types
from collections.abc import Callable
from typing import Any

from midrun._introspect.kinds import is_a, is_framework, is_library, is_transformer_engines
from midrun._introspect.private import private

# A torch module's dicts of hooks that change what it computes. Its other dicts of hooks do not.
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# The dicts in which a torch module keeps its members.
PARAMETERS, BUFFERS, SUBMODULES = "_parameters", "_buffers", "_modules"

_KERAS_SET_BY_FIT = re.compile(
    r"training|built|compiled|history|optimizer|loss|\w+_function|stop_\w+|jit_compile|run_eagerly|steps_per_execution|compiled_\w+|supports_jit"
)
_OPTIMIZER = re.compile(
    r"state|param_groups|defaults|step|_opt_called|_optimizer_\w+_hooks|_zero_grad_profile_name|_warned\w+|grad_scale|found_inf"
)
# What Transformer Engine's modules set up in each forward, or keep in their extra state.
_TRANSFORMER_ENGINE = re.compile(
    r"fp8|quantizer|workspace|activation_dtype|forwarded_at_least_once|allow_different_data"
)
_SET_UP = re.compile(r"install|regist|hook|warn|compil|patch")
_CLOCK = re.compile(r"(^|_)(time|timestamp|clock|tic|t0|start|started)(_|$)", re.IGNORECASE)


def ignored(obj: Any, *, is_saved: bool) -> Callable[[str], Any]:
    """A test for the names of an object's attributes that are not tracked. `is_saved`: whether its `state_dict` is."""
    if is_a(obj, "keras", "Layer"):
        return lambda name: name != "_trainable" and (name[0] == "_" or _KERAS_SET_BY_FIT.fullmatch(name))
    if is_torch_module(obj) and is_transformer_engines(obj):
        return lambda name: name in _module_internals() or _TRANSFORMER_ENGINE.search(name)
    if is_torch_module(obj):
        return _module_internals().__contains__
    if is_a(obj, "torch.amp", "GradScaler"):
        return "_per_optimizer_states".__eq__  # rebuilt in each step
    if is_a(obj, "torch.optim", "Optimizer") and is_transformer_engines(obj):
        # Its `load_state_dict` computes the scales from the optimizer state.
        return lambda name: _OPTIMIZER.fullmatch(name) or name in ("_scales", "dtype_to_range_map")
    if is_a(obj, "torch.optim", "Optimizer"):
        return lambda name: _OPTIMIZER.fullmatch(name) and (is_saved or name != "state")
    if is_a(obj, "flax.nnx", "Pytree"):
        return lambda name: str(name).startswith(("_pytree__", "_object__"))
    return lambda name: str(name).startswith("_midrun")


@functools.cache
def _module_internals() -> frozenset[str]:
    """The attributes that every torch module has, but for those that training may change."""
    names = set(vars(sys.modules["torch"].nn.Module())) - {
        "training",
        BUFFERS,
        SUBMODULES,
        "_non_persistent_buffers_set",
        *HOOKS,
    }
    # An RNN also keeps a list of its parameters, which it rebuilds when they move.
    return frozenset(names | {"_flat_weights", "_flat_weight_refs"})


def is_torch_module(obj: Any) -> bool:
    return is_a(obj, "torch.nn", "Module")


def non_persistent_buffers(module: Any) -> Any:
    """The names of a torch module's buffers that its `state_dict` leaves out."""
    return private("torch", module, "_non_persistent_buffers_set")


def is_opaque(obj: Any) -> bool:
    """Whether not to look inside: an adapter saves all that it holds, or it is a lazy module that has not yet run."""
    if is_a(obj, "flax.nnx", "Variable") or is_a(obj, "keras", "Variable") or is_a(obj, "torchax.tensor", "Tensor"):
        return True
    if type(obj).__module__.startswith("keras.") and not is_a(obj, "keras", "Layer"):
        return True
    return hasattr(type(obj), "has_uninitialized_params") and "_initialize_hook" in vars(obj)


def is_loader(obj: Any) -> bool:
    return hasattr(type(obj), "__iter__") and not is_torch_module(obj) and not is_a(obj, "flax.nnx", "Pytree")


def is_training_object(obj: Any) -> bool:
    """Whether it is one of torch's objects that hold training state, and so are worth looking into."""
    kinds = [
        ("torch.nn", "Module"),
        ("torch.optim", "Optimizer"),
        ("torch.optim.lr_scheduler", "LRScheduler"),
        ("torch.utils.data", "Dataset"),
    ]
    return any(is_a(obj, *kind) for kind in kinds)


def optimizer_state(obj: Any) -> list[Any]:
    """A torch optimizer's `state` dict, which an optimizer that it wraps may share. Empty for other objects."""
    return [obj.state] if is_a(obj, "torch.optim", "Optimizer") else []


def is_incidental(holder: Any, key: Any, old: Any, new: Any) -> bool:
    """Whether a change is not state: a timestamp, a wrapper around a module, or a library's set-up on first use."""
    if new is True and str(key).startswith("_") and (old is None or _SET_UP.search(key)):
        # A library's flag such as `_hooks_installed`. What it stands for is gone after a restart, so it must go too.
        return any(is_library(base) and not is_framework(base) for base in type(holder).__mro__)
    if type(new) is float:
        clocks = (time.time(), time.monotonic(), time.perf_counter()) if _CLOCK.search(str(key)) else ()
        return any(0 <= now - new < min(now / 20, 86_400) for now in clocks)
    if old is None and type(new) is types.MethodType and new.__self__ is holder:
        # What is left when code has replaced a method for a while and put it back, as Lightning does under DDP.
        return new.__func__ is getattr(type(holder), key, None)
    if is_torch_module(new):
        return any(each is old for each in new.modules())
    return callable(new) and old is None and is_library_code(new)


def is_library_code(code: Any) -> bool:
    inner = getattr(code, "func", code)
    return is_library(inner if hasattr(inner, "__name__") else type(inner))
