"""Reading a pickle without importing or running anything that it names.

Each name that midrun knows stands for a harmless function here. Any other stands for an `_Unknown`.
"""

import pickle
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath
from typing import IO, Any

import numpy as np

from midrun._array import dtypes
from midrun._array.slices import strided
from midrun._io.formats.bounded import Bounded
from midrun._io.formats.files import File, Malformed
from midrun._io.formats.foreign import Opaque, lazy_array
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
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QUInt4x2": "uint8",
    "QInt32": "int32",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_RECONSTRUCTORS = ("copyreg._reconstructor", "copy_reg._reconstructor", "copyreg.__newobj__")  # given the class first
_NAME_LENGTH = 200


class Record:
    """An object of which only the state matters."""

    state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def resolved(self) -> Any:
        return self.state


class _Unknown:
    """An object of a class that the pickle names, or the result of a function. It only takes note of its contents.

    Of those, it shows what needs no code to understand: a torch module's tensors, and a dict's or list's items.
    """

    __slots__ = ("__dict__", "_arguments")  # what is in `__dict__` counts towards the pickle's size

    named: str
    contents: Any = None

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self._arguments = arguments

    def __call__(self, *_: Any) -> "_Unknown":
        return type(self)()

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self).setdefault("contents", {})[key] = value

    def extend(self, items: list[Any]) -> None:
        vars(self).setdefault("contents", []).extend(items)

    def append(self, item: Any) -> None:
        self.extend([item])

    def __setstate__(self, state: Any) -> None:
        if not isinstance(state, dict):
            return
        if self.named.startswith("__torch__."):  # TorchScript
            self.tensors = _tensors(state)
        elif all(isinstance(state.get(table), dict) for table in _MODULE_TABLES):
            hidden = state.get("_non_persistent_buffers_set") or ()
            listed = (item for table in _MODULE_TABLES for item in state[table].items())
            self.tensors = _tensors({name: value for name, value in listed if name not in hidden})
        else:
            self.attributes = {str(name): value for name, value in state.items() if isinstance(value, Tensor)}

    def resolved(self) -> Any:
        contents, attributes = vars(self).get("tensors") or self.contents, vars(self).get("attributes")
        if isinstance(contents, dict):  # many such classes have each item as an attribute too
            return contents | {f".{name}": each for name, each in (attributes or {}).items() if name not in contents}
        if contents is not None and not attributes:
            return contents
        given = getattr(self, "_arguments", ())
        kind = given[0] if self.named in _RECONSTRUCTORS and given else self
        return Opaque(f"a pickled {getattr(kind, 'named', self.named)}")


def _tensors(members: dict[Any, Any]) -> dict[str, Any]:
    """As in a module's `state_dict`."""
    found: dict[str, Any] = {}
    for name, member in members.items():
        if type(name) is not str or len(name) > _NAME_LENGTH:
            raise Malformed("a module in it has a member with no usable name")
        if isinstance(member, _Unknown) and "tensors" in vars(member):
            found |= {f"{name}.{below}": tensor for below, tensor in member.tensors.items()}
        elif isinstance(member, Tensor) or (isinstance(member, _Unknown) and "._rebuild_" in member.named):
            found[name] = member
    return found


class Tensor:
    """Its storage is found only once the whole pickle has been read."""

    def __init__(self, storage: "Storage", offset: int, shape: Any, strides: Any, dtype: str | None = None) -> None:
        self._storage, self._view = (
            storage,
            (dtype or getattr(storage, "dtype", None), tuple(shape), tuple(strides), offset),
        )

    def resolved(self) -> LazyArray | Opaque:
        storage, (dtype, shape, strides, offset) = self._storage, self._view
        if not isinstance(storage, Storage) or dtype not in dtypes.NAMES:
            return Opaque("a tensor of a kind that only torch reads")
        if self._view not in storage.views:
            storage.views[self._view] = storage.find().array(dtype, shape, "torch:cpu", strides, offset + storage.start)
        return storage.views[self._view]


class Storage:
    def __init__(self, dtype: str, find: Callable[[], File], start: int = 0) -> None:
        self.dtype, self.find, self.start, self.views = dtype, find, start, dict[Any, LazyArray]()


class _NumpyType(Record):
    def __init__(self, code: str, *_: object) -> None:
        self.code = code

    def dtype(self) -> np.dtype[Any]:
        """`object` if the code does not say all, as for dates and records."""
        dtype = np.dtype(self.code if isinstance(self.code, str) else object)
        return np.dtype(object) if dtype.kind in "MmV" else dtype.newbyteorder(self.state[1])


class _NumpyArray(Record):
    made: LazyArray | Opaque | None = None

    def resolved(self) -> LazyArray | Opaque:
        _, shape, kind, fortran, data = self.state
        if not isinstance(kind, _NumpyType) or kind.dtype().hasobject:
            return Opaque("an array of Python objects, dates or records")
        if self.made is None:
            self.made = lazy_array(
                kind.dtype(), tuple(shape), "numpy", lambda slice_: array[strided(slice_)], coarse=False
            )
            array = np.frombuffer(_raw(data), kind.dtype()).reshape(shape, order="F" if fortran else "C")
        return self.made


class _Attributes(dict[Any, Any]):
    def __setstate__(self, state: Any) -> None:
        self.update(state)


def _tensor_v2(
    storage: Storage, offset: int, shape: Any, strides: Any, grad: bool = False, hooks: Any = None, flags: Any = None
) -> Tensor | Opaque:
    return Opaque("a tensor that is conjugated or negated lazily") if flags else Tensor(storage, offset, shape, strides)


def _tensor_v3(storage: Storage, offset: int, shape: Any, strides: Any, grad: bool, hooks: Any, dtype: str) -> Tensor:
    return Tensor(storage, offset, shape, strides, str(dtype).removeprefix("torch."))


def _from_buffer(data: Any, kind: _NumpyType, shape: Any, order: str) -> _NumpyArray:
    array = _NumpyArray()
    array.state = 1, shape, kind, order == "F", data
    return array


def _raw(data: Any) -> Any:
    return data.encode(errors="surrogateescape") if isinstance(data, str) else data


def _scalar(kind: Any, data: Any) -> Any:
    if not isinstance(kind, _NumpyType) or kind.dtype().hasobject:
        return Opaque("a NumPy scalar that is no number")
    return np.frombuffer(_raw(data), kind.dtype())[0].item() if data else ""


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
    **{f"numpy.{core}.multiarray.scalar": _scalar for core in ("core", "_core")},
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
    def __init__(self, stream: IO[bytes], find: Callable[[str], File] | None) -> None:
        super().__init__(stream)
        self._find = find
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
        return type("Unknown", (_Unknown,), {"named": full[:_NAME_LENGTH]})

    def persistent_load(self, identity: Any) -> Any:
        kind, dtype, key, *rest = identity
        if kind == "module":  # before torch 1.6, a module's class came with its source code
            return dtype
        if kind != "storage" or self._find is None or dtype not in _STORAGES.values():
            raise Malformed(f"it refers to a {kind}")
        storage = self.storages.setdefault(key, Storage(dtype, partial(self._find, key)))
        view = rest[2] if len(rest) > 2 else None  # before torch 0.4, a storage could be a part of another
        return Storage(dtype, storage.find, view[1]) if view else storage


def load(stream: IO[bytes], find: Callable[[str], File] | None = None) -> tuple[Any, dict[str, Storage]]:
    """`find` gives a storage's bytes by its key."""
    unpickler = _Unpickler(stream, find)
    try:
        return unpickler.load(), unpickler.storages
    except (EOFError, pickle.UnpicklingError) as error:
        if isinstance(error, EOFError) or "truncated" in str(error):
            raise Malformed("its pickle is cut off") from None
        raise
