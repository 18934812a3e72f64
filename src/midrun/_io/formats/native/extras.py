"""Files for other tools that are committed with a checkpoint, such as the `config.json` that `from_pretrained` needs.

Their names are fixed by those tools, and so cannot start with the save's token. A list of them that does is written
first, so that they can be deleted after a kill too. midrun never loads from them; only `verify` checks them.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from midrun._array.memory import Scratch
from midrun._errors import CheckpointError
from midrun._io.storage import Folder, files

_LIST = "-00000.files.json"
_CHUNK = 2 << 20


class PackLink(NamedTuple):
    """Another name for a pack."""

    pack: str


# Given the pack that holds each exported array, by its key: the files by their relative paths. A `Path` is a file on
# the same file system, which is moved. It is called on rank 0, in the background.
ExtraFiles = Callable[[dict[str, str]], Mapping[str, bytes | Path | PackLink]]


def write(folder: Folder, token: str, extras: Mapping[str, bytes | Path | PackLink]) -> dict[str, str]:
    """Returns their checksums."""
    folder.write(token + _LIST, msgspec.json.encode(list(extras)))
    folder.sync()
    checksums: dict[str, str] = {}
    for path, content in extras.items():
        parent, name = _place(folder, path)
        if parent is not folder:
            parent.create()
        parent.delete(name)  # it may be a link to the files of the save that this one replaces
        if isinstance(content, PackLink):
            if not folder.share(content.pack, parent, name):
                parent.write(name, folder.read(content.pack))
        elif isinstance(content, bytes):
            parent.write(name, content)
        else:
            with content.open("r+b") as file:
                files.sync(file.fileno())
            os.replace(content, os.path.join(parent.path, name))
        checksums[path] = xxhash.xxh3_128_hexdigest(content) if isinstance(content, bytes) else _checksum(parent, name)
        if parent is not folder:
            parent.sync()
    return checksums


def first_damaged(folder: Folder, checksums: Mapping[str, str]) -> str | None:
    for path, checksum in checksums.items():
        try:
            parent, name = _place(folder, path)
            if not parent.has(name) or _checksum(parent, name) != checksum:
                return path
        except (ValueError, EOFError, FileNotFoundError):
            return path
    return None


def delete(folder: Folder, token: str, names: list[str], but: Iterable[str]) -> None:
    """Those of the save with this token. `names` are the folder's."""
    for path in sorted(_listed(folder, names, token).difference(but), key=len, reverse=True):
        with suppress(ValueError):
            parent, name = _place(folder, path)
            with suppress(IsADirectoryError, NotADirectoryError):
                parent.delete(name)
            while path := path.rpartition("/")[0]:
                folder.child(path).remove()


def copy(folder: Folder, target: Folder, names: list[str]) -> None:
    for path in _listed(folder, names):
        with suppress(ValueError, FileNotFoundError):
            (parent, name), (new_parent, _) = _place(folder, path), _place(target, path)
            new_parent.create()
            parent.copy(name, new_parent)


def _listed(folder: Folder, names: list[str], token: str = "") -> set[str]:
    paths: set[str] = set()
    for name in names:
        if name.endswith(token + _LIST):
            with suppress(FileNotFoundError, CheckpointError, msgspec.DecodeError):  # torn, so none was written
                paths.update(msgspec.json.decode(folder.read(name), type=list[str]))
    return paths


def _place(folder: Folder, path: str) -> tuple[Folder, str]:
    """The folder and name of a file. A checkpoint may come from anybody, so the path must not lead out of it."""
    *parents, name = parts = path.split("/")
    for part in parents:
        folder = folder.child(part)
        if folder.is_link():
            raise ValueError(f"{folder} is a link")
    if {"", ".", ".."} & set(parts) or path == "manifest.json":
        raise ValueError(f"{path!r} is no name for a file of a checkpoint")
    return folder, name


def _checksum(folder: Folder, name: str) -> str:
    digest, size, scratch = xxhash.xxh3_128(), folder.size(name), Scratch()
    with closing(folder.reader(name)) as reader:
        for start in range(0, size, _CHUNK):
            digest.update(reader.read(start, min(start + _CHUNK, size), scratch))
    return digest.hexdigest()
