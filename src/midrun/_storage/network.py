"""Seeing what another host has just made on a network file system.

Such a file system remembers that a name was not found: NFS for up to a minute, by nfs(5), and gcsfuse for 5 s. Opening
the folder above makes most of them ask again, and an attempt to create the name always goes to the server.
"""

import os
import time
from contextlib import suppress

_LONGEST_CACHE = 180  # seconds


def is_listed(path: str) -> bool:
    """Whether the path exists, or its folder lists it; if so it is visible on return. Writes nothing."""
    deadline = time.monotonic() + _LONGEST_CACHE
    while not os.path.lexists(path):
        names = []
        with suppress(OSError):
            names = os.listdir(os.path.dirname(path))
        if os.path.basename(path) not in names or time.monotonic() > deadline:
            return False
        if not os.path.lexists(path):
            time.sleep(0.1)
    return True


def is_there(path: str) -> bool:
    """The same by the server's word, since the listing may be cached too."""
    if os.path.lexists(path):
        return True
    if not is_there(os.path.dirname(path)):
        return False
    if is_listed(path):
        return True
    try:
        os.mkdir(path)
    except FileExistsError:
        return wait_for(path)
    except OSError:
        return False
    with suppress(OSError):
        os.rmdir(path)
    return False


def wait_for(path: str) -> bool:
    """For a path that the server has said exists."""
    deadline = time.monotonic() + _LONGEST_CACHE
    while not os.path.lexists(path) and time.monotonic() < deadline:
        time.sleep(0.1)
        # Another process may have made it only to ask the same question.
        with suppress(FileExistsError):
            os.mkdir(path)
            os.rmdir(path)
            return False
    return os.path.lexists(path)
