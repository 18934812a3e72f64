"""Copying bytes out of a tensor and into it.

A contiguous CPU tensor exposes its memory as `raw`, so it is written and read with no call into torch. Any other is
copied slice by slice with torch's kernels, on CUDA on the stream that was current when the view was made.
"""

import ctypes
import sys
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from midrun._array.slices import Index, Slice
from midrun._array.views import Pinner, ShardView
from midrun._state.adapters.torch import cuda

# Values are copied as integers of the same size, because the rarer dtypes have no copy kernel.
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
# The whole address space, from which a tensor's bytes are sliced. `.numpy()` is no substitute: it supports few dtypes,
# and the tensor could never be resized afterwards.
_MEMORY = memoryview((ctypes.c_ubyte * sys.maxsize).from_address(0)).cast("B")
_accelerator_lock = threading.Lock()  # for all but CUDA: MPS aborts when two threads use it


class TensorView(ShardView):
    __slots__ = ("stream", "tensor")

    def __init__(self, tensor: torch.Tensor, slice_: Slice | None = None, address: int = 0) -> None:
        """`address` is the tensor's `host_address`, if that is known."""
        self.tensor, self.slice, self.raw = tensor, slice_, None
        self.stream: Any = None
        if address := address or host_address(tensor):
            self.raw = _MEMORY[address : address + tensor.nbytes]
        elif not tensor.is_cpu:
            # The copies run on other threads, and must wait for the work that this thread has queued.
            if tensor.is_cuda:
                self.stream = torch.cuda.current_stream(tensor.device)
            elif (device := torch.accelerator.current_accelerator()) and device.type == tensor.device.type:
                torch.accelerator.synchronize(tensor.device)

    def get(self, index: Index, out: NDArray[Any]) -> None:
        with self._on_stream(), torch.inference_mode():
            part = self._as_integers()[index]
            _wrap(out, part).copy_(part)

    def put(self, index: Index, values: NDArray[Any]) -> None:
        with self._on_stream(), torch.inference_mode():
            part = self._as_integers()[index]
            source = _wrap(np.require(values, requirements=["C", "A", "W"]), part)
            # Copy through pinned memory without waiting, so that the next chunk is read meanwhile. torch reuses the
            # pinned block only once the copy is done.
            part.copy_(source.pin_memory() if part.is_cuda else source, non_blocking=part.is_cuda)

    def pinner(self) -> Pinner | None:
        return cuda.CudaPinner(self.tensor.device) if self.tensor.is_cuda else None

    def _as_integers(self) -> torch.Tensor:
        tensor = self.tensor.detach()
        return tensor if tensor.is_conj() or tensor.is_neg() else tensor.view(_INTEGER_OF_SIZE[tensor.itemsize])

    def _on_stream(self) -> AbstractContextManager[Any]:
        if self.stream is not None:
            return cuda.on_stream(self.stream)
        return nullcontext() if self.tensor.is_cpu else _accelerator_lock


def host_address(tensor: torch.Tensor) -> int:
    """The tensor's address, if its values lie in host memory in row-major order. Otherwise 0."""
    plain = tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    return tensor.data_ptr() if plain else 0


def _wrap(array: NDArray[Any], like: torch.Tensor) -> torch.Tensor:
    """A tensor over the array's memory, with the dtype and shape of `like`."""
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(like.dtype).view(like.shape)
