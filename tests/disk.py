"""A disk under the real storage code that can fail any call, and that knows what a power cut would leave.

Calls go through to a real folder, which is looked at before each. What differs from the last look is one unsynced
change. A cut keeps any subset of a folder's unsynced changes, and drops, cuts or tears a file's unsynced bytes.
"""

import builtins
import errno
import io
import os
import stat
import threading
from collections import defaultdict
from contextlib import ExitStack
from unittest import mock

from midrun._io.storage import local

CALLS = ("mkdir", "posix_fallocate", "pwrite", "ftruncate", "fsync", "link", "replace", "unlink", "rmdir")
FAULTS = {"no space": errno.ENOSPC, "I/O error": errno.EIO, "short write": errno.ENOSPC}


class Disk:
    """`before_call` is called with the disk. Call number `fail_at` fails; with no space, so do the later writes."""

    def __init__(self, root, before_call=lambda disk: None, fail_at=None, fault=None, ignores=lambda number: False):
        self.root, self.before_call, self.fail_at, self.fault = root, before_call, fail_at, fault
        self.calls, self.sync_calls, self.ignores, self.failed = 0, [], ignores, None
        self._lock, self._inside, self._stack = threading.RLock(), False, ExitStack()
        self._now, self._changes = {}, defaultdict(list)  # by inode: a file's bytes or a folder's entries
        self._top = self.look(root)
        self._durable, self._changes = dict(self._now), defaultdict(list)

    def __enter__(self):
        disk = self

        class File(io.FileIO):
            def write(self, data):
                return disk._call("write", super().write, data)

        def open_file(path, mode):
            return (
                io.BufferedWriter(self._call("open", File, path, mode)) if mode != "rb" else builtins.open(path, mode)
            )

        def open_descriptor(path, flags, *rest, real=os.open, **options):
            return (
                self._call("open", real, path, flags, *rest)
                if flags & os.O_CREAT
                else real(path, flags, *rest, **options)
            )

        for name in CALLS:
            self._stack.enter_context(mock.patch(f"os.{name}", self._wrapped(name, getattr(os, name))))
        self._stack.enter_context(mock.patch("os.open", open_descriptor))
        self._stack.enter_context(mock.patch.object(local, "open", open_file, create=True))
        return self

    def __exit__(self, *_):
        self.look(self.root)
        self._stack.close()

    def _wrapped(self, name, real):
        return lambda *args: self._call(name, real, *args)

    def _call(self, name, real, *args):
        with self._lock:
            self.look(self.root)
            self.before_call(self)
            number, self.calls = self.calls, self.calls + 1
            grows = name not in ("fsync", "unlink", "rmdir")
            if self.fail_at is not None and (
                number == self.fail_at or (number > self.fail_at and grows and self.fault != "I/O error")
            ):
                self.failed = self.failed or name
                if self.fault == "short write" and number == self.fail_at and name in ("write", "pwrite"):
                    data = args[name == "pwrite"]
                    half = data[: len(data) // 8192 * 4096 or len(data) // 2]
                    return real(half) if name == "write" else real(args[0], half, args[2])
                raise OSError(FAULTS[self.fault], os.strerror(FAULTS[self.fault]))
            if name != "fsync":
                return real(*args)
            self.sync_calls.append(number)
            if (inode := os.fstat(args[0]).st_ino) in self._now and not self.ignores(len(self.sync_calls) - 1):
                self._durable[inode], self._changes[inode] = self._now[inode], []

    def look(self, path):
        status = os.stat(path)
        if (inode := status.st_ino) not in self._now:
            self._stack.callback(os.close, os.open(path, os.O_RDONLY))  # so that its number is not used again
        if stat.S_ISDIR(status.st_mode):
            then, now = self._now.get(inode, {}), {name: self.look(f"{path}/{name}") for name in os.listdir(path)}
            if change := {name: now.get(name) for name in {*then, *now} if then.get(name) != now.get(name)}:
                self._changes[inode].append(change)
            self._now[inode] = now
        else:
            with open(path, "rb") as file:
                self._now[inode] = file.read()
        return inode

    def cuts(self, rng, count):
        """Trees that a power cut could leave: nothing unsynced, each change alone, all but each, and random ones."""
        changes = [id(change) for each in self._changes.values() for change in each]
        kept = [set(), set(changes), *({each} for each in changes), *({*changes} - {each} for each in changes)]
        yield from (self._tree(self._top, keep, lambda old, new: old) for keep in kept)
        for _ in range(count):

            def torn(old, new):
                at = rng.randrange(len(new) + 1)
                return rng.choice([old, new, new, new[:at], new[:at].ljust(len(new), b"\0"), bytes(at) + new[at:]])

            yield self._tree(self._top, {each for each in changes if rng.random() < 0.6}, torn)

    def _tree(self, inode, keep, unsynced):
        if isinstance(now := self._now[inode], bytes):
            old = self._durable.get(inode, b"")
            return now if old == now else unsynced(old, now)
        entries = dict(self._durable.get(inode, {}))
        for change in self._changes[inode]:
            entries.update(change if id(change) in keep else {})
        return tuple((name, self._tree(each, keep, unsynced)) for name, each in sorted(entries.items()) if each)


def lay_out(tree, path):
    if isinstance(tree, bytes):
        path.write_bytes(tree)
        return path
    path.mkdir()
    for name, child in tree:
        lay_out(child, path / name)
    return path
