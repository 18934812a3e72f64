"""`follow`: the steps of a run as they commit, for a job that evaluates or copies them."""

import atexit
import errno
import math
import time
from collections.abc import Generator
from contextlib import suppress
from typing import cast

from midrun._arguments import seconds, whole_number
from midrun._checkpoint.run import followers
from midrun._checkpoint.run.steps import ABANDONED, Run
from midrun._checkpoint.view import Checkpoint
from midrun._errors import CheckpointError, CorruptCheckpoint, Vanished, explained, warn
from midrun._io.formats import orbax
from midrun._io.formats.native import commit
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
    or a minute after its process dies. A damaged step is passed over with a warning.

    Args:
        run: The folder or bucket URL that the `Checkpointer` was given.
        after: Yield only steps above this one.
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
    limit = math.inf if timeout is None else 0 if timeout == 0 else seconds(timeout, "timeout is a number of seconds")
    steps = _Follower(Run(folder_at(run)), first, limit).steps()
    next(steps)  # so that it holds the steps from now on, and lets go when it is dropped
    return cast(Generator[Checkpoint, None, None], steps)


class _Follower:
    def __init__(self, run: Run, first: int, timeout: float) -> None:
        self._run, self._first, self._timeout = run, first, timeout
        self._seen: set[int] = set()
        self._abandoned: set[str] = set()
        self._lease: followers.Lease | None = None

    def steps(self) -> Generator[Checkpoint | None, None, None]:
        """The first item is None."""
        action = f"follow {self._run.folder}"
        try:
            with explained(action):
                self._begin()
            yield None
            while True:
                with explained(action):
                    checkpoint = self._await_next()
                if checkpoint is None:
                    return
                yield checkpoint
                with explained(action):
                    self._tidy(checkpoint.step or 0)
        finally:
            if self._lease is not None:
                atexit.unregister(self._lease.release)
                self._lease.release()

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
        else:
            atexit.register(self._lease.release)

    def _await_next(self) -> Checkpoint | None:
        since = time.monotonic()
        while True:
            while (step := self._next_step()) is not None:
                self._seen.add(step)
                if (checkpoint := self._open(step)) is not None:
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
        # A step that has been set aside may come again, on the new branch.
        abandoned = {match[0]: int(match[1]) for match in map(ABANDONED.fullmatch, names) if match}
        self._seen = self._seen.intersection(listed) - {abandoned[name] for name in abandoned.keys() - self._abandoned}
        self._abandoned = set(abandoned)
        step = next((step for step in listed if step not in self._seen and self._run.is_step(step)), None)
        if self._lease is not None:
            first = max(self._seen, default=self._first - 1) + 1 if step is None else step
            self._lease.move(first, names, is_reading=step is not None)
        return step

    def _open(self, step: int) -> Checkpoint | None:
        folder = self._run.at(step)
        try:
            commit.settled_summary(folder)
            return Checkpoint(stages.for_world_size(open_native(folder), 1))
        except CorruptCheckpoint as error:
            warn(f"passing over step {step}. {error}")
        except Vanished:  # it was being deleted when the lease began, or has just been saved again
            self._seen.discard(step)
        return None

    def _tidy(self, step: int) -> None:
        """If the step was saved again meanwhile, the writer has left the old files for this follower."""
        folder = self._run.at(step)
        if self._lease is not None and len(commit.settled_tokens(folder.list())) > 1:
            self._lease.move(step, self._run.folder.list(), is_reading=False)
            with suppress(OSError, CheckpointError):
                if not followers.is_being_read(self._run.folder, step):
                    commit.sweep(folder)
