"""Reading Orbax's checkpoints, v0 and v1, without importing Orbax.

An Orbax step is a folder of *items*, each a pytree or a JSON value. A pytree's structure is in its `_METADATA` file,
and each of its arrays is a zarr array, which tensorstore reads on demand. An item of Grain's is shown as the text of
its files, and items with other handlers are reported as unreadable. In a bucket, tensorstore gets midrun's endpoint and
region, but finds the credentials by itself.
"""

import json
import os
import re
from collections import Counter
from typing import Any

from midrun._array.slices import strided
from midrun._errors import CheckpointError, CheckpointNotFound
from midrun._io import limits
from midrun._io.formats.arrays import extra
from midrun._io.formats.files import Malformed
from midrun._io.formats.foreign import Parsed, check_chunks, lazy_array, nested
from midrun._io.storage import Folder, stand_ins

_STEP_METADATA, _ITEM_METADATA = "_CHECKPOINT_METADATA", "_METADATA"
_EMPTY: dict[str, Any] = {"None": None, "Dict": {}, "List": [], "Tuple": (), "NamedTuple": ()}
_UNNAMED = ("default", "pytree", "state")  # what Orbax calls an item that was given no name
_GRAIN_FILE = re.compile(r"(process|shard_state|midrun)_[\w.-]+\.json")
_ITEM_FILE = re.compile(r"_.*|d|manifest\.ocdbt|ocdbt\.process_\d+|array_metadatas")
_STEP_NAME = re.compile(r"(?:(?:step|checkpoint)_)?(\d+)")


def is_orbax(names: list[str]) -> bool:
    return _STEP_METADATA in names or _ITEM_METADATA in names


def steps(folder: Folder, names: list[str]) -> dict[int, Folder]:
    """The step folders of a `CheckpointManager`'s directory, in ascending order."""
    found = [(*name.rpartition("_")[::2], name) for name in sorted(names) if "tmp" not in name]
    prefixes = Counter(prefix for prefix, last, _ in found if last.isdecimal())
    # A run has one prefix. Others are copies, such as backup_20240101.
    chosen = max(prefixes, key=lambda prefix: (not prefix, prefixes[prefix]), default="")
    numbered = {int(last): name for prefix, last, name in found if prefix == chosen and last.isdecimal()}
    children = ((step, folder.child(numbered[step])) for step in sorted(numbered))
    return {step: child for step, child in children if is_orbax(child.list())}


def read(folder: Folder, step: int | None = None) -> Parsed:
    folder.check_readable()
    names = folder.list()
    stand_ins.check_all(folder, {_STEP_METADATA}.intersection(names))
    head = json.loads(folder.read(_STEP_METADATA)) if _STEP_METADATA in names else {}
    if "orbax-checkpoint-tmp" in os.path.basename(folder.path) or not head.get("commit_timestamp_nsecs", True):
        raise CheckpointNotFound(f"Orbax has not finished its save to {folder}. Wait for it, or use another step.")
    unreadable = []
    if _ITEM_METADATA in names:
        state = _read_item(folder)
    else:
        listed = {name: folder.child(name).list() for name in sorted(names)}
        state = {name: _read_item(folder.child(name)) for name, files in listed.items() if _ITEM_METADATA in files}
        for name, files in listed.items():
            for file in {"metadata", "data.json"}.intersection(files) if name not in (*state, "metrics") else ():
                state[name] = json.loads(folder.child(name).read(file))
            if positions := [file for file in files if _GRAIN_FILE.fullmatch(file)]:
                state[name] = {file: folder.child(name).read(file).decode() for file in sorted(positions)}
        handlers = head.get("item_handlers")
        items = {name for name, files in listed.items() if files} | set(handlers if isinstance(handlers, dict) else ())
        unreadable = sorted(items - state.keys() - {"metrics"})
        if not state:
            raise CheckpointError(f"{folder} has no item that midrun can read. Load it with Orbax.")
        if len(state) == 1 and next(iter(state)) in _UNNAMED:
            [state] = state.values()
    if step is None and (named := _STEP_NAME.fullmatch(os.path.basename(folder.path))):
        step = int(named[1])
    custom = head.get("custom_metadata")
    return Parsed(
        "Orbax",
        state,
        custom if isinstance(custom, dict) else {},
        step,
        unreadable=unreadable,
        expansion=limits.ZSTD_EXPANSION,
    )


def _read_item(folder: Folder) -> Any:
    """One pytree, with lazy arrays as its leaves."""
    stand_ins.check_all(folder, filter(_ITEM_FILE.fullmatch, folder.list()))
    tensorstore, metadata = extra("tensorstore", folder), json.loads(folder.read(_ITEM_METADATA))
    strings = json.loads(folder.read("_strings.json")) if folder.has("_strings.json") else {}
    context, keys, pending = tensorstore.Context(), _key_types(folder), []
    for entry in metadata["tree_metadata"].values():
        path = tuple(int(key["key"]) if key["key_type"] == 1 else key["key"] for key in entry["key_metadata"])
        name, kind = ".".join(map(str, path)), entry["value_metadata"]["value_type"]
        if kind in _EMPTY or kind == "string":
            pending.append((path, kind, name, None))
            continue
        if metadata.get("use_ocdbt", folder.has("manifest.ocdbt")):
            store = {"driver": "ocdbt", "base": _kvstore(folder), "path": f"{name}/"}
        elif ".." in name.split("/") or name.startswith("/"):
            raise Malformed(f"it names the folder {name!r}, which is outside its own")
        else:
            stand_ins.check_all(folder, [name])  # now, since a chunk that is not there may read as zeros
            store = _kvstore(folder.child(name))
        # Otherwise a chunk that is missing would read as zeros.
        complete = {"fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value")}
        spec = {"driver": "zarr3" if metadata.get("use_zarr3") else "zarr", "kvstore": store} | complete
        pending.append((path, kind, name, tensorstore.open(spec, open=True, read=True, context=context)))
    leaves = []
    for path, kind, name, opening in pending:
        if opening is None:
            leaves.append((path, strings[name] if kind == "string" else _EMPTY[kind]))
            continue
        array = opening.result()
        check_chunks(name, array.dtype.numpy_dtype.itemsize, array.shape, array.chunk_layout.write_chunk.shape or ())
        if kind != "scalar":
            origin = f"jax:key:{keys[name]}" if name in keys else "jax" if kind == "jax.Array" else "numpy"
            leaves.append((path, _array(array, origin)))
        elif array.size == 1:
            leaves.append((path, array.read().result().item()))
        else:
            raise Malformed(f"the number {name} has the shape {array.shape}")
    return nested(leaves)


def _array(store: Any, origin: str) -> Any:
    # Coarse, since each read decompresses whole chunks.
    return lazy_array(
        store.dtype.numpy_dtype, store.shape, origin, lambda slice_: store[strided(slice_)].read().result(), coarse=True
    )


def _kvstore(folder: Folder) -> dict[str, Any]:
    """The folder, as the spec of a tensorstore key-value store."""
    path = folder.path
    scheme, is_url, rest = path.partition("://")
    if not is_url:
        return {"driver": "file", "path": f"{path}/"}
    if scheme not in ("gs", "s3"):
        raise CheckpointError(
            f"{path} is Orbax's, which midrun reads only from a folder, gs:// or s3://. Copy it there."
        )
    bucket, _, prefix = rest.partition("/")
    store = {"driver": "gcs" if scheme == "gs" else "s3", "bucket": bucket, "path": f"{prefix}/"}
    if (address := folder.s3_address()) is not None:
        store |= {"aws_region": address.region} | ({"endpoint": address.endpoint} if address.endpoint else {})
    return store


def _key_types(folder: Folder) -> dict[str, str]:
    """By name, the implementation of each array that holds JAX random keys."""
    home = folder.child("array_metadatas")
    entries = json.loads(home.read("process_0"))["array_metadatas"] if home.has("process_0") else []
    extras = {(array := entry["array_metadata"])["param_name"]: array.get("ext_metadata") or {} for entry in entries}
    return {name: found["random_key_impl"] for name, found in extras.items() if "random_key_impl" in found}
