"""The errors, and the wording that they share."""

import errno
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class CheckpointError(Exception):
    """A checkpoint could not be saved or loaded. It is the base of the next four errors.

    By itself it means that the path or step is taken (then it is also a `FileExistsError`), the run has another writer,
    another process gave no answer or has died, the format is newer than this midrun, or the storage failed (then it is
    also an `OSError`, with `errno`).

    Example:
        >>> import midrun
        >>> midrun.save("ckpt", 1)
        >>> try:
        ...     midrun.save("ckpt", 2)
        ... except midrun.CheckpointError as error:
        ...     print(isinstance(error, FileExistsError))
        True
    """

    __module__ = "midrun"


class CheckpointNotFound(CheckpointError, FileNotFoundError):
    """There is no checkpoint at the path, or no such step in the run. It is also a `FileNotFoundError`.

    Example:
        >>> import midrun
        >>> try:
        ...     midrun.load("nowhere")
        ... except midrun.CheckpointNotFound as error:
        ...     print(error)
        /.../nowhere does not exist. Check the path.
    """

    __module__ = "midrun"


class CorruptCheckpoint(CheckpointError):
    """A checksum is wrong, or a file is missing or short.

    Example:
        >>> import midrun
        >>> import os
        >>> midrun.save("ckpt", 1)
        >>> os.truncate("ckpt/manifest.json", 60)
        >>> try:
        ...     midrun.load("ckpt")
        ... except midrun.CorruptCheckpoint as error:
        ...     print(error)
        /.../ckpt is damaged: manifest.json cannot be read: its checksum is wrong. ...
    """

    __module__ = "midrun"


class StateMismatch(CheckpointError):
    """The checkpoint does not fit the state that it should be loaded into.

    The message shows the leaves that differ, or some of each kind if they are many. The attribute `leaves` has them
    all, as pairs of a name and what is wrong, on the process that found them.

    Example:
        >>> import midrun
        >>> import numpy as np
        >>> midrun.save("ckpt", {"w": np.ones(2)})
        >>> try:
        ...     midrun.load("ckpt", {"w": np.ones(3)})
        ... except midrun.StateMismatch as error:
        ...     print(str(error).splitlines()[1].strip())
        w   saved float64[2], target float64[3]
    """

    __module__ = "midrun"

    leaves: Sequence[tuple[str, str]] = ()


class UnsupportedState(CheckpointError):
    """The state holds something that cannot be saved. The message lists such leaves, and what to do.

    It shows up to 20, and the attribute `leaves` has them all.

    Example:
        >>> import midrun
        >>> try:
        ...     midrun.save("ckpt", {"f": print})
        ... except midrun.UnsupportedState as error:
        ...     print(str(error).splitlines()[1].strip())
        f   is a function or a class, and a checkpoint holds no code; leave it out
    """

    __module__ = "midrun"

    leaves: Sequence[tuple[str, str]] = ()


class RecomputeMismatch(RuntimeError):
    """A region cannot be computed again as it was in forward. It is a `RuntimeError`, and no `CheckpointError`.

    Example:
        >>> import midrun
        >>> import itertools, torch
        >>> scales = itertools.count(1)
        >>> y = midrun.recompute(lambda x: (x * next(scales)).sin(), torch.ones(3, requires_grad=True))
        >>> try:
        ...     y.sum().backward()
        ... except midrun.RecomputeMismatch as error:
        ...     print(type(error).__name__)
        RecomputeMismatch
    """

    __module__ = "midrun"


class Preempted(SystemExit):
    """The job was told to stop, and the step in its attribute `step` is durable.

    It is a `SystemExit`, and no `CheckpointError`. Uncaught, it ends the process with 128 plus the signal's number.

    Example:
        >>> import midrun
        >>> import signal
        >>> try:
        ...     with midrun.Checkpointer("run", every=1000, preemption=True) as ckpt:
        ...         signal.raise_signal(signal.SIGTERM)
        ...         ckpt.save(7, {"n": 7})
        ... except midrun.Preempted as stop:
        ...     print(stop.step, stop.code)
        7 143
    """

    __module__ = "midrun"

    def __init__(self, step: int, signal: int) -> None:
        super().__init__(128 + signal)
        self.step, self.args = step, (step, signal)

    def __str__(self) -> str:
        return f"preempted by signal {self.args[1]}; step {self.step} is saved"


class Damaged(CorruptCheckpoint):
    """Damage to one checkpoint, with the finding apart from the advice."""

    def __init__(self, finding: str, partly_restored: bool = False) -> None:
        super().__init__(finding, partly_restored)
        self.finding, self.partly_restored = finding, partly_restored

    def __str__(self) -> str:
        outcome = " The target is partly restored." if self.partly_restored else ""
        return f"{self.finding}{outcome} Use another step, or another copy of this one."


class PositionMismatch(StateMismatch, ValueError):
    """Callers of MaxText's and Grain's own checkpointables expect a `ValueError`."""


class Vanished(CheckpointNotFound):
    """A writer took the checkpoint away during the read."""


class Slimmed(CheckpointError):
    """The step lacks what a resume needs."""


class DanglingLink(CheckpointNotFound):
    """As to a disk that is not mounted."""


class OutsideLink(CheckpointError):
    """A file of a checkpoint leads out of its folder. No damage, so it causes no fallback."""


class CheckpointExists(CheckpointError, FileExistsError):
    """The save would replace something."""


class StorageError(CheckpointError, OSError):
    """The operating system refused a call; `errno` says why."""


class StorageRefusal(OSError):
    """A storage's failure, with its own advice."""

    def __init__(self, reason: str, advice: str, code: int = errno.EIO) -> None:
        super().__init__(reason)
        self.errno, self.advice = code, advice


DROP_POSITION_ADVICE = "leave it out of this load (for resume, name it in allow_unused=)."
POSITION_ADVICE = (
    "The saved data position would mean other samples. Build the data pipeline as it was, with any random split "
    f"seeded; or, to start the data afresh, {DROP_POSITION_ADVICE}"
)

_ADVICE = {
    errno.ENOSPC: "Free some space, or keep fewer steps, and save again.",
    errno.EDQUOT: "Free some of your quota, or keep fewer steps, and save again.",
    errno.EACCES: "Check the permissions of the folder and its files.",
    errno.EPERM: "Check the permissions of the folder and its files.",
    errno.EROFS: "Choose a folder on a writable file system.",
    errno.ENOTDIR: "A part of the path is a file; choose another path.",
}


@contextmanager
def explained(action: str, outcome: str = "") -> Iterator[None]:
    """Turn an `OSError` into an error that says what failed, what is left, and what to do."""
    try:
        yield
    except CheckpointError:
        raise
    except OSError as cause:
        advice = getattr(cause, "advice", "") or _ADVICE.get(cause.errno or 0, "Check the storage and try again.")
        error = StorageError(" ".join(filter(None, [f"Could not {action}: {cause}.", outcome, advice])))
        error.errno = cause.errno
        raise error from cause


def table(rows: Sequence[tuple[str, str]], most: int = 20) -> str:
    """One indented line for each leaf and what is wrong with it."""
    more = [f"  and {len(rows) - most} more"] if len(rows) > most else []
    rows = [(name or "(the state)", text if len(text) <= 600 else f"{text[:600]}...") for name, text in rows[:most]]
    width = min(60, max(len(name) for name, _ in rows))
    return "\n".join([f"  {name:<{width}}   {text}" for name, text in rows] + more)


def warn(message: str) -> None:
    """Warn, pointing at the user's line."""
    package, frame, level = os.path.dirname(__file__), sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"midrun: {message}", stacklevel=level)
