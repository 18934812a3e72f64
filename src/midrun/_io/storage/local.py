"""A folder on a local or mounted file system."""

import errno
import os
import shutil
from collections.abc import Iterator, MutableSequence, Sequence
from contextlib import suppress
from functools import partial

from midrun import _threads
from midrun._array import memory
from midrun._errors import OutsideLink
from midrun._io.storage import files, links, network
from midrun._io.storage.folder import Folder, Upload
from midrun._io.storage.lock import Lock

_THREADS = 8
# The errors by which a file system says that it cannot make a hard link.
_NO_LINKS = files.UNSUPPORTED | {errno.EPERM, errno.EACCES, errno.EMLINK, errno.EXDEV}


class LocalFolder(Folder):
    def child(self, name: str) -> "LocalFolder":
        return LocalFolder(self._at(name))

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def await_listed(self, name: str) -> bool:
        return network.is_listed(self._at(name))

    def await_shared(self, name: str) -> bool:
        return network.is_there(self._at(name))

    def is_file(self) -> bool:
        return os.path.isfile(self.path)

    def is_link(self) -> bool:
        return os.path.islink(self.path)

    def followed(self) -> "LocalFolder":
        leads_out = links.leads_out(self.path, os.path.dirname(self.path))
        return LocalFolder(os.path.realpath(self.path)) if leads_out else self

    def check_not_dangling(self) -> None:
        links.check_not_dangling(self.path)

    def check_readable(self) -> None:
        def fail(error: OSError) -> None:
            raise error  # a folder that cannot be listed may still be entered

        for parent, folders, names in os.walk(self.path, onerror=fail):
            for name in folders + names:
                path = links.confined(os.path.join(parent, name), self.path)
                if name not in folders and os.path.exists(path):
                    files.require_regular(os.stat(path), path)

    def list(self) -> list[str]:
        try:
            return os.listdir(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def size(self, name: str) -> int:
        return files.require_regular(os.stat(self._readable(name)), self._at(name)).st_size

    def modified(self, name: str) -> float:
        # Opening it makes NFS ask the server, where a `stat` may give what it has cached.
        files.require_regular(os.stat(path := self._readable(name)), self._at(name))
        with open(path, "rb") as file:
            return os.fstat(file.fileno()).st_mtime

    def version(self, name: str) -> object:
        try:
            return os.lstat(self._at(name))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read(self, name: str) -> bytes:
        files.require_regular(os.stat(path := self._readable(name)), self._at(name))
        with open(path, "rb") as file:
            return file.read()

    def reader(self, name: str) -> files.FileReader:
        return files.FileReader(self._readable(name))

    def create(self) -> bool:
        """Make the folder and its parents, durably. False if it was there."""
        parent = LocalFolder(os.path.dirname(self.path))
        if not os.path.exists(self.path):
            parent.create()
            with suppress(FileExistsError):
                os.mkdir(self.path)
                parent.sync()
                return True
            # Either another host has made it, or `network.is_there` in another process, which removes it again.
            if not network.is_there(self.path):
                os.makedirs(self.path, exist_ok=True)
        # Whoever made it may have failed or died before the sync.
        with suppress(PermissionError):
            parent.sync()
        return False

    def write_all(self, uploads: Sequence[Upload]) -> None:
        for first in range(0, len(uploads), files.OPEN_FILES):
            group = uploads[first : first + files.OPEN_FILES]
            writers: list[files.FileWriter] = []
            try:
                size = sum(upload.size for upload in group)
                _threads.run(self._writes(group, writers), min(_THREADS, 1 + size // self.batch))
                # Sync only after all the writes: a sync flushes the whole device, and would hold up the others.
                for writer in writers:
                    writer.finish()
            finally:
                for writer in writers:
                    writer.close()

    def _writes(self, uploads: Sequence[Upload], writers: MutableSequence[files.FileWriter]) -> Iterator[_threads.Job]:
        """Yield a job for each chunk. One thread at a time runs this, while the others wait for the disk."""
        scratch = memory.Scratch()
        for upload in uploads:
            writers.append(files.FileWriter(self._at(upload.name), upload.size))
            for offset, size, view in upload.chunks(scratch):
                yield partial(writers[-1].write, offset, view[: memory.round_up(size)])

    def write(self, name: str, data: bytes, mode: str = "wb") -> None:
        if os.path.islink(path := self._at(name)) or (os.path.exists(path) and not os.path.isfile(path)):
            self.delete(name)
        with (
            files.required_call("writing to a file that exists" if "r" in mode else "creating a file"),
            open(path, mode) as file,
        ):
            if data:
                file.write(data)
                file.flush()
                files.sync(file.fileno())

    def publish(self, marker: str, name: str, data: bytes, replaces: object) -> None:
        self.write(marker, data, "r+b")
        if replaces is not None:
            # A rename replaces whatever is there. That is safe, because a writer that has published meanwhile has
            # either taken our marker away, so that this fails, or will find our file in place of its own.
            self.rename(marker, name)
        else:
            try:  # unlike a rename, a link fails if the name exists
                os.link(self._at(marker), self._at(name))
            except OSError as error:
                if error.errno not in _NO_LINKS:
                    raise
                if os.path.exists(self._at(name)):
                    raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), self._at(name)) from None
                self.rename(marker, name)
        self.sync()
        self.delete(marker)

    def copy(self, name: str, target: Folder) -> None:
        assert isinstance(target, LocalFolder)
        if (real := os.path.realpath(self._at(name))) == os.path.realpath(target._at(name)):
            return
        target.delete(name)
        if os.path.islink(self._at(name)) and (links.leads_out(self._at(name), self.path) or not os.path.exists(real)):
            os.symlink(real, target._at(name))
            return
        try:
            os.link(real, target._at(name))
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            shutil.copyfile(real, target._at(name))
            with open(target._at(name), "r+b") as file:
                files.sync(file.fileno())

    def share(self, name: str, target: Folder, new_name: str) -> bool:
        assert isinstance(target, LocalFolder)
        with suppress(OSError, OutsideLink):
            os.link(self._readable(name), target._at(new_name))
            return True
        return False

    def rename(self, marker: str, name: str) -> None:
        with files.required_call("rename"):
            os.replace(self._at(marker), self._at(name))

    def delete(self, *names: str) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                os.unlink(self._at(name))

    def remove(self) -> None:
        with suppress(OSError):
            (os.unlink if self.is_link() else os.rmdir)(self.path)

    def sync(self) -> None:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            files.sync(descriptor)
        except OSError as error:
            if error.errno not in files.UNSUPPORTED:
                raise
        finally:
            os.close(descriptor)

    def lock(self, name: str) -> Lock:
        # If the name is a link, use another name. Locking through it would write outside the folder, and deleting
        # it could delete the lock that another writer has just put in its place.
        return self.lock(f"{name}_") if os.path.islink(self._at(name)) else Lock(self._at(name))

    def _readable(self, name: str) -> str:
        return links.confined(self._at(name), self.path)

    def _at(self, name: str) -> str:
        return os.path.join(self.path, name)
