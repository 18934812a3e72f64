"""One worker's stream of batches from an iterable dataset. With no workers, the main process has the only stream.

At the start of a run, the stream tests in a dry run how it could be resumed, and picks a resume strategy. From then on
it seeds the global RNGs for each batch, and reports its progress along with that batch. After a load it catches up: it
restores the dataset's state if there is a usable one, and reads on from there to the saved position.

The test covers only the first few batches, and samples are compared only at the first and the last batch. A change to
the data between those two goes unnoticed.
"""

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

from midrun._data import compat
from midrun._data.attributes import Attributes, Changes, differing, is_plain_data
from midrun._data.dry_run import Irreversible, changes_a_model, dry_run
from midrun._data.fingerprint import Fingerprint, fingerprint, is_close, matches
from midrun._data.reachable import holders
from midrun._data.seeding import ForkedRNGs, derive_seed, seed_global_rngs
from midrun._data.workers import Fetcher, only_next

# The resume strategies, by which a stream gets back to its position. These strings are saved.
BY_STATE = "state"  # load the dataset's `state_dict`
BY_REPLAY = "replay"  # it has none, so read the epoch again from its start
REPLAY_DESPITE_STATE = "lossy"  # the same, because its `state_dict` does not bring back the same batches
BETWEEN_EPOCHS = "epoch"  # reading changes the model, so nothing may be read a second time
UNRESUMABLE = "none"  # nothing works

_TEST_BATCHES = 4

# "states" has the `state_dict` of the dataset or its iterator; "epoch" and "count" say when that was taken.
WorkerState = dict[str, Any]
# A list of one batch or none, and updates to the worker's progress. Three other keys are messages for the main process:
# "changed" (the data is not what it was), "unconfirmed" (the last batch came out differently) and "ended".
Answer = tuple[list[Any], dict[str, Any]]


class EpochStart(NamedTuple):
    """The first task of an epoch, or the first after a load."""

    seed: int
    epoch: int
    progress: dict[str, Any]
    resumed: bool
    attributes_at_start: Changes | None  # the dataset's, at the start of the epoch
    attributes_now: Changes | None  # and at its position. None in a worker, whose dataset the loop cannot reach


def new_progress() -> dict[str, Any]:
    """The progress of a worker that has read nothing. Its keys are saved.

    - "count": the batches that it has given in this epoch.
    - "way": its resume strategy, once that is known.
    - "first", "last": the fingerprints of its first and its latest batch in this epoch.
    - "mark", "earlier": its latest `WorkerState`, and the one before.
    - "attributes": for a persistent worker, its dataset's attributes at the end of the last epoch.
    """
    return {"count": 0} | dict.fromkeys(["way", "first", "last", "mark", "earlier", "attributes"])


class WorkerStream(Fetcher):
    """A task is an `EpochStart`, True for the next batch, or False to do nothing."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset, self._collate = loader.dataset, loader.collate_fn
        self._batch_size, self._drop_last, self._persistent = (
            loader.batch_size,
            loader.drop_last,
            loader.persistent_workers,
        )
        self._state_every = getattr(loader, "snapshot_every_n_steps", None) or 1
        self._in_worker = bool(loader.num_workers)
        self._forked_rngs: AbstractContextManager[None] = nullcontext() if self._in_worker else ForkedRNGs()
        self._base_seeds: tuple[int, ...] = ()
        self.attributes = Attributes((self.dataset, self._collate))

    def __getitem__(self, task: EpochStart | bool) -> tuple[list[Any], SimpleNamespace]:
        """The updates come in an object, since `pin_memory` would convert the containers and tensors in a dict."""
        if isinstance(task, EpochStart):
            self._answers = self._run(task)
        with self._forked_rngs:
            batch, updates = next(self._answers, ([], {})) if task else ([], {})
        return batch, SimpleNamespace(**updates)

    def _run(self, start: EpochStart) -> Iterator[Answer]:
        if not self._in_worker:
            self._base_seeds = (start.seed,) * 3
        elif not self._base_seeds:
            # Otherwise one worker's resume test, or its catching up, would change the epoch of the others.
            for holder in holders(self.dataset).values():
                compat.unshare_epoch(holder)
            # These are drawn from the global RNGs. If `worker_init_fn` seeds one of those alike in all workers, it then
            # stays alike.
            self._base_seeds = (
                random.getrandbits(62),
                int(np.random.randint(2**31)),
                int(torch.randint(2**62, (), device="cpu")),
            )
        progress, epoch = start.progress, start.epoch
        strategy, expected = (progress["way"], None) if progress["way"] else self._test_resume(epoch)
        reader, findings = self._catch_up(start) if start.resumed else (self._open(epoch), {})
        if reader is None:
            yield [], {"changed": True}
            return
        strategy = findings.get("way", strategy)
        for batch in reader:
            updates: dict[str, Any] = {"count": reader.count, "last": fingerprint(batch, brief=True), **findings}
            findings = {}
            if reader.count == 1:
                first = fingerprint(batch)
                updates |= {"first": first, "way": strategy if expected in (None, first) else UNRESUMABLE}
            # Take no state after the end: it may be that of the next epoch, or one that gives an empty epoch.
            if strategy == BY_STATE and not reader.ended and reader.count % self._state_every == 0:
                updates["mark"] = reader.worker_state()
            yield [batch], updates
        yield [], {"ended": self.attributes.changes() if self._persistent else None}

    def _open(self, epoch: int, state: WorkerState | None = None) -> "_EpochReader":
        return _EpochReader(self, epoch, state)

    def _catch_up(self, start: EpochStart) -> tuple["_EpochReader | None", dict[str, Any]]:
        """A reader at the saved position, or None if the data has changed; and updates that say how it went.

        A `state_dict` may be wrong where the resume test did not look, such as after the first shard. So this starts
        from the state before the last batch, reads that batch again, and compares it. If it differs, the epoch is read
        from its start. If it differs then too, either the data has changed or the training loop influences the dataset
        in a way that cannot be seen. The latest saved state is then all there is to go by.
        """
        progress, state = start.progress, start.progress["mark"]
        if state is not None and (state["epoch"], state["count"]) == (start.epoch, progress["count"]):
            earlier = progress.get("earlier")
            if earlier is None or earlier["epoch"] < start.epoch:  # the resume test has covered an epoch's first state
                return self._resume_from(start, state), {}
            state = earlier
        if progress.get("last") is None:  # at the start of an epoch, or in a checkpoint of the first release
            return self._resume_from(start, state), {}
        if state is None:
            reader = self._resume_from(start, None)
            return reader, {} if reader is None or reader.confirms(progress["last"]) else {"unconfirmed": True}
        before, initial = self.attributes.now(), self._dataset_state()
        for origin, updates in ((state, {}), (None, {"way": REPLAY_DESPITE_STATE, "mark": None, "earlier": None})):
            if (reader := self._resume_from(start, origin)) and reader.confirms(progress["last"]):
                return reader, updates
            before.put_back()
            if initial is not None:
                self.dataset.load_state_dict(initial)
        return self._resume_from(start, progress["mark"]), {"unconfirmed": True}

    def _resume_from(self, start: EpochStart, state: WorkerState | None) -> "_EpochReader | None":
        """Read from `state`, or from the start of the epoch, up to the saved position. None if the data has changed."""
        if state is not None and state["epoch"] < start.epoch:
            # Read the earlier epoch to its end, which is when a dataset prepares for the next one.
            for _ in self._open(state["epoch"], state):
                pass
            state = None
        reader = self._read_up_to(start, state, start.attributes_at_start)
        if (
            reader is None
            or start.attributes_at_start is None
            or start.attributes_now is None
            or not start.progress["count"]
        ):
            return reader
        # Attributes that reading did not reproduce were changed by the training loop, so take their saved values.
        if state is None:
            reader.is_changed_by_loop = bool(differing(start.attributes_now, self.attributes.changes()))
            self.attributes.restore_differences(start.attributes_now)
        elif set_by_loop := self._not_reproduced(start.attributes_at_start, start.attributes_now):
            next(reader, None)  # an `__iter__` that uses `yield` changes nothing before its first item
            set_by_loop &= self._not_reproduced(start.attributes_at_start, start.attributes_now)
            kept = {name: change for name, change in start.attributes_at_start.items() if name not in set_by_loop}
            kept |= {name: start.attributes_now[name] for name in set_by_loop & start.attributes_now.keys()}
            if reader := self._read_up_to(start, start.progress["mark"] if set_by_loop else state, kept):
                reader.is_changed_by_loop = bool(set_by_loop)
        return reader

    def _dataset_state(self) -> Any:
        with suppress(Exception):  # some have no state until they are iterated over
            return copy.deepcopy(self.dataset.state_dict()) if _is_stateful(self.dataset) else None
        return None

    def _not_reproduced(self, then: Changes, now: Changes) -> set[str]:
        """The attributes that differ between `then` and `now`, but here still have their values of `then`."""
        return differing(then, now) - differing(then, self.attributes.changes())

    def _read_up_to(
        self, start: EpochStart, state: WorkerState | None, attributes: Changes | None
    ) -> "_EpochReader | None":
        if attributes is not None:
            self.attributes.restore(attributes)
        reader, count = self._open(start.epoch, state), start.progress["count"]
        for batch in itertools.islice(reader, count - reader.count):
            if reader.count == 1 and not matches(batch, start.progress["first"]):
                return None
            reader.last = batch
        return reader if reader.count == count else None

    def _test_resume(self, epoch: int) -> tuple[str, Fingerprint | None]:
        """Try resumes within the first batches, in a dry run. Returns the strategy, and the first batch to expect."""
        try:
            with dry_run(self.dataset, self._collate) as rewind:
                if not self._in_worker and changes_a_model(
                    lambda: next(self._open(epoch), None), self.dataset, self._collate
                ):
                    return BETWEEN_EPOCHS, None
                rewind()
                return self._try_resumes(epoch, rewind)
        except Irreversible as stopped:
            return BY_STATE if _is_stateful(self.dataset) else UNRESUMABLE if stopped.consumes else BY_REPLAY, None

    def _try_resumes(self, epoch: int, rewind: Callable[[], None]) -> tuple[str, Fingerprint | None]:
        before, initial = self.attributes.now(), self._dataset_state()

        def resumes(state: WorkerState) -> bool:
            rewind()
            with suppress(Exception):  # some cannot load their own state
                rest, _ = self._read_first_batches(self._open(epoch, state))
                return rest == fingerprints[state["count"] :] and self._first_of_next_epoch(epoch) == following
            return False

        try:
            fingerprints, states = self._read_first_batches(self._open(epoch))
            following = self._first_of_next_epoch(epoch) if states else None
            # A short test can miss a shuffle buffer that the state leaves out, so look for the known one.
            lossy = any(map(compat.has_unsaved_buffer, holders(self.dataset).values()))
            exact = not lossy and is_plain_data(states) and all(map(resumes, states))
        finally:
            if initial is not None:  # for state that is out of sight, as in a library's compiled code
                self.dataset.load_state_dict(initial)
        if states:
            return BY_STATE if exact else REPLAY_DESPITE_STATE, next(iter(fingerprints), None)
        # Roll back only what a checkpoint could: the attributes, but no cursor in a closure or a global.
        before.put_back()
        repeats = self._read_first_batches(self._open(epoch))[0][:1] == fingerprints[:1]
        return BY_REPLAY if repeats else UNRESUMABLE, next(iter(fingerprints), None)

    def _first_of_next_epoch(self, epoch: int) -> Fingerprint | None:
        """A dataset that is not told the epoch may apply a loaded state to every later epoch. This batch shows that."""
        return None if hasattr(self.dataset, "set_epoch") else fingerprint(next(self._open(epoch + 1), None))

    def _read_first_batches(self, reader: "_EpochReader") -> tuple[list[Fingerprint], list[WorkerState]]:
        """The fingerprints of the first batches, and the worker states between them."""
        fingerprints, states = [], []
        for batch in reader:
            fingerprints.append(fingerprint(batch))
            if not reader.stateful or reader.ended or reader.count == _TEST_BATCHES:
                break
            states.append(reader.worker_state())
        return fingerprints, states


class _EpochReader:
    """The collated batches of one epoch, from its start or from a worker state."""

    def __init__(self, stream: WorkerStream, epoch: int, state: WorkerState | None) -> None:
        self._stream, self._epoch, dataset = stream, epoch, stream.dataset
        self.count, self.ended = 0 if state is None else state["count"], False
        self.last: Any = None  # the batch that `_read_up_to` has ended on
        self.is_changed_by_loop = False  # if so, its last batch may rightly come out differently
        states = {} if state is None else copy.deepcopy(state["states"])
        self._seed("open")
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        if "dataset" in states:
            dataset.load_state_dict(states["dataset"])
        self._samples: Any = iter(dataset)
        if "iterator" in states:
            self._samples.load_state_dict(states["iterator"])
        candidates = {"dataset": dataset} | ({} if self._samples is dataset else {"iterator": self._samples})
        self.stateful = {role: obj for role, obj in candidates.items() if _is_stateful(obj)}

    def __iter__(self) -> "_EpochReader":
        return self

    def __next__(self) -> Any:
        stream, size = self._stream, self._stream._batch_size or 1
        self._seed(self.count)
        samples = [] if self.ended else list(itertools.islice(only_next(self._samples), size))
        self.ended = len(samples) < size
        if not samples or (self.ended and stream._drop_last):
            raise StopIteration
        self.count += 1
        return stream._collate(samples if stream._batch_size else samples[0])

    def confirms(self, last: Fingerprint) -> bool:
        """Whether the last batch that was read again has the saved fingerprint."""
        batch, self.last = self.last, None
        return self.is_changed_by_loop or is_close(fingerprint(batch, brief=True), last)

    def worker_state(self) -> WorkerState:
        states = {role: copy.deepcopy(obj.state_dict()) for role, obj in self.stateful.items()}
        return {"epoch": self._epoch, "count": self.count, "states": states}

    def _seed(self, position: object) -> None:
        seed_global_rngs(*(derive_seed(base_seed, self._epoch, position) for base_seed in self._stream._base_seeds))
        if self._stream._in_worker:
            # Datasets derive an order that all workers share from `torch.initial_seed()`, so keep torch's value.
            compat.set_initial_seed(get_worker_info().seed)  # type: ignore[union-attr]


def _is_stateful(obj: Any) -> bool:
    return callable(getattr(obj, "state_dict", None)) and callable(getattr(obj, "load_state_dict", None))
