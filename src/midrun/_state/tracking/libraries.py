"""Which attributes of each library's objects are its own bookkeeping, or are saved by an adapter."""

import functools
import re
import sys
import time
from collections.abc import Callable
from typing import Any

from midrun._introspect.kinds import is_a, is_framework, is_library, is_transformer_engines

# A hook changes what a model computes. The other dicts of hooks do not.
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

_KERAS_SET_BY_FIT = re.compile(
    r"training|built|compiled|history|optimizer|loss|\w+_function|stop_\w+|jit_compile|run_eagerly|steps_per_execution|compiled_\w+|supports_jit"
)
_OPTIMIZER = re.compile(
    r"state|param_groups|defaults|step|_opt_called|_optimizer_\w+_hooks|_zero_grad_profile_name|_warned\w+|grad_scale|found_inf"
)
# What each forward sets up, or its extra state has.
_TRANSFORMER_ENGINE = re.compile(
    r"fp8|quantizer|workspace|activation_dtype|forwarded_at_least_once|allow_different_data"
)
_SET_UP = re.compile(r"install|regist|hook|warn|compil|patch")
_CLOCK = re.compile(r"(^|_)(time|timestamp|clock|tic|t0|start|started)(_|$)", re.IGNORECASE)


def ignored(obj: Any, *, is_saved: bool) -> Callable[[str], Any]:
    """A test for the names of its attributes that are not to be watched. `is_saved`: its state_dict is."""
    if is_a(obj, "keras", "Layer"):
        return lambda name: name != "_trainable" and (name[0] == "_" or _KERAS_SET_BY_FIT.fullmatch(name))
    if is_a(obj, "torch.nn", "Module") and is_transformer_engines(obj):
        return lambda name: name in _module_internals() or _TRANSFORMER_ENGINE.search(name)
    if is_a(obj, "torch.nn", "Module"):
        return _module_internals().__contains__
    if is_a(obj, "torch.amp", "GradScaler"):
        return "_per_optimizer_states".__eq__  # made anew in each step
    if is_a(obj, "torch.optim", "Optimizer") and is_transformer_engines(obj):
        # Its loading works the scales out from the slots.
        return lambda name: _OPTIMIZER.fullmatch(name) or name in ("_scales", "dtype_to_range_map")
    if is_a(obj, "torch.optim", "Optimizer"):
        return lambda name: _OPTIMIZER.fullmatch(name) and (is_saved or name != "state")
    if is_a(obj, "flax.nnx", "Pytree"):
        return lambda name: name.startswith(("_pytree__", "_object__"))
    return lambda name: name.startswith("_midrun")


@functools.cache
def _module_internals() -> frozenset[str]:
    names = set(vars(sys.modules["torch"].nn.Module())) - {
        "training",
        "_buffers",
        "_modules",
        "_non_persistent_buffers_set",
        *HOOKS,
    }
    # An RNN's list of its parameters, which it makes anew when they move.
    return frozenset(names | {"_flat_weights", "_flat_weight_refs"})


def is_closed(obj: Any) -> bool:
    """Whether to look no further: it holds nothing but what an adapter saves, or is not ready."""
    if is_a(obj, "flax.nnx", "Variable") or is_a(obj, "keras", "Variable") or is_a(obj, "torchax.tensor", "Tensor"):
        return True
    if type(obj).__module__.startswith("keras.") and not is_a(obj, "keras", "Layer"):
        return True
    return hasattr(type(obj), "has_uninitialized_params") and "_initialize_hook" in vars(obj)


def is_loader(obj: Any) -> bool:
    return (
        hasattr(type(obj), "__iter__") and not is_a(obj, "torch.nn", "Module") and not is_a(obj, "flax.nnx", "Pytree")
    )


def is_training_object(obj: Any) -> bool:
    """Of torch's own objects, those that hold state of training."""
    kinds = [
        ("torch.nn", "Module"),
        ("torch.optim", "Optimizer"),
        ("torch.optim.lr_scheduler", "LRScheduler"),
        ("torch.utils.data", "Dataset"),
    ]
    return any(is_a(obj, *kind) for kind in kinds)


def slots_of(obj: Any) -> list[Any]:
    """An optimizer's state, which one that it wraps may share."""
    return [obj.state] if is_a(obj, "torch.optim", "Optimizer") else []


def is_incidental(holder: Any, key: Any, old: Any, new: Any) -> bool:
    """Whether a change is no state: the time of day, a wrapper, or what a library sets up on first use."""
    if new is True and str(key).startswith("_") and (old is None or _SET_UP.search(key)):
        # The hooks or compiled code that it stands for are gone after a restart.
        return any(is_library(base) and not is_framework(base) for base in type(holder).__mro__)
    if type(new) is float:
        clocks = (time.time(), time.monotonic(), time.perf_counter()) if _CLOCK.search(str(key)) else ()
        return any(0 <= now - new < min(now / 20, 86_400) for now in clocks)
    if is_a(new, "torch.nn", "Module"):
        return any(each is old for each in new.modules())
    return callable(new) and old is None and is_library_code(new)


def is_library_code(code: Any) -> bool:
    inner = getattr(code, "func", code)
    return is_library(inner if hasattr(inner, "__name__") else type(inner))
