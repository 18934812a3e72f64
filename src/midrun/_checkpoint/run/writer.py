"""Adding steps to a run: a `Save`, between the checks that come before it and the retention that follows."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from midrun._checkpoint.run import followers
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
from midrun._io.formats.native.manifest import Summary
from midrun._io.sharing import Sharing


class RunWriter:
    """Every rank has one. Rank 0 alone locks and deletes."""

    def __init__(self, run: Run, retention: Retention, *, shares: bool = False, slim: Iterable[str] = ()) -> None:
        self.notices: list[str] = []  # from the background, for the caller's thread to warn of
        self._run, self._sharing = run, Sharing(shares, self.notices.append)
        self.order, self.lock = StepOrder(run), WriterLock(run)
        self.pruner = Pruner(run, retention, self.notices.append)
        self._divergence = Divergence(run, self.notices.append)
        self._slimmer = Slimmer(run, self.pruner, slim, self.notices.append)
        self._is_locked = self._has_taken_over = False

    def go_back(self, collective: Collective) -> None:
        """Set aside the steps after the one that was resumed."""
        order = self.order

        def on_rank_0() -> None:
            assert order.current is not None
            self._take_over()
            self.lock.check_held()
            self._run.go_back(order.current, order.abandoned, pin=order.was_chosen)

        self._ensure_locked(collective)
        collective.on_rank_0(on_rank_0)
        for step in order.abandoned:
            self.pruner.forget(step)
        for each in (order, self._divergence, self._slimmer):
            each.went_back()

    def admit(self, save: Save, step: int, force: bool) -> bool:
        """On the caller's thread: raise if the step may not be saved, and return False if it is there already.

        The ranks communicate here only on the first save, or when a step is saved again.
        """
        collective, order = save.collective, self.order
        self._slimmer.check_patterns(save)
        # A bucket has no lock that could refuse, and may be down, so there a resumed run locks in the background.
        if order.found is None or self._run.folder.atomic_markers or step == order.current:
            self._ensure_locked(collective)
        order.check_next(step, force)
        if step == order.current and self._is_unchanged(save, step):
            return False
        # Rank 0 alone: a network file system would remember that the others found nothing there.
        if collective.rank == 0 and self._run.at(step).is_link():
            raise CheckpointExists(
                f"{self._run.at(step)} is a link, and saving would change what it points to. Remove the link."
            )
        return True

    def write(self, save: Save, step: int, on_arrays_read: Callable[[], None]) -> SaveInfo:
        run, order = self._run, self.order
        self._ensure_locked(save.collective)
        is_again = step == order.current

        def before_write() -> None:
            self._take_over()
            self.lock.check_held()
            run.finish_rollbacks()

        destination = Destination(
            order.draft(step),
            before_write,
            before_commit=self.lock.check_held,
            sharing=self._sharing,
            previous=None if order.current is None else run.at(order.current),
            first_token=lambda: head.identity if is_again and (head := self._head(step)) else None,
            is_being_read=partial(followers.is_being_read, run.folder, step),
            judge=partial(self._divergence.judge, step, order.current),
        )
        info = save.store(destination, on_arrays_read)
        self.pruner.committed(step, info.metrics)
        self.pruner.last_finite = self._divergence.committed(step)
        order.committed(step)
        return info

    def prune(self, collective: Collective) -> None:
        """After `write`: delete and slim the older steps."""

        def on_rank_0() -> None:
            self.lock.remove_leftovers()
            self.pruner.prune()

        collective.action = f"clear away old steps of {self._run.folder}"
        collective.outcome = f"Step {self.order.current} is saved."
        collective.on_rank_0(on_rank_0)
        self._slimmer.slim_due(collective, self.lock.check_held)

    def write_aside(self, save: Save, step: int, on_arrays_read: Callable[[], None]) -> None:
        """For a state that may hold half a step. It is no step of the run."""
        folder = self._run.interrupted(step)
        self._ensure_locked(save.collective)
        save.collective.on_rank_0(self._take_over)
        save.store(Destination(Draft(folder, replace=True), self.lock.check_held), on_arrays_read)
        save.collective.on_rank_0(lambda: self.pruner.prune_interrupted(but=folder))

    def _is_unchanged(self, save: Save, step: int) -> bool:
        """Otherwise the save that replaces the step keeps its earlier metrics too."""

        def decide(stored: list[bool]) -> bool:
            earlier = manifest.decode_metrics(head.metrics) if (head := self._head(step)) else {}
            save.metrics = earlier | (save.metrics or {})
            return all(stored) and values.encode(save.metrics) == values.encode(earlier)

        collective = save.collective
        collective.on_rank_0(self._take_over)
        return collective.gather_broadcast(lambda: is_stored(save, self._run.at(step)), decide, (bool, bool))

    def _head(self, step: int) -> Summary | None:
        with suppress(CheckpointError):
            return commit.summary(self._run.at(step))
        return None

    def _ensure_locked(self, collective: Collective) -> None:
        if not self._is_locked:
            self.order.current = collective.on_rank_0(self._lock, int | None)
            self._is_locked = True

    def _lock(self) -> int | None:
        """Returns the step to count on from."""
        order = self.order
        steps = self.lock.acquire(order.check_continues)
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
        """Once, before the first write."""
        if not self._has_taken_over:
            committed = self.lock.stop_earlier_saves()
            self.order.check_continues()  # one of them may have committed meanwhile
            self.pruner.known, self._has_taken_over = committed, True
