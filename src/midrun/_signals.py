"""Noticing the signals that announce a preemption, and Ctrl-C."""

import os
import signal
import threading
import weakref
from typing import Any

SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)]

_listeners: "weakref.WeakSet[PreemptionListener]" = weakref.WeakSet()
_previous: dict[int, Any] = {}
_watchers: "weakref.WeakSet[InterruptWatcher]" = weakref.WeakSet()


class InterruptWatcher:
    """Notes that Ctrl-C has raised `KeyboardInterrupt`, which the script may catch. A script's own handler stays."""

    def __init__(self) -> None:
        self.has_seen = False
        _watchers.add(self)
        _exchange(signal.default_int_handler, _interrupt)

    def close(self) -> None:
        _watchers.discard(self)
        if not _watchers:
            _exchange(_interrupt, signal.default_int_handler)


def _exchange(old: Any, new: Any) -> None:
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT) is old:
        signal.signal(signal.SIGINT, new)


def _interrupt(number: int, frame: object) -> None:
    for watcher in _watchers:
        watcher.has_seen = True
    raise KeyboardInterrupt


class PreemptionListener:
    """While there is one, the signals only set `pending`. A second Ctrl-C interrupts as ever."""

    def __init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise ValueError("preemption=True sets signal handlers, so make the Checkpointer in the main thread.")
        self.pending = 0
        self._served = self._interrupted = False
        _listeners.add(self)
        self.arm()

    def arm(self) -> None:
        """May be called again: `jax.distributed.initialize` sets a native handler, which Python cannot see."""
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if number == signal.SIGINT and signal.getsignal(number) is signal.SIG_IGN:
                    continue  # a job in the background of a shell
                _previous.setdefault(number, signal.signal(number, _handle) or signal.SIG_DFL)

    def serve(self) -> None:
        """The program is being told of the preemption, so no listener need deliver it."""
        for listener in _listeners:
            listener._served = True

    def close(self) -> None:
        """A signal that came too late to be served is delivered now, as it would have been without us."""
        _listeners.discard(self)
        pending, self.pending = self.pending, 0
        if not _listeners and threading.current_thread() is threading.main_thread():
            _restore()
        if pending and not self._served:
            signal.raise_signal(pending)


def listening() -> bool:
    return bool(_listeners)


def outlive_preemption() -> None:
    """For a loader's worker. Launchers signal the whole process group, and the trainer needs a few more batches."""
    if not hasattr(signal, "sigwaitinfo"):
        return
    parent = os.getppid()

    def watch() -> None:
        # The parent ends its workers with the same signal.
        while signal.sigwaitinfo(SIGNALS).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    threading.Thread(target=watch, name="midrun-signals", daemon=True).start()


def _handle(number: int, frame: object) -> None:
    if number == signal.SIGINT and _listeners:
        if any(listener._interrupted for listener in _listeners):
            for listener in _listeners:
                listener.pending = 0
            _interrupt(number, frame)
        os.write(2, b"midrun: saving and stopping at the end of this step. Press Ctrl-C again to stop at once.\n")
    for listener in _listeners:
        listener.pending, listener._interrupted = number, listener._interrupted or number == signal.SIGINT
    if not _listeners:
        _restore()
        signal.raise_signal(number)


def _restore() -> None:
    while _previous:
        number, handler = _previous.popitem()
        if signal.getsignal(number) is _handle:
            signal.signal(number, handler)


def _leave() -> None:
    # Or `terminate()` would not end a forked child.
    _listeners.clear()
    _restore()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave)
