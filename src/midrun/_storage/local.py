"""A folder on a local or mounted file system."""

import errno
import os
import shutil
import sys
from contextlib import suppress

from midrun._storage import files
from midrun._storage.lock import Lock

_NO_LINKS = files.UNSUPPORTED | {errno.EPERM, errno.EMLINK, errno.EXDEV}


class Folder:
    """File contents are durable when a call returns; new, renamed and deleted names after `sync`."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __str__(self) -> str:
        return self.path

    def child(self, name: str) -> "Folder":
        return Folder(self._at(name))

    def is_file(self) -> bool:
        return os.path.isfile(self.path)

    def is_link(self) -> bool:
        return os.path.islink(self.path)

    def unlink(self) -> None:
        os.unlink(self.path)

    def list(self) -> list[str]:
        try:
            return os.listdir(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def size(self, name: str) -> int:
        return os.stat(self._at(name)).st_size

    def read(self, name: str) -> bytes:
        with open(self._at(name), "rb") as file:
            return file.read()

    def reader(self, name: str) -> files.FileReader:
        return files.FileReader(self._at(name))

    def create(self) -> bool:
        """Make the folder and its parents, durably. False if it was there."""
        if os.path.exists(self.path):
            return False
        parent = Folder(os.path.dirname(self.path))
        parent.create()
        try:
            os.mkdir(self.path)
        except FileExistsError:
            return False
        parent.sync()
        return True

    def writer(self, name: str, size: int) -> files.FileWriter:
        return files.FileWriter(self._at(name), size)

    def write(self, name: str, data: bytes, mode: str = "wb") -> None:
        with open(self._at(name), mode) as file:
            if data:
                file.write(data)
                file.flush()
                files.sync(file.fileno())

    def publish(self, draft: str, name: str, data: bytes, *, replace: bool) -> None:
        """Turn the empty file `draft` into `name`, holding `data`, atomically and durably.

        Raises `FileNotFoundError` if the draft is gone, and `FileExistsError` if the name is taken.
        """
        self.write(draft, data, "r+b")
        if replace:
            self.rename(draft, name)
        else:
            try:
                os.link(self._at(draft), self._at(name))
            except OSError as error:
                if error.errno not in _NO_LINKS:
                    raise
                if os.path.exists(self._at(name)):
                    raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), self._at(name)) from None
                self.rename(draft, name)
        self.sync()
        self.delete(draft)

    def copy(self, name: str, target: "Folder") -> None:
        """Give another folder this file, by a hard link where there are any."""
        target.delete(name)
        try:
            os.link(self._at(name), target._at(name))
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            shutil.copyfile(self._at(name), target._at(name))
            with open(target._at(name), "r+b") as file:
                files.sync(file.fileno())

    def rename(self, old: str, new: str) -> None:
        os.replace(self._at(old), self._at(new))

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._at(name))

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.path)

    def sync(self) -> None:
        if sys.platform == "win32":
            return
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            files.sync(descriptor)
        except OSError as error:
            if error.errno not in files.UNSUPPORTED:
                raise
        finally:
            os.close(descriptor)

    def lock(self, name: str) -> Lock:
        return Lock(self._at(name))

    def _at(self, name: str) -> str:
        return os.path.join(self.path, name)
