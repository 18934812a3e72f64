"""Handing a snapshot to the background: what is copied, when, and who waits for the rest."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack

from midrun._engine.snapshot import Snapshot
from midrun._engine.staging import Loan, Staging
from midrun._run.background import Background


class Handover:
    def __init__(self, overlap: bool, limit: int | None) -> None:
        self._overlap, self._staging = overlap, Staging(limit)
        self._loans: list[Loan] = []  # the one that the next optimizer step waits for
        self._unhook: Callable[[], object] | None = None

    def start(self, snapshot: Snapshot, background: Background, stack: ExitStack, write: Callable[[], None]) -> None:
        """The background takes over the `stack`, once what is copied at once has been."""
        if self._overlap and snapshot.optimizers:
            from midrun._frameworks.torch import overlap

            resting = overlap.Resting(snapshot.optimizers)
            finish, loan = self._staging.hold(snapshot, resting.can_wait), Loan(resting.watch)
            if self._unhook is None:
                loans = self._loans
                self._unhook = weakref.finalize(self, overlap.before_each_step(lambda: loans[0].wait()))
        else:
            self._staging.hold(snapshot)()
            finish, loan = None, Loan()
        streams = any(pack.image is None for pack in snapshot.packs)
        self._loans[:], snapshot.give_back = [loan], loan.give_back

        taken = stack.pop_all()

        def work() -> None:
            try:
                with taken:
                    if finish is not None:
                        finish()
                    if not streams:
                        loan.give_back()
                    write()
            finally:
                loan.end()

        try:
            background.start(work)
        except BaseException:
            loan.end()
            raise
        if streams:
            loan.wait()

    def release(self) -> None:
        self._staging.release()
        if self._unhook is not None:
            self._unhook()
