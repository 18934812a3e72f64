"""Grain iterators for Orbax, in MaxText's files. Neither Orbax nor Grain is imported."""

import asyncio
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from midrun._arguments import whole_number
from midrun._distributed import job
from midrun._errors import DROP_POSITION_ADVICE, PositionMismatch, UnsupportedState, table
from midrun._integrations.maxtext import files, numbering
from midrun._state.adapters.grain import iterators as grain_iterators
from midrun._state.adapters.grain.node import iterators_node
from midrun._state.adapters.grain.position import IncompatiblePosition
from midrun._state.nodes import Node
from midrun._state.walk import Unsupported, Walker


class RoundRobin:
    """An iterator that takes one batch from each of several iterators in turn, and whose turn is saved.

    Use it when a job restarts on fewer hosts, so that each host has several shards to read. It ends when the iterator
    whose turn it is ends.

    Args:
        iterators: Grain iterators, or wrappers that have one as `local_iterator`.

    Raises:
        ValueError: `iterators` is empty.

    Example:
        >>> import grain, midrun.grain
        >>> def shards():
        ...     data = grain.MapDataset.range(10)
        ...     return midrun.grain.RoundRobin(iter(data[i::2].to_iter_dataset()) for i in range(2))
        >>> batches = shards()
        >>> [next(batches) for _ in range(3)]
        [0, 1, 2]
        >>> midrun.save("shards", batches)
        >>> next(midrun.load("shards", shards()))
        3
    """

    def __init__(self, iterators: Iterable[Any]) -> None:
        self.data_iterator_list, self.data_iterator_index = list(iterators), 0
        if not self.data_iterator_list:
            raise ValueError("RoundRobin needs at least one iterator.")

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        batch = next(self.data_iterator_list[self.data_iterator_index])
        self.data_iterator_index = (self.data_iterator_index + 1) % len(self.data_iterator_list)
        return batch


class GrainCheckpointable:
    """This host's data iterators, as a `StatefulCheckpointable` of Orbax v1, or as a part of a midrun state.

    With Orbax, the positions go in MaxText's files. A midrun state needs this wrapper only to pass the other arguments.

    Args:
        data_iterator: A Grain iterator, a wrapper that has one as `local_iterator`, a list or `RoundRobin` of those,
            or a remote wrapper, which has `save_state(step)` and `restore_state(step)`. On a host that loads no data,
            any placeholder. Or a list of `(iterator, index, count)` triples, each for shard `index` of `count`.
        restore_process_index: Which saved position the iterator takes, or a list with one for each iterator. By
            default, iterator `i` on process `p` of `P` takes `p + i * P`. A later save of this object uses it too.
        restore_process_count: How many iterators all hosts saved. By default, as many as they have now.
        step: The step under which a remote wrapper stores its position. A midrun `Checkpointer` passes its own.
        expansion_factor_real_data: Above 1, only one process in this many loads data.
        loading_hosts: The ranks that load data, in the order of their shards. By default, the first ones.

    Raises:
        TypeError: `expansion_factor_real_data` is not a number, or an index or a count is not a whole number.
        ValueError: No process would load data, `loading_hosts` does not fit the factor and the job, or the indices do
            not fit the iterators. Or more than one of triples, `restore_process_*` and the last two arguments is used.

    Example:
        >>> import grain, midrun.grain
        >>> def numbers():
        ...     return iter(grain.MapDataset.range(10).to_iter_dataset())
        >>> batches = numbers()
        >>> next(batches), next(batches)
        (0, 1)
        >>> midrun.save("position", midrun.grain.GrainCheckpointable(batches))
        >>> fresh = numbers()
        >>> _ = midrun.load("position", midrun.grain.GrainCheckpointable(fresh))
        >>> next(fresh)
        2
    """

    def __init__(
        self,
        data_iterator: Any,
        *,
        restore_process_index: int | Iterable[int] | None = None,
        restore_process_count: int | None = None,
        step: int | None = None,
        expansion_factor_real_data: float = -1,
        loading_hosts: Iterable[int] | None = None,
    ) -> None:
        self._step = None if step is None else whole_number(step, "step", 0)
        # A wrapper that answers to every name, as a mock does, would pass for a remote one, and nothing would be saved.
        if grain_iterators.is_remote(getattr(data_iterator, "data_iterator_list", None)):
            data_iterator = grain_iterators.unwrapped(data_iterator)
        self._item, self._numbering = numbering.parse(data_iterator, restore_process_index, restore_process_count)
        self._hosts = grain_iterators.loading_hosts(-1, None)
        with suppress(Unsupported):  # a placeholder, or a mistake that the save or the load will report
            iterators = self._iterators()
            if iterators.remote is not None or iterators.kind != "stream":
                return  # these split the data by themselves, whatever the factor
        self._hosts = grain_iterators.loading_hosts(expansion_factor_real_data, loading_hosts)
        if self._numbering is not None and (expansion_factor_real_data > 1 or loading_hosts is not None):
            raise ValueError(
                "The iterators have indices or a count already. Leave out expansion_factor_real_data and loading_hosts."
            )

    async def save(self, directory: Any) -> Awaitable[None]:
        """Take the position now, to be written in the background. Orbax calls this.

        Args:
            directory: Orbax's handle on the folder, which may not have been created yet.

        Returns:
            An awaitable that writes the files. On process 0 it also waits up to 10 minutes for the other hosts'.

        Raises:
            UnsupportedState: The data iterator has no position that can be saved.
            ValueError: It is a remote wrapper, and `step` was not given.
        """
        with _public_errors(directory):
            iterators = self._iterators()
            if iterators.remote is not None:
                return asyncio.to_thread(
                    grain_iterators.wait_for_remote, iterators.remote.save_state(self._remote_step())
                )
            positions = iterators.positions()
        texts, this_job = files.file_contents(positions), job.current()
        # A process with a placeholder has no position to take the count from.
        count = positions[0].count if positions else len(self._hosts)

        async def write() -> None:
            folder = await directory.await_creation()
            for name, text in texts.items():
                await asyncio.to_thread((folder / name).write_text, text)
            if this_job.rank == 0 and this_job.size > 1:
                await asyncio.to_thread(files.await_others, folder, count)

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        """Prepare to restore the position. Orbax calls this.

        Args:
            directory: The folder with the files, which midrun, MaxText or Grain wrote.

        Returns:
            An awaitable that reads the position and restores the iterators in place.

        Raises:
            StateMismatch: From the awaitable, if the position does not fit. It is a `ValueError` too.
            CorruptCheckpoint: From the awaitable, if a file cannot be parsed.
        """

        async def read() -> None:
            with _public_errors(directory):
                iterators = self._iterators()
                if iterators.remote is not None:
                    grain_iterators.wait_for_remote(iterators.remote.restore_state(self._remote_step()))
                else:
                    (await asyncio.to_thread(lambda: iterators.plan_restore(files.saved_in(directory, iterators))))()

        return read()

    def _iterators(self) -> grain_iterators.HostIterators:
        # Made each time, since a wrapper's `reset` replaces its iterator.
        if self._numbering is not None:
            return numbering.NumberedIterators(self._item, self._numbering)
        return grain_iterators.HostIterators(self._item, self._hosts)

    def _remote_step(self) -> int:
        if self._step is None:
            raise ValueError(
                "A remote iterator files its position by step. Pass step=, or use for_save and for_restore."
            )
        return self._step

    @staticmethod
    def _midrun_node(walker: Walker, obj: "GrainCheckpointable", name: str) -> Node:
        return iterators_node(obj, obj._iterators(), obj._step)


def for_save(
    step: int, data_iterator: Any, expansion_factor_real_data: float, *, loading_hosts: Iterable[int] | None = None
) -> GrainCheckpointable:
    """Wrap data iterators for an Orbax save. The arguments are those of MaxText's function of this name.

    Args:
        step: The step that is being saved.
        data_iterator: As for `GrainCheckpointable`.
        expansion_factor_real_data: Above 1, only one process in this many loads data. Pass -1 if all do.
        loading_hosts: The ranks that load data, in the order of their shards. By default, each host's position is
            saved under its rank.

    Returns:
        The `GrainCheckpointable` to save under the key `"iter"`.

    Raises:
        ValueError: No process would load data, or `loading_hosts` does not fit the factor and the job.

    Example:
        >>> import grain, midrun.grain
        >>> def numbers():
        ...     return iter(grain.MapDataset.range(10).to_iter_dataset())
        >>> from pathlib import Path
        >>> from orbax.checkpoint import v1 as ocp
        >>> with ocp.training.Checkpointer(Path("saved").absolute()) as manager:
        ...     _ = manager.save_checkpointables(4, {"iter": midrun.grain.for_save(4, numbers(), -1)})
        >>> sorted(file.name for file in Path("saved/4/iter").glob("*.json"))
        ['midrun_0.json', 'process_0-of-1.json']
    """
    checkpointable = GrainCheckpointable(
        data_iterator, step=step, expansion_factor_real_data=expansion_factor_real_data, loading_hosts=loading_hosts
    )
    rank, hosts = job.current().rank, checkpointable._hosts
    if loading_hosts is None and rank not in hosts and hasattr(grain_iterators.unwrapped(data_iterator), "get_state"):
        # MaxText's mesh decides which hosts load data. It does not pass them, and numbers each file by its rank.
        return GrainCheckpointable([(data_iterator, rank, len(hosts))], step=step)
    return checkpointable


def for_restore(
    checkpoint_manager: Any,
    step: int,
    data_iterator: Any,
    expansion_factor_real_data: float,
    *,
    loading_hosts: Iterable[int] | None = None,
) -> GrainCheckpointable:
    """Wrap data iterators for an Orbax load. The arguments are those of MaxText's function of this name.

    If `checkpoint_manager.directory / str(step) / "iter"` exists, the position there is checked now, so that a mismatch
    shows before any weight is read.

    Args:
        checkpoint_manager: Orbax's manager of the run. Only its `directory` is used. With None, the load checks.
        step: The step that is being restored.
        data_iterator: As for `GrainCheckpointable`.
        expansion_factor_real_data: Above 1, only one process in this many loads data. Pass -1 if all do.
        loading_hosts: The ranks that load data, in the order of their shards. By default, each host takes the position
            that was saved under its rank.

    Returns:
        The `GrainCheckpointable` to load the key `"iter"` into.

    Raises:
        StateMismatch: The saved position does not fit the iterators. It is a `ValueError` too.
        CorruptCheckpoint: A position's file cannot be parsed.

    Example:
        >>> import grain, midrun.grain
        >>> def numbers():
        ...     return iter(grain.MapDataset.range(10).to_iter_dataset())
        >>> from pathlib import Path
        >>> from orbax.checkpoint import v1 as ocp
        >>> batches, fresh = numbers(), numbers()
        >>> next(batches)
        0
        >>> with ocp.training.Checkpointer(Path("restored").absolute()) as manager:
        ...     _ = manager.save_checkpointables(1, {"iter": midrun.grain.for_save(1, batches, -1)})
        ...     _ = manager.load_checkpointables(1, {"iter": midrun.grain.for_restore(manager, 1, fresh, -1)})
        >>> next(fresh)
        1
    """
    checkpointable = for_save(step, data_iterator, expansion_factor_real_data, loading_hosts=loading_hosts)
    if checkpoint_manager is None:
        return checkpointable
    directory = checkpoint_manager.directory / str(step) / "iter"
    with _public_errors(directory):
        iterators = checkpointable._iterators()
        # Under another key or step format, the load itself checks.
        if iterators.remote is None and directory.exists():
            iterators.plan_restore(files.saved_in(directory, iterators))
    return checkpointable


@contextmanager
def _public_errors(directory: Any) -> Iterator[None]:
    """Turn the adapter's internal errors into midrun's public ones."""
    try:
        yield
    except Unsupported as problem:
        raise UnsupportedState(f"The data iterator {problem}.") from None
    except IncompatiblePosition as mismatch:
        rows = table([(what or "position", problem) for what, problem in mismatch.rows])
        advice = mismatch.advice.replace(DROP_POSITION_ADVICE, "leave its key out of the checkpointables to load.")
        raise PositionMismatch(
            f"{directory} does not fit the data iterator; nothing was changed.\n{rows}\n{advice}"
        ) from None
