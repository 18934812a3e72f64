"""The batches of an iterable dataset: the main process's side.

Each worker reads its own stream from its own copy of the dataset (see `worker_stream.py`), and the workers take turns
to supply a batch. With each batch a worker sends updates to its progress, which the main process applies only as it
yields that batch. So prefetched batches never count. The position is every worker's progress, and whose turn is next.

How a dataset divides itself among workers and processes cannot be seen, so a resume needs the same numbers of both, and
the same batch size.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from midrun._data import compat, worker_stream
from midrun._data.attributes import Changes, differing, is_plain_data
from midrun._data.workers import Workers
from midrun._distributed import job
from midrun._errors import POSITION_ADVICE, StateMismatch, warn
from midrun._introspect.contents import Contents
from midrun._state.walk import Unsupported


class IterableProducer:
    """Produces the batches of a `ResumableLoader`. Its methods are described in `MapStyleProducer`."""

    is_sharded = False

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader, fetcher = loader, worker_stream.WorkerStream(loader)
        self.workers, self._attributes = Workers(loader, fetcher), fetcher.attributes.cover_rest()
        self._progress = [worker_stream.new_progress() for _ in range(loader.num_workers or 1)]
        self._next_worker = 0
        self._at_epoch_start: Changes | None = None  # the attributes of this process's dataset; None between epochs
        self._is_caught_up = True  # whether the workers' datasets are at the positions in `_progress`
        self._has_warned_of_objects = False
        self._warned, self._length = False, length(loader.dataset)

    def invariants(self) -> dict[str, Any]:
        loader, dataset = self._loader, self._loader.dataset
        shards = getattr(dataset, "num_shards", None)
        return {
            "dataset_length": self._length,
            "shards": shards if isinstance(shards, int) else None,
            "node": compat.node_split(dataset),
            "batch_size": loader.batch_size or 1,
            "workers": loader.num_workers,
            "persistent_workers": loader.persistent_workers,
            "processes": job.current().size,
        }

    def state(self) -> dict[str, Any]:
        attributes = {"start": self._at_epoch_start, "now": self._attributes.changes(), "deep": self._attributes.deep}
        return {
            "turn": self._next_worker,
            "lanes": [dict(progress) for progress in self._progress],
            "attributes": attributes,
        }

    def state_later(self) -> Callable[[], dict[str, Any]]:
        state = self.state()
        return lambda: state

    def skip(self, batches: int) -> bool:
        return False

    def restore(self, state: dict[str, Any]) -> None:
        self._next_worker, self._progress, self._is_caught_up = state["turn"], copy.deepcopy(state["lanes"]), False
        self._attributes.deep = state["attributes"].get("deep", False)
        self._attributes.restore(state["attributes"]["now"])
        self._at_epoch_start = state["attributes"]["start"]

    def require_resumable(self, seed: int, epoch: int) -> None:
        strategies, name = {progress["way"] for progress in self._progress}, type(self._loader.dataset).__name__
        if worker_stream.UNRESUMABLE in strategies:
            raise Unsupported(
                f"has the dataset {name}, whose first batch came out differently when it was read twice, or comes from "
                "an iterator or queue that can be read only once; let it start over in __iter__, keep its state in "
                "attributes, and draw from the global generators or from one kept in an attribute"
            )
        if worker_stream.BETWEEN_EPOCHS in strategies and self._at_epoch_start is not None:
            raise Unsupported(
                f"has the dataset {name}, which changes the model as it is read, as a rollout does, so a resume could "
                "not read it again up to its place; save only between epochs"
            )
        if worker_stream.REPLAY_DESPITE_STATE in strategies and not self._warned:
            self._warned = True
            warn(
                f"the state_dict of {name} does not bring back the same batches (as with a shuffle buffer that it "
                "leaves out), outlasts its pass, or holds more than plain values and arrays. A resume is exact, but "
                "reads the pass again up to its place."
            )

    def _warn_of_new_objects(self, before: dict[str, Contents]) -> None:
        """Of those that the loop has just added, as to a replay buffer. What reading adds is a cache."""
        for name, each in before.items():
            if not self._has_warned_of_objects and not each.is_same() and not is_plain_data(each.obj):
                self._has_warned_of_objects = True
                warn(
                    f"the loop changes the stream's {name.partition('.')[2]}, whose items cannot be saved with its "
                    "position, so a resume may give other batches. Make them tuples, named tuples or dicts of plain "
                    "values and arrays."
                )

    def compare_in_full(self) -> list[str]:
        return self._attributes.compare_in_full()

    def skip_failed(self) -> bool:
        """Always False, since an error ends the dataset's iterator."""
        return False

    def abandon_epoch(self) -> None:
        for progress in self._progress:
            progress.update(count=0, first=None, mark=None, earlier=None, last=None)
        self._next_worker, self._at_epoch_start, self._is_caught_up = 0, None, False

    def batches(self, seed: int, epoch: int) -> Iterator[Any]:
        now, in_workers = self._attributes.changes(), bool(self.workers.count)
        if self._at_epoch_start is None:
            self._at_epoch_start = now
        self._attributes.restore_differences(self._at_epoch_start)
        all_progress, count, ended = self._progress, len(self._progress), dict[int, Changes | None]()
        resumed, self._is_caught_up = not self._is_caught_up, False
        starts = [
            worker_stream.EpochStart(
                seed,
                epoch,
                dict(progress),
                resumed,
                attributes_at_start=progress["attributes"] if in_workers else self._at_epoch_start,
                attributes_now=None if in_workers else now,
            )
            for progress in all_progress
        ]

        def tasks(next_worker: int) -> Iterator[worker_stream.EpochStart | bool]:
            # Tasks are handed out from worker 0 on, so the workers before `next_worker` first get an empty one.
            yield from [False] * next_worker + starts[next_worker:] + starts[:next_worker]
            while len(ended) < count:
                yield True

        answers = self.workers.run(tasks(self._next_worker), seed, epoch)
        if in_workers:  # the workers have copied the dataset by now, so ours can return to the present
            self._attributes.restore(now, differing(self._at_epoch_start, now))
        for number, (batch, namespace) in zip(itertools.cycle(range(count)), answers):
            updates = vars(namespace)
            if "changed" in updates:
                given = all_progress[number]["count"]
                raise StateMismatch(
                    f"The dataset does not give the {given} batches that worker {number} had given "
                    f"in epoch {epoch}: the first is another, or there are fewer.\n{POSITION_ADVICE}"
                )
            if updates.pop("unconfirmed", False):
                warn(
                    "the stream's last batch before the save came out differently when it was read again. If the "
                    "loop steers the dataset, as by a curriculum, that is expected; otherwise the data has changed, "
                    "and this run does not go on with the batches of an unbroken one."
                )
            if "ended" in updates:
                ended[number] = updates["ended"]
            elif batch:
                all_progress[number].update(
                    {"earlier": all_progress[number]["mark"]} if updates.get("mark") else {}, **updates
                )
                self._next_worker = (number + 1) % count
                is_watched = not in_workers and updates["count"].bit_count() == 1  # ever more rarely
                before = self._attributes.sequences_of_objects() if is_watched else {}
                yield batch[0]
                self._warn_of_new_objects(before)
        keeps_datasets = self.workers.persistent or not self.workers.count
        for number, progress in enumerate(all_progress):
            worker_state = progress["mark"] if keeps_datasets else None
            progress.update(count=0, first=None, mark=worker_state, earlier=None, last=None, attributes=ended[number])
        self._next_worker, self._at_epoch_start, self._is_caught_up = 0, None, True


def length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None
