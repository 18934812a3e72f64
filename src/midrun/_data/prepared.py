"""The batches of a loader that Accelerate has prepared.

Such a loader wraps a plain one. It moves that one's batches to the device, or has rank 0 read and divide them
among the ranks, and it reads one step ahead in order to know which is the last. Its own code still does all that, but
reads from one of midrun's producers. The position that is saved is that producer's from before the step ahead.
"""

from collections.abc import Callable, Iterator
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher, SeedableRandomSampler, get_sampler
from accelerate.utils import recursively_apply
from torch.utils.data import IterableDataset

from midrun._data.iterable import IterableProducer
from midrun._data.map_style import MapStyleProducer
from midrun._data.seeding import derive_seed, draw_as_bare_loader
from midrun._distributed import job


class PreparedProducer:
    """Produces the batches of a `ResumableLoader`. Its methods are described in `MapStyleProducer`."""

    is_sharded = False

    def __init__(self, prepared: Any) -> None:
        self._prepared, self._base = prepared, prepared.base_dataloader
        self._is_stream = isinstance(self._base.dataset, IterableDataset)
        sampler, self._rank = get_sampler(prepared), job.current().rank
        self._seedable = sampler if isinstance(sampler, SeedableRandomSampler) else None
        self._make_inner()
        self._dispatches = isinstance(prepared, DataLoaderDispatcher)
        reads_for_all = self._dispatches and not prepared.split_batches and not prepared.submesh_tp
        self._per_step: int = prepared.state.num_processes if reads_for_all else 1  # batches of the plain loader
        self._before_read_ahead: Callable[[], dict[str, Any]] | None = None
        self._has_begun = self._is_exhausted = False  # in this epoch; and whether its last batch has been yielded
        self._padding: list[Any] | None = None  # the samples with which a dispatcher fills up an epoch's last batch

    def _make_inner(self) -> None:
        self.inner = IterableProducer(self._base) if self._is_stream else MapStyleProducer(self._base, as_bare=True)
        self.workers = self.inner.workers

    def invariants(self) -> dict[str, Any]:
        return self.inner.invariants()

    def state(self) -> dict[str, Any]:
        inner = self._before_read_ahead() if self._before_read_ahead else self.inner.state()
        epoch = {"begun": self._has_begun, "exhausted": self._is_exhausted, "padding": self._padding}
        return epoch | {"inner": inner, "sampler_seed": getattr(self._seedable, "initial_seed", None)}

    def restore(self, state: dict[str, Any]) -> None:
        self._has_begun, self._is_exhausted, self._padding = state["begun"], state["exhausted"], state["padding"]
        self._before_read_ahead = None
        if self._seedable is not None and state["sampler_seed"] not in (None, self._seedable.initial_seed):
            # It took the global RNG's seed when it was built, and the producer saves only what has changed since.
            self._seedable.initial_seed = state["sampler_seed"]
            self._make_inner()
        self.inner.restore(state["inner"])

    def require_resumable(self, seed: int, epoch: int) -> None:
        self.inner.require_resumable(self._seed(seed), epoch)

    def compare_in_full(self) -> list[str]:
        return self.inner.compare_in_full() if isinstance(self.inner, IterableProducer) else []

    def skip(self, batches: int) -> bool:
        return not self._dispatches and self.inner.skip(batches)

    def skip_failed(self) -> bool:
        """Always False, since an error ends Accelerate's iterator."""
        return False

    def abandon_epoch(self) -> None:
        if not self._is_exhausted:
            self.inner.abandon_epoch()
        self._end_epoch()

    def batches(self, seed: int, epoch: int) -> Iterator[Any]:
        if self._before_read_ahead:  # the epoch was interrupted, and what had been read ahead is lost
            self.restore(self.state())
        loader = self._over(self._read(self._seed(seed), epoch), epoch)
        try:
            for batch in () if self._is_exhausted else loader:
                self._has_begun, self._is_exhausted = True, bool(loader.end_of_dataloader)
                if self._is_exhausted:  # and the inner producer is at the start of the next epoch
                    self._before_read_ahead = None
                yield batch
        finally:
            loader.end()
        self._end_epoch()

    def _end_epoch(self) -> None:
        self._has_begun = self._is_exhausted = False
        self._padding = self._before_read_ahead = None

    def _seed(self, seed: int) -> int:
        """Ranks must augment their samples differently, but may each take their share of one and the same stream."""
        return seed if self._is_stream else derive_seed(seed, self._rank)

    def _read(self, seed: int, epoch: int) -> Iterator[Any]:
        batches, end = self.inner.batches(seed, epoch), object()
        while True:
            # A dispatcher may reach the end of the epoch in the middle of a step, which resets the producer.
            self._before_read_ahead = _constant(self.inner.state()) if self._dispatches else self.inner.state_later()
            for _ in range(self._per_step):
                if (batch := next(batches, end)) is end:
                    return
                yield batch

    def _over(self, batches: Iterator[Any], epoch: int) -> Any:
        """A copy of the prepared loader that reads these batches."""

        def begin() -> Iterator[Any]:
            if not self._has_begun:
                draw_as_bare_loader(self._base, epoch)
            return batches

        loader: Any = object.__new__(type(self._prepared))
        vars(loader).update(vars(self._prepared), base_dataloader=_Substitute(self._base, begin))
        loader.set_epoch = lambda epoch: None  # the producer does that
        if self._has_begun:
            loader.rng_types = None  # or it would synchronize those RNGs in mid-epoch
        if self._dispatches and self._prepared.state.num_processes > 1 and not self._base.drop_last:
            loader.slice_fn = self._keeping_padding()
        return loader

    def _keeping_padding(self) -> Callable[..., Any]:
        """A dispatcher's first slice is its padding. After a resume, that would come from the wrong batch."""
        is_first = True

        def slice_(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_first
            part = self._prepared.slice_fn(*args, **kwargs)
            was_first, is_first = is_first, False
            if was_first and self._padding is not None:
                saved = iter(self._padding)
                return recursively_apply(lambda tensor: next(saved).to(tensor.device), part)
            if was_first:
                padding = self._padding = []
                recursively_apply(lambda tensor: padding.append(tensor.to("cpu", copy=True)), part)
            return part

        return slice_


class _Substitute:
    """Stands for the plain loader, with other batches and no `state_dict`."""

    def __init__(self, loader: Any, begin: Callable[[], Iterator[Any]]) -> None:
        self._loader, self._begin = loader, begin

    def __iter__(self) -> Iterator[Any]:
        return self._begin()

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name == "state_dict":
            raise AttributeError(name)
        return getattr(self._loader, name)


def _constant(state: dict[str, Any]) -> Callable[[], dict[str, Any]]:
    return lambda: state
