"""The one writer of a run: which step may come next, and what goes when it has come.

Every process has a `Writer`, and they all keep the same count. Process 0 alone locks and deletes.
"""

import re
import weakref
from collections.abc import Callable
from contextlib import suppress

from midrun._checkpoint.run.metrics_cache import Scores
from midrun._checkpoint.run.retention import Retention
from midrun._checkpoint.run.steps import SHARED_MARK, Run
from midrun._distributed.collective import Meeting
from midrun._errors import CheckpointError, CheckpointExists, CorruptCheckpoint, warn
from midrun._io import commit, names, read, tree, values
from midrun._io.formats.native.source import Reader
from midrun._io.sharing import Sharing
from midrun._io.snapshot import Snapshot
from midrun._io.storage.folder import Folder, Hold
from midrun._io.tree import Value
from midrun._io.write import Label, write
from midrun._state import compare

_LOCK = ".lock"
_CONFIRMED = 3  # of the newest steps; all of `keep` would be a request for each


class Writer:
    def __init__(self, run: Run, retention: Retention, sharing: Sharing) -> None:
        self.sharing = sharing
        self._run, self.retention = run, retention
        self._claimed = self._has_taken_over = self.went_aside = False
        self._hold: Hold | None = None
        self.release: Callable[[], object] = lambda: None
        self.first_step: int | None = None  # the first that `save` was given, due or not
        self._current: int | None = None  # the step last saved or resumed
        self._seen: list[int] | None = None  # the steps that `resume` found
        self._abandoned: list[int] = []  # those that the next commit hides
        self._tries: dict[int, list[str]] = {}  # by step, the tokens of the saves since the last that succeeded
        self._spared: set[int] = set()  # steps that may be another run's
        self._committed: set[int] = set()  # those known to be
        self._untidy: list[Folder] = []
        self._scores = Scores(run)

    def resumed(self, step: int | None, steps: list[int]) -> None:
        self._seen, self._current, self.first_step = steps, step, None
        self._abandoned = [later for later in steps if step is not None and later > step]

    def admit(self, meeting: Meeting, step: int, snapshot: Snapshot, metrics: dict[str, float], force: bool) -> bool:
        """Raise if the step may not be saved; False if it is there already. Only a first or repeated save meets."""
        # A bucket has no lock that could refuse, and may be down, so there a resumed run claims in the background.
        if self._seen is None or self._run.folder.atomic_markers or step == self._current:
            self._ensure_claimed(meeting)
        self._check_order(step, force)
        if step == self._current:
            meeting.lead(self._take_over)

            def unchanged(answers: list[bool]) -> bool:
                earlier = self._scores.of(step) or {}
                metrics.update(earlier | metrics)
                return all(answers) and values.encode(earlier | metrics) == values.encode(earlier)

            if meeting.ask(lambda: self._is_stored(meeting, step, snapshot), unchanged, (bool, bool)):
                return False
        # Process 0 alone: a network file system would remember that the others found nothing there.
        if meeting.rank == 0 and self._run.at(step).is_link():
            raise CheckpointExists(
                f"{self._run.at(step)} is a link, and saving would change what it points to. Remove the link."
            )
        return True

    def write(
        self, meeting: Meeting, step: int, snapshot: Snapshot, metrics: dict[str, float], *, interrupted: bool
    ) -> None:
        """If any process was `interrupted`, the state may hold half a step, and is no step of the run."""
        self._ensure_claimed(meeting)
        self.went_aside = meeting.ask(lambda: interrupted, any, (bool, bool))
        (self._write_aside if self.went_aside else self._write_step)(meeting, step, snapshot, metrics)

    def _write_step(self, meeting: Meeting, step: int, snapshot: Snapshot, metrics: dict[str, float]) -> None:
        run = self._run
        replace = step == self._current or step in self._abandoned or self._is_failed_try(step)
        draft = commit.Draft(run.at(step), replace=replace)
        self._tries.setdefault(step, []).append(draft.token)

        def before() -> None:
            self._take_over()
            self._check_held()
            run.finish_rollbacks()
            if self._abandoned:
                run.announce_rollback(draft.token, step, self._abandoned)

        label = Label(step=step, metrics=values.encode(metrics))
        previous = None if self._current is None else run.at(self._current)
        write(
            meeting,
            draft,
            snapshot,
            label,
            before=before,
            before_commit=self._check_held,
            sharing=self.sharing,
            previous=previous,
        )
        for gone in [step, *self._abandoned]:
            self._forget(gone)
        self._scores.note(step, metrics)
        self._current, self._abandoned = step, []
        self._tries.clear()
        meeting.action, meeting.outcome = f"clear away old steps of {run.folder}", f"Step {step} is saved."
        meeting.lead(self._clear)

    def _write_aside(self, meeting: Meeting, step: int, snapshot: Snapshot, metrics: dict[str, float]) -> None:
        """With retention only the last is kept."""
        folder = self._run.interrupted(step)
        label = Label(step=step, metrics=values.encode(metrics))
        meeting.lead(self._take_over)
        write(meeting, commit.Draft(folder, replace=True), snapshot, label, before=self._check_held)

        def clear() -> None:
            for other in self._run.all_interrupted() if self.retention.active else ():
                if other.path != folder.path:
                    commit.remove(other)

        meeting.lead(clear)

    def _is_failed_try(self, step: int) -> bool:
        """Whether the step is there from a save of ours, whose manifest went in just before its error."""
        head = commit.summary(self._run.at(step)) if step in self._tries else None
        return head is not None and head.token in self._tries[step]

    def _ensure_claimed(self, meeting: Meeting) -> None:
        if not self._claimed:
            self._current = meeting.lead(self._claim, int | None)
            self._claimed = True

    def _claim(self) -> int | None:
        """Become the run's one writer, and return the step to count on from."""
        folder = self._run.folder
        self._run.check_is_run()
        # Before the lock too, since in a bucket taking it stops the other writer.
        self._check_continues()
        folder.create()
        try:
            hold = folder.lock(_LOCK)
        except BlockingIOError:
            raise CheckpointError(
                f"Another Checkpointer, in this process or another, is writing to {folder}; nothing was saved. "
                "Stop or close that one, or give this run a folder of its own."
            ) from None
        try:
            steps = self._check_continues()
        except BaseException:
            hold.release()
            raise
        self._hold, self.release = hold, weakref.finalize(self, hold.release)
        if self._seen is not None or not steps:
            return self._current
        if self.first_step != steps[-1] + 1 and self.retention.active:
            self._spared = set(steps)
            warn(
                f"{folder} has steps up to {steps[-1]}, and resume was not called, so retention leaves them "
                "alone. To continue that run, first call `state, step = ckpt.resume(state)`."
            )
        return steps[-1]

    def _take_over(self) -> None:
        """Once, before the first write: stop the saves of earlier writers. It looks at every step."""
        if self._has_taken_over:
            return
        run = self._run
        committed, self._untidy = run.inventory()
        for folder in self._untidy:
            with suppress(OSError):
                commit.retire(folder)
        # In a bucket a retired save may yet commit, so its files stay until ours is done.
        if run.folder.atomic_markers:
            self._sweep()
        with suppress(OSError):
            run.folder.delete(
                *(name for name in run.folder.list() if re.fullmatch(f"{SHARED_MARK}[0-9a-f]{{8}}", name))
            )
        self._check_continues()
        self._committed, self._has_taken_over = committed, True

    def _check_continues(self) -> list[int]:
        folder, steps = self._run.folder, self._run.up_to_newest()
        if self._seen is not None and (new := list(filter(self._run.is_step, sorted(set(steps) - set(self._seen))))):
            raise CheckpointError(
                f"Another writer added step {new[-1]} to {folder} after this run resumed; nothing was saved. "
                "Resume again, or give this run a folder of its own."
            )
        if self._seen is None and steps and (self.first_step or 0) <= steps[-1]:
            raise CheckpointExists(
                f"{folder} already has step {steps[-1]}, and this run began at step {self.first_step}; nothing "
                "was saved. To continue it, first call `state, step = ckpt.resume(state)`; to start over, "
                "choose another folder."
            )
        return steps

    def _check_held(self) -> None:
        if self._hold is not None and not self._hold.is_held():
            raise CheckpointError(
                f"Another Checkpointer has taken over {self._run.folder}; nothing was saved. "
                "Stop this run, or give it a folder of its own."
            )

    def _check_order(self, step: int, force: bool) -> None:
        if self._current is None or step > self._current or (step == self._current and force):
            return
        if step == self._current:
            raise CheckpointExists(
                f"{self._run.folder} already has step {step}. Count on from the step that resume returns, "
                "or pass force=True to replace it."
            )
        raise CheckpointExists(
            f"{self._run.folder} is at step {self._current}, so step {step} cannot be saved. "
            "To go back, call resume(state, step=...) first."
        )

    def _is_stored(self, meeting: Meeting, step: int, snapshot: Snapshot) -> bool:
        try:
            reader = Reader(self._run.at(step), meeting.rank, meeting.size)
            if reader.processes != meeting.size or reader.own is None or snapshot.own is None:
                return False
            read.check_files(reader)
            reader.folder.sync()  # its writer may have died just before that
            # The rest of midrun's own is about how the run began.
            own = (
                [tree.find(each, key) or Value(None) for each in (snapshot.own, reader.own)]
                for key in ("random", names.ATTRIBUTES)
            )
            pairs = [[snapshot.tree, reader.tree], *own]
            return all(compare.same(a, snapshot, b, reader) for a, b in pairs)
        except (CorruptCheckpoint, FileNotFoundError):
            return False

    def _sweep(self) -> None:
        """Delete what retired saves and killed deletions left behind."""
        while self._untidy:
            with suppress(OSError, CheckpointError):
                commit.sweep(folder := self._untidy.pop())
                folder.remove()

    def _clear(self) -> None:
        self._sweep()
        run = self._run
        run.finish_rollbacks()
        if self.retention.active:
            steps = [step for step in run.listed() if step in self._committed or run.status(step) == "committed"]
            self._committed = set(steps)
            for old in self._to_delete([step for step in steps if step not in self._spared]):
                self._forget(old)
                commit.remove(run.at(old))

    def _to_delete(self, steps: list[int]) -> list[int]:
        """The newest and the best steps stand in for those that go, so they are looked at again first."""
        while old := self._scores.to_delete(steps, self.retention):
            relied_on = {*steps[-_CONFIRMED:-1], *self._scores.best(steps, self.retention)} - set(old)
            if not (gone := {step for step in relied_on if self._run.status(step) != "committed"}):
                break
            for step in gone:
                self._forget(step)
            steps = [step for step in steps if step not in gone]
        return old

    def _forget(self, step: int) -> None:
        self._scores.forget(step)
        self._committed.discard(step)
