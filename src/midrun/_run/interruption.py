"""Telling whether `save` is called between two steps, or in the middle of one that was cut short."""

import signal
import sys
import threading
from types import FrameType

from midrun._errors import Preempted

_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGALRM")
    if hasattr(signal, name)
]


def cause(handled: BaseException | None) -> str | None:
    """What has interrupted the loop, if anything has. `handled` is an exception whose handler the whole loop is in."""
    error = sys.exception()
    # The end of an iterator is how some loops end an epoch; and after `Preempted` no step has begun.
    if error is not None and error is not handled and not isinstance(error, StopIteration | Preempted):
        return f"while {type(error).__name__} was being handled"
    if (
        not threading.main_thread().is_alive()
        and not hasattr(sys, "ps1")
        and (error := getattr(sys, "last_value", None))
    ):
        return f"at exit, after {type(error).__name__}"
    handlers = (getattr(each, "func", each) for each in map(signal.getsignal, _SIGNALS))
    codes = {getattr(each, "__code__", None) or getattr(type(each).__call__, "__code__", None) for each in handlers}
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code in codes:
            return "from a signal handler"
        frame = frame.f_back
    return None
