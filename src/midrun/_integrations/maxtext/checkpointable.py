"""Grain iterators for Orbax, in MaxText's files. Neither Orbax nor Grain is imported."""

import asyncio
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from midrun._arguments import whole_number
from midrun._distributed import job
from midrun._errors import PositionMismatch, UnsupportedState, table
from midrun._integrations.maxtext import files
from midrun._state.adapters.grain import host
from midrun._state.adapters.grain.node import host_node
from midrun._state.nodes import Node
from midrun._state.walk import Unsupported, Walker


class RoundRobin:
    """Takes one batch from each iterator in turn. Unlike a plain list, it has a turn that can be saved."""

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
    """This host's data iterators, as a `StatefulCheckpointable` of Orbax v1 or a part of a midrun state.

    Args:
        data_iterator: an iterator, a wrapper of one, a list of those, or a remote wrapper.
        step: where a remote wrapper files its position. A midrun `Checkpointer` gives its own.
        expansion_factor_real_data: above 1, only one process in this many loads data. The others hold a placeholder.
        loading_hosts: those that load, in the order of their shards; by default the first.
    """

    def __init__(
        self,
        data_iterator: Any,
        *,
        step: int | None = None,
        expansion_factor_real_data: float = -1,
        loading_hosts: Iterable[int] | None = None,
    ) -> None:
        self._item, self._step = data_iterator, None if step is None else whole_number(step, "step", 0)
        self._hosts = host.loading_hosts(expansion_factor_real_data, loading_hosts)

    async def save(self, directory: Any) -> Awaitable[None]:
        """Take the position now, and return what writes it."""
        with _explained(directory):
            here = self._host()
            if here.remote is not None:
                return asyncio.to_thread(host.finished, here.remote.save_state(self._remote_step()))
            positions = here.capture()
        texts, ours = files.texts_of(positions), job.current()
        # A process that holds a placeholder knows only how many load.
        count = positions[0].count if positions else len(self._hosts)

        async def write() -> None:
            folder = await directory.await_creation()
            for name, text in texts.items():
                await asyncio.to_thread((folder / name).write_text, text)
            if ours.rank == 0 and ours.size > 1:
                await asyncio.to_thread(files.await_others, folder, count)

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        """Return what reads the position and restores it."""

        async def read() -> None:
            with _explained(directory):
                here = self._host()
                if here.remote is not None:
                    host.finished(here.remote.restore_state(self._remote_step()))
                else:
                    (await asyncio.to_thread(lambda: here.plan(files.Folder(directory, here))))()

        return read()

    def _host(self) -> host.Host:
        # Made each time, since a wrapper's `reset` replaces its iterator.
        return host.Host(self._item, self._hosts)

    def _remote_step(self) -> int:
        if self._step is None:
            raise ValueError(
                "A remote iterator files its position by step. Pass step=, or use for_save and for_restore."
            )
        return self._step

    @staticmethod
    def _midrun_node(walker: Walker, obj: "GrainCheckpointable", name: str) -> Node:
        return host_node(obj, obj._host(), obj._step)


def for_save(
    step: int, data_iterator: Any, expansion_factor_real_data: float, *, loading_hosts: Iterable[int] | None = None
) -> GrainCheckpointable:
    """What to save under the key "iter"."""
    return GrainCheckpointable(
        data_iterator, step=step, expansion_factor_real_data=expansion_factor_real_data, loading_hosts=loading_hosts
    )


def for_restore(
    checkpoint_manager: Any,
    step: int,
    data_iterator: Any,
    expansion_factor_real_data: float,
    *,
    loading_hosts: Iterable[int] | None = None,
) -> GrainCheckpointable:
    """What to load the key "iter" into. A position that does not fit is refused now, before any weight is read."""
    checkpointable = for_save(step, data_iterator, expansion_factor_real_data, loading_hosts=loading_hosts)
    directory = checkpoint_manager.directory / str(step) / "iter"
    with _explained(directory):
        here = checkpointable._host()
        # Under another key or step format, the load itself checks.
        if directory.exists():
            here.plan(files.Folder(directory, here))
    return checkpointable


@contextmanager
def _explained(directory: Any) -> Iterator[None]:
    try:
        yield
    except Unsupported as problem:
        raise UnsupportedState(f"The data iterator {problem}.") from None
    except host.Misfit as misfit:
        rows = table([(what or "position", problem) for what, problem in misfit.rows])
        raise PositionMismatch(
            f"{directory} does not fit the data iterator; nothing was changed.\n{rows}\n{misfit.advice}"
        ) from None
