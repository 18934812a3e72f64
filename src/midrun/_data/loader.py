"""What `resumable` returns: the count of passes and batches, over a map-style or an iterable source."""

from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from midrun._cluster import job
from midrun._data.mapped import Mapped
from midrun._data.streamed import Streamed
from midrun._errors import POSITION_ADVICE, StateMismatch, UnsupportedState, table
from midrun._tree.nodes import Group, Mode, Node, Owner, Regrouping
from midrun._tree.walk import Unsupported, Walker, fixed

T = TypeVar("T")


class ResumableLoader(Generic[T]):
    """Attributes that it lacks, such as `dataset`, are the wrapped loader's."""

    def __init__(self, loader: DataLoader[T]) -> None:
        _check(loader)
        self._loader = loader
        self._source = Streamed(loader) if isinstance(loader.dataset, IterableDataset) else Mapped(loader)
        generator = _generator(loader)
        self._shuffle_seed = None if generator is None else generator.initial_seed()
        self._seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))
        self._epoch = self._position = 0
        self._batches: Iterator[T] | None = None  # the rest of the pass, once that is under way

    @property
    def epoch(self) -> int:
        """The number of finished passes."""
        return self._epoch

    @property
    def position(self) -> int:
        """The number of batches given so far in the current pass."""
        return self._position

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[T]:
        """The rest of the current pass."""
        while True:
            if self._batches is None:
                self._batches = self._source.batches(self._seed, self._epoch)
            try:
                batch = next(self._batches)
            except StopIteration:
                self._epoch, self._position, self._batches = self._epoch + 1, 0, None
                return
            except BaseException:
                self._interrupt()
                raise
            self._position += 1
            yield batch

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def state_dict(self) -> dict[str, Any]:
        try:
            self._source.check(self._seed, self._epoch)
        except Unsupported as problem:
            raise UnsupportedState(f"The loader {problem}.") from None
        return self._state() | self._facts()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = {key: state.get(key, "nothing") for key in self._facts()}
        changed = [
            (key, f"saved {saved[key]!r}, now {now!r}")
            for key, now in self._facts().items()
            if None not in (now, saved[key]) and now != saved[key]
        ]
        if changed:
            raise StateMismatch(f"The saved position does not fit this loader.\n{table(changed)}\n{POSITION_ADVICE}")
        self._interrupt()
        self._seed, self._epoch, self._position = state["seed"], state["epoch"], state["position"]
        self._source.restore(state)

    def _interrupt(self) -> None:
        """The next batch starts the pass anew, from its place."""
        self._batches = None
        self._source.workers.dismiss()

    def _state(self) -> dict[str, Any]:
        return {"seed": self._seed, "epoch": self._epoch, "position": self._position} | self._source.state()

    def _facts(self) -> dict[str, Any]:
        """What the place depends on."""
        return self._source.facts() | {"shuffle_seed": self._shuffle_seed}

    @staticmethod
    def _midrun_node(walker: Walker, loader: "ResumableLoader[Any]", name: str) -> Node:
        parts = walker.children(loader, loader._state().items(), name)
        children: dict[str, Node] = {
            key: Owner(part.obj, part, lambda value: value, Mode.OPAQUE, in_place=False) for key, part in parts.items()
        }
        children |= {key: fixed(value, POSITION_ADVICE) for key, value in loader._facts().items()}
        return _LoaderNode(loader, "record", children, lambda state, _: _loaded(loader, state), mode=Mode.LIVE)


class _LoaderNode(Group):
    __slots__ = ()

    def on_save(self, step: int | None) -> None:
        self.obj._source.check(self.obj._seed, self.obj._epoch)

    def regroup(self, leaf: Regrouping) -> str | None:
        # Ranks are often seeded apart. Process 0's seed serves all, where the sampler keeps their samples apart.
        deals_anew = self.obj._source.is_sharded or job.current().size == 1
        if leaf.below == ["shuffle_seed"] and deals_anew:
            self.children["shuffle_seed"] = fixed(None, "")
        return "" if leaf.below in (["seed"], ["shuffle_seed"]) and deals_anew else None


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
