"""Telling whether `save` is called between two steps, or in the middle of one that was cut short."""

import signal
import sys
import threading
import traceback

from midrun._errors import Preempted
from midrun._signals import InterruptWatcher

_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGALRM")
    if hasattr(signal, name)
]


class Interruptions:
    """Of the loop that begins when this is made."""

    def __init__(self) -> None:
        # Only its id, since its traceback may hold a model that ran out of memory.
        self._outer = id(sys.exception())
        self._watcher = InterruptWatcher()
        self._cut: int | None = None  # the first step that `save` was called with after Ctrl-C

    def on_step(self, step: int) -> None:
        if self._watcher.has_seen:
            self._watcher.has_seen, self._cut = False, step
        elif step != self._cut:
            self._cut = None

    def excuse(self) -> None:
        """A Ctrl-C within `save` came between two steps."""
        self._watcher.has_seen = False

    def cause(self) -> str | None:
        """What has interrupted the loop, if anything has."""
        return _on_stack(self._outer) or (None if self._cut is None else "after Ctrl-C")

    def close(self) -> None:
        self._watcher.close()


def _on_stack(outer: int) -> str | None:
    """`outer` is the id of the exception that was being handled when the loop began."""
    handlers = (getattr(each, "func", each) for each in map(signal.getsignal, _SIGNALS))
    codes = {getattr(each, "__code__", None) or getattr(type(each).__call__, "__code__", None) for each in handlers}
    if any(frame.f_code in codes for frame, _ in traceback.walk_stack(sys._getframe())):
        return "from a signal handler"
    error = sys.exception()
    # The end of an iterator is how some loops end an epoch; and after `Preempted` no step has begun.
    if error is not None and id(error) != outer and not isinstance(error, StopIteration | Preempted):
        by_signal = any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
        if by_signal or not isinstance(error, SystemExit) or error.code:
            return f"while {type(error).__name__} was being handled"
    if not threading.main_thread().is_alive() and not hasattr(sys, "ps1") and hasattr(sys, "last_value"):
        return f"at exit, after {type(sys.last_value).__name__}"
    return None
