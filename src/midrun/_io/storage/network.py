"""Seeing what another host has just made on a network file system.

Such a file system remembers that a name was not found: NFS for up to a minute, by nfs(5), and gcsfuse for 5 s. Opening
the folder above makes most of them ask again, and an attempt to create the name always goes to the server.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress

_LONGEST_CACHE = 180  # seconds


def is_listed(path: str) -> bool:
    """Whether the path exists or its folder lists it. If so, wait until it is visible. Writes nothing."""
    return _wait(path, lambda: os.path.basename(path) in _list_above(path))


def is_there(path: str) -> bool:
    """Like `is_listed`, but asks the server by trying to create the path, since the listing may be cached too."""

    def is_taken() -> bool:
        try:
            os.mkdir(path)
        except FileExistsError:
            _list_above(path)
            return True
        except OSError:
            return os.path.basename(path) in _list_above(path)
        with suppress(OSError):
            os.rmdir(path)
        return False

    return os.path.lexists(path) or (is_there(os.path.dirname(path)) and _wait(path, is_taken))


def _wait(path: str, is_expected: Callable[[], bool]) -> bool:
    """Wait for the path to become visible, for as long as `is_expected` says that it should."""
    deadline = time.monotonic() + _LONGEST_CACHE
    while _is_missing(path):
        if not is_expected() or time.monotonic() > deadline:
            return False
        if _is_missing(path):
            time.sleep(0.1)
    return True


def _is_missing(path: str) -> bool:
    """Errors other than "not found" count as present: the caller's next use of the path will raise them."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _list_above(path: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(os.path.dirname(path))
    return []
