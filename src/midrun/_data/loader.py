"""What `resumable` returns: the count of passes and batches, over a map-style or an iterable source."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from midrun._data.iterator import LoaderIterator
from midrun._data.lookahead import Lookahead
from midrun._data.mapped import Mapped
from midrun._data.streamed import Streamed, length
from midrun._distributed import job
from midrun._errors import POSITION_ADVICE, CheckpointError, StateMismatch, UnsupportedState, table
from midrun._introspect.listing import FILE_ORDER_ADVICE, file_order
from midrun._io.tree import Branch, Value
from midrun._state.match import Matcher
from midrun._state.nodes import AnyValue, Build, Group, Mode, Node, PerRankLeaf, StepListener
from midrun._state.walk import Unsupported, Walker, invariant

T = TypeVar("T")

_OPTIONAL = {"left": False, "counts": False, "file_order": None, "ahead": None}  # saved only if they are something else
_ENDED = "The epoch is over. After a resume, it has len(loader) - loader.position batches left, which may be none."


class ResumableLoader(Generic[T]):
    """Attributes that it lacks, such as `dataset`, are the wrapped loader's."""

    def __init__(self, loader: DataLoader[T]) -> None:
        _check(loader)
        self._loader = loader
        self._source = Streamed(loader) if isinstance(loader.dataset, IterableDataset) else Mapped(loader)
        generator = _generator(loader)
        self._shuffle_seed = None if generator is None else generator.initial_seed()
        self._seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))
        self._file_order = file_order(loader.dataset, self._source.facts()["dataset_length"])
        self._epoch = self._position = 0
        self._batches: Iterator[T] | None = None  # the rest of the pass, once that is under way
        self._iterator: weakref.ref[LoaderIterator[T]] | None = None  # the newest since the pass began or was loaded
        self._left = False  # whether the loop that took the last batch has let go of its iterator
        # Evidence that the loop counts its batches, and so never asks for one beyond the last: see `_was_counted_off`.
        self._counts = self._asked_length = self._by_for_loop = False
        self._observers: list[weakref.WeakMethod[Any]] = []
        self._lookahead, self._loaded_at = Lookahead(), 0
        self._cycled: bool | None = None  # judged by the first iterator that is not a for loop's

    @property
    def epoch(self) -> int:
        """The number of finished passes."""
        return self._epoch + self._is_used_up()

    @property
    def position(self) -> int:
        """The number of batches given so far in the current pass."""
        return 0 if self._is_used_up() else self._position

    def __len__(self) -> int:
        self._asked_length = True
        return len(self._loader)

    def __iter__(self) -> Iterator[T]:
        """The rest of the current pass; or the next, if an earlier iterator has taken all of this one."""
        iterator = LoaderIterator(self)
        self._left, self._iterator = self._left or self._iterator is not None, weakref.ref(iterator)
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
            if not self._source.skip_failed():
                raise StopIteration
            self._position += 1
        lookahead.thread = threading.get_ident()
        if self._cycled is None and not iterator.is_for_loop:
            self._cycled = iterator.is_cycled()
        while True:
            if self._batches is None:
                self._batches = self._source.batches(self._seed, self._epoch)
            try:
                batch = self._observed(self._batches) if self._observers else next(self._batches)
                break
            except StopIteration:
                goes_on = self._counts = self._left and bool(self._position)
                self._end_pass()
                if not goes_on:
                    raise StopIteration(_ENDED) from None
            except BaseException as error:
                iterator.failed = isinstance(error, Exception) and not isinstance(error, CheckpointError)
                self._interrupt()
                raise
        self._position += 1
        lookahead.iterators += iterator.taken_at is None
        iterator.taken_at = lookahead.taken = lookahead.taken + 1
        self._left, self._iterator, self._by_for_loop = False, weakref.ref(iterator), iterator.is_for_loop
        return batch

    def _observed(self, batches: Iterator[T]) -> T:
        with ExitStack() as stack:
            for context in filter(None, (observer() for observer in self._observers)):
                stack.enter_context(context())
            batch = next(batches)
        self._observers = []
        return batch

    def _end_pass(self) -> None:
        self._epoch, self._position, self._batches = self._epoch + 1, 0, None
        self._left, self._iterator = False, None

    def _cut_short(self) -> None:
        """End the pass without its remaining batches."""
        self._interrupt()
        self._source.cut_short()
        self._end_pass()

    def _is_left(self) -> bool:
        return bool(self._position) and (self._left or (self._iterator is not None and self._iterator() is None))

    def _was_counted_off(self) -> bool:
        """Whether the loop that has let go of its iterator is done with the pass, should that have no batch left.

        Otherwise it was stopped on the last batch, and a resume owes it the end of that pass.
        """
        return self._is_left() and (self._counts or (self._asked_length and not self._by_for_loop))

    def _is_used_up(self) -> bool:
        """Whether the pass is over though nobody has asked for a batch beyond its last."""
        return self._was_counted_off() and self._position == length(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def state_dict(self) -> dict[str, Any]:
        try:
            self._check()
        except Unsupported as problem:
            raise UnsupportedState(f"The loader {problem}.") from None
        return self._state() | self._facts()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = {key: (_OPTIONAL | state).get(key, "nothing") for key in self._facts()}
        changed = [
            (key, f"saved {saved[key]!r}, now {now!r}")
            for key, now in self._facts().items()
            if None not in (now, saved[key]) and now != saved[key]
        ]
        if changed:
            raise StateMismatch(f"The saved position does not fit this loader.\n{table(changed)}\n{POSITION_ADVICE}")
        self._interrupt()
        self._seed, self._epoch, self._position = state["seed"], state["epoch"], state["position"]
        self._left, self._counts, self._iterator = bool(state.get("left")), bool(state.get("counts")), None
        self._asked_length, self._by_for_loop = self._asked_length or self._left, False
        self._lookahead.on_load(state.get("ahead"), in_epoch=bool(self._position))
        self._loaded_at = self._lookahead.taken
        self._source.restore(state)

    def _check(self) -> None:
        if self._cycled and (self._epoch or length(self._loader) is not None):
            raise Unsupported(
                "is read through itertools.cycle, which repeats its first pass from memory that a resume lacks; "
                "use a generator with `while True: yield from loader`"
            )
        self._lookahead.check_thread(in_epoch=bool(self._position) and not self._is_left())
        self._source.check(self._seed, self._epoch)

    def _interrupt(self) -> None:
        """The next batch starts the pass anew, from its place."""
        self._batches = None
        self._source.workers.dismiss()

    def _state(self) -> dict[str, Any]:
        place = {
            "seed": self._seed,
            "epoch": self._epoch,
            "position": self._position,
            "ahead": self._lookahead.first_step,
        }
        return place | {"left": self._was_counted_off(), "counts": self._counts} | self._source.state()

    def _facts(self) -> dict[str, Any]:
        """What the place depends on."""
        return self._source.facts() | {"shuffle_seed": self._shuffle_seed, "file_order": self._file_order}

    @staticmethod
    def _midrun_node(walker: Walker, loader: "ResumableLoader[Any]", name: str) -> Node:
        parts = walker.children(loader, loader._state().items(), name)
        children: dict[str, Node] = {key: AnyValue(part) for key, part in parts.items()}
        children |= {
            key: invariant(value, FILE_ORDER_ADVICE if key == "file_order" else POSITION_ADVICE)
            for key, value in loader._facts().items()
        }
        return _LoaderNode(loader, "record", children, lambda state, _: _loaded(loader, state), mode=Mode.LIVE)


class _LoaderNode(Group):
    __slots__ = ()

    is_watched = holds_dataset = adapts = True

    def on_save(self, step: int | None) -> None:
        self.obj._check()
        for key in _OPTIONAL:
            if not self.children[key].obj:
                del self.children[key]

    def restore(self, matcher: Matcher, saved: Branch, name: str, mode: Mode) -> Build:
        items = {key: Value(default) for key, default in _OPTIONAL.items()} | saved.items
        return matcher.by_name(self, Branch(saved.kind, items), name, mode)

    def watched(self) -> list[tuple[str, Any]]:
        # An iterable dataset's attributes are a part of its position.
        loader = self.obj._loader
        mapped = isinstance(self.obj._source, Mapped)
        return [("dataset", loader.dataset), ("collate_fn", loader.collate_fn)] if mapped else []

    def around_first_batch(self, context: Callable[[], AbstractContextManager[None]]) -> None:
        self.obj._observers.append(weakref.WeakMethod(context))

    @property
    def is_in_mid_epoch(self) -> bool:
        return bool(self.obj.position)

    def compare_in_full(self) -> list[str]:
        source = self.obj._source
        return (
            [f"dataset.{name.partition('.')[2]}" for name in source.compare_in_full()]
            if type(source) is Streamed
            else []
        )

    def step_listener(self) -> StepListener:
        return self.obj._lookahead.on_step  # type: ignore[no-any-return]

    def on_world_size_change(self, leaf: PerRankLeaf) -> str | None:
        # Ranks are often seeded apart. Process 0's seed serves all, where the sampler keeps their samples apart.
        deals_anew = self.obj._source.is_sharded or job.current().size == 1
        if leaf.below == ["shuffle_seed"] and deals_anew:
            self.children["shuffle_seed"] = invariant(None, "")
        return (
            "" if leaf.below in (["seed"], ["shuffle_seed"], ["left"], ["counts"], ["ahead"]) and deals_anew else None
        )


def _loaded(loader: ResumableLoader[T], state: dict[str, Any]) -> ResumableLoader[T]:
    loader.load_state_dict(state)
    return loader


def _generator(loader: DataLoader[Any]) -> torch.Generator | None:
    """The one that the user gave. torchdata's sampler makes its own, and a custom sampler's is its own business."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    own = getattr(sampler, "generator", None) if type(sampler).__module__.startswith("torch.") else None
    generator = own or loader.generator
    return None if generator is torch.default_generator else generator


def _check(loader: Any) -> None:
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
