"""The private attributes of Grain that the adapter reads.

Most of them show a pipeline's *invariants*: the settings, such as seeds and source lengths, that decide which samples a
position stands for. Grain would restore a position into any pipeline, so midrun saves and compares these. It cannot see
what a `map` function does, or the datasets that one makes.
"""

import functools
import sys
import weakref
from typing import Any

import numpy as np

from midrun._introspect.listing import file_order
from midrun._introspect.private import gone, private
from midrun._introspect.walk import walk

_file_orders: "weakref.WeakKeyDictionary[Any, str | None]" = weakref.WeakKeyDictionary()


def is_grain(obj: Any, *names: str) -> bool:
    """Whether `obj` is an instance of one of these classes of Grain's. False if Grain has not been imported."""
    grain = sys.modules.get("grain")
    return grain is not None and isinstance(obj, tuple(getattr(grain, name) for name in names))


def pipeline_invariants(iterator: Any) -> dict[str, Any]:
    """The invariants of a `DatasetIterator`, by their stored names. One that no stage has is None."""
    _check_attributes()
    return _read_invariants(iterator)


@functools.cache
def _check_attributes() -> None:
    """Raise if this version of Grain has renamed an attribute that `_read_invariants` reads.

    In the user's pipeline a missing attribute may just mean that no stage has that setting. So this reads a pipeline
    that has them all.
    """
    grain = sys.modules["grain"]
    source = grain.MapDataset.source(["b.txt", "a.txt", "c.txt"])
    mixed = grain.MapDataset.mix([source.shuffle(5)[1::2], source], [1, 3]).batch(2).to_iter_dataset()
    invariants = _read_invariants(iter(grain.experimental.InterleaveIterDataset([mixed], cycle_length=1)))
    if lacking := [name for name, value in invariants.items() if value is None]:
        raise gone("grain", f"the attributes that show a pipeline's {lacking[0].replace('_', ' ')}")


def _read_invariants(iterator: Any) -> dict[str, Any]:
    stages = [stage for _, stage in walk([(None, iterator)], _parents, depth_first=True)]
    maps = [stage for stage in stages if is_grain(stage, "MapDataset")]
    slices = [stage for stage in maps if type(stage).__name__ == "SliceMapDataset"]
    found: dict[str, set[Any]] = {
        # After a map dataset's `batch`, the position counts batches, so it depends on their size.
        "batch_sizes": {getattr(stage, "_batch_size", None) for stage in maps},
        # With `mp_prefetch`, this is the number of workers.
        "interleaved_iterators": {getattr(stage, "_cycle_length", None) for stage in stages},
        # These say which shard of the data it reads, and of how many.
        "slice_starts": {getattr(stage, "_start", None) for stage in slices},
        "slice_steps": {getattr(stage, "_step", None) for stage in slices},
    }
    in_order: dict[str, list[Any]] = {
        "source_lengths": [len(stage) for stage in maps if not stage.parents],
        "file_orders": [order for stage in maps if not stage.parents and (order := _file_order(stage))],
        "seeds": [int(seed) for stage in stages if (seed := _seed(stage)) is not None],
        "mix_weights": [float(n) for stage in stages for n in _weights(stage)],
    }
    invariants = {key: sorted(int(n) for n in numbers if n is not None) for key, numbers in found.items()} | in_order
    return {key: numbers or None for key, numbers in invariants.items()}


def _file_order(source: Any) -> str | None:
    if source not in _file_orders:  # sorting a million names takes a second
        _file_orders[source] = file_order(getattr(source, "_source", None), None)
    return _file_orders[source]


def _weights(stage: Any) -> Any:
    attributes = vars(stage)
    weights = attributes.get("_proportions") or getattr(attributes.get("_selection_map"), "_proportions", ())
    return weights.values() if isinstance(weights, dict) else weights


def _seed(stage: Any) -> Any:
    attributes = vars(stage)
    seed = attributes.get("_global_seed", getattr(attributes.get("_rng_pool"), "_seed", attributes.get("_seed")))
    return seed if isinstance(seed, int | np.integer) else None


def _parents(_: None, stage: Any) -> list[tuple[None, Any]]:
    """The stages that feed this one. Other iterators that it holds are left out, since they come and go as it runs."""
    interleaved = getattr(stage, "_datasets", None)
    attributes = [*vars(stage).values(), *(interleaved if isinstance(interleaved, list | tuple) else ())]
    held = [value for value in attributes if is_grain(value, "MapDataset", "IterDataset")]
    return [(None, parent) for parent in (*getattr(stage, "_parents", ()), *held)]


def is_over_map_dataset(elastic_iterator: Any) -> bool:
    return is_grain(private("grain", elastic_iterator, "_ds"), "MapDataset")


def file_stage(elastic_iterator: Any) -> Any:
    """For an `ElasticIterator` over an iterable dataset: the stage that interleaves the files."""
    return private("grain", elastic_iterator.base_iterator, "_sliceable_iterator")
