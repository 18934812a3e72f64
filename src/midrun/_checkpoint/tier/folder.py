"""One run's files on a node's own storage.

    <run's name>-<hash of its path>/step-00000500-<id>-00003/    the part that rank 3 saved: its packs and its index,
                                                                 `local.json`, and last the step's manifest

The ranks of a node may share the folder or not. A rank may be on another node after a restart, so each looks at all.
"""

import os
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import msgspec
import xxhash

from midrun._checkpoint.watch import Finding
from midrun._errors import CheckpointError
from midrun._io.formats.native import commit, manifest
from midrun._io.formats.native.manifest import MANIFEST
from midrun._io.storage import Folder, LocalFolder
from midrun._io.storage.folder import LockHandle

_PART = re.compile(r"step-(\d+)-([0-9a-f]{8})-(\d+)")
_NOTE, _UPLOADED = "local.json", "uploaded"


class Origin(msgspec.Struct, frozen=True):
    """What a writer goes on from, in the run's folder."""

    branches: list[str] = []
    step: int | None = None
    time: float | None = None  # of that step's manifest


class LocalStep(msgspec.Struct, frozen=True):
    """What each part of a local step says about the whole."""

    step: int
    id: str
    time: float  # of its manifest, which an upload keeps
    world_size: int
    branch: str  # see `run/branches.py`
    origin: Origin
    findings: list[Finding]
    stall_seconds: float


class Part(NamedTuple):
    of: LocalStep
    rank: int
    is_uploaded: bool


class NodeFolder:
    def __init__(self, local: LocalFolder, run: Folder) -> None:
        path = os.path.realpath(run.path) if isinstance(run, LocalFolder) else run.path
        name = re.sub(r"[^\w.-]", "_", path.rpartition("/")[2], flags=re.ASCII)[:64]
        self.folder = local.child(f"{name}-{xxhash.xxh3_64_hexdigest(os.fsencode(path))}")
        self._lock: LockHandle | None = None

    def at(self, step: int, id: str, rank: int) -> LocalFolder:
        return self.folder.child(f"step-{step:08d}-{id}-{rank:05d}")

    def lock(self, rank: int) -> bool:
        """False if another job has it."""
        if self._lock is None:
            self.folder.create()
            with suppress(BlockingIOError):
                self._lock = self.folder.lock(f".lock-{rank}")
        return self._lock is not None

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def commit(self, saved: LocalStep, rank: int, data: bytes) -> None:
        folder = self.at(saved.step, saved.id, rank)
        folder.write(_NOTE, manifest.with_checksum(saved))
        folder.write(".manifest", data)
        folder.sync()
        folder.rename(".manifest", MANIFEST)
        folder.sync()

    def note_upload(self, saved: LocalStep, rank: int) -> None:
        with suppress(OSError):
            self.at(saved.step, saved.id, rank).write(_UPLOADED, b"")

    def parts(self) -> list[Part]:
        """Those that were committed, and whose note is readable."""
        found = []
        with suppress(OSError):
            for match in filter(None, map(_PART.fullmatch, self.folder.list())):
                with suppress(OSError, ValueError, CheckpointError):
                    if (folder := self.folder.child(match[0])).has(MANIFEST):
                        saved = manifest.decode_with_checksum(commit.read_json(folder, _NOTE), LocalStep, _NOTE)
                        if (saved.step, saved.id) == (int(match[1]), match[2]):
                            found.append(Part(saved, int(match[3]), folder.has(_UPLOADED)))
        return found

    def delete_all(self, but: Collection[str] = ()) -> None:
        """Every part on this node, except those of the steps with these ids."""
        with suppress(OSError):
            for match in filter(None, map(_PART.fullmatch, self.folder.list())):
                if match[2] not in but:
                    self.delete(self.folder.child(match[0]))

    @staticmethod
    def delete(part: LocalFolder) -> None:
        if not part.is_link():
            with suppress(OSError):
                part.delete(MANIFEST)
            shutil.rmtree(part.path, ignore_errors=True)
