"""JAX arrays on an accelerator: fetching them, and making room for restored ones."""

import threading
from collections import Counter
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from midrun._array.slices import Index, Slice
from midrun._array.views import ShardView, part

_PREFETCH_BYTES = 256 << 10  # an array of up to this size is fetched at once, since its transfer time is all latency
_USABLE = 0.8  # the share of a device's free memory to count on, since it is fragmented


class DeviceView(ShardView):
    """One device's shard. It is fetched in one transfer when first read, and the copy is freed once all is read.

    No operation is compiled or run, so the current mesh does not matter.
    """

    __slots__ = ("_array", "_fetched", "_lock", "_unread")

    def __init__(self, array: jax.Array, slice_: Slice | None) -> None:
        self._array, self.slice, self.raw = array, slice_, None
        self._fetched: Any = None
        self._lock, self._unread = threading.Lock(), 0
        if array.nbytes <= _PREFETCH_BYTES:
            self._begin()

    def _begin(self) -> None:
        # Fetch through a second array over the same buffer. JAX caches the host copy for as long as the array lives,
        # and this one can be dropped.
        array = self._array
        self._fetched, self._unread = (
            jax.make_array_from_single_device_arrays(array.shape, array.sharding, [array]),
            array.size,
        )
        with jax.transfer_guard("allow"):
            self._fetched.copy_to_host_async()

    def get(self, index: Index, out: NDArray[Any]) -> None:
        with self._lock, jax.transfer_guard("allow"):
            if self._fetched is None:
                self._begin()
            values = np.asarray(self._fetched)
            self._unread -= out.size
            if self._unread <= 0:
                self._fetched = None
        np.copyto(out, part(values, index))


def make_room(arrays: list[Any]) -> None:
    """Delete the JAX arrays among these, if some device could not hold both them and their restored values.

    Otherwise they are kept, since the script may have another use for one, such as a frozen copy of the first weights.
    """
    replaced = [each for each in arrays if isinstance(each, jax.Array) and not each.is_deleted()]
    needed = Counter[Any]()
    for array in replaced:
        size = array.dtype.itemsize * int(np.prod(array.sharding.shard_shape(array.shape)))
        needed.update(dict.fromkeys(array.sharding.addressable_devices, size))
    if any(size > _USABLE * _free_bytes(device) for device, size in needed.items()):
        for array in replaced:
            array.delete()


def _free_bytes(device: Any) -> float:
    stats = device.memory_stats() or {}
    return float(stats["bytes_limit"] - stats["bytes_in_use"]) if stats.get("bytes_limit") else np.inf
