"""When a save is due by the count of steps."""

import math

from midrun._arguments import seconds, whole_number


class Schedule:
    """`every`, as steps or as `seconds`. A `Trigger` watches the clock."""

    def __init__(self, every: int | str) -> None:
        self._steps, self.seconds = 0, math.inf
        if isinstance(every, str):
            self.seconds = seconds(every, "every is a number of steps")
        else:
            self._steps = whole_number(every, "every", 1)
        self.last: int | None = None

    def is_due(self, step: int) -> bool:
        if not self._steps:
            return False
        # A count of tokens or samples may jump over every multiple.
        last, self.last = self.last, step
        return step % self._steps == 0 or (last is not None and step // self._steps > last // self._steps)
