"""A progress bar of bytes, on a terminal only."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from midrun._log import is_terminal

_DELAY = 1.0  # seconds before a bar that nobody asked for appears
_REFRESH = 0.1


class Progress:
    """Counts the work. Any thread may advance it."""

    def __init__(self) -> None:
        self.total = self.done = 0
        self.is_shown = False  # if not, nobody need work out the total
        self._lock = threading.Lock()

    def expect(self, count: int) -> None:
        self.total += count

    def advance(self, count: int) -> None:
        with self._lock:
            self.done += count


@contextmanager
def progress_bar(action: str, wanted: bool | None = None, *, total: int = 0, rank: int = 0) -> Iterator[Progress]:
    """With `wanted=None` the bar appears once the work has taken a second. Only rank 0 draws one."""
    progress, ended = Progress(), threading.Event()
    progress.expect(total)
    drawer = threading.Thread(target=_draw, args=(action, progress, 0 if wanted else _DELAY, ended), name="midrun-bar")
    if (wanted is None or wanted) and rank == 0 and is_terminal():
        with suppress(RuntimeError):  # Python is exiting
            drawer.start()
            progress.is_shown = True
    try:
        yield progress
    finally:
        ended.set()
        if drawer.is_alive():
            drawer.join()


def _draw(action: str, progress: Progress, delay: float, ended: threading.Event) -> None:
    if delay and ended.wait(delay):
        return
    from rich import console
    from rich import progress as bars

    with bars.Progress(
        *(action, bars.BarColumn(), bars.DownloadColumn(binary_units=True), bars.TimeRemainingColumn()),
        console=console.Console(stderr=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task, is_last = bar.add_task(action, total=None), False
        while not is_last:
            is_last = ended.wait(_REFRESH)
            bar.update(task, total=progress.total or None, completed=min(progress.done, progress.total), refresh=True)
