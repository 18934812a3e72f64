"""The indices of a map-style loader's pass, from any place in it on."""

import copy
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils import data

from midrun._cluster import job
from midrun._data.attributes import Attributes, Changes
from midrun._data.fingerprint import fingerprint
from midrun._data.seeding import OwnStream, derive
from midrun._errors import POSITION_ADVICE, StateMismatch
from midrun._tree.walk import Unsupported

# By the class that defines `__iter__`. torchdata's twins have the same names, and are the same but for their state.
_KNOWN = {
    "SequentialSampler": data.SequentialSampler,
    "RandomSampler": data.RandomSampler,
    "SubsetRandomSampler": data.SubsetRandomSampler,
    "WeightedRandomSampler": data.WeightedRandomSampler,
    "DistributedSampler": data.DistributedSampler,
    "StatefulDistributedSampler": data.DistributedSampler,
    "BatchSampler": data.BatchSampler,
}
_LISTS = (list, tuple, range, np.ndarray)


class Step(NamedTuple):
    indices: Any
    taken: int  # the place after this batch
    digest: str | None = None


def order_of(loader: data.DataLoader[Any]) -> "Computed | Replayed":
    batches: Any = loader.batch_sampler
    if batches is not None and _known(batches) is not data.BatchSampler:
        return Replayed(loader, batches, None, False)
    sampler = loader.sampler if batches is None else batches.sampler
    kind = Computed if isinstance(sampler, _LISTS) or _known(sampler) not in (None, data.BatchSampler) else Replayed
    return kind(loader, sampler, getattr(batches, "batch_size", None), getattr(batches, "drop_last", False))


def _known(sampler: Any) -> Any:
    owner = next((kind for kind in type(sampler).__mro__ if "__iter__" in vars(kind)), object)
    return _KNOWN.get(owner.__name__) if owner.__module__.startswith(("torch.utils.", "torchdata.")) else None


class Computed:
    """For torch's own samplers, whose pass is a known function of a seed.

    The place is the number of samples that all processes together have taken from one common order. So the rest
    can be dealt out anew, to any number of processes in batches of any size.
    """

    def __init__(self, loader: data.DataLoader[Any], sampler: Any, batch_size: int | None, drop_last: bool) -> None:
        self._sampler, self._batch_size, self._drop_last = sampler, batch_size, drop_last
        self._kind = _known(sampler)
        self.is_sharded = self._kind is data.DistributedSampler
        self.rank: int = sampler.rank if self.is_sharded else 0
        self._replicas: int = sampler.num_replicas if self.is_sharded else 1
        whole = (
            self._kind is data.RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source)
        )
        self._permutes = whole or (self.is_sharded and sampler.shuffle)
        self._is_random = self._permutes or hasattr(sampler, "generator")
        self._chosen = chosen_indices(loader.dataset, sampler)
        self.taken = 0
        self._pass_seed: int | None = None

    def facts(self) -> dict[str, Any]:
        in_order = self.is_sharded or self._kind is data.SequentialSampler
        name = "a list" if self._kind is None else self._kind.__name__
        return {
            "sampler": "shuffled" if self._permutes else "in order" if in_order else name,
            "samples": self._length(),
            "chosen_indices": self._chosen,
            "sampler_seed": self._sampler.seed if self.is_sharded and self._permutes else None,
        }

    def state(self) -> dict[str, Any]:
        return {"taken": self.taken, "pass_seed": self._pass_seed if self.taken else None}

    def restore(self, state: dict[str, Any]) -> None:
        self.taken, self._pass_seed = state["taken"], state["pass_seed"]

    def check(self, seed: int, epoch: int) -> None:
        pass

    def steps(self, seed: int, epoch: int) -> Iterator[Step]:
        # Kept, so that a pass that one kind of sampler began can be finished by another.
        if not self.taken and self._is_random:
            self._pass_seed = self._sampler.seed + epoch if self.is_sharded else derive(seed, epoch)
        return self._deal(self._indices(), self.taken)

    def advance(self, step: Step) -> None:
        self.taken = step.taken

    def finish(self) -> None:
        self.taken = 0

    def _length(self) -> int:
        return len(self._sampler.dataset if self.is_sharded else self._sampler)

    def _indices(self) -> Any:
        if self._kind is None:
            return self._sampler
        if self._pass_seed is None:
            return range(self._length())
        generator = torch.Generator().manual_seed(self._pass_seed)
        if self._permutes:
            return torch.randperm(self._length(), generator=generator, device="cpu").numpy()
        sampler = copy.copy(self._sampler)
        sampler.generator = generator
        return list(sampler)

    def _deal(self, indices: Any, taken: int) -> Iterator[Step]:
        total, replicas, size = len(indices), self._replicas, self._batch_size or 1
        rounds, odd = divmod(total - taken, replicas)
        rounds += bool(odd) and not self._sampler.drop_last
        end = taken + (rounds - (rounds % size if self._drop_last else 0)) * replicas
        for first in range(taken, end, size * replicas):
            stop = min(first + size * replicas, end)
            if stop > total:  # `DistributedSampler` pads with the start of the order
                batch = [int(indices[place % total]) for place in range(first + self.rank, stop, replicas)]
            else:
                part = indices[first + self.rank : stop : replicas]
                batch = part.tolist() if isinstance(part, np.ndarray) else list(part)
            yield Step(batch if self._batch_size else batch[0], min(stop, total))


class Replayed:
    """For any other sampler or batch sampler. A resume sets it back to the start of the pass, and runs through the
    indices that were taken, loading none of them."""

    is_sharded, rank = False, 0

    def __init__(self, loader: data.DataLoader[Any], sampler: Any, batch_size: int | None, drop_last: bool) -> None:
        self._sampler, self._batch_size, self._drop_last = sampler, batch_size, drop_last
        self._attributes = Attributes(sampler, partial(_is_dataset, loader.dataset))
        self._chosen = chosen_indices(loader.dataset, None)
        self._checked, self.taken = False, 0
        self._digest: str | None = None  # of the indices that were taken
        self._start: Changes | None = None  # the sampler, at the start of a pass that has begun

    def facts(self) -> dict[str, Any]:
        return {
            "sampler": type(self._sampler).__qualname__,
            "chosen_indices": self._chosen,
            # It may shard in ways that cannot be seen.
            "processes": job.current().size,
            "sampler_batch_size": None if self._batch_size else getattr(self._sampler, "batch_size", None),
        }

    def state(self) -> dict[str, Any]:
        start = self._attributes.changes() if self._start is None else self._start
        return {"taken": self.taken, "digest": self._digest, "attributes": start}

    def restore(self, state: dict[str, Any]) -> None:
        self.taken, self._digest = state["taken"], state["digest"]
        self._attributes.restore(state["attributes"])
        self._start = state["attributes"] if self.taken else None

    def check(self, seed: int, epoch: int) -> None:
        """Rehearse a resume, once."""
        if self._checked or not self.taken:
            return
        now = self._attributes.now()
        try:
            digest = self._replay(seed, epoch)[2].hexdigest()
        finally:
            now.put_back()
        if digest != self._digest:
            raise Unsupported(
                f"has the sampler {type(self._sampler).__name__}, which gave other indices when it was run again from "
                "the start of the pass; draw from the global generators or from one kept in an attribute, and change "
                "the sampler only between passes"
            )
        self._checked = True

    def steps(self, seed: int, epoch: int) -> Iterator[Step]:
        stream, items, digest = self._replay(seed, epoch)
        if self.taken and digest.hexdigest() != self._digest:
            raise StateMismatch(
                f"The sampler's first {self.taken} indices of epoch {epoch} are not those that were saved: their "
                f"digest was {self._digest}, and is now {digest.hexdigest()}.\n{POSITION_ADVICE}"
            )
        return self._deal(stream, items, digest, self.taken)

    def advance(self, step: Step) -> None:
        self.taken, self._digest = step.taken, step.digest

    def finish(self) -> None:
        self.taken, self._digest, self._start = 0, None, None

    def _replay(self, seed: int, epoch: int) -> tuple[OwnStream, Iterator[Any], xxhash.xxh3_64]:
        if self._start is None:
            self._start = self._attributes.changes()
        else:
            self._attributes.restore(self._start)
        stream, digest = OwnStream(derive(seed, epoch, "sampler")), xxhash.xxh3_64()
        with stream:
            for sampler in _chain(self._sampler):
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
            items = iter(self._sampler)
            for item in itertools.islice(items, self.taken):
                digest.update(_spell(item).encode())
        return stream, items, digest

    def _deal(self, stream: OwnStream, items: Iterator[Any], digest: xxhash.xxh3_64, taken: int) -> Iterator[Step]:
        size = self._batch_size or 1
        while True:
            with stream:
                # A batch sampler may reuse its list.
                batch = [list(item) if type(item) is list else item for item in itertools.islice(items, size)]
            if not batch or (self._drop_last and len(batch) < size):
                return
            taken += len(batch)
            digest.update("".join(map(_spell, batch)).encode())
            yield Step(batch if self._batch_size else batch[0], taken, digest.hexdigest())
            if len(batch) < size:
                return


def _chain(sampler: Any) -> Iterator[Any]:
    """A sampler and those that it wraps, innermost first, so that the outer `set_epoch` has the last word."""
    inner = getattr(sampler, "batch_sampler", None) or getattr(sampler, "sampler", None)
    if inner is not None and inner is not sampler:
        yield from _chain(inner)
    yield sampler


def _is_dataset(dataset: Any, obj: Any) -> bool:
    return obj is dataset or isinstance(obj, data.Dataset)


def _spell(item: Any) -> str:
    if isinstance(item, int | np.integer):
        return f"{item},"
    return f"[{''.join(map(_spell, item))}]" if isinstance(item, list | tuple) else f"{fingerprint(item)[0]},"


def chosen_indices(dataset: Any, sampler: Any) -> str:
    """A digest of the index lists that pick the samples. An unseeded `random_split` changes them at each start."""
    digest = xxhash.xxh3_64()
    stack = [sampler, dataset]
    while stack:
        item = stack.pop()
        if isinstance(item, data.ConcatDataset):
            stack += item.datasets
        elif isinstance(item, data.Subset | data.SubsetRandomSampler):
            digest.update(repr(np.asarray(item.indices).tolist()).encode())
            stack += [item.dataset] if isinstance(item, data.Subset) else []
    if isinstance(sampler, _LISTS):
        digest.update(repr(sampler.tolist() if isinstance(sampler, np.ndarray) else list(sampler)).encode())
    return digest.hexdigest()
