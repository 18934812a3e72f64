"""When a save is due, and which steps are kept."""

import difflib
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from midrun._errors import warn

_UNITS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


def whole_number(value: Any, argument: str, least: int) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{argument} must be a whole number; got a {type(value).__name__}.") from None
    if number < least:
        raise ValueError(f"{argument} must be at least {least}; got {number}.")
    return number


def seconds(value: Any, complaint: str) -> float:
    """A positive number of seconds, or a duration with a unit."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]+)\s*", value) if isinstance(value, str) else None
    number = float(match[1]) * _UNITS.get(match[2], 0) if match else value
    if isinstance(number, bool) or not isinstance(number, int | float) or not 0 < number < math.inf:
        raise ValueError(f"{complaint} or a duration such as '30s', '10min' or '2h'; got {value!r}.")
    return float(number)


def flags(**given: Any) -> None:
    """The string "false" is true."""
    for argument, value in given.items():
        if isinstance(value, str):
            raise TypeError(f"{argument} is True or False; got the string {value!r}.")


def as_bytes(value: Any, argument: str) -> int:
    """A number of bytes, or a size with a unit."""
    if isinstance(value, float) and 2 <= value < math.inf:  # less would be meant as a share
        return int(value)
    if not isinstance(value, str | float):
        return whole_number(value, argument, 0)
    if not (match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([KMGT])(i?)B\s*", str(value))):
        raise ValueError(
            f"{argument} is a number of bytes, or a string with a unit, such as '512MiB' or '8GB'; got {value!r}."
        )
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("KMGT".index(match[2]) + 1))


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


class Retention:
    """With no rule, everything is kept. Otherwise the newest step, and what any rule names."""

    def __init__(self, keep: int | None, keep_every: int | None, keep_best: tuple[str, str, int] | None) -> None:
        self.active = (keep, keep_every, keep_best) != (None, None, None)
        self._newest = 1 if keep is None else whole_number(keep, "keep", 1)
        self._every = None if keep_every is None else whole_number(keep_every, "keep_every", 1)
        self.metric: str | None = None
        self._unseen, self._others = True, set[str]()
        if keep_best is not None:
            match keep_best:
                case (str(metric), "min" | "max" as direction, count):
                    self.metric, self._sign = metric, 1 if direction == "min" else -1
                    self._best = whole_number(count, "keep_best's count", 1)
                case _:
                    raise ValueError(
                        f"keep_best is (metric, 'min' or 'max', count), as in ('loss', 'min', 2); got {keep_best!r}."
                    )

    def wants(self, step: int, metrics: Mapping[str, Any] | None) -> bool:
        """Whether a rule would keep this step, which makes it due."""
        if metrics and self.metric is not None:
            if self.metric in metrics:
                self._unseen = False
                return True
            if self._unseen and metrics.keys() - self._others:
                self._others |= metrics.keys()
                for close in difflib.get_close_matches(self.metric, map(str, metrics), 1, 0.85):
                    warn(f"keep_best ranks by {self.metric!r}, and metrics has only {close!r}. Is one misspelled?")
        return self._every is not None and step % self._every == 0

    def doomed(self, steps: list[int], metrics_of: Callable[[int], Mapping[str, float] | None]) -> list[int]:
        """`metrics_of` gives None for a step that cannot be read. That one might be the best, and stays."""
        kept = set(steps[-self._newest :])
        if self._every is not None:
            kept |= {step for step in steps if step % self._every == 0}
        if self.metric is not None and len(kept) < len(steps):
            kept |= {*self.best(steps, metrics_of), *(step for step in steps if metrics_of(step) is None)}
        return [step for step in steps if step not in kept]

    def best(self, steps: list[int], metrics_of: Callable[[int], Mapping[str, float] | None]) -> list[int]:
        scores = (((metrics_of(step) or {}).get(self.metric or "", math.nan), step) for step in steps)
        ranked = sorted((self._sign * score, step) for score, step in scores if not math.isnan(score))
        return [step for _, step in ranked[: self._best]]


def as_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    numbers = {}
    for name, value in (metrics or {}).items():
        try:
            if not isinstance(name, str) or isinstance(value, str | bytes):
                raise TypeError
            numbers[name] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(
                f"metrics maps names to single numbers; got {name!r}: a {type(value).__name__}. "
                "Reduce it to one number, or put it in the state."
            ) from None
    return numbers
