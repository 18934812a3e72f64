"""A map-style loader in which every batch is a function of its indices and its place.

So a resume loads no skipped sample, and gives the same batches with any number of workers.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

from torch.utils.data import DataLoader, Subset

from midrun._data.attributes import held_generators
from midrun._data.choices import Choices
from midrun._data.dry_run import Irreversible, dry_run
from midrun._data.fingerprint import fingerprint
from midrun._data.orders import Step, order_of
from midrun._data.seeding import Loan, derive, seed_globals
from midrun._data.workers import Fetcher, Workers
from midrun._errors import warn
from midrun._introspect.rng import RNGHandle


class Mapped:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset, self._order = loader.dataset, order_of(loader)
        self.workers = Workers(loader, _Batches(loader))
        self._choices = Choices(loader, self._order.sampler)
        self.is_sharded = self._order.is_sharded
        self._repeatable = True
        self._ahead = deque[Step]()  # asked for, and not yet given

    def facts(self) -> dict[str, Any]:
        whole = self._dataset
        while isinstance(whole, Subset):
            whole = whole.dataset
        length = len(whole) if hasattr(whole, "__len__") else None
        return {"dataset_length": length, "chosen_indices": self._choices.digest} | self._order.facts()

    def state(self) -> dict[str, Any]:
        return self._order.state() | {"choices": self._choices.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._choices.restore(state["choices"])
        self._order.restore(state)

    def check(self, seed: int, epoch: int) -> None:
        self._order.check(seed, epoch)
        if not self._repeatable:
            self._repeatable = True
            warn(
                "the loader's first batch came out differently when it was loaded twice. A resume will go on with the "
                "right samples, but not with the same bits. Draw random numbers from the global generators of Python, "
                "NumPy or torch, or from one that the dataset keeps in an attribute."
            )

    def skip_failed(self) -> bool:
        """Pass over the batch that raised. False if it was the sampler that did."""
        if self._ahead:
            self._order.advance(self._ahead[0])
        return bool(self._ahead)

    def cut_short(self) -> None:
        self._order.finish()

    def batches(self, seed: int, epoch: int) -> Iterator[Any]:
        order, ahead = self._order, deque[Step]()
        self._ahead = ahead
        on_trial = not epoch and not order.taken
        if not order.taken:
            self._choices.begin()
        with self._choices.as_at_start() if order.taken else nullcontext():
            steps = order.steps(seed, epoch)

        def tasks(taken: int, twice: bool) -> Iterator[tuple[int, Any, bool]]:
            for step in steps:
                ahead.append(step)
                yield derive(seed, epoch, taken, order.rank), step.indices, twice
                taken, twice = step.taken, False

        for batch in self.workers.run(tasks(order.taken, on_trial), seed, epoch):
            if on_trial:
                (batch, self._repeatable), on_trial = batch, False
            order.advance(ahead.popleft())
            yield batch
        order.finish()


class _Batches(Fetcher):
    """Loads and collates one batch under that batch's own seed."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset, self._batched = loader.dataset, loader.batch_sampler is not None
        self._collate: Callable[[Any], Any] = loader.collate_fn
        self._loan = None if loader.num_workers else Loan()
        self._held: list[RNGHandle] | None = None

    def __getitem__(self, task: tuple[int, Any, bool]) -> Any:
        seed, indices, twice = task
        if not twice:
            return self._lend(seed, indices)
        try:
            with dry_run(self.dataset, self._collate):
                repeats = fingerprint(self._lend(seed, indices)) == fingerprint(self._lend(seed, indices))
        except Irreversible as stopped:
            repeats = not stopped.consumes
        self._held = None  # they may have been made in the dry run
        return self._lend(seed, indices), repeats

    def _lend(self, seed: int, indices: Any) -> Any:
        if self._held is None:
            self._held = held_generators((self.dataset, self._collate))
        if self._loan is None:
            return self._load(seed, indices, self._held)
        # The training loop may share a generator with the dataset.
        states = [(handle, handle.get()) for handle in self._held]
        try:
            with self._loan:
                return self._load(seed, indices, self._held)
        finally:
            for handle, state in states:
                handle.set(state)

    def _load(self, seed: int, indices: Any, held: list[RNGHandle]) -> Any:
        seed_globals(seed, seed, seed)
        for number, handle in enumerate(held):
            handle.seed(derive(seed, number))
        dataset = self.dataset
        if not self._batched:
            return self._collate(dataset[indices])
        many = getattr(dataset, "__getitems__", None)
        return self._collate(many(indices) if many else [dataset[index] for index in indices])
