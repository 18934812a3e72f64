"""The steps in a run's folder, and going back to an earlier one.

Going back has to take effect at once, for all the later steps. So a note, written first, names the step that the run
goes on from and hides those that it abandons. They are then moved to folders of another name, and the note is deleted.
A note counts only if the step that it names has the token in the note's own name: midrun 0.1 wrote it ahead of a save.
"""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec

from midrun import _threads
from midrun._errors import CheckpointError, CheckpointNotFound, CorruptCheckpoint
from midrun._io.formats.native import annotations, commit, extras
from midrun._io.formats.native.annotations import LeftBranch
from midrun._io.formats.native.manifest import DATA_FILE, MANIFEST
from midrun._io.storage import Folder
from midrun._log import announce

INTERRUPTED = re.compile(r"interrupted-step-(\d{8,})", re.ASCII)
ABANDONED = re.compile(r"abandoned-step-(\d+)-[0-9a-f]{8}", re.ASCII)
_NOTE = re.compile(r"rollback-([0-9a-f]{8})\.json")
_NOTE_DRAFT = ".rollback"


class _Rollback(msgspec.Struct):
    step: int
    abandons: list[int]
    time: float | None = None


class StepNames(NamedTuple):
    """How the folders of steps are named."""

    template: str
    pattern: re.Pattern[str]  # matches exactly the names that the template gives; its group is the step

    def of(self, step: int) -> str:
        return self.template.format(step)

    def steps_among(self, names: list[str]) -> list[int]:
        return sorted(int(match[1]) for match in map(self.pattern.fullmatch, names) if match)


STEP_NAMES = StepNames("step-{:08d}", re.compile(r"step-(\d{8}|[1-9]\d{8,})", re.ASCII))
# A run of transformers' Trainer. Without the lock file, such folders are the stock trainer's alone.
TRAINER_NAMES = StepNames("checkpoint-{}", re.compile(r"checkpoint-(0|[1-9]\d*)", re.ASCII))
LOCK_FILE = ".lock"


def step_names_of(names: list[str]) -> StepNames | None:
    """How the steps are named in a folder with these entries. None if it has no steps."""
    if STEP_NAMES.steps_among(names):
        return STEP_NAMES
    return TRAINER_NAMES if LOCK_FILE in names and TRAINER_NAMES.steps_among(names) else None


def has_steps(names: list[str]) -> bool:
    return step_names_of(names) is not None


class Run:
    """A writer says how it names its steps. A reader finds out from the first step that it sees."""

    def __init__(self, folder: Folder, names: StepNames | None = None) -> None:
        self.folder, self._known_names = folder, names

    def step_names(self, listed: list[str] | None = None) -> StepNames:
        if self._known_names is None:
            self._known_names = step_names_of(self.folder.list() if listed is None else listed)
        return self._known_names or STEP_NAMES

    def at(self, step: int) -> Folder:
        return self.folder.child(self.step_names().of(step))

    def interrupted(self, step: int) -> Folder:
        return self.folder.child(f"interrupted-step-{step:08d}")

    def all_interrupted(self) -> list[Folder]:
        return [self.folder.child(name) for name in self.folder.list() if INTERRUPTED.fullmatch(name)]

    def abandoned(self, step: int, identity: str) -> Folder:
        return self.folder.child(f"abandoned-step-{step:08d}-{identity}")

    def listed(self, names: list[str] | None = None) -> list[int]:
        """The numbers of the folders that are not abandoned, ascending. Some may hold no step."""
        names = self.folder.list() if names is None else names
        steps = self.step_names(names).steps_among(names)
        hidden = {step for _, note in self._rollbacks(names) for step in note.abandons}
        return [step for step in steps if step not in hidden]

    def is_step(self, step: int) -> bool:
        """Whether it was ever committed."""
        return self.status(step) in ("committed", "no manifest")

    def up_to_newest(self) -> list[int]:
        """The `listed` ones, of which the last is a step. A run may have thousands, so the others are not looked at."""
        steps = self.listed()
        while steps and not self.is_step(steps[-1]):
            steps.pop()
        return steps

    def scan(self) -> dict[int, commit.Status]:
        """The steps that were ever committed and are not abandoned, ascending."""
        steps = self.listed()
        found = dict(zip(steps, _threads.each(self.status, steps, self.folder.requests), strict=True))
        return {step: status for step, status in found.items() if status in ("committed", "no manifest")}

    def steps(self) -> list[int]:
        return [step for step, status in self.scan().items() if status == "committed"]

    def empty_steps(self) -> list[Folder]:
        return [
            self.at(step)
            for step in self.step_names().steps_among(self.folder.list())
            if self.at(step).exists() and not self.at(step).list()
        ]

    def require(self, step: int, listed: list[int]) -> Folder:
        if step not in listed or not self.is_step(step):
            steps = list(self.scan())
            listing = ", ".join(map(str, steps if len(steps) <= 12 else [*steps[:3], "...", *steps[-8:]]))
            advice = f"Its steps are {listing}." if steps else "It has no steps at all."
            raise CheckpointNotFound(f"{self.folder} has no step {step}. {advice}")
        return self.at(step)

    def go_back(self, step: int, abandons: list[int], forget: Callable[[int], None], *, pin: bool) -> None:
        """Durably set these later steps aside. Only the run's writer may."""
        self.finish_rollbacks(forget)
        if (head := commit.summary(self.at(step))) is None:
            raise CheckpointNotFound(
                f"{self.at(step)} has been deleted, so the run cannot go on from it. Resume again."
            )
        if pin and not self.at(step).is_link():
            annotations.pin(self.at(step), head.identity)
        # Atomically: a note that can be seen is acted on, and so must be whole after a power cut too.
        name, note = f"rollback-{head.token}.json", _Rollback(step, abandons, time.time())
        self.folder.write(_NOTE_DRAFT, b"")
        self.folder.publish(_NOTE_DRAFT, name, msgspec.json.encode(note), self.folder.version(name))
        self.finish_rollbacks(forget)
        later = f"step {abandons[0]} is" if len(abandons) == 1 else f"steps {abandons[0]} to {abandons[-1]} are"
        announce(
            f"{self.folder} goes on from step {step}{', which is now pinned' * pin}; {later} set aside until "
            "`midrun prune --abandoned`"
        )

    def finish_rollbacks(self, forget: Callable[[int], None]) -> None:
        """`forget` is told of each step before it goes, since its folder may stay."""
        if _NOTE_DRAFT in (names := self.folder.list()):
            self.folder.delete(_NOTE_DRAFT)
        for name, note in self._rollbacks(names, durably=True):
            for step in note.abandons:
                forget(step)
                self._move_aside(step, note)
            self.folder.sync()
            self.folder.delete(name)
            self.folder.sync()

    def inventory(self) -> tuple[set[int], list[Folder]]:
        """The committed steps; and the folders that are empty, or have a save in progress or a kill's leftovers."""
        steps = self.step_names().steps_among(self.folder.list())
        files = dict(
            zip(steps, self.folder.list_each([self.step_names().of(step) for step in steps]).values(), strict=True)
        )
        untidy = [self.at(step) for step, names in files.items() if not names or commit.has_leftovers(names)]
        committed = {step for step, names in files.items() if MANIFEST in names}
        return committed, [folder for folder in untidy if not folder.is_link()]

    def status(self, step: int) -> commit.Status:
        # Asking for one file is cheaper than listing those of a thousand processes.
        self.folder.await_listed(self.step_names().of(step))
        status = "committed" if self.at(step).has(MANIFEST) else commit.status(self.at(step).list())
        return "no manifest" if status == "none" and self.at(step).is_link() else status

    def _rollbacks(self, names: list[str], *, durably: bool = False) -> list[tuple[str, _Rollback]]:
        """Each note by its name. One that does not count abandons nothing."""
        notes = []
        for match in filter(None, map(_NOTE.fullmatch, names)):
            counted = _Rollback(0, [])
            with suppress(msgspec.DecodeError, FileNotFoundError, CorruptCheckpoint):
                note = msgspec.json.decode(commit.read_json(self.folder, match[0]), type=_Rollback)
                if (head := commit.summary(self.at(note.step))) and head.token == match[1]:
                    counted = note
                    if durably:  # their writer may have failed just before that
                        self.at(note.step).sync()
                        self.folder.sync()
            notes.append((match[0], counted))
        return notes

    def _move_aside(self, step: int, note: _Rollback) -> None:
        """Another process may annotate the step meanwhile. It is then copied again."""
        folder, copied = self.at(step), None

        def has_changed() -> bool:
            return annotations.among(folder.list()) != copied

        while has_changed():
            copied = annotations.among(folder.list())
            self._copy_aside(step, note)
            if commit.remove(folder, unless=has_changed):
                break

    def _copy_aside(self, step: int, note: _Rollback) -> None:
        source = self.at(step)
        names = source.list()
        if commit.status(names) not in ("committed", "no manifest"):
            return
        token = min(commit.settled_tokens(names), default="00000000")
        with suppress(CheckpointError):
            if head := commit.summary(source):
                token = head.identity
        aside = self.abandoned(step, token)
        if aside.is_link():
            aside.remove()
        aside.create()
        files = [*filter(DATA_FILE.fullmatch, names), *annotations.among(names)]
        _threads.each(lambda name: source.copy(name, aside), files, source.requests)
        if note.time is not None:
            annotations.set_left_branch(aside, token, LeftBranch(note.step, note.time))
        extras.copy(source, aside, names)
        aside.sync()
        if MANIFEST in names:
            source.copy(MANIFEST, aside)
            aside.sync()
