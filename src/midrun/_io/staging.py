"""Staging: copying a snapshot's arrays to host memory, so that training can go on while they are written."""

import itertools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial

from midrun import _threads
from midrun._array import memory
from midrun._array.views import Pinner, ShardView
from midrun._errors import CheckpointError, warn
from midrun._io.formats.native import checksums
from midrun._io.snapshot import Digests, PackPlan, Snapshot
from midrun._io.storage import headroom

_COPY = 8 << 20


class Recalled(CheckpointError):
    """Tells the other ranks that the save was dropped. This rank has already raised `KeyboardInterrupt`."""


class Lease:
    """A background save's right to read live arrays. Whoever would change them waits until it has ended."""

    def __init__(self, watch: Callable[[], None] = lambda: None) -> None:
        """`watch` raises if it sees that one has changed."""
        self._watch, self._returned, self._recalled, self._process = watch, threading.Event(), False, os.getpid()
        self.waited = 0.0  # seconds, by all who have

    def give_back(self) -> None:
        """By the save, once it has read them. Raises if what it has read may be torn."""
        try:
            if self._recalled:
                raise Recalled("The save was interrupted while it was reading the state, and was dropped.")
            self._watch()
        finally:
            self.end()

    def recall(self) -> None:
        """By the caller, who was interrupted and may go on to change them."""
        self._recalled = not self._returned.is_set()
        self._returned.set()

    def end(self) -> None:
        self._watch = lambda: None
        self._returned.set()

    def wait(self) -> None:
        # A forked child has the event, but not the thread that would set it.
        if self._process == os.getpid() and not self._returned.is_set():
            started = time.monotonic()
            self._returned.wait()
            self.waited += time.monotonic() - started


class Staging:
    """Memory that is kept between saves, since copying into fresh pages is several times slower."""

    def __init__(self, limit: int | None = None, *, mostly_unchanged: bool = False) -> None:
        """With `mostly_unchanged`, host memory is hashed first, and copied only where it differs from the last copy."""
        self._limit, self._warned, self._mostly_unchanged = limit, False, mostly_unchanged
        self._digests: dict[int, Digests] = {}  # of what the memory holds, by the offset of each pack
        self._process = os.getpid()  # that has written it. A forked child sees zeros
        self._memory: memoryview | None = None
        self._unpin: weakref.finalize[..., Staging] | None = None

    def hold(self, snapshot: Snapshot, can_wait: Callable[[ShardView], bool] | None = None) -> Callable[[], None]:
        """Copy as many packs as fit, and return what copies the views that can wait. Other packs stay live."""
        packs = self._fitting(snapshot.packs)
        total = sum(memory.round_up(pack.size) for pack in packs)
        if self._memory is None or len(self._memory) < total:
            self.release()
            # Spare room, free until touched, so that a state that grows a little keeps its warm pages.
            spare = min(total // 16, 32 << 20, math.inf if self._limit is None else self._limit - total)
            try:
                self._memory = memory.allocate(total + int(spare))
            except OSError as error:
                raise CheckpointError(
                    f"Could not get {total >> 20} MiB of memory for a copy of the state ({error.strerror}); nothing "
                    "was saved. Pass a smaller staging_limit=, or 0 to copy nothing; or raise ulimit -v."
                ) from error
        elsewhere = [view for pack in packs for view in pack.views if view.raw is None]
        pinner = next(filter(None, (view.pinner() for view in elsewhere)), None)
        if pinner is not None and self._unpin is None:
            pinner.pin(memory.address(self._memory), len(self._memory))
            self._unpin = weakref.finalize(self, _unpin, pinner, self._memory)
            self._unpin.atexit = False
        jobs: dict[bool, list[_threads.Job]] = {False: [], True: []}
        position, held = 0, self._digests if self._process == os.getpid() else {}
        self._digests, self._process = {}, os.getpid()
        for pack in packs:
            image = pack.image = self._memory[position : position + memory.round_up(pack.size)]
            before, self._digests[position] = held.get(position, {}), pack.digests
            for later, first, end, raw in _runs(pack, can_wait, self._mostly_unchanged):
                for at in range(first, end, _COPY):
                    out = image[at : min(at + _COPY, end)]
                    if raw is None:
                        jobs[later].append(partial(pack.export, at, out))
                    else:
                        jobs[later].append(partial(_update, out, raw[at - first :], at, before, pack.digests))
            position += len(image)
        # Small arrays are copied under the GIL, where more threads would only fight for it.
        large = total // memory.SMALL >= sum(len(pack.pieces) for pack in packs)
        _threads.run(jobs.pop(False), min(1 + total // _COPY, _threads.cores(), 8) if large else 1)

        def finish() -> None:
            # On one thread, since training has the others.
            _threads.run(jobs.pop(True), 1)
            for pack in packs:
                pack.views = []

        return finish

    def release(self) -> None:
        if self._unpin is not None:
            self._unpin()
        self._memory, self._unpin, self._digests = None, None, {}

    def _fitting(self, packs: list[PackPlan]) -> list[PackPlan]:
        sizes, held = [memory.round_up(pack.size) for pack in packs], len(self._memory or b"")
        if sum(sizes) <= held:
            return packs
        room = max(held, headroom.for_staging(held)) if self._limit is None else self._limit
        fitting = []
        for pack, size in zip(packs, sizes, strict=True):
            if size <= room:
                fitting.append(pack)
                room -= size
        if len(fitting) < len(packs) and self._limit is None and not self._warned:
            self._warned = True
            warn(
                f"there is too little free memory for a copy of the state ({sum(sizes) >> 20} MiB), so each save "
                "waits until the rest is written. Pass staging_limit= to choose the size of the copy."
            )
        return fitting


def _runs(
    pack: PackPlan, can_wait: Callable[[ShardView], bool] | None, large_apart: bool
) -> Iterator[tuple[bool, int, int, memoryview | None]]:
    """Stretches of the pack's bytes: whether each can wait, its start and its end.

    With `large_apart`, each large piece in host memory is a stretch of its own, and comes with its bytes.
    """
    if can_wait is None and not large_apart:
        yield False, 0, pack.size, None
        return

    def kind(number: int) -> tuple[bool, int | None]:
        view = pack.views[number]
        is_apart = large_apart and view.raw is not None and len(view.raw) >= memory.SMALL
        return can_wait is not None and can_wait(view), number if is_apart else None

    start = 0
    for (later, apart), run in itertools.groupby(range(len(pack.pieces)), kind):
        size = sum(pack.pieces[number].size for number in run)
        yield later, start, start + size, None if apart is None else pack.views[apart].raw
        start += size


def _update(out: memoryview, source: memoryview, offset: int, before: Digests, after: Digests) -> None:
    """Copy those blocks from the start of `source` that `out`, at this offset in its pack, does not hold already."""
    for at in range(0, len(out), checksums.BLOCK):
        block = out[at : at + checksums.BLOCK]
        key, live = (offset + at, len(block)), source[at : at + len(block)]
        if before.get(key) != (digest := checksums.digest(live)):
            memory.copy(block, live)
            digest = checksums.digest(block)  # of the copy, since another thread may be changing the source
        after[key] = digest


def _unpin(pinner: Pinner, pinned: memoryview) -> None:
    pinner.unpin(memory.address(pinned))
