"""Telling the user of a durable save: the log line, and `on_saved`."""

import threading
from collections.abc import Callable
from functools import partial

from midrun._checkpoint.background import Background
from midrun._checkpoint.save import SaveInfo
from midrun._errors import CheckpointError
from midrun._log import logger, size


class Reporter:
    """An exception in `on_saved` does not fail the save. It is kept apart, so that it cannot stop the next one."""

    def __init__(self, on_saved: Callable[[SaveInfo], object] | None) -> None:
        if on_saved is not None and not callable(on_saved):
            raise TypeError(f"on_saved is a function that takes a SaveInfo; got a {type(on_saved).__name__}.")
        self._on_saved, self._failures = on_saved, Background("on_saved")
        self._calling: int | None = None  # the thread that is in `on_saved`

    def saved(self, info: SaveInfo) -> None:
        """On rank 0, in the background."""
        shared = f" ({size(info.bytes_written)} of it new)" * (info.bytes_written < info.bytes)
        logger.info(
            "saved step %d to %s: %s%s in %.2f s, with training stalled for %.3f s",
            *(info.step, info.path, size(info.bytes), shared, info.write_seconds, info.stall_seconds),
        )
        if self._on_saved is not None:
            self._failures.attempt(partial(self._call, self._on_saved, info))

    def raise_failure(self) -> None:
        if self._calling != threading.get_ident():
            self._failures.raise_failure()

    def refuse_within_callback(self, method: str) -> None:
        if self._calling == threading.get_ident():
            raise CheckpointError(
                f"on_saved cannot call the Checkpointer's {method}, which waits for on_saved to return. Set a flag "
                "there, and call it from the loop."
            )

    def _call(self, on_saved: Callable[[SaveInfo], object], info: SaveInfo) -> None:
        self._calling = threading.get_ident()
        try:
            on_saved(info)
        except BaseException as error:
            error.add_note(f"Raised by on_saved for step {info.step}, which is saved.")
            raise
        finally:
            self._calling = None
