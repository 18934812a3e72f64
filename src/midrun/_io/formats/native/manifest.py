"""The manifest and the per-rank indexes, and the names of a checkpoint's files."""

import itertools
import math
import re
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType, field

from midrun._array import dtypes, slices
from midrun._array.info import ArrayInfo, Size
from midrun._errors import CheckpointError, UnsupportedState
from midrun._io import limits, names, values
from midrun._io.formats.native import checksums
from midrun._io.tree import Branch, Saved

VERSION = 2  # the newest that can be read
MANIFEST = "manifest.json"

# Every file of a save but the manifest starts with that save's token.
DATA_FILE = re.compile(r"([0-9a-f]{8})-\d{5,}(?:\.index\.json|\.files\.json|-\d{3,}\.safetensors)")
# A file that was added to a committed checkpoint starts with its `identity`. See `annotations.py`.
ANNOTATION = re.compile(r"([0-9a-f]{8})\.(pin|branch\.json|metrics-\d{6}-[0-9a-f]{8}\.(?:json|tmp))")

Token = Annotated[str, Meta(pattern=r"^[0-9a-f]{8}\Z")]
T = TypeVar("T")
S = TypeVar("S", bound="Summary")


def index_file(token: str, process: int) -> str:
    return f"{token}-{process:05d}.index.json"


def pack_file(token: str, process: int, number: int) -> str:
    return f"{token}-{process:05d}-{number:03d}.safetensors"


class Layout(Struct, frozen=True):
    cuts: tuple[tuple[Size, ...], ...]
    writers: tuple[Size, ...]  # the process that wrote each cell, in row-major order


class Envelope(Struct, kw_only=True):
    """The part of a manifest that no format version will change."""

    format: str = "midrun"
    version: int = 1


class NonFinite(Struct, omit_defaults=True):
    """The leaves of a run's step that hold NaN or infinity. See `_checkpoint/run/divergence.py`."""

    by_design: dict[str, bool] = {}  # those that always have, and whether that includes NaN
    diverged: dict[str, Size | None] = {}  # the others, each with the step to go back to

    @property
    def last_finite_steps(self) -> set[int]:
        return {step for step in self.diverged.values() if step is not None}


class Summary(Envelope, kw_only=True):
    token: Token
    time: Annotated[float, Meta(ge=0, le=1e11)]
    step: Size | None
    metadata: Any
    metrics: Any
    first_token: Token | UnsetType = UNSET  # if the step has been saved again or slimmed, that of its first save
    slim: list[str] | UnsetType = UNSET  # the patterns that it has been cut down to
    nonfinite: NonFinite | UnsetType = UNSET
    files: dict[str, str] | UnsetType = UNSET  # the checksums of its extra files: see `extras.py`

    @property
    def identity(self) -> str:
        return self.first_token or self.token


class Manifest(Summary, kw_only=True):
    block: Annotated[int, Meta(ge=1, le=1 << 26)]
    tree: Saved
    internal: Saved | None = field(name="own")  # what midrun adds by itself, named "@midrun/..."
    arrays: list[ArrayInfo]
    layouts: list[Layout]
    indexes: Annotated[list[str], Meta(min_length=1)]  # the checksum of each process's index


class Pack(Struct):
    file: str
    size: Size
    header_size: Size
    header_checksum: str
    # One entry for each piece, in columns, which parse several times faster than rows.
    arrays: list[int]
    cells: list[Size]
    offsets: list[Size]
    checksums: list[str]


class Index(Struct, omit_defaults=True):
    packs: list[Pack]
    local: dict[str, Saved] = {}  # this process's value of each per-rank node, by name
    arrays: list[ArrayInfo] = []  # the arrays of those nodes, numbered -1, -2, ...


_OPENING = b'{"checksum":"'
_BODY = len(_OPENING) + checksums.DIGITS


def encode_manifest(manifest: Manifest) -> bytes:
    _check_savable(manifest.arrays)
    # A reader of version 1 would resume without the attributes, fail on cuDNN's state after changing its target, or
    # take a slimmed step for a whole one.
    internal = manifest.internal.items if type(manifest.internal) is Branch else {}
    if manifest.slim or names.ATTRIBUTES in internal or names.CUDNN in internal:
        manifest.version = 2
    limits.check_json(data := with_checksum(manifest), "Nothing was saved: the manifest")
    return data


def with_checksum(fields: Struct) -> bytes:
    """As a JSON object that starts with the checksum of the rest."""
    body = b'",' + msgspec.json.encode(fields)[1:] + b"\n"
    return _OPENING + checksums.digest(body).encode() + body


def decode_with_checksum(data: bytes, kind: type[T], what: str) -> T:
    if data[:_BODY] != _OPENING + checksums.digest(data[_BODY:]).encode():
        cause = ", and it ends in CRLF, as after git's autocrlf" * data.endswith(b"\r\n")
        raise ValueError(f"its checksum is wrong{cause}")
    limits.check_json(data, what)
    return _decode(data, kind)


def looks_like_manifest(data: bytes) -> bool:
    return data.startswith(_OPENING) and data[_BODY:].startswith(b'","format":"midrun"')


def decode_summary(data: bytes, where: str) -> Summary:
    """Raises `ValueError` for damage, like the other decoders."""
    _check_envelope(data, where)
    return _checked(_decode(data, Summary))


def decode_manifest(data: bytes, where: str) -> Manifest:
    _check_envelope(data, where)
    manifest = _checked(_decode(data, Manifest))
    for layout in manifest.layouts:
        if len(layout.writers) != slices.cell_count(layout.cuts) or max(layout.writers) >= len(manifest.indexes):
            raise ValueError("a layout does not name one writer for each piece")
        if any(a >= b for points in layout.cuts for a, b in itertools.pairwise((0, *points))):
            raise ValueError("a layout's cuts do not ascend")
    _check_arrays(manifest.arrays)
    for info in manifest.arrays:
        if info.layout >= len(manifest.layouts):
            raise ValueError("an array names a layout that is not there")
        cuts = manifest.layouts[info.layout].cuts
        if cuts and any(points and points[-1] >= size for points, size in zip(cuts, info.shape, strict=True)):
            raise ValueError("an array is cut outside its shape")
    return manifest


def encode_index(index: Index) -> bytes:
    _check_savable(index.arrays)
    limits.check_json(data := msgspec.json.encode(index), "Nothing was saved: the index")
    return data


def decode_index(data: bytes, checksum: str) -> Index:
    if checksums.digest(data) != checksum:
        raise ValueError("its checksum is wrong")
    limits.check_json(data, "An index of the checkpoint")
    index = _decode(data, Index)
    _check_arrays(index.arrays)
    for pack in index.packs:
        if not DATA_FILE.fullmatch(pack.file):
            raise ValueError(f"{pack.file!r} is not the name of a pack")
        if not len(pack.arrays) == len(pack.cells) == len(pack.offsets) == len(pack.checksums):
            raise ValueError("its columns differ in length")
        if (ends := [pack.header_size, *pack.offsets, pack.size]) != sorted(ends):
            raise ValueError("its offsets do not ascend")
        if min(pack.arrays, default=0) < -len(index.arrays):
            raise ValueError("it names an array that is not there")
    return index


def check_shape(dtype: str, shape: tuple[int, ...]) -> None:
    """NumPy refuses these even for an empty array."""
    if len(shape) > limits.AXES or math.prod(filter(None, shape)) * dtypes.itemsize(dtype) >= 1 << 62:
        raise ValueError(f"an array has the shape {list(shape[:100])}, which NumPy cannot hold")
    if min(shape, default=0) < 0:
        raise ValueError("an array has a negative size")


def _check_arrays(arrays: list[ArrayInfo]) -> None:
    for name, shape in {(info.dtype, info.shape) for info in arrays}:
        if name not in dtypes.NAMES and name.isidentifier():
            # The checksum was right, so this is no damage, and must cause no fallback.
            raise CheckpointError(
                f"The checkpoint has arrays of dtype {name}, which is newer than this midrun. Upgrade."
            )
        check_shape(name, shape)


def _check_savable(arrays: list[ArrayInfo]) -> None:
    try:
        _check_arrays(arrays)
    except ValueError as error:
        raise UnsupportedState(f"Nothing was saved: {error}. Reshape it, or leave it out.") from None


def _checked(head: S) -> S:
    if type(values.decode(head.metadata) or {}) is not dict:
        raise ValueError("its metadata is no dict")
    decode_metrics(head.metrics)
    return head


def decode_metrics(encoded: Any) -> dict[str, float]:
    metrics = values.decode(encoded) or {}
    if type(metrics) is not dict or not all(type(k) is str and type(v) in (int, float) for k, v in metrics.items()):
        raise ValueError("its metrics are not numbers")
    return metrics


def _check_envelope(data: bytes, where: str) -> None:
    # The checksum comes first, so that a flipped bit in the version is damage and not a newer format.
    version = decode_with_checksum(data, Envelope, f"The manifest of {where}").version
    if version > VERSION:
        raise CheckpointError(
            f"{where} has format version {version}, and this midrun reads up to version {VERSION}. "
            "Upgrade midrun to read it."
        )


def _decode(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from error
