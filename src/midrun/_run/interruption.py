"""Telling whether `save` is called between two steps, or in the middle of one that was cut short."""

import signal
import sys
import threading
import traceback

from midrun._errors import Preempted

_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGALRM")
    if hasattr(signal, name)
]


def handled() -> int:
    """Which exception is being handled. Only its id, since its traceback may hold a model that ran out of memory."""
    return id(sys.exception())


def cause(outer: int) -> str | None:
    """What has interrupted the loop, if anything has. `outer` is what was `handled` when the loop began."""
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
