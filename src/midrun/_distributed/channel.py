"""The keys of one `Checkpointer` or collective `save`. Processes pair their channels by the order of making."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from midrun._distributed.job import Job
from midrun._errors import CheckpointError

T = TypeVar("T")

_CHUNK = 2 << 20  # torch's store drops the connection at 8 MiB


class StoreLost(CheckpointError):
    """The job's store does not answer."""


class Channel:
    def __init__(self, job: Job, timeout: float) -> None:
        self.job, self.rank, self.size, self.timeout = job, job.rank, job.size, timeout
        self.collectives = itertools.count()
        self.withdrawn: bytes | None = None  # the last message of a process that has left, once it has been heard
        if job.size > 1:
            self._number = next(job.channels)
            with _reachable():
                self._store = job.store

    def connect(self) -> bool:
        with _reachable():
            return self.job.connect() is not None

    def absent(self, key: str) -> list[int]:
        """The processes that have put nothing under `key/<rank>`; or else the one that is to answer them."""
        if self.job.prefix is None:
            with _reachable():
                return self.job.not_greeted()
        return [rank for rank in range(self.size) if not self.get(f"{key}/{rank}")] or [0]

    def timeout_message(self, ranks: list[int], action: str, outcome: str) -> str:
        who = ("process " if len(ranks) == 1 else "processes ") + ", ".join(map(str, ranks[:16]))
        return (
            f"Could not {action}: {who}{', ...' * (len(ranks) > 16)} of {self.size} gave no answer within "
            f"{self.timeout:g} s. {outcome + ' ' if outcome else ''}Every process must make the same calls, in the "
            "same order. If they do, look for a crash there, or raise timeout=."
        )

    def put(self, key: str, value: bytes) -> None:
        """A value of any size. The head, which counts the other chunks, goes last."""
        starts = range(_CHUNK, len(value), _CHUNK)
        with _reachable():
            for number, start in enumerate(starts):
                self._store.set(self._at(f"{key}.{number}"), value[start : start + _CHUNK])
            self._store.set(self._at(key), len(starts).to_bytes(2) + value[:_CHUNK])

    def get(self, key: str) -> bytes | None:
        with _reachable():
            if (head := self._store.get(self._at(key))) is None:
                return None
            rest = (self._store.get(self._at(f"{key}.{number}")) or b"" for number in range(int.from_bytes(head[:2])))
            return b"".join([head[2:], *rest])

    def claim(self, key: str, value: bytes) -> bytes:
        """Put a small value unless the key has one, and return what it has."""
        with _reachable():
            return self._store.claim(self._at(key), bytes(2) + value)[2:]

    def delete(self, key: str, size: int = 0) -> None:
        """`size` is that of the value."""
        with _reachable():
            for name in [key, *(f"{key}.{number}" for number in range((size - 1) // _CHUNK))]:
                self._store.delete(self._at(name))

    def _at(self, key: str) -> str:
        return f"{self.job.prefix}/{self._number}/{key}"


class Gather:
    """The values that the processes put under `key/<rank>`."""

    def __init__(self, channel: Channel, key: str, own: bytes) -> None:
        self._channel, self._key, self.values = channel, key, [own]

    def complete(self) -> bool:
        """Collect what has come. Only process 0 gathers."""
        while len(self.values) < self._channel.size:
            if (value := self._channel.get(f"{self._key}/{len(self.values)}")) is None:
                return False
            self.values.append(value)
        return True

    def clear(self) -> None:
        for rank, value in enumerate(self.values[1:], 1):
            self._channel.delete(f"{self._key}/{rank}", len(value))


def poll(attempt: Callable[[], T], seconds: float) -> T:
    """The first result that is true, or the last one. The pause grows with the wait, to spare the store."""
    start = time.monotonic()
    while not (result := attempt()) and (waited := time.monotonic() - start) < seconds:
        time.sleep(min(0.0002 + waited / 50, 0.25, seconds - waited))
    return result


@contextmanager
def _reachable() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise StoreLost(
            "Lost the job's key-value store, which runs in or beside process 0: "
            f"{str(error).splitlines()[0]}\nProcess 0 has probably died. Restart the job."
        ) from error
