"""The batches of a map-style dataset.

Before each batch, the global RNGs and those that the dataset holds are seeded from the loader's seed, the epoch and the
position. A batch then depends only on its indices and its position. So a resume loads no skipped sample, and gives the
same batches with any number of workers. `orders.py` supplies the indices.

This fails for a dataset that draws from an RNG that midrun cannot find. To detect that, a run's first batch is loaded
twice in a dry run, and a difference is reported as a warning at the next save.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Subset

from midrun._data.dry_run import Irreversible, dry_run
from midrun._data.fingerprint import fingerprint
from midrun._data.orders import IndexBatch, order_of
from midrun._data.reachable import held_rngs
from midrun._data.seeding import ForkedRNGs, derive_seed, seed_global_rngs
from midrun._data.selection import Selection
from midrun._data.workers import Fetcher, Workers
from midrun._errors import warn
from midrun._introspect.rng import RNGHandle


class _Task(NamedTuple):
    seed: int
    indices: Any
    with_test: bool  # first test whether the batch is repeatable, and return that along with it


class MapStyleProducer:
    """Produces the batches of a `ResumableLoader`. `IterableProducer` has the same methods."""

    def __init__(self, loader: DataLoader[Any], *, as_bare: bool = False) -> None:
        self._dataset, self._order = loader.dataset, order_of(loader, as_bare)
        self._to_skip = 0
        self.workers = Workers(loader, _BatchFetcher(loader))
        self._selection = Selection(loader, self._order.sampler)
        self.is_sharded = self._order.is_sharded
        self._repeatable = True
        self._in_flight = deque[IndexBatch]()  # sent to the workers, and not yet yielded

    def invariants(self) -> dict[str, Any]:
        """What must be the same at a load for the saved position to mean the same samples."""
        whole = self._dataset
        while isinstance(whole, Subset):
            whole = whole.dataset
        length = len(whole) if hasattr(whole, "__len__") else None
        return {"dataset_length": length, "chosen_indices": self._selection.digest} | self._order.invariants()

    def state(self) -> dict[str, Any]:
        return self._order.state() | {"choices": self._selection.state()}

    def state_later(self) -> Callable[[], dict[str, Any]]:
        """What gives the state at this position, once a later batch of the epoch has been taken. It costs nothing."""
        position = self._order.position()
        return lambda: self.state() | position

    def skip(self, batches: int) -> bool:
        """Have the next call of `batches` begin so many later, without loading them. False if it cannot."""
        self._to_skip = batches
        return True

    def restore(self, state: dict[str, Any]) -> None:
        self._selection.restore(state["choices"])
        self._order.restore(state)

    def require_resumable(self, seed: int, epoch: int) -> None:
        """Called at each save. Raises `Unsupported`, or warns, if a resume would not be exact."""
        self._order.require_resumable(seed, epoch)
        if not self._repeatable:
            self._repeatable = True
            warn(
                "the loader's first batch came out differently when it was loaded twice. A resume will go on with the "
                "right samples, but not with the same bits. Draw random numbers from the global generators of Python, "
                "NumPy or torch, or from one that the dataset keeps in an attribute."
            )

    def skip_failed(self) -> bool:
        """Skip the batch that raised an error. False if the epoch cannot go on, because the sampler raised it."""
        if self._in_flight:
            self._order.advance(self._in_flight[0])
        return bool(self._in_flight)

    def abandon_epoch(self) -> None:
        self._order.end_epoch()

    def batches(self, seed: int, epoch: int) -> Iterator[Any]:
        """The rest of this epoch's batches."""
        order, in_flight = self._order, deque[IndexBatch]()
        self._in_flight = in_flight
        is_first_of_run = not epoch and not order.taken
        if not order.taken:
            self._selection.begin_epoch()
        with self._selection.as_at_epoch_start() if order.taken else nullcontext():
            index_batches = order.index_batches(seed, epoch)
        for skipped in itertools.islice(index_batches, self._to_skip):
            order.advance(skipped)
        self._to_skip = 0

        def tasks(taken: int, with_test: bool) -> Iterator[_Task]:
            for index_batch in index_batches:
                in_flight.append(index_batch)
                yield _Task(derive_seed(seed, epoch, taken, order.rank), index_batch.indices, with_test)
                taken, with_test = index_batch.taken, False

        for batch in self.workers.run(tasks(order.taken, is_first_of_run), seed, epoch):
            if is_first_of_run:
                (batch, self._repeatable), is_first_of_run = batch, False
            order.advance(in_flight.popleft())
            yield batch
        order.end_epoch()


class _BatchFetcher(Fetcher):
    """Loads and collates one batch under that batch's own seed."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset, self._batched = loader.dataset, loader.batch_sampler is not None
        self._collate: Callable[[Any], Any] = loader.collate_fn
        self._forked_rngs = None if loader.num_workers else ForkedRNGs()
        self._held_rngs: list[RNGHandle] | None = None

    def __getitem__(self, task: _Task) -> Any:
        seed, indices, with_test = task
        if not with_test:
            return self._load_isolated(seed, indices)
        try:
            with dry_run(self.dataset, self._collate):
                repeats = fingerprint(self._load_isolated(seed, indices)) == fingerprint(
                    self._load_isolated(seed, indices)
                )
        except Irreversible as stopped:
            repeats = not stopped.consumes
        self._held_rngs = None  # look for them again, since the dry run may have created some
        return self._load_isolated(seed, indices), repeats

    def _load_isolated(self, seed: int, indices: Any) -> Any:
        if self._held_rngs is None:
            self._held_rngs = held_rngs((self.dataset, self._collate))
        if self._forked_rngs is None:
            return self._load(seed, indices, self._held_rngs)
        # The training loop may share an RNG with the dataset, so put those back too.
        states = [(handle, handle.get()) for handle in self._held_rngs]
        try:
            with self._forked_rngs:
                return self._load(seed, indices, self._held_rngs)
        finally:
            for handle, state in states:
                handle.set(state)

    def _load(self, seed: int, indices: Any, rngs: list[RNGHandle]) -> Any:
        seed_global_rngs(seed, seed, seed)
        for number, handle in enumerate(rngs):
            handle.seed(derive_seed(seed, number))
        dataset = self.dataset
        if not self._batched:
            return self._collate(dataset[indices])
        many = getattr(dataset, "__getitems__", None)
        return self._collate(many(indices) if many else [dataset[index] for index in indices])
