"""Dense tensors as leaves of a state.

A tensor in the target is filled in place, through a `TensorView` of its memory. There are two exceptions. A `meta`
tensor has no memory, so a real one is made and swapped in. An XLA tensor is read on the host and then copied. Where the
target has no tensor at all, as for the state of a new optimizer, `new` gives a node that makes one.

A tensor's `origin` records its device type and, unless it is contiguous, the order of its axes in memory, as in
"torch:cuda;1,0".
"""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from midrun._array import dtypes
from midrun._array.info import ArrayInfo
from midrun._array.slices import Shape
from midrun._array.views import ShardView
from midrun._state import numpy_arrays
from midrun._state.adapters.torch import compat
from midrun._state.adapters.torch.view import TensorView, host_address
from midrun._state.nodes import Array
from midrun._state.walk import Unsupported, Walker

DTYPES: dict[str, torch.dtype] = {
    name: dtype for name in dtypes.NAMES if isinstance(dtype := getattr(torch, name, None), torch.dtype)
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def wait_for_copies(tensor: torch.Tensor) -> None:
    """Wait for the copies of a restore, so that any stream may use the tensor."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()


def is_dtensor(obj: Any) -> bool:
    # Not imported here, since that takes a second.
    return isinstance(obj, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def alias(tensor: Any) -> Hashable:
    """Equal for tensors that are the same view of the same memory."""
    if type(tensor) is not torch.Tensor and is_dtensor(tensor):
        return alias(compat.local_shard(tensor)), tensor.shape, tensor.placements
    if address := host_address(tensor):
        return address, _NAMES.get(tensor.dtype), tuple(tensor.shape)
    view = (tensor.storage_offset(), tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return compat.storage_id(tensor), tensor.dtype, tensor.shape, view


class TensorNode(Array):
    __slots__ = ("_values",)

    def __init__(self, tensor: torch.Tensor, dtype: str) -> None:
        self.obj, self.dtype, self.shape, self.alias = tensor, dtype, tuple(tensor.shape), alias(tensor)

    @property
    def origin(self) -> str:
        origin = "torch:cpu" if self.obj.is_cpu else f"torch:{self.obj.device.type}"
        return origin + (f";{','.join(map(str, order))}" if (order := self.order) else "")

    @property
    def order(self) -> tuple[int, ...]:
        if self.obj.is_contiguous() or is_dtensor(self.obj) or 0 in (strides := self.obj.stride()):
            return ()
        order = tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))
        return () if order == tuple(range(len(order))) else order

    @property
    def abstract(self) -> bool:
        return bool(self.obj.is_meta)

    @property
    def in_place(self) -> bool:
        return True

    @property
    def repeats(self) -> tuple[int, ...]:
        if self.obj.is_contiguous() or self.obj.is_meta:
            return ()
        return tuple(axis for axis, stride in enumerate(self.obj.stride()) if stride == 0 and self.shape[axis] > 1)

    def sources(self) -> Sequence[ShardView]:
        if self.obj.is_meta:
            raise Unsupported("is on the meta device, and has no values; materialize it first")
        # XLA would compile a program for each slice, so an XLA tensor is copied to the host whole.
        return [TensorView(self.obj.detach().cpu() if self.obj.is_xla else self.obj)]

    @property
    def is_ordinary(self) -> bool:
        return type(self.obj) is torch.Tensor and not (self.obj.requires_grad and self.obj.is_leaf)

    def reshaped(self, dtype: str, shape: Shape) -> Array | None:
        return (
            _ReshapedTensor(self.obj, dtype, shape)
            if dtype in DTYPES and not is_dtensor(self.obj) and not self.obj.is_meta
            else None
        )

    def widens(self, saved: ArrayInfo) -> bool:
        return (saved.origin, saved.dtype, self.dtype) == ("torchax", "int32", "int64")

    def like(self, dtype: str, shape: Shape) -> Array:
        device = None if self.obj.is_meta else self.obj.device
        return (
            _TensorCopy(dtype, shape, device, self.obj)
            if (dtype, shape) == (self.dtype, self.shape)
            else new(dtype, shape, device)
        )

    def open(self, saved: ArrayInfo, device: Any) -> Sequence[ShardView]:
        tensor = self.obj
        if tensor.is_meta:
            tensor = self._values = torch.empty_like(tensor, device=device or "cpu", requires_grad=False)
        elif tensor.is_xla:
            tensor = self._values = torch.empty(self.shape, dtype=tensor.dtype, device="cpu")
        elif repeats := self.repeats:  # an expanded tensor: fill only the memory that it really has
            slice_ = tuple(range(1 if axis in repeats else size) for axis, size in enumerate(self.shape))
            return [TensorView(tensor.detach()[tuple(slice(len(axis)) for axis in slice_)], slice_)]
        return [TensorView(tensor)]

    def close(self, filled: Array) -> Any:
        tensor = self.obj
        if tensor.is_meta:
            assert isinstance(filled, TensorNode)
            wait_for_copies(filled._values)
            # Swap the real tensor into the meta tensor's object, which optimizers and tied modules hold.
            if is_dtensor(tensor):
                real = filled._values.detach().requires_grad_(tensor.requires_grad)
            else:
                real = compat.as_subclass(type(tensor), filled._values, tensor.requires_grad)
            real.__dict__.update(tensor.__dict__)
            torch.utils.swap_tensors(tensor, real)
        elif tensor.is_xla:
            assert isinstance(filled, TensorNode)
            with torch.no_grad():
                tensor.copy_(filled._values)
        else:
            wait_for_copies(tensor)
            # The bytes were written directly, so tell autograd that the tensor has changed.
            torch.autograd.graph.increment_version(tensor)
        return tensor


class _ContiguousCPUTensor(TensorNode):
    """The fast path for a tensor with a `host_address`. Calls into torch are slow, and here the answers are known."""

    __slots__ = ()

    alias: tuple[int, str, Shape]
    origin, order, abstract, in_place, repeats = "torch:cpu", (), False, True, ()

    def __init__(self, tensor: torch.Tensor, dtype: str, address: int) -> None:
        self.obj, self.dtype, self.shape = tensor, dtype, tuple(tensor.shape)
        self.alias = address, dtype, self.shape

    def sources(self) -> Sequence[ShardView]:
        # Check the address again: the `state_dict` method of an object that was walked later may have moved the data.
        address = self.obj.data_ptr()
        return [TensorView(self.obj, None, address if address == self.alias[0] else 0)]

    def open(self, saved: ArrayInfo, device: Any) -> Sequence[ShardView]:
        return self.sources()

    def close(self, filled: Array) -> Any:
        compat.increment_version((self.obj,))
        return self.obj


class _NewTensor(Array):
    """A target that allocates its tensor when it is opened."""

    __slots__ = ("_device", "_strides_of")

    def __init__(self, dtype: str, shape: Shape, device: Any, strides_of: torch.Tensor | None) -> None:
        self.obj, self.dtype, self.shape, self.alias = None, dtype, shape, None
        self._device, self._strides_of = device, strides_of

    def open(self, saved: ArrayInfo, device: Any) -> Sequence[ShardView]:
        dtype, device = DTYPES[self.dtype], self._device or device or "cpu"
        self._device = device
        device = "cpu" if torch.device(device).type == "xla" else device
        with torch.inference_mode(False):
            # A matrix gets its saved strides, since a product with a transposed one adds in another order. Other
            # optimizer state, such as a convolution's, follows the memory format of its parameter.
            if (order := saved_order(saved)) and (self._strides_of is None or len(order) == 2):
                self.obj = torch.empty_permuted(self.shape, order, dtype=dtype, device=device)
            elif self._strides_of is None or self._strides_of.device.type == "xla":
                self.obj = torch.empty(self.shape, dtype=dtype, device=device)
            else:
                self.obj = torch.empty_like(self._strides_of, dtype=dtype, device=device, requires_grad=False)
        return [TensorView(self.obj)]

    def close(self, filled: Array) -> Any:
        wait_for_copies(self.obj)
        return self.obj.to(self._device)


class _ReshapedTensor(_NewTensor):
    """Gives an existing tensor new memory of another shape or dtype. The object stays, since others hold it."""

    __slots__ = ("_original",)

    def __init__(self, tensor: torch.Tensor, dtype: str, shape: Shape) -> None:
        super().__init__(dtype, shape, tensor.device, None)
        self._original = tensor

    def close(self, filled: Array) -> Any:
        self._original.data = super().close(filled)
        return self._original


class _TensorCopy(_NewTensor):
    """A new tensor that may replace an existing one, and so is a `Parameter` or requires a gradient if that does."""

    __slots__ = ()

    def close(self, filled: Array) -> Any:
        original = self._strides_of
        assert original is not None
        if isinstance(original, torch.nn.Parameter):
            return torch.nn.Parameter(super().close(filled), original.requires_grad)
        return super().close(filled).requires_grad_(original.requires_grad)


def new(dtype: str, shape: Shape, device: Any, strides_of: torch.Tensor | None = None) -> Array:
    """A target for a tensor that is yet to be made. With no `device`, it goes on the one that the load was given."""
    if dtype not in DTYPES:
        return numpy_arrays.blank(ArrayInfo(dtype, shape, "numpy"))
    return _NewTensor(dtype, shape, device, strides_of)


def saved_order(saved: ArrayInfo) -> tuple[int, ...]:
    """The order of the axes in memory that the `origin` records. Empty for a contiguous tensor."""
    listed = saved.origin.partition(";")[2].split(",")
    return tuple(map(int, listed)) if sorted(listed) == sorted(map(str, range(len(saved.shape)))) else ()


def blank(saved: ArrayInfo) -> Array:
    """A target on the kind of device that the tensor was saved from, if there is one, and otherwise on the CPU."""
    kind, accelerator = saved.origin.removeprefix("torch:").partition(";")[0], torch.accelerator.current_accelerator()
    present = accelerator is not None and accelerator.type == kind and torch.accelerator.is_available()
    present = present or (kind == "xla" and "torch_xla" in sys.modules)
    return new(saved.dtype, saved.shape, kind if present else "cpu")


def tensor_node(walker: Walker, tensor: torch.Tensor, name: str) -> TensorNode:
    dtype = _NAMES.get(tensor.dtype)
    if dtype is None:
        raise Unsupported(f"has dtype {tensor.dtype}; save its int_repr(), scale and zero point")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise Unsupported("is a nested or opaque tensor; call unbind() or to_dense()")
    try:
        freed = not tensor.untyped_storage().nbytes() and tensor.numel()
    except (NotImplementedError, RuntimeError):
        raise Unsupported("has no memory of its own; save outside vmap, grad and compile") from None
    if freed:
        raise Unsupported("has had its memory freed; save when the tensor is in place")
    address = host_address(tensor)
    return _ContiguousCPUTensor(tensor, dtype, address) if address else TensorNode(tensor, dtype)


class LazyParameter(Array):
    """A lazy module's parameter before the first forward. Its module gives it the saved shape."""

    __slots__ = ()

    def __init__(self, tensor: torch.Tensor) -> None:
        self.obj, self.dtype, self.shape, self.alias = tensor, _NAMES[tensor.dtype], (0,), None

    @property
    def origin(self) -> str:
        return "torch:cpu"

    def sources(self) -> Sequence[ShardView]:
        raise Unsupported("is not initialized yet; run its lazy module once before the save")

    def objection(self, saved: ArrayInfo) -> str | None:
        return "is not initialized; load it as a part of its module"

    def like(self, dtype: str, shape: Shape) -> Array:
        return new(dtype, shape, None)
