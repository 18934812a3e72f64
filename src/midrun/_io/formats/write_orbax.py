"""Writing one Orbax pytree, as `StandardCheckpointer` lays it out, with tensorstore alone. `orbax.py` reads it.

Arrays are marked as NumPy's, since Orbax would need a sharding, and so a list of devices, to load one of JAX's with no
target. With a target, each takes the target's type and sharding.
"""

import json
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from midrun._array import dtypes
from midrun._array.info import ArrayInfo
from midrun._errors import UnsupportedState
from midrun._io import names, tree, values
from midrun._io.formats.arrays import extra
from midrun._io.formats.export import Bytes, refuse
from midrun._io.formats.export_blocks import BLOCK_BYTES, block_shape, blocks
from midrun._io.source import Source
from midrun._io.tree import Branch, Saved, Value

_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
_INDEX, _KEY = 1, 2  # Orbax's two types of key
_NUMBERS = {bool: "bool", int: "int64", float: "float64"}
_EMPTY = {"list": "List", "deque": "List", "tuple": "Tuple", "record": "None"}  # the others are "Dict"
# What both midrun and tensorstore's zarr3 driver have.
_DTYPES = {*dtypes.SAFETENSORS, "complex128", "int4", "float8_e4m3b11fnuz"} - {"float8_e8m0fnu"}
_RANDOM_KEY = "jax:key:"


class _Leaf(NamedTuple):
    name: str  # midrun's
    path: tuple[tuple[str, int], ...]  # each key, and its type
    node: Saved

    @property
    def key(self) -> str:
        return ".".join(key for key, _ in self.path)


def write_orbax(source: Source, data: Bytes, folder: Path) -> None:
    started, root = time.time_ns(), tree.as_branch(source.tree)
    if root is None or not root.items:
        raise UnsupportedState(
            f"Orbax needs a tree with at least one leaf, and {source.folder} holds one bare value or none; nothing was "
            "written. Save it in a dict."
        )
    leaves = list(_leaves(root, "", ()))
    kinds = _kinds(source, leaves)
    _write_arrays(folder, _arrays(source, data, leaves, kinds))
    entries = {
        str(tuple(key for key, _ in leaf.path)): {
            "key_metadata": [{"key": key, "key_type": key_type} for key, key_type in leaf.path],
            "value_metadata": {"value_type": kind, "skip_deserialize": kind in ("Dict", *_EMPTY.values())},
        }
        for leaf, kind in zip(leaves, kinds, strict=True)
    }
    described = [_describe(leaf.key, source.info(leaf.node)) for leaf in leaves if type(leaf.node) is int]
    strings = {leaf.key: _value(source, leaf) for leaf, kind in zip(leaves, kinds, strict=True) if kind == "string"}
    options = {"use_ocdbt": True, "use_zarr3": True, "store_array_data_equal_to_fill_value": True}
    times = {"init_timestamp_nsecs": started, "commit_timestamp_nsecs": time.time_ns()}
    files = {
        "_strings.json": strings,
        "array_metadatas/process_0": {"array_metadatas": described},
        "_METADATA": {"tree_metadata": entries, **options, "custom_metadata": None},
        "_CHECKPOINT_METADATA": {"item_handlers": _HANDLER, "metrics": {}, **times, "custom_metadata": {}},
    }
    (folder / "array_metadatas").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "commit_success.txt").write_text("Checkpoint commit was successful.")  # Orbax needs it in a bucket


def _leaves(branch: Branch, name: str, path: tuple[tuple[str, int], ...]) -> Iterator[_Leaf]:
    for segment, child in branch.items.items():
        key = (segment, _INDEX) if branch.kind in tree.SEQUENCES else (str(branch.key(segment)), _KEY)
        inner = tree.as_branch(child)
        if inner is not None and inner.items:
            yield from _leaves(inner, names.join(name, segment), (*path, key))
        else:
            yield _Leaf(names.join(name, segment), (*path, key), child if inner is None else inner)


def _value(source: Source, leaf: _Leaf) -> Any:
    return source.decode(leaf.node.value) if type(leaf.node) is Value else None


def _kinds(source: Source, leaves: list[_Leaf]) -> list[str]:
    """Orbax's type for each leaf. Raises for those that have none."""
    kinds, problems, taken = list[str](), list[tuple[str, str]](), dict[str, str]()
    for leaf in leaves:
        node, value = leaf.node, _value(source, leaf)
        if taken.setdefault(leaf.key, leaf.name) != leaf.name:
            problems.append((leaf.name, f"would have the name {leaf.key!r}, as {taken[leaf.key]} has"))
        elif not values.is_utf8(leaf.key) or {"", ".", ".."}.intersection(leaf.key.split("/")):
            problems.append((leaf.name, f"cannot have the name {leaf.key!r}"))
        elif type(node) is Branch:
            kinds.append(_EMPTY.get(node.kind, "Dict"))
        elif type(node) is int and source.info(node).origin == "bytes":
            problems.append((leaf.name, "is of the type bytes"))
        elif type(node) is int and source.info(node).dtype not in _DTYPES:
            problems.append((leaf.name, f"has the dtype {source.info(node).dtype}"))
        elif type(node) is int:
            kinds.append("np.ndarray")
        elif type(value) is int and not -(2**63) <= value < 2**63:
            problems.append((leaf.name, "is a number of more than 64 bits"))
        elif type(value) in _NUMBERS:
            kinds.append("scalar")
        elif value is None or type(value) is str:
            kinds.append("None" if value is None else "string")
        else:
            problems.append((leaf.name, f"is of the type {type(value).__name__}"))
    refuse(problems, "Orbax")
    return kinds


def _arrays(
    source: Source, data: Bytes, leaves: list[_Leaf], kinds: list[str]
) -> Iterator[tuple[str, ArrayInfo, Iterator[memoryview]]]:
    for leaf, kind in zip(leaves, kinds, strict=True):
        if type(leaf.node) is int:
            yield leaf.key, source.info(leaf.node), data(leaf.name, leaf.node)
        elif kind == "scalar":
            dtype = _NUMBERS[type(value := _value(source, leaf))]
            yield leaf.key, ArrayInfo(dtype, (), "numpy"), iter([memoryview(np.array(value, dtype).tobytes())])


def _describe(key: str, info: ArrayInfo) -> dict[str, Any]:
    details = {"random_key_impl": info.origin.removeprefix(_RANDOM_KEY)} if _RANDOM_KEY in info.origin else None
    shapes = {"write_shape": info.shape, "chunk_shape": block_shape(info)}
    return {"array_metadata": {"param_name": key, **shapes, "ext_metadata": details}}


def _write_arrays(folder: Path, arrays: Iterable[tuple[str, ArrayInfo, Iterator[memoryview]]]) -> None:
    tensorstore = extra("tensorstore", "An export to Orbax")
    context = tensorstore.Context({"file_io_sync": False})  # the export syncs each file at the end
    base = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/"}}
    # Each commit makes a file, so small arrays share one.
    transaction, pending = tensorstore.Transaction(), 0

    def commit() -> None:
        try:
            transaction.commit_sync()
        except ValueError as error:  # which is how tensorstore reports a full disk
            raise OSError(str(error).partition(" [")[0]) from error

    for key, info, parts in arrays:
        metadata = {
            "shape": list(info.shape),
            "data_type": info.dtype,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(block_shape(info))}},
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
        }
        spec = {"driver": "zarr3", "kvstore": base | {"path": f"{key}/"}, "metadata": metadata}
        spec["store_data_equal_to_fill_value"] = True  # type: ignore[assignment]
        tensorstore.open(spec, create=True, context=context, transaction=transaction).result()
        array = tensorstore.open(spec, open=True, assume_metadata=True, context=context).result()
        for index, block in blocks(info, parts):
            array.with_transaction(transaction)[index].write(block).result()
            if (pending := pending + block.nbytes) >= BLOCK_BYTES:
                commit()
                transaction, pending = tensorstore.Transaction(), 0
    commit()
