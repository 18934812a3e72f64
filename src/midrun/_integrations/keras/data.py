"""Arrays, torch loaders and Grain datasets as training data whose position can be saved. See also `py_dataset.py`.

A *pass* is one trip through the data. It is the same as an epoch unless `steps_per_epoch` is given: then an epoch may
end in the middle of a pass, and the next epoch continues it.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np

from midrun._data.api import resumable
from midrun._integrations.keras import compat
from midrun._integrations.parts import MustMatch


class ResumableData:
    """What `MidrunFeed` reads from."""

    def __iter__(self) -> Iterator[Any]:
        """Iterate over the rest of the current pass."""
        raise NotImplementedError

    def state(self) -> Any:
        """What to put in the checkpoint."""
        raise NotImplementedError

    def begin_epoch(self) -> None:
        pass

    def end_epoch(self) -> None:
        pass


@dataclass
class DataPosition:
    """How far training has read. The names of the fields are stored."""

    epoch: int = 0  # the number of finished epochs
    begun: int = 0  # the epoch in which the current pass began, which seeds its order
    taken: int = 0  # batches of the current pass

    def shuffle_seed(self) -> int:
        """The seed of the current pass's order. If no batch has been taken, the pass begins now."""
        self.begun = self.begun if self.taken else self.epoch
        return self.begun + 1

    def count(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield the batches and count them. When they end, so does the pass."""
        for batch in batches:
            self.taken += 1
            yield batch
        self.taken = 0


def array_invariants(adapter: Any) -> dict[str, MustMatch]:
    """The settings that decide which samples a position in arrays stands for."""
    samples, batch_size, shuffle = compat.array_settings(adapter)
    invariants = {"samples": samples, "batch_size": batch_size, "shuffle": str(shuffle)}
    return {name: MustMatch(value) for name, value in (invariants | {"shards": compat.shard(adapter)[1]}).items()}


class ArrayData(ResumableData):
    def __init__(self, adapter: Any) -> None:
        self._adapter, self._position = adapter, DataPosition()

    def __iter__(self) -> Iterator[Any]:
        remaining = partial(self._batches, self._position.shuffle_seed(), self._position.taken)
        return self._position.count(compat.array_batches(copy.copy(self._adapter), remaining))

    def _batches(self, seed: int, taken: int, rows_of: Callable[..., Any], inputs: Any) -> Iterator[Any]:
        """Yield the batches after `taken` in Keras 3.16's order, on any Keras. This order is part of the format."""
        adapter, (shard, shards) = self._adapter, compat.shard(self._adapter)
        count, size, shuffle = compat.array_settings(adapter)
        order = np.random.default_rng(seed).permutation(count) if shuffle and shuffle != "batch" else None
        for number in range(shard + taken * shards, -(-count // size), shards):
            start, stop = number * size, min((number + 1) * size, count)
            rows: Any = slice(start, stop) if order is None else order[start:stop]
            if shuffle == "batch":
                rows = np.random.default_rng(seed + number).permutation(stop - start) + start
            yield map_batch(partial(rows_of, indices=rows), inputs)

    def end_epoch(self) -> None:
        self._position.epoch += 1

    def state(self) -> Any:
        return {"place": self._position} | array_invariants(self._adapter)


class TorchLoaderData(ResumableData):
    def __init__(self, loader: Any) -> None:
        self._loader = resumable(loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)

    def state(self) -> Any:
        return self._loader


class GrainData(ResumableData):
    def __init__(self, dataset: Any) -> None:
        self._dataset, self._iterator = dataset, iter(dataset)

    def __iter__(self) -> Iterator[Any]:
        # Not `yield from`, which would close the iterator along with this generator.
        for batch in self._iterator:  # noqa: UP028
            yield batch
        self._iterator = iter(self._dataset)

    def state(self) -> Any:
        return self._iterator


def map_batch(function: Callable[[Any], Any], batch: Any) -> Any:
    """Apply a function to each array of a batch."""
    return keras.tree.map_structure(lambda each: None if each is None else function(each), batch)
