"""Noticing batches that were taken from a loader but not trained on, which a resume would skip.

A prefetcher in the training loop, or a peek at the first batch, has only one symptom: the first step after a start
takes more batches than the second. Steps of uneven size and data-dependent initialization have that symptom too, so at
first it is only a warning. It becomes an error if many later steps all take fewer batches, and then a restart in
mid-epoch takes the larger number again.
"""

import threading
from typing import NamedTuple

from midrun._errors import UnsupportedState, warn
from midrun._state.walk import Unsupported

_ADVICE = "prefetch with the DataLoader's num_workers and pin_memory, and move each batch to the device in the loop"
_IF_WRONG = "If every batch is trained on, pass Checkpointer(..., scratch='**lookahead')"
_STEADY_STEPS = 20


class _StepCount(NamedTuple):
    step: int
    taken: int  # the batches taken up to this step


class Lookahead:
    def __init__(self) -> None:
        self.taken = self.iterators = 0
        self.thread: int | None = None  # the thread that took the last batch
        # How many batches the first step after a start took, if all later steps take fewer.
        self.first_step: int | None = None
        self._counts: list[_StepCount] = []  # the first three that are reported after a start
        self._suspect_batches, self._steady_steps, self._last = 0, 0, (0, 0)
        self._warned = self._loaded_in_mid_epoch = False

    def on_load(self, first_step: int | None, *, in_mid_epoch: bool) -> None:
        self.thread, self.iterators, self.first_step, self._loaded_in_mid_epoch = None, 0, first_step, in_mid_epoch

    def require_same_thread(self, *, in_mid_epoch: bool) -> None:
        if self.thread in (None, threading.get_ident()):
            return
        if in_mid_epoch:
            raise Unsupported(
                f"is read on another thread, as by a prefetcher, so a resume would skip batches; {_ADVICE}"
            )
        self._warn("the loader is read on another thread, so a resume will skip any batches that a prefetcher holds")

    def on_step(self, step: int, *, resumed: bool) -> None:
        """Called whenever the `Checkpointer` is told a step, by `resume` or by `save`."""
        if resumed:
            self._counts, self._suspect_batches = [], 0
        if len(self._counts) < 3:
            self._on_first_steps(step)
        elif self._suspect_batches:
            self._on_later_step()

    def _on_first_steps(self, step: int) -> None:
        if self._counts and step == self._counts[-1].step:  # as when the steps count from 0, or micro-batches are saved
            self._counts.pop()
        if len(self._counts) == 1:
            self._refuse_repeated_lookahead(self.taken - self._counts[0].taken)
        self._counts.append(_StepCount(step, self.taken))
        if len(self._counts) == 3:
            (s0, n0), (s1, n1), (s2, n2) = self._counts
            self.first_step = None
            if s1 - s0 == s2 - s1 and n1 - n0 > max(n2 - n1, 1):
                self._suspect_batches, self._steady_steps, self._last = n1 - n0, 0, (self.taken, self.iterators)
                self._warn(
                    f"{n1 - n0} batches were taken from the loader up to step {s1}, and {n2 - n1} up to step {s2}. "
                    f"If a prefetcher or a peek took the difference, a resume will skip as many. {_IF_WRONG}. "
                    "Otherwise peek at the bare loader"
                )

    def _on_later_step(self) -> None:
        (taken, iterators), self._last = self._last, (self.taken, self.iterators)
        if iterators != self.iterators:  # a prefetcher fills up again at the start of each epoch
            return
        self._steady_steps += 1
        if self.taken - taken >= self._suspect_batches:
            self._suspect_batches = 0
        self.first_step = (
            self._suspect_batches if self._suspect_batches and self._steady_steps >= _STEADY_STEPS else None
        )

    def _refuse_repeated_lookahead(self, taken: int) -> None:
        if taken == self.first_step and (self._loaded_in_mid_epoch or self.iterators > 1):
            raise UnsupportedState(
                f"The first step after each start takes {taken} batches from the loader, and later steps take fewer. "
                "So a peek or a prefetcher makes each resume skip batches; nothing was saved. Peek at the bare loader; "
                f"{_ADVICE}. {_IF_WRONG}."
            )

    def _warn(self, finding: str) -> None:
        if not self._warned:
            self._warned = True
            warn(f"{finding}; {_ADVICE}.")
