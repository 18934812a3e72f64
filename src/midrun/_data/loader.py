"""A map-style DataLoader in which every batch is a function of (seed, epoch, position).

So a resume needs no replay, and gives the same batches with any number of workers.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import torch
import xxhash
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    get_worker_info,
)

from midrun import _signals
from midrun._data.order import Order
from midrun._errors import StateMismatch, UnsupportedState, table
from midrun._tree.nodes import Group, Mode, Node
from midrun._tree.walk import Walker, fixed

T = TypeVar("T")

_ADVICE = (
    "The saved data position would mean other samples. Build the loader as it was, with any random split seeded; "
    "or, to start the data afresh, leave the loader out of this load and name it in allow_unused=."
)
_PASSED_ON = (
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


class ResumableLoader(Generic[T]):
    """What `resumable` returns. Attributes that it lacks, such as `dataset`, are the wrapped loader's."""

    def __init__(self, loader: DataLoader[T]) -> None:
        _check(loader)
        self._loader, self._order = loader, Order(loader)
        generator = getattr(self._order.sampler, "generator", None) or loader.generator
        self._shuffle_seed = None if generator in (None, torch.default_generator) else generator.initial_seed()
        self._seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))
        self._chosen = _chosen_indices(loader.dataset, self._order.sampler)
        self._epoch = self._position = 0
        self._tasks, self._starter = _Tasks(), _Starter(loader.worker_init_fn)
        self._reader: object | None = None  # the iterator that `_inner` is at the right position for
        self._inner: DataLoader[Any] = DataLoader(
            _Fetcher(loader.dataset, loader.collate_fn, batched=self._order.batch_size is not None),
            batch_size=None,
            sampler=self._tasks,
            collate_fn=_unchanged,
            worker_init_fn=self._starter,
            # Or every `iter()` would draw from the global generator, and shift the dropout masks after a resume.
            generator=torch.Generator().manual_seed(self._seed),
            **{option: getattr(loader, option) for option in _PASSED_ON},
        )

    @property
    def epoch(self) -> int:
        """The number of finished passes."""
        return self._epoch

    @property
    def position(self) -> int:
        """The number of batches given so far in the current pass."""
        return self._position

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[T]:
        """The rest of the current pass."""
        me = object()
        while True:
            # A load, or another iterator, may have moved the position since the last batch.
            if self._reader is not me:
                self._reader, self._tasks.start = (
                    me,
                    partial(_tasks, self._order, self._seed, self._epoch, self._position),
                )
                self._starter.shielded = _signals.listening()
                batches = iter(self._inner)
            try:
                batch = next(batches)
            except StopIteration:
                self._epoch, self._position, self._reader = self._epoch + 1, 0, None
                return
            self._position += 1
            yield batch

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed, "epoch": self._epoch, "position": self._position, **self._facts()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        changed = [
            (key, f"saved {state[key]!r}, now {now!r}")
            for key, now in self._facts().items()
            if None not in (now, state[key]) and now != state[key]
        ]
        if changed:
            raise StateMismatch(f"The saved position does not fit this loader.\n{table(changed)}\n{_ADVICE}")
        self._seed, self._epoch, self._position = state["seed"], state["epoch"], state["position"]
        self._reader = None

    def _facts(self) -> dict[str, Any]:
        """What the position depends on."""
        return {
            "dataset_length": len(self._loader.dataset) if hasattr(self._loader.dataset, "__len__") else None,
            "sampler": type(self._order.sampler).__name__,
            "samples": len(self._order.sampler),
            "chosen_indices": self._chosen,
            "batch_size": self._order.batch_size or 1,
            "drop_last": self._order.drop_last,
            "shuffle_seed": self._shuffle_seed,
        }

    @staticmethod
    def _midrun_node(walker: Walker, loader: "ResumableLoader[Any]", name: str) -> Node:
        def rebuild(state: dict[str, Any], in_place: bool) -> Any:
            loader.load_state_dict(state)
            return loader

        children = walker.children(loader, loader.state_dict().items(), name)
        children |= {key: fixed(value, _ADVICE) for key, value in loader._facts().items()}
        return Group(loader, "record", children, rebuild, mode=Mode.LIVE)


def _check(loader: Any) -> None:
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"resumable() takes a torch DataLoader; got {type(loader).__name__}. "
            "A Grain iterator needs no wrapper: put it in the state as it is."
        )
    if isinstance(loader.dataset, IterableDataset):
        raise UnsupportedState("resumable() cannot resume an IterableDataset. Use a map-style dataset.")
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise UnsupportedState(
            f"{type(loader).__name__} has its own __iter__, which resumable() would bypass. Wrap a plain DataLoader."
        )
    if not getattr(loader, "in_order", True):
        raise UnsupportedState("With in_order=False the order of batches depends on timing. Pass in_order=True.")


def _chosen_indices(dataset: Any, sampler: Any) -> str:
    """A digest of the index lists that pick the samples. An unseeded `random_split` changes them at each start."""
    digest = xxhash.xxh3_64()
    stack = [sampler, dataset]
    while stack:
        item = stack.pop()
        if isinstance(item, ConcatDataset):
            stack += item.datasets
        elif isinstance(item, Subset | SubsetRandomSampler):
            digest.update(repr(np.asarray(item.indices).tolist()).encode())
            stack += [item.dataset] if isinstance(item, Subset) else []
    if isinstance(sampler, list | tuple | range):
        digest.update(repr(list(sampler)).encode())
    return digest.hexdigest()


def _derive(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(parts).encode())


def _tasks(order: Order, seed: int, epoch: int, start: int) -> Iterator[tuple[int, Any]]:
    for position, indices in enumerate(order.batches(_derive(seed, epoch), start), start):
        yield _derive(seed, epoch, position), indices


class _Tasks:
    """The inner loader's sampler."""

    start: Callable[[], Iterator[tuple[int, Any]]]

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return self.start()


class _Fetcher(Dataset[Any]):
    """Loads and collates one batch under that batch's own seed."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], *, batched: bool) -> None:
        self.dataset, self._collate, self._batched = dataset, collate, batched

    def __getitem__(self, task: tuple[int, Any]) -> Any:
        seed, indices = task
        with _generators_put_back() if get_worker_info() is None else nullcontext():
            # Three seeds, since all three are Mersenne Twisters and one would give them the same numbers.
            random.seed(seed)
            np.random.seed(seed >> 32)
            torch.default_generator.manual_seed(seed & 0xFFFFFFFF)
            if not self._batched:
                return self._collate(self.dataset[indices])
            many = getattr(self.dataset, "__getitems__", None)
            return self._collate(many(indices) if many else [self.dataset[index] for index in indices])


@contextmanager
def _generators_put_back() -> Iterator[None]:
    python, numpy, cpu = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)


class _Starter:
    """Runs first in each worker."""

    def __init__(self, worker_init_fn: Callable[[int], None] | None) -> None:
        self._worker_init_fn, self.shielded = worker_init_fn, False

    def __call__(self, worker: int) -> None:
        if self.shielded:
            _signals.outlive_preemption()
        info: Any = get_worker_info()
        # The user's code expects its own dataset here.
        object.__setattr__(info, "dataset", info.dataset.dataset)
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker)


def _unchanged(batch: T) -> T:
    return batch
