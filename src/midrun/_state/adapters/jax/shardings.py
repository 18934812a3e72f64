"""Saving the shardings of arrays, and bringing them back at a resume. This module is the adapter's `Shardings`.

`jit` chooses the sharding of each result that the user has left open, and compiles the next step for that choice. A
restarted script builds its state with the shardings of the first step. Left like that, it would run another program,
which adds in another order. So a resume on the same mesh gives each array the sharding that it was saved with. On
another mesh the target's sharding stands.
"""

import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from midrun._state.adapters.jax.compat import current_mesh


def describe(shardings: dict[Any, list[str]], *, began_on_mesh: bool) -> dict[str, Any]:
    """Encode shardings as plain values. `shardings` has the names of the arrays for each."""
    meshes: dict[Any, int] = {}
    arrays = [
        [meshes.setdefault(sharding.mesh, len(meshes)), list(sharding.spec), sharding.memory_kind, array_names]
        for sharding, array_names in shardings.items()
    ]
    described = [[_axes(mesh), [int(device.id) for device in mesh.devices.flat]] for mesh in meshes]
    return {"meshes": described, "arrays": arrays, "began_on_mesh": began_on_mesh}


def recover(saved: dict[str, Any], present: Iterable[Any]) -> dict[str, Any]:
    """By array name, the saved shardings whose mesh has the same axes as the current mesh or a `present` sharding's."""
    meshes = [each for each in (*(sharding.mesh for sharding in present), current_mesh()) if not each.empty]
    found = [next((mesh for mesh in meshes if _axes(mesh) == axes), None) for axes, _ in saved["meshes"]]
    if not meshes and not saved["began_on_mesh"]:  # the script shards only its data, and jit has sharded the state
        found = [_rebuild(axes, ids) for axes, ids in saved["meshes"]]
    shardings: dict[str, Any] = {}
    for number, spec, memory_kind, array_names in saved["arrays"]:
        if (mesh := found[number]) is not None:
            kinds = (
                {memory.kind for memory in mesh.local_devices[0].addressable_memories()} if mesh.local_devices else ()
            )
            sharding = NamedSharding(
                mesh, PartitionSpec(*spec), memory_kind=memory_kind if memory_kind in kinds else None
            )
            shardings |= dict.fromkeys(array_names, sharding)
    return shardings


def _axes(mesh: Any) -> list[list[Any]]:
    return [
        [name, int(size), kind.name]
        for name, size, kind in zip(mesh.axis_names, mesh.axis_sizes, mesh.axis_types, strict=True)
    ]


def _rebuild(axes: list[list[Any]], ids: list[int]) -> Any:
    """The saved mesh, or None if its devices are not all here."""
    devices = {device.id: device for device in jax.devices()}
    names, sizes, kinds = zip(*axes, strict=True)
    if not devices.keys() >= set(ids) or math.prod(sizes) != len(ids):
        return None
    return Mesh(np.reshape([devices[each] for each in ids], sizes), names, tuple(AxisType[kind] for kind in kinds))
