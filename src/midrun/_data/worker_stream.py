"""One worker's share of a pass over an iterable dataset."""

import copy
import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from midrun._data.attributes import Attributes, Changes, differing, holders, is_data
from midrun._data.dry_run import Irreversible, dry_run
from midrun._data.fingerprint import Fingerprint, fingerprint, is_close, matches
from midrun._data.seeding import Loan, derive, seed_globals, show_initial_seed
from midrun._data.workers import Fetcher, only_next

# How a lane gets back to its place, as its trial has shown.
BY_STATE, BY_REPLAY, DESPITE_STATE, NO_WAY = "state", "replay", "lossy", "none"

_TRIAL_BATCHES = 4
# Hugging Face's shuffle leaves its buffer out of the state, which a short trial can miss.
_LOSSY = {"BufferShuffledExamplesIterable"}

# A batch in a list, or no batch; and news for the lane's record, which the main process keeps.
Answer = tuple[list[Any], dict[str, Any]]


class Start(NamedTuple):
    """The first task of a pass."""

    seed: int
    epoch: int
    record: dict[str, Any]
    resumed: bool
    attributes: Changes | None  # as they were at the start of the pass
    now: Changes | None = None  # and at its place, if the training loop can reach the dataset


def new_record() -> dict[str, Any]:
    """`mark` is the dataset's own state, with the epoch and count at which it was taken; `earlier` is the one
    before. `first` and `last` are the fingerprints of those batches."""
    return {"count": 0} | dict.fromkeys(["way", "first", "last", "mark", "earlier", "attributes"])


class Lane(Fetcher):
    """A task is a `Start`, True for the next batch, or False to do nothing."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset, self._collate = loader.dataset, loader.collate_fn
        self._size, self._drop_last, self._persistent = loader.batch_size, loader.drop_last, loader.persistent_workers
        self._mark_every = getattr(loader, "snapshot_every_n_steps", None) or 1
        self._in_worker = bool(loader.num_workers)
        self._loan: AbstractContextManager[None] = nullcontext() if self._in_worker else Loan()
        self._salts: tuple[int, ...] = ()
        self.attributes = Attributes((self.dataset, self._collate))

    def __getitem__(self, task: Start | bool) -> tuple[list[Any], SimpleNamespace]:
        """The news is wrapped, since `pin_memory` goes through containers, and up to torch 2.9 makes tuples lists."""
        if isinstance(task, Start):
            self._answers = self._run(task)
        with self._loan:
            batch, news = next(self._answers, ([], {})) if task else ([], {})
        return batch, SimpleNamespace(**news)

    def _run(self, start: Start) -> Iterator[Answer]:
        if not self._in_worker:
            self._salts = (start.seed,) * 3
        elif not self._salts:
            _unshare_epochs(self.dataset)
            # Drawn, so that generators which `worker_init_fn` seeds alike in all workers stay alike.
            self._salts = (
                random.getrandbits(62),
                int(np.random.randint(2**31)),
                int(torch.randint(2**62, (), device="cpu")),
            )
        record, epoch = start.record, start.epoch
        way, expected = (record["way"], None) if record["way"] else self._trial(epoch)
        reading, found = self._catch_up(start) if start.resumed else (self._open(epoch), {})
        if reading is None:
            yield [], {"changed": True}
            return
        way = found.get("way", way)
        for batch in reading:
            news: dict[str, Any] = {"count": reading.count, "last": fingerprint(batch, brief=True), **found}
            found = {}
            if reading.count == 1:
                first = fingerprint(batch)
                news |= {"first": first, "way": way if expected in (None, first) else NO_WAY}
            # After its end a dataset may show the state of the next pass, or one that gives an empty pass.
            if way == BY_STATE and not reading.ended and reading.count % self._mark_every == 0:
                news["mark"] = reading.mark()
            yield [batch], news
        yield [], {"ended": self.attributes.changes() if self._persistent else None}

    def _open(self, epoch: int, mark: dict[str, Any] | None = None) -> "_Reading":
        return _Reading(self, epoch, mark)

    def _catch_up(self, start: Start) -> tuple["_Reading | None", dict[str, Any]]:
        """The reading, or None if the data is not what it was; and news of how that went.

        A state may be wrong where the trial did not look, as after the first shard. So the last batch is read again,
        from the mark before it, and compared. If that fails, the pass is read from its start. If that fails too, the
        data has changed or the loop steers it from out of sight, and the saved state is all there is to go by.
        """
        record, mark = start.record, start.record["mark"]
        if mark is not None and (mark["epoch"], mark["count"]) == (start.epoch, record["count"]):
            earlier = record.get("earlier")
            if earlier is None or earlier["epoch"] < start.epoch:  # the trial has tested a pass's first mark
                return self._from(start, mark), {}
            mark = earlier
        if record.get("last") is None:  # at the start of a pass, or in format 1
            return self._from(start, mark), {}
        if mark is None:
            reading = self._from(start, None)
            return reading, {} if reading is None or reading.confirms(record["last"]) else {"unconfirmed": True}
        before, initial = self.attributes.now(), self._state()
        for origin, news in ((mark, {}), (None, {"way": DESPITE_STATE, "mark": None, "earlier": None})):
            if (reading := self._from(start, origin)) and reading.confirms(record["last"]):
                return reading, news
            before.put_back()
            if initial is not None:
                self.dataset.load_state_dict(initial)
        return self._from(start, record["mark"]), {"unconfirmed": True}

    def _from(self, start: Start, mark: dict[str, Any] | None) -> "_Reading | None":
        if mark is not None and mark["epoch"] < start.epoch:
            # What a dataset carries into the next pass, it does as the last one ends.
            for _ in self._open(mark["epoch"], mark):
                pass
            mark = None
        reading = self._read_up_to(start, mark, start.attributes)
        if reading is None or start.attributes is None or start.now is None or not start.record["count"]:
            return reading
        # What is left is the training loop's doing: to the dataset, or to something that they share.
        if mark is None:
            reading.is_steered = bool(differing(start.now, self.attributes.changes()))
            self.attributes.settle(start.now)
        elif foreign := self._untouched(start.attributes, start.now):
            next(reading, None)  # a generator function changes nothing before this
            foreign &= self._untouched(start.attributes, start.now)
            kept = {name: change for name, change in start.attributes.items() if name not in foreign}
            kept |= {name: start.now[name] for name in foreign & start.now.keys()}
            if reading := self._read_up_to(start, start.record["mark"] if foreign else mark, kept):
                reading.is_steered = bool(foreign)
        return reading

    def _state(self) -> Any:
        with suppress(Exception):  # some have no state until they are iterated over
            return copy.deepcopy(self.dataset.state_dict()) if _is_stateful(self.dataset) else None
        return None

    def _untouched(self, then: Changes, now: Changes) -> set[str]:
        return differing(then, now) - differing(then, self.attributes.changes())

    def _read_up_to(self, start: Start, mark: dict[str, Any] | None, attributes: Changes | None) -> "_Reading | None":
        if attributes is not None:
            self.attributes.restore(attributes)
        reading, count = self._open(start.epoch, mark), start.record["count"]
        for batch in itertools.islice(reading, count - reading.count):
            if reading.count == 1 and not matches(batch, start.record["first"]):
                return None
            reading.last = batch
        return reading if reading.count == count else None

    def _trial(self, epoch: int) -> tuple[str, Fingerprint | None]:
        """Try resumes within the first few batches, and undo that. Returns the way, and the first batch to expect."""
        try:
            with dry_run(self.dataset, self._collate) as rewind:
                return self._try_resumes(epoch, rewind)
        except Irreversible as stopped:
            return BY_STATE if _is_stateful(self.dataset) else NO_WAY if stopped.consumes else BY_REPLAY, None

    def _try_resumes(self, epoch: int, rewind: Callable[[], None]) -> tuple[str, Fingerprint | None]:
        before, initial = self.attributes.now(), self._state()

        def resumes(mark: dict[str, Any]) -> bool:
            rewind()
            with suppress(Exception):  # some cannot load their own state
                rest, _ = self._sample(self._open(epoch, mark))
                return rest == prints[mark["count"] :] and self._next_pass(epoch) == following
            return False

        try:
            prints, marks = self._sample(self._open(epoch))
            following = self._next_pass(epoch) if marks else None
            lossy = any(type(holder).__name__ in _LOSSY for holder in holders(self.dataset).values())
            exact = not lossy and is_data(marks) and all(map(resumes, marks))
        finally:
            if initial is not None:  # for state that is out of sight, as in a library's compiled code
                self.dataset.load_state_dict(initial)
        if marks:
            return BY_STATE if exact else DESPITE_STATE, next(iter(prints), None)
        # A checkpoint has the attributes, but no cursor that is kept in a closure or a global.
        before.put_back()
        repeats = self._sample(self._open(epoch))[0][:1] == prints[:1]
        return BY_REPLAY if repeats else NO_WAY, next(iter(prints), None)

    def _next_pass(self, epoch: int) -> Fingerprint | None:
        """Its first batch. A dataset that is not told the epoch may apply a loaded state to every later pass."""
        return None if hasattr(self.dataset, "set_epoch") else fingerprint(next(self._open(epoch + 1), None))

    def _sample(self, reading: "_Reading") -> tuple[list[Fingerprint], list[dict[str, Any]]]:
        """The first batches, and the marks between them."""
        prints, marks = [], []
        for batch in reading:
            prints.append(fingerprint(batch))
            if not reading.owners or reading.ended or reading.count == _TRIAL_BATCHES:
                break
            marks.append(reading.mark())
        return prints, marks


class _Reading:
    """The collated batches of one pass, from its start or from a mark."""

    def __init__(self, lane: Lane, epoch: int, mark: dict[str, Any] | None) -> None:
        self._lane, self._epoch, dataset = lane, epoch, lane.dataset
        self.count, self.ended = 0 if mark is None else mark["count"], False
        self.last: Any = None  # the batch that `_read_up_to` has ended on
        self.is_steered = False  # by the training loop, so that its last batch may come out otherwise
        states = {} if mark is None else copy.deepcopy(mark["states"])
        self._seed("open")
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        if "dataset" in states:
            dataset.load_state_dict(states["dataset"])
        self._samples: Any = iter(dataset)
        if "iterator" in states:
            self._samples.load_state_dict(states["iterator"])
        candidates = {"dataset": dataset} | ({} if self._samples is dataset else {"iterator": self._samples})
        self.owners = {role: owner for role, owner in candidates.items() if _is_stateful(owner)}

    def __iter__(self) -> "_Reading":
        return self

    def __next__(self) -> Any:
        lane, size = self._lane, self._lane._size or 1
        self._seed(self.count)
        samples = [] if self.ended else list(itertools.islice(only_next(self._samples), size))
        self.ended = len(samples) < size
        if not samples or (self.ended and lane._drop_last):
            raise StopIteration
        self.count += 1
        return lane._collate(samples if lane._size else samples[0])

    def confirms(self, last: Fingerprint) -> bool:
        batch, self.last = self.last, None
        return self.is_steered or is_close(fingerprint(batch, brief=True), last)

    def mark(self) -> dict[str, Any]:
        states = {role: copy.deepcopy(owner.state_dict()) for role, owner in self.owners.items()}
        return {"epoch": self._epoch, "count": self.count, "states": states}

    def _seed(self, place: object) -> None:
        seed_globals(*(derive(salt, self._epoch, place) for salt in self._lane._salts))
        if self._lane._in_worker:
            # Workers derive a common order from it.
            show_initial_seed(get_worker_info().seed)  # type: ignore[union-attr]


def _is_stateful(obj: Any) -> bool:
    return callable(getattr(obj, "state_dict", None)) and callable(getattr(obj, "load_state_dict", None))


def _unshare_epochs(dataset: Any) -> None:
    """Hugging Face keeps the epoch in shared memory, where one worker's trial or catching up would change another's."""
    for holder in holders(dataset).values():
        if isinstance(epoch := getattr(holder, "_epoch", None), torch.Tensor) and epoch.is_shared():
            epoch.data = epoch.clone()
