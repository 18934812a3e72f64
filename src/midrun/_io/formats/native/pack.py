"""The header that makes a pack a safetensors file."""

from collections.abc import Iterable

import msgspec

from midrun._array import dtypes
from midrun._array.slices import Shape, Slice

# Data starts on a page boundary, as direct I/O needs.
ALIGNMENT = 4096


class _Tensor(msgspec.Struct, gc=False):
    dtype: str
    shape: Shape
    data_offsets: tuple[int, int]


def piece_name(name: str, slice_: Slice | None) -> str:
    """A piece's name in its pack. No leaf has the altered names, by the way segments are escaped."""
    if slice_ is not None:
        return f"{name}/@{','.join(f'{axis.start}:{axis.stop}' for axis in slice_)}"
    return "%5F_metadata__" if name == "__metadata__" else name


def header(pieces: Iterable[tuple[str, str, Shape, int]]) -> bytes:
    """The header for pieces that lie end to end, each given as name, dtype, shape and size in bytes."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, dtype, shape, size in pieces:
        code = dtypes.SAFETENSORS.get(dtype)
        if code is None:
            code, shape = "U8", (*shape, dtypes.itemsize(dtype))
        entries[name] = _Tensor(code, shape, (offset, offset + size))
        offset += size
    text = msgspec.json.encode(entries)
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    return len(text).to_bytes(8, "little") + text
