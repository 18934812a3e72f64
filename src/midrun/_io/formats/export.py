"""Writing a saved tree as other tools' files, one block of an array at a time."""

import json
import math
import pickle
import struct
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from msgspec import structs

from midrun._array import dtypes, slices
from midrun._errors import UnsupportedState, table
from midrun._io import names, tree
from midrun._io.formats.native import pack
from midrun._io.formats.native.source import Reader
from midrun._io.tree import Branch, Saved, Value
from midrun._state.world_size import find

# The bytes of an array, by its name and number.
Bytes = Callable[[str, int], Iterator[memoryview]]

SHARD_BYTES = 5_000_000_000
_TORCH_DTYPES = {*dtypes.SAFETENSORS, "complex128"}


def write_safetensors(reader: Reader, data: Bytes, file: Path) -> None:
    _safetensors(reader, _flat(reader), data, file)


def write_hugging_face(reader: Reader, data: Bytes, folder: Path) -> None:
    shards: list[dict[str, int]] = [{}]
    sizes = [0]
    for name, array in _flat(reader).items():
        if shards[-1] and sizes[-1] + size_of(reader, array) > SHARD_BYTES:
            shards, sizes = [*shards, {}], [*sizes, 0]
        shards[-1][name] = array
        sizes[-1] += size_of(reader, array)
    if len(shards) == 1:
        _safetensors(reader, shards[0], data, folder / "model.safetensors")
        return
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        _safetensors(reader, shard, data, folder / file)
        places |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": sum(sizes)}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def size_of(reader: Reader, array: int) -> int:
    info = reader.info(array)
    return math.prod(info.shape) * dtypes.itemsize(info.dtype)


def _flat(reader: Reader) -> dict[str, int]:
    """With dots between the segments."""
    flat, problems = dict[str, int](), []
    for name, leaf in tree.leaves(reader.tree):
        key = ".".join(names.string_key(segment.removeprefix("#")) for segment in name.split("/"))
        if type(leaf) is not int or reader.info(leaf).dtype not in dtypes.SAFETENSORS:
            problems.append(
                (name, "is no array" if type(leaf) is not int else f"has the dtype {reader.info(leaf).dtype}")
            )
        elif key in flat or key in ("", "__metadata__"):
            problems.append((name, f"cannot have the name {key!r}"))
        else:
            flat[key] = leaf
    _refuse(problems, "safetensors")
    return flat


def _refuse(problems: list[tuple[str, str]], what: str) -> None:
    if problems:
        raise UnsupportedState(
            f"{what} cannot hold {len(problems)} of the leaves; nothing was written.\n{table(problems[:20])}\n"
            "Select the others, such as the model alone."
        )


def _safetensors(reader: Reader, arrays: dict[str, int], data: Bytes, file: Path) -> None:
    # Widest first, so that each is aligned.
    ordered = sorted(arrays.items(), key=lambda item: -dtypes.itemsize(reader.info(item[1]).dtype))
    with file.open("wb") as out:
        out.write(
            pack.header((name, (info := reader.info(n)).dtype, info.shape, size_of(reader, n)) for name, n in ordered)
        )
        for name, array in ordered:
            out.writelines(data(name, array))


def write_torch(reader: Reader, data: Bytes, file: Path) -> None:
    root = _by_position(reader, reader.tree)
    arrays = {leaf: name for name, leaf in tree.leaves(root) if type(leaf) is int}
    odd = [(name, reader.info(array).dtype) for array, name in arrays.items()]
    _refuse([(name, f"has the dtype {dtype}") for name, dtype in odd if dtype not in _TORCH_DTYPES], "torch")
    with file.open("wb") as out, zipfile.ZipFile(out, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.PROTO + b"\2" + _pickled(reader, root) + pickle.STOP)
        archive.writestr("archive/byteorder", "little")
        for array, name in arrays.items():
            with _aligned(archive, out, f"archive/data/{array}") as member:
                member.writelines(data(name, array))
        archive.writestr("archive/version", "3\n")


def _by_position(reader: Reader, node: Any) -> Any:
    """With each optimizer as its `state_dict()`. `load_state_dict` would take midrun's layout, and drop its slots."""
    if type(node) is not Branch:
        return node
    if node.kind != "record" or not {"param_groups", "state", "grads"} <= node.items.keys():
        return structs.replace(node, items={key: _by_position(reader, child) for key, child in node.items.items()})
    parts: Any = node.items
    groups, slots, count = dict[str, Saved](), dict[int, Saved](), 0
    for key, group in parts["param_groups"].items.items():
        listed = dict(enumerate(reader.decode(group.items["params"].value), count))
        slots |= {
            n: found for n, name in listed.items() if (found := find(parts["state"], name.split("/"))) is not None
        }
        groups[key], count = (
            structs.replace(group, items=group.items | {"params": Value([*listed])}),
            count + len(listed),
        )
    state = Branch("dict", {f"#{n}": found for n, found in slots.items()}, {f"#{n}": n for n in slots})
    return Branch(
        "dict", getattr(parts.get("extra"), "items", {}) | {"state": state, "param_groups": Branch("list", groups)}
    )


def _aligned(archive: zipfile.ZipFile, out: IO[bytes], name: str) -> IO[bytes]:
    """To 64 bytes, for `torch.load(mmap=True)`. The header has 30 bytes, the name, this field and that of zip64."""
    entry = zipfile.ZipInfo(name)
    padding = -(out.tell() + 30 + len(name) + 4 + 20) % 64
    entry.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
    return archive.open(entry, "w", force_zip64=True)


class _Code(bytes):
    """Of a value that is pickled already."""


def _pickled(reader: Reader, node: Saved) -> _Code:
    """By hand: `pickle` would need torch in order to name it, and uses opcodes that `weights_only` refuses."""
    if type(node) is int:
        info = reader.info(node)
        identity = ("storage", _name("torch.storage", "UntypedStorage"), str(node), "cpu", size_of(reader, node))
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
        return _value(node.container({segment: _pickled(reader, child) for segment, child in node.items.items()}))
    return _value(reader.decode(getattr(node, "value", None)))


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
