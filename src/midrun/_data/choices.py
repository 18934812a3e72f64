"""The index lists, weights and sizes by which torch's own classes pick samples. A curriculum changes them."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import xxhash
from torch.utils import data

from midrun._data.attributes import Attributes, Changes

LISTS = (list, tuple, range, np.ndarray)
_NAMES = ("indices", "weights", "num_samples", "_num_samples", "batch_size")


class Choices:
    def __init__(self, loader: data.DataLoader[Any], sampler: Any) -> None:
        holders: dict[str, Any] = {f"subset{n}.": subset for n, subset in enumerate(_subsets(loader.dataset))}
        if isinstance(sampler, data.SubsetRandomSampler | data.WeightedRandomSampler | data.RandomSampler):
            holders["sampler."] = sampler
        elif isinstance(sampler, LISTS):
            holders["sampler."] = SimpleNamespace(indices=sampler)
        if loader.batch_sampler is not None and loader.batch_sampler is not sampler:
            holders["batches."] = loader.batch_sampler
        self._attributes = Attributes(holders, only=_NAMES.__contains__, whole=True)
        self._start: Changes = {}
        digest = xxhash.xxh3_64()
        for holder in holders.values():
            if hasattr(holder, "indices"):
                digest.update(repr(np.asarray(holder.indices).tolist()).encode())
            elif hasattr(holder, "weights"):
                digest.update(np.asarray(holder.weights, np.float32).tobytes())
        # Of those that it was made with. An unseeded `random_split` gives others at each start.
        self.digest = digest.hexdigest()

    def state(self) -> dict[str, Changes]:
        return {"start": self._start, "now": self._attributes.changes()}

    def restore(self, state: dict[str, Changes]) -> None:
        self._start = state["start"]
        self._attributes.restore(state["now"])

    def begin(self) -> None:
        self._start = self._attributes.changes()

    @contextmanager
    def as_at_start(self) -> Iterator[None]:
        now = self._attributes.changes()
        self._attributes.settle(self._start)
        try:
            yield
        finally:
            self._attributes.settle(now)


def _subsets(dataset: Any) -> Iterator[data.Subset[Any]]:
    if isinstance(dataset, data.Subset):
        yield dataset
        yield from _subsets(dataset.dataset)
    elif isinstance(dataset, data.ConcatDataset):
        for part in dataset.datasets:
            yield from _subsets(part)
