"""Being the one writer of a run: its lock, and what earlier writers have left. Only rank 0 uses this."""

import weakref
from collections.abc import Callable
from contextlib import suppress

from midrun._checkpoint.run import folder_checks
from midrun._checkpoint.run.steps import LOCK_FILE, Run
from midrun._errors import CheckpointError
from midrun._io.formats.native import commit
from midrun._io.storage.folder import Folder, LockHandle


class WriterLock:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._handle: LockHandle | None = None
        self._leftovers: list[Folder] = []
        self.release: Callable[[], object] = lambda: None

    def acquire(self, check: Callable[[], list[int]]) -> list[int]:
        """Take the lock unless `check` raises, and return what that gives once it is held."""
        folder = self._run.folder
        folder_checks.check_is_run(folder)
        check()  # before the lock too, since in a bucket taking it stops the other writer
        folder.create()
        try:
            handle = folder.lock(LOCK_FILE)
        except BlockingIOError:
            raise CheckpointError(
                f"Another Checkpointer, in this process or another, is writing to {folder}; nothing was saved. "
                "Stop or close that one, or give this run a folder of its own."
            ) from None
        try:
            result = check()
        except BaseException:
            handle.release()
            raise
        self._handle, self.release = handle, weakref.finalize(self, handle.release)
        return result

    def check_held(self) -> None:
        if self._handle is not None and not self._handle.is_held():
            raise CheckpointError(
                f"Another Checkpointer has taken over {self._run.folder}; nothing was saved. "
                "Stop this run, or give it a folder of its own."
            )

    def stop_earlier_saves(self) -> set[int]:
        """So that none of them can commit. It looks at every step, and returns those that are committed."""
        committed, self._leftovers = self._run.inventory()
        for folder in self._leftovers:
            with suppress(OSError):
                commit.retire(folder)
        # In a bucket a save that was stopped may yet commit, so its files stay until ours is done.
        if self._run.folder.atomic_markers:
            self.remove_leftovers()
        folder_checks.remove_marks(self._run.folder)
        return committed

    def remove_leftovers(self) -> None:
        """The files of those saves, and of deletions that were killed."""
        while self._leftovers:
            with suppress(OSError, CheckpointError):
                commit.sweep(folder := self._leftovers.pop())
                folder.remove()
