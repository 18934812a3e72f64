"""What a Grain iterator's position depends on. Grain itself would accept any position."""

import functools
import json
import re
import sys
import weakref
from typing import Any

import numpy as np

from midrun._introspect.listing import file_order
from midrun._introspect.private import gone
from midrun._introspect.walk import walk
from midrun._state.walk import Unsupported

_file_orders: "weakref.WeakKeyDictionary[Any, str | None]" = weakref.WeakKeyDictionary()


def is_a(obj: Any, *names: str) -> bool:
    """Of these classes of Grain's, if that has been imported."""
    grain = sys.modules.get("grain")
    return grain is not None and isinstance(obj, tuple(getattr(grain, name) for name in names))


def of_loader(state: bytes) -> dict[str, Any]:
    fields = json.loads(state)
    facts = {key: fields.get(key) for key in ("worker_count", "sampler", "data_source")}
    for key, text in facts.items():
        if re.search(r" at 0x[0-9a-f]+>", str(text)):
            raise Unsupported(
                f"has a {key} whose repr, {text}, changes at each start, so Grain would refuse the position; "
                "give its class a __repr__"
            )
    return facts


def of_pipeline(iterator: Any) -> dict[str, Any]:
    """Read from Grain's private attributes. A fact that no stage has is None, and is not compared."""
    _check_visible()
    return _facts(iterator)


@functools.cache
def _check_visible() -> None:
    """On a pipeline that has every fact, since the name of an attribute cannot tell whether a stage should have it."""
    grain = sys.modules["grain"]
    source = grain.MapDataset.source(["b.txt", "a.txt", "c.txt"])
    mixed = grain.MapDataset.mix([source.shuffle(5)[1::2], source], [1, 3]).batch(2).to_iter_dataset()
    facts = _facts(iter(grain.experimental.InterleaveIterDataset([mixed], cycle_length=1)))
    if lacking := [name for name, value in facts.items() if value is None]:
        raise gone("grain", f"the attributes that show a pipeline's {lacking[0].replace('_', ' ')}")


def _facts(iterator: Any) -> dict[str, Any]:
    stages = [stage for _, stage in walk([(None, iterator)], _parents, depth_first=True)]
    maps = [stage for stage in stages if is_a(stage, "MapDataset")]
    slices = [stage for stage in maps if type(stage).__name__ == "SliceMapDataset"]
    found: dict[str, set[Any]] = {
        # Above a map dataset's batching, the position counts batches.
        "batch_sizes": {getattr(stage, "_batch_size", None) for stage in maps},
        # With worker processes, this is their number.
        "interleaved_iterators": {getattr(stage, "_cycle_length", None) for stage in stages},
        # These say which shard it is, and of how many.
        "slice_starts": {getattr(stage, "_start", None) for stage in slices},
        "slice_steps": {getattr(stage, "_step", None) for stage in slices},
    }
    in_order: dict[str, list[Any]] = {
        "source_lengths": [len(stage) for stage in maps if not stage.parents],
        "file_orders": [order for stage in maps if not stage.parents and (order := _file_order(stage))],
        "seeds": [int(seed) for stage in stages if (seed := _seed(stage)) is not None],
        "mix_weights": [float(n) for stage in stages for n in _weights(stage)],
    }
    facts = {key: sorted(int(n) for n in numbers if n is not None) for key, numbers in found.items()} | in_order
    return {key: numbers or None for key, numbers in facts.items()}


def _file_order(source: Any) -> str | None:
    if source not in _file_orders:  # sorting a million names takes a second
        _file_orders[source] = file_order(getattr(source, "_source", None), None)
    return _file_orders[source]


def _weights(stage: Any) -> Any:
    own = vars(stage)
    weights = own.get("_proportions") or getattr(own.get("_selection_map"), "_proportions", ())
    return weights.values() if isinstance(weights, dict) else weights


def _seed(stage: Any) -> Any:
    own = vars(stage)
    seed = own.get("_global_seed", getattr(own.get("_rng_pool"), "_seed", own.get("_seed")))
    return seed if isinstance(seed, int | np.integer) else None


def _parents(_: None, stage: Any) -> list[tuple[None, Any]]:
    """Datasets and declared parents only: the other iterators that a stage holds come and go."""
    interleaved = getattr(stage, "_datasets", None)
    attributes = [*vars(stage).values(), *(interleaved if isinstance(interleaved, list | tuple) else ())]
    held = [value for value in attributes if is_a(value, "MapDataset", "IterDataset")]
    return [(None, parent) for parent in (*getattr(stage, "_parents", ()), *held)]
