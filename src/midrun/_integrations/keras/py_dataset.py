"""A `keras.utils.PyDataset` as training data whose position can be saved.

The saved state is the position and the dataset's changed attributes. Its random numbers are reproduced in one of two
ways. In the main process it draws from RNGs that the checkpoint holds anyway. In a worker process, all RNGs are seeded
before each batch from the run's seed, the epoch and the batch's index, so it does not matter which worker loads it.

Threads can do neither, since they share RNGs and draw in no fixed order. So a dataset that asks for threads is first
tried on a few batches, and loaded without threads if it draws or changes itself. One that starts to do so only after
those batches goes unnoticed.
"""

import itertools
import multiprocessing
import os
import random
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import xxhash

from midrun import _signals
from midrun._data.attributes import Attributes
from midrun._data.dry_run import Irreversible, dry_run
from midrun._data.fingerprint import fingerprint
from midrun._data.reachable import held_rngs
from midrun._errors import warn
from midrun._integrations.keras import compat
from midrun._integrations.keras.data import DataPosition, ResumableData
from midrun._integrations.keras.fit_state import dataset_state
from midrun._integrations.parts import MustMatch
from midrun._introspect import global_rng

_TRIAL_BATCHES = 16


class PyDatasetData(ResumableData):
    """A `PyDataset`. Here it draws from the generators that are saved; a worker seeds them for each batch."""

    def __init__(self, adapter: Any, attributes: Attributes) -> None:
        self._adapter, self._dataset, self._attributes = adapter, adapter.py_dataset, attributes
        self._position, self._length, self._seed = DataPosition(), self._dataset.num_batches, [random.getrandbits(63)]
        self._parallel = adapter.enqueuer is not None
        if self._parallel and not self._dataset.use_multiprocessing and self._is_random_or_stateful():
            self._parallel = False
            warn(
                f"{type(self._dataset).__name__} draws random numbers or changes itself as it loads, which threads "
                "would do in no fixed order, so its batches are loaded one at a time. Pass use_multiprocessing=True."
            )

    def begin_epoch(self) -> None:
        self._dataset.on_epoch_begin()

    def end_epoch(self) -> None:
        self._position.epoch += 1
        self._dataset.on_epoch_end()

    def state(self) -> Any:
        invariants = {
            "batches": self._length,
            "shuffle": bool(self._adapter.shuffle),
            "shards": compat.shard(self._adapter)[1],
        }
        state = {"place": self._position, "seed": self._seed, "attributes": dataset_state(self._attributes)}
        return state | {name: MustMatch(value) for name, value in invariants.items()}

    def __iter__(self) -> Iterator[Any]:
        adapter, position, length = self._adapter, self._position, self._dataset.num_batches
        order: Any = itertools.count() if length is None else list(range(length))
        rng = random.Random(position.shuffle_seed())
        if length is not None and adapter.shuffle:
            rng.shuffle(order)
        shard, shards = compat.shard(adapter)
        indices = itertools.islice(order, shard + position.taken * shards, None, shards)
        batches = self._in_parallel(indices) if self._parallel else map(self._dataset.__getitem__, indices)
        return position.count(map(compat.batch_standardizer(adapter), batches))

    def _in_parallel(self, indices: Iterator[int]) -> Iterator[Any]:
        """Load batches ahead on the dataset's workers, and yield them in order."""
        dataset, seed = self._dataset, (self._seed[0], self._position.begun)
        pool: Executor
        load: Callable[..., Any]
        if dataset.use_multiprocessing:
            start = (dataset, seed, _signals.listening())
            pool, load = (
                ProcessPoolExecutor(dataset.workers, multiprocessing.get_context(), _init_worker, start),
                _load_in_worker,
            )
        else:
            pool, load = ThreadPoolExecutor(dataset.workers), dataset.__getitem__
        try:
            ahead = deque(
                pool.submit(load, index) for index in itertools.islice(indices, max(1, dataset.max_queue_size))
            )
            while ahead:
                ahead.extend(pool.submit(load, index) for index in itertools.islice(indices, 1))
                yield ahead.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _is_random_or_stateful(self) -> bool:
        """Whether loading the first batches uses an RNG or changes the dataset. Their effects are undone."""
        rng_states = global_rng.get_rng_states()
        before = fingerprint((rng_states, self._attributes.changes()))
        try:
            with dry_run(self._dataset):
                for index in range(min(self._length or _TRIAL_BATCHES, _TRIAL_BATCHES)):
                    self._dataset[index]
                return fingerprint((global_rng.get_rng_states(), self._attributes.changes())) != before
        except Irreversible:
            return True
        finally:
            global_rng.set_rng_states(rng_states)


_worker: dict[str, Any] = {}  # set in each worker process


def _init_worker(dataset: Any, seed: tuple[int, int], outlives_preemption: bool) -> None:
    if outlives_preemption:
        _signals.outlive_preemption()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _worker.update(dataset=dataset, seed=seed, rngs=held_rngs(dataset))


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(0)


def _load_in_worker(index: int) -> Any:
    """How the seeds are derived is part of the format."""

    def derive(name: object) -> int:
        return xxhash.xxh3_64_intdigest(repr((_worker["seed"], index, name)).encode()) >> 1

    global_rng.seed_rngs({name: derive(name) for name in ("python", "numpy", "torch")})
    for number, handle in enumerate(_worker["rngs"]):
        handle.seed(derive(number))
    return _worker["dataset"][index]
