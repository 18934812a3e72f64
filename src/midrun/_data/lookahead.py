"""Noticing batches that were taken from a loader and not trained on, which a resume would skip.

A prefetcher in the loop, or a peek, shows only in that the first step of a start takes more batches than the second.
So does a first step that differs for a good reason, such as a data-dependent initialization. That is a warning; and an
error once a later start does the same at another step, which leaves no doubt.
"""

import threading

from midrun._errors import UnsupportedState, warn
from midrun._tree.walk import Unsupported

_ADVICE = "prefetch with the DataLoader's num_workers and pin_memory, and move each batch to the device in the loop"


class Lookahead:
    def __init__(self) -> None:
        self.taken = self.iterators = 0
        self.first_step: int | None = None  # the batches that a start's first step took, if the second took fewer
        self.thread: int | None = None  # that took the last batch
        self._counts: list[tuple[int, int]] = []  # steps, with the batches taken by then
        self._warned = self._in_epoch = False

    def on_load(self, first_step: int | None, *, in_epoch: bool) -> None:
        self.thread, self.iterators, self.first_step, self._in_epoch = None, 0, first_step, in_epoch

    def check_thread(self, *, in_epoch: bool) -> None:
        if self.thread in (None, threading.get_ident()):
            return
        if in_epoch:
            raise Unsupported(
                f"is read on another thread, as by a prefetcher, so a resume would skip batches; {_ADVICE}"
            )
        self._warn("the loader is read on another thread, so a resume will skip any batches that a prefetcher holds")

    def on_step(self, step: int, *, resumed: bool) -> None:
        if resumed:
            self._counts = []
        if len(self._counts) == 3:
            return
        if self._counts and step == self._counts[-1][0]:  # as when the steps count from 0, or micro-batches are saved
            self._counts.pop()
        self._counts.append((step, self.taken))
        if len(self._counts) == 2:
            self._check_first_step()
        elif len(self._counts) == 3:
            self.first_step = None
            (s0, n0), (s1, n1), (s2, n2) = self._counts
            if s1 - s0 == s2 - s1 and n1 - n0 > n2 - n1 > 0:
                self.first_step = n1 - n0
                self._warn(
                    f"{n1 - n0} batches were taken from the loader up to step {s1}, and {n2 - n1} up to step {s2}. "
                    "If a prefetcher or a peek took the difference, a resume in mid-epoch will be refused. "
                    "Peek at the bare loader"
                )

    def _check_first_step(self) -> None:
        # At the start of an epoch a prefetcher is empty, and fills up in an unbroken run too.
        (_, before), (_, after) = self._counts
        if after - before == self.first_step and (self._in_epoch or self.iterators > 1):
            self._counts.pop()
            raise UnsupportedState(
                f"The first step after this resume took {self.first_step} batches from the loader, as the first step "
                "of the start before did, and other steps take fewer. So a peek or a prefetcher has made this run "
                f"skip batches; nothing was saved. Peek at the bare loader; {_ADVICE}. Batches that a prefetcher held "
                "at the last save are left out of this epoch."
            )

    def _warn(self, finding: str) -> None:
        if not self._warned:
            self._warned = True
            warn(f"{finding}; {_ADVICE}.")
