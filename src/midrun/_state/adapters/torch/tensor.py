"""Tensors as leaves."""

import ctypes
import sys
import threading
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from midrun._array import dtypes
from midrun._array.info import ArrayInfo
from midrun._array.slices import Index, Shape, Slice
from midrun._array.views import Pinner, ShardView
from midrun._state import numpy_arrays
from midrun._state.adapters.torch import cuda
from midrun._state.nodes import Array
from midrun._state.walk import Unsupported, Walker

DTYPES: dict[str, torch.dtype] = {
    name: dtype for name in dtypes.NAMES if isinstance(dtype := getattr(torch, name, None), torch.dtype)
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# Bytes move as integers, because the rarer dtypes have no copy kernel.
_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
# All of the address space, to slice. `.numpy()` would forbid resizing a tensor for good, and knows few dtypes.
_MEMORY = memoryview((ctypes.c_ubyte * sys.maxsize).from_address(0)).cast("B")
_one_thread = threading.Lock()  # for other accelerators: MPS aborts when two threads use it


class TensorView(ShardView):
    __slots__ = ("stream", "tensor")

    def __init__(self, tensor: torch.Tensor, slice_: Slice | None = None, address: int = 0) -> None:
        """`address` is the tensor's `_address`, if that is known."""
        self.tensor, self.slice, self.raw = tensor, slice_, None
        self.stream: Any = None
        if address := address or _address(tensor):
            self.raw = _MEMORY[address : address + tensor.nbytes]
        elif not tensor.is_cpu:
            # Copies run on other threads, and must queue behind the work of this one.
            if tensor.is_cuda:
                self.stream = torch.cuda.current_stream(tensor.device)
            elif (device := torch.accelerator.current_accelerator()) and device.type == tensor.device.type:
                torch.accelerator.synchronize(tensor.device)

    def get(self, index: Index, out: NDArray[Any]) -> None:
        with self._on_stream(), torch.inference_mode():
            part = self._carrier()[index]
            _wrap(out, part).copy_(part)

    def put(self, index: Index, values: NDArray[Any]) -> None:
        with self._on_stream(), torch.inference_mode():
            part = self._carrier()[index]
            source = _wrap(np.require(values, requirements=["C", "A", "W"]), part)
            # torch reuses the pinned block once its copy is done, and meanwhile the next is read.
            part.copy_(source.pin_memory() if part.is_cuda else source, non_blocking=part.is_cuda)

    def pinner(self) -> Pinner | None:
        return cuda.CudaPinner(self.tensor.device) if self.tensor.is_cuda else None

    def _carrier(self) -> torch.Tensor:
        tensor = self.tensor.detach()
        return tensor if tensor.is_conj() or tensor.is_neg() else tensor.view(_CARRIERS[tensor.itemsize])

    def _on_stream(self) -> AbstractContextManager[Any]:
        if self.stream is not None:
            return cuda.on_stream(self.stream)
        return nullcontext() if self.tensor.is_cpu else _one_thread


def _address(tensor: torch.Tensor) -> int:
    """Where its values lie in host memory in row-major order; 0 if they do not."""
    plain = tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    return tensor.data_ptr() if plain else 0


def settle(tensor: torch.Tensor) -> None:
    """Wait for the copies of a restore, so that any stream may use the tensor."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()


def _wrap(array: NDArray[Any], like: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(like.dtype).view(like.shape)


def is_dtensor(obj: Any) -> bool:
    # Importing it takes a second.
    return isinstance(obj, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def alias(tensor: Any) -> Hashable:
    """Equal for tensors that are the same view of the same memory."""
    if type(tensor) is not torch.Tensor and is_dtensor(tensor):
        return alias(tensor._local_tensor), tensor.shape, tensor.placements
    if address := _address(tensor):
        return address, _NAMES.get(tensor.dtype), tuple(tensor.shape)
    view = (tensor.storage_offset(), tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return tensor.untyped_storage()._cdata, tensor.dtype, tensor.shape, view


class Tensor(Array):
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
        # XLA would compile a program for each slice, so its tensors move whole.
        return [TensorView(self.obj.detach().cpu() if self.obj.is_xla else self.obj)]

    @property
    def is_ordinary(self) -> bool:
        return type(self.obj) is torch.Tensor and not (self.obj.requires_grad and self.obj.is_leaf)

    def reshaped(self, dtype: str, shape: Shape) -> Array | None:
        return (
            _Reshaped(self.obj, dtype, shape)
            if dtype in DTYPES and not is_dtensor(self.obj) and not self.obj.is_meta
            else None
        )

    def widens(self, saved: ArrayInfo) -> bool:
        return (saved.origin, saved.dtype, self.dtype) == ("torchax", "int32", "int64")

    def like(self, dtype: str, shape: Shape) -> Array:
        device = None if self.obj.is_meta else self.obj.device
        return (
            _Copy(dtype, shape, device, self.obj)
            if (dtype, shape) == (self.dtype, self.shape)
            else new(dtype, shape, device)
        )

    def open(self, saved: ArrayInfo, device: Any) -> Sequence[ShardView]:
        tensor = self.obj
        if tensor.is_meta:
            tensor = self._values = torch.empty_like(tensor, device=device or "cpu", requires_grad=False)
        elif tensor.is_xla:
            tensor = self._values = torch.empty(self.shape, dtype=tensor.dtype, device="cpu")
        elif repeats := self.repeats:
            slice_ = tuple(range(1 if axis in repeats else size) for axis, size in enumerate(self.shape))
            return [TensorView(tensor.detach()[tuple(slice(len(axis)) for axis in slice_)], slice_)]
        return [TensorView(tensor)]

    def close(self, filled: Array) -> Any:
        tensor = self.obj
        if tensor.is_meta:
            assert isinstance(filled, Tensor)
            settle(filled._values)
            # Swapped, so that optimizers and tied modules go on holding the same object.
            if is_dtensor(tensor):
                real = filled._values.detach().requires_grad_(tensor.requires_grad)
            else:
                real = torch.Tensor._make_subclass(type(tensor), filled._values, tensor.requires_grad)
            real.__dict__.update(tensor.__dict__)
            torch.utils.swap_tensors(tensor, real)
        elif tensor.is_xla:
            assert isinstance(filled, Tensor)
            with torch.no_grad():
                tensor.copy_(filled._values)
        else:
            settle(tensor)
            # The bytes went in behind autograd's back.
            torch.autograd.graph.increment_version(tensor)
        return tensor


class _Dense(Tensor):
    """A tensor with an `_address`, as most are. Each question to torch is slow, and this one has been answered."""

    __slots__ = ()

    alias: tuple[int, str, Shape]
    origin, order, abstract, in_place, repeats = "torch:cpu", (), False, True, ()

    def __init__(self, tensor: torch.Tensor, dtype: str, address: int) -> None:
        self.obj, self.dtype, self.shape = tensor, dtype, tuple(tensor.shape)
        self.alias = address, dtype, self.shape

    def sources(self) -> Sequence[ShardView]:
        # Asked again, since the `state_dict` of an object that was walked later may have moved it.
        address = self.obj.data_ptr()
        return [TensorView(self.obj, None, address if address == self.alias[0] else 0)]

    def open(self, saved: ArrayInfo, device: Any) -> Sequence[ShardView]:
        return self.sources()

    def close(self, filled: Array) -> Any:
        torch._C._increment_version((self.obj,))
        return self.obj


class _New(Array):
    __slots__ = ("_device", "_strides_of")

    def __init__(self, dtype: str, shape: Shape, device: Any, strides_of: torch.Tensor | None) -> None:
        self.obj, self.dtype, self.shape, self.alias = None, dtype, shape, None
        self._device, self._strides_of = device, strides_of

    def open(self, saved: ArrayInfo, device: Any) -> Sequence[ShardView]:
        dtype, device = DTYPES[self.dtype], self._device or device or "cpu"
        self._device = device
        device = "cpu" if torch.device(device).type == "xla" else device
        with torch.inference_mode(False):
            # A product with a transposed matrix adds in another order. The parameter decides a kernel's memory format.
            if (order := saved_order(saved)) and (self._strides_of is None or len(order) == 2):
                self.obj = torch.empty_permuted(self.shape, order, dtype=dtype, device=device)
            elif self._strides_of is None or self._strides_of.device.type == "xla":
                self.obj = torch.empty(self.shape, dtype=dtype, device=device)
            else:
                self.obj = torch.empty_like(self._strides_of, dtype=dtype, device=device, requires_grad=False)
        return [TensorView(self.obj)]

    def close(self, filled: Array) -> Any:
        settle(self.obj)
        return self.obj.to(self._device)


class _Reshaped(_New):
    """New memory for a tensor that others go on holding."""

    __slots__ = ("_held",)

    def __init__(self, tensor: torch.Tensor, dtype: str, shape: Shape) -> None:
        super().__init__(dtype, shape, tensor.device, None)
        self._held = tensor

    def close(self, filled: Array) -> Any:
        self._held.data = super().close(filled)
        return self._held


class _Copy(_New):
    """Its owner may put it in the original's place, so it is of the same kind."""

    __slots__ = ()

    def close(self, filled: Array) -> Any:
        original = self._strides_of
        assert original is not None
        if isinstance(original, torch.nn.Parameter):
            return torch.nn.Parameter(super().close(filled), original.requires_grad)
        return super().close(filled).requires_grad_(original.requires_grad)


def new(dtype: str, shape: Shape, device: Any, strides_of: torch.Tensor | None = None) -> Array:
    """A tensor that is yet to be made; with no `device`, on the one that the load was given."""
    if dtype not in DTYPES:
        return numpy_arrays.blank(ArrayInfo(dtype, shape, "numpy"))
    return _New(dtype, shape, device, strides_of)


def saved_order(saved: ArrayInfo) -> tuple[int, ...]:
    listed = saved.origin.partition(";")[2].split(",")
    return tuple(map(int, listed)) if sorted(listed) == sorted(map(str, range(len(saved.shape)))) else ()


def blank(saved: ArrayInfo) -> Array:
    kind, accelerator = saved.origin.removeprefix("torch:").partition(";")[0], torch.accelerator.current_accelerator()
    present = accelerator is not None and accelerator.type == kind and torch.accelerator.is_available()
    present = present or (kind == "xla" and "torch_xla" in sys.modules)
    return new(saved.dtype, saved.shape, kind if present else "cpu")


def tensor_node(walker: Walker, tensor: torch.Tensor, name: str) -> Tensor:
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
    address = _address(tensor)
    return _Dense(tensor, dtype, address) if address else Tensor(tensor, dtype)


class Lazy(Array):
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
