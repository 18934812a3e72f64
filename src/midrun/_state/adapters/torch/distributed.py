"""DTensors, as FSDP2 and tensor parallelism make them. Each process saves and fills its own shard.

Only `gathered` communicates. A shard's slice of the whole tensor is worked out from the mesh and the placements. It
must be one block of the tensor, cut as `torch.chunk` would, and any other layout is refused.
"""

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
from midrun._state.adapters.torch import compat, tensor
from midrun._state.adapters.torch.tensor import DTYPES, TensorNode
from midrun._state.adapters.torch.view import TensorView
from midrun._state.nodes import Array, Node
from midrun._state.walk import Unsupported, Walker


def shard_node(walker: Walker, obj: DTensor, name: str) -> Node:
    if any(placement.is_partial() for placement in obj.placements):
        raise Unsupported(
            "is a DTensor with a pending reduction; redistribute it, or for a gradient call zero_grad() before the save"
        )
    local = tensor.tensor_node(walker, compat.local_shard(obj), name)
    return DTensorNode(obj, local.dtype)


class DTensorNode(TensorNode):
    __slots__ = ("_slice",)

    def __init__(self, obj: DTensor, dtype: str) -> None:
        self.obj, self.dtype, self.shape = obj, dtype, tuple(obj.shape)
        self.alias = tensor.alias(obj)
        self._slice = _local_slice(self.shape, obj.device_mesh, obj.placements)
        if self._slice is not None and slices.extent(self._slice) != tuple(compat.local_shard(obj).shape):
            raise Unsupported(
                f"is a DTensor whose shard has shape {list(compat.local_shard(obj).shape)}, where its placements give "
                f"{list(slices.extent(self._slice))}; shard it as torch.chunk would"
            )

    @property
    def repeats(self) -> tuple[int, ...]:
        return ()

    @property
    def replication(self) -> Replication:
        mesh = self.obj.device_mesh
        copied = any(p.is_replicate() and mesh.size(axis) > 1 for axis, p in enumerate(self.obj.placements))
        # If the mesh is smaller than the job, other meshes of the same shape may hold copies.
        return (
            "replicated" if copied or mesh.size() < torch.distributed.get_world_size() or 0 in self.shape else "sharded"
        )

    def sources(self) -> Sequence[ShardView]:
        if self.obj.is_meta:
            return super().sources()
        if 0 in self.shape:
            return [TensorView(torch.empty(self.shape, dtype=self.obj.dtype))]
        return self._views(self.obj)

    def gathered(self, *, is_ours: bool) -> Sequence[ShardView]:
        whole = self.obj.detach().full_tensor()
        return [TensorView(whole.cpu())] if is_ours else []

    def like(self, dtype: str, shape: Shape) -> Array:
        return new_like(self.obj, dtype, shape)

    def open(self, saved: ArrayInfo, device: Any) -> Sequence[ShardView]:
        if not self.obj.is_meta:
            return self._views(self.obj)
        self._values = _empty(self.obj, self.obj.dtype, self.shape)
        return self._views(self._values)

    def _views(self, obj: Any) -> Sequence[ShardView]:
        return [] if self._slice is None else [TensorView(compat.local_shard(obj), self._slice)]


class _NewDTensor(Array):
    __slots__ = ("_template",)

    def __init__(self, template: DTensor, dtype: str, shape: Shape) -> None:
        self.obj, self.dtype, self.shape, self.alias, self._template = None, dtype, shape, None, template

    def open(self, saved: ArrayInfo, device: Any) -> Sequence[ShardView]:
        self.obj = _empty(self._template, DTYPES[self.dtype], self.shape)
        return DTensorNode(self.obj, self.dtype).open(saved, device)

    def close(self, filled: Array) -> Any:
        tensor.wait_for_copies(self.obj)
        return self.obj


def new_like(template: DTensor, dtype: str, shape: Shape) -> Array:
    """A target for a new DTensor on `template`'s mesh. It is sharded alike if it has that shape, else replicated."""
    return _NewDTensor(template, dtype, shape) if dtype in DTYPES else tensor.new(dtype, shape, None)


def _empty(template: DTensor, dtype: torch.dtype, shape: Shape) -> DTensor:
    mesh, local = template.device_mesh, compat.local_shard(template)
    device = mesh.device_type if local.is_meta else local.device
    placements: Sequence[Any]
    with torch.inference_mode(False), torch.no_grad():
        if shape == tuple(template.shape):
            placements, stride = template.placements, template.stride()
            local = torch.empty_like(local, dtype=dtype, device=device, requires_grad=False)
        else:
            placements, local = [Replicate()] * mesh.ndim, torch.empty(shape, dtype=dtype, device=device)
            stride = local.stride()
        return DTensor.from_local(local, mesh, placements, run_check=False, shape=torch.Size(shape), stride=stride)


def _local_slice(shape: Shape, mesh: Any, placements: tuple[Any, ...]) -> Slice | None:
    """This process's slice of the whole tensor. None if it has no local shard."""
    coordinate = mesh.get_coordinate()
    return None if coordinate is None else _slice_at(shape, tuple(mesh.shape), tuple(coordinate), tuple(placements))


@lru_cache(4096)
def _slice_at(shape: Shape, mesh: Shape, coordinate: tuple[int, ...], placements: tuple[Any, ...]) -> Slice | None:
    by_axis = {axis: [range(size)] for axis, size in enumerate(shape)}
    for count, position, placement in zip(mesh, coordinate, placements, strict=True):
        if placement.is_replicate():
            continue
        if not hasattr(placement, "dim"):
            raise Unsupported(f"is a DTensor with the placement {placement}; redistribute it to Shard or Replicate")
        # FSDP comes first in the mesh, but shards what tensor parallelism has already sharded. Its placement then has
        # a `split_factor`, and this rank holds a chunk of each of that many pieces.
        factor, ranges = int(getattr(placement, "split_factor", 1)), by_axis[placement.dim]
        by_axis[placement.dim] = [
            part for n in range(factor) for part in _chunk(_chunk(ranges, factor, n), count, position)
        ]
    if not all(map(any, by_axis.values())):
        return None
    slice_ = tuple(range(ranges[0].start, ranges[-1].stop) for ranges in by_axis.values())
    if slices.extent(slice_) != tuple(sum(map(len, ranges)) for ranges in by_axis.values()):
        raise Unsupported("is a DTensor whose shard is not one block of it; redistribute it to Shard or Replicate")
    return slice_


def _chunk(ranges: list[range], count: int, position: int) -> list[range]:
    """Like `torch.chunk(indices, count)[position]`, where the indices are these ranges, one after another."""
    size = -(-sum(map(len, ranges)) // count)
    start, stop, result = position * size, (position + 1) * size, []
    for part in ranges:
        result.append(part[max(start, 0) : max(stop, 0)])
        start, stop = start - len(part), stop - len(part)
    return [part for part in result if part]
