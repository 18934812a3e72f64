"""Every private name of another library that this package uses. A name that is gone is an error that says so.

This module imports no framework. Call a library's functions here only once the program has imported that library.
"""

import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from midrun._introspect.private import gone, private

# Python and NumPy

PYTHON_RNG: Any = private("random", random, "_inst")  # the object behind `random.random()`
NUMPY_RNG: Any = private("numpy", np.random.mtrand, "_rand")  # the object behind `np.random.rand()`


def bit_generator_of(random_state: np.random.RandomState) -> Any:
    return private("numpy", random_state, "_bit_generator")


# torch

# For each wrapper, the attribute that holds the real module. Keyed by class name, since importing them takes seconds.
WRAPPED_MODULE_ATTRIBUTES = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "JittableModule": "_model",
}
# The wrappers that use these attributes leave them out of their `state_dict` keys themselves.
ATTRIBUTES_NOT_IN_KEYS = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def tensor_version(tensor: Any) -> int:
    """The counter that torch advances at each in-place operation."""
    return private("torch", tensor, "_version")  # type: ignore[no-any-return]


def has_storage(tensor: Any) -> bool:
    return bool(private("torch", "torch._C", "_has_storage")(tensor))


def without_dispatch_modes() -> Any:
    """A context in which the user's dispatch modes see nothing."""
    return private("torch", "torch.utils._python_dispatch", "_disable_current_modes")()


def dispatch_mode() -> Any:
    """The base class."""
    return private("torch", "torch.utils._python_dispatch", "TorchDispatchMode")


def cudnn_rnn_operation() -> Any:
    """Its last argument is the state of its dropout."""
    return private("torch", sys.modules["torch"].ops.aten, "_cudnn_rnn").default


def tree_leaves(tree: Any) -> list[Any]:
    return private("torch", "torch.utils._pytree", "tree_leaves")(tree)  # type: ignore[no-any-return]


def _module_table(name: str) -> Callable[[Any], Any]:
    def get(module: Any) -> Any:
        try:  # cheaper than `private`, and a save asks for every module
            return getattr(module, name)
        except AttributeError:
            raise gone("torch", f"Module.{name}") from None

    return get


# The live dicts of a `torch.nn.Module`.
submodules_of = _module_table("_modules")
parameters_of = _module_table("_parameters")
buffers_of = _module_table("_buffers")
forward_hooks_of = _module_table("_forward_hooks")
forward_pre_hooks_of = _module_table("_forward_pre_hooks")


def is_managed_by_fsdp(module: Any) -> bool:
    return "_is_fsdp_managed_module" in vars(module)


def hidden_gradients(module: Any) -> list[tuple[Any, str]]:
    """The (object, attribute) pairs in which an FSDP2 module holds gradients that are not in `.grad`.

    It has such gradients after a backward under `set_requires_gradient_sync(False)`.
    """
    if not isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())):
        return []
    # Up to torch 2.11 a module has one group, or None.
    found = private("torch", private("torch", module, "_get_fsdp_state")(), "_fsdp_param_groups", "_fsdp_param_group")
    attributes = []
    for group in found if isinstance(found, list) else filter(None, [found]):
        attributes.append((group, "_partial_reduce_output"))
        for parameter in group.fsdp_params:
            attributes.append((parameter, "unsharded_accumulated_grad"))
            if (unsharded := getattr(parameter, "_unsharded_param", None)) is not None:  # made by the first forward
                attributes.append((unsharded, "grad"))
    return [(holder, name) for holder, name in attributes if private("torch", holder, name) is not None]


# PyTorch/XLA


def xla_has_started() -> bool:
    return "torch_xla" in sys.modules and bool(_xla_binding("_xla_runtime_is_initialized")())


def xla_base_seed(device: str) -> int:
    """Runs a computation on the device. It also resets the running seed to this one."""
    return int(_xla_binding("_get_base_seed_as_tensor")(device).item() % 2**64)


def _xla_binding(name: str) -> Any:
    return private("torch_xla", private("torch_xla", "torch_xla", "_XLAC"), name)


# Keras


def keras_global_state() -> Any:
    """The module whose `get_global_attribute` and `set_global_attribute` hold Keras's thread-local state."""
    return private("keras", "keras.src.backend.common", "global_state")
