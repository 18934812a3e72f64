"""Running a loader's tasks: in this process, or on the workers of an inner `DataLoader`."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from midrun import _signals
from midrun._data.seeding import derive

_PASSED_ON = (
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
    """Task `n` of a pass goes to worker `n % count`, and the results come in order."""

    def __init__(self, loader: DataLoader[Any], fetcher: Fetcher) -> None:
        self._loader, self._fetcher = loader, fetcher
        self.count: int = loader.num_workers
        self.persistent: bool = loader.persistent_workers
        self._inner: DataLoader[Any] | None = None
        self._tasks = _Tasks()

    def run(self, tasks: Iterator[Any], seed: int, epoch: int) -> Iterator[Any]:
        if not self.count and not self._loader.pin_memory:
            return map(self._fetcher.__getitem__, tasks)
        if self._inner is None or not self.persistent:
            self._inner = DataLoader(
                self._fetcher,
                batch_size=None,
                sampler=self._tasks,
                collate_fn=_unchanged,
                worker_init_fn=_Starter(self._loader.worker_init_fn, _signals.listening()),
                # It seeds the workers. Without it `iter()` would draw from the global one, and shift dropout masks.
                generator=torch.Generator().manual_seed(derive(seed, "workers", self.persistent or epoch)),
                **{option: getattr(self._loader, option) for option in _PASSED_ON},
            )
        self._tasks.coming = tasks
        return iter(self._inner)

    def dismiss(self) -> None:
        """The next pass starts new workers, even if they are persistent."""
        self._inner, self._tasks = None, _Tasks()


class _Tasks:
    """The inner loader's sampler."""

    coming: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.coming


class _Starter:
    """Runs first in each worker."""

    def __init__(self, worker_init_fn: Callable[[int], None] | None, shielded: bool) -> None:
        self._worker_init_fn, self._shielded = worker_init_fn, shielded

    def __call__(self, worker: int) -> None:
        if self._shielded:
            _signals.outlive_preemption()
        info: Any = get_worker_info()
        # The user's code expects its own dataset here.
        object.__setattr__(info, "dataset", info.dataset.dataset)
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker)


def only_next(iterator: Iterator[Any]) -> Iterator[Any]:
    """`islice` and `for` call `iter` again, which would make a dataset that is its own iterator start over."""
    return map(next, itertools.repeat(iterator))


def _unchanged(result: Any) -> Any:
    return result
