"""The steps of `fit`'s epochs, from any batch on.

Keras starts each epoch at its first batch and has no way to say otherwise, so these stand in for a private method of
its `EpochIterator`. A step is (first batch, last batch, an iterator that gives its data).
"""

import itertools
from collections.abc import Iterator
from typing import Any

import keras
from keras.src.trainers.data_adapters import data_adapter_utils

from midrun import _frameworks
from midrun._keras.parts import Fact, Opaque
from midrun._keras.sources import Source, array_facts

Step = tuple[int, int, Iterator[Any]]


class KerasFeed:
    """Keras reads the data as it would without midrun. Only the order of arrays can then be brought back."""

    def __init__(self, epochs: Any) -> None:
        self._epochs, self._adapter, self._steps = epochs, epochs.data_adapter, epochs._enumerate_iterator
        arrays = type(self._adapter).__name__ == "ArrayDataAdapter"
        self.exact = arrays and epochs.steps_per_epoch in (None, self._adapter.num_batches)

    def state(self) -> Any:
        adapter = self._adapter
        # Keras shuffles by a count of epochs that starts anew in each `fit`.
        count = Opaque(lambda: getattr(adapter, "_epoch", 0), lambda epoch: setattr(adapter, "_epoch", epoch))
        return {"read_by": Fact("keras"), "shuffles": count} | (array_facts(adapter) if self.exact else {})

    def steps(self, done: int) -> Iterator[Step]:
        generators = _frameworks.get_generators() if done else {}
        # On jax the iterator gives all the batches of a step at once.
        each = 1 if keras.backend.backend() == "jax" else self._epochs.steps_per_execution
        for first, last, batches in self._steps():
            if first >= done:
                yield first, last, batches
                continue
            list(itertools.islice(batches, each))
            if last + 1 >= done:
                _frameworks.set_generators(generators)  # torch's loader has drawn a seed


class OwnFeed:
    """Takes from a `Source` exactly the batches that are trained on. To Keras it is also the data adapter."""

    exact = True

    def __init__(self, epochs: Any, source: Source) -> None:
        self._epochs, self._source, self._group = epochs, source, list[Any]()
        epochs.data_adapter = self

    def state(self) -> Any:
        return {"read_by": Fact("midrun"), "source": self._source.state()}

    def steps(self, done: int) -> Iterator[Step]:
        epochs, size, limit = self._epochs, self._epochs.steps_per_execution, self._epochs.steps_per_epoch
        if not done:
            self._source.begin_epoch()
        batches = iter(self._source)
        for first in range(done, limit, size) if limit else itertools.count(done, size):
            self._group = list(itertools.islice(batches, size))
            if not self._group and not first:  # the pass had ended along with the epoch before
                self._group = list(itertools.islice(batches := iter(self._source), size))
                if not self._group:
                    raise ValueError("The training data has no batches.")
            if self._group:
                yield first, first + size - 1, iter(epochs._get_iterator())
            if len(self._group) < size:
                if limit and first + len(self._group) < limit:
                    epochs._interrupted_warning()
                break
        del batches  # which ends its workers
        self._source.end_epoch()

    def get_numpy_iterator(self) -> Iterator[Any]:
        return (
            keras.tree.map_structure(keras.ops.convert_to_numpy, batch, none_is_leaf=False) for batch in self._group
        )

    def get_jax_iterator(self, super_batch: int | None = None) -> Any:
        batches = data_adapter_utils.get_jax_iterator(self._group)
        return data_adapter_utils.super_batch_iterator(batches, super_batch) if super_batch else batches

    def get_torch_dataloader(self) -> Iterator[Any]:
        return (
            keras.tree.map_structure(keras.ops.convert_to_tensor, batch, none_is_leaf=False) for batch in self._group
        )

    def on_epoch_end(self) -> None:
        pass
