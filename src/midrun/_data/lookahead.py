"""Noticing batches that were taken from a loader and not trained on, which a resume would skip."""

import threading

from midrun._errors import warn
from midrun._tree.walk import Unsupported

_ADVICE = "prefetch with the DataLoader's num_workers and pin_memory, and move each batch to the device in the loop"


class Lookahead:
    def __init__(self) -> None:
        self.taken = 0
        self.thread: int | None = None  # that took the last batch
        self._counts: list[tuple[int, int]] = []  # steps, with the batches taken by then
        self._warned = False

    def check_thread(self, *, in_epoch: bool) -> None:
        if self.thread in (None, threading.get_ident()):
            return
        if in_epoch:
            raise Unsupported(
                f"is read on another thread, as by a prefetcher, so a resume would skip batches; {_ADVICE}"
            )
        self._warn("the loader is read on another thread, so a resume will skip any batches that a prefetcher holds")

    def on_step(self, step: int, *, resumed: bool) -> None:
        """A prefetcher fills up in the first step, which therefore takes more batches than the second."""
        if resumed:
            self._counts = []
        if len(self._counts) == 3:
            return
        if self._counts and step == self._counts[-1][0]:  # as when the steps count from 0, or micro-batches are saved
            self._counts.pop()
        self._counts.append((step, self.taken))
        if len(self._counts) == 3:
            (s0, n0), (s1, n1), (s2, n2) = self._counts
            if s1 - s0 == s2 - s1 and n1 - n0 > n2 - n1 > 0:
                self._warn(
                    f"{n1 - n0} batches were taken from the loader up to step {s1}, and {n2 - n1} up to step {s2}. "
                    "If a prefetcher or a peek took the difference, a resume will skip as many. Peek at the bare loader"
                )

    def _warn(self, finding: str) -> None:
        if not self._warned:
            self._warned = True
            warn(f"{finding}; {_ADVICE}.")
