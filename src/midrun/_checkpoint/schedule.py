"""When a save is due: by the count of steps, or after so many seconds, which a `Trigger` watches for."""

import math
import re
import statistics
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from midrun._arguments import as_number, seconds, whole_number

_SHARE = re.compile(r"\s*(\S*?)\s*%\s*")


class Schedule:
    """`every`, as a number of steps, a duration, or a share of the wall time."""

    def __init__(self, every: int | str | timedelta, name: str = "every") -> None:
        self._steps, self._share, self.seconds = 0, 0.0, math.inf
        if (number := as_number(every)) is not None and 0 < number < 1:
            raise TypeError(f"{name} is a whole number of steps. For a share of the time, pass '{100 * number:g}%'.")
        if number is not None or not isinstance(every, str | timedelta):
            self._steps = whole_number(every, name, 1)
        elif isinstance(every, str) and (match := _SHARE.fullmatch(every)):
            self._share, self.seconds = _share(match[1], every, name), 0.0  # the first save measures the stall
        else:
            self.seconds = seconds(every, name, "a number of steps, a share of the time such as '2%',")
        self.is_timed, self.follows_stalls = not self._steps, bool(self._share)
        self.last: int | None = None
        self._after_save, self._stalls = self.seconds, deque[float](maxlen=3)

    def is_due(self, step: int) -> bool:
        if not self._steps:
            return False
        # A count of tokens or samples may jump over every multiple.
        last, self.last = self.last, step
        return step % self._steps == 0 or (last is not None and step // self._steps > last // self._steps)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """With a share, no save is due while one is being written: it would stall until that is done."""
        self.seconds = math.inf if self._share else self.seconds
        try:
            yield
        finally:
            self.seconds = self._after_save

    def stalled(self, seconds: float) -> None:
        """Within `saving`. The next save is due once training has run for long enough to pay for a stall."""
        self._stalls.append(seconds)  # the median, so that one outlier cannot put off saving for hours
        self._after_save = statistics.median_low(self._stalls) * (1 / self._share - 1)


def _share(number: str, every: str, name: str) -> float:
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", number) or not 0 < float(number) < 100:
        raise ValueError(
            f"As a share of the time, {name} is above '0%' and below '100%', such as '2.5%'; got {every!r}."
        )
    return float(number) / 100
