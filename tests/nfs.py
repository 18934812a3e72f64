"""One host's view of a network file system that caches its misses, as nfs(5) describes, and never lets them expire.

A name that was not found stays missing, with all below it, until this host tries to create it.
Listings are the server's.
"""

import builtins
import errno
import os
from contextlib import ExitStack, contextmanager
from unittest import mock


@contextmanager
def mounted(root):
    missing, real_lstat = set(), os.lstat

    def look_up(path, creates):
        if not isinstance(path, str | os.PathLike) or not (path := os.fspath(path)).startswith(root):
            return
        parts = path.split("/")
        for prefix in ("/".join(parts[:count]) for count in range(root.count("/") + 1, len(parts) + 1)):
            if creates and prefix == path:
                missing.discard(path)
                return
            try:
                real_lstat(prefix)
            except FileNotFoundError:
                missing.add(prefix)
            if prefix in missing:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)

    def through_cache(real, creates=lambda *_: False):
        def call(path, *args, **options):
            look_up(path, creates(*args))
            if real.__name__ in ("link", "replace"):
                look_up(args[0], True)
            return real(path, *args, **options)

        return call

    patches = {
        f"os.{name}": through_cache(getattr(os, name)) for name in ("stat", "lstat", "listdir", "link", "replace")
    }
    patches["os.mkdir"] = through_cache(os.mkdir, lambda *_: True)
    patches["os.open"] = through_cache(os.open, lambda flags, *_: flags & os.O_CREAT)
    patches["builtins.open"] = through_cache(builtins.open, lambda mode="r", *_: "r" not in mode)
    with ExitStack() as stack:
        for name, patched in patches.items():
            stack.enter_context(mock.patch(name, patched))
        yield missing
