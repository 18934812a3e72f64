"""The private parts of torch that the adapter uses, and of torchax's and torchmetrics' modules.

One that a version lacks is an error that says so. Those that are used for every tensor or module are checked once, on
import, and then cost nothing extra. The others are checked at each use.
"""

from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any

import torch
import torch.utils._python_dispatch
from torch.nn import Module

from midrun._introspect.private import private


def _checked_getter(sample: Any, name: str) -> Callable[[Any], Any]:
    private("torch", sample, name)
    return attrgetter(name)


# Tensors

# Given a tuple of tensors. The public `increment_version` wraps this, at a cost for each tensor.
increment_version: Callable[[tuple[torch.Tensor, ...]], None] = private("torch", torch._C, "_increment_version")
# A tensor's count of in-place changes.
version: Callable[[torch.Tensor], int] = _checked_getter(torch.Tensor, "_version")
_storage_id = _checked_getter(torch.UntypedStorage, "_cdata")


def storage_id(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that share a storage, even on `meta`, where they have no address."""
    return _storage_id(tensor.untyped_storage())  # type: ignore[no-any-return]


def local_shard(dtensor: Any) -> Any:
    """Unlike `to_local`, this is the DTensor's own tensor, and is not recorded by autograd."""
    try:
        return dtensor._local_tensor
    except AttributeError:
        return private("torch", dtensor, "_local_tensor")


def as_subclass(kind: type, values: torch.Tensor, requires_grad: bool) -> Any:
    """A leaf tensor of this class, such as `Parameter`, without running the class's constructor."""
    return private("torch", torch.Tensor, "_make_subclass")(kind, values, requires_grad)


def is_wrapper_subclass(tensor: torch.Tensor) -> Any:
    """Whether it is made of other tensors, and has `__tensor_flatten__` and `__tensor_unflatten__`."""
    return private("torch", "torch.utils._python_dispatch", "is_traceable_wrapper_subclass")(tensor)


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a sparse tensor. The public methods refuse one that is not coalesced."""
    return private("torch", tensor, "_indices")(), private("torch", tensor, "_values")()


def gradient_hooks(tensor: torch.Tensor) -> list[dict[int, Any]]:
    """The dicts that hold the hooks on a tensor's gradient."""
    tables = (private("torch", tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks"))
    return [table for table in tables if table]


# Modules

_module = Module()
# A module's own dicts, without its submodules' entries. Unlike `named_buffers`, they have those that are None.
parameters = _checked_getter(_module, "_parameters")
buffers = _checked_getter(_module, "_buffers")
_non_persistent = _checked_getter(_module, "_non_persistent_buffers_set")
_load_pre_hooks = _checked_getter(_module, "_load_state_dict_pre_hooks")
_load_post_hooks = _checked_getter(_module, "_load_state_dict_post_hooks")
_state_dict_hooks = _checked_getter(_module, "_state_dict_hooks")
# Given a module's class, its methods that load and save the module's own tensors.
load_method = _checked_getter(Module, "_load_from_state_dict")
_save_method = _checked_getter(Module, "_save_to_state_dict")


def set_persistent_buffer(module: Module, name: str, value: torch.Tensor | None) -> None:
    """Like `register_buffer`, but runs no hooks, and replaces a plain attribute of that name."""
    vars(module).pop(name, None)
    buffers(module)[name] = value
    _non_persistent(module).discard(name)


def module_has_own_loading(module: Module) -> bool:
    """Whether filling the tensors of its `state_dict` is not enough, so that `load_state_dict` must be called."""
    kind = type(module)
    return bool(
        _load_pre_hooks(module)
        or _load_post_hooks(module)
        or load_method(kind) is not load_method(Module)
        or kind.load_state_dict is not Module.load_state_dict
        or kind.set_extra_state is not Module.set_extra_state
        or "load_state_dict" in vars(module)
        # With these, `state_dict` may have returned copies, and filling those has not changed the module.
        or _state_dict_hooks(module)
        or _save_method(kind) is not _save_method(Module)
        or kind.state_dict is not Module.state_dict
        or "state_dict" in vars(module)
    )


def state_dict_versions(state_dict: Any) -> Any:
    """The modules' version numbers, which `load_state_dict` reads. None if the dict is not torch's own."""
    return getattr(state_dict, "_metadata", None)


def set_state_dict_versions(state_dict: Any, versions: Any) -> None:
    state_dict._metadata = versions


# Optimizers and loaders

DataLoaderIterator = private("torch", "torch.utils.data.dataloader", "_BaseDataLoaderIter")
# For `is_a`. Its module is imported only by programs that use pipelining.
PIPELINE_STAGE = "torch.distributed.pipelining.stage", "_PipelineStageBase"


def optimizer_has_load_hooks(optimizer: Any) -> bool:
    # An optimizer that wraps another may never have called the base constructor, which makes these.
    names = ("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks")
    return any(getattr(optimizer, name, None) for name in names)


def mark_as_stepped(optimizer: Any) -> None:
    """Otherwise a scheduler that steps first after a resume warns that the optimizer has never stepped."""
    optimizer._opt_called = True


# DistributedDataParallel


def has_native_reducer(ddp: Any) -> bool:
    """False while it is still being constructed, or if `torch.compile` reduces the gradients instead."""
    return "reducer" in vars(ddp) and not getattr(ddp, "_use_python_reducer", False)


def has_rebuilt_buckets(ddp: Any) -> Any:
    return private("torch", ddp, "_has_rebuilt_buckets")


def rebuild_buckets(ddp: Any) -> Any:
    """Rebuild them if an earlier backward has made that due. Returns whether it was."""
    return private("torch", ddp.reducer, "_rebuild_buckets")()


def as_ddp_forward(ddp: Any, forward: Callable[[], torch.Tensor]) -> Any:
    """Call `forward` with all that DDP does before and after its module's forward."""
    private("torch", ddp, "_pre_forward")(0)
    return private("torch", ddp, "_post_forward")(forward())


# torchax's JittableModule


def inner_module(jittable: Any) -> Any:
    return private("torchax", jittable, "_model")


def tied_names(jittable: Any) -> Any:
    """For each parameter that it has kept, the other names of that parameter, which it has dropped."""
    return private("torchax", jittable, "_extra_dumped_weights")


# torchmetrics


def metric_totals(metric: Any) -> dict[str, Any]:
    """The attributes that `update` accumulates, by name."""
    names = (*private("torchmetrics", metric, "_defaults"), "_update_count")
    return {name: private("torchmetrics", metric, name) for name in names}


def forget_computed(metric: Any) -> None:
    """Drop the cached result of `compute`."""
    metric._computed = None
