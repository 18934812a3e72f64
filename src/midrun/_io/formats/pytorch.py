"""Files of `torch.save`, and folders of `torch.distributed.checkpoint`."""

import io
import math
import zipfile
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from midrun._array import dtypes, slices
from midrun._array.info import ArrayInfo
from midrun._array.slices import Slice
from midrun._errors import CheckpointError
from midrun._io.formats import pickles
from midrun._io.formats.files import File, Malformed
from midrun._io.formats.foreign import Parsed, nested
from midrun._io.plan_read import LazyArray
from midrun._io.storage import Folder, stand_ins

_MAGIC = 0x1950A86A20F9469CFC6C


def read_archive(file: File, archive: zipfile.ZipFile) -> Parsed:
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

    def read(name: str) -> bytes:
        member = file.member(entries[name])
        return archive.read(entries[name]) if member is None else member.read()

    if "byteorder" in entries and read("byteorder") != b"little":
        raise Malformed("it is big-endian")

    def find(key: str) -> File:
        if (member := file.member(entries[f"data/{key}"])) is None:
            raise Malformed("it was compressed after torch had written it")
        return member

    if entries["data.pkl"].file_size > 8 * file.size:
        raise Malformed("it was compressed after torch had written it")
    state, _ = pickles.load(io.BytesIO(read("data.pkl")), find)
    return Parsed("torch.save", state, archives=[file])


def read_legacy(file: File) -> Parsed:
    """The format before torch 1.6: five pickles, and then each storage after its length."""
    stream, places = file.stream(), dict[str, File]()
    if pickles.load(stream)[0] != _MAGIC:
        raise CheckpointError(
            f"{file.name} is a pickle, and not one of torch.save. Load it with the tool that wrote it."
        )
    _, _, (state, storages), (keys, _) = (pickles.load(stream, places.__getitem__) for _ in range(4))
    position = stream.tell()
    for key in keys:
        size = int.from_bytes(file.part(position, 8).read(), "little") * dtypes.itemsize(storages[key].dtype)
        places[key], position = file.part(position + 8, size), position + 8 + size
    return Parsed("torch.save", state)


def read_distributed(folder: Folder) -> Parsed:
    stand_ins.check(folder, ".metadata")
    metadata = pickles.load(File(folder, ".metadata").stream())[0].state
    files = cache(partial(File, folder))
    stored: dict[tuple[str, Any], File] = {}
    for index, place in metadata["storage_data"].items():
        if place.state.get("transform_descriptors"):
            raise CheckpointError(f"{folder} was saved with an extension, such as compression. Load it with torch.")
        part = files(place.state["relative_path"]).part(place.state["offset"], place.state["length"])
        stored[index.state["fqn"], index.state.get("offset")] = part
    leaves = []
    for name, entry in metadata["state_dict_metadata"].items():
        # Each value, and each chunk of a tensor, is a whole file of `torch.save`.
        leaf = _chunked(name, entry.state, stored) if entry.state else _embedded(stored[name, None])
        leaves.append((tuple((metadata.get("planner_data") or {}).get(name, [name])), leaf))
    return Parsed("DCP", nested(leaves), archives=list(stored.values()))


def _embedded(file: File) -> Any:
    return read_archive(file, file.archive()).state


def _chunked(name: str, entry: dict[str, Any], stored: dict[tuple[str, Any], File]) -> LazyArray:
    dtype, shape = entry["properties"].state[0].removeprefix("torch."), tuple(entry["size"])
    chunks = {
        tuple(
            range(at, at + size) for at, size in zip(chunk.state["offsets"], chunk.state["sizes"], strict=True)
        ): stored[name, chunk.state["offsets"]]
        for chunk in entry["chunks"]
        if all(chunk.state["sizes"])
    }
    if sum(math.prod(slices.extent(held)) for held in chunks) != math.prod(shape):
        raise Malformed(f"its chunks do not add up to {name}")
    opened = cache(lambda held: _embedded(chunks[held]).resolved())

    def get(slice_: Slice) -> NDArray[Any]:
        out = np.zeros(slices.extent(slice_), dtypes.to_numpy(dtype))
        for held in chunks:
            if shared := slices.overlap(held, slice_):
                if (opened(held).info.dtype, opened(held).info.shape) != (dtype, slices.extent(held)):
                    raise Malformed(f"a chunk of {name} is not what its metadata says")
                out[shared[1]] = opened(held).get(tuple(range(part.start, part.stop, part.step) for part in shared[0]))
        return out

    return LazyArray(ArrayInfo(dtype, shape, "torch:cpu"), get)
