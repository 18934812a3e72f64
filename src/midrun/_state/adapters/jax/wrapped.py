"""A JAX array within a mutable holder, such as a Keras variable or a torchax tensor."""

from collections.abc import Sequence
from typing import Any

from midrun._array.info import ArrayInfo
from midrun._array.slices import Shape, Slice
from midrun._array.views import ShardView
from midrun._io.snapshot import Replication
from midrun._state.adapters.jax.array import JaxArray, jax_array
from midrun._state.nodes import Array


class WrappedArray(Array):
    """Restored by putting a new array in the holder's `attribute`.

    The node keeps no reference to the array, so that the old one is freed as soon as it has been replaced.
    """

    __slots__ = ("_attribute", "_opened", "_saved_sharding")

    def __init__(self, holder: Any, attribute: str) -> None:
        self.obj, self._attribute, self.alias = holder, attribute, id(holder)
        self._saved_sharding: Any = None
        inner = self.inner()
        self.dtype, self.shape = inner.dtype, inner.shape

    def inner(self) -> JaxArray:
        array = jax_array(getattr(self.obj, self._attribute))
        if self._saved_sharding is not None:
            array.take_sharding(self._saved_sharding)
        return array

    def sharding(self) -> Any:
        return self.inner().sharding()

    def take_sharding(self, saved: Any) -> None:
        self._saved_sharding = saved

    @property
    def origin(self) -> str:
        return self.inner().origin

    @property
    def abstract(self) -> bool:
        return self.inner().abstract

    @property
    def in_place(self) -> bool:
        return True

    @property
    def swaps(self) -> bool:
        return True

    @property
    def replication(self) -> Replication:
        return self.inner().replication

    def sources(self) -> Sequence[ShardView]:
        return self.inner().sources()

    def narrows(self, dtype: str) -> bool:
        return self.inner().narrows(dtype)

    def like(self, dtype: str, shape: Shape) -> Array:
        return self.inner().like(dtype, shape)

    def open(self, saved: ArrayInfo, device: Any) -> Sequence[ShardView]:
        self._opened = self.inner()
        return self._opened.open(saved, device)

    def wanted(self, device: Any) -> Sequence[Slice | None]:
        return self.inner().wanted(device)

    def close(self, filled: Array) -> Any:
        if filled is self:
            setattr(self.obj, self._attribute, self._opened.close(self._opened))
            del self._opened
        return self.obj
