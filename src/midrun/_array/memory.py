"""Page-aligned memory, and the fastest way to copy into it."""

import mmap
import sys
import threading
from contextlib import suppress

import numpy as np

PAGE = 4096
# Below this, a copy costs less than releasing the GIL.
SMALL = 1 << 16

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14
_MADV_WIPEONFORK = 18


def round_up(size: int) -> int:
    """Round a size up to whole pages."""
    return size + -size % PAGE


def allocate(size: int) -> memoryview:
    """Return zeroed, page-aligned memory of at least `size` bytes. On Linux a forked child sees it as zeros."""
    size = round_up(max(size, 1))
    # Align to huge pages: direct I/O on scattered small pages splits into many requests, and takes twice as long.
    slack = 2 * _HUGE_PAGE if size >= _HUGE_PAGE // 2 else 0
    memory = mmap.mmap(-1, size + slack, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        # Without WIPEONFORK, forking a loader's workers would make every page copy-on-write.
        for advice in (_MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with suppress(OSError):
                memory.madvise(advice)
    view = memoryview(memory)
    start = -address(view) % _HUGE_PAGE if slack else 0
    return view[start : start + size]


class Scratch(threading.local):
    """A page-aligned buffer for each thread."""

    _view: memoryview | None = None

    def get(self, size: int) -> memoryview:
        """Return this thread's buffer, grown to at least `size` bytes. The next call may return the same memory."""
        if self._view is None or len(self._view) < size:
            self._view = allocate(size)
        return self._view


def address(view: memoryview) -> int:
    return int(np.frombuffer(view, np.uint8).ctypes.data)


def copy(target: memoryview, source: memoryview) -> None:
    if len(source) < SMALL:
        target[:] = source
    else:
        # NumPy's vector loop releases the GIL, and beats the `rep movsb` that memcpy uses at these sizes.
        values = np.frombuffer(source, np.uint8)
        np.maximum(values, values, out=np.frombuffer(target, np.uint8))
