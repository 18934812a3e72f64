"""Adding steps to a run: a `Save`, between the checks that come before it and the retention that follows."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from midrun._checkpoint.run import branches, followers
from midrun._checkpoint.run.divergence import Divergence
from midrun._checkpoint.run.lock import WriterLock
from midrun._checkpoint.run.order import StepOrder
from midrun._checkpoint.run.pruner import Pruner
from midrun._checkpoint.run.retention import Retention
from midrun._checkpoint.run.slimming import Slimmer
from midrun._checkpoint.run.steps import Run
from midrun._checkpoint.run.unchanged import is_stored
from midrun._checkpoint.save import Destination, Save, SaveInfo
from midrun._distributed.collective import Collective
from midrun._errors import CheckpointError, CheckpointExists, warn
from midrun._io import values
from midrun._io.formats.native import commit, manifest
from midrun._io.formats.native.commit import Draft
from midrun._io.formats.native.index import PackIndex
from midrun._io.formats.native.manifest import Summary
from midrun._io.sharing import Sharing

_NO_BRANCH = ""


class RunWriter:
    """Every rank has one. Rank 0 alone locks and deletes. `on_durable` is called on all, before retention."""

    lend_copies: Callable[[PackIndex], None] | None = None  # see the `TieredWriter`

    def __init__(
        self,
        run: Run,
        retention: Retention,
        *,
        shares: bool = False,
        slim: Iterable[str] = (),
        on_durable: Callable[[SaveInfo, int], None] = lambda info, rank: None,
    ) -> None:
        self.notices: list[str] = []  # from the background, for the caller's thread to warn of
        self._run, self._sharing, self._on_durable = run, Sharing(shares, self.notices.append), on_durable
        self.order, self._lock = StepOrder(run), WriterLock(run)
        self.pruner = Pruner(run, retention, self.notices.append)
        self._divergence = Divergence(run, self.notices.append)
        self._slimmer = Slimmer(run, self.pruner, slim, self.notices.append)
        self.check_patterns = self._slimmer.check_patterns
        # With a local tier, the mark to leave in the place of the others. See `branches.py`.
        self.branch = _NO_BRANCH
        self._marked: str | None = None
        self._is_locked = self._holds_lock = self._has_taken_over = False
        self._claiming = threading.RLock()

    def recover(self, collective: Collective) -> None:
        """Before a resume. Everything is in the run's folder already."""

    def resumed(self, step: int | None, found: list[int], *, was_chosen: bool) -> None:
        self.order.resumed(step, found, was_chosen=was_chosen)

    def raise_failure(self) -> None:
        """It has no thread of its own."""

    def flush(self) -> None:
        """A step is durable once it is written."""

    def release(self) -> None:
        self._lock.release()

    def go_back(self, collective: Collective) -> None:
        """Set aside the steps after the one that was resumed."""
        order = self.order

        def on_rank_0() -> None:
            assert order.current is not None
            self._take_over()
            self._lock.check_held()
            self._run.go_back(order.current, order.abandoned, self.pruner.forget, pin=order.was_chosen)

        self._ensure_locked(collective)
        collective.on_rank_0(on_rank_0)
        for each in (order, self._divergence, self._slimmer):
            each.went_back()

    def admit(self, save: Save, step: int, force: bool) -> bool:
        """On the caller's thread: raise if the step may not be saved, and return False if it is there already.

        The ranks communicate here only on the first save, or when a step is saved again.
        """
        collective, order = save.collective, self.order
        self.check_patterns(save)
        # A bucket has no lock that could refuse, and may be down, so there a resumed run locks in the background.
        if order.found is None or self._run.folder.atomic_markers or step == order.current:
            self._ensure_locked(collective)
        order.check_next(step, force)
        if step == order.current and self.is_unchanged(save, step):
            return False
        # Rank 0 alone: a network file system would remember that the others found nothing there.
        if collective.rank == 0 and self._run.at(step).is_link():
            raise CheckpointExists(
                f"{self._run.at(step)} is a link, and saving would change what it points to. Remove the link."
            )
        return True

    def write(self, save: Save, step: int, on_arrays_read: Callable[[], None]) -> None:
        self._ensure_locked(save.collective)
        self.committed(save.collective, save.store(self.destination(step), on_arrays_read))
        self.clear_away(save.collective)

    def destination(self, step: int) -> Destination:
        run, order = self._run, self.order
        is_again = step == order.current

        def before_write() -> None:
            self._take_over()
            self._lock.check_held()
            run.finish_rollbacks(self.pruner.forget)

        return Destination(
            order.draft(step),
            before_write,
            before_commit=self._lock.check_held,
            sharing=self._sharing,
            previous=None if order.current is None else run.at(order.current),
            first_token=lambda: head.identity if is_again and (head := self._head(step)) else None,
            is_being_read=partial(followers.is_being_read, run.folder, step),
            judge=partial(self._divergence.judge, step, order.current),
        )

    def committed(self, collective: Collective, info: SaveInfo) -> None:
        """Report the step that has just become durable."""
        self.pruner.committed(info.step, info.metrics)
        self.pruner.last_finite = self._divergence.committed(info.step)
        self.order.committed(info.step)
        self._on_durable(info, collective.rank)

    def clear_away(self, collective: Collective) -> None:
        """Delete and slim the older steps."""

        def prune() -> None:
            self._lock.remove_leftovers()
            self.pruner.prune()

        collective.action = f"clear away old steps of {self._run.folder}"
        collective.outcome = f"Step {self.order.current} is saved."
        collective.on_rank_0(prune)
        self._slimmer.slim_due(collective, self._lock.check_held)

    def claim(self) -> int | None:
        """On rank 0, on any thread: become the run's writer, if it is not yet. Returns the step to count on from."""
        with self._claiming:
            self.order.current = self._acquire()
            self._take_over()
            return self.order.current

    def write_aside(self, save: Save, step: int, on_arrays_read: Callable[[], None]) -> None:
        """For a state that may hold half a step. It is no step of the run."""
        folder = self._run.interrupted(step)
        self._ensure_locked(save.collective)
        save.collective.on_rank_0(self._take_over)
        save.store(Destination(Draft(folder, replace=True), self._lock.check_held), on_arrays_read)
        save.collective.on_rank_0(lambda: self.pruner.prune_interrupted(but=folder))

    def is_unchanged(self, save: Save, step: int) -> bool:
        """Otherwise the save that replaces the step keeps its earlier metrics too."""

        def decide(stored: list[bool]) -> bool:
            earlier = manifest.decode_metrics(head.metrics) if (head := self._head(step)) else {}
            save.metrics = earlier | (save.metrics or {})
            return all(stored) and values.encode(save.metrics) == values.encode(earlier)

        collective = save.collective
        collective.on_rank_0(self.claim, int | None)
        return collective.gather_broadcast(lambda: is_stored(save, self._run.at(step)), decide, (bool, bool))

    def _head(self, step: int) -> Summary | None:
        with suppress(CheckpointError):
            return commit.summary(self._run.at(step))
        return None

    def _ensure_locked(self, collective: Collective) -> None:
        if not self._is_locked:
            self.order.current = collective.on_rank_0(self._acquire, int | None)
            self._is_locked = True

    def _acquire(self) -> int | None:
        """Returns the step to count on from."""
        order = self.order
        with self._claiming:
            if self._holds_lock:
                return order.current
            steps, self._holds_lock = self._lock.acquire(order.check_continues), True
        if order.found is not None or not steps:
            return order.current
        if order.first != steps[-1] + 1 and self.pruner.retention.active:
            self.pruner.spared = set(steps)
            warn(
                f"{self._run.folder} has steps up to {steps[-1]}, and resume was not called, so retention leaves them "
                "alone. To continue that run, first call `state, step = ckpt.resume(state)`."
            )
        return steps[-1]

    def _take_over(self) -> None:
        """Before each write. Only the first does anything, and with a local tier the first after each resume."""
        folder = self._run.folder
        with self._claiming:
            if not self._has_taken_over:
                committed = self._lock.stop_earlier_saves()
                self.order.check_continues()  # one of them may have committed meanwhile
                self.pruner.known, self._has_taken_over = committed, True
            if (branch := self.branch) != self._marked:
                if branch:
                    branches.mark(folder, branch)
                branches.remove_all(folder, but=branch)
                self._marked = branch
