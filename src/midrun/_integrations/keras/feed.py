"""The steps of `fit`'s epochs, from any batch on.

Keras starts each epoch at its first batch and has no way to say otherwise, so these stand in for a private method of
its `EpochIterator`. A step is (first batch, last batch, an iterator that gives its data).
"""

import itertools
from collections.abc import Iterator
from typing import Any

import keras
from keras.src.trainers.data_adapters import data_adapter_utils

from midrun._errors import warn
from midrun._integrations.keras import compat
from midrun._integrations.keras.parts import Fact, Opaque
from midrun._integrations.keras.sources import Source, array_facts
from midrun._introspect import global_rng
from midrun._introspect.private import private

Step = tuple[int, int, Iterator[Any]]


class KerasFeed:
    """Keras reads the data as it would without midrun. Only the order of arrays can then be brought back."""

    def __init__(self, epochs: Any) -> None:
        self._epochs, self._adapter = epochs, epochs.data_adapter
        self._steps = private("keras", epochs, "_enumerate_iterator")
        self._at_start: dict[str, Any] = {}  # the global generators, where they shuffle
        self.exact = type(self._adapter).__name__ == "ArrayDataAdapter"
        if self.exact and compat.IS_RECENT:
            self.exact = epochs.steps_per_epoch in (None, self._adapter.num_batches)
        elif self.exact:  # it would draw ahead of the batch that is trained on
            self.exact = epochs.steps_per_epoch is None and self._adapter._shuffle != "batch"

    def state(self) -> Any:
        facts = array_facts(self._adapter) if self.exact else {}
        return {"read_by": Fact("keras"), "shuffles": Opaque(self._shuffles, self._set_shuffles)} | facts

    def _shuffles(self) -> Any:
        """What the order follows from: a count of epochs that starts anew in each `fit`, or the generators."""
        if not compat.IS_RECENT:
            return self._at_start
        return private("keras", self._adapter, "_epoch") if self.exact else getattr(self._adapter, "_epoch", 0)

    def _set_shuffles(self, saved: Any) -> None:
        if isinstance(saved, int) != compat.IS_RECENT:
            warn("the run was saved with a Keras that shuffles in another way, so the data comes in another order.")
        elif compat.IS_RECENT:
            self._adapter._epoch = saved
        else:
            self._at_start = saved

    def steps(self, done: int) -> Iterator[Step]:
        generators, size = global_rng.get_rng_states(), self._epochs.steps_per_execution
        if not compat.IS_RECENT:
            self._at_start = (done and self._at_start) or generators
            global_rng.set_rng_states(self._at_start)
        each = 1 if compat.IS_RECENT and keras.backend.backend() == "jax" else size
        for first, *_, batches in self._steps():
            if first >= done:
                yield first, first + size - 1, batches
                continue
            list(itertools.islice(batches, each))
            if first + size >= done:
                global_rng.set_rng_states(generators)  # the order, or the seed of torch's loader, has been drawn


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
        return (compat.map_batch(keras.ops.convert_to_numpy, batch) for batch in self._group)

    def get_jax_iterator(self, super_batch: int | None = None) -> Any:
        batches = data_adapter_utils.get_jax_iterator(self._group)
        return data_adapter_utils.super_batch_iterator(batches, super_batch) if super_batch else batches

    def get_torch_dataloader(self) -> Iterator[Any]:
        return (compat.map_batch(keras.ops.convert_to_tensor, batch) for batch in self._group)

    def on_epoch_end(self) -> None:
        pass
