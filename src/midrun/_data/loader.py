"""The loader that `resumable` returns. It counts epochs and batches, and leaves making them to a producer.

The hard part is knowing when an epoch ends. A `for` loop asks for one batch beyond the last, and that ends the epoch.
If the run was saved on the last batch, the resumed loop must still get that ending, so that the code after the `for`
runs exactly once: it gets an epoch with no batches. But a loop that takes exactly `len(loader)` batches with `next`
never asks for the ending, and an empty epoch would break it. So the loader collects evidence of which kind of loop it
serves. A loop that leaves early for any other reason continues the same epoch with its next iterator.

`_LoaderNode` presents the loader to the code that saves and restores a state.
"""

import importlib
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from midrun._data.iterable import IterableProducer, length
from midrun._data.iterator import LoaderIterator
from midrun._data.lookahead import Lookahead
from midrun._data.map_style import MapStyleProducer
from midrun._data.seeding import derive_seed, draw_as_bare_loader
from midrun._distributed import job
from midrun._errors import POSITION_ADVICE, CheckpointError, StateMismatch, UnsupportedState, table
from midrun._introspect.kinds import is_a
from midrun._introspect.listing import FILE_ORDER_ADVICE, file_order
from midrun._io.tree import Branch, Value
from midrun._state.match import Matcher
from midrun._state.nodes import AnyValue, Build, Group, Mode, Node, PerRankLeaf, StepListener
from midrun._state.walk import Unsupported, Walker, invariant

if TYPE_CHECKING:
    from midrun._data.prepared import PreparedProducer

T = TypeVar("T")

_DEFAULTS = {"left": False, "counts": False, "file_order": None, "ahead": None}  # saved only if they differ
_ENDED = "The epoch is over. After a resume, it has len(loader) - loader.position batches left, which may be none."


class ResumableLoader(DataLoader[T]):
    """A `DataLoader` whose position can be saved. Other attributes, such as `dataset`, are the wrapped loader's.

    It is a subclass only so that a library which shards loaders sees it, rather than pass it on unsharded.
    With `as_bare`, and for a prepared loader, the samples come in the very order of the bare loader, and the global
    RNGs advance as they would with it.
    """

    def __init__(self, loader: DataLoader[T], *, as_bare: bool = False) -> None:
        self._is_prepared = is_a(loader, "accelerate.data_loader", "DataLoaderAdapter")
        plain: DataLoader[T] = loader.base_dataloader if self._is_prepared else loader  # type: ignore[attr-defined]
        _require_supported(plain)
        self._loader, self._as_bare = loader, as_bare or self._is_prepared
        self._is_stream = isinstance(plain.dataset, IterableDataset)
        self._producer: MapStyleProducer | IterableProducer | PreparedProducer
        if self._is_prepared:
            self._producer = importlib.import_module("midrun._data.prepared").PreparedProducer(loader)
        else:
            self._producer = IterableProducer(loader) if self._is_stream else MapStyleProducer(loader, as_bare=as_bare)
        rng = None if self._as_bare else _given_rng(loader)
        self._shuffle_seed = None if rng is None else rng.initial_seed()
        if self._as_bare:
            self._seed = derive_seed(torch.initial_seed(), self._producer.invariants()["dataset_length"]) >> 1
        else:
            self._seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=rng))
        self._file_order = file_order(loader.dataset, self._producer.invariants()["dataset_length"])
        self._epoch = self._position = 0
        self._batches: Iterator[T] | None = None  # the rest of the epoch, once that has begun
        self._newest_iterator: weakref.ref[LoaderIterator[T]] | None = None  # the newest in this epoch, or since a load
        self._loop_has_left = False  # whether the loop that took the last batch has dropped its iterator
        # Evidence that the loop counts its batches, and so never asks for one beyond the last.
        self._loop_counts_batches = self._asked_length = self._by_for_loop = False
        self._observers: list[weakref.WeakMethod[Any]] = []
        self._lookahead, self._loaded_at = Lookahead(), 0
        # Whether `itertools.cycle` reads it; None until an iterator is used outside a `for`.
        self._cycled: bool | None = None

    @property
    def epoch(self) -> int:
        """The number of finished epochs.

        Returns:
            0 during the first epoch, 1 during the second, and so on.

        Example:
            >>> import midrun, torch
            >>> loader = midrun.resumable(torch.utils.data.DataLoader(range(6), batch_size=2))
            >>> batches = list(loader)
            >>> loader.epoch
            1
        """
        return self._epoch + self._is_epoch_complete()

    @property
    def position(self) -> int:
        """The number of batches yielded so far in the current epoch.

        Returns:
            0 between epochs. After a resume in mid-epoch, the number of batches that the saved run had taken.

        Example:
            >>> import midrun, torch
            >>> loader = midrun.resumable(torch.utils.data.DataLoader(range(6), batch_size=2))
            >>> [loader.position for batch in loader], loader.position
            ([1, 2, 3], 0)
        """
        return 0 if self._is_epoch_complete() else self._position

    def __len__(self) -> int:
        self._asked_length = True
        return len(self._loader)

    def __iter__(self) -> Iterator[T]:  # type: ignore[override]
        """Iterate over the rest of the current epoch, or over the next if an earlier iterator took all of this one."""
        iterator = LoaderIterator(self)
        self._loop_has_left, self._newest_iterator = (
            self._loop_has_left or self._newest_iterator is not None,
            weakref.ref(iterator),
        )
        return iterator

    def _next(self, iterator: LoaderIterator[T]) -> T:
        lookahead = self._lookahead
        if iterator.taken_at is not None and self._loaded_at < iterator.taken_at < lookahead.taken:
            raise UnsupportedState(
                "Two iterators are taking batches from one resumable loader in turn, and it has one position. "
                "For the second, as in an evaluation, iterate over the bare DataLoader."
            )
        if iterator.failed:  # as a bare iterator does, it goes on after the batch that raised
            iterator.failed = False
            if not self._producer.skip_failed():
                raise StopIteration
            self._position += 1
        lookahead.thread = threading.get_ident()
        if self._cycled is None and not iterator.is_for_loop:
            self._cycled = iterator.is_cycled()
        while True:
            if self._batches is None:
                if self._as_bare and not self._is_prepared and not self._position:
                    draw_as_bare_loader(self._loader, self._epoch)
                self._batches = self._producer.batches(self._seed, self._epoch)
            try:
                batch = self._next_observed(self._batches) if self._observers else next(self._batches)
                break
            except StopIteration:
                starts_next_epoch = self._loop_counts_batches = self._loop_has_left and bool(self._position)
                self._end_epoch()
                if not starts_next_epoch:
                    raise StopIteration(_ENDED) from None
            except BaseException as error:
                iterator.failed = isinstance(error, Exception) and not isinstance(error, CheckpointError)
                self._interrupt()
                raise
        self._position += 1
        lookahead.iterators += iterator.taken_at is None
        iterator.taken_at = lookahead.taken = lookahead.taken + 1
        self._loop_has_left, self._newest_iterator, self._by_for_loop = (
            False,
            weakref.ref(iterator),
            iterator.is_for_loop,
        )
        return batch

    def _next_observed(self, batches: Iterator[T]) -> T:
        """The next batch, loaded within the contexts that `around_first_batch` has registered."""
        with ExitStack() as stack:
            for context in filter(None, (observer() for observer in self._observers)):
                stack.enter_context(context())
            batch = next(batches)
        self._observers = []
        return batch

    def _end_epoch(self) -> None:
        self._epoch, self._position, self._batches = self._epoch + 1, 0, None
        self._loop_has_left, self._newest_iterator = False, None

    def _abandon_epoch(self) -> None:
        """End the epoch without its remaining batches."""
        self._interrupt()
        self._producer.abandon_epoch()
        self._end_epoch()

    def _has_loop_left(self) -> bool:
        return bool(self._position) and (
            self._loop_has_left or (self._newest_iterator is not None and self._newest_iterator() is None)
        )

    def _loop_is_done_counting(self) -> bool:
        """Whether a loop that counts its batches has dropped its iterator, and so will not ask for the epoch's end."""
        return self._has_loop_left() and (self._loop_counts_batches or (self._asked_length and not self._by_for_loop))

    def _may_rerun_top_of_epoch(self) -> bool:
        return bool(self.position)

    def _is_epoch_complete(self) -> bool:
        """Whether the epoch is over, although nobody has asked for a batch beyond its last."""
        return self._loop_is_done_counting() and self._position == length(self._loader)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate's `prepare` asks this first. It would go on to rebuild the loader without this wrapper."""
        if not self._is_prepared:
            raise UnsupportedState(
                "Accelerate cannot shard a resumable loader. Prepare it first: "
                "loader = midrun.resumable(accelerator.prepare(loader))."
            )
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def state_dict(self) -> dict[str, Any]:
        """The position, along with everything that it depends on.

        midrun's own saving needs no call of this: put the loader itself in the state.

        Returns:
            A dict of plain values and arrays, for `load_state_dict`.

        Raises:
            UnsupportedState: if a resume would give other batches, as when a custom sampler does not repeat itself or
                another thread is taking batches.

        Example:
            >>> import midrun, torch
            >>> loader = midrun.resumable(torch.utils.data.DataLoader(range(6), batch_size=2))
            >>> batch = next(iter(loader))
            >>> loader.state_dict()["position"]
            1
        """
        try:
            self._require_resumable()
        except Unsupported as problem:
            raise UnsupportedState(f"The loader {problem}.") from None
        return self._state() | self._invariants()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to a saved position. Iterators that exist already continue from there too.

        Args:
            state: what `state_dict` returned.

        Raises:
            StateMismatch: if the position would mean other samples in this loader, as with another dataset length, seed
                or kind of sampler.

        Example:
            >>> import midrun, torch
            >>> loader = midrun.resumable(torch.utils.data.DataLoader(range(6), batch_size=2))
            >>> batches = iter(loader)
            >>> first, state, second = next(batches), loader.state_dict(), next(batches)
            >>> loader.load_state_dict(state)
            >>> second, next(batches)
            (tensor([2, 3]), tensor([2, 3]))
        """
        saved = {key: (_DEFAULTS | state).get(key, "nothing") for key in self._invariants()}
        changed = [
            (key, f"saved {saved[key]!r}, now {now!r}")
            for key, now in self._invariants().items()
            if None not in (now, saved[key]) and now != saved[key]
        ]
        if changed:
            raise StateMismatch(f"The saved position does not fit this loader.\n{table(changed)}\n{POSITION_ADVICE}")
        self._interrupt()
        self._seed, self._epoch, self._position = state["seed"], state["epoch"], state["position"]
        self._loop_has_left, self._loop_counts_batches, self._newest_iterator = (
            bool(state.get("left")),
            bool(state.get("counts")),
            None,
        )
        self._asked_length, self._by_for_loop = self._asked_length or self._loop_has_left, False
        self._lookahead.on_load(state.get("ahead"), in_mid_epoch=bool(self._position))
        self._loaded_at = self._lookahead.taken
        self._producer.restore(state)

    def _require_resumable(self) -> None:
        if self._cycled and (self._epoch or length(self._loader) is not None):
            raise Unsupported(
                "is read through itertools.cycle, which repeats its first pass from memory that a resume lacks; "
                "use a generator with `while True: yield from loader`"
            )
        self._lookahead.require_same_thread(in_mid_epoch=bool(self._position) and not self._has_loop_left())
        self._producer.require_resumable(self._seed, self._epoch)

    def _interrupt(self) -> None:
        """Drop the batches in flight. The next batch starts new workers, at the current position."""
        self._batches = None
        self._producer.workers.shut_down()

    def _state(self) -> dict[str, Any]:
        position = {
            "seed": self._seed,
            "epoch": self._epoch,
            "position": self._position,
            "ahead": self._lookahead.first_step,
        }
        return (
            position
            | {"left": self._loop_is_done_counting(), "counts": self._loop_counts_batches}
            | self._producer.state()
        )

    def _invariants(self) -> dict[str, Any]:
        """What must be the same at a load for the saved position to mean the same samples."""
        return self._producer.invariants() | {"shuffle_seed": self._shuffle_seed, "file_order": self._file_order}

    @staticmethod
    def _midrun_node(walker: Walker, loader: "ResumableLoader[Any]", name: str) -> Node:
        parts = walker.children(loader, loader._state().items(), name)
        children: dict[str, Node] = {key: AnyValue(part) for key, part in parts.items()}
        children |= {
            key: invariant(value, FILE_ORDER_ADVICE if key == "file_order" else POSITION_ADVICE)
            for key, value in loader._invariants().items()
        }
        return _LoaderNode(loader, "record", children, lambda state, _: _loaded(loader, state), mode=Mode.LIVE)


class _LoaderNode(Group):
    """A resumable loader, as a part of a state."""

    __slots__ = ()

    is_watched = holds_dataset = adapts = True

    def on_save(self, step: int | None) -> None:
        self.obj._require_resumable()
        for key in _DEFAULTS:
            if not self.children[key].obj:
                del self.children[key]

    def restore(self, matcher: Matcher, saved: Branch, name: str, mode: Mode) -> Build:
        items = {key: Value(default) for key, default in _DEFAULTS.items()} | saved.items
        return matcher.by_name(self, Branch(saved.kind, items), name, mode)

    def watched(self) -> list[tuple[str, Any]]:
        # An iterable dataset's attributes are a part of its position.
        loader = self.obj._loader
        return [("dataset", loader.dataset), ("collate_fn", loader.collate_fn)] * (not self.obj._is_stream)

    def around_first_batch(self, context: Callable[[], AbstractContextManager[None]]) -> None:
        self.obj._observers.append(weakref.WeakMethod(context))

    @property
    def is_in_mid_epoch(self) -> bool:
        return self.obj._may_rerun_top_of_epoch()  # type: ignore[no-any-return]

    def compare_in_full(self) -> list[str]:
        changed = self.obj._producer.compare_in_full() if self.obj._is_stream else ()
        return [f"dataset.{name.partition('.')[2]}" for name in changed]

    def step_listener(self) -> StepListener:
        return self.obj._lookahead.on_step  # type: ignore[no-any-return]

    def on_world_size_change(self, leaf: PerRankLeaf) -> str | None:
        # Ranks often have different seeds. After a change of world size, rank 0's seed can serve all of them, provided
        # that the sampler gives each rank other samples or that there is only one rank.
        can_repartition = self.obj._producer.is_sharded or job.current().size == 1
        if leaf.below == ["shuffle_seed"] and can_repartition:
            self.children["shuffle_seed"] = invariant(None, "")
        return (
            ""
            if leaf.below in (["seed"], ["shuffle_seed"], ["left"], ["counts"], ["ahead"]) and can_repartition
            else None
        )


def _loaded(loader: ResumableLoader[T], state: dict[str, Any]) -> ResumableLoader[T]:
    loader.load_state_dict(state)
    return loader


def _given_rng(loader: DataLoader[Any]) -> torch.Generator | None:
    """The RNG that the user gave to the loader or to one of torch's samplers.

    Other samplers' RNGs do not count: torchdata's makes its own, and a custom sampler's is saved with its attributes.
    """
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    own = getattr(sampler, "generator", None) if type(sampler).__module__.startswith("torch.") else None
    rng = own or loader.generator
    return None if rng is torch.default_generator else rng


def _require_supported(loader: Any) -> None:
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"resumable() takes a torch DataLoader; got {type(loader).__name__}. Put a dataset in a DataLoader first. "
            "A Grain iterator needs no wrapper: put it in the state as it is."
        )
    if isinstance(loader.dataset, IterDataPipe):
        raise UnsupportedState("resumable() cannot shard or seed a DataPipe. Use an IterableDataset.")
    own_iter = type(loader).__iter__
    if own_iter is not DataLoader.__iter__ and not own_iter.__module__.startswith("torchdata.stateful_dataloader"):
        raise UnsupportedState(
            f"{type(loader).__name__} has its own __iter__, which resumable() would bypass. Wrap a plain DataLoader."
        )
    if not getattr(loader, "in_order", True):
        raise UnsupportedState("With in_order=False the order of batches depends on timing. Pass in_order=True.")
