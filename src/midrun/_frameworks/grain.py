"""Grain iterators, with what their position depends on: Grain itself would accept any position."""

import json
from collections.abc import Iterator
from typing import Any

import grain

from midrun._tree.nodes import Group, Mode, Node, Owner
from midrun._tree.walk import Handler, Unsupported, Walker, fixed

_ADVICE = (
    "The saved data position would mean other samples. Build the pipeline as it was; "
    "or, to start the data afresh, leave the iterator out of this load and name it in allow_unused=."
)


def rule(obj: Any) -> Handler | None:
    if isinstance(obj, grain.DatasetIterator | grain.DataLoaderIterator):
        return _iterator
    return _dataset if isinstance(obj, grain.MapDataset | grain.IterDataset | grain.DataLoader) else None


def _dataset(walker: Walker, obj: Any, name: str) -> Node:
    raise Unsupported("is a Grain dataset or loader, which has no position; put iter(it) in the state")


def _iterator(walker: Walker, iterator: Any, name: str) -> Node:
    state = iterator.get_state()
    facts = _loader_facts(state) if isinstance(state, bytes) else _pipeline_facts(iterator)
    position = walker.children(iterator, [("position", state)], name)["position"]
    children: dict[str, Node] = {key: fixed(value, _ADVICE) for key, value in facts.items()}
    children["position"] = Owner(iterator, position, iterator.set_state, Mode.OPAQUE)
    return Group(iterator, "record", children, lambda *_: iterator, mode=Mode.LIVE)


def _loader_facts(state: bytes) -> dict[str, Any]:
    fields = json.loads(state)
    return {key: fields.get(key) for key in ("worker_count", "sampler")}


def _pipeline_facts(iterator: Any) -> dict[str, Any]:
    """Read from Grain's private attributes; one that cannot be seen is None, and is not compared."""
    stages = list(_stages(iterator, set()))
    maps = [stage for stage in stages if isinstance(stage, grain.MapDataset)]
    found: dict[str, set[Any]] = {
        "source_lengths": {len(stage) for stage in maps if not stage.parents},
        "shuffle_seeds": {getattr(stage, "_seed", None) for stage in maps if "Shuffle" in type(stage).__name__},
        # Above a map dataset's batching, the position counts batches.
        "batch_sizes": {getattr(stage, "_batch_size", None) for stage in maps},
        # With worker processes, this is their number.
        "interleaved_iterators": {getattr(stage, "_cycle_length", None) for stage in stages},
    }
    return {key: sorted(int(n) for n in numbers if n is not None) or None for key, numbers in found.items()}


def _stages(stage: Any, seen: set[int]) -> Iterator[Any]:
    if id(stage) in seen:
        return
    seen.add(id(stage))
    yield stage
    # Datasets and declared parents only: the other iterators that a stage holds come and go.
    interleaved = getattr(stage, "_datasets", None)
    attributes = [*vars(stage).values(), *(interleaved if isinstance(interleaved, list | tuple) else ())]
    held = [value for value in attributes if isinstance(value, grain.MapDataset | grain.IterDataset)]
    for parent in (*getattr(stage, "_parents", ()), *held):
        yield from _stages(parent, seen)
