"""What a copy or a clone may have in the place of a file: a link to nothing, or a git-LFS pointer."""

import os
from collections.abc import Iterable
from contextlib import suppress

from midrun._errors import CorruptCheckpoint, OutsideLink
from midrun._io.storage.folder import Folder
from midrun._io.storage.local import LocalFolder

_POINTER = b"version https://git-lfs"
_POINTER_BYTES = 1024  # at most, by git-LFS's specification


def check(folder: Folder, name: str) -> None:
    """Raise if the file is a stand-in. That is no damage, so a resume does not fall back to an older step."""
    if (file := folder.child(name)).is_link():
        file.check_not_dangling()
    with suppress(OSError, OutsideLink):
        if folder.size(name) <= _POINTER_BYTES and folder.read(name).startswith(_POINTER):
            raise CorruptCheckpoint(f"{file} is a git-LFS pointer, not the file itself. Run `git lfs pull`.")


def check_all(folder: Folder, names: Iterable[str]) -> None:
    """These files, and those in these folders, on a disk. For files that another library reads."""
    for name in names if isinstance(folder, LocalFolder) else ():
        check(folder, name)
        for parent, _, files in os.walk(folder.child(name).path):
            for file in files:
                check(LocalFolder(parent), file)
