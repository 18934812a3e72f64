"""`follow`: the steps of a run as they commit, for a job that evaluates or copies them."""

import errno
import math
import sys
import threading
import time
import weakref
from collections.abc import Generator
from contextlib import suppress
from typing import cast

from midrun._arguments import as_number, seconds, whole_number
from midrun._checkpoint.run import followers
from midrun._checkpoint.run.steps import Run
from midrun._checkpoint.view import Checkpoint
from midrun._errors import CheckpointError, CorruptCheckpoint, Vanished, explained, warn
from midrun._io.formats import orbax
from midrun._io.formats.native import annotations, commit
from midrun._io.formats.native.manifest import MANIFEST
from midrun._io.formats.native.source import open_native
from midrun._io.storage import PathLike, folder_at
from midrun._log import announce, logger
from midrun._state import stages

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0  # seconds between looks at the run


def follow(
    run: PathLike, *, after: int | None = None, timeout: float | str | None = None
) -> Generator[Checkpoint, None, None]:
    """Yield the steps that a run has, oldest first, and then each new one as it commits.

    The run may be written by another process or machine, and need not exist yet. From this call on, retention neither
    deletes nor slims the step that was last yielded or any later one. That ends when the generator ends or is closed,
    or a minute after the follower has failed. A damaged step is passed over with a warning.

    Args:
        run: The folder or bucket URL that the `Checkpointer` was given.
        after: Yield only steps above this one, also if the run goes back.
        timeout: End once no step has come for this long: seconds, or a duration such as "30min". With 0, yield only the
            steps that are there. By default it never ends.

    Returns:
        A generator of `Checkpoint`s.

    Raises:
        CheckpointError: The path is no run of midrun's, or the storage failed.

    Example:
        >>> import midrun
        >>> with midrun.Checkpointer("run") as ckpt:
        ...     for step in (1, 2, 3):
        ...         _ = ckpt.save(step, {"w": step / 2})
        >>> for checkpoint in midrun.follow("run", after=1, timeout=0):
        ...     checkpoint.add_metrics({"score": checkpoint["w"] ** 2})
        ...     print(checkpoint.step, checkpoint.metrics)
        2 {'score': 1.0}
        3 {'score': 2.25}
    """
    first = 0 if after is None else whole_number(after, "after", 0) + 1
    limit = math.inf if timeout is None else 0 if as_number(timeout) == 0 else seconds(timeout, "timeout")
    steps = _Follower(Run(folder_at(run)), first, limit).steps()
    next(steps)  # so that it holds the steps from now on, and lets go when it is dropped
    return cast(Generator[Checkpoint, None, None], steps)


class _Follower:
    def __init__(self, run: Run, first: int, timeout: float) -> None:
        self._run, self._first, self._timeout = run, first, timeout
        self._seen: dict[int, str | None] = {}  # the identity of each step that has been yielded or passed over
        self._version: object = None  # of the highest one's manifest
        self._reading: int | None = None
        self._is_scoring = False  # whether its steps get late metrics
        self._lease: followers.Lease | None = None

    def steps(self) -> Generator[Checkpoint | None, None, None]:
        """The first item is None."""
        action = f"follow {self._run.folder}"
        with explained(action):
            self._begin()
        leave = weakref.finalize(self, self._leave)  # at the latest, at exit
        try:
            yield None
            while True:
                with explained(action):
                    checkpoint = self._await_next()
                if checkpoint is None:
                    return
                yield checkpoint
                with explained(action):
                    self._finish_step()
        finally:
            leave()

    def _leave(self) -> None:
        """A generator cannot see the exception that ends its loop. But a step that is left unscored suggests one."""
        has_failed = hasattr(sys, "last_value") and not threading.main_thread().is_alive()
        if self._is_scoring and self._reading is not None:
            with suppress(OSError, CheckpointError):
                has_failed |= not annotations.has_late_metrics(self._run.at(self._reading).list())
        if self._lease is not None:
            self._lease.release(at_once=not has_failed)

    def _begin(self) -> None:
        folder = self._run.folder
        folder.check_not_dangling()
        names = folder.list()
        if folder.is_file() or MANIFEST in names or orbax.steps(folder, names):
            raise CheckpointError(
                f"{folder} is no run of midrun's steps. Pass the folder that a Checkpointer is given."
            )
        if not self._run.listed(names):
            announce(f"{folder} has no steps yet; waiting for the first")
        try:
            self._lease = followers.Lease(folder)
        except OSError as error:
            if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
                raise
            warn(f"{folder} is read-only here, so its steps cannot be held. Retention may delete one while it is read.")

    def _await_next(self) -> Checkpoint | None:
        since = time.monotonic()
        while True:
            while (step := self._next_step()) is not None:
                if (checkpoint := self._open(step)) is not None:
                    self._reading = step
                    return checkpoint
            if (waited := time.monotonic() - since) >= self._timeout:
                break
            time.sleep(min(max(waited / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE, self._timeout - waited))
        logger.info("no step has come to %s for %.0f s; no longer following it", self._run.folder, self._timeout)
        return None

    def _next_step(self) -> int | None:
        """It also moves the lease there."""
        names = self._run.folder.list()
        listed = [step for step in self._run.listed(names) if step >= self._first]
        self._forget_abandoned(set(listed))
        step = next((step for step in listed if step not in self._seen and self._run.is_step(step)), None)
        if self._lease is not None:
            first = max(self._seen, default=self._first - 1) + 1 if step is None else step
            self._lease.move(first, names, is_reading=step is not None)
        return step

    def _forget_abandoned(self, listed: set[int]) -> None:
        """If the run has gone back, numbers come again. The highest step seen so far is then another, or gone."""
        highest = max(self._seen, default=None)
        version = None if highest is None else self._run.at(highest).version(MANIFEST)
        self._seen = {step: identity for step, identity in self._seen.items() if step in listed}
        if version is None or version != self._version:
            self._version = version
            for step in sorted(self._seen, reverse=True):
                if self._identity(step) == self._seen[step]:
                    break
                del self._seen[step]

    def _identity(self, step: int) -> str | None:
        with suppress(CorruptCheckpoint):
            return head.identity if (head := commit.summary(self._run.at(step))) else None
        return None

    def _open(self, step: int) -> Checkpoint | None:
        folder = self._run.at(step)
        try:
            commit.settled_summary(folder)
            source = open_native(folder)
            checkpoint = Checkpoint(stages.for_world_size(source, 1))
        except CorruptCheckpoint as error:
            self._seen[step] = self._identity(step)
            warn(f"passing over step {step}. {error}")
        except Vanished:  # it was being deleted when the lease began, or has just been saved again
            pass
        else:
            self._seen[step] = source.index.manifest.identity
            return checkpoint
        return None

    def _finish_step(self) -> None:
        assert self._reading is not None
        step, self._reading = self._reading, None
        names = (folder := self._run.at(step)).list()
        self._is_scoring |= annotations.has_late_metrics(names)
        # If the step was saved again meanwhile, the writer has left the old files for this follower.
        if self._lease is not None and len(commit.settled_tokens(names)) > 1:
            self._lease.move(step, self._run.folder.list(), is_reading=False)
            with suppress(OSError, CheckpointError):
                if not followers.is_being_read(self._run.folder, step):
                    commit.sweep(folder)
