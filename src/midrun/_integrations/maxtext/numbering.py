"""Iterators that the caller numbers, as MaxText does: with triples, or with `restore_process_index` and its count."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from midrun._arguments import whole_number
from midrun._distributed import job
from midrun._state.adapters.grain.iterators import HostIterators
from midrun._state.adapters.grain.position import IncompatiblePosition


@dataclass(frozen=True)
class Numbering:
    """The index of each of this host's iterators, and how many all hosts have. None stands for the default."""

    indices: list[int] | None
    count: int | None


def parse(item: Any, index: int | Iterable[int] | None, count: int | None) -> tuple[Any, Numbering | None]:
    """Split `GrainCheckpointable`'s arguments into the iterators and their numbering, if one was given."""
    if isinstance(item, list) and any(isinstance(each, tuple | list) for each in item):
        if index is not None or count is not None:
            raise ValueError(
                "The triples number the iterators already. Leave out restore_process_index and restore_process_count."
            )
        return _from_triples(item)
    if index is None and count is None:
        return item, None
    is_list = np.iterable(index) and not isinstance(index, str)
    indices = None if index is None else _indices(index if is_list else [index], "restore_process_index")
    return item, Numbering(indices, None if count is None else whole_number(count, "restore_process_count", 1))


def _from_triples(triples: list[Any]) -> tuple[list[Any], Numbering]:
    for place, triple in enumerate(triples):
        if not isinstance(triple, tuple | list) or len(triple) != 3:
            raise TypeError(f"Item {place} of the list is not a triple. Pass each as (iterator, index, count).")
    indices = _indices([index for _, index, _ in triples], "A triple's index")
    count, *others = sorted({whole_number(count, "A triple's count", 1) for _, _, count in triples})
    if others:
        raise ValueError(
            f"The triples have the counts {[count, *others]}. Give each the number of iterators on all hosts together."
        )
    # When only some hosts load data, MaxText gives each its rank as the index, which may be the count or more.
    if max(indices) >= count and indices != [job.current().rank]:
        raise ValueError(f"A triple has the index {max(indices)} of {count}. Number them from 0 to {count - 1}.")
    return [iterator for iterator, _, _ in triples], Numbering(indices, count)


def _indices(given: Any, argument: str) -> list[int]:
    indices = [whole_number(index, argument, 0) for index in given]
    if len(set(indices)) != len(indices):
        raise ValueError(f"{argument} must differ for each iterator; got {indices}.")
    return indices


class NumberedIterators(HostIterators):
    """One host's iterators under the caller's numbers. An elastic or a remote iterator has no use for them."""

    def __init__(self, item: Any, numbering: Numbering) -> None:
        super().__init__(item)
        self._numbering, indices = numbering, numbering.indices
        if self.remote is None and indices is not None and len(indices) != len(self._iterators):
            raise ValueError(
                f"restore_process_index is {indices}, and the number of iterators is {len(self._iterators)}. "
                "Give one index for each."
            )

    def _numbered(self) -> Iterator[tuple[Any, int, int]]:
        given = self._numbering if self.kind == "stream" else Numbering(None, None)
        for place, (iterator, index, count) in enumerate(super()._numbered()):
            yield iterator, given.indices[place] if given.indices else index, given.count or count

    def _count_mismatch(self, saved: int) -> IncompatiblePosition:
        _, _, count = next(self._numbered())
        return IncompatiblePosition(
            [("iterators", f"saved {saved}, now {count}")],
            f"Each saved iterator needs one over the same shard. Split the data into {saved} shards, and give that "
            "as the count; or use an ElasticIterator.",
        )
