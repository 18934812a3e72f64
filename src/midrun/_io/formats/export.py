"""Writing another tool's file or folder, so that what was there is replaced only by something complete."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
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
    folder_files: re.Pattern[str] | None = None  # for a folder format, the files that a new export replaces
    copied: tuple[str, ...] = ()  # files that are copied from the source's folder, if it has them


def export(exporter: Exporter, source: Source, data: Bytes, target: Folder, overwrite: bool) -> None:
    pattern = exporter.folder_files
    if target.is_file() if pattern else target.list():
        raise CheckpointExists(f"{target} is a {'file' if target.is_file() else 'folder'}. Choose another path.")
    folder, name = (target, "") if pattern else split(target)
    old = [each for each in folder.list() if (pattern.fullmatch(each) if pattern else each == name)]
    if old and not overwrite:
        raise CheckpointExists(f"{folder} already has {old[0]}. Choose another path, or ask to overwrite it.")
    with _staged(folder, old) as staging:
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
    while size := handle.readinto((buffer := scratch.get(_CHUNK))[:_CHUNK]):
        yield handle.tell() - size, size, buffer
