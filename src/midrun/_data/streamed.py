"""A loader over an iterable dataset. Its workers take turns, and the place is that of each one's lane."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from midrun._data import worker_stream
from midrun._data.attributes import Changes, differing
from midrun._data.workers import Workers
from midrun._distributed import job
from midrun._errors import POSITION_ADVICE, StateMismatch, warn
from midrun._state.walk import Unsupported


class Streamed:
    is_sharded = False

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader, fetcher = loader, worker_stream.Lane(loader)
        self.workers, self._attributes = Workers(loader, fetcher), fetcher.attributes.cover_rest()
        self._records = [worker_stream.new_record() for _ in range(loader.num_workers or 1)]
        self._turn = 0
        self._start: Changes | None = None  # this process's dataset, at the start of a pass that has begun
        self._in_step = True  # whether the datasets stand where the records say
        self._warned, self._length = False, length(loader.dataset)

    def facts(self) -> dict[str, Any]:
        loader, dataset = self._loader, self._loader.dataset
        split = getattr(dataset, "_distributed", None)  # Hugging Face's `split_dataset_by_node`
        shards = getattr(dataset, "num_shards", None)
        return {
            "dataset_length": self._length,
            "shards": shards if isinstance(shards, int) else None,
            "node": [split.rank, split.world_size] if hasattr(split, "world_size") else None,  # type: ignore[union-attr]
            "batch_size": loader.batch_size or 1,
            "workers": loader.num_workers,
            "persistent_workers": loader.persistent_workers,
            "processes": job.current().size,
        }

    def state(self) -> dict[str, Any]:
        attributes = {"start": self._start, "now": self._attributes.changes(), "deep": self._attributes.deep}
        return {"turn": self._turn, "lanes": [dict(record) for record in self._records], "attributes": attributes}

    def restore(self, state: dict[str, Any]) -> None:
        self._turn, self._records, self._in_step = state["turn"], copy.deepcopy(state["lanes"]), False
        self._attributes.deep = state["attributes"].get("deep", False)
        self._attributes.restore(state["attributes"]["now"])
        self._start = state["attributes"]["start"]

    def check(self, seed: int, epoch: int) -> None:
        ways, name = {record["way"] for record in self._records}, type(self._loader.dataset).__name__
        if worker_stream.NO_WAY in ways:
            raise Unsupported(
                f"has the dataset {name}, whose first batch came out differently when it was read twice, or comes from "
                "an iterator or queue that can be read only once; let it start over in __iter__, keep its state in "
                "attributes, and draw from the global generators or from one kept in an attribute"
            )
        if worker_stream.DESPITE_STATE in ways and not self._warned:
            self._warned = True
            warn(
                f"the state_dict of {name} does not bring back the same batches (as with a shuffle buffer that it "
                "leaves out), outlasts its pass, or holds more than plain values and arrays. A resume is exact, but "
                "reads the pass again up to its place."
            )

    def compare_in_full(self) -> list[str]:
        return self._attributes.compare_in_full()

    def skip_failed(self) -> bool:
        """An error ends a stream's iterator."""
        return False

    def cut_short(self) -> None:
        for record in self._records:
            record.update(count=0, first=None, mark=None, earlier=None, last=None)
        self._turn, self._start, self._in_step = 0, None, False

    def batches(self, seed: int, epoch: int) -> Iterator[Any]:
        now, in_workers = self._attributes.changes(), bool(self.workers.count)
        if self._start is None:
            self._start = now
        self._attributes.settle(self._start)
        records, count, ended = self._records, len(self._records), dict[int, Changes | None]()
        resumed, self._in_step = not self._in_step, False
        starts = [
            worker_stream.Start(
                seed, epoch, dict(record), resumed, *((record["attributes"],) if in_workers else (self._start, now))
            )
            for record in records
        ]

        def tasks(turn: int) -> Iterator[worker_stream.Start | bool]:
            # Tasks go round from worker 0, so those before the one whose turn it is get an empty one.
            yield from [False] * turn + starts[turn:] + starts[:turn]
            while len(ended) < count:
                yield True

        answers = self.workers.run(tasks(self._turn), seed, epoch)
        if in_workers:  # which have their copies by now
            self._attributes.restore(now, differing(self._start, now))
        for number, (batch, wrapped) in zip(itertools.cycle(range(count)), answers):
            news = vars(wrapped)
            if "changed" in news:
                raise StateMismatch(
                    f"The dataset does not give the {records[number]['count']} batches that worker {number} had given "
                    f"in epoch {epoch}: the first is another, or there are fewer.\n{POSITION_ADVICE}"
                )
            if news.pop("unconfirmed", False):
                warn(
                    "the stream's last batch before the save came out differently when it was read again. If the "
                    "loop steers the dataset, as by a curriculum, that is expected; otherwise the data has changed, "
                    "and this run does not go on with the batches of an unbroken one."
                )
            if "ended" in news:
                ended[number] = news["ended"]
            elif batch:
                records[number].update({"earlier": records[number]["mark"]} if news.get("mark") else {}, **news)
                self._turn = (number + 1) % count
                yield batch[0]
        carried = self.workers.persistent or not self.workers.count
        for number, record in enumerate(records):
            mark = record["mark"] if carried else None
            record.update(count=0, first=None, mark=mark, earlier=None, last=None, attributes=ended[number])
        self._turn, self._start, self._in_step = 0, None, True


def length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None
