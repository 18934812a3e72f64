"""An exclusive lock that dies with its process."""

import errno
import fcntl
import os
from contextlib import suppress

from midrun._io.storage.files import UNSUPPORTED

_open_locks: set["Lock"] = set()


class Lock:
    """Raises `BlockingIOError` if the lock is taken. Does nothing on a file system without locks."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        _open_locks.add(self)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in UNSUPPORTED | {errno.ENOLCK}:
                self._close()
                raise

    def is_held(self) -> bool:
        return True

    def release(self) -> None:
        if self in _open_locks:
            # Closing is not enough: a child that was forked a moment ago may still have the descriptor open.
            with suppress(OSError):
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        self._close()

    def _close(self) -> None:
        if self in _open_locks:
            _open_locks.remove(self)
            os.close(self._descriptor)


def _close_in_child() -> None:
    """A loader's workers outlive a killed trainer by seconds. If they kept its lock, the restart would be refused."""
    for lock in list(_open_locks):
        lock._close()


os.register_at_fork(after_in_child=_close_in_child)
