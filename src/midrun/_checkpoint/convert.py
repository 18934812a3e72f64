"""`convert`: any checkpoint to another format, with no more than one array in memory."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from msgspec import structs

from midrun._arguments import flags
from midrun._array import dtypes, memory
from midrun._array.slices import Shape
from midrun._array.views import Window
from midrun._checkpoint.api import open_reader
from midrun._checkpoint.paths import check_free, is_ours
from midrun._distributed import job
from midrun._distributed.channel import Channel
from midrun._distributed.collective import convene
from midrun._errors import CheckpointExists, explained, warn
from midrun._io import names, read
from midrun._io.commit import Draft
from midrun._io.formats import export
from midrun._io.formats.native.source import Indirect, Reader
from midrun._io.snapshot import CHUNK, Snapshot
from midrun._io.storage import TIMEOUT, Folder, LocalFolder, PathLike, files, folder_at, split
from midrun._io.storage.folder import Upload
from midrun._io.tree import Branch, Saved
from midrun._io.write import Label, write
from midrun._state.surgery import Derive, Rename, Select, Surgery

Format = Literal["midrun", "huggingface", "safetensors", "torch"]

_BY_SUFFIX: dict[str, Format] = {".safetensors": "safetensors", ".pt": "torch", ".pth": "torch", ".bin": "torch"}
_READ_ONLY = (".npz", ".npy", ".h5", ".keras", ".ckpt", ".gguf", ".onnx")
_HUGGING_FACE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def convert(
    source: PathLike,
    destination: PathLike,
    *,
    to: Format | None = None,
    step: int | None = None,
    select: Select = None,
    rename: Rename = None,
    derive: Derive = None,
    dtype: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write any checkpoint that `load` reads in another format.

    Args:
        to: "midrun", "huggingface" (a folder), "safetensors" or "torch". By default a file's suffix decides, and
            anything else is midrun's.
        dtype: the name of a float type, to which float arrays are rounded.
        overwrite: replace what is there, once the new one is complete.

    The other keywords are those of `load`.
    """
    flags(overwrite=overwrite)
    Conversion(source, step, Surgery(select, rename, derive), dtype).write(destination, to, overwrite)


class Conversion:
    def __init__(self, source: PathLike, step: int | None, surgery: Surgery, dtype: str | None) -> None:
        if dtype is not None and (dtype not in dtypes.NAMES or dtypes.category(dtype) != "float"):
            raise ValueError(f"dtype is the name of a float type, such as 'bfloat16'; got {dtype!r}.")
        reader = self.reader = open_reader(source, step)
        self._surgery, self._sources = surgery, dict[int, int]()
        self.advance: Callable[[int], None] = lambda size: None
        surgery.apply_to_all(reader)
        warn_of_processes(reader)
        if not surgery.is_empty:
            reader.own = None
        if dtype is not None:
            reader.tree = _mapped(reader.tree, "", partial(self._rounded, dtype), {})

    def write(self, destination: PathLike, to: Format | None, overwrite: bool) -> None:
        target, root = folder_at(destination, writes=True), self.reader.tree
        suffix = os.path.splitext(target.path)[1]
        if to is None and suffix in _READ_ONLY:
            raise ValueError(f"midrun does not write {suffix} files. Choose .safetensors or .pt, or name the format.")
        to = to or _BY_SUFFIX.get(suffix, "midrun")
        if to not in get_args(Format):
            raise ValueError(f"to is 'midrun', 'huggingface', 'safetensors' or 'torch'; got {to!r}.")
        if to in ("huggingface", "safetensors") and not self._surgery.gives_names and type(root) is Branch:
            entries = list(root.items.values())
            self.reader.tree = entries[0] if [type(entry) for entry in entries] == [Branch] else root
        _write(self.reader, self._data, target, to, overwrite)

    def _rounded(self, dtype: str, name: str, array: int) -> int:
        info = self.reader.info(array)
        if dtypes.category(info.dtype) != "float" or not info.shape:  # a lone number may be a count of steps
            return array
        rounded = self.reader.add(Indirect(structs.replace(info, dtype=dtype), partial(self._box, name, array, dtype)))
        self._sources[rounded] = array
        return rounded

    def _box(self, name: str, array: int, dtype: str, box: Any) -> Any:
        return _round(name, read.read_array(self.reader, name, array, box), dtype)

    def _data(self, name: str, array: int) -> Iterator[memoryview]:
        for part in read.parts(self.reader, name, self._sources.get(array, array)):
            part = _round(name, part, self.reader.info(array).dtype)
            self.advance(part.nbytes)
            yield part.view(np.uint8).data


def warn_of_processes(reader: Reader) -> None:
    if apart := [name for name in reader.per_process if not name.startswith(names.OWN)]:
        warn(
            f"{len(apart)} leaves of {reader.folder}, such as {apart[0]}, differ between processes; taking process 0's."
        )


def _round(name: str, values: Any, dtype: str) -> Any:
    rounded = read.convert(values, dtypes.to_numpy(dtype))
    if rounded is not values and not np.isfinite(rounded).all() and (np.isfinite(values) > np.isfinite(rounded)).any():
        raise ValueError(f"{name} has values that are too large for {dtype}; nothing was written. Choose a wider type.")
    return rounded


def _write(reader: Reader, data: export.Bytes, target: Folder, to: str, overwrite: bool) -> None:
    if to == "midrun":
        _write_midrun(reader, data, target, overwrite)
        return
    with explained(
        f"convert {reader.folder} to {target}", "What was there is intact, unless its shards were being replaced."
    ):
        if target.is_file() if to == "huggingface" else target.list():
            raise CheckpointExists(f"{target} is a {'file' if target.is_file() else 'folder'}. Choose another path.")
        folder, name = (target, "") if to == "huggingface" else split(target)
        if not name and is_ours(folder, folder.list()):
            raise CheckpointExists(f"{folder} holds a midrun checkpoint or run. Choose another path.")
        old = [each for each in folder.list() if (each == name if name else _HUGGING_FACE.fullmatch(each))]
        if old and not overwrite:
            raise CheckpointExists(f"{folder} already has {old[0]}. Choose another path, or ask to overwrite it.")
        with _staged(folder, old) as staging:
            if to == "huggingface":
                export.write_hugging_face(reader, data, staging)
                kept = set(() if overwrite else folder.list())
                for each in {"config.json", "generation_config.json"} & ({*reader.folder.list()} - kept):
                    (staging / each).write_bytes(reader.folder.read(each))
            else:
                (export.write_torch if to == "torch" else export.write_safetensors)(reader, data, staging / name)


def _mapped(node: Saved, name: str, change: Callable[[str, int], int], done: dict[int, int]) -> Saved:
    if type(node) is Branch:
        items = {key: _mapped(child, names.join(name, key), change, done) for key, child in node.items.items()}
        return structs.replace(node, items=items)
    if type(node) is int and node not in done:
        done[node] = change(name, node)
    return done[node] if type(node) is int else node


class _Streamed(Window):
    """For a writer that asks for its bytes in order."""

    def __init__(self, parts: Iterator[memoryview], size: int) -> None:
        self.box, self.raw, self._parts, self._left, self._part = None, None, parts, size, memoryview(b"")

    def export(self, dtype: str, shape: Shape, start: int, out: memoryview) -> None:
        while out:
            self._part = self._part or next(self._parts)
            size = min(len(out), len(self._part))
            memory.copy(out[:size], self._part[:size])
            out, self._part, self._left = out[size:], self._part[size:], self._left - size
        if not self._left:
            self._parts, self._part = iter(()), memoryview(b"")


def _write_midrun(reader: Reader, data: export.Bytes, folder: Folder, overwrite: bool) -> None:
    snapshot, done = Snapshot(), dict[int, int]()

    def add(name: str, array: int) -> int:
        window = _Streamed(data(name, array), export.size_of(reader, array))
        return snapshot.add(name, structs.replace(reader.info(array), layout=0), [window])

    snapshot.tree = _mapped(reader.tree, "", add, done)
    snapshot.own = None if reader.own is None else _mapped(reader.own, names.OWN, add, done)
    snapshot.seal()
    label = Label(None, reader.manifest.metadata, reader.manifest.metrics)
    with convene(Channel(job.ALONE, TIMEOUT), f"save {folder}", "Whatever was there before is intact.") as meeting:
        meeting.lead(lambda: check_free(folder, overwrite))
        write(meeting, Draft(folder, replace=overwrite), snapshot, label)


@contextmanager
def _staged(folder: Folder, old: list[str]) -> Iterator[Path]:
    """Files are written in a folder of their own, and take their places only when all are complete."""
    local = isinstance(folder, LocalFolder)
    made = folder.create()
    try:
        with tempfile.TemporaryDirectory(prefix=".midrun-", dir=folder.path if local else None) as staging:
            yield Path(staging)
            # An index last, since it stands for the others.
            new = sorted(Path(staging).iterdir(), key=lambda file: file.suffix == ".json")
            for file in new if local else ():
                with file.open("r+b") as handle:
                    files.sync(handle.fileno())
            if len({file.name for file in new if file.suffix != ".json"}.intersection(old)) > 1:
                # Or a failure from here on would leave an index over the shards of two models.
                folder.delete(*(name for name in old if name.endswith(".index.json")))
                folder.sync()
            for file in new:
                if file.suffix == ".json":
                    folder.sync()
                if local:
                    os.replace(file, os.path.join(folder.path, file.name))
                    continue
                with file.open("r+b") as handle:
                    folder.write_all([Upload(file.name, file.stat().st_size, partial(_chunks, handle), steady=False)])
            folder.sync()
    except BaseException:
        if made:
            folder.remove()
        raise
    folder.delete(*set(old).difference(file.name for file in new))
    folder.sync()


def _chunks(handle: Any, scratch: memory.Scratch) -> Iterator[tuple[int, int, memoryview]]:
    while size := handle.readinto((buffer := scratch.get(CHUNK))[:CHUNK]):
        yield handle.tell() - size, size, buffer
