"""One collective operation, as rounds: all work and report, process 0 decides, and all hear the same outcome.

A round's keys are `from/<rank>` for the reports; `state`, claimed either by process 0 to go ahead or by whoever
runs out of patience first, so that a round that was given up is never decided; `to/<rank>` and `verdict`.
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
_FAREWELL = 2.0  # seconds that a failing process 0 stays, so that the others can read why


class Collective:
    """Of one process. Use it in a `with` block. Types are given so that msgspec can carry the messages."""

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
        """`decide` returns what all get, and either what each gets or nothing. An error anywhere is raised in all."""
        with self.explaining():
            verdict, shares = decide([work()])
        return verdict, shares[0] if shares else None

    def gather_broadcast(self, work: Callable[[], R], decide: Callable[[list[R]], V], types: tuple[Any, Any]) -> V:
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
    """Processes pair their meetings by the order of these calls."""
    return Collective(action, outcome) if channel.size == 1 else _MultiRank(channel, action, outcome)


def withdraw(channel: Channel, error: BaseException) -> None:
    """This process is leaving with an error. The others hear of it as soon as they next meet."""
    is_planned = isinstance(error, Preempted | GeneratorExit) or (isinstance(error, SystemExit) and not error.code)
    if channel.size > 1 and channel.job.prefix is not None and not is_planned:
        text = f"{type(error).__name__}: {error}\nThat process has left the run, so nothing more can be saved."
        with suppress(StoreLost):
            channel.claim(_LEFT, _encoded(channel.rank, _WITHDRAWN, text))
            channel.claim(f"meeting/{next(channel.collectives)}/0/state", _encoded(channel.rank, _WITHDRAWN, text))


def check_nobody_left(channel: Channel) -> None:
    """For a process that waits for the others outside a meeting."""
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
        self._name, self._rounds = f"meeting/{next(channel.collectives)}", 0
        self._spent: list[tuple[str, int]] = []  # keys to delete once everyone has moved on

    def __enter__(self) -> Self:
        if self._channel.withdrawn:
            self._raise(self._channel.withdrawn, [])
        if not poll(self._channel.connect, self._channel.timeout):
            self._raise(self._absent(self._name), [])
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
                poll(lambda: set(channel.absent(f"{self._name}/bye")) <= {0, *silent}, _FAREWELL)
            else:
                byes = Gather(channel, f"{self._name}/bye", _FINE)
                if poll(byes.complete, min(channel.timeout, _FAREWELL * (1 if error else 5))):
                    byes.clear()
                    self._tidy()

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

        def judge(reports: list[bytes]) -> bytes:
            verdict, shares = decide([_decode(report, types[0]) for report in reports])
            for rank, share in enumerate(shares):
                channel.put(f"{key}/to/{rank}", msgpack.encode(share))
            return msgpack.encode(verdict)

        key, self.all_heard = f"{self._name}/{self._rounds}", False
        report = attempt(lambda: msgpack.encode(work()))
        self._rounds += 1
        if self.rank:
            verdict = self._follow(key, report)
        else:
            verdict = self._chair(key, report, lambda reports: attempt(lambda: judge(reports)))
        if verdict.startswith(_FAILED):
            self._raise(verdict, own)
        if types[2] is None:
            return _decode(verdict, types[1]), None
        share = channel.get(f"{key}/to/{self.rank}") or b""
        channel.delete(f"{key}/to/{self.rank}", len(share))
        return _decode(verdict, types[1]), msgpack.decode(share, type=types[2])

    def _chair(self, key: str, report: bytes, judge: Callable[[list[bytes]], bytes]) -> bytes:
        channel = self._channel
        channel.put(f"{key}/from/0", _FINE)
        reports = Gather(channel, f"{key}/from", report)
        ended = poll(lambda: reports.complete() or channel.get(f"{key}/state"), channel.timeout)
        if (state := channel.claim(f"{key}/state", _FINE if ended else self._absent(key))) != _FINE:
            return state
        self.all_heard = True
        failures = [report for report in reports.values if report.startswith(_FAILED)]
        # Damage alone causes a fallback, so any other failure goes first.
        failures.sort(key=lambda failure: _decode(failure, _Failure).kind == "Damaged")
        verdict = failures[0] if failures else judge(reports.values)
        channel.put(f"{key}/verdict", verdict)
        reports.clear()
        self._tidy()
        self._spent = [(f"{key}/from/0", 0), (f"{key}/state", 0), (f"{key}/verdict", len(verdict))]
        return verdict

    def _follow(self, key: str, report: bytes) -> bytes:
        channel = self._channel
        channel.put(f"{key}/from/{self.rank}", report)
        state = poll(lambda: channel.get(f"{key}/state"), channel.timeout)
        # Finding who is absent takes a call for each process, so one does it for all.
        if not state and channel.claim(f"{key}/timekeeper", b"%d" % self.rank) != b"%d" % self.rank:
            state = poll(lambda: channel.get(f"{key}/state"), 5 * _FAREWELL)
        if (state := state or channel.claim(f"{key}/state", self._absent(key))) != _FINE:
            return state
        verdict = poll(lambda: channel.get(f"{key}/verdict"), channel.timeout)
        return verdict or self._silence([0], "It may have finished nonetheless.")

    def _tidy(self) -> None:
        while self._spent:
            self._channel.delete(*self._spent.pop())

    def _absent(self, key: str) -> bytes:
        return self._silence(self._channel.absent(f"{key}/from"), self.outcome)

    def _silence(self, ranks: list[int], outcome: str) -> bytes:
        return _encoded(None, "CheckpointError", self._channel.silence(ranks, self.action, outcome))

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
