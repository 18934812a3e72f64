"""The thread that copies local steps to the run's folder, one at a time, beside the saves.

Rank 0 has the queue. It announces each upload in the job's store, where the other ranks' threads look for it. So no
rank needs to call anything for an upload to go ahead, and any one of them may wait for it.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from msgspec import msgpack

from midrun._checkpoint.background import Background
from midrun._checkpoint.tier.folder import LocalStep
from midrun._distributed.channel import Channel, StoreLost
from midrun._distributed.collective import Collective, check_nobody_left, start_collective, withdraw
from midrun._errors import CheckpointError, CheckpointExists, Damaged, explained
from midrun._log import logger

_WANTED = "wanted"  # the key under which a rank asks for the newest step
_LONGEST_PAUSE = 30.0  # seconds between tries


class Entry(NamedTuple):
    number: int  # it counts this Checkpointer's local saves
    saved: LocalStep
    metrics: dict[str, float]


class Uploader:
    """`upload` runs on all ranks. The other two functions run on rank 0: `prepare` until it has passed once after each
    `restart`, and `kept` to say which of the waiting steps must not give way to a later one."""

    def __init__(
        self,
        where: str,
        upload: Callable[[Collective, LocalStep], None],
        prepare: Callable[[], object],
        kept: Callable[[list[Entry]], list[Entry]],
        notify: Callable[[str], None],
    ) -> None:
        self._where, self._upload, self._prepare, self._kept, self._notify = where, upload, prepare, kept, notify
        self.failures = Background("an upload")
        self._changed, self._process = threading.Condition(), os.getpid()
        self._thread: threading.Thread | None = None
        self._waiting: list[Entry] = []  # on rank 0
        self._active: Entry | None = None
        self.newest: Entry | None = None
        self._settled = 0  # the number of the last entry that is durable, or that never can be
        self._lost: Damaged | None = None  # why the last one never can
        self._error: CheckpointError | None = None  # of the last try, unless it passed
        self._fatal: BaseException | None = None
        self._is_prepared = self._is_preparing = self._is_stopping = False
        self._pause = self._next_try = self._last_success = 0.0

    def restart(self) -> None:
        """After a resume, when nothing is waiting."""
        with self._changed:
            self.newest, self._is_prepared = None, False

    def add(self, entry: Entry, due: list[Entry]) -> list[str]:
        """On rank 0, once all ranks have the step. Returns the ids of the steps that the uploads still need."""
        with self._changed:
            self.newest = entry
            self._enqueue(due)
            return [each.saved.id for each in (*self._waiting, self._active) if each]

    def saved(self, entry: Entry, channel: Channel) -> None:
        """On all ranks, after `add`."""
        with self._changed:
            self.newest = entry
            if self._thread is None:
                self._channel = channel
                self._thread = threading.Thread(target=self._run, name="midrun-upload", daemon=True)
                with suppress(RuntimeError):  # some Python versions start no thread during exit
                    self._thread.start()
            self._changed.notify_all()

    def flush(self, timeout: float) -> None:
        """Wait until the newest step is durable. Raises once no upload has passed for `timeout` seconds."""
        if (entry := self.newest) is None or not self._can_wait():
            return
        if self._channel.rank and entry.number > self._settled:
            self._channel.put(_WANTED, b"%d" % entry.number)
        with self._changed:
            if not self._channel.rank:
                self._enqueue([entry])
            self._wait(lambda: entry.number <= self._settled, timeout)
        if self._lost is not None:
            raise self._lost

    def drain(self, timeout: float) -> None:
        """On rank 0: wait for the steps that are due already, so that another writer may use the run's folder."""
        with self._changed:
            if self._can_wait():
                self._wait(lambda: not self._waiting and not self._active, timeout)

    def check_is_alive(self) -> None:
        if self._fatal is not None:
            with suppress(BaseException):
                self.failures.raise_failure()  # so that it is not reported at exit too
            raise self._fatal

    @property
    def was_refused(self) -> bool:
        """Whether the run had another writer before anything could be uploaded."""
        return isinstance(self._fatal, CheckpointExists) and not self._settled

    def superseded(self) -> None:
        """A later step has gone straight to the run's folder."""
        with self._changed:
            self.newest = None

    def stop(self) -> None:
        """It waits for an upload that is under way."""
        with self._changed:
            self._is_stopping = True
            self._changed.notify_all()
        if self._can_wait() and self._thread is not None and self._thread.is_alive():
            self._thread.join()

    def _can_wait(self) -> bool:
        """A forked child has no such thread."""
        return self._thread not in (None, threading.current_thread()) and self._process == os.getpid()

    def _wait(self, is_done: Callable[[], bool], timeout: float) -> None:
        since, self._next_try, self._pause = time.monotonic(), 0.0, 0.0
        self._changed.notify_all()
        while not is_done():
            self.check_is_alive()
            assert self._thread is not None
            is_trying = self._active or self._is_preparing
            is_late = time.monotonic() - max(since, self._last_success) > timeout and not is_trying
            if is_late or not self._thread.is_alive():
                raise self._error or CheckpointError(f"No upload to {self._where} has begun. Is process 0 still there?")
            if not self._changed.wait(0.5) and self._channel.size > 1 and not self._active:
                check_nobody_left(self._channel)

    def _enqueue(self, entries: list[Entry]) -> None:
        last = max([self._settled, *(each.number for each in (*self._waiting, self._active) if each)])
        if entries := [each for each in entries if each.number > last]:
            self._waiting = self._kept([*self._waiting, *entries])
            self._changed.notify_all()

    def _run(self) -> None:
        def serve() -> None:
            try:
                for number in range(1 << 62):
                    if (entry := self._next(f"upload/{number}")) is None:
                        break
                    self._try(entry, f"upload/{number}")
                if self.newest and self.newest.number > self._settled:  # an upload may have been announced just now
                    withdraw(self._channel, self._error or CheckpointError("Its Checkpointer was closed."))
            except BaseException as error:
                self._fatal = error
                raise

        self.failures.attempt(serve)

    def _next(self, key: str) -> Entry | None:
        """None once it is to stop."""
        channel, entry = self._channel, None
        pause = min(max(0.02, channel.size / 2000), 0.2) if channel.size > 1 else 1.0
        while not self._is_stopping:
            try:
                if channel.rank and (message := channel.get(key)):
                    entry = msgpack.decode(message, type=Entry)
                wanted = int(channel.get(_WANTED) or 0) if channel.size > 1 and not channel.rank else 0
            except StoreLost:  # the job has ended, and only a rank that still waits for an upload cares
                return None
            if not channel.rank and not self._is_prepared and time.monotonic() >= self._next_try:
                self._is_preparing = self._error is None  # until there is an error to raise
                self._is_prepared = self._passes(self._prepare_alone)
                self._is_preparing = False
            with self._changed:
                if self.newest and wanted > self._settled:
                    self._enqueue([self.newest])
                is_time = time.monotonic() >= self._next_try
                if self._waiting and is_time:
                    entry = self._waiting.pop(0)
                if entry is not None:
                    self._active = entry
                    break
                self._changed.wait(pause if is_time else min(pause, self._next_try - time.monotonic()))
        if entry is not None and channel.size > 1 and not channel.rank:
            check_nobody_left(channel)
            channel.put(key, msgpack.encode(entry))
        return entry

    def _prepare_alone(self) -> None:
        with explained(f"write to {self._where}", "The newest step is still on local storage."):
            self._prepare()

    def _try(self, entry: Entry, key: str) -> None:
        channel, step, lost = self._channel, entry.saved.step, None

        def work() -> None:
            action, outcome = f"upload step {step} to {self._where}", "It is still on local storage."
            with start_collective(channel, action, outcome) as collective:
                self._upload(collective, entry.saved)
            if channel.size > 1 and not channel.rank:
                channel.delete(key, len(msgpack.encode(entry)))

        try:
            is_settled = self._passes(work)
        except Damaged as damage:
            is_settled, lost = True, Damaged(f"Step {step} could not be uploaded. {damage.finding}")
            if not channel.rank:
                self._notify(lost.finding)
        with self._changed:
            self._active = None
            if is_settled:
                self._settled, self._lost, self._last_success = entry.number, lost, time.monotonic()
            elif not channel.rank:
                self._waiting = self._kept([entry, *self._waiting])
            self._changed.notify_all()

    def _passes(self, work: Callable[[], None]) -> bool:
        """False after a failure that may pass with time."""
        try:
            work()
        except (Damaged, CheckpointExists, StoreLost):
            raise
        except CheckpointError as error:
            if self._error is None and not self._channel.rank and not self._is_stopping:
                logger.warning("midrun: %s Saves go on locally, and uploads are tried again.", error)
            self._error, self._pause = error.with_traceback(None), min(2 * self._pause + 0.2, _LONGEST_PAUSE)
            self._next_try = time.monotonic() + self._pause
            return False
        self._error, self._pause = None, 0.0
        return True
