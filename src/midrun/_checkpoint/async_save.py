"""Handing a snapshot to the background: what is copied, when, and who waits for the rest."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from midrun._checkpoint.background import Background
from midrun._io.snapshot import Snapshot
from midrun._io.staging import Loan, Recalled, Staging


class Handover:
    def __init__(self, overlap: bool, limit: int | None) -> None:
        self._overlap, self._staging = overlap, Staging(limit)
        self._loans: list[Loan] = []  # the one that the next optimizer step waits for
        self._unhook: Callable[[], object] | None = None

    def start(self, snapshot: Snapshot, background: Background, stack: ExitStack, *work: Callable[[], None]) -> None:
        """The background takes over the `stack`, once what is copied at once has been."""
        if self._overlap and snapshot.optimizers:
            from midrun._state.adapters.torch import overlap

            resting = overlap.Resting(snapshot.optimizers)
            steps, loan = [self._staging.hold(snapshot, resting.can_wait)], Loan(resting.watch)
            (loans := self._loans)[:] = [loan]
            if self._unhook is None:
                self._unhook = weakref.finalize(self, overlap.before_each_step(lambda: loans[0].wait()))
        else:
            self._staging.hold(snapshot)()
            steps, loan = [], Loan()
        snapshot.give_back, snapshot.optimizers = loan.give_back, []
        streams = any(pack.image is None for pack in snapshot.packs)
        if steps and not streams:
            steps.append(loan.give_back)
        elif not streams:
            loan.end()
        try:
            background.start(partial(self._work, stack.pop_all(), loan, [*steps, *work]))
            if streams:
                loan.wait()
        except BaseException:
            loan.recall()
            raise

    def _work(self, stack: ExitStack, loan: Loan, steps: list[Callable[[], None]]) -> None:
        """A method, so that the hook and the memory last even if the Checkpointer is dropped."""
        try:
            with suppress(Recalled), stack:
                for step in steps:
                    step()
        finally:
            loan.end()

    def release(self) -> None:
        self._staging.release()
        if self._unhook is not None:
            self._unhook()
