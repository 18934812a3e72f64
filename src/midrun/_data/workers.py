"""Running a loader's tasks, in this process or on workers.

The user's `DataLoader` is never iterated over. An inner one with the same worker options is, whose "indices" are tasks
and whose "dataset" is a `Fetcher` that carries them out. So torch still does the processes, prefetching and pinning.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from midrun import _signals
from midrun._data import compat
from midrun._data.seeding import derive_seed

_INHERITED_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


class Fetcher(Dataset[Any]):
    """Does one task each time it is indexed. Each worker has a copy."""

    dataset: Any


class Workers:
    """Task `n` of an epoch goes to worker `n % count`, and the results come back in order."""

    def __init__(self, loader: DataLoader[Any], fetcher: Fetcher) -> None:
        self._loader, self._fetcher = loader, fetcher
        self.count: int = loader.num_workers
        self.persistent: bool = loader.persistent_workers
        self._inner: DataLoader[Any] | None = None
        self._tasks = _TaskSampler()

    def run(self, tasks: Iterator[Any], seed: int, epoch: int) -> Iterator[Any]:
        if not self.count and not self._loader.pin_memory:
            return map(self._fetcher.__getitem__, tasks)
        if self._inner is None or not self.persistent:
            self._inner = DataLoader(
                self._fetcher,
                batch_size=None,
                sampler=self._tasks,
                collate_fn=_unchanged,
                worker_init_fn=_WorkerInit(self._loader.worker_init_fn, _signals.listening()),
                # This seeds the workers. Without it, `iter()` would draw from the global RNG and so shift dropout
                # masks.
                generator=torch.Generator().manual_seed(derive_seed(seed, "workers", self.persistent or epoch)),
                **{option: getattr(self._loader, option) for option in _INHERITED_OPTIONS},
            )
        self._tasks.coming = tasks
        return iter(self._inner)

    def shut_down(self) -> None:
        """Let the workers go, even if they are persistent. The next `run` starts new ones."""
        self._inner, self._tasks = None, _TaskSampler()


class _TaskSampler:
    """The inner loader's sampler."""

    coming: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.coming


class _WorkerInit:
    """Runs first in each worker."""

    def __init__(self, worker_init_fn: Callable[[int], None] | None, outlives_preemption: bool) -> None:
        self._worker_init_fn, self._outlives_preemption = worker_init_fn, outlives_preemption

    def __call__(self, worker: int) -> None:
        if self._outlives_preemption:
            _signals.outlive_preemption()
        info: Any = get_worker_info()
        # `get_worker_info().dataset` is the `Fetcher`, but the user's code expects its own dataset.
        compat.set_worker_dataset(info.dataset.dataset)
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker)


def only_next(iterator: Iterator[Any]) -> Iterator[Any]:
    """The same items, without another call of `iterator.__iter__`.

    `islice` and `for` make that call, at which a dataset that is its own iterator would start over.
    """
    return map(next, itertools.repeat(iterator))


def _unchanged(result: Any) -> Any:
    return result
