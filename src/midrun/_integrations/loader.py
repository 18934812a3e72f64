"""A resumable loader for a trainer, which says when an epoch begins. So it need not be guessed from the loop."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from midrun._data.iterable import length
from midrun._data.loader import ResumableLoader


class TrainerLoader(ResumableLoader[Any]):
    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader._loader if isinstance(loader, ResumableLoader) else loader, as_bare=True)
        self._is_cut_short, self._to_skip = False, 0
        self._cycled = False  # finding that out searches the whole heap

    def set_epoch(self, epoch: int) -> None:
        while self._epoch < epoch:
            self._is_cut_short = False
            # A trainer takes exactly `len(loader)` batches, and never asks for the epoch's end.
            if not (self._has_given_all() and next(self._rest(), self) is self):
                self._abandon_epoch()

    def close(self) -> None:
        """Ends its workers."""
        self._interrupt()

    def cut_epoch_short(self) -> None:
        """It has no more batches."""
        self._is_cut_short = True

    def skip(self, batches: int) -> None:
        """At the start of the next epoch, as a stock trainer does after its own resume."""
        self._to_skip = batches

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        count, self._to_skip = self._to_skip, 0
        if self._is_cut_short:
            return iter(())
        if count and self._producer.skip(count):
            self._position, count = self._position + count, 0
        return itertools.islice(self._rest(), count, None)

    def _rest(self) -> Iterator[Any]:
        iterator = super().__iter__()
        self._loop_has_left = False
        return iterator

    def _has_given_all(self) -> bool:
        return bool(self._position) and self._position == length(self._loader)

    def _loop_is_done_counting(self) -> bool:
        return False

    def _may_rerun_top_of_epoch(self) -> bool:
        """The integration holds back the trainer's events for an epoch that has begun."""
        return False
