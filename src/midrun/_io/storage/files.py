"""Large local files: direct I/O where it works and pays, ordinary I/O otherwise."""

import ctypes
import errno
import mmap
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from midrun._array import memory
from midrun._errors import StorageRefusal
from midrun._io.storage.folder import Folder

if sys.platform != "win32":
    import fcntl

OPEN_FILES = 64  # at a time, in one save or load

_DIRECT = getattr(os, "O_DIRECT", 0)
_SAMPLES = 16
_BINARY = getattr(os, "O_BINARY", 0)
UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, 524}  # Linux's internal ENOTSUPP


@contextmanager
def needs(call: str) -> Iterator[None]:
    """Around what no checkpoint can do without."""
    try:
        yield
    except OSError as error:
        if error.errno not in UNSUPPORTED | {errno.EPERM}:
            raise
        raise StorageRefusal(
            f"the file system refuses {call} ({error.strerror})",
            "If it is a mounted bucket, as with Mountpoint for S3, pass the bucket's own URL, such as s3://bucket/run. "
            "Otherwise check the folder's permissions, or choose another file system.",
            error.errno or errno.EIO,
        ) from error


def sync(descriptor: int) -> None:
    if sys.platform == "darwin":
        # There, fsync leaves the data in the drive's cache.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def require_regular(status: os.stat_result, path: str) -> os.stat_result:
    """A pipe or a device in a file's place would never end."""
    if not stat.S_ISREG(status.st_mode):
        raise FileNotFoundError(errno.ENOENT, "Not a regular file", path)
    return status


class _File:
    def __init__(self, path: str, flags: int) -> None:
        self._descriptor = os.open(path, flags | _BINARY, 0o666)
        self._direct = False
        self._seeking = threading.Lock()

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def _set_direct(self, direct: bool) -> None:
        if sys.platform != "win32" and _DIRECT:
            # A file system may refuse here, or only at the first transfer.
            with suppress(OSError):
                fcntl.fcntl(self._descriptor, fcntl.F_SETFL, _DIRECT if direct else 0)
                self._direct = direct

    def _transfer(self, call: Callable[[memoryview, int], int], view: memoryview, offset: int, least: int) -> int:
        """Move at least `least` bytes, unless the file ends first."""
        done = 0
        while done < least:
            direct = self._direct
            try:
                count = call(view[done:], offset + done)
            except OSError as error:
                if direct and error.errno in UNSUPPORTED:
                    self._set_direct(False)
                    if not self._direct:
                        continue
                raise
            if count == 0:
                break
            done += count
        return done


class FileWriter(_File):
    """A new file of a known size, written from any number of threads."""

    def __init__(self, path: str, size: int) -> None:
        super().__init__(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        self._size = size
        try:
            # A full disk shows at once, and writes that do not extend the file can run side by side.
            if _can_reserve(self._descriptor):
                os.posix_fallocate(self._descriptor, 0, memory.round_up(size))
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                self.close()
                raise
        self._set_direct(True)

    def write(self, offset: int, view: memoryview) -> None:
        """The offset and the view's address and length are whole pages."""
        with needs("a write at an offset (pwrite)"):
            written = self._transfer(self._write_once, view, offset, len(view))
        if written < len(view):
            raise OSError(errno.EIO, "The file system accepted no bytes")

    def finish(self) -> None:
        with needs("ftruncate"):
            os.ftruncate(self._descriptor, self._size)
        sync(self._descriptor)
        self.close()

    def _write_once(self, view: memoryview, offset: int) -> int:
        if hasattr(os, "pwrite"):
            return os.pwrite(self._descriptor, view, offset)
        with self._seeking:
            os.lseek(self._descriptor, offset, os.SEEK_SET)
            return os.write(self._descriptor, view)


class FileReader(_File):
    """A file read from any number of threads. Raises `EOFError` if the file ends early."""

    def __init__(self, path: str) -> None:
        self._size = require_regular(os.stat(path), path).st_size
        super().__init__(path, os.O_RDONLY)
        # Cached bytes go fastest straight into their targets; others, around the cache into `scratch`.
        self.cached = not _DIRECT or _in_page_cache(self._descriptor)
        if not self.cached:
            self._set_direct(True)

    def read_into(self, offset: int, target: memoryview) -> None:
        """For a file that is `cached`."""
        if self._transfer(self._read_once, target, offset, len(target)) < len(target):
            raise EOFError

    def read(self, start: int, stop: int, scratch: memory.Scratch) -> memoryview:
        if stop > self._size:
            raise EOFError
        lead = start % memory.PAGE
        end = lead + stop - start
        buffer = scratch.get(max(end, Folder.batch + memory.PAGE) if end > memory.SMALL else end)
        if self._transfer(self._read_once, buffer[: memory.round_up(end)], start - lead, end) < end:
            raise EOFError
        return buffer[lead:end]

    def _read_once(self, view: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._descriptor, [view], offset)
        with self._seeking:
            os.lseek(self._descriptor, offset, os.SEEK_SET)
            data = os.read(self._descriptor, len(view))
        view[: len(data)] = data
        return len(data)


def _can_reserve(descriptor: int) -> bool:
    """Where the file system has no `fallocate`, glibc's `posix_fallocate` writes a byte to each page instead."""
    if sys.platform != "linux" or not hasattr(os, "posix_fallocate"):
        return hasattr(os, "posix_fallocate")
    refused = _fallocate()(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(1))
    return not refused or ctypes.get_errno() not in UNSUPPORTED


@cache
def _fallocate() -> Any:
    return ctypes.CDLL(None, use_errno=True).fallocate


def _in_page_cache(descriptor: int) -> bool:
    """Whether most of a sample of the file's pages is cached. Asking does not read them."""
    try:
        with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as mapped:
            with memoryview(mapped) as view:
                base = memory.address(view)
            pages, answer, hits = len(mapped) // mmap.PAGESIZE, ctypes.c_ubyte(), 0
            for sample in range(_SAMPLES):
                address = ctypes.c_void_p(base + pages * sample // _SAMPLES * mmap.PAGESIZE)
                hits += bool(_libc().mincore(address, ctypes.c_size_t(1), ctypes.byref(answer)) or answer.value & 1)
            return 2 * hits > _SAMPLES
    except (OSError, ValueError):
        return True


@cache
def _libc() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)
