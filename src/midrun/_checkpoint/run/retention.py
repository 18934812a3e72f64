"""The rules for which steps of a run are kept. `pruner.py` applies them."""

import difflib
import math
from collections.abc import Callable, Mapping
from typing import Any

from midrun._arguments import whole_number
from midrun._errors import warn


class Retention:
    """With no rule, everything is kept. Otherwise the newest step, and what any rule names."""

    def __init__(self, keep: int | None, keep_every: int | None, keep_best: tuple[str, str, int] | None) -> None:
        self.active = (keep, keep_every, keep_best) != (None, None, None)
        self.keeps_long_term = (keep_every, keep_best) != (None, None)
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

    def to_delete(self, steps: list[int], metrics_of: Callable[[int], Mapping[str, float] | None]) -> list[int]:
        """`metrics_of` gives None for a step that cannot be read. That one might be the best, and stays."""
        kept = {*self.newest(steps), *self._multiples(steps)}
        if self.metric is not None and len(kept) < len(steps):
            kept |= {*self.best(steps, metrics_of), *(step for step in steps if metrics_of(step) is None)}
        return [step for step in steps if step not in kept]

    def long_term(self, steps: list[int], metrics_of: Callable[[int], Mapping[str, float] | None]) -> set[int]:
        """Those that `keep_every` and `keep_best` name among these."""
        return {*self._multiples(steps), *(() if self.metric is None else self.best(steps, metrics_of))}

    def _multiples(self, steps: list[int]) -> list[int]:
        return [step for step in steps if self._every is not None and step % self._every == 0]

    def newest(self, steps: list[int]) -> list[int]:
        return steps[-self._newest :]

    def best(self, steps: list[int], metrics_of: Callable[[int], Mapping[str, float] | None]) -> list[int]:
        scores = (((metrics_of(step) or {}).get(self.metric or "", math.nan), step) for step in steps)
        ranked = sorted((self._sign * score, step) for score, step in scores if not math.isnan(score))
        return [step for _, step in ranked[: self._best]]
