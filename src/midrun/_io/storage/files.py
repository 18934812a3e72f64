"""Reading and writing large local files.

Direct I/O (`O_DIRECT`) bypasses the page cache, which saves a copy and leaves the cache to the training data. It needs
page-aligned offsets, sizes and addresses, so a file is written in whole pages and then truncated to its size. Where the
file system refuses direct I/O, and on macOS, the same code runs with ordinary I/O.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from midrun._array import memory
from midrun._errors import StorageRefusal
from midrun._io.storage.folder import Folder

OPEN_FILES = 64  # at a time, in one save or load

_DIRECT = getattr(os, "O_DIRECT", 0)  # macOS has none
_SAMPLES = 16  # pages of a file to test for being cached
UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, 524}  # Linux's internal ENOTSUPP


@contextmanager
def required_call(call: str) -> Iterator[None]:
    """Wrap a system call that saving cannot do without. If the file system lacks it, the error says what to do."""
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
    """Make an open file or folder durable."""
    if sys.platform == "darwin":
        # On macOS, fsync leaves the data in the drive's cache.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def require_regular(status: os.stat_result, path: str) -> os.stat_result:
    """Return `status`, or raise unless it is a regular file's: reading a pipe or a device might never end."""
    if not stat.S_ISREG(status.st_mode):
        raise FileNotFoundError(errno.ENOENT, "Not a regular file", path)
    return status


class _File:
    def __init__(self, path: str, flags: int) -> None:
        self._descriptor = os.open(path, flags, 0o666)
        self._direct = False

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def _set_direct(self, direct: bool) -> None:
        if _DIRECT:
            # A file system may refuse direct I/O here, or only at the first transfer.
            with suppress(OSError):
                fcntl.fcntl(self._descriptor, fcntl.F_SETFL, _DIRECT if direct else 0)
                self._direct = direct

    def _transfer(self, call: Callable[[memoryview, int], int], view: memoryview, offset: int, least: int) -> int:
        """Repeat the read or write `call` until `least` bytes have moved or the file ends. Returns the count."""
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
            # Reserve the space: a full disk then fails at once, and the writes can run in parallel, since none of
            # them extends the file.
            if _can_reserve(self._descriptor):
                os.posix_fallocate(self._descriptor, 0, memory.round_up(size))
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                self.close()
                raise
        self._set_direct(True)

    def write(self, offset: int, view: memoryview) -> None:
        """The offset, and the view's address and length, must be multiples of the page size."""
        with required_call("a write at an offset (pwrite)"):
            written = self._transfer(self._write_once, view, offset, len(view))
        if written < len(view):
            raise OSError(errno.EIO, "The file system accepted no bytes")

    def finish(self) -> None:
        """Cut off the padding, make the file durable, and close it."""
        with required_call("ftruncate"):
            os.ftruncate(self._descriptor, self._size)
        sync(self._descriptor)
        self.close()

    def _write_once(self, view: memoryview, offset: int) -> int:
        return os.pwrite(self._descriptor, view, offset)


class FileReader(_File):
    """A file read from any number of threads. Raises `EOFError` if the file ends early."""

    def __init__(self, path: str) -> None:
        self._size = require_regular(os.stat(path), path).st_size
        super().__init__(path, os.O_RDONLY)
        # A cached file is read fastest straight into its targets. Any other is read by direct I/O into `scratch`.
        self.cached = not _DIRECT or _in_page_cache(self._descriptor)
        if not self.cached:
            self._set_direct(True)

    def read_into(self, offset: int, target: memoryview) -> None:
        """Fill `target`. Only for a file that is `cached`, since the target need not be aligned."""
        if self._transfer(self._read_once, target, offset, len(target)) < len(target):
            raise EOFError

    def read(self, start: int, stop: int, scratch: memory.Scratch) -> memoryview:
        """Return the bytes as a view of `scratch`, valid until this thread's next read."""
        if stop > self._size:
            raise EOFError
        padding = start % memory.PAGE
        end = padding + stop - start
        buffer = scratch.get(max(end, Folder.batch + memory.PAGE) if end > memory.SMALL else end)
        if self._transfer(self._read_once, buffer[: memory.round_up(end)], start - padding, end) < end:
            raise EOFError
        return buffer[padding:end]

    def _read_once(self, view: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._descriptor, [view], offset)
        data = os.pread(self._descriptor, len(view), offset)  # a Python that was built for macOS 10 has no preadv
        view[: len(data)] = data
        return len(data)


def _can_reserve(descriptor: int) -> bool:
    """Whether reserving space is cheap.

    Where the file system has no `fallocate`, glibc's `posix_fallocate` writes a byte to each page instead.
    """
    if not hasattr(os, "posix_fallocate"):  # as on macOS
        return False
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
