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

from midrun._data.attributes import Attributes, Changes
from midrun._data.choices import LISTS
from midrun._data.fingerprint import fingerprint
from midrun._data.seeding import OwnStream, derive
from midrun._data.workers import only_next
from midrun._distributed import job
from midrun._errors import POSITION_ADVICE, StateMismatch
from midrun._state.walk import Unsupported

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


class Step(NamedTuple):
    indices: Any
    taken: int  # the place after this batch
    digest: str | None = None


def order_of(loader: data.DataLoader[Any]) -> "Computed | Replayed":
    batches: Any = loader.batch_sampler
    if batches is not None and _known(batches) is not data.BatchSampler:
        return Replayed(loader, batches, None)
    sampler = loader.sampler if batches is None else batches.sampler
    kind = Computed if isinstance(sampler, LISTS) or _known(sampler) not in (None, data.BatchSampler) else Replayed
    return kind(loader, sampler, batches)


def _known(sampler: Any) -> Any:
    owner = next((kind for kind in type(sampler).__mro__ if "__iter__" in vars(kind)), object)
    return _KNOWN.get(owner.__name__) if owner.__module__.startswith(("torch.utils.", "torchdata.")) else None


class Computed:
    """For torch's own samplers, whose pass is a known function of a seed.

    The place is the number of samples that all processes together have taken from one common order. So the rest
    can be dealt out anew, to any number of processes in batches of any size.
    """

    def __init__(self, loader: data.DataLoader[Any], sampler: Any, batches: data.BatchSampler | None) -> None:
        self.sampler, self._batches = sampler, batches
        self._kind = _known(sampler)
        self.is_sharded = self._kind is data.DistributedSampler
        self.rank: int = sampler.rank if self.is_sharded else 0
        self._replicas: int = sampler.num_replicas if self.is_sharded else 1
        whole = (
            self._kind is data.RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source)
        )
        self._permutes = whole or (self.is_sharded and sampler.shuffle)
        self._is_random = self._permutes or hasattr(sampler, "generator")
        self._first_length, self.taken = self._length(), 0
        self._pass_seed: int | None = None

    def facts(self) -> dict[str, Any]:
        in_order = self.is_sharded or self._kind is data.SequentialSampler
        name = "a list" if self._kind is None else self._kind.__name__
        return {
            "sampler": "shuffled" if self._permutes else "in order" if in_order else name,
            "samples": self._first_length,
            "sampler_seed": self.sampler.seed if self.is_sharded and self._permutes else None,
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
            self._pass_seed = self.sampler.seed + epoch if self.is_sharded else derive(seed, epoch)
        return self._deal(self._indices(), self.taken, *_batching(self._batches))

    def advance(self, step: Step) -> None:
        self.taken = step.taken

    def finish(self) -> None:
        self.taken = 0

    def _length(self) -> int:
        return len(self.sampler.dataset if self.is_sharded else self.sampler)

    def _indices(self) -> Any:
        if self._kind is None:
            return self.sampler
        if self._pass_seed is None:
            return range(self._length())
        generator = torch.Generator().manual_seed(self._pass_seed)
        if self._permutes:
            return torch.randperm(self._length(), generator=generator, device="cpu").numpy()
        sampler = copy.copy(self.sampler)
        sampler.generator = generator
        return list(sampler)

    def _deal(self, indices: Any, taken: int, batch_size: int | None, drop_last: bool) -> Iterator[Step]:
        total, replicas, size = len(indices), self._replicas, batch_size or 1
        rounds, odd = divmod(total - taken, replicas)
        rounds += bool(odd) and not self.sampler.drop_last
        end = taken + (rounds - (rounds % size if drop_last else 0)) * replicas
        for first in range(taken, end, size * replicas):
            stop = min(first + size * replicas, end)
            if stop > total:  # `DistributedSampler` pads with the start of the order
                batch = [int(indices[place % total]) for place in range(first + self.rank, stop, replicas)]
            else:
                part = indices[first + self.rank : stop : replicas]
                batch = part.tolist() if isinstance(part, np.ndarray) else list(part)
            yield Step(batch if batch_size else batch[0], min(stop, total))


class Replayed:
    """For any other sampler or batch sampler. A resume sets it back to the start of the pass, and runs through the
    indices that were taken, loading none of them."""

    is_sharded, rank = False, 0

    def __init__(self, loader: data.DataLoader[Any], sampler: Any, batches: data.BatchSampler | None) -> None:
        self.sampler, self._batches = sampler, batches
        self._attributes = Attributes(sampler, partial(_is_dataset, loader.dataset, sampler), whole=True)
        self._first_batch_size = None if batches is not None else getattr(sampler, "batch_size", None)
        self._checked = self.taken = 0
        self._asked = 0  # how many indices the sampler was asked for, which with workers is more than were taken
        self._digest: str | None = None  # of the indices that were taken
        self._start: Changes | None = None  # the sampler, at the start of a pass that has begun

    def facts(self) -> dict[str, Any]:
        return {
            "sampler": "custom" if self._batches is not None else "custom batches",
            # It may shard in ways that cannot be seen.
            "processes": job.current().size,
            "sampler_batch_size": self._first_batch_size,
        }

    def state(self) -> dict[str, Any]:
        attributes = {"start": self._start, "now": self._attributes.changes(), "deep": self._attributes.deep}
        return {"taken": self.taken, "asked": self._asked, "digest": self._digest, "attributes": attributes}

    def restore(self, state: dict[str, Any]) -> None:
        self.taken, self._asked, self._digest = state["taken"], state["asked"], state["digest"]
        self._attributes.deep = state["attributes"].get("deep", False)
        self._attributes.restore(state["attributes"]["now"])
        self._start = state["attributes"]["start"]

    def check(self, seed: int, epoch: int) -> None:
        """Rehearse a resume each time that the place has doubled, so that it costs a pass at most two more."""
        if self.taken <= 2 * self._checked:
            return
        now = self._attributes.now()
        try:
            self._attributes.put_back()  # as in a new process, which has only what is saved
            digest = self._replay(seed, epoch)[2].hexdigest()
        finally:
            now.put_back()
        if digest != self._digest:
            raise Unsupported(
                f"has the sampler {type(self.sampler).__name__}, which gave other indices when it was run again from "
                "the start of the pass; keep its state as numbers, lists and arrays in attributes, draw from the "
                "global generators or from one kept in an attribute, and change the sampler only between passes"
            )
        self._checked = self.taken

    def steps(self, seed: int, epoch: int) -> Iterator[Step]:
        now = self._attributes.changes()
        if self._start is None:
            self._start = now
        stream, items, digest = self._replay(seed, epoch)
        if self._asked:
            with stream:
                items = itertools.chain(_draw(items, self._asked - self.taken), items)
            # What the training loop did to the sampler, or to something that they share.
            self._attributes.settle(now)
        if self.taken and digest.hexdigest() != self._digest:
            raise StateMismatch(
                f"The sampler's first {self.taken} indices of epoch {epoch} are not those that were saved: their "
                f"digest was {self._digest}, and is now {digest.hexdigest()}.\n{POSITION_ADVICE}"
            )
        return self._deal(stream, items, digest, self.taken, *_batching(self._batches))

    def advance(self, step: Step) -> None:
        self.taken, self._digest = step.taken, step.digest

    def finish(self) -> None:
        self.taken = self._asked = self._checked = 0
        self._digest = self._start = None

    def _replay(self, seed: int, epoch: int) -> tuple[OwnStream, Iterator[Any], xxhash.xxh3_64]:
        assert self._start is not None
        self._attributes.settle(self._start)
        stream, digest = OwnStream(derive(seed, epoch, "sampler")), xxhash.xxh3_64()
        with stream:
            for sampler in _chain(self.sampler):
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
            items = only_next(iter(self.sampler))
            for item in itertools.islice(items, self.taken):
                digest.update(_spell(item).encode())
        return stream, items, digest

    def _deal(
        self, stream: OwnStream, items: Iterator[Any], digest: Any, taken: int, batch_size: int | None, drop_last: bool
    ) -> Iterator[Step]:
        size = batch_size or 1
        while True:
            self._asked = max(self._asked, taken + size)
            with stream:
                batch = _draw(items, size)
            if not batch or (drop_last and len(batch) < size):
                return
            taken += len(batch)
            digest.update("".join(map(_spell, batch)).encode())
            yield Step(batch if batch_size else batch[0], taken, digest.hexdigest())
            if len(batch) < size:
                return


def _batching(batches: data.BatchSampler | None) -> tuple[int | None, bool]:
    return (None, False) if batches is None else (batches.batch_size, batches.drop_last)


def _draw(items: Iterator[Any], count: int) -> list[Any]:
    # A batch sampler may reuse its list.
    return [list(item) if type(item) is list else item for item in itertools.islice(items, count)]


def _chain(sampler: Any) -> Iterator[Any]:
    """A sampler and those that it wraps, innermost first, so that the outer `set_epoch` has the last word."""
    inner = getattr(sampler, "batch_sampler", None) or getattr(sampler, "sampler", None)
    if inner is not None and inner is not sampler:
        yield from _chain(inner)
    yield sampler


def _is_dataset(dataset: Any, sampler: Any, obj: Any) -> bool:
    return obj is not sampler and (obj is dataset or isinstance(obj, data.Dataset))


def _spell(item: Any) -> str:
    if isinstance(item, int | np.integer):
        return f"{item},"
    return f"[{''.join(map(_spell, item))}]" if isinstance(item, list | tuple) else f"{fingerprint(item)[0]},"
