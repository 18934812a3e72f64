"""Collectives over the job's key-value store, so that they can run in the background beside training's own.

A save or resume is one `Collective` of a few rounds. In a round every rank does some work and reports, rank 0 decides,
and all get the same outcome, which may be an error. A process that is alone runs the same calls with no messages.

A round's keys are `from/<rank>` for the reports, and `verdict` and `to/<rank>` for the answers. The key `state` is set
atomically, either by rank 0 to go ahead or by the first rank that times out. So a round that one rank has given up is
never decided, and a save that was reported as failed is never committed.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NoReturn, Self, TypeVar

from msgspec import Struct, msgpack

from midrun import _errors
from midrun._distributed.channel import Channel, Gather, StoreLost, poll
from midrun._errors import CheckpointError, Damaged, Preempted, explained

R = TypeVar("R")
V = TypeVar("V")
S = TypeVar("S")

_FINE, _FAILED = b"+", b"!"
_WITHDRAWN, _LEFT = "withdrawn", "left"  # a kind of failure, and the key of the first such
_LINGER = 2.0  # seconds that a failing process 0 stays, so that the others can read why


class Collective:
    """One rank's side of it. Use it in a `with` block. `types` are those of the messages, for msgspec to decode.

    `action` and `outcome` go into errors: "Could not <action>: <cause>. <outcome>"
    """

    rank, size = 0, 1
    all_heard = True  # False once some process may still be at work on an earlier round

    def __init__(self, action: str, outcome: str = "") -> None:
        self.action, self.outcome = action, outcome

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        pass

    def gather_scatter(
        self,
        work: Callable[[], R],
        decide: Callable[[list[R]], tuple[V, Sequence[S]]],
        types: tuple[Any, Any, Any],
    ) -> tuple[V, S | None]:
        """Each rank runs `work`, and rank 0 gives the results to `decide`. That returns one value for all ranks,
        and a list with one for each, or an empty list. An error on any rank is raised on all.
        """
        with self.explaining():
            verdict, shares = decide([work()])
        return verdict, shares[0] if shares else None

    def gather_broadcast(self, work: Callable[[], R], decide: Callable[[list[R]], V], types: tuple[Any, Any]) -> V:
        """The same, with only the value for all ranks."""
        return self.gather_scatter(work, lambda reports: (decide(reports), ()), (*types, None))[0]

    def on_rank_0(self, decide: Callable[[], V], kind: Any = None) -> V:
        """Run `decide` on process 0 alone."""
        return self.gather_broadcast(lambda: None, lambda _: decide(), (None, kind))

    def on_all_ranks(self, work: Callable[[], R]) -> R:
        """Run `work` on every process, and return its own result only if none has failed."""
        results: list[R] = []
        self.gather_broadcast(lambda: results.append(work()), lambda _: None, (None, None))
        return results[0]

    def explaining(self) -> AbstractContextManager[None]:
        return explained(self.action, self.outcome)


def start_collective(channel: Channel, action: str, outcome: str = "") -> Collective:
    """Ranks pair their collectives by the order of these calls."""
    return Collective(action, outcome) if channel.size == 1 else _MultiRank(channel, action, outcome)


def is_planned(error: BaseException) -> bool:
    """Whether every process is likely to leave with it."""
    return isinstance(error, Preempted | GeneratorExit) or (isinstance(error, SystemExit) and not error.code)


def withdraw(channel: Channel, error: BaseException) -> None:
    """This process is leaving with an error. The others hear of it in their next collective."""
    if channel.size > 1 and channel.job.prefix is not None and not is_planned(error):
        text = f"{type(error).__name__}: {error}\nThat process has left the run, so nothing more can be saved."
        with suppress(StoreLost):
            channel.claim(_LEFT, _encoded(channel.rank, _WITHDRAWN, text))
            channel.claim(f"collective/{next(channel.collectives)}/0/state", _encoded(channel.rank, _WITHDRAWN, text))


def check_nobody_left(channel: Channel) -> None:
    """For a process that waits for the others outside a collective."""
    if message := channel.get(_LEFT):
        failure = _decode(message, _Failure)
        raise CheckpointError(f"In process {failure.process}: {failure.text}")


def _encoded(process: int | None, kind: str, text: str) -> bytes:
    return _FAILED + msgpack.encode(_Failure(process, kind, text[:20_000].encode(errors="replace").decode()))


class _Failure(Struct):
    process: int | None  # None if some gave no answer
    kind: str
    text: str


class _MultiRank(Collective):
    def __init__(self, channel: Channel, action: str, outcome: str) -> None:
        super().__init__(action, outcome)
        self._channel, self.rank, self.size = channel, channel.rank, channel.size
        self._name, self._rounds = f"collective/{next(channel.collectives)}", 0
        self._spent: list[tuple[str, int]] = []  # keys to delete once everyone has moved on

    def __enter__(self) -> Self:
        if self._channel.withdrawn:
            self._raise(self._channel.withdrawn, [])
        if not poll(self._channel.connect, self._channel.timeout):
            self._raise(self._absent_message(self._name), [])
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        channel = self._channel
        with suppress(StoreLost):
            if error is not None:
                # It may be ours alone, and the others waiting in the next round.
                key, message = f"{self._name}/{self._rounds}", self._failure(error)
                channel.put(f"{key}/from/{self.rank}", message) if self.rank else channel.claim(f"{key}/state", message)
            if self.rank:
                channel.put(f"{self._name}/bye/{self.rank}", _FINE)
            # The store may live in process 0, which must not end before the others have read the verdict.
            elif not self.all_heard:
                silent = channel.absent(f"{self._name}/{self._rounds - 1}/from")
                poll(lambda: set(channel.absent(f"{self._name}/bye")) <= {0, *silent}, _LINGER)
            else:
                leavers = Gather(channel, f"{self._name}/bye", _FINE)
                if poll(leavers.complete, min(channel.timeout, _LINGER * (1 if error else 5))):
                    leavers.clear()
                    self._delete_spent()

    def gather_scatter(
        self,
        work: Callable[[], R],
        decide: Callable[[list[R]], tuple[V, Sequence[S]]],
        types: tuple[Any, Any, Any],
    ) -> tuple[V, S | None]:
        channel, own = self._channel, list[Exception]()

        def attempt(job: Callable[[], bytes]) -> bytes:
            try:
                with self.explaining():
                    return _FINE + job()
            except Exception as error:
                own.append(error)
                return self._failure(error)

        def verdict_of(reports: list[bytes]) -> bytes:
            verdict, shares = decide([_decode(report, types[0]) for report in reports])
            for rank, share in enumerate(shares):
                channel.put(f"{key}/to/{rank}", msgpack.encode(share))
            return msgpack.encode(verdict)

        key, self.all_heard = f"{self._name}/{self._rounds}", False
        report = attempt(lambda: msgpack.encode(work()))
        self._rounds += 1
        if self.rank:
            verdict = self._await_verdict(key, report)
        else:
            verdict = self._decide(key, report, lambda reports: attempt(lambda: verdict_of(reports)))
        if verdict.startswith(_FAILED):
            self._raise(verdict, own)
        if types[2] is None:
            return _decode(verdict, types[1]), None
        share = channel.get(f"{key}/to/{self.rank}") or b""
        channel.delete(f"{key}/to/{self.rank}", len(share))
        return _decode(verdict, types[1]), msgpack.decode(share, type=types[2])

    def _decide(self, key: str, report: bytes, verdict_of: Callable[[list[bytes]], bytes]) -> bytes:
        channel = self._channel
        channel.put(f"{key}/from/0", _FINE)
        reports = Gather(channel, f"{key}/from", report)
        ended = poll(lambda: reports.complete() or channel.get(f"{key}/state"), channel.timeout)
        if (state := channel.claim(f"{key}/state", _FINE if ended else self._absent_message(key))) != _FINE:
            return state
        self.all_heard = True
        failures = [report for report in reports.values if report.startswith(_FAILED)]
        # Damage alone causes a fallback, so any other failure goes first.
        failures.sort(key=lambda failure: _decode(failure, _Failure).kind == "Damaged")
        verdict = failures[0] if failures else verdict_of(reports.values)
        channel.put(f"{key}/verdict", verdict)
        reports.clear()
        self._delete_spent()
        self._spent = [(f"{key}/from/0", 0), (f"{key}/state", 0), (f"{key}/verdict", len(verdict))]
        return verdict

    def _await_verdict(self, key: str, report: bytes) -> bytes:
        channel = self._channel
        channel.put(f"{key}/from/{self.rank}", report)
        state = poll(lambda: channel.get(f"{key}/state"), channel.timeout)
        # Finding who is absent takes a call for each process, so one does it for all.
        if not state and channel.claim(f"{key}/timekeeper", b"%d" % self.rank) != b"%d" % self.rank:
            state = poll(lambda: channel.get(f"{key}/state"), 5 * _LINGER)
        if (state := state or channel.claim(f"{key}/state", self._absent_message(key))) != _FINE:
            return state
        verdict = poll(lambda: channel.get(f"{key}/verdict"), channel.timeout)
        self.all_heard = bool(verdict)
        return verdict or self._timeout_message([0], "It may have finished nonetheless.")

    def _delete_spent(self) -> None:
        while self._spent:
            self._channel.delete(*self._spent.pop())

    def _absent_message(self, key: str) -> bytes:
        return self._timeout_message(self._channel.absent(f"{key}/from"), self.outcome)

    def _timeout_message(self, ranks: list[int], outcome: str) -> bytes:
        return _encoded(None, "CheckpointError", self._channel.timeout_message(ranks, self.action, outcome))

    def _failure(self, error: BaseException) -> bytes:
        if isinstance(error, CheckpointError):
            kind, text = type(error).__name__, error.finding if isinstance(error, Damaged) else str(error)
        else:
            kind, text = "CheckpointError", f"{type(error).__name__}: {error}"
        return _encoded(self.rank, kind, text)

    def _raise(self, message: bytes, own: list[Exception]) -> NoReturn:
        failure: _Failure = _decode(message, _Failure)
        if failure.kind == _WITHDRAWN:
            self._channel.withdrawn = message
        if own and (failure.process == self.rank or failure.kind == type(own[0]).__name__):
            raise own.pop()
        kind = getattr(_errors, failure.kind, CheckpointError)
        where = "" if failure.process is None else f"In process {failure.process}: "
        raise kind(where + failure.text) from (own.pop() if own else None)


def _decode(message: bytes, kind: Any) -> Any:
    return msgpack.decode(memoryview(message)[1:], type=kind)
