"""The steps that live followers hold against retention.

Each follower keeps a small file in the run, its *lease*, and writes it again every few seconds. A lease's age is taken
from the storage's own clock, so the hosts' clocks need not agree.
"""

import math
import os
import re
import threading
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from midrun._errors import CheckpointError
from midrun._io.formats.native import checksums, commit
from midrun._io.storage import Folder

_FOLDER, _CLOCK = ".followers", ".clock"
_LEASE = re.compile(r"[0-9a-f]{16}\.json")
RENEW_SECONDS, EXPIRY_SECONDS = 5.0, 60.0


class _Hold(msgspec.Struct):
    first: int  # it holds this step and all later ones
    is_reading: bool  # whether it has been given that step
    branches: str  # a digest of the abandoned steps that it knows of


class Lease:
    """The follower's side. It holds every step until `move` is first called."""

    def __init__(self, run: Folder) -> None:
        self._folder, self._name = run.child(_FOLDER), f"{os.urandom(8).hex()}.json"
        self._hold, self._process = _Hold(0, False, ""), os.getpid()
        self._writing, self._released = threading.Lock(), threading.Event()
        self._write()
        self._renewer = threading.Thread(target=self._renew, name="midrun-follow", daemon=True)
        self._renewer.start()

    def move(self, first: int, run_names: list[str], *, is_reading: bool) -> None:
        if (hold := _Hold(first, is_reading, _branches(run_names))) != self._hold:
            self._hold = hold
            self._write()

    def release(self, *, at_once: bool) -> None:
        """Otherwise it is left to run out, as if the follower had been killed."""
        if self._process == os.getpid():
            self._released.set()
            with self._writing, suppress(OSError, CheckpointError):
                self._folder.delete(*[self._name] * at_once)

    def _renew(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with suppress(OSError, CheckpointError):  # the follower's own next request reports it
                self._write()

    def _write(self) -> None:
        with self._writing:
            if not self._released.is_set():
                self._folder.create()
                self._folder.write(self._name, msgspec.json.encode(self._hold))


def first_held(run: Folder) -> float:
    """Live followers hold this step and all later ones. Infinite if there are none."""
    if not (holds := _live(run)):
        return math.inf
    # After the run has gone back, a follower has new steps to see below the one that it is at.
    branches = _branches(run.list())
    return min(hold.first if hold.branches == branches else 0 for hold in holds)


def is_being_read(run: Folder, step: int) -> bool:
    return any(hold.is_reading and hold.first == step for hold in _live(run))


def _live(run: Folder) -> list[_Hold]:
    """It deletes the leases that have run out."""
    folder = run.child(_FOLDER)
    if not (names := list(filter(_LEASE.fullmatch, folder.list()))):
        return []
    run.write(_CLOCK, b"\n")
    now, holds = run.modified(_CLOCK), []
    for name in names:
        try:
            if now - folder.modified(name) > EXPIRY_SECONDS:
                with suppress(OSError):
                    folder.delete(name)
            else:
                holds.append(msgspec.json.decode(commit.read_json(folder, name), type=_Hold))
        except FileNotFoundError:
            continue
        except msgspec.DecodeError:  # it is being written
            holds.append(_Hold(0, False, ""))
    return holds


def _branches(run_names: Iterable[str]) -> str:
    return checksums.digest(" ".join(sorted(name for name in run_names if name.startswith("abandoned-"))).encode())
