"""DTensors, as FSDP2 and tensor parallelism make them: each process sees its own shard. Nothing here communicates."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from midrun._array import slices
from midrun._array.info import ArrayInfo
from midrun._array.slices import Shape, Slice
from midrun._array.views import ShardView
from midrun._io.snapshot import Replication
from midrun._state.adapters.torch import tensor
from midrun._state.adapters.torch.tensor import DTYPES, Tensor, TensorView
from midrun._state.nodes import Array, Node
from midrun._state.walk import Unsupported, Walker


def shard_node(walker: Walker, obj: DTensor, name: str) -> Node:
    if any(placement.is_partial() for placement in obj.placements):
        raise Unsupported(
            "is a DTensor with a pending reduction; redistribute it, or for a gradient call zero_grad() before the save"
        )
    local = tensor.tensor_node(walker, obj._local_tensor, name)
    return Sharded(obj, local.dtype)


class Sharded(Tensor):
    __slots__ = ("_slice",)

    def __init__(self, obj: DTensor, dtype: str) -> None:
        self.obj, self.dtype, self.shape = obj, dtype, tuple(obj.shape)
        self.alias = tensor.alias(obj)
        self._slice = _local_slice(self.shape, obj.device_mesh, obj.placements)
        if self._slice is not None and slices.extent(self._slice) != tuple(obj._local_tensor.shape):
            raise Unsupported(
                f"is a DTensor whose shard has shape {list(obj._local_tensor.shape)}, where its placements give "
                f"{list(slices.extent(self._slice))}; shard it as torch.chunk would"
            )

    @property
    def repeats(self) -> tuple[int, ...]:
        return ()

    @property
    def replication(self) -> Replication:
        mesh = self.obj.device_mesh
        copied = any(p.is_replicate() and mesh.size(axis) > 1 for axis, p in enumerate(self.obj.placements))
        # Other meshes of the same shape may hold it too.
        return (
            "replicated" if copied or mesh.size() < torch.distributed.get_world_size() or 0 in self.shape else "sharded"
        )

    def sources(self) -> Sequence[ShardView]:
        if self.obj.is_meta:
            return super().sources()
        if 0 in self.shape:
            return [TensorView(torch.empty(self.shape, dtype=self.obj.dtype))]
        return self._views(self.obj)

    def like(self, dtype: str, shape: Shape) -> Array:
        return beside(self.obj, dtype, shape)

    def open(self, saved: ArrayInfo, device: Any) -> Sequence[ShardView]:
        if not self.obj.is_meta:
            return self._views(self.obj)
        self._values = _empty(self.obj, self.obj.dtype, self.shape)
        return self._views(self._values)

    def _views(self, obj: Any) -> Sequence[ShardView]:
        return [] if self._slice is None else [TensorView(obj._local_tensor, self._slice)]


class _Beside(Array):
    __slots__ = ("_model",)

    def __init__(self, model: DTensor, dtype: str, shape: Shape) -> None:
        self.obj, self.dtype, self.shape, self.alias, self._model = None, dtype, shape, None, model

    def open(self, saved: ArrayInfo, device: Any) -> Sequence[ShardView]:
        self.obj = _empty(self._model, DTYPES[self.dtype], self.shape)
        return Sharded(self.obj, self.dtype).open(saved, device)

    def close(self, filled: Array) -> Any:
        tensor.settle(self.obj)
        return self.obj


def beside(model: DTensor, dtype: str, shape: Shape) -> Array:
    """A DTensor that is yet to be made on `model`'s mesh: sharded like it if of its shape, and else replicated."""
    return _Beside(model, dtype, shape) if dtype in DTYPES else tensor.new(dtype, shape, None)


def _empty(model: DTensor, dtype: torch.dtype, shape: Shape) -> DTensor:
    mesh, local = model.device_mesh, model._local_tensor
    device = mesh.device_type if local.is_meta else local.device
    placements: Sequence[Any]
    with torch.inference_mode(False), torch.no_grad():
        if shape == tuple(model.shape):
            placements, stride = model.placements, model.stride()
            local = torch.empty_like(local, dtype=dtype, device=device, requires_grad=False)
        else:
            placements, local = [Replicate()] * mesh.ndim, torch.empty(shape, dtype=dtype, device=device)
            stride = local.stride()
        return DTensor.from_local(local, mesh, placements, run_check=False, shape=torch.Size(shape), stride=stride)


def _local_slice(shape: Shape, mesh: Any, placements: tuple[Any, ...]) -> Slice | None:
    """None if this process holds nothing."""
    coordinate = mesh.get_coordinate()
    return None if coordinate is None else _slice(shape, tuple(mesh.shape), tuple(coordinate), tuple(placements))


@lru_cache(4096)
def _slice(shape: Shape, mesh: Shape, coordinate: tuple[int, ...], placements: tuple[Any, ...]) -> Slice | None:
    held = {axis: [range(size)] for axis, size in enumerate(shape)}
    for count, position, placement in zip(mesh, coordinate, placements, strict=True):
        if placement.is_replicate():
            continue
        if not hasattr(placement, "dim"):
            raise Unsupported(f"is a DTensor with the placement {placement}; redistribute it to Shard or Replicate")
        # FSDP shards what tensor parallelism has sharded before it, though it comes first in the mesh.
        factor, runs = int(getattr(placement, "split_factor", 1)), held[placement.dim]
        held[placement.dim] = [run for n in range(factor) for run in _chunk(_chunk(runs, factor, n), count, position)]
    if not all(map(any, held.values())):
        return None
    slice_ = tuple(range(runs[0].start, runs[-1].stop) for runs in held.values())
    if slices.extent(slice_) != tuple(sum(map(len, runs)) for runs in held.values()):
        raise Unsupported("is a DTensor whose shard is not one block of it; redistribute it to Shard or Replicate")
    return slice_


def _chunk(runs: list[range], count: int, position: int) -> list[range]:
    """`torch.chunk` on the positions that these runs hold."""
    size = -(-sum(map(len, runs)) // count)
    start, stop, result = position * size, (position + 1) * size, []
    for run in runs:
        result.append(run[max(start, 0) : max(stop, 0)])
        start, stop = start - len(run), stop - len(run)
    return [run for run in result if run]
