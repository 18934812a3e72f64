"""Files that hold named arrays and little else: safetensors, NumPy's `.npz`, and Keras's HDF5."""

import importlib
import json
import math
import zipfile
from typing import Any

import numpy as np

from midrun._array import dtypes
from midrun._array.slices import strided
from midrun._errors import CheckpointError
from midrun._io import limits
from midrun._io.formats.files import File, Malformed
from midrun._io.formats.foreign import Opaque, Parsed, check_chunks, lazy_array
from midrun._io.source import Source

_DTYPES = {code: name for name, code in dtypes.SAFETENSORS.items()}
_HEADER_BYTES = 100_000_000  # the format's own limit
# HDF5's filters: shuffle and fletcher32; deflate and lzf.
_PLAIN, _COMPRESSING = {2, 3}, {1, 32000}


def extra(module: str, where: object) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise CheckpointError(f"{where} needs midrun's extra `convert`: pip install {module}") from None


def read_safetensors(file: File) -> Parsed:
    size = int.from_bytes(file.head(8), "little")
    if size > _HEADER_BYTES:
        raise Malformed(f"its header claims {size} bytes")
    header = json.loads(file.part(8, size).read())
    metadata, state = header.pop("__metadata__", None) or {}, {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise Malformed(f"{name} has the dtype {entry['dtype']}, which midrun does not know")
        dtype, shape, (start, stop) = _DTYPES[entry["dtype"]], tuple(entry["shape"]), entry["data_offsets"]
        if start < 0 or stop - start != math.prod(shape) * dtypes.itemsize(dtype):
            raise Malformed(f"the size of {name} does not fit its shape")
        origin = "torch:cpu" if metadata.get("format") == "pt" else "numpy"
        state[name] = file.part(8 + size + start, stop - start).array(dtype, shape, origin)
    return Parsed("safetensors", state, metadata)


def read_npz(file: File, archive: zipfile.ZipFile) -> Parsed:
    state = {entry.filename.removesuffix(".npy"): _npy(file, archive, entry) for entry in archive.infolist()}
    return Parsed("npz", state, archives=[file])


def _npy(file: File, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Any:
    with archive.open(entry) as stream:
        old = np.lib.format.read_magic(stream) == (1, 0)
        shape, fortran, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(
            stream
        )
        start = stream.tell()

    def whole(slice_: Any) -> Any:
        with archive.open(entry) as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)[strided(slice_)]

    array = lazy_array(dtype, shape, "numpy", whole, coarse=True)
    if isinstance(array, Opaque):
        return array
    if start + math.prod(shape) * dtype.itemsize != entry.file_size:
        raise Malformed(f"the size of {entry.filename} does not fit its shape")
    if (member := file.member(entry)) is None or not dtype.isnative:
        return array
    strides = tuple(math.prod(shape[:axis]) for axis in range(len(shape))) if fortran else None
    return member.part(start, member.size - start).array(array.info.dtype, shape, "numpy", strides)


def is_from_keras(source: Source) -> bool:
    return source.format in ("Keras", "Keras weights")


def read_keras(file: File, archive: zipfile.ZipFile) -> Parsed:
    entry = archive.getinfo("model.weights.h5")
    member = file.member(entry)
    parsed = _read_hdf5(archive.open(entry) if member is None else member.stream(), file.name)
    metadata = json.loads(archive.read("metadata.json")) | {"config": json.loads(archive.read("config.json"))}
    return Parsed("Keras", parsed.state, metadata, archives=[file])


def read_hdf5(file: File) -> Parsed:
    return _read_hdf5(file.stream(), file.name)


def _read_hdf5(stream: Any, where: str) -> Parsed:
    h5py = extra("h5py", where)

    seen = set()

    def visit(node: Any) -> Any:
        if isinstance(node, h5py.Group):
            if node.id in seen or not all(isinstance(node.get(key, getlink=True), h5py.HardLink) for key in node):
                raise Malformed(f"{node.name} has a link, which may lead outside the file")
            seen.add(node.id)
            children = {key: visit(node[key]) for key in node}
            return {key: child for key, child in children.items() if child != {}}
        if node.external or node.is_virtual:
            raise Malformed(f"{node.name} has its data in another file")
        # HDF5 would look for a plug-in, and a filter that is repeated expands without bound.
        pipeline = node.id.get_create_plist()
        filters = [code for at in range(pipeline.get_nfilters()) if (code := pipeline.get_filter(at)[0]) not in _PLAIN]
        if len(filters) > 1 or not _COMPRESSING.issuperset(filters):
            raise CheckpointError(
                f"{node.name} in {where} is compressed, other than by gzip or lzf. Load it with h5py."
            )
        check_chunks(node.name, node.dtype.itemsize, node.shape, node.chunks or ())
        # HDF5 has no bfloat16, so Keras stores its bytes.
        dtype = dtypes.to_numpy("bfloat16") if node.attrs.get("dtype") == "bfloat16" else node.dtype
        coarse = math.prod(node.chunks or ()) * dtype.itemsize > limits.ALLOWANCE
        return lazy_array(
            dtype, node.shape, "numpy", lambda slice_: np.asarray(node[strided(slice_)]).view(dtype), coarse=coarse
        )

    try:
        root = h5py.File(stream, "r")
    except OSError as error:
        if "truncated" in str(error):
            raise Malformed("it is cut off") from None
        raise
    return Parsed("Keras weights", visit(root))
