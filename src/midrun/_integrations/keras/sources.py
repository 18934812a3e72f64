"""Keras's kinds of training data, with a position that can be saved. Iterating gives the rest of the current pass."""

import copy
import itertools
import multiprocessing
import os
import random
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xxhash

from midrun import _signals
from midrun._data.api import resumable
from midrun._data.attributes import Attributes
from midrun._data.dry_run import Irreversible, dry_run
from midrun._data.fingerprint import fingerprint
from midrun._data.reachable import held_rngs
from midrun._errors import warn
from midrun._integrations.keras import compat
from midrun._integrations.keras.parts import Fact, of_dataset
from midrun._introspect import global_rng

_PROBES = 16


class Source:
    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError

    def state(self) -> Any:
        raise NotImplementedError

    def begin_epoch(self) -> None:
        pass

    def end_epoch(self) -> None:
        pass


def source_of(adapter: Any, attributes: Attributes | None) -> Source | None:
    """None for data that has no position: generators and tf.data."""
    match type(adapter).__name__:
        case "ArrayDataAdapter":
            return _Arrays(adapter)
        case "PyDatasetAdapter" if attributes is not None:
            return _Indexed(adapter, attributes)
        case "TorchDataLoaderAdapter":
            return _Loader(adapter._dataloader)
        case "GrainDatasetAdapter":
            return _Grain(adapter._dataset)
    return None


@dataclass
class _Place:
    epoch: int = 0
    begun: int = 0  # the epoch in which the pass began, from which Keras's order follows
    taken: int = 0

    def shuffle_seed(self) -> int:
        self.begun = self.begun if self.taken else self.epoch
        return self.begun + 1

    def count(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self.taken += 1
            yield batch
        self.taken = 0


def array_facts(adapter: Any) -> dict[str, Fact]:
    facts = {"samples": adapter._num_samples, "batch_size": adapter._batch_size, "shuffle": str(adapter._shuffle)}
    return {name: Fact(value) for name, value in (facts | {"shards": compat.shard(adapter)[1]}).items()}


class _Arrays(Source):
    def __init__(self, adapter: Any) -> None:
        self._adapter, self._place = adapter, _Place()

    def __iter__(self) -> Iterator[Any]:
        rest = copy.copy(self._adapter)
        compat.replace(rest, "_get_iterator", partial(self._batches, self._place.shuffle_seed(), self._place.taken))
        return self._place.count(rest.get_native_iterator() if compat.IS_RECENT else rest.get_numpy_iterator())

    def _batches(self, seed: int, taken: int, rows_of: Callable[..., Any], inputs: Any) -> Iterator[Any]:
        """In the order of Keras 3.16, on any version. That is format."""
        adapter, (shard, shards) = self._adapter, compat.shard(self._adapter)
        count, size, shuffle = adapter._num_samples, adapter._batch_size, adapter._shuffle
        order = np.random.default_rng(seed).permutation(count) if shuffle and shuffle != "batch" else None
        for number in range(shard + taken * shards, -(-count // size), shards):
            start, stop = number * size, min((number + 1) * size, count)
            rows: Any = slice(start, stop) if order is None else order[start:stop]
            if shuffle == "batch":
                rows = np.random.default_rng(seed + number).permutation(stop - start) + start
            yield compat.map_batch(partial(rows_of, indices=rows), inputs)

    def end_epoch(self) -> None:
        self._place.epoch += 1

    def state(self) -> Any:
        return {"place": self._place} | array_facts(self._adapter)


class _Loader(Source):
    def __init__(self, loader: Any) -> None:
        self._loader = resumable(loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)

    def state(self) -> Any:
        return self._loader


class _Grain(Source):
    def __init__(self, dataset: Any) -> None:
        self._dataset, self._iterator = dataset, iter(dataset)

    def __iter__(self) -> Iterator[Any]:
        # Not `yield from`, which would close the iterator along with this generator.
        for batch in self._iterator:  # noqa: UP028
            yield batch
        self._iterator = iter(self._dataset)

    def state(self) -> Any:
        return self._iterator


class _Indexed(Source):
    """A `PyDataset`. Here it draws from the generators that are saved; a worker seeds them for each batch."""

    def __init__(self, adapter: Any, attributes: Attributes) -> None:
        self._adapter, self._dataset, self._attributes = adapter, adapter.py_dataset, attributes
        self._place, self._length, self._seed = _Place(), self._dataset.num_batches, [random.getrandbits(63)]
        self._parallel = adapter.enqueuer is not None
        if self._parallel and not self._dataset.use_multiprocessing and self._draws():
            self._parallel = False
            warn(
                f"{type(self._dataset).__name__} draws random numbers or changes itself as it loads, which threads "
                "would do in no fixed order, so its batches are loaded one at a time. Pass use_multiprocessing=True."
            )

    def begin_epoch(self) -> None:
        self._dataset.on_epoch_begin()

    def end_epoch(self) -> None:
        self._place.epoch += 1
        self._dataset.on_epoch_end()

    def state(self) -> Any:
        facts = {
            "batches": self._length,
            "shuffle": bool(self._adapter.shuffle),
            "shards": compat.shard(self._adapter)[1],
        }
        state = {"place": self._place, "seed": self._seed, "attributes": of_dataset(self._attributes)}
        return state | {name: Fact(value) for name, value in facts.items()}

    def __iter__(self) -> Iterator[Any]:
        adapter, place, length = self._adapter, self._place, self._dataset.num_batches
        order: Any = itertools.count() if length is None else list(range(length))
        generator = random.Random(place.shuffle_seed())
        if length is not None and adapter.shuffle:
            generator.shuffle(order)
        shard, shards = compat.shard(adapter)
        indices = itertools.islice(order, shard + place.taken * shards, None, shards)
        batches = self._in_parallel(indices) if self._parallel else map(self._dataset.__getitem__, indices)
        return place.count(map(adapter._standardize_batch, batches))

    def _in_parallel(self, indices: Iterator[int]) -> Iterator[Any]:
        dataset, seed = self._dataset, (self._seed[0], self._place.begun)
        pool: Executor
        load: Callable[..., Any]
        if dataset.use_multiprocessing:
            start = (dataset, seed, _signals.listening())
            pool, load = ProcessPoolExecutor(dataset.workers, multiprocessing.get_context(), _adopt, start), _load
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

    def _draws(self) -> bool:
        generators = global_rng.get_rng_states()
        before = fingerprint((generators, self._attributes.changes()))
        try:
            with dry_run(self._dataset):
                for index in range(min(self._length or _PROBES, _PROBES)):
                    self._dataset[index]
                return fingerprint((global_rng.get_rng_states(), self._attributes.changes())) != before
        except Irreversible:
            return True
        finally:
            global_rng.set_rng_states(generators)


_worker: dict[str, Any] = {}


def _adopt(dataset: Any, seed: tuple[int, int], shielded: bool) -> None:
    if shielded:
        _signals.outlive_preemption()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _worker.update(dataset=dataset, seed=seed, held=held_rngs(dataset))


def _end_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(0)


def _load(index: int) -> Any:
    def derive(name: object) -> int:
        return xxhash.xxh3_64_intdigest(repr((_worker["seed"], index, name)).encode()) >> 1

    global_rng.seed_rngs({name: derive(name) for name in ("python", "numpy", "torch")})
    for number, handle in enumerate(_worker["held"]):
        handle.seed(derive(number))
    return _worker["dataset"][index]
