"""Writing another tool's file or folder, so that what was there is replaced only by something complete."""

import itertools
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any

from midrun._array import memory
from midrun._errors import CheckpointExists, UnsupportedState, table
from midrun._io.source import Source
from midrun._io.storage import Folder, LocalFolder, files, split
from midrun._io.storage.folder import Upload

# The bytes of an array, in parts, given its name and number.
Bytes = Callable[[str, int], Iterator[memoryview]]
_CHUNK = 2 << 20


@dataclass(frozen=True)
class Exporter:
    write: Callable[[Source, Bytes, Path], None]  # to a local file, or for a folder format into a local folder
    suffixes: tuple[str, ...] = ()  # of the destinations that mean this format
    is_flat: bool = False  # it holds named arrays and no tree, so a state with one entry is written as that entry
    has_own_names: bool = False  # the other tool names the arrays, so they cannot be renamed
    folder_files: re.Pattern[str] | None = None  # for a folder format, the files that a new export replaces
    indexes: tuple[str, ...] = ()  # the names of those by which a reader knows that it is complete, in order
    depth: int = 0  # how many folders deep those files lie
    is_whole_folder: bool = False  # no other files may lie beside them
    copied: tuple[str, ...] = ()  # files that are copied from the source's folder, if it has them


def export(exporter: Exporter, source: Source, data: Bytes, target: Folder, overwrite: bool) -> None:
    pattern = exporter.folder_files
    if target.is_file() if pattern else target.list():
        raise CheckpointExists(f"{target} is a {'file' if target.is_file() else 'folder'}. Choose another path.")
    folder, name = (target, "") if pattern else split(target)
    present = list(_paths(folder, exporter.depth))
    old = [each for each in present if (pattern.fullmatch(each) if pattern else each == name)]
    if exporter.is_whole_folder and (others := sorted(set(present).difference(old))):
        raise CheckpointExists(
            f"{folder} has {others[0]}, and this format needs a folder to itself. Choose another path."
        )
    _check_free(folder, old, overwrite)
    with _staged(folder, old, exporter.indexes, overwrite) as staging:
        exporter.write(source, data, staging / name)
        if exporter.copied:
            kept = () if overwrite else folder.list()
            for each in set(exporter.copied).intersection(source.folder.list()).difference(kept):
                (staging / each).write_bytes(source.folder.read(each))


def refuse(problems: list[tuple[str, str]], what: str) -> None:
    if problems:
        raise UnsupportedState(
            f"{what} cannot hold {len(problems)} of the leaves; nothing was written.\n{table(problems[:20])}\n"
            "Select the others, such as the model alone."
        )


def _check_free(folder: Folder, old: list[str], overwrite: bool) -> None:
    if old and not overwrite:
        raise CheckpointExists(f"{folder} already has {old[0]}. Choose another path, or ask to overwrite it.")


def _paths(folder: Folder, depth: int) -> Iterator[str]:
    """Of what is in the folder, down to `depth` folders below it. With a depth, hidden ones are left out."""
    for name in folder.list():
        child = folder.child(name)
        if depth and name.startswith("."):
            continue
        if depth and not child.is_link() and not child.is_file():
            yield from (f"{name}/{path}" for path in _paths(child, depth - 1))
        else:
            yield name


def _place(folder: Folder, path: str) -> tuple[Folder, str]:
    *parents, name = path.split("/")
    return reduce(lambda parent, each: parent.child(each), parents, folder), name


def _has(folder: Folder, path: str) -> bool:
    home, name = _place(folder, path)
    return home.has(name)


def _delete(folder: Folder, paths: Iterable[str]) -> None:
    """Durably, and with the folders that this leaves empty."""
    for parent, listed in itertools.groupby(sorted(paths, key=posixpath.split, reverse=True), posixpath.dirname):
        home = _place(folder, posixpath.join(parent, ""))[0]
        home.delete(*map(posixpath.basename, listed))
        home.sync()
        if parent:
            home.remove()
    folder.sync()


@contextmanager
def _staged(folder: Folder, old: list[str], indexes: tuple[str, ...], overwrite: bool) -> Iterator[Path]:
    """Files are written in a folder of their own, and take their places only when all are complete."""

    def rank(path: str) -> int:
        """Indexes go last, since they stand for the others."""
        return indexes.index(name) if (name := posixpath.basename(path)) in indexes else -1

    local = isinstance(folder, LocalFolder)
    made = folder.create()
    try:
        with tempfile.TemporaryDirectory(prefix=".midrun-", dir=folder.path if local else None) as temporary:
            yield (staging := Path(temporary))
            written = (file.relative_to(staging).as_posix() for file in staging.rglob("*") if file.is_file())
            new = sorted(written, key=lambda path: (rank(path), path.endswith(".json"), path))
            # In the folders that only the writer knew of, such as those of further PEFT adapters.
            taken = [path for path in new if "/" in path and path not in old and _has(folder, path)]
            _check_free(folder, taken, overwrite)
            for path in new if local else ():
                with (staging / path).open("r+b") as handle:
                    files.sync(handle.fileno())
            if len(replaced := [*set(new).intersection(old), *taken]) > 1 and min(map(rank, replaced)) < 0:
                # Or a failure from here on would leave an index over the files of two models.
                _delete(folder, (path for path in [*old, *taken] if rank(path) >= 0))
            for _, paths in itertools.groupby(new, rank):
                _move(staging, list(paths), folder)
    except BaseException:
        if made:
            folder.remove()
        raise
    _delete(folder, set(old).difference(new))


def _move(staging: Path, paths: list[str], folder: Folder) -> None:
    """Durably."""
    homes: dict[str, Folder] = {}
    for path in paths:
        (home, name), file = _place(folder, path), staging / path
        if homes.setdefault(home.path, home) is home:
            home.create()
        if isinstance(home, LocalFolder):
            os.replace(file, os.path.join(home.path, name))
            continue
        with file.open("r+b") as handle:
            home.write_all([Upload(name, file.stat().st_size, partial(_chunks, handle), steady=False)])
    for home in homes.values():
        home.sync()


def _chunks(handle: Any, scratch: memory.Scratch) -> Iterator[tuple[int, int, memoryview]]:
    while size := handle.readinto((buffer := scratch.get(_CHUNK))[:_CHUNK]):
        yield handle.tell() - size, size, buffer
