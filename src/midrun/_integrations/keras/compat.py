"""The private parts of `fit` that differ between Keras 3.10 and the newest."""

from collections.abc import Callable
from typing import Any

import keras

from midrun._introspect.private import private

_VERSION = tuple(map(int, keras.__version__.split(".")[:2]))
# From 3.16 on, arrays are shuffled by a count of epochs, not by the global generators; data is sharded over processes;
# and on jax an iterator gives all the batches of a step at once.
IS_RECENT = _VERSION >= (3, 16)
_HAS_LAST_BATCH = _VERSION >= (3, 11)  # before, a step and its callbacks have only the number of its first batch


def step(first: int, last: int, batches: Any) -> tuple[Any, ...]:
    """As Keras's `EpochIterator` yields it."""
    return (first, last, batches) if _HAS_LAST_BATCH else (first, batches)


def last_batch(reported: int, per_execution: int) -> int:
    return reported if _HAS_LAST_BATCH else reported + per_execution - 1


def shard(adapter: Any) -> tuple[int, int]:
    """Which of how many shards of the data this process reads."""
    if not IS_RECENT:
        return 0, 1
    return private("keras", adapter, "_data_shard_id"), private("keras", adapter, "_num_data_shards")


def map_batch(function: Callable[[Any], Any], batch: Any) -> Any:
    return keras.tree.map_structure(lambda each: None if each is None else function(each), batch)


def replace(obj: Any, name: str, value: Any) -> None:
    """Set a private attribute, which must be there already, or Keras would not read it."""
    private("keras", obj, name)
    setattr(obj, name, value)
