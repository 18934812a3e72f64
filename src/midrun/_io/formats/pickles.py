"""Reading a pickle without running anything that it names. Each allowed name stands for a harmless function here."""

import pickle
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath
from typing import IO, Any

import numpy as np

from midrun._array import dtypes
from midrun._array.slices import strided
from midrun._errors import CheckpointError
from midrun._io.formats.bounded import Bounded
from midrun._io.formats.files import File, Malformed
from midrun._io.formats.foreign import lazy_array
from midrun._io.plan_read import LazyArray

_STORAGES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}


class Record:
    """An object of which only the state matters."""

    state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def resolved(self) -> Any:
        return self.state


class Tensor:
    """Its storage is found only once the whole pickle has been read."""

    def __init__(self, storage: "Storage", offset: int, shape: Any, strides: Any, dtype: str | None = None) -> None:
        self._storage, self._view = storage, (dtype or storage.dtype, tuple(shape), tuple(strides), offset)

    def resolved(self) -> LazyArray:
        storage, (dtype, shape, strides, offset) = self._storage, self._view
        if self._view not in storage.views:
            storage.views[self._view] = storage.find().array(dtype, shape, "torch:cpu", strides, offset)
        return storage.views[self._view]


class Storage:
    def __init__(self, dtype: str, find: Callable[[], File]) -> None:
        self.dtype, self.find, self.views = dtype, find, dict[Any, LazyArray]()


class _NumpyType(Record):
    def __init__(self, code: str, *_: object) -> None:
        self.code = code

    def dtype(self) -> np.dtype[Any]:
        return np.dtype(str(self.code)).newbyteorder(self.state[1])


class _NumpyArray(Record):
    made: LazyArray | None = None

    def resolved(self) -> LazyArray:
        _, shape, kind, fortran, data = self.state
        if self.made is None:
            self.made = lazy_array(
                kind.dtype(), tuple(shape), "numpy", lambda slice_: array[strided(slice_)], coarse=False
            )
            array = np.frombuffer(data, kind.dtype()).reshape(shape, order="F" if fortran else "C")
        return self.made


class _Attributes(dict[Any, Any]):
    def __setstate__(self, state: Any) -> None:
        self.update(state)


def _tensor_v2(
    storage: Storage, offset: int, shape: Any, strides: Any, grad: bool = False, hooks: Any = None, flags: Any = None
) -> Tensor:
    if flags:
        raise CheckpointError("The file has a tensor that is conjugated lazily. Save it after resolve_conj().")
    return Tensor(storage, offset, shape, strides)


def _tensor_v3(storage: Storage, offset: int, shape: Any, strides: Any, grad: bool, hooks: Any, dtype: str) -> Tensor:
    return Tensor(storage, offset, shape, strides, dtype.removeprefix("torch."))


def _from_buffer(data: Any, kind: _NumpyType, shape: Any, order: str) -> _NumpyArray:
    array = _NumpyArray()
    array.state = 1, shape, kind, order == "F", data
    return array


def _first(*given: Any) -> Any:
    return given[0]


def _path(*parts: str) -> str:
    return str(PurePosixPath(*parts))


def _bytes(kind: type, data: Any = b"", encoding: str = "latin1") -> Any:
    return kind(data.encode("latin1") if isinstance(data, str) else memoryview(data))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"builtins.{kind.__name__}": kind for kind in (set, frozenset, complex, dict, list, tuple, int, float)},
    **{f"collections.{kind.__name__}": kind for kind in (OrderedDict, Counter, deque)},
    "collections.defaultdict": lambda *_: {},
    "builtins.bytearray": partial(_bytes, bytearray),
    **dict.fromkeys(["builtins.bytes", "_codecs.encode"], partial(_bytes, bytes)),
    **{
        f"{home}.{kind}Path": _path
        for home in ("pathlib", "pathlib._local")
        for kind in ("Posix", "Windows", "PurePosix")
    },
    "torch._utils._rebuild_tensor": Tensor,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, kind, arguments, state: rebuild(*arguments),
    **dict.fromkeys(["torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"], _first),
    "torch.serialization._get_layout": _first,
    "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING": _first,
    "torch.Size": tuple,
    "torch.device": lambda *parts: ":".join(map(str, parts)),
    "numpy.dtype": _NumpyType,
    **{f"numpy.{core}.numeric._frombuffer": _from_buffer for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray._reconstruct": lambda *_: _NumpyArray() for core in ("core", "_core")},
    **{
        f"numpy.{core}.multiarray.scalar": lambda kind, data: np.frombuffer(data, kind.dtype())[0].item()
        for core in ("core", "_core")
    },
}
_CLASSES: dict[str, type] = {
    "argparse.Namespace": _Attributes,
    **{f"{home}.utilities.data.AttributeDict": _Attributes for home in ("lightning.fabric", "lightning_fabric")},
    **{f"{home}.utilities.parsing.AttributeDict": _Attributes for home in ("lightning.pytorch", "pytorch_lightning")},
    "torch.distributed.checkpoint.filesystem._StorageInfo": Record,
    **{
        f"torch.distributed.checkpoint.metadata.{name}": Record
        for name in (
            *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties"),
            *("TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
        )
    },
    "torch.torch_version.TorchVersion": str,
}
_NAMES = {
    **{f"torch.{name}": f"torch.{name}" for name in (*dtypes.NAMES, "Tensor")},
    **{f"torch{home}.{name}Storage": dtype for name, dtype in _STORAGES.items() for home in ("", ".storage")},
    "numpy.ndarray": "numpy.ndarray",
}


class _Unpickler(Bounded):
    def __init__(self, stream: IO[bytes], where: str, find: Callable[[str], File] | None) -> None:
        super().__init__(stream)
        self._where, self._find = where, find
        self.storages: dict[str, Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        full = f"{'builtins' if module == '__builtin__' else module}.{name}"
        # New objects each time, since a pickle can set attributes on what it is given.
        if full in _CLASSES:
            return str if _CLASSES[full] is str else type(name, (_CLASSES[full],), {})
        if full in _FUNCTIONS:
            return lambda *given: _FUNCTIONS[full](*given)
        if full in _NAMES:
            return _NAMES[full]
        raise CheckpointError(
            f"{self._where} is a pickle that names {full}, which is not on midrun's allow-list; nothing was run. "
            "If you trust the file, load it with the tool that wrote it, and save only tensors and plain values."
        )

    def persistent_load(self, identity: Any) -> Storage:
        kind, dtype, key, *_ = identity
        if kind != "storage" or self._find is None or dtype not in _STORAGES.values():
            raise Malformed(f"it refers to a {kind}")
        return self.storages.setdefault(key, Storage(dtype, partial(self._find, key)))


def load(stream: IO[bytes], where: str, find: Callable[[str], File] | None = None) -> tuple[Any, dict[str, Storage]]:
    """`find` gives a storage's bytes by its key."""
    unpickler = _Unpickler(stream, where, find)
    try:
        return unpickler.load(), unpickler.storages
    except (EOFError, pickle.UnpicklingError) as error:
        if isinstance(error, EOFError) or "truncated" in str(error):
            raise Malformed("its pickle is cut off") from None
        raise
