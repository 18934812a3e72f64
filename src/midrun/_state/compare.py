"""Whether two saved trees hold the same values, judged by checksums."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from midrun._array import dtypes
from midrun._array.info import ArrayInfo
from midrun._array.slices import Slice
from midrun._io import read, tree, values
from midrun._io.formats.native import checksums
from midrun._io.source import Source
from midrun._io.tree import Saved, Value


class Checksummed(Protocol):
    def info(self, array: int) -> ArrayInfo: ...
    def checksums(self, array: int) -> Mapping[Slice | None, str | None]: ...


def same(a: Saved, a_source: Checksummed, b: Saved, b_source: Source) -> bool:
    """As far as `a_source` holds them. Container types do not count, nor whether a number is held in an array."""
    left, right = dict(tree.leaves(a)), dict(tree.leaves(b))
    return left.keys() == right.keys() and all(
        _same_leaf(name, left[name], a_source, right[name], b_source) for name in left
    )


def _same_leaf(name: str, a: Saved, a_source: Checksummed, b: Saved, b_source: Source) -> bool:
    if type(a) is not int:
        if type(b) is int:
            return _holds(b_source, b, a)
        # By repr, since 1 == 1.0 == True and 0.0 == -0.0.
        return repr(a.value) == repr(b.value) if type(a) is Value and type(b) is Value else type(a) is type(b)
    if type(b) is not int:
        return _holds(a_source, a, b)
    if a == b and a_source is b_source:
        return True
    info, other = a_source.info(a), b_source.info(b)
    if (info.dtype, info.shape) != (other.dtype, other.shape):
        return False
    ours = a_source.checksums(a)
    if a_source is b_source and (None in ours.values() or not _same_pieces(ours, b_source.checksums(b))):
        return read.read_array(b_source, name, a).tobytes() == read.read_array(b_source, name, b).tobytes()
    return all(b_source.checksum(b, slice_) == checksum for slice_, checksum in ours.items())


def _same_pieces(ours: Mapping[Slice | None, str | None], theirs: Mapping[Slice | None, str | None]) -> bool:
    return ours.keys() == theirs.keys() and None not in theirs.values()


def _holds(source: Checksummed, array: int, plain: Saved) -> bool:
    info = source.info(array)
    number = as_array(values.decode(plain.value), info.dtype) if type(plain) is Value and not info.shape else None
    if number is not None and isinstance(source, Source) and array in source.lazy:
        return source.lazy[array].get(()).tobytes() == number.tobytes()
    return number is not None and source.checksums(array) == {None: checksums.digest(number.tobytes())}


def as_array(number: Any, dtype: str, *, rounded: bool = False) -> NDArray[Any] | None:
    """A Python number as a 0-d array; None if it is no number or would change."""
    if type(number) not in (bool, int, float, complex) or not dtypes.category(dtype):
        return None
    try:
        with np.errstate(all="ignore"):
            array = np.array(number, dtypes.to_numpy(dtype))
    except (OverflowError, TypeError, ValueError):
        return None
    return array if rounded or array.item() == number or (number != number and array != array) else None
