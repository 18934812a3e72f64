"""An exclusive lock that dies with its process."""

import errno
import os
import sys
from contextlib import suppress

from midrun._io.storage.files import UNSUPPORTED

if sys.platform != "win32":
    import fcntl

_held: set["Lock"] = set()


class Lock:
    """Raises `BlockingIOError` if the lock is taken. Does nothing on a file system without locks."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        _held.add(self)
        try:
            if sys.platform != "win32":
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in UNSUPPORTED | {errno.ENOLCK}:
                self._close()
                raise

    def is_held(self) -> bool:
        return True

    def release(self) -> None:
        if self in _held and sys.platform != "win32":
            # A child that was forked a moment ago may not have closed its copy yet.
            with suppress(OSError):
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        self._close()

    def _close(self) -> None:
        if self in _held:
            _held.remove(self)
            os.close(self._descriptor)


def _disown() -> None:
    # A loader's workers outlive a killed trainer by seconds, and must not lock out its restart.
    for lock in list(_held):
        lock._close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown)
