"""The training loop's view of a run."""

import atexit
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import cached_property, partial, wraps
from typing import Any, Self, TypeVar, cast

from midrun import _patterns
from midrun._arguments import as_bytes, as_metrics, check_is_metrics, flags, seconds, whole_number
from midrun._checkpoint import events, request, resume
from midrun._checkpoint.async_save import AsyncSaver
from midrun._checkpoint.collector import collector_paused
from midrun._checkpoint.interruption import Interruptions
from midrun._checkpoint.reporting import Reporter
from midrun._checkpoint.run import folder_checks
from midrun._checkpoint.run.retention import Retention
from midrun._checkpoint.run.steps import STEP_NAMES, Run
from midrun._checkpoint.run.writer import RunWriter
from midrun._checkpoint.save import Save, SaveInfo
from midrun._checkpoint.schedule import Schedule
from midrun._checkpoint.start import Start
from midrun._checkpoint.tier import use
from midrun._checkpoint.tier.writer import TieredWriter
from midrun._checkpoint.trigger import DistributedTrigger, Trigger
from midrun._distributed import job
from midrun._distributed.channel import Channel
from midrun._distributed.collective import is_planned, start_collective, withdraw
from midrun._errors import CheckpointError, Preempted, UnsupportedState, explained, warn
from midrun._introspect import global_rng
from midrun._io import names, values
from midrun._io.formats.native.extras import ExtraFiles
from midrun._io.storage import TIMEOUT, Folder, PathLike, folder_at
from midrun._log import announce
from midrun._progress import progress_bar
from midrun._signals import PreemptionListener
from midrun._state import adapters, restore
from midrun._state.flatten import Flattened
from midrun._state.nodes import Group, Node, Plain
from midrun._state.surgery import Derive, Rename, Select, Surgery
from midrun._state.tracking.tracker import Tracker

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])

_open: "weakref.WeakSet[Checkpointer]" = weakref.WeakSet()


def _withdraw_all() -> None:
    """After an uncaught exception."""
    if (error := getattr(sys, "last_value", None)) is not None:
        for each in _open:
            if "_channel" in vars(each) and not each._closed:
                withdraw(each._channel, error)


def _on_durable(reporter: Reporter, subscribers: list[events.Subscriber], info: SaveInfo, rank: int) -> None:
    if rank == 0:
        reporter.saved(info)
    for subscriber in subscribers:
        subscriber.on_commit(info)


def _not_reentrant(method: Method) -> Method:
    """Two calls at once would share the staging memory, and commit each other's bytes."""

    @wraps(method)
    def call(self: "Checkpointer", *args: Any, **kwargs: Any) -> Any:
        self._reporter.refuse_within_callback(method.__name__)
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
    """Saves a run as numbered steps in the background, and resumes it.

    In a distributed job every process makes one, and makes the same calls of `resume` and `save`. Calls from several
    threads take turns. With none of the three `keep` rules every step is kept; with any, the newest step and those
    that a rule names. A step also stays, whole, while it is pinned, a live `follow` has not passed it, or it is the
    last before the model got NaN or infinity.

    Args:
        directory: The run's folder, or a bucket URL.
        every: Save when the step reaches or passes a multiple of this; or once a duration such as "10min", "1h 30m" or
            a `timedelta` has passed since the last save; or, with a share such as "2%", as often as possible while
            saves stall training for no more than that share of the time.
        local: A folder on each node's own disk or RAM disk. Each due step is saved there, and some are copied to
            `directory` in the background. Only those are durable, and count for the `keep` rules and `on_saved`.
        upload_every: Which local steps to copy, in the forms that `every` takes. By default each one, as far as the
            storage keeps up. Steps that `keep_every` or `keep_best` names are always copied, and so is the last.
        keep: Keep this many of the newest steps.
        keep_every: Save and keep each step that is a multiple of this.
        keep_best: `(metric, "min" or "max", count)`. Save each step that has this metric, and keep the best ones.
            NaN is never the best. The metric may also come later, from `Checkpoint.add_metrics`.
        slim: Patterns, such as "model". A step that only `keep_every` or `keep_best` keeps is cut down to those leaves.
            It can then be loaded, but not resumed.
        on_saved: Called with a `SaveInfo` when a step is durable, before retention can delete it. It runs on process 0,
            on the background thread, and the next save waits for it. An exception is raised by the next call on this
            object, and stops no save.
        timeout: How long to wait for another process, or to retry a bucket that is down: seconds, or a duration.
        preemption: After SIGTERM, SIGUSR1 or Ctrl-C to any process, save a step just ahead and raise `Preempted`.
        share_unchanged: Write arrays that do not change only once, and share their files between steps.
        overlap: Copy torch's parameters and optimizer state during the next forward and backward.
        staging_limit: The most memory for the copy of the state, in bytes or as a size such as "8GiB". A save waits
            until the rest is written. By default it follows the memory that is free.
        scratch: Patterns for attributes that training changes and a resume does not need, such as "model/*.cache".
            They are neither saved nor warned of.
        new_settings: Let a learning rate or other setting that was changed in the script replace the saved one.

    Example:
        >>> import midrun, numpy as np
        >>> def train(until):
        ...     with midrun.Checkpointer("run", every=10, keep=2) as ckpt:
        ...         state, start = ckpt.resume({"w": np.zeros(2)})
        ...         for step in range(start + 1, until + 1):
        ...             state["w"] += 1
        ...             ckpt.save(step, state)
        ...     return start, state["w"].tolist(), ckpt.steps()
        >>> train(until=25)
        (0, [25.0, 25.0], [10, 20])
        >>> train(until=30)
        (20, [30.0, 30.0], [20, 30])
    """

    __module__ = "midrun"

    # What an integration's subclass may change.
    _step_names, _retention_type = STEP_NAMES, Retention
    _earlier_step: tuple[Folder, int] | None = None  # of this same run, in another folder; resumed if this one has none
    _extra_files: ExtraFiles | None = None  # for the next save

    def __init__(
        self,
        directory: PathLike,
        *,
        every: int | str | timedelta = 1,
        local: PathLike | None = None,
        upload_every: int | str | timedelta | None = None,
        keep: int | None = None,
        keep_every: int | None = None,
        keep_best: tuple[str, str, int] | None = None,
        slim: str | Iterable[str] | None = None,
        on_saved: Callable[[SaveInfo], object] | None = None,
        timeout: float | str | timedelta = TIMEOUT,
        preemption: bool = False,
        share_unchanged: bool = False,
        overlap: bool = False,
        staging_limit: int | str | None = None,
        scratch: str | Iterable[str] = (),
        new_settings: bool = False,
    ) -> None:
        flags(preemption=preemption, share_unchanged=share_unchanged, overlap=overlap, new_settings=new_settings)
        self._subscribers = [make() for make in events.FOR_EVERY_RUN]
        self._tracker = Tracker(
            _patterns.as_patterns(scratch, "scratch"),
            new_settings=new_settings,
            audits=any(subscriber.audits for subscriber in self._subscribers),
        )
        self._timeout = seconds(timeout, "timeout")
        self._run = Run(folder_at(directory, self._timeout, writes=True), self._step_names)
        self._schedule, self._retention = Schedule(every), self._retention_type(keep, keep_every, keep_best)
        slim = _patterns.as_patterns(() if slim is None else slim, "slim")
        if slim and not self._retention.keeps_long_term:
            raise ValueError("slim applies to the steps that keep_every or keep_best keeps. Pass one of those too.")
        self._reporter = Reporter(on_saved)
        on_durable = partial(_on_durable, self._reporter, self._subscribers)
        self._durable = RunWriter(self._run, self._retention, shares=share_unchanged, slim=slim, on_durable=on_durable)
        self._writer: RunWriter | TieredWriter = self._durable
        if local is not None:
            uploads = Schedule(1 if upload_every is None else upload_every, "upload_every")
            self._writer = TieredWriter(
                self._run,
                self._durable,
                use.local_folder(local, self._run.folder),
                uploads,
                shares=share_unchanged,
                timeout=self._timeout,
            )
            self._unclosed = weakref.finalize(self, use.finish_uploads, self._writer)
        elif upload_every is not None:
            raise ValueError("upload_every says which local steps to copy. Pass local= too, or use every=.")
        staging_bytes = None if staging_limit is None else as_bytes(staging_limit, "staging_limit")
        self._saver = AsyncSaver(overlap, staging_bytes, share_unchanged)
        self._calls, self._in_call, self._closed = threading.RLock(), False, False
        self._listener = PreemptionListener() if preemption else None
        self._trigger, self._resumes = Trigger(self._schedule, self._listener), 0
        self._request: request.Request = {}
        self._interruptions = Interruptions()
        self._may_be_alone = False  # it is closed after an error, so the other processes may be gone
        self._went_aside = False  # the last save, since some rank was interrupted in mid-step
        _open.add(self)
        atexit.unregister(_withdraw_all)  # so that it runs before the exit handlers of a job that began meanwhile
        atexit.register(_withdraw_all)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and "_channel" in vars(self):
            withdraw(self._channel, error)
            self._may_be_alone = self._channel.size > 1 and not is_planned(error)
        self.close()

    @_not_reentrant
    def resume(
        self,
        state: T,
        *,
        start_from: PathLike | None = None,
        step: int | None = None,
        select: Select = None,
        rename: Rename = None,
        derive: Derive = None,
        allow_missing: str | Iterable[str] = (),
        allow_unused: str | Iterable[str] = (),
        cast: bool = False,
        device: Any = None,
        progress: bool | None = None,
    ) -> tuple[T, int]:
        """Restore the newest step that is not damaged, and the global RNGs. It changes no step.

        `step`, `select` and `rename` act once. After the run has been saved from such a start, a restart of the same
        script goes on from the newest step, whole.

        Args:
            state: The state as the script has built it. Live objects are filled in place and immutable leaves are
                replaced, so use the result.
            start_from: If the run has no steps, start from this checkpoint or run, of any format, with its optimizer,
                scheduler and step. With `select`, start at step 0 unless that selects the step too. The keywords from
                `select` to `cast` apply to that start alone.
            step: Go back to exactly this step. If there are later steps, the first call of `save`, due or not, sets
                them aside and pins this one. For `start_from`, it picks a step of that run, or gives the step of a
                single file.
            select: As for `load`.
            rename: As for `load`.
            derive: As for `load`. It needs `start_from`.
            allow_missing: As for `load`.
            allow_unused: As for `load`.
            cast: As for `load`.
            device: As for `load`.
            progress: As for `load`.

        Returns:
            The state and its step. In a new run with no `start_from`, the state as it was and 0.

        Raises:
            StateMismatch: The step does not fit the state, which is then unchanged.
            UnsupportedState: The state holds something that could not be saved.
            CorruptCheckpoint: Every step is damaged, or the one asked for.
            CheckpointError: The folder holds another kind of run, the processes do not share it, or the step that was
                asked for has been slimmed.
        """
        self._check_open()
        flags(progress=progress)
        if derive is not None and start_from is None:
            raise ValueError("derive applies to the checkpoint that a run starts from. Pass start_from= too.")
        if self._listener is not None:
            self._listener.arm()
        with (
            start_collective(self._channel, f"read {self._run.folder}") as collective,
            progress_bar("Resuming", progress, rank=collective.rank) as bar,
        ):
            self.wait()
            started, passed_over = time.monotonic(), list[str]()
            select = None if select is None else _patterns.as_patterns(select, "select")
            matching = restore.Matching(allow_missing, allow_unused, cast, device, Surgery(select, rename, derive), bar)
            step = None if step is None else whole_number(step, "step", 0)
            start = None if start_from is None else Start(start_from, step, matching)
            asked = request.describe(step, *((None, None) if start else (select, rename)))
            in_use = [each._run.folder.path for each in _open]
            collective.gather_broadcast(lambda: self._writer is not self._durable, use.check_same_tier, (bool, None))
            self._writer.recover(collective)
            lend = self._writer.lend_copies
            survey = partial(resume.survey, self._run, asked if self._is_new() or start else {}, in_use, bool(start))
            steps, done = collective.gather_broadcast(lambda: step, survey, (int | None, tuple[list[int], list[str]]))
            folder_checks.check_shared(self._run.folder, collective)
            if start and steps:
                matching = start.afterwards()
            elif done:
                request.announce(asked, done, steps[-1])
            matching.surgery = Surgery() if "surgery" in done else matching.surgery
            was_chosen = step is not None and "step" not in done and bool(steps)
            if start and not steps:
                state = start.restore(collective, job.for_collective(), state, self._tracker, self._run.folder)
                step = start.step or None
            elif step is not None and was_chosen:
                state = resume.restore_step(collective, self._run.at(step), step, state, matching, self._tracker, lend)
                passed_over = [f"later steps up to {steps[-1]}"] * (steps[-1] > step)
            elif steps:
                state, step, passed_over = resume.restore_newest(
                    collective, self._run, steps, state, matching, self._tracker, lend
                )
            elif self._earlier_step is not None:
                elsewhere, step = self._earlier_step
                state = resume.restore_step(collective, elsewhere, step, state, matching, self._tracker)
            else:
                # Better now than at the first save, which may be hours away.
                collective.on_all_ranks(lambda: self._begin(restore.rehearse(state)))
        is_repeat = self._resumes and (step, None) == (self._writer.order.current, self._writer.order.first)
        if collective.rank == 0 and not is_repeat and (steps or not start):
            announce(resume.describe(self._run, step, time.monotonic() - started, passed_over))
        if self._is_new():
            self._request = asked
        self._interruptions = Interruptions()
        self._writer.resumed(step, steps, was_chosen=was_chosen)
        self._schedule.last = step
        # What was agreed belongs to the old count of steps.
        self._trigger.close()
        self._trigger, self._resumes = Trigger(self._schedule, self._listener), self._resumes + 1
        for subscriber in self._subscribers:
            subscriber.on_resume(step or 0)
        return state, step or 0

    @_not_reentrant
    def save(self, step: int, state: Any, *, metrics: Mapping[str, Any] | None = None, force: bool = False) -> bool:
        """If the step is due, wait for the save before it, copy the state, and write the copy in the background.

        Call it after every step. Steps must rise, except that the step which was just saved or resumed may be forced.
        That replaces it atomically and adds to its metrics, unless nothing has changed. So a finished run that is
        started again writes nothing.

        Args:
            step: The number of steps that are done.
            state: What to save.
            metrics: Maps names to single numbers, for `keep_best` and `midrun ls`.
            force: Save even if the step is not due.

        Returns:
            Whether a save was started.

        Raises:
            UnsupportedState: The state holds something that cannot be saved, or that a restart could not resume.
            CheckpointError: The step is out of order, the run has another writer, or the save before has failed.
            Preempted: With `preemption=True`, a signal came and this step is durable.
        """
        self._check_open()
        flags(force=force)
        step = whole_number(step, "step", 0)
        check_is_metrics(metrics)
        if self._writer.order.first is None:
            self._first_call(step)
        if self._writer.order.abandoned:
            self._go_back(step)
        self._tracker.on_step(step)
        self._interruptions.on_step(step)
        asking = [subscriber for subscriber in self._subscribers if subscriber.on_step(step)]
        force = force or bool(asking)
        triggered = self._trigger.check(step)
        is_due, is_kept = self._schedule.is_due(step), self._retention.wants(step, metrics)  # each must see every step
        if not (is_due or is_kept or force or triggered):
            self._raise_news()
            if not self._tracker.is_watching and step == self._writer.order.first:
                with suppress(UnsupportedState):  # a due save will say so
                    self._tracker.watch(adapters.walker().walk(state, "saved"), step)
            return False
        signal = triggered.signal if triggered else 0
        try:
            with collector_paused():
                started = self._start(step, state, metrics, force or bool(signal))
            self._trigger.restart()
            if signal or asking:
                self._wait_until_durable()
        except BaseException:
            self._interruptions.excuse()
            if signal and self._listener:
                self._listener.pending = signal
            raise
        if signal and self._listener and started and self._went_aside:
            self._listener.pending = signal  # for the next whole step
        elif signal and self._listener:
            self._listener.serve()
            raise Preempted(step, signal)
        if asking and started and not self._went_aside:
            self._pause(asking, step, state)
        self._reporter.raise_failure()
        return started

    def wait(self) -> None:
        """Block until every save is durable. With `local`, that uploads the newest step.

        Raises:
            CheckpointError: A save has failed. Earlier steps are intact.
        """
        self._reporter.refuse_within_callback("wait")
        self._wait_until_durable()
        self._reporter.raise_failure()

    @_not_reentrant
    def close(self) -> None:
        """Wait, free the copy of the state, and let another writer have the run. Leaving a `with` block calls it.

        Raises:
            CheckpointError: As for `wait`.
        """
        try:
            self.wait()
        finally:
            # After Ctrl-C in the wait, the save is still using both.
            if self._saver.background.is_idle():
                self._closed = True
                self._tracker.release()
                self._saver.release()
                self._writer.release()
                if isinstance(self._writer, TieredWriter):
                    self._unclosed.detach()
                self._trigger.close()
                if self._listener is not None:
                    self._listener.close()
                self._interruptions.close()

    def steps(self) -> list[int]:
        """List the run's steps.

        Returns:
            The committed steps, ascending. A save that is still being written is not among them.
        """
        self._raise_news()
        with explained(f"read {self._run.folder}"):
            return self._run.steps()

    def _wait_for_save(self) -> None:
        self._saver.background.wait()
        self._writer.raise_failure()
        self._give_notices()

    def _wait_until_durable(self) -> None:
        self._wait_for_save()
        if not self._may_be_alone:
            self._writer.flush()
        self._give_notices()

    def _raise_news(self) -> None:
        """Whatever the background has to report, with no wait."""
        self._saver.background.raise_failure()
        self._writer.raise_failure()
        self._give_notices()
        self._reporter.raise_failure()

    def _give_notices(self) -> None:
        while self._writer.notices:
            warn(self._writer.notices.pop(0))

    def _go_back(self, step: int) -> None:
        """Training has gone on from an earlier step, so from now on a restart must too."""
        if step >= (self._writer.order.current or 0):
            action = f"set aside the later steps of {self._run.folder}"
            with start_collective(self._channel, action, "No step is lost.") as collective:
                self._wait_for_save()
                self._writer.go_back(collective)

    def _pause(self, subscribers: list[events.Subscriber], step: int, state: Any) -> None:
        changed = self._tracker.audit.digests() if self._tracker.audit else {}
        paused = events.Paused(
            step, state, changed, partial(start_collective, self._channel, f"read {self._run.folder}")
        )
        for subscriber in subscribers:
            subscriber.on_pause(paused)

    def _check_open(self) -> None:
        if self._closed:
            raise CheckpointError(f"The Checkpointer of {self._run.folder} is closed. Make a new one.")

    @cached_property
    def _channel(self) -> Channel:
        """Made on first use: the job may start after this object, and one process may make one just to look."""
        # Another process may be waiting out an outage.
        make = partial(Channel, job.for_collective(), self._timeout + self._run.folder.retry_seconds)
        channel, for_uploads = make(), make()  # with or without a tier, since processes pair them by their order
        if isinstance(self._writer, TieredWriter):
            self._writer.channel = for_uploads
        return channel

    def _first_call(self, step: int) -> None:
        self._writer.order.first = step
        timed = self._listener is not None or self._schedule.is_timed
        if self._listener is not None:
            self._listener.arm()
        if self._channel.size > 1 and timed:
            name = f"agree/{self._resumes}"
            self._trigger = DistributedTrigger(self._schedule, self._listener, self._channel, step, name)

    def _is_new(self) -> bool:
        return not self._resumes and self._writer.order.first is None

    def _begin(self, root: Node) -> None:
        self._tracker.begin(root)
        self._tracker.watch(root, 0)

    def _internal(self, step: int, root: Node, found: Flattened) -> Node:
        """What a checkpoint has besides the state."""
        internal = adapters.walker().walk({"random": (rng_states := global_rng.get_rng_states())}, "saved")
        assert isinstance(internal, Group)
        if global_rng.has_cudnn_state(rng_states):
            internal.children[names.CUDNN] = Plain(None, True)
        if devices := global_rng.devices_in_use():
            internal.children["devices"] = Plain(None, devices)
        internal.children |= self._tracker.additions(root, found, step)
        if self._request:
            internal.children[request.KEY] = Plain(None, values.encode(self._request))
        return internal

    def _start(self, step: int, state: Any, metrics: Mapping[str, Any] | None, force: bool) -> bool:
        if self._channel.size == 1 < job.current().size:
            raise CheckpointError(
                f"The Checkpointer of {self._run.folder} was first used before the distributed job began; nothing "
                "was saved. Initialize the job before resume."
            )
        with ExitStack() as cleanup:
            # First, so that the other ranks hear of whatever goes wrong from here on.
            action = f"save step {step} in {self._run.folder}"
            save = Save(
                cleanup.enter_context(start_collective(self._channel, action, "Earlier steps are intact.")), step
            )
            save.metrics, save.extra_files = as_metrics(metrics), self._extra_files
            self._wait_for_save()
            waited = save.stall_seconds
            cleanup.enter_context(self._schedule.saving())
            if force:  # it may be the last
                self._tracker.compare_in_full()
            found = save.take_snapshot(state, partial(self._internal, step))
            cause = self._interruptions.cause()
            if not self._writer.admit(save, step, force):
                return False
            if cause is not None:
                warn(
                    f"save was called {cause}, so the state may hold half a step. It goes to "
                    f"{self._run.interrupted(step)}, which loads by its path; resume takes the last regular step. "
                    "To save a whole step on Ctrl-C or SIGTERM, pass preemption=True."
                )
            for task in found.tasks if cause is None else ():
                task()
            self._saver.start(found, cleanup, partial(self._finish, save, step, cause is not None, waited))
            save.release_caller()
        return True

    def _finish(
        self, save: Save, step: int, was_interrupted: bool, waited: float, on_arrays_read: Callable[[], None]
    ) -> None:
        """The part of a save that runs in the background. It has `waited` so many seconds for the save before."""
        self._went_aside = save.collective.gather_broadcast(lambda: was_interrupted, any, (bool, bool))
        if self._went_aside:
            self._writer.write_aside(save, step, on_arrays_read)
        else:
            self._writer.write(save, step, on_arrays_read)
        if self._schedule.follows_stalls:
            stall = save.stall_seconds - waited + self._saver.deferred_stall
            longest: float = save.collective.gather_broadcast(lambda: stall, lambda each: max(each), (float, float))
            self._schedule.stalled(longest)
        self._tracker.check_after_save(step)
