"""One job at a time on another thread, whose failure is never lost."""

import ctypes
import multiprocessing
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress


class Background:
    def __init__(self, what: str = "a background save") -> None:
        self._what = what
        self._done = threading.Event()
        self._done.set()
        self._failures: list[BaseException] = []
        self._process = os.getpid()
        # At exit this runs after Python has waited for the thread.
        weakref.finalize(self, _report, what, self._failures, self._process)

    def start(self, job: Callable[[], None]) -> None:
        done = threading.Event()

        def work() -> None:
            try:
                self.attempt(job)
            finally:
                done.set()

        self._done, self._process = done, os.getpid()
        # During exit, Python either starts no thread or does not wait for it.
        if threading.main_thread().is_alive():
            with suppress(RuntimeError):
                threading.Thread(target=work, name="midrun-save", daemon=False).start()
                return
        work()
        self.raise_failure()

    def attempt(self, job: Callable[[], None]) -> None:
        """Run it on this thread, and keep a failure for `raise_failure`."""
        try:
            job()
        except BaseException as error:
            self._failures.append(error)
            if multiprocessing.parent_process() is not None:
                # Such a process may end without running any exit handler.
                threading.Thread(target=self._end_child, name="midrun-exit").start()

    def _end_child(self) -> None:
        threading.main_thread().join()
        if self._failures:
            _print(self._what, self._failures)
            sys.stdout.flush()
            os._exit(1)

    def wait(self) -> None:
        self.join()
        self.raise_failure()

    def join(self) -> None:
        # A forked child has the event, but not the thread that would set it.
        if self._process == os.getpid():
            self._done.wait()

    def raise_failure(self) -> None:
        if self._failures:
            raise self._failures.pop(0)

    def is_idle(self) -> bool:
        return self._done.is_set() or self._process != os.getpid()


def _report(what: str, failures: list[BaseException], process: int) -> None:
    """Of failures that no call is left to raise. The process must then not end as if it had saved."""
    if failures and process == os.getpid():
        _print(what, failures)
        # No handler of Python's can set the status without skipping the others. C's run after all of them.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)


def _print(what: str, failures: list[BaseException]) -> None:
    for error in failures:
        print(f"midrun: {what} failed:", file=sys.stderr)
        traceback.print_exception(error)
    sys.stderr.flush()
