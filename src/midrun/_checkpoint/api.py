"""`save`, `load` and `open`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from midrun._arguments import flags, whole_number
from midrun._checkpoint.collector import collector_paused
from midrun._checkpoint.paths import check_free, find, is_ours
from midrun._checkpoint.save import Destination, Save
from midrun._checkpoint.view import Checkpoint
from midrun._distributed import job
from midrun._distributed.channel import Channel
from midrun._distributed.collective import start_collective
from midrun._errors import UnsupportedState, Vanished, explained
from midrun._io import values
from midrun._io.formats.native.commit import Draft
from midrun._io.formats.native.source import open_native
from midrun._io.source import Source
from midrun._io.storage import TIMEOUT, Folder, PathLike, folder_at
from midrun._progress import progress_bar
from midrun._state import restore, stages
from midrun._state.surgery import Derive, Rename, Select, Surgery
from midrun._state.world_size import RankInfo

T = TypeVar("T")

_RETRIES = 3


def save(
    path: PathLike,
    state: Any,
    *,
    overwrite: bool = False,
    metadata: Mapping[str, Any] | None = None,
    collective: bool = False,
    progress: bool | None = None,
) -> None:
    """Write a state as one checkpoint, and return when it is durable.

    It copies only a few blocks at a time, so no other thread may change the state meanwhile. Unlike a `Checkpointer`,
    it saves no global RNG.

    Args:
        path: The checkpoint's folder, or a bucket URL.
        state: Any nest of containers, arrays, models, optimizers and objects with a `state_dict`.
        overwrite: Replace a checkpoint that is there, atomically. Files that midrun did not write stay.
        metadata: Plain values to keep beside the state. `open(path).metadata` gives them back.
        collective: Every process of the job makes this call, writes its share, and waits up to 10 minutes for the
            others. Otherwise no other process is involved.
        progress: As for `load`.

    Raises:
        UnsupportedState: The state holds something that cannot be saved.
        CheckpointError: The path is taken, or the storage failed. What was there before is intact.

    Example:
        >>> import midrun, numpy as np
        >>> midrun.save("ckpt", {"w": np.ones(3), "step": 7}, metadata={"note": "baseline"})
        >>> midrun.load("ckpt")
        {'w': array([1., 1., 1.]), 'step': 7}
    """
    flags(overwrite=overwrite, collective=collective, progress=progress)
    folder = folder_at(path, writes=True)
    if metadata is not None and not isinstance(metadata, Mapping):
        raise TypeError(f"metadata is a dict of plain values; got a {type(metadata).__name__}.")
    # Version strings are often of a subclass.
    plain = {key: str.__str__(value) if isinstance(value, str) else value for key, value in (metadata or {}).items()}
    try:
        values.encode(plain)
    except values.NotPlain as error:
        raise UnsupportedState(
            f"metadata holds a {error.args[0].__name__}. Keep it to numbers, strings, lists and dicts, "
            "and put the rest in the state."
        ) from None
    with (
        start_save(folder, job.for_collective() if collective else job.ALONE, overwrite) as save,
        progress_bar("Saving", progress, rank=job.current().rank) as bar,
        collector_paused(),
    ):
        save.metadata = plain
        for task in save.take_snapshot(state).tasks:
            task()
        save.store(Destination(Draft(folder, replace=overwrite), progress=bar))
        del save.snapshot  # while the collector is paused


@contextmanager
def start_save(folder: Folder, ranks: job.Job, overwrite: bool) -> Iterator[Save]:
    """For a checkpoint outside any run. Raises if the folder may not be written to."""
    channel = Channel(ranks, TIMEOUT + folder.retry_seconds)
    with start_collective(channel, f"save {folder}", "Whatever was there before is intact.") as collective:
        collective.on_rank_0(lambda: check_free(folder, overwrite))
        yield Save(collective)


def load(
    path: PathLike,
    into: Any = None,
    *,
    step: int | None = None,
    select: Select = None,
    rename: Rename = None,
    derive: Derive = None,
    allow_missing: str | Iterable[str] = (),
    allow_unused: str | Iterable[str] = (),
    cast: bool = False,
    device: Any = None,
    process: int | None = None,
    progress: bool | None = None,
) -> Any:
    """Read a checkpoint of midrun's or of another tool's, or a step of a run.

    Unlike `Checkpointer.resume`, it never falls back to an older step, and sets no global RNG.

    Args:
        path: A checkpoint's folder or file, or a run's folder; or the bucket URL of one.
        into: The state to restore. Live objects are filled in place and immutable leaves are replaced, so use the
            result. Top-level entries that it lacks are not read. Without it, arrays load as NumPy.
        step: Which step of a run. By default the newest.
        select: A pattern, or several, for the saved leaves to read. Other leaves of the target stay as they are.
        rename: Maps patterns of saved names to the target's names; or a function of a saved name. None drops a leaf.
        derive: Maps new names to a function and the patterns of the saved arrays that it takes.
        allow_missing: Patterns for leaves that only the target has. They stay as they are.
        allow_unused: Patterns for leaves that only the checkpoint has.
        cast: Convert arrays to the target's dtype.
        device: Where targets that have only a shape get their memory: a torch or JAX device, its name, or a JAX
            sharding. By default torch's CPU and JAX's default device.
        process: Whose value to take, of a leaf that differed between the saving processes. By default this
            process's own; outside a job, process 0's, with the layers of any other pipeline stages.
        progress: Whether to show a progress bar. By default one appears after a second. There is none unless standard
            error is a terminal, and in a job only on process 0.

    Returns:
        The restored state.

    Raises:
        CheckpointNotFound: There is no such checkpoint or step.
        StateMismatch: The checkpoint does not fit `into`, which is then unchanged.
        CorruptCheckpoint: A checksum is wrong, or a file is missing or short.

    Example:
        >>> import midrun, numpy as np
        >>> midrun.save("ckpt", {"old": np.arange(3.0)})
        >>> midrun.load("ckpt", {"new": np.zeros(3, "float32")}, rename={"old": "new"}, cast=True)
        {'new': array([0., 1., 2.], dtype=float32)}
    """
    flags(progress=progress)
    matching = restore.Matching(allow_missing, allow_unused, cast, device, Surgery(select, rename, derive))
    if into is None and (matching.allow_missing or matching.allow_unused or cast or device is not None):
        raise ValueError("allow_missing, allow_unused, cast and device apply to a target. Pass into= too.")
    chosen = None if process is None else whole_number(process, "process", 0)
    ours = job.current()

    def read(source: Source) -> Any:
        is_per_rank = chosen is None and ours.size > 1 and (source.per_rank or source.merged)
        ranks = RankInfo(ours.rank, ours.size) if is_per_rank else None
        if into is None:
            return restore.read_all(matching.surgery.apply_to_all(source, placeholders=True), ranks, matching.progress)
        return restore.Restore(source, matching, ranks).into(into)

    with progress_bar("Loading", progress, rank=ours.rank) as matching.progress:
        return reading(path, step, read, chosen)


def reading(path: PathLike, step: int | None, work: Callable[[Source], T], process: int | None = None) -> T:
    def attempt() -> T:
        with collector_paused():
            return work(open_source(path, step, job.current(), process))

    # Beside a writer, the newest step may be pruned under us.
    for _ in range(_RETRIES):
        with suppress(Vanished):
            return attempt()
    return attempt()


def open(path: PathLike, *, step: int | None = None) -> Checkpoint:
    """Look inside a checkpoint, reading only what is asked for.

    Args:
        path: Anything that `load` reads.
        step: Which step of a run. By default the newest.

    Returns:
        A `Checkpoint`, which maps each leaf's name to the leaf.

    Raises:
        CheckpointNotFound: There is no such checkpoint or step.
        CorruptCheckpoint: Its manifest is damaged. Damage to an array shows when that is read.

    Example:
        >>> import midrun, numpy as np
        >>> midrun.save("ckpt", {"model": {"w": np.arange(6.0).reshape(2, 3)}})
        >>> midrun.open("ckpt")["model/w"][1, :2]
        array([3., 4.])
    """
    return Checkpoint(open_source(path, step))


def open_source(path: PathLike, step: int | None, ours: job.Job = job.ALONE, process: int | None = None) -> Source:
    folder = folder_at(path)
    step = None if step is None else whole_number(step, "step", 0)
    with explained(f"read {folder}"):
        listed = folder.list()
        if not is_ours(folder, listed):
            from midrun._io.formats.recognize import recognize  # only now, since its readers take time to import

            if (source := recognize(folder, listed, step)) is not None:
                return source
        return stages.for_world_size(open_native(find(folder, listed, step), ours.rank, ours.size, process), ours.size)
