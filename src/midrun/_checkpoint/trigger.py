"""Saves that are due by the clock or by a signal, which the processes of a job see at different steps."""

import atexit
import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec import msgpack

from midrun._checkpoint.schedule import Schedule
from midrun._distributed.channel import Channel, Gather, StoreLost
from midrun._distributed.collective import check_nobody_left
from midrun._errors import CheckpointError
from midrun._signals import PreemptionListener

_CANCELLED = b"-"


class Due(NamedTuple):
    step: int
    signal: int  # 0 if by the clock


class Trigger:
    """For one process."""

    def __init__(self, schedule: Schedule, listener: PreemptionListener | None) -> None:
        self._schedule, self._listener = schedule, listener
        self.restart()

    def restart(self) -> None:
        self._since = time.monotonic()

    def check(self, step: int) -> Due | None:
        """Called once for each call of `save`. It never waits for another process."""
        return self._fire(Due(step, self._signal())) if self._signal() or self._expired() else None

    def close(self) -> None:
        pass

    def _signal(self) -> int:
        return self._listener.pending if self._listener else 0

    def _expired(self) -> bool:
        return time.monotonic() - self._since >= self._schedule.seconds

    def _fire(self, due: Due) -> Due:
        if due.signal and self._listener:
            self._listener.pending = 0
        return due


class _Closed(Exception):
    pass


class DistributedTrigger(Trigger):
    """For many. A thread in each agrees with the others on a step that none has reached.

    Whoever wants a save opens a round. Each thread offers a step that is a moment ahead of its own loop, and
    process 0 picks the furthest. A loop that gets to its offer before the answer cancels the round, with the
    same atomic claim that would have settled it, and the next round looks further ahead.
    """

    def __init__(
        self, schedule: Schedule, listener: PreemptionListener | None, channel: Channel, step: int, name: str
    ) -> None:
        super().__init__(schedule, listener)
        self._channel, self._step, self._name = channel, step, name
        self._pause = min(max(0.05, channel.size / 2000), 0.2)  # seconds between looks at the store
        self._marks = [(time.monotonic(), step)] * 2  # for the loop's recent speed
        self._offer: tuple[str, int] | None = None  # the round's verdict key, and our step
        self._agreed: list[Due] = []
        self._number = self._cancels = 0
        self._has_fired = False  # until the next check, the loop is in the save that this has asked for
        self._wanted_since: float | None = None
        self._lost: StoreLost | None = None
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="midrun-agree", daemon=True)
        self._thread.start()
        # A thread that is inside the store's native code when Python ends would abort the process.
        atexit.register(self.close)

    def restart(self) -> None:
        super().restart()
        self._wanted_since = None

    def check(self, step: int) -> Due | None:
        with self._lock:
            self._step, self._has_fired = step, False
            if self._offer is not None and step >= self._offer[1]:
                self._take_over(self._channel.claim(self._offer[0], _CANCELLED))
            if not self._agreed and (self._signal() or self._expired()):
                self._check_progress()
            reached = [due for due in self._agreed if step >= due.step]
            if not reached:
                return None
            self._agreed = [due for due in self._agreed if step < due.step]
            self._has_fired = True
            self.restart()
            return self._fire(Due(step, max(due.signal for due in reached)))

    def close(self) -> None:
        atexit.unregister(self.close)
        self._closing.set()
        if self._thread is not threading.current_thread():
            self._thread.join(self._channel.timeout)

    def _check_progress(self) -> None:
        """A save is wanted. It must not be put off for ever without a word."""
        if self._lost is not None:
            raise self._lost
        channel, now = self._channel, time.monotonic()
        self._wanted_since = self._wanted_since or now
        if now - self._wanted_since > 1 and channel.job.prefix is not None:
            check_nobody_left(channel)
        if now - self._wanted_since > channel.timeout:
            self._wanted_since = None
            absent = channel.absent(f"{self._name}/{self._number}/from")
            raise CheckpointError(channel.timeout_message(absent, "agree on a step to save", "Nothing was saved."))

    def _watch(self) -> None:
        try:
            self._until(self._channel.connect)
            while True:
                self._round(self._number)
                self._number += 1
        except _Closed:
            pass
        except StoreLost as error:
            self._lost = error

    def _round(self, number: int) -> None:
        channel, key = self._channel, f"{self._name}/{number}"
        self._until(lambda: self._wanted() or channel.get(f"{key}/open"))
        channel.put(f"{key}/open", b"+")
        with self._lock:
            then, earlier = self._marks[0]
            speed = (self._step - earlier) / max(time.monotonic() - then, 1e-3)
            ahead = max(1, math.ceil(speed * 5 * self._pause * 2 ** min(self._cancels, 3)))
            self._offer = f"{key}/verdict", self._step + ahead
            offer = msgpack.encode((self._step + ahead, self._signal()))
        channel.put(f"{key}/from/{channel.rank}", offer)
        if channel.rank:
            self._until(lambda: channel.get(f"{key}/verdict"))
        else:
            offers = Gather(channel, f"{key}/from", offer)
            self._until(offers.complete)
            steps, signals = zip(*map(msgpack.decode, offers.values), strict=True)
            channel.claim(f"{key}/verdict", msgpack.encode((max(steps), max(signals))))
            offers.clear()
            # Everyone has left the round before.
            for name in ("open", "from/0", "verdict"):
                channel.delete(f"{self._name}/{number - 1}/{name}")
        verdict = channel.get(f"{key}/verdict")
        with self._lock:
            if self._offer is not None and verdict is not None:
                self._take_over(verdict)

    def _wanted(self) -> bool:
        with self._lock:
            if self._signal():
                return not any(due.signal for due in self._agreed)
            return self._channel.rank == 0 and self._expired() and not self._agreed and not self._has_fired

    def _take_over(self, verdict: bytes) -> None:
        self._offer, self._cancels = None, self._cancels + 1 if verdict == _CANCELLED else 0
        if verdict != _CANCELLED:
            self._agreed.append(Due(*msgpack.decode(verdict)))
            self._wanted_since = None

    def _until(self, condition: Callable[[], object]) -> None:
        while not self._closing.is_set():
            if time.monotonic() - self._marks[1][0] > 2:
                self._marks = [self._marks[1], (time.monotonic(), self._step)]
            if condition():
                return
            self._closing.wait(self._pause)
        raise _Closed
