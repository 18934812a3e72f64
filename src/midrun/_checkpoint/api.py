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
) -> None:
    """Write `state` as one checkpoint, the folder `path`. It is durable when this returns.

    Args:
        overwrite: replace a checkpoint that is there, atomically. Files that midrun did not write stay.
        metadata: plain values to keep beside the state; `open(path).metadata` gives them back.
        collective: every process of the job makes this call, and writes its share. Otherwise no other is involved.
    """
    flags(overwrite=overwrite, collective=collective)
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
    with start_save(folder, job.for_collective() if collective else job.ALONE, overwrite) as save, collector_paused():
        save.metadata = plain
        for task in save.take_snapshot(state).tasks:
            task()
        save.store(Destination(Draft(folder, replace=overwrite)))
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
) -> Any:
    """Return the state saved at `path`: a checkpoint of any format, or a run's newest step.

    Args:
        into: the state to restore. Live objects are filled in place and immutable leaves replaced, so use the
            result. Top-level entries that it lacks are not read. Without it, arrays load as NumPy.
        step: which step of a run.
        select: patterns for the saved leaves to read. Other leaves of the target stay as they are.
        rename: patterns of saved names, each mapped to the target's; or a function of a name. None drops a leaf.
        derive: new names, each mapped to a function and the patterns of the saved arrays that it takes.
        allow_missing: patterns for leaves that only the target has; they stay as they are.
        allow_unused: patterns for leaves that only the checkpoint has.
        cast: convert arrays to the target's dtype.
        device: where targets that have only a shape get their memory.
        process: whose value to take, of leaves that differed between the saving processes. By default
            this process's own, or outside a job process 0's.
    """
    matching = restore.Matching(allow_missing, allow_unused, cast, device, Surgery(select, rename, derive))
    if into is None and (matching.allow_missing or matching.allow_unused or cast or device is not None):
        raise ValueError("allow_missing, allow_unused, cast and device apply to a target. Pass into= too.")
    chosen = None if process is None else whole_number(process, "process", 0)
    ours = job.current()

    def read(source: Source) -> Any:
        is_per_rank = chosen is None and ours.size > 1 and (source.per_rank or source.merged)
        ranks = RankInfo(ours.rank, ours.size) if is_per_rank else None
        if into is None:
            return restore.read_all(matching.surgery.apply_to_all(source), ranks)
        return restore.Restore(source, matching, ranks).into(into)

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
    """Look inside a checkpoint, or a run's newest step or `step`, reading only what is asked for."""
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
