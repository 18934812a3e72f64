"""The `midrun` logger. In a job, callers log on rank 0 alone."""

import logging
import sys

logger = logging.getLogger("midrun")


def announce(message: str) -> None:
    """Log at INFO. If logging is not set up to show that, and was not told to hide it, a terminal still does."""
    logger.info("%s", message)
    is_shown = logger.isEnabledFor(logging.INFO) and logger.hasHandlers()
    is_silenced = logger.level > logging.INFO or logger.manager.disable >= logging.INFO
    if not is_shown and not is_silenced and is_terminal():
        print(f"midrun: {message}", file=sys.stderr)


def is_terminal() -> bool:
    """Whether standard error is one. Programs replace it with all sorts of objects."""
    isatty = getattr(sys.stderr, "isatty", None)
    return bool(isatty and isatty())


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
