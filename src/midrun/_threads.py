"""Running jobs side by side. `concurrent.futures` refuses work once Python exits, when a last save may run."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

Job = Callable[[], None]
T = TypeVar("T")
R = TypeVar("R")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def each(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """`map`, on up to this many threads."""
    results: dict[int, R] = {}

    def one(number: int) -> None:
        results[number] = function(items[number])

    run((partial(one, number) for number in range(len(items))), min(threads, len(items)))
    return [results[number] for number in range(len(items))]


def run(jobs: Iterable[Job], threads: int) -> None:
    """Run the jobs on this thread and `threads - 1` others; stop at the first error, and raise it.

    Jobs are drawn one at a time, each by the thread that then runs it.
    """
    source, drawing = iter(jobs), threading.Lock()
    errors: list[BaseException] = []

    def work(done: threading.Event) -> None:
        try:
            while not errors:
                with drawing:
                    job = next(source, None)
                if job is None:
                    break
                job()
        except BaseException as error:
            errors.append(error)
        finally:
            done.set()

    waiting = []
    try:
        # Some Python versions start no thread during exit; then this one does the work.
        with suppress(RuntimeError):
            for _ in range(threads - 1):
                done = threading.Event()
                threading.Thread(target=work, args=(done,), name="midrun-worker").start()
                waiting.append(done)
    except BaseException as error:
        errors.append(error)
    work(threading.Event())
    # Even after Ctrl-C, no job may outlive this call: it would go on changing files or targets.
    while waiting:
        try:
            waiting[-1].wait()
            waiting.pop()
        except BaseException as error:
            errors.append(error)
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()
