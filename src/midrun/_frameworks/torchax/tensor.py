"""torchax's tensors as leaves."""

from typing import Any

import jax
import torchax

from midrun._format import dtypes
from midrun._format.boxes import Shape
from midrun._format.manifest import ArrayInfo
from midrun._frameworks.jax.held import Held
from midrun._tree import host
from midrun._tree.nodes import Array


class JaxTensor(Held):
    __slots__ = ()

    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor, "_elem")

    @property
    def origin(self) -> str:
        return "torchax"

    def like(self, dtype: str, shape: Shape) -> Array:
        return _new(dtype, shape, self.obj._elem if shape == self.shape else None)


def blank(saved: ArrayInfo) -> Array:
    return _new(saved.dtype, saved.shape, None)


def _new(dtype: str, shape: Shape, beside: Any) -> Array:
    if not dtypes.category(dtype):
        return host.blank(ArrayInfo(dtype, shape, "numpy"))
    held = jax.dtypes.canonicalize_dtype(dtypes.to_numpy(dtype))
    sharding = beside.sharding if getattr(beside, "committed", False) else None
    return JaxTensor(torchax.tensor.Tensor(jax.ShapeDtypeStruct(shape, held, sharding=sharding), torchax.default_env()))
