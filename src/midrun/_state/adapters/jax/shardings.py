"""The shardings that arrays were saved with.

`jit` chooses the sharding of each result that the user has left open, and the next step is compiled for that. So a
resume on the same mesh must bring those back, or it would run another program, which adds in another order.
"""

import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from midrun._introspect.private import private


def describe(shardings: dict[Any, list[str]], *, began_on_mesh: bool) -> dict[str, Any]:
    """As plain values, from the names of the arrays that have each."""
    meshes: dict[Any, int] = {}
    arrays = [
        [meshes.setdefault(sharding.mesh, len(meshes)), list(sharding.spec), sharding.memory_kind, listed]
        for sharding, listed in shardings.items()
    ]
    described = [[_axes(mesh), [int(device.id) for device in mesh.devices.flat]] for mesh in meshes]
    return {"meshes": described, "arrays": arrays, "began_on_mesh": began_on_mesh}


def recover(saved: dict[str, Any], present: Iterable[Any]) -> dict[str, Any]:
    """By name, the saved shardings that are on a mesh like one of the target's, which are among the `present`."""
    meshes = [each for each in (*(sharding.mesh for sharding in present), mesh_in_force()) if not each.empty]
    found = [next((mesh for mesh in meshes if _axes(mesh) == axes), None) for axes, _ in saved["meshes"]]
    if not meshes and not saved["began_on_mesh"]:  # only the data was sharded, and jit spread the rest
        found = [_rebuild(axes, ids) for axes, ids in saved["meshes"]]
    shardings: dict[str, Any] = {}
    for number, spec, memory_kind, listed in saved["arrays"]:
        if (mesh := found[number]) is not None:
            kinds = (
                {memory.kind for memory in mesh.local_devices[0].addressable_memories()} if mesh.local_devices else ()
            )
            sharding = NamedSharding(
                mesh, PartitionSpec(*spec), memory_kind=memory_kind if memory_kind in kinds else None
            )
            shardings |= dict.fromkeys(listed, sharding)
    return shardings


def _axes(mesh: Any) -> list[list[Any]]:
    return [
        [name, int(size), kind.name]
        for name, size, kind in zip(mesh.axis_names, mesh.axis_sizes, mesh.axis_types, strict=True)
    ]


def _rebuild(axes: list[list[Any]], ids: list[int]) -> Any:
    devices = {device.id: device for device in jax.devices()}
    names, sizes, kinds = zip(*axes, strict=True)
    if not devices.keys() >= set(ids) or math.prod(sizes) != len(ids):
        return None
    return Mesh(np.reshape([devices[each] for each in ids], sizes), names, tuple(AxisType[kind] for kind in kinds))


def mesh_in_force() -> Any:
    """`get_mesh` is public from JAX 0.8.1 on."""
    return (getattr(jax.sharding, "get_mesh", None) or private("jax", "jax._src.mesh", "get_concrete_mesh"))()
