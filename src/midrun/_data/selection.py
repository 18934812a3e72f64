"""The index lists, weights and sizes by which torch's samplers and `Subset` select samples.

A curriculum may change them during a run. They are saved twice: as they were at the start of the epoch, which decides
that epoch's order, and as they are at the save.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import xxhash
from torch.utils import data

from midrun._data import compat
from midrun._data.attributes import Attributes, Changes

INDEX_LISTS = (list, tuple, range, np.ndarray)


class Selection:
    def __init__(self, loader: data.DataLoader[Any], sampler: Any) -> None:
        holders: dict[str, Any] = {f"subset{n}.": subset for n, subset in enumerate(_subsets(loader.dataset))}
        if isinstance(sampler, data.SubsetRandomSampler | data.WeightedRandomSampler | data.RandomSampler):
            holders["sampler."] = sampler
        elif isinstance(sampler, INDEX_LISTS):
            holders["sampler."] = SimpleNamespace(indices=sampler)
        if loader.batch_sampler is not None and loader.batch_sampler is not sampler:
            holders["batches."] = loader.batch_sampler
        self._attributes = Attributes(holders, only=compat.SELECTION_ATTRIBUTES.__contains__, whole=True)
        self._at_epoch_start: Changes = {}
        digest = xxhash.xxh3_64()
        for holder in holders.values():
            if hasattr(holder, "indices"):
                digest.update(repr(np.asarray(holder.indices).tolist()).encode())
            elif hasattr(holder, "weights"):
                digest.update(np.asarray(holder.weights, np.float32).tobytes())
        # Covers the initial indices and weights. It catches an unseeded `random_split`, which differs at each start.
        self.digest = digest.hexdigest()

    def state(self) -> dict[str, Changes]:
        return {"start": self._at_epoch_start, "now": self._attributes.changes()}

    def restore(self, state: dict[str, Changes]) -> None:
        self._at_epoch_start = state["start"]
        self._attributes.restore(state["now"])

    def begin_epoch(self) -> None:
        self._at_epoch_start = self._attributes.changes()

    @contextmanager
    def as_at_epoch_start(self) -> Iterator[None]:
        now = self._attributes.changes()
        self._attributes.restore_differences(self._at_epoch_start)
        try:
            yield
        finally:
            self._attributes.restore_differences(now)


def _subsets(dataset: Any) -> Iterator[data.Subset[Any]]:
    if isinstance(dataset, data.Subset):
        yield dataset
        yield from _subsets(dataset.dataset)
    elif isinstance(dataset, data.ConcatDataset):
        for part in dataset.datasets:
            yield from _subsets(part)
