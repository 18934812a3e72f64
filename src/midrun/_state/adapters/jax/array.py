"""JAX arrays as leaves of a state.

A save reads each distinct shard that this process has. JAX arrays are immutable, so a restore cannot fill the target.
It reads the slices that the target's sharding gives this process into host buffers, and builds a new array from them.
The target may be a `ShapeDtypeStruct`, or an array that has been donated.

The `origin` records what the dtype and shape leave out: whether the array is weakly typed, or the implementation of a
random key.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from midrun._array import dtypes, memory, slices
from midrun._array.info import ArrayInfo
from midrun._array.slices import Index, Shape, Slice
from midrun._array.views import NumpyView, ShardView
from midrun._io.snapshot import Replication
from midrun._state import numpy_arrays
from midrun._state.adapters.jax.compat import current_mesh
from midrun._state.adapters.jax.device import DeviceView
from midrun._state.nodes import AFRESH, Array, Node, PerRankLeaf
from midrun._state.walk import Unsupported, Walker

_KEY = "jax:key:"
_WEAK = "jax:weak"


def array_node(walker: Walker, obj: Any, name: str) -> Node:
    return jax_array(obj)


def jax_array(obj: Any) -> "JaxArray":
    dtype = obj.dtype
    if isinstance(dtype, np.dtype):
        if isinstance(obj, jax.ShapeDtypeStruct):
            dtype = jax.dtypes.canonicalize_dtype(dtype) if dtype.itemsize > 4 else dtype
        if (stored := dtypes.from_numpy(dtype)) is not None:
            return JaxArray(obj, stored, obj.shape)
    elif jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        impl, words = _key_layout(dtype)
        return JaxArray(obj, "uint32", (*obj.shape, *words), impl)
    raise Unsupported(f"has dtype {dtype}, which has no bytes to save; leave it out")


@cache
def _key_layout(dtype: Any) -> tuple[Any, Shape]:
    """The implementation of a key dtype, and the shape of one key's data."""
    found = []

    def look(key: jax.Array) -> jax.Array:
        found.append(jax.random.key_impl(key))
        return jax.random.key_data(key)

    words = jax.eval_shape(look, jax.ShapeDtypeStruct((), dtype)).shape
    return found[0], words


class JaxArray(Array):
    """A typed random key, of the implementation `impl`, is saved as its uint32 data. `obj` is None for a new array."""

    _buffers: dict[Slice | None, NDArray[Any]]

    __slots__ = ("_buffers", "_fold_in", "_format", "_impl", "_placement", "_saved_sharding", "_weak")

    def __init__(self, obj: Any, dtype: str, shape: Shape, impl: Any = None) -> None:
        self.obj, self.dtype, self.shape, self._impl = obj, dtype, shape, impl
        self.alias = None if obj is None else id(obj)
        self._fold_in: int | None = None  # after a world-size change, this makes each rank's keys differ
        self._saved_sharding: Any = None

    @property
    def origin(self) -> str:
        return f"{_KEY}{self._impl}" if self._impl else _WEAK if self.obj.weak_type else "jax"

    @property
    def abstract(self) -> bool:
        return not isinstance(self.obj, jax.Array) or self.obj.is_deleted()

    @property
    def replication(self) -> Replication:
        sharding = self.obj.sharding
        if sharding is None or _is_all_here(sharding):
            return "local"
        shards = math.prod(self.obj.shape) // max(1, math.prod(sharding.shard_shape(self.obj.shape)))
        everywhere = len(sharding.device_set) == jax.device_count()
        return "sharded" if everywhere and shards == len(sharding.device_set) else "replicated"

    def sources(self) -> Sequence[ShardView]:
        if isinstance(self.obj, jax.ShapeDtypeStruct):
            raise Unsupported("is a ShapeDtypeStruct, and has no values; save the real array")
        if self.obj.is_deleted():
            raise Unsupported("was donated or deleted; save the state that the step returned")
        array = jax.random.key_data(self.obj) if self._impl else self.obj
        if isinstance(sharding := array.sharding, jax.sharding.SingleDeviceSharding) and _is_all_here(sharding):
            return [_view_of(array, None)]
        if not array.size:
            return [NumpyView(np.empty(self.shape, array.dtype))]
        shards = {_slice(shard.index, self.shape): shard for shard in reversed(array.addressable_shards)}
        return [_view_of(shard.data, slice_) for slice_, shard in reversed(shards.items())]

    @property
    def is_rng(self) -> bool:
        return bool(self._impl) and not self.abstract and self.replication == "local"

    def on_world_size_change(self, leaf: PerRankLeaf) -> str | None:
        if not self._impl or not isinstance(self.obj, jax.Array):
            return None
        self._fold_in = leaf.seed() & 0xFFFFFFFF
        return AFRESH

    def objection(self, saved: ArrayInfo) -> str | None:
        if self._impl and saved.origin.startswith(_KEY) and saved.origin != self.origin:
            return f"saved a {saved.origin.removeprefix(_KEY)} key, target a {self._impl} key"
        return None

    def narrows(self, dtype: str) -> bool:
        return bool(dtypes.category(dtype)) and jax.dtypes.canonicalize_dtype(dtypes.to_numpy(dtype)).name == self.dtype

    def like(self, dtype: str, shape: Shape) -> Array:
        return self if (dtype, shape) == (self.dtype, self.shape) else blank(ArrayInfo(dtype, shape, "jax"))

    def reshaped(self, dtype: str, shape: Shape) -> Array | None:
        return None if self._impl else self.like(dtype, shape)

    def sharding(self) -> Any:
        sharding = getattr(self.obj, "sharding", None)
        return (
            sharding
            if isinstance(sharding, jax.sharding.NamedSharding) and isinstance(sharding.mesh, jax.sharding.Mesh)
            else None
        )

    def take_sharding(self, saved: Any) -> None:
        """Use the saved sharding, unless the script has committed the target to another mesh or to one device."""
        wanted = _placement_of(self.obj, None)
        if not isinstance(wanted, jax.sharding.Sharding) or getattr(wanted, "mesh", None) == saved.mesh:
            self._saved_sharding = saved

    def open(self, saved: ArrayInfo, device: Any) -> Sequence[ShardView]:
        # Weak types promote differently, so they are part of an exact resume.
        from_jax = saved.origin.startswith("jax") or saved.origin == "number"
        self._weak = saved.origin in (_WEAK, "number") if from_jax else getattr(self.obj, "weak_type", False)
        self._weak = self._weak and not self._impl and dtypes.category(self.dtype) != "bool"
        self._placement = self._saved_sharding or _placement_of(self.obj, device)
        self._format = self.obj.format if self.obj is not None and not self._impl and len(self.shape) > 1 else None
        self._buffers, views = {}, []
        for slice_ in self._local_slices(self._placement):
            self._buffers[slice_] = _buffer(self.shape if slice_ is None else slices.extent(slice_), self.dtype)
            views.append(NumpyView(self._buffers[slice_], slice_))
        return views

    def wanted(self, device: Any) -> Sequence[Slice | None]:
        return self._local_slices(self._saved_sharding or _placement_of(self.obj, device))

    def _local_slices(self, placement: Any) -> Sequence[Slice | None]:
        """The distinct slices that this process holds. None stands for the whole array."""
        if isinstance(placement, jax.sharding.Sharding) and not placement.is_fully_replicated:
            return list({_slice(i, self.shape) for i in placement.addressable_devices_indices_map(self.shape).values()})
        return [None]

    def close(self, filled: Array) -> Any:
        # On the CPU the array takes ownership of these buffers, so they must never be used again.
        buffers, self._buffers = self._buffers, {}
        if isinstance(self._placement, jax.sharding.Sharding):
            array = jax.make_array_from_callback(
                self.shape,
                self._placement,
                lambda index: buffers[None if None in buffers else _slice(index, self.shape)],
                # Only where no buffer shows it, since checking it takes as long as the transfer of a small array.
                None if self._placement.addressable_devices else dtypes.to_numpy(self.dtype),
            )
        else:
            [buffer] = buffers.values()
            if self._placement is None:
                array = jax.device_put(buffer)
            else:
                with jax.default_device(self._placement):
                    array = jax.device_put(buffer)
        if self._impl:
            keys = jax.random.wrap_key_data(array, impl=self._impl)
            if self._fold_in is None:
                return keys
            return jax.vmap(lambda key: jax.random.fold_in(key, self._fold_in))(keys.reshape(-1)).reshape(keys.shape)
        if self._weak:
            primitive = jax.lax.convert_element_type_p
            array = primitive.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)
        # A layout suits the shape of a shard, so with another sharding it is left to JAX.
        if (wanted := self._format) is not None and wanted.layout not in (None, array.format.layout):
            return jax.device_put(array, wanted) if wanted.sharding == array.sharding else array
        return array


def blank(saved: ArrayInfo) -> Array:
    if not dtypes.category(saved.dtype):
        return numpy_arrays.blank(saved)
    impl = saved.origin.removeprefix(_KEY) if saved.origin.startswith(_KEY) else None
    return JaxArray(None, jax.dtypes.canonicalize_dtype(dtypes.to_numpy(saved.dtype)).name, saved.shape, impl)


def _placement_of(target: Any, device: Any) -> Any:
    """Where a restored array goes: a sharding to commit it to; or a device or None, to leave it uncommitted."""
    sharding = getattr(target, "sharding", None)
    if isinstance(sharding, jax.sharding.NamedSharding) and isinstance(sharding.mesh, jax.sharding.AbstractMesh):
        # A result of `eval_shape` has a mesh with axes but no devices. Take those of the current mesh.
        mesh = current_mesh()
        sharding = None if mesh.empty or sharding.mesh.empty else jax.sharding.NamedSharding(mesh, sharding.spec)
    if sharding is None:
        if isinstance(device, str):
            platform, _, number = device.partition(":")
            device = jax.local_devices(backend=platform)[int(number or 0)]
        if isinstance(device, jax.Device):
            return jax.sharding.SingleDeviceSharding(device)
        return device if isinstance(device, jax.sharding.Sharding) else None
    if isinstance(target, jax.Array) and not target.committed and len(sharding.device_set) == 1:
        return next(iter(sharding.device_set))
    return sharding


@lru_cache(256)
def _is_all_here(sharding: Any) -> bool:
    return bool(sharding.is_fully_addressable)


def _slice(index: Index | None, shape: Shape) -> Slice:
    return tuple(range(size)[part] for size, part in zip(shape, index or (), strict=True))


def _buffer(shape: Shape, dtype: str) -> NDArray[Any]:
    """A host buffer. A large one is aligned, so that on the CPU `device_put` can use it without a copy."""
    size = math.prod(shape) * dtypes.itemsize(dtype)
    if size < memory.SMALL:
        return np.empty(shape, dtypes.to_numpy(dtype))
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtypes.to_numpy(dtype)).reshape(shape)


def _view_of(array: jax.Array, slice_: Slice | None) -> ShardView:
    """A view of an array that is on one device."""
    return NumpyView(np.asarray(array), slice_) if _is_on_host(array) else DeviceView(array, slice_)


def _is_on_host(array: Any) -> bool:
    return bool(array.platform() == "cpu")
