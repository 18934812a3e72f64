"""The order in which a map-style loader visits its samples, from any position in an epoch onwards.

For torch's own samplers the order is computed from a seed, so a resume jumps to its position. Any other sampler is
replayed from the start of the epoch. These orders are part of the checkpoint format.
"""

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
from midrun._data.fingerprint import fingerprint
from midrun._data.seeding import PrivateRNGs, copy_global_rngs, derive_seed
from midrun._data.selection import INDEX_LISTS
from midrun._data.workers import only_next
from midrun._distributed import job
from midrun._errors import POSITION_ADVICE, StateMismatch
from midrun._state.walk import Unsupported

# Keyed by the name of the class that defines `__iter__`. torchdata has samplers of the same names, which differ from
# torch's only in having a state.
_TORCH_SAMPLERS = {
    "SequentialSampler": data.SequentialSampler,
    "RandomSampler": data.RandomSampler,
    "SubsetRandomSampler": data.SubsetRandomSampler,
    "WeightedRandomSampler": data.WeightedRandomSampler,
    "DistributedSampler": data.DistributedSampler,
    "StatefulDistributedSampler": data.DistributedSampler,
    "BatchSampler": data.BatchSampler,
}


class IndexBatch(NamedTuple):
    indices: Any
    taken: int  # the position after this batch
    digest: str | None = None


class _Replay(NamedTuple):
    """A custom sampler that has been run up to the current position."""

    rngs: PrivateRNGs  # the global RNGs, as the sampler has left them
    items: Iterator[Any]  # its remaining indices
    digest: xxhash.xxh3_64  # of the indices so far


def order_of(loader: data.DataLoader[Any], as_bare: bool) -> "ComputedOrder | ReplayedOrder":
    """`as_bare` asks for the very order that the bare loader has."""
    batch_sampler: Any = loader.batch_sampler
    if batch_sampler is not None and _torch_sampler_class(batch_sampler) is not data.BatchSampler:
        return ReplayedOrder(loader, batch_sampler, None, as_bare)
    sampler = loader.sampler if batch_sampler is None else batch_sampler.sampler
    kind = _torch_sampler_class(sampler)
    # The others draw from a global RNG, for which a computed order has a seed of its own.
    is_known = (
        kind in (data.SequentialSampler, data.DistributedSampler) if as_bare else kind not in (None, data.BatchSampler)
    )
    if isinstance(sampler, INDEX_LISTS) or is_known:
        return ComputedOrder(loader, sampler, batch_sampler)
    return ReplayedOrder(loader, sampler, batch_sampler, as_bare)


def _torch_sampler_class(sampler: Any) -> Any:
    owner = next((kind for kind in type(sampler).__mro__ if "__iter__" in vars(kind)), object)
    return _TORCH_SAMPLERS.get(owner.__name__) if owner.__module__.startswith(("torch.utils.", "torchdata.")) else None


class ComputedOrder:
    """The order of one of torch's own samplers, which is a known function of a seed.

    The position, `taken`, is the number of samples that all processes together have taken from one common order. So the
    rest of an epoch can be divided among any number of processes, in batches of any size.
    """

    def __init__(self, loader: data.DataLoader[Any], sampler: Any, batch_sampler: data.BatchSampler | None) -> None:
        self.sampler, self._batch_sampler = sampler, batch_sampler
        self._kind = _torch_sampler_class(sampler)
        self.is_sharded = self._kind is data.DistributedSampler
        self.rank: int = sampler.rank if self.is_sharded else 0
        self._replicas: int = sampler.num_replicas if self.is_sharded else 1
        whole = (
            self._kind is data.RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source)
        )
        self._permutes = whole or (self.is_sharded and sampler.shuffle)
        self._is_random = self._permutes or hasattr(sampler, "generator")
        self._first_length, self.taken = self._length(), 0
        self._epoch_seed: int | None = None

    def invariants(self) -> dict[str, Any]:
        in_order = self.is_sharded or self._kind is data.SequentialSampler
        name = "a list" if self._kind is None else self._kind.__name__
        return {
            "sampler": "shuffled" if self._permutes else "in order" if in_order else name,
            "samples": self._first_length,
            "sampler_seed": self.sampler.seed if self.is_sharded and self._permutes else None,
        }

    def state(self) -> dict[str, Any]:
        return {"taken": self.taken, "pass_seed": self._epoch_seed if self.taken else None}

    def position(self) -> dict[str, Any]:
        """The part of the `state` that `advance` changes."""
        return self.state()

    def restore(self, state: dict[str, Any]) -> None:
        self.taken, self._epoch_seed = state["taken"], state["pass_seed"]

    def require_resumable(self, seed: int, epoch: int) -> None:
        pass

    def index_batches(self, seed: int, epoch: int) -> Iterator[IndexBatch]:
        # The seed is saved, so that an epoch that one kind of sampler began can be finished by another.
        if not self.taken and self._is_random:
            self._epoch_seed = self.sampler.seed + epoch if self.is_sharded else derive_seed(seed, epoch)
        return self._in_batches(self._indices(), self.taken, *_batching(self._batch_sampler))

    def advance(self, batch: IndexBatch) -> None:
        self.taken = batch.taken

    def end_epoch(self) -> None:
        self.taken = 0

    def _length(self) -> int:
        return len(self.sampler.dataset if self.is_sharded else self.sampler)

    def _indices(self) -> Any:
        if self._kind is None:
            return self.sampler
        if self._epoch_seed is None:
            return range(self._length())
        generator = torch.Generator().manual_seed(self._epoch_seed)
        if self._permutes:
            return torch.randperm(self._length(), generator=generator, device="cpu").numpy()
        sampler = copy.copy(self.sampler)
        sampler.generator = generator
        return list(sampler)

    def _in_batches(self, indices: Any, taken: int, batch_size: int | None, drop_last: bool) -> Iterator[IndexBatch]:
        total, replicas, size = len(indices), self._replicas, batch_size or 1
        rounds, left_over = divmod(total - taken, replicas)
        rounds += bool(left_over) and not self.sampler.drop_last
        end = taken + (rounds - (rounds % size if drop_last else 0)) * replicas
        for first in range(taken, end, size * replicas):
            stop = min(first + size * replicas, end)
            if stop > total:  # `DistributedSampler` pads with the start of the order
                batch = [int(indices[position % total]) for position in range(first + self.rank, stop, replicas)]
            else:
                part = indices[first + self.rank : stop : replicas]
                batch = part.tolist() if isinstance(part, np.ndarray) else list(part)
            yield IndexBatch(batch if batch_size else batch[0], min(stop, total))


class ReplayedOrder:
    """The order of a custom sampler or batch sampler.

    On a resume, midrun replays the sampler from the start of the epoch, using the attributes that it had then, and
    loads none of those samples. When it reaches the saved position, it switches to the attributes at the time of the
    save. A digest of the indices confirms that the replay gave the same ones.

    The sampler has a private copy of the global RNGs. That is seeded from the loader's seed; or with `as_bare`, it is
    what the real ones are at the start of the epoch, which then go on from what its first batch has drawn.
    """

    is_sharded, rank = False, 0

    def __init__(
        self, loader: data.DataLoader[Any], sampler: Any, batch_sampler: data.BatchSampler | None, as_bare: bool
    ) -> None:
        self.sampler, self._batch_sampler, self._as_bare = sampler, batch_sampler, as_bare
        self._rngs_at_epoch_start: dict[str, Any] | None = None
        self._attributes = Attributes(sampler, partial(_is_dataset, loader.dataset, sampler), whole=True)
        self._first_batch_size = None if batch_sampler is not None else getattr(sampler, "batch_size", None)
        self._tested_at = self.taken = 0
        self._asked = 0  # how many indices the sampler was asked for, which with workers is more than were taken
        self._digest: str | None = None  # of the indices that were taken
        self._at_epoch_start: Changes | None = None  # the sampler's attributes; None between epochs

    def invariants(self) -> dict[str, Any]:
        return {
            "sampler": "custom" if self._batch_sampler is not None else "custom batches",
            # The sampler may shard by rank in ways that cannot be seen.
            "processes": job.current().size,
            "sampler_batch_size": self._first_batch_size,
        }

    def state(self) -> dict[str, Any]:
        attributes = {"start": self._at_epoch_start, "now": self._attributes.changes(), "deep": self._attributes.deep}
        attributes |= {"rngs": self._rngs_at_epoch_start} if self._as_bare else {}
        return {"taken": self.taken, "asked": self._asked, "digest": self._digest, "attributes": attributes}

    def position(self) -> dict[str, Any]:
        return {"taken": self.taken, "digest": self._digest}

    def restore(self, state: dict[str, Any]) -> None:
        self.taken, self._asked, self._digest = state["taken"], state["asked"], state["digest"]
        self._attributes.deep = state["attributes"].get("deep", False)
        self._attributes.restore(state["attributes"]["now"])
        self._at_epoch_start, self._rngs_at_epoch_start = state["attributes"]["start"], state["attributes"].get("rngs")

    def require_resumable(self, seed: int, epoch: int) -> None:
        """Test a resume, but only if the position has doubled since the last test.

        All the tests of an epoch then cost at most as much as running the sampler twice more.
        """
        if self.taken <= 2 * self._tested_at:
            return
        now = self._attributes.now()
        try:
            self._attributes.put_back()  # as in a new process, which has only what is saved
            digest = self._replay(seed, epoch).digest.hexdigest()
        finally:
            now.put_back()
        if digest != self._digest:
            raise Unsupported(
                f"has the sampler {type(self.sampler).__name__}, which gave other indices when it was run again from "
                "the start of the pass; keep its state as numbers, lists and arrays in attributes, draw from the "
                "global generators or from one kept in an attribute, and change the sampler only between passes"
            )
        self._tested_at = self.taken

    def index_batches(self, seed: int, epoch: int) -> Iterator[IndexBatch]:
        now = self._attributes.changes()
        if self._at_epoch_start is None:
            self._at_epoch_start, self._rngs_at_epoch_start = now, copy_global_rngs() if self._as_bare else None
        rngs, items, digest = self._replay(seed, epoch)
        if self._asked:
            with rngs:
                items = itertools.chain(_take(items, self._asked - self.taken), items)
            # Bring back what the training loop did in mid-epoch, to the sampler or to an object that both use.
            self._attributes.restore_differences(now)
        if self.taken and digest.hexdigest() != self._digest:
            raise StateMismatch(
                f"The sampler's first {self.taken} indices of epoch {epoch} are not those that were saved: their "
                f"digest was {self._digest}, and is now {digest.hexdigest()}.\n{POSITION_ADVICE}"
            )
        return self._in_batches(rngs, items, digest, self.taken, *_batching(self._batch_sampler))

    def advance(self, batch: IndexBatch) -> None:
        self.taken, self._digest = batch.taken, batch.digest

    def end_epoch(self) -> None:
        self.taken = self._asked = self._tested_at = 0
        self._digest = self._at_epoch_start = self._rngs_at_epoch_start = None

    def _replay(self, seed: int, epoch: int) -> _Replay:
        assert self._at_epoch_start is not None
        self._attributes.restore_differences(self._at_epoch_start)
        rngs, digest = PrivateRNGs(self._rngs_at_epoch_start or derive_seed(seed, epoch, "sampler")), xxhash.xxh3_64()
        with rngs:
            for sampler in _wrapped_samplers(self.sampler):
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
            items = only_next(iter(self.sampler))
            for item in itertools.islice(items, self.taken):
                digest.update(_as_text(item).encode())
        return _Replay(rngs, items, digest)

    def _in_batches(
        self, rngs: PrivateRNGs, items: Iterator[Any], digest: Any, taken: int, batch_size: int | None, drop_last: bool
    ) -> Iterator[IndexBatch]:
        size = batch_size or 1
        while True:
            self._asked = max(self._asked, taken + size)
            with rngs:
                batch = _take(items, size)
            if self._as_bare and not taken:
                rngs.make_global()
            if not batch or (drop_last and len(batch) < size):
                return
            taken += len(batch)
            digest.update("".join(map(_as_text, batch)).encode())
            yield IndexBatch(batch if batch_size else batch[0], taken, digest.hexdigest())
            if len(batch) < size:
                return


def _batching(batch_sampler: data.BatchSampler | None) -> tuple[int | None, bool]:
    return (None, False) if batch_sampler is None else (batch_sampler.batch_size, batch_sampler.drop_last)


def _take(items: Iterator[Any], count: int) -> list[Any]:
    # A batch sampler may reuse its list.
    return [list(item) if type(item) is list else item for item in itertools.islice(items, count)]


def _wrapped_samplers(sampler: Any) -> Iterator[Any]:
    """A sampler and those that it wraps, innermost first, so that the outermost `set_epoch` is called last."""
    inner = getattr(sampler, "batch_sampler", None) or getattr(sampler, "sampler", None)
    if inner is not None and inner is not sampler:
        yield from _wrapped_samplers(inner)
    yield sampler


def _is_dataset(dataset: Any, sampler: Any, obj: Any) -> bool:
    return obj is not sampler and (obj is dataset or isinstance(obj, data.Dataset))


def _as_text(item: Any) -> str:
    if isinstance(item, int | np.integer):
        return f"{item},"
    return f"[{''.join(map(_as_text, item))}]" if isinstance(item, list | tuple) else f"{fingerprint(item)[0]},"
