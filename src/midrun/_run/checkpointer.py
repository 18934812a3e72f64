"""The training loop's view of a run."""

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial, wraps
from typing import Any, Self, TypeVar, cast

from midrun import _frameworks, _state
from midrun._engine import commit, read
from midrun._engine.reader import Reader
from midrun._engine.snapshot import Snapshot, Staging
from midrun._engine.write import write
from midrun._errors import CheckpointError, CheckpointExists, CorruptCheckpoint, Damaged, explained, warn
from midrun._format import names, values
from midrun._run.background import Background
from midrun._run.policy import Retention, Schedule, as_metrics, whole_number
from midrun._run.steps import Run
from midrun._storage import PathLike, folder_at
from midrun._tree import compare

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])

_LOCK = ".lock"


def _alone(method: Method) -> Method:
    """Two calls at once would share the staging memory, and commit each other's bytes."""

    @wraps(method)
    def call(self: "Checkpointer", *args: Any, **kwargs: Any) -> Any:
        with self._calls:
            if self._in_call:
                raise CheckpointError(
                    f"{method.__name__} was called in the middle of another call on this Checkpointer, as from a "
                    "signal handler. Set a flag there, and call it from the loop."
                )
            try:
                self._in_call = True
                return method(self, *args, **kwargs)
            finally:
                self._in_call = False

    return cast(Method, call)


class Checkpointer:
    """A run of numbered steps in `directory`, written in the background.

    Args:
        every: save each time the step is a multiple of this, or after a duration such as "10min".
        keep: keep this many of the newest steps.
        keep_every: save and keep each step that is a multiple of this.
        keep_best: (metric, "min" or "max", count); keep that many of the steps with the best metric.

    With none of the three `keep` rules every step is kept; with any, the newest and those that a rule names.
    """

    __module__ = "midrun"

    def __init__(
        self,
        directory: PathLike,
        *,
        every: int | str = 1,
        keep: int | None = None,
        keep_every: int | None = None,
        keep_best: tuple[str, str, int] | None = None,
    ) -> None:
        self._run = Run(folder_at(directory))
        self._schedule, self._retention = Schedule(every), Retention(keep, keep_every, keep_best)
        self._staging, self._background = Staging(), Background()
        self._unlock: weakref.finalize[..., Checkpointer] | None = None
        self._calls, self._in_call, self._closed = threading.RLock(), False, False
        self._first_step: int | None = None  # the first that `save` was given, due or not
        self._current: int | None = None  # the step last saved or resumed
        self._seen: list[int] | None = None  # the steps that `resume` found
        self._abandoned: list[int] = []  # those that the next commit hides
        self._spared: set[int] = set()  # steps that may be another run's
        self._metrics: dict[int, dict[str, float]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @_alone
    def resume(
        self,
        state: T,
        *,
        step: int | None = None,
        allow_missing: str | Iterable[str] = (),
        allow_unused: str | Iterable[str] = (),
        cast: bool = False,
        device: Any = None,
    ) -> tuple[T, int]:
        """Restore the newest good step, or `step`, and the global random generators.

        Returns the state and its step: on a fresh run, the state as it was and 0. Writes nothing.
        The other keywords are those of `load`.
        """
        self._check_open()
        self.wait()
        matching = _state.Matching(allow_missing, allow_unused, cast, device)
        with explained(f"read {self._run.folder}"):
            self._run.check_is_run()
            steps = list(self._run.scan())
        if step is not None:
            step = whole_number(step, "step", 0)
            self._run.require(step, steps)
            state = self._restore(step, state, matching)
        elif steps:
            state, step = self._restore_newest(steps, state, matching)
        else:
            # Better now than at the first save, which may be hours away.
            _state.rehearse(state)
            for empty in self._run.empty_steps():
                warn(
                    f"starting from step 0, though {empty} exists. It is empty: "
                    "its save was killed at once, or its files were deleted."
                )
        self._seen, self._current, self._first_step = steps, step, None
        self._abandoned = [later for later in steps if step is not None and later > step]
        self._schedule.restart(step)
        return state, step or 0

    @_alone
    def save(self, step: int, state: Any, *, metrics: Mapping[str, Any] | None = None, force: bool = False) -> bool:
        """If the step is due, copy the state and write it in the background. Returns whether it did.

        A due save first waits for the one before. Forcing the step that was just saved or resumed replaces it,
        unless nothing has changed.
        """
        self._check_open()
        self._background.raise_failure()
        step = whole_number(step, "step", 0)
        if metrics is not None and not isinstance(metrics, Mapping):
            raise TypeError(
                f"metrics is a dict of numbers, such as {{'val_loss': 0.3}}; got a {type(metrics).__name__}."
            )
        if self._first_step is None:
            self._first_step = step
        if not (self._schedule.is_due(step) | self._retention.wants(step, metrics) or force):
            return False
        numbers = as_metrics(metrics)
        self.wait()
        with _state.collector_paused():
            started = self._start(step, state, numbers, force)
        self._schedule.restart(step)
        return started

    def wait(self) -> None:
        """Block until every save is durable, and raise if one failed."""
        self._background.wait()

    @_alone
    def close(self) -> None:
        """Wait, then free the staging memory and let another writer have the run."""
        try:
            self.wait()
        finally:
            # After Ctrl-C in the wait, the save is still using both.
            if self._background.is_idle():
                self._closed = True
                self._staging.release()
                if self._unlock is not None:
                    self._unlock()

    def steps(self) -> list[int]:
        """The committed steps, ascending. A save that is still being written is not among them."""
        self._background.raise_failure()
        with explained(f"read {self._run.folder}"):
            return self._run.steps()

    def _check_open(self) -> None:
        if self._closed:
            raise CheckpointError(f"The Checkpointer of {self._run.folder} is closed. Make a new one.")

    def _restore(self, step: int, state: T, matching: _state.Matching) -> T:
        with explained(f"read {self._run.at(step)}"):
            reader = Reader(self._run.at(step))
        if reader.manifest.step not in (step, None):
            raise CheckpointError(
                f"{reader.folder} holds step {reader.manifest.step}. Give the folder its own name back; "
                "to start a new count from this checkpoint, use midrun.load."
            )
        own = {} if reader.own is None else _state.read_tree(reader, reader.own, names.OWN)
        with _state.collector_paused():
            restored: T = _state.restore(reader, state, matching, resuming=True)
        # Last, since the objects' own loading code may draw numbers.
        if "random" in own:
            _frameworks.set_generators(own["random"])
        return restored

    def _restore_newest(self, steps: list[int], state: T, matching: _state.Matching) -> tuple[T, int]:
        damage: list[Damaged] = []
        for step in reversed(steps):
            if damage:
                warn(f"passing over a damaged step, and trying step {step}. {damage[-1].finding}")
            try:
                return self._restore(step, state, matching), step
            except Damaged as error:
                damage.append(error.with_traceback(None))
            except CheckpointError as error:
                if any(earlier.partly_restored for earlier in damage):
                    error.add_note("A damaged later step was tried first, so the target is partly restored.")
                raise
        outcome = "The target is partly restored. " if any(error.partly_restored for error in damage) else ""
        raise CorruptCheckpoint(
            "\n".join([f"Every step of {self._run.folder} is damaged.", *(f"  {error.finding}" for error in damage)])
            + f"\n{outcome}Bring back a copy of the run, or move the folder away to start from scratch."
        )

    def _start(self, step: int, state: Any, metrics: dict[str, float], force: bool) -> bool:
        snapshot = _state.capture(state, {"random": _frameworks.get_generators()})
        with explained(f"save step {step} in {self._run.folder}", "Earlier steps are intact."):
            self._claim()
            self._check_order(step, force)
            if step == self._current:
                earlier = self._metrics_of(step) or {}
                metrics = earlier | metrics
                if values.encode(metrics) == values.encode(earlier) and self._is_stored(step, snapshot):
                    return False
            if self._run.at(step).is_link():
                raise CheckpointExists(
                    f"{self._run.at(step)} is a link, and saving would change what it points to. Remove the link."
                )
        self._staging.hold(snapshot)
        self._background.start(partial(self._write, step, snapshot, metrics))
        return True

    def _claim(self) -> None:
        """Become the run's one writer."""
        if self._unlock is not None:
            return
        folder = self._run.folder
        self._run.check_is_run()
        folder.create()
        try:
            lock = folder.lock(_LOCK)
        except BlockingIOError:
            raise CheckpointError(
                f"Another Checkpointer, in this process or another, is writing to {folder}; nothing was saved. "
                "Stop or close that one, or give this run a folder of its own."
            ) from None
        try:
            steps = list(self._run.scan())
            if self._seen is not None and (new := sorted(set(steps) - set(self._seen))):
                raise CheckpointError(
                    f"Another writer added step {new[-1]} to {folder} after this run resumed; nothing was saved. "
                    "Resume again, or give this run a folder of its own."
                )
            if self._seen is None and steps and (self._first_step or 0) <= steps[-1]:
                raise CheckpointExists(
                    f"{folder} already has step {steps[-1]}, and this run began at step {self._first_step}; nothing "
                    "was saved. To continue it, first call `state, step = ckpt.resume(state)`; to start over, "
                    "choose another folder."
                )
            self._run.sweep()
        except BaseException:
            lock.release()
            raise
        if self._seen is None and steps:
            self._current = steps[-1]
            if self._first_step != steps[-1] + 1 and self._retention.active:
                self._spared = set(steps)
                warn(
                    f"{folder} has steps up to {steps[-1]}, and resume was not called, so retention leaves them "
                    "alone. To continue that run, first call `state, step = ckpt.resume(state)`."
                )
        self._unlock = weakref.finalize(self, lock.release)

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

    def _is_stored(self, step: int, snapshot: Snapshot) -> bool:
        try:
            reader = Reader(self._run.at(step))
            read.check_files(reader)
            pairs = [(snapshot.tree, reader.tree), (snapshot.own, reader.own)]
            return all(a is not None and b is not None and compare.same(a, snapshot, b, reader) for a, b in pairs)
        except CorruptCheckpoint:
            return False

    def _write(self, step: int, snapshot: Snapshot, metrics: dict[str, float]) -> None:
        run = self._run
        with explained(f"save step {step} in {run.folder}", "Earlier steps are intact."):
            run.finish_rollbacks()
            draft = commit.Draft(run.at(step))
            if self._abandoned:
                run.announce_rollback(draft.token, step, self._abandoned)
            replace = step == self._current or step in self._abandoned
            write(draft, snapshot, replace=replace, step=step, metrics=values.encode(metrics))
        for gone in self._abandoned:
            self._metrics.pop(gone, None)
        self._current, self._abandoned = step, []
        self._metrics.pop(step, None)
        with explained(f"clear away old steps of {run.folder}", f"Step {step} is saved."):
            run.finish_rollbacks()
            if self._retention.active:
                for old in self._retention.doomed([s for s in run.steps() if s not in self._spared], self._metrics_of):
                    commit.remove(run.at(old))
                    self._metrics.pop(old, None)

    def _metrics_of(self, step: int) -> dict[str, float] | None:
        if step not in self._metrics:
            try:
                head = commit.summary(self._run.at(step))
            except CheckpointError:
                return None
            self._metrics[step] = (head and values.decode(head.metrics)) or {}
        return self._metrics[step]
