"""The private parts of torch that recompute uses. One that a version lacks is an error that says so.

Most are looked up once, on import, since they are used for every saved tensor.
"""

import importlib
import sys
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from midrun._introspect.private import private
from midrun._introspect.rollback import Accessor


def _from(module: str, name: str) -> Any:
    return private("torch", importlib.import_module(module), name)


def _of_tensor(name: str) -> Callable[[Any], Any]:
    private("torch", torch.Tensor, name)
    return attrgetter(name)


_C = partial(private, "torch", torch._C)
_autograd = partial(private, "torch", _C("_autograd"))
_dispatch = partial(_from, "torch.utils._python_dispatch")

# Helpers that have no public name

without_dynamo: Callable[[Any], Any] = _from("torch._compile", "_disable_dynamo")  # it does not import dynamo
tree_leaves: Callable[[Any], list[Any]] = _from("torch.utils._pytree", "tree_leaves")
tree_map: Callable[..., Any] = _from("torch.utils._pytree", "tree_map")

# Tensors

version: Callable[[torch.Tensor], int] = _of_tensor("_version")  # the count of in-place changes
view_base: Callable[[torch.Tensor], torch.Tensor | None] = _of_tensor("_base")  # None unless it is a view
backward_hooks: Callable[[torch.Tensor], Any] = _of_tensor("_backward_hooks")  # a dict, or None
has_storage: Callable[[torch.Tensor], bool] = _C("_has_storage")
set_versions: Callable[..., None] = _autograd("_unsafe_set_version_counter")  # takes tensors, then their versions


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors and Python objects refer to it."""
    return int(_C("_storage_Use_Count")(private("torch", storage, "_cdata")))


def local(tensor: Any) -> Any:
    """The plain tensor within a DTensor, or else the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor) if type(tensor) is not torch.Tensor else tensor


# Autograd

backward_id: Callable[[], int] = _C("_current_graph_task_id")
backward_retains_graph: Callable[[], bool] = _autograd("_get_current_graph_task_keep_graph")
after_backward: Callable[[Callable[[], Any]], None] = private(
    "torch", torch.autograd.Variable, "_execution_engine"
).queue_callback
is_in_torch_func: Callable[[], bool] = _C("_are_functorch_transforms_active")
is_jit_tracing: Callable[[], bool] = _C("_is_tracing")


def is_in_backward() -> bool:
    return backward_id() != -1


def saved_tensor_hooks() -> Any:
    """The pack and unpack hooks that are in force, or None."""
    return _autograd("_top_saved_tensors_default_hooks")(True)


# Modes

TorchDispatchMode: Any = _dispatch("TorchDispatchMode")
dispatch_modes: Callable[[], list[Any]] = _dispatch("_get_current_dispatch_mode_stack")
push_dispatch_mode: Callable[[Any], None] = _dispatch("_push_mode")
pop_dispatch_mode: Callable[[], Any] = _dispatch("_pop_mode")
function_modes: Callable[[], list[TorchFunctionMode]] = _from("torch.overrides", "_get_current_function_mode_stack")
# Context managers
without_dispatch_modes: Callable[[], Any] = _dispatch("_disable_current_modes")
without_torch_dispatch: Callable[[], Any] = _C("_DisableTorchDispatch")  # faster, and hides tensor subclasses too
without_torch_function: Callable[[], Any] = _C("DisableTorchFunction")
without_autocast: Callable[[], Any] = _C("_DisableAutocast")


def has_users_function_mode() -> bool:
    """Other than the one that sets the default device. Dynamo traces this."""
    return any(type(mode).__name__ != "DeviceContext" for mode in function_modes())


def set_function_modes(modes: list[TorchFunctionMode]) -> None:
    for _ in function_modes():
        _from("torch.overrides", "_pop_mode")()
    for mode in modes:
        _from("torch.overrides", "_push_mode")(mode)


def arguments_of(op: Any) -> list[Any]:
    """The arguments in an operator's schema."""
    return private("torch", op, "_schema").arguments  # type: ignore[no-any-return]


# The flags that choose kernels. The public properties cost too much to read at each call.

_FLAGS = [
    *(f"{backend}_enabled" for backend in ("cudnn", "mkldnn", "nnpack")),
    *("cudnn_benchmark", "cudnn_deterministic", "mkldnn_deterministic", "math_sdp_allow_fp16_bf16_reduction"),
    *("cublas_allow_fp16_accumulation", "sdp_priority_order", "float32_matmul_precision", "cudnn_allow_tf32"),
]
_ATTENTION = ("flash", "mem_efficient", "math", "cudnn", "overrideable")
_PRECISIONS = [("generic", "all")] + [(at, op) for at in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")]


def kernel_flags() -> list[Accessor]:
    flags = [Accessor(_C(f"_get_{flag}"), _C(f"_set_{flag}")) for flag in _FLAGS]
    flags += [Accessor(_C(f"_get_{kernel}_sdp_enabled"), _C(f"_set_sdp_use_{kernel}")) for kernel in _ATTENTION]
    if torch.__version__ >= "2.9":
        get, put = _C("_get_fp32_precision_getter"), _C("_set_fp32_precision_setter")
        flags += [Accessor(partial(get, *where), partial(put, *where)) for where in _PRECISIONS]
    for kind in ("fp16", "bf16"):
        name = f"allow_{kind}_reduced_precision_reduction"
        flags.append(Accessor(_C(f"_get_cublas_{name}"), partial(setattr, torch.backends.cuda.matmul, name)))
    return flags


def custom_device_type() -> str:
    """The name under which an out-of-tree backend is registered."""
    return _C("_get_privateuse1_backend_name")()  # type: ignore[no-any-return]


# Modules

MODULE_CALL = private("torch", torch.nn.Module, "_call_impl").__name__  # a frame of this has the module as `self`
WRAPPED_MODULE = "_checkpoint_wrapped_module"  # where an `ActivationWrapper` holds it


def activation_wrapper() -> Any:
    """A function, since importing the class loads torch.distributed."""
    return _from("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper")


def is_compiled(module: torch.nn.Module) -> bool:
    wrapper = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    return isinstance(module, wrapper) or private("torch", module, "_compiled_call_impl") is not None


_DROPS_SIDE_EFFECTS = torch.__version__ < "2.10"  # those of a compiled `checkpoint`, even where they are allowed


def allowing_side_effects(fn: Callable[[], Any]) -> Any:
    """For dynamo to trace within a `checkpoint`. It knows the function by identity, so it is spelled out."""
    if _DROPS_SIDE_EFFECTS:  # then the first one is a graph break, and the region runs eagerly
        return fn()
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(fn)


def graph_being_traced() -> Any:
    """The graph of forward and backward that the compiler is building, or None."""
    mode = _from("torch.fx.experimental.proxy_tensor", "get_proxy_mode")()
    return None if mode is None else mode.tracer.graph


def is_changed_by_graph(tensor: torch.Tensor) -> bool:
    """While that is built: whether the graph writes to this tensor's memory."""
    inner = getattr(local(tensor), "elem", None)
    return inner is not None and bool(private("torch", torch, "_functionalize_has_data_mutation")(inner))


def pass_on_region_number(given: Any, mode: Any) -> None:
    """Newer versions tell the forward context of a compiled `checkpoint` which region it is."""
    if hasattr(given, "ac_graph_id"):
        mode.ac_graph_id = given.ac_graph_id


def compiled_frames() -> int:
    """How often `torch.compile` has traced a function."""
    utils = sys.modules.get("torch._dynamo.utils")
    return int(private("torch", utils, "counters")["frames"]["total"]) if utils else 0


def has_rebuilt_buckets(ddp: Any) -> bool:
    return bool(private("torch", ddp, "_has_rebuilt_buckets"))


def group_of_whole(mesh: Any) -> Any:
    """The process group of all ranks of a device mesh."""
    return private("torch", mesh, "_flatten")().get_group()


def fp8_metadata(module: Any) -> list[Any]:
    """Where a Transformer Engine module keeps its scales. Those of `te.ops` use the second attribute."""
    return [getattr(module, "fp8_meta", None), getattr(module, "_fp8_metas", None)]


# The profiler

record_function: Callable[[str], Any] = private("torch", _C("_profiler"), "_RecordFunctionFast")
AllocationFields: Any = private("torch", _C("_profiler"), "_ExtraFields_Allocation")
is_profiling: Callable[[], bool] = _autograd("_profiler_enabled")
