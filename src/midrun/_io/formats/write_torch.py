"""Writing a file that `torch.load` reads with `weights_only=True`, without torch."""

import pickle
import struct
import zipfile
from collections import deque
from pathlib import Path
from typing import IO, Any

from midrun._array import dtypes, slices
from midrun._errors import UnsupportedState
from midrun._io import tree
from midrun._io.formats.export import Bytes, refuse
from midrun._io.source import Source
from midrun._io.tree import Branch, Saved

_TORCH_DTYPES = {*dtypes.SAFETENSORS, "complex128"}


def write_torch(source: Source, data: Bytes, file: Path) -> None:
    root = source.tree
    arrays = {leaf: name for name, leaf in tree.leaves(root) if type(leaf) is int}
    odd = [(name, source.info(array).dtype) for array, name in arrays.items()]
    refuse([(name, f"has the dtype {dtype}") for name, dtype in odd if dtype not in _TORCH_DTYPES], "torch")
    with file.open("wb") as out, zipfile.ZipFile(out, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.PROTO + b"\2" + _pickled(source, root) + pickle.STOP)
        archive.writestr("archive/byteorder", "little")
        for array, name in arrays.items():
            with _aligned(archive, out, f"archive/data/{array}") as member:
                member.writelines(data(name, array))
        archive.writestr("archive/version", "3\n")


def _aligned(archive: zipfile.ZipFile, out: IO[bytes], name: str) -> IO[bytes]:
    """To 64 bytes, for `torch.load(mmap=True)`. The header has 30 bytes, the name, this field and that of zip64."""
    entry = zipfile.ZipInfo(name)
    padding = -(out.tell() + 30 + len(name) + 4 + 20) % 64
    entry.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
    return archive.open(entry, "w", force_zip64=True)


class _Code(bytes):
    """Of a value that is pickled already."""


def _pickled(source: Source, node: Saved) -> _Code:
    """By hand: `pickle` would need torch in order to name it, and uses opcodes that `weights_only` refuses."""
    if type(node) is int:
        info = source.info(node)
        identity = ("storage", _name("torch.storage", "UntypedStorage"), str(node), "cpu", source.size_of(node))
        strides = slices.strides(info.shape)
        storage, hooks = _Code(_value(identity) + pickle.BINPERSID), _call("collections", "OrderedDict")
        return _call(
            "torch._utils",
            "_rebuild_tensor_v3",
            storage,
            0,
            info.shape,
            strides,
            False,
            hooks,
            _name("torch", info.dtype),
        )
    if type(node) is Branch:
        return _value(node.container({segment: _pickled(source, child) for segment, child in node.items.items()}))
    return _value(source.decode(getattr(node, "value", None)))


def _name(module: str, name: str) -> _Code:
    return _Code(pickle.GLOBAL + f"{module}\n{name}\n".encode())


def _call(module: str, name: str, *arguments: Any) -> _Code:
    return _Code(_name(module, name) + _value(arguments) + pickle.REDUCE)


def _value(value: Any) -> _Code:
    def each(items: Any) -> bytes:
        return pickle.MARK + b"".join(map(_value, items))

    match value:
        case _Code():
            return value
        case None | bool():
            code = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}[value]
        case int() if (size := value.bit_length() // 8 + 1) < 256:
            code = pickle.LONG1 + bytes([size]) + value.to_bytes(size, "little", signed=True)
        case float():
            code = pickle.BINFLOAT + struct.pack(">d", value)
        case str():
            code = pickle.BINUNICODE + struct.pack("<I", len(text := value.encode(errors="surrogatepass"))) + text
        case bytes() | bytearray():
            code = _call("_codecs", "encode", value.decode("latin1"), "latin1")
        case complex():
            code = _call("builtins", "complex", value.real, value.imag)
        case set() | frozenset():
            code = _call("builtins", "set", list(value))
        case tuple():
            code = each(value) + pickle.TUPLE
        case list() | deque():
            code = pickle.EMPTY_LIST + each(value) + pickle.APPENDS
        case dict():
            code = pickle.EMPTY_DICT + each(part for item in value.items() for part in item) + pickle.SETITEMS
        case _:
            raise UnsupportedState(
                f"torch.load would refuse a number of {value.bit_length()} bits. Select the other leaves."
            )
    return _Code(code)
