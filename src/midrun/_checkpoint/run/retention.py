"""Which steps of a run are kept, and deleting the others. The `Checkpointer` and `midrun prune` both use this."""

import difflib
import math
from collections.abc import Callable, Mapping
from typing import Any

from midrun._arguments import whole_number
from midrun._checkpoint.run.metrics_cache import MetricsCache
from midrun._checkpoint.run.steps import Run
from midrun._errors import warn
from midrun._io.formats.native import commit
from midrun._io.storage import Folder

_CONFIRMED = 3  # of the newest steps; all of `keep` would be a request for each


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

    def to_delete(self, steps: list[int], metrics_of: Callable[[int], Mapping[str, float] | None]) -> list[int]:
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


class Pruner:
    """Applies a `Retention` to a run, with a number of requests that does not grow with the run."""

    def __init__(self, run: Run, retention: Retention) -> None:
        self._run, self.retention, self.metrics = run, retention, MetricsCache(run)
        self.known: set[int] = set()  # steps that were seen to be committed
        self.spared: set[int] = set()  # steps that may be another run's

    def committed(self, step: int, metrics: dict[str, float], *, replacing: list[int]) -> None:
        for gone in [step, *replacing]:
            self._forget(gone)
        self.metrics.note(step, metrics)

    def prune(self) -> None:
        """`select` among all committed steps, and `delete`."""
        if not self.retention.active:
            return
        run = self._run
        steps = [step for step in run.listed() if step in self.known or run.status(step) == "committed"]
        self.known = set(steps)
        old = self.select([step for step in steps if step not in self.spared])
        if self.retention.metric is not None:
            self.metrics.write_hints(sorted(self.known.difference(old)))
        self.delete(old)

    def select(self, steps: list[int]) -> list[int]:
        """Those of these steps that no rule keeps. It changes no file.

        The newest and the best steps stand in for those that go, so it first looks again that they are there.
        """
        while old := self._unwanted(steps):
            relied_on = {*steps[-_CONFIRMED:-1], *self._best(steps)} - set(old)
            if not (gone := {step for step in relied_on if self._run.status(step) != "committed"}):
                break
            for step in gone:
                self._forget(step)
            steps = [step for step in steps if step not in gone]
        return old

    def delete(self, steps: list[int]) -> None:
        for step in steps:
            self._forget(step)
            commit.remove(self._run.at(step))

    def prune_interrupted(self, *, but: Folder) -> None:
        """With any rule, only the last interrupted save is kept."""
        for other in self._run.all_interrupted() if self.retention.active else ():
            if other.path != but.path:
                commit.remove(other)

    def _unwanted(self, steps: list[int]) -> list[int]:
        """By the hints first, and then by the manifests of the steps that the outcome depends on."""
        if not self.retention.active:
            return []
        while True:
            old = self.retention.to_delete(steps, self.metrics.hinted)
            if not old or self.retention.metric is None or not self.metrics.distrust({*old, *self._best(steps)}):
                return old

    def _best(self, steps: list[int]) -> list[int]:
        return [] if self.retention.metric is None else self.retention.best(steps, self.metrics.hinted)

    def _forget(self, step: int) -> None:
        self.metrics.forget(step)
        self.known.discard(step)
