"""Noticing the signals that announce a preemption, and Ctrl-C.

A process has one handler for each signal, but may have several `Checkpointer`s. So this module installs the handlers
once, passes each signal on to every open listener, and restores the earlier handlers when the last listener closes.
Python lets only the main thread set handlers.
"""

import os
import signal
import threading
import weakref
from typing import Any

SIGNALS = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]

_listeners: "weakref.WeakSet[PreemptionListener]" = weakref.WeakSet()
_previous_handlers: dict[int, Any] = {}
_watchers: "weakref.WeakSet[InterruptWatcher]" = weakref.WeakSet()


class InterruptWatcher:
    """Records that Ctrl-C has raised `KeyboardInterrupt`, even if the script then catches it.

    It sees nothing if the script has installed a SIGINT handler of its own, which is left in place.
    """

    def __init__(self) -> None:
        self.has_seen = False
        _watchers.add(self)
        _swap_sigint_handler(signal.default_int_handler, _on_ctrl_c)

    def close(self) -> None:
        _watchers.discard(self)
        if not _watchers:
            _swap_sigint_handler(_on_ctrl_c, signal.default_int_handler)


def _swap_sigint_handler(old: Any, new: Any) -> None:
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT) is old:
        signal.signal(signal.SIGINT, new)


def _on_ctrl_c(number: int, frame: object) -> None:
    for watcher in _watchers:
        watcher.has_seen = True
    raise KeyboardInterrupt


class PreemptionListener:
    """While one is open, `SIGNALS` only set its `pending`. A second Ctrl-C raises `KeyboardInterrupt`."""

    def __init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise ValueError("preemption=True sets signal handlers, so make the Checkpointer in the main thread.")
        self.pending = 0  # the number of the signal that has arrived, if any
        self._reported = self._interrupted = False
        _listeners.add(self)
        self.arm()

    def arm(self) -> None:
        """Install the handlers.

        Call it again once the job has started: `jax.distributed.initialize` replaces them with a native handler, and
        Python cannot see that it has.
        """
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if number == signal.SIGINT and signal.getsignal(number) is signal.SIG_IGN:
                    continue  # a shell's background job ignores Ctrl-C, and must go on doing so
                _previous_handlers.setdefault(number, signal.signal(number, _on_preemption_signal) or signal.SIG_DFL)

    def serve(self) -> None:
        """Note that the program is being told of the preemption, so that `close` does not raise the signal again."""
        for listener in _listeners:
            listener._reported = True

    def close(self) -> None:
        """Stop listening. A signal that the program was never told of is raised now, so that it is not lost."""
        _listeners.discard(self)
        pending, self.pending = self.pending, 0
        if not _listeners and threading.current_thread() is threading.main_thread():
            _restore_handlers()
        if pending and not self._reported:
            signal.raise_signal(pending)


def listening() -> bool:
    """Whether any `PreemptionListener` is open."""
    return bool(_listeners)


def outlive_preemption() -> None:
    """Keep a loader's worker process alive through a preemption signal. Does nothing on macOS.

    Launchers signal the whole process group, and the trainer needs a few more batches before it can save.
    """
    if not hasattr(signal, "sigwaitinfo"):  # macOS lacks it
        return
    parent = os.getppid()

    def watch() -> None:
        # The parent stops its workers with SIGTERM too, so a signal from the parent must still end this process.
        while signal.sigwaitinfo(SIGNALS).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    threading.Thread(target=watch, name="midrun-signals", daemon=True).start()


def _on_preemption_signal(number: int, frame: object) -> None:
    if number == signal.SIGINT and _listeners:
        if any(listener._interrupted for listener in _listeners):
            for listener in _listeners:
                listener.pending = 0
            _on_ctrl_c(number, frame)
        os.write(2, b"midrun: saving and stopping at the end of this step. Press Ctrl-C again to stop at once.\n")
    for listener in _listeners:
        listener.pending, listener._interrupted = number, listener._interrupted or number == signal.SIGINT
    if not _listeners:
        _restore_handlers()
        signal.raise_signal(number)


def _restore_handlers() -> None:
    while _previous_handlers:
        number, handler = _previous_handlers.popitem()
        if signal.getsignal(number) is _on_preemption_signal:
            signal.signal(number, handler)


def _reset_in_child() -> None:
    """Give a forked child the original handlers. Otherwise `terminate()` would not end it."""
    _listeners.clear()
    _restore_handlers()


os.register_at_fork(after_in_child=_reset_in_child)
