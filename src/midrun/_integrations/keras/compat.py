"""The private parts of Keras that drive `fit`, from 3.10 on. One that is missing is an error that says so."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import keras

from midrun._introspect.private import private

_private = partial(private, "keras")

_VERSION = tuple(map(int, keras.__version__.split(".")[:2]))
# From 3.16 on, arrays are shuffled by a count of epochs, not by the global RNGs; data is sharded over processes; and
# on jax an iterator gives all the batches of an execution at once.
AT_LEAST_3_16 = _VERSION >= (3, 16)
_REPORTS_LAST_BATCH = _VERSION >= (3, 11)  # before, Keras passes on only the number of an execution's first batch

_EpochIterator = _private("keras.src.trainers.epoch_iterator", "EpochIterator")
_ADAPTER_UTILS = "keras.src.trainers.data_adapters.data_adapter_utils"

print_msg: Callable[[str], None] = _private("keras.src.utils.io_utils", "print_msg")


class Execution(NamedTuple):
    """One call of the train function, which trains on `steps_per_execution` batches."""

    first_batch: int
    last_batch: int
    data: Iterator[Any]


# The running `fit`


class FitCall(NamedTuple):
    callbacks: Any  # its CallbackList
    epoch_iterator: Any
    validation_data: Any


def running_fit() -> FitCall | None:
    """From within a callback's hook: what the `fit` that called it is working with. None outside any `fit`.

    These three are local variables of `fit`, so this reads its frame. Keras offers no other way: a callback is given
    only the model and a dict of numbers, and neither leads to them. Nor can `fit` be wrapped, since in
    `model.fit(callbacks=[Checkpoint(...)])` Python looks the method up before the callback exists, and the callback
    first sees the model after `fit` has built its iterator.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name != "fit":
            continue
        local = frame.f_locals
        callbacks, epoch_iterator = (
            next((each for each in local.values() if isinstance(each, kind)), None)
            for kind in (keras.callbacks.CallbackList, _EpochIterator)
        )
        if callbacks is not None and epoch_iterator is not None:  # a subclass's `fit` may only call Keras's
            return FitCall(callbacks, epoch_iterator, local.get("validation_data"))
    return None


def call_batch_hooks_in_order(callbacks: Any) -> None:
    """Stop a `CallbackList` from calling `on_train_batch_end` on other threads."""
    _replace(callbacks, "_async_train", False)


def model_without_sync(callback: Any) -> Any:
    """Like `callback.model`, which on jax also copies the training state back to the variables."""
    model = _private(callback, "_model")
    return model if isinstance(model, keras.Model) else callback.model  # that unwraps DistributedDataParallel


def start_next_fit_at(model: Any, epoch: int) -> None:
    """Set the first epoch of the model's running or next `fit`, and of no later one.

    `fit` evaluates `model._initial_epoch or initial_epoch`, and never clears the attribute, so later fits would train
    nothing. This value clears it as it is tested.
    """

    class ClearedOnUse(int):
        def __bool__(self) -> bool:
            model._initial_epoch = None
            return epoch != 0

    _replace(model, "_initial_epoch", ClearedOnUse(epoch))


# The `EpochIterator`


def keras_executions(epoch_iterator: Any) -> Callable[[], Iterator[Any]]:
    """Its method that yields an epoch's executions, as tuples that start with the first batch and end with the data."""
    return _private(epoch_iterator, "_enumerate_iterator")  # type: ignore[no-any-return]


def set_executions(epoch_iterator: Any, executions: Callable[[], Iterator[Any]]) -> None:
    """Replace that method. `executions` yields results of `as_keras_yields`."""
    _replace(epoch_iterator, "_enumerate_iterator", executions)


def as_keras_yields(execution: Execution) -> tuple[Any, ...]:
    return execution if _REPORTS_LAST_BATCH else (execution.first_batch, execution.data)


def last_batch(reported: int, per_execution: int) -> int:
    """The last batch of an execution, from the number that `on_train_batch_end` is given."""
    return reported if _REPORTS_LAST_BATCH else reported + per_execution - 1


def backend_batches(epoch_iterator: Any) -> Iterator[Any]:
    """The batches of its data adapter, as the backend's train function takes them."""
    batches: Iterable[Any] = _private(epoch_iterator, "_get_iterator")()
    return iter(batches)


def warn_out_of_data(epoch_iterator: Any) -> None:
    _private(epoch_iterator, "_interrupted_warning")()


def jax_batches(batches: list[Any], super_batch: int | None) -> Any:
    converted = _private(_ADAPTER_UTILS, "get_jax_iterator")(batches)
    return _private(_ADAPTER_UTILS, "super_batch_iterator")(converted, super_batch) if super_batch else converted


# The data adapters


class ArraySettings(NamedTuple):
    samples: int
    batch_size: int
    shuffle: bool | str  # or "batch", to shuffle only within each batch


def array_settings(adapter: Any) -> ArraySettings:
    return ArraySettings(*(_private(adapter, name) for name in ("_num_samples", "_batch_size", "_shuffle")))


def array_batches(adapter: Any, batches: Callable[[Callable[..., Any], Any], Iterator[Any]]) -> Any:
    """Iterate over an array adapter in another order. `batches` is given a function that takes rows, and the arrays.

    This changes the adapter, so pass a copy.
    """
    _replace(adapter, "_get_iterator", batches)
    return adapter.get_native_iterator() if AT_LEAST_3_16 else adapter.get_numpy_iterator()


def shuffle_count(adapter: Any) -> Any:
    """From 3.16 on: the count of epochs that seeds the order. Only the adapter of arrays is sure to have one."""
    return _private(adapter, "_epoch") if is_arrays(adapter) else getattr(adapter, "_epoch", 0)


def set_shuffle_count(adapter: Any, count: int) -> None:
    adapter._epoch = count


def is_arrays(adapter: Any) -> bool:
    return type(adapter).__name__ == "ArrayDataAdapter"


def is_py_dataset(adapter: Any) -> bool:
    return type(adapter).__name__ == "PyDatasetAdapter"


def has_no_position(adapter: Any) -> bool:
    return type(adapter).__name__ in ("GeneratorDataAdapter", "TFDatasetAdapter")


def torch_loader(adapter: Any) -> Any:
    """None if the adapter has other data."""
    return _private(adapter, "_dataloader") if type(adapter).__name__ == "TorchDataLoaderAdapter" else None


def grain_dataset(adapter: Any) -> Any:
    """None if the adapter has other data."""
    return _private(adapter, "_dataset") if type(adapter).__name__ == "GrainDatasetAdapter" else None


def batch_standardizer(adapter: Any) -> Any:
    """The function with which a `PyDataset`'s adapter checks a batch and applies the class weights."""
    return _private(adapter, "_standardize_batch")


def shard(adapter: Any) -> tuple[int, int]:
    """Which shard of the data this process reads, and of how many."""
    return (_private(adapter, "_data_shard_id"), _private(adapter, "_num_data_shards")) if AT_LEAST_3_16 else (0, 1)


def _replace(obj: Any, name: str, value: Any) -> None:
    """Set a private attribute. It must exist already, or this Keras would not read it."""
    _private(obj, name)
    setattr(obj, name, value)
