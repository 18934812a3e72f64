"""Feeding batches to `fit`, starting from any batch of an epoch.

Keras always starts an epoch at its first batch. So the callback replaces the method of Keras's `EpochIterator` that
yields an epoch's executions with a feed's `executions`. Under `model.fit` that is a `KerasFeed`, which changes nothing
about the run, but can resume only arrays. Under `midrun.keras.fit` it is a `MidrunFeed`, which reads the data itself.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import keras

from midrun._data.attributes import Attributes
from midrun._errors import warn
from midrun._integrations.keras import compat
from midrun._integrations.keras.compat import Execution
from midrun._integrations.keras.data import (
    ArrayData,
    GrainData,
    ResumableData,
    TorchLoaderData,
    array_invariants,
    map_batch,
)
from midrun._integrations.keras.py_dataset import PyDatasetData
from midrun._integrations.parts import LazyState, MustMatch
from midrun._introspect import global_rng


def resumable_data(adapter: Any, attributes: Attributes | None) -> ResumableData | None:
    """The data behind one of Keras's data adapters. None for generators and tf.data, which have no position."""
    if compat.is_arrays(adapter):
        return ArrayData(adapter)
    if compat.is_py_dataset(adapter) and attributes is not None:
        return PyDatasetData(adapter, attributes)
    if (loader := compat.torch_loader(adapter)) is not None:
        return TorchLoaderData(loader)
    if (dataset := compat.grain_dataset(adapter)) is not None:
        return GrainData(dataset)
    return None


class KerasFeed:
    """Lets Keras read the data as it would without midrun.

    To resume, it restores what Keras shuffles by, and skips the batches that were trained on. `exact` says whether
    that gives the same batches as an unbroken run.
    """

    def __init__(self, epoch_iterator: Any) -> None:
        self._epoch_iterator, self._adapter = epoch_iterator, epoch_iterator.data_adapter
        self._keras_executions = compat.keras_executions(epoch_iterator)
        self._rngs_at_epoch_start: dict[str, Any] = {}  # only before Keras 3.16
        steps_per_epoch = epoch_iterator.steps_per_epoch
        if not compat.is_arrays(self._adapter):
            self.exact = False
        elif compat.AT_LEAST_3_16:
            self.exact = steps_per_epoch in (None, self._adapter.num_batches)
        else:  # with either setting, Keras draws random numbers ahead of the batch that it trains on
            self.exact = steps_per_epoch is None and compat.array_settings(self._adapter).shuffle != "batch"

    def state(self) -> Any:
        state = {"read_by": MustMatch("keras"), "shuffles": LazyState(self._shuffle_state, self._set_shuffle_state)}
        return state | (array_invariants(self._adapter) if self.exact else {})

    def _shuffle_state(self) -> Any:
        """What decides the epoch's order: a count of epochs, or before Keras 3.16 the global RNGs."""
        return compat.shuffle_count(self._adapter) if compat.AT_LEAST_3_16 else self._rngs_at_epoch_start

    def _set_shuffle_state(self, saved: Any) -> None:
        if isinstance(saved, int) != compat.AT_LEAST_3_16:
            warn("the run was saved with a Keras that shuffles in another way, so the data comes in another order.")
        elif compat.AT_LEAST_3_16:
            compat.set_shuffle_count(self._adapter, saved)
        else:
            self._rngs_at_epoch_start = saved

    def executions(self, done: int) -> Iterator[Execution]:
        """Yield the rest of an epoch, of which `done` batches have been trained on."""
        rng_states, size = global_rng.get_rng_states(), self._epoch_iterator.steps_per_execution
        if not compat.AT_LEAST_3_16:
            self._rngs_at_epoch_start = (done and self._rngs_at_epoch_start) or rng_states
            global_rng.set_rng_states(self._rngs_at_epoch_start)
        items_per_execution = 1 if compat.AT_LEAST_3_16 and keras.backend.backend() == "jax" else size
        for first, *_, data in self._keras_executions():
            if first >= done:
                yield Execution(first, first + size - 1, data)
                continue
            list(itertools.islice(data, items_per_execution))
            if first + size >= done:
                # While skipping, Keras has drawn the order or a torch loader's seed. Go on from the restored RNGs.
                global_rng.set_rng_states(rng_states)


class MidrunFeed:
    """Reads exactly the batches that are trained on, none ahead, so that the data's position is always right.

    It also takes the place of Keras's data adapter, with the current execution's batches as all of its data. That way
    Keras still converts them and moves them to the device.
    """

    exact = True

    def __init__(self, epoch_iterator: Any, data: ResumableData) -> None:
        self._epoch_iterator, self._data, self._batches = epoch_iterator, data, list[Any]()
        epoch_iterator.data_adapter = self

    def state(self) -> Any:
        return {"read_by": MustMatch("midrun"), "source": self._data.state()}

    def executions(self, done: int) -> Iterator[Execution]:
        """Yield the rest of an epoch, of which `done` batches have been trained on."""
        size, limit = self._epoch_iterator.steps_per_execution, self._epoch_iterator.steps_per_epoch
        if not done:
            self._data.begin_epoch()
        remaining = iter(self._data)
        for first in range(done, limit, size) if limit else itertools.count(done, size):
            self._batches = list(itertools.islice(remaining, size))
            if not self._batches and not first:  # the previous epoch took the data's last batch, so start over
                self._batches = list(itertools.islice(remaining := iter(self._data), size))
                if not self._batches:
                    raise ValueError("The training data has no batches.")
            if self._batches:
                yield Execution(first, first + size - 1, compat.backend_batches(self._epoch_iterator))
            if len(self._batches) < size:
                if limit and first + len(self._batches) < limit:
                    compat.warn_out_of_data(self._epoch_iterator)
                break
        del remaining  # which stops its workers
        self._data.end_epoch()

    # What Keras calls on a data adapter.

    def get_numpy_iterator(self) -> Iterator[Any]:
        return (map_batch(keras.ops.convert_to_numpy, batch) for batch in self._batches)

    def get_jax_iterator(self, super_batch: int | None = None) -> Any:
        return compat.jax_batches(self._batches, super_batch)

    def get_torch_dataloader(self) -> Iterator[Any]:
        return (map_batch(keras.ops.convert_to_tensor, batch) for batch in self._batches)

    def on_epoch_end(self) -> None:
        pass
