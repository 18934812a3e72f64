"""torchax's tensors as leaves."""

from typing import Any

import jax
import torchax

from midrun._array import dtypes
from midrun._array.info import ArrayInfo
from midrun._array.slices import Shape
from midrun._state import numpy_arrays
from midrun._state.adapters.jax.wrapped import WrappedArray
from midrun._state.adapters.torchax import compat
from midrun._state.nodes import Array


class JaxTensor(WrappedArray):
    __slots__ = ()

    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor, compat.ARRAY)

    @property
    def origin(self) -> str:
        return "torchax"

    def like(self, dtype: str, shape: Shape) -> Array:
        return _new(dtype, shape, compat.array_of(self.obj) if shape == self.shape else None)

    def reshaped(self, dtype: str, shape: Shape) -> Array | None:
        return self.like(dtype, shape)


def blank(saved: ArrayInfo) -> Array:
    return _new(saved.dtype, saved.shape, None)


def _new(dtype: str, shape: Shape, template: Any) -> Array:
    """A target for a new tensor, with the sharding of the JAX array `template` if that is committed."""
    if not dtypes.category(dtype):
        return numpy_arrays.blank(ArrayInfo(dtype, shape, "numpy"))
    jax_dtype = jax.dtypes.canonicalize_dtype(dtypes.to_numpy(dtype))
    sharding = template.sharding if getattr(template, "committed", False) else None
    return JaxTensor(
        torchax.tensor.Tensor(jax.ShapeDtypeStruct(shape, jax_dtype, sharding=sharding), torchax.default_env())
    )
