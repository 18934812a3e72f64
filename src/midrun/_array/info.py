"""What is known of a saved array without reading it."""

import math
from typing import Annotated

from msgspec import Meta, Struct

from midrun._array import dtypes, slices
from midrun._array.slices import Slice

Size = Annotated[int, Meta(ge=0)]
_IMMUTABLE = ("scalar", "bytes", "jax")  # origins


class ArrayInfo(Struct, array_like=True, gc=False):
    """As a manifest stores it."""

    dtype: str
    shape: tuple[Size, ...]
    # What kind of array to make where a target has none, as for a new item of a list: "numpy", "scalar", "bytes", or
    # the name of a library and any details after a colon, as in "torch:cpu" and "jax:weak".
    origin: str
    layout: Size = 0  # in midrun's own format, the number of its `Layout`

    @property
    def was_mutable(self) -> bool:
        """Whether two names for it were one array, which a write through either would change."""
        return self.origin.partition(":")[0] not in _IMMUTABLE

    def size_of(self, slice_: Slice | None) -> int:
        """The bytes of a slice, or with None of the whole array."""
        return math.prod(self.shape if slice_ is None else slices.extent(slice_)) * dtypes.itemsize(self.dtype)
