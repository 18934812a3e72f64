"""The steps in a run's folder, and going back to an earlier one.

A rollback has to take effect with the next commit, and not before. So a note, written first, names the save
and the steps that it abandons. The note counts only once that save's manifest is in place, and it is deleted
when those steps have been set aside.
"""

import re
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from midrun import _threads
from midrun._engine import commit
from midrun._errors import CheckpointError, CheckpointNotFound, CorruptCheckpoint
from midrun._format.manifest import DATA_FILE, MANIFEST
from midrun._storage import Folder

_STEP = re.compile(r"step-(\d{8}|[1-9]\d{8,})", re.ASCII)
INTERRUPTED = re.compile(r"interrupted-step-(\d{8,})", re.ASCII)
_NOTE = re.compile(r"rollback-([0-9a-f]{8})\.json")


class _Rollback(msgspec.Struct):
    step: int
    abandons: list[int]


class Run:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def at(self, step: int) -> Folder:
        return self.folder.child(f"step-{step:08d}")

    def interrupted(self, step: int) -> Folder:
        return self.folder.child(f"interrupted-step-{step:08d}")

    def all_interrupted(self) -> list[Folder]:
        return [self.folder.child(name) for name in self.folder.list() if INTERRUPTED.fullmatch(name)]

    def scan(self) -> dict[int, commit.Status]:
        """The steps that were ever committed and are not abandoned, ascending."""
        names = self.folder.list()
        hidden = {step for _, abandons in self._rollbacks(names) for step in abandons}
        steps = [step for step in _numbers(names) if step not in hidden]
        found = dict(zip(steps, _threads.each(self._status, steps, self.folder.requests), strict=True))
        return {step: status for step, status in found.items() if status in ("committed", "headless")}

    def steps(self) -> list[int]:
        return [step for step, status in self.scan().items() if status == "committed"]

    def empty_steps(self) -> list[Folder]:
        return [
            self.at(step)
            for step in _numbers(self.folder.list())
            if self.at(step).exists() and not self.at(step).list()
        ]

    def require(self, step: int, known: Iterable[int]) -> Folder:
        steps = list(known)
        if step not in steps:
            listing = ", ".join(map(str, steps if len(steps) <= 12 else [*steps[:3], "...", *steps[-8:]]))
            advice = f"Its steps are {listing}." if steps else "It has no steps at all."
            raise CheckpointNotFound(f"{self.folder} has no step {step}. {advice}")
        return self.at(step)

    def check_is_run(self) -> None:
        self.folder.check_not_dangling()
        if self.folder.is_file():
            raise CheckpointError(f"{self.folder} is a file. Give the Checkpointer a folder.")
        names = self.folder.list()
        if not has_steps(names) and any(
            self.folder.child(n).has("_CHECKPOINT_METADATA") for n in names if n.isdecimal()
        ):
            raise CheckpointError(
                f"{self.folder} is a run of Orbax's. Give the Checkpointer a new folder, and start from this one with "
                "midrun.load."
            )
        if MANIFEST in names and commit.settled_tokens(names):
            raise CheckpointError(
                f"{self.folder} is one checkpoint, not a run of steps. Give the Checkpointer the folder above it "
                "or a new one; to start from this checkpoint, use midrun.load."
            )

    def announce_rollback(self, token: str, step: int, abandons: list[int]) -> None:
        """Call before the save of `step` with this token."""
        if step in abandons:
            self._copy_aside(step)
        note = _Rollback(step, [other for other in abandons if other != step])
        self.folder.write(f"rollback-{token}.json", msgspec.json.encode(note))
        self.folder.sync()

    def finish_rollbacks(self) -> None:
        for name, abandons in self._rollbacks(self.folder.list(), durably=True):
            for step in abandons:
                self._copy_aside(step)
                commit.remove(self.at(step))
            self.folder.sync()
            self.folder.delete(name)
            self.folder.sync()

    def retire(self) -> None:
        """Stop the saves of earlier writers. Only for the holder of the run's lock."""
        for folder in self._own_folders():
            with suppress(OSError):
                commit.retire(folder)

    def sweep(self) -> None:
        """Delete what retired saves and killed deletions left behind."""
        for folder in self._own_folders():
            with suppress(OSError, CheckpointError):
                commit.sweep(folder)
                folder.remove()

    def _own_folders(self) -> list[Folder]:
        return [self.at(step) for step in _numbers(self.folder.list()) if not self.at(step).is_link()]

    def _status(self, step: int) -> commit.Status:
        # Asking for one file is cheaper than listing those of a thousand processes.
        status = "committed" if self.at(step).has(MANIFEST) else commit.status(self.at(step).list())
        return "headless" if status == "none" and self.at(step).is_link() else status

    def _rollbacks(self, names: list[str], *, durably: bool = False) -> list[tuple[str, list[int]]]:
        """Each note, with the steps that it hides: none, if its save did not commit."""
        notes = []
        for match in filter(None, map(_NOTE.fullmatch, names)):
            abandons = []
            with suppress(msgspec.DecodeError, FileNotFoundError, CorruptCheckpoint):
                note = msgspec.json.decode(commit.read_json(self.folder, match[0]), type=_Rollback)
                if (head := commit.summary(self.at(note.step))) and head.token == match[1]:
                    abandons = note.abandons
                    if durably:  # its writer may have failed just before that
                        self.at(note.step).sync()
            notes.append((match[0], abandons))
        return notes

    def _copy_aside(self, step: int) -> None:
        source = self.at(step)
        names = source.list()
        if commit.status(names) not in ("committed", "headless"):
            return
        token = min(commit.settled_tokens(names), default="00000000")
        with suppress(CheckpointError):
            if head := commit.summary(source):
                token = head.token
        aside = self.folder.child(f"abandoned-step-{step:08d}-{token}")
        if aside.is_link():
            aside.remove()
        aside.create()
        _threads.each(lambda name: source.copy(name, aside), list(filter(DATA_FILE.fullmatch, names)), source.requests)
        aside.sync()
        if MANIFEST in names:
            source.copy(MANIFEST, aside)
            aside.sync()


def has_steps(names: list[str]) -> bool:
    return bool(_numbers(names))


def _numbers(names: list[str]) -> list[int]:
    return sorted(int(match[1]) for match in map(_STEP.fullmatch, names) if match)
