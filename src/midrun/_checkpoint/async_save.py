"""Running a save in the background, while training changes the arrays that it is a snapshot of.

The arrays are copied to staging memory first. There are two exceptions, which the background reads under a `Lease`:

- Arrays that do not fit in the staging memory. The call of `save` waits until they are written.
- With `overlap`, arrays that only an optimizer changes. Its next step waits until they are copied.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from midrun._checkpoint.background import Background
from midrun._io.staging import Lease, Recalled, Staging
from midrun._state import adapters
from midrun._state.flatten import Flattened

# The rest of a save. It calls what it is given once it has read the live arrays.
Work = Callable[[Callable[[], None]], None]


class AsyncSaver:
    """Runs one save at a time."""

    def __init__(self, overlap: bool, staging_limit: int | None, shares: bool) -> None:
        self.background = Background()
        self._overlap, self._staging = overlap, Staging(staging_limit, mostly_unchanged=shares)
        self._leases: list[Lease] = []  # the one that the next optimizer step waits for
        self._unhook: Callable[[], object] | None = None

    @property
    def deferred_stall(self) -> float:
        """With `overlap`: the seconds for which the optimizer has waited for the last save."""
        return self._leases[0].waited if self._leases else 0.0

    def start(self, found: Flattened, cleanup: ExitStack, work: Work) -> None:
        """Returns when training may go on. The background takes over the `cleanup` once the first copy is made."""
        snapshot, finish_copy = found.snapshot, None
        if self._overlap and found.optimizers and (overlap := adapters.overlap()):
            deferred = overlap.defer(found.optimizers)
            finish_copy, lease = self._staging.hold(snapshot, deferred.can_wait), Lease(deferred.watch)
            (leases := self._leases)[:] = [lease]
            if self._unhook is None:
                self._unhook = weakref.finalize(self, overlap.before_each_step(lambda: leases[0].wait()))
        else:
            self._staging.hold(snapshot)()
            lease = Lease()
        is_staged = all(pack.image is not None for pack in snapshot.packs)
        if is_staged and finish_copy is None:
            lease.end()
        try:
            self.background.start(partial(self._run, cleanup.pop_all(), lease, finish_copy, is_staged, work))
            if not is_staged:
                lease.wait()
        except BaseException:
            lease.recall()
            raise

    def _run(
        self, cleanup: ExitStack, lease: Lease, finish_copy: Callable[[], None] | None, is_staged: bool, work: Work
    ) -> None:
        """A method, so that the hook and the memory last even if the Checkpointer is dropped."""
        try:
            with suppress(Recalled), cleanup:
                if finish_copy is not None:
                    finish_copy()
                    if is_staged:
                        lease.give_back()
                work(lease.give_back)
        finally:
            lease.end()

    def release(self) -> None:
        """Free the staging memory."""
        self._staging.release()
        if self._unhook is not None:
            self._unhook()
