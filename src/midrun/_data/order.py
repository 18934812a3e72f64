"""The indices of an epoch, from any position on, as a function of a seed."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from midrun._errors import UnsupportedState

_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_IN_ORDER = (data.SequentialSampler, list, tuple, range)


class Order:
    """Stands in for a loader's samplers, which have to be torch's own: only theirs is a known function of a seed."""

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        batches: Any = loader.batch_sampler
        if batches is not None and type(batches) is not data.BatchSampler:
            raise _refusal("batch sampler", batches)
        self.sampler: Any = loader.sampler if batches is None else batches.sampler
        if type(self.sampler) not in _RANDOM + _IN_ORDER:
            raise _refusal("sampler", self.sampler)
        self.batch_size: int | None = None if batches is None else batches.batch_size
        self.drop_last: bool = batches is not None and batches.drop_last

    def batches(self, seed: int, start: int) -> Iterator[Any]:
        indices, size = self._indices(seed), self.batch_size or 1
        end = len(indices) - (len(indices) % size if self.drop_last else 0)
        for first in range(start * size, end, size):
            part = indices[first : first + size]
            batch = part.tolist() if isinstance(part, torch.Tensor) else list(part)
            yield batch if self.batch_size else batch[0]

    def _indices(self, seed: int) -> Any:
        sampler = self.sampler
        if type(sampler) in _IN_ORDER:
            return range(len(sampler)) if type(sampler) is data.SequentialSampler else sampler
        generator = torch.Generator().manual_seed(seed)
        if type(sampler) is data.RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source):
            return torch.randperm(len(sampler), generator=generator, device="cpu")
        sampler = copy.copy(sampler)
        sampler.generator = generator
        return list(sampler)


def _refusal(role: str, sampler: Any) -> UnsupportedState:
    return UnsupportedState(
        f"resumable() cannot tell what the {role} {type(sampler).__name__} depends on, so it could not resume it "
        "exactly. Use shuffle=True, a list of indices, or torch's sequential, random, subset or weighted sampler."
    )
