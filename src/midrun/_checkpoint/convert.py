"""`convert`: any checkpoint to another format, with no more than one array in memory."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from msgspec import structs

from midrun._arguments import flags
from midrun._array import dtypes, memory
from midrun._array.slices import Shape
from midrun._array.views import ShardView
from midrun._checkpoint.api import open_source, start_save
from midrun._checkpoint.paths import is_ours
from midrun._checkpoint.save import Destination
from midrun._distributed import job
from midrun._errors import CheckpointExists, explained, warn
from midrun._io import names, plan_read, read
from midrun._io.formats import export_notes
from midrun._io.formats.export import Exporter, export
from midrun._io.formats.exporters import EXPORTERS, NOT_WRITTEN
from midrun._io.formats.native.commit import Draft
from midrun._io.plan_read import LazyArray
from midrun._io.snapshot import Snapshot
from midrun._io.source import Source, add_lazy
from midrun._io.storage import Folder, PathLike, folder_at
from midrun._io.tree import Branch, map_arrays
from midrun._progress import Progress, progress_bar
from midrun._state import adapters
from midrun._state.surgery import Derive, Rename, Select, Surgery

FORMATS = ("midrun", *EXPORTERS)


def convert(
    source: PathLike,
    destination: PathLike,
    *,
    to: str | None = None,
    step: int | None = None,
    select: Select = None,
    rename: Rename = None,
    derive: Derive = None,
    dtype: str | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
) -> None:
    """Write any checkpoint that `load` reads in another format, with at most one array in memory.

    Args:
        source: Anything that `load` reads.
        destination: A folder or file, or the bucket URL of one.
        to: For a folder, "midrun", "huggingface", "orbax" or "peft". For a file, "safetensors", "torch", "lightning"
            or "keras". By default a file's suffix decides, and any other destination is midrun's format.
        step: Which step of a run. By default the newest.
        select: As for `load`.
        rename: As for `load`.
        derive: As for `load`.
        dtype: The name of a float type, to which float arrays are rounded.
        overwrite: Replace what is there, once the new one is complete.
        progress: As for `load`.

    Raises:
        UnsupportedState: The format cannot hold some leaves. Select the others.
        CheckpointError: The destination is taken, the source cannot be read, or the storage failed.

    Example:
        >>> import midrun, numpy as np
        >>> midrun.save("ckpt", {"model": {"w": np.ones(2)}, "step": 7})
        >>> midrun.convert("ckpt", "model.safetensors", select="model", dtype="float16")
        >>> midrun.load("model.safetensors")
        {'w': array([1., 1.], dtype=float16)}
    """
    flags(overwrite=overwrite, progress=progress)
    conversion = Conversion(open_source(source, step), Surgery(select, rename, derive), dtype)
    with progress_bar("Converting", progress) as bar:
        conversion.write(destination, to, overwrite, bar)


class Conversion:
    """`source` is what will be written. A format that takes only a model from it leaves the sizes in `picked`."""

    def __init__(self, source: Source, surgery: Surgery, dtype: str | None) -> None:
        if dtype is not None and (dtype not in dtypes.NAMES or dtypes.category(dtype) != "float"):
            raise ValueError(f"dtype is the name of a float type, such as 'bfloat16'; got {dtype!r}.")
        self._surgery, self._unrounded = surgery, dict[int, int]()
        self._progress, self.picked = Progress(), list[int]()
        source = edited(source, surgery)
        warn_of_ranks(source)
        source = source if surgery.is_empty else source.replace(internal=None)
        self.source = source if dtype is None else self._rounded(source, dtype)

    def write(self, destination: PathLike, to: str | None, overwrite: bool, progress: Progress) -> None:
        self._progress = progress
        progress.expect(self.source.total_size())
        target = folder_at(destination, writes=True)
        to = to or _format_by_suffix(target.path)
        if to not in FORMATS:
            raise ValueError(f"to is {', '.join(map(repr, FORMATS[:-1]))} or {FORMATS[-1]!r}; got {to!r}.")
        if to in EXPORTERS:
            self._export(to, EXPORTERS[to], target, overwrite)
        else:
            self._save(target, overwrite)

    def _export(self, to: str, exporter: Exporter, target: Folder, overwrite: bool) -> None:
        source = self.source
        if exporter.has_own_names and self._surgery.gives_names:
            raise ValueError(f"With to={to!r}, that library decides the names. Leave out rename= and derive=.")
        if exporter.is_flat and not self._surgery.gives_names and type(source.tree) is Branch:
            entries = list(source.tree.items.values())
            source = source.replace(tree=entries[0]) if [type(entry) for entry in entries] == [Branch] else source
        for layout in adapters.saved_layouts():
            source = layout.for_export(source, to)
        outcome = "What was there is intact, unless its files were being replaced."
        with explained(f"convert {source.folder} to {target}", outcome):
            if exporter.folder_files and is_ours(target, target.list()):
                raise CheckpointExists(f"{target} holds a midrun checkpoint or run. Choose another path.")
            export(exporter, source, self._picked_data if exporter.has_own_names else self._data, target, overwrite)

    def _save(self, folder: Folder, overwrite: bool) -> None:
        source, snapshot, done = self.source, Snapshot(), dict[int, int]()

        def add(name: str, array: int) -> int:
            view = _Streamed(self._data(name, array), source.size_of(array))
            return snapshot.add(name, structs.replace(source.info(array), layout=0), [view])

        snapshot.tree = map_arrays(source.tree, "", add, done)
        snapshot.internal = None if source.internal is None else map_arrays(source.internal, names.INTERNAL, add, done)
        snapshot.seal()
        with start_save(folder, job.ALONE, overwrite) as save:
            save.snapshot, save.metadata, save.metrics = (
                snapshot,
                dict(source.metadata),
                source.current_metrics() or None,
            )
            save.store(Destination(Draft(folder, replace=overwrite)))

    def _rounded(self, source: Source, dtype: str) -> Source:
        lazy = dict(source.lazy)

        def get(name: str, array: int, slice_: Any) -> Any:
            return _round(name, read.read_array(source, name, array, slice_), dtype)

        def rounded(name: str, array: int) -> int:
            info = source.info(array)
            if dtypes.category(info.dtype) != "float" or not info.shape:  # a lone number may be a count of steps
                return array
            number = add_lazy(lazy, LazyArray(structs.replace(info, dtype=dtype), partial(get, name, array)))
            self._unrounded[number] = array
            return number

        return source.replace(tree=map_arrays(source.tree, "", rounded, {}), lazy=lazy)

    def _picked_data(self, name: str, array: int) -> Iterator[memoryview]:
        self.picked.append(self.source.size_of(array))
        return self._data(name, array)

    def _data(self, name: str, array: int) -> Iterator[memoryview]:
        # From the unrounded array, which may be cheaper to read whole than in parts.
        for part in read.parts(self.source, name, self._unrounded.get(array, array)):
            part = _round(name, part, self.source.info(array).dtype)
            self._progress.advance(part.nbytes)
            yield part.view(np.uint8).data


def edited(source: Source, surgery: Surgery) -> Source:
    """All that the surgery leaves. A model that keeps its names can still be exported."""
    result = surgery.apply_to_all(source)
    if surgery.is_empty or surgery.gives_names:
        return result
    return result.replace(tree=export_notes.carry(source.tree, result.tree))


def warn_of_ranks(source: Source) -> None:
    if differ := [name for name in source.per_rank if not name.startswith(names.INTERNAL)]:
        warn(
            f"{len(differ)} leaves of {source.folder}, such as {differ[0]}, differ between processes; "
            "taking process 0's."
        )


def _format_by_suffix(path: str) -> str:
    to = next((name for name, exporter in EXPORTERS.items() if path.endswith(exporter.suffixes)), "midrun")
    if to == "midrun" and (suffix := os.path.splitext(path)[1]) in NOT_WRITTEN:
        written = ", ".join(each for exporter in EXPORTERS.values() for each in exporter.suffixes)
        raise ValueError(f"midrun does not write {suffix} files. Choose one of {written}, or name the format.")
    return to


def _round(name: str, values: Any, dtype: str) -> Any:
    rounded = plan_read.convert(values, dtypes.to_numpy(dtype))
    if rounded is not values and not np.isfinite(rounded).all() and (np.isfinite(values) > np.isfinite(rounded)).any():
        raise ValueError(f"{name} has values that are too large for {dtype}; nothing was written. Choose a wider type.")
    return rounded


class _Streamed(ShardView):
    """For a writer that asks for its bytes in order."""

    def __init__(self, parts: Iterator[memoryview], size: int) -> None:
        self.slice, self.raw, self._parts, self._left, self._part = None, None, parts, size, memoryview(b"")

    def export(self, dtype: str, shape: Shape, start: int, out: memoryview) -> None:
        while out:
            self._part = self._part or next(self._parts)
            size = min(len(out), len(self._part))
            memory.copy(out[:size], self._part[:size])
            out, self._part, self._left = out[size:], self._part[size:], self._left - size
        if not self._left:
            self._parts, self._part = iter(()), memoryview(b"")
