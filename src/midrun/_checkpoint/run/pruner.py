"""Deleting the steps of a run that nothing keeps. The `Checkpointer` and `midrun prune` both use this.

Besides the rules of `retention.py`, three things keep a step, and keep it whole: a pin, a live follower, and being the
last finite step of a run that has diverged. Another process may add a pin, a follower or a metric at any moment, so
those are looked at again just before a step goes.
"""

from collections.abc import Callable
from functools import cache

from midrun._checkpoint.run import followers
from midrun._checkpoint.run.metrics_cache import MetricsCache
from midrun._checkpoint.run.retention import Retention
from midrun._checkpoint.run.steps import Run
from midrun._errors import warn
from midrun._io.formats.native import annotations, commit
from midrun._io.storage import Folder
from midrun._log import logger

_CONFIRMED = 3  # of the newest steps; all of `keep` would be a request for each
_BACKLOG = 10  # steps that only followers keep, before the user is told


class Pruner:
    """Applies a `Retention` to a run, with a number of requests that does not grow with the run."""

    def __init__(self, run: Run, retention: Retention, notify: Callable[[str], None] = warn) -> None:
        self._run, self.retention, self.metrics = run, retention, MetricsCache(run)
        self.known: set[int] = set()  # steps that were seen to be committed
        self.spared: set[int] = set()  # steps that may be another run's
        self.last_finite: set[int] = set()
        self._just_saved: int | None = None
        self._followed: set[int] = set()  # the steps that followers held at the last look
        self._annotations = cache(self._list_annotations)  # as they were at the last `select`
        self._notify, self._told_of_backlog, self._told_of_metric = notify, False, False

    def committed(self, step: int, metrics: dict[str, float]) -> None:
        self.forget(step)
        self.metrics.note(step, metrics)
        self._just_saved = step

    def prune(self) -> None:
        """`select` among all committed steps, and `delete`."""
        if not self.retention.active:
            return
        run = self._run
        steps = [step for step in run.listed() if step in self.known or run.status(step) == "committed"]
        self.known = set(steps)
        old = self.select([step for step in steps if step not in self.spared])
        if self.retention.metric is not None:
            self.metrics.write_hints(sorted(self.known.difference(old, self._followed)))
        for step in old:
            self.delete(step)

    def select(self, steps: list[int]) -> list[int]:
        """Those of these steps that nothing keeps. It changes no step.

        The newest and the best steps stand in for those that go, so it first looks again that they are there.
        """
        self._annotations.cache_clear()
        self._look_at_followers(steps)
        while old := self._unwanted(steps):
            relied_on = {*steps[-_CONFIRMED:], *self._best(steps)} - {*old, self._just_saved}
            if not (gone := {step for step in relied_on if self._run.status(step) != "committed"}):
                break
            for step in gone:
                self.forget(step)
            steps = [step for step in steps if step not in gone]
        return old

    def delete(self, step: int, is_another: Callable[[], bool] = lambda: False) -> bool:
        """One that `select` has given, unless there is a new reason to keep it, or another step has its number now."""
        self.forget(step)
        if is_gone := commit.remove(self._run.at(step), unless=lambda: is_another() or self._has_new_claim(step)):
            logger.info("deleted step %d of %s", step, self._run.folder)
        return is_gone

    def long_term(self) -> list[int]:
        """After `prune`: the steps that are left and not among the newest. Ask `must_stay_whole` of each."""
        steps = sorted(self.known - self.spared)
        return sorted(set(steps).difference(self.retention.newest(steps), self.last_finite, self._followed))

    def must_stay_whole(self, step: int) -> bool:
        return annotations.is_pinned(self._list_annotations(step)) or step >= followers.first_held(self._run.folder)

    def prune_interrupted(self, *, but: Folder) -> None:
        """With any rule, only the last interrupted save is kept."""
        for other in self._run.all_interrupted() if self.retention.active else ():
            if other.path != but.path and remove_unless_pinned(other):
                logger.info("deleted %s", other)

    def forget(self, step: int) -> None:
        self.metrics.forget(step)
        self.known.discard(step)

    def _unwanted(self, steps: list[int]) -> list[int]:
        """By the hints first, and then by the files of the steps that the outcome depends on."""
        confirmed: set[int] = set()
        while self.retention.active:
            by_rules = set(self.retention.to_delete(steps, self.metrics.hinted)) - self.last_finite
            old = by_rules - self._followed
            unsure = {*old, *self._best(steps)} - confirmed if old and self.retention.metric is not None else ()
            if not unsure:
                self._note_backlog(len(by_rules) - len(old))
                self._note_other_metric(steps, old)
                return [step for step in sorted(old) if not annotations.is_pinned(self._annotations(step))]
            for step in unsure:
                self.metrics.confirm(step, self._annotations(step))
            confirmed.update(unsure)
        return []

    def _look_at_followers(self, steps: list[int]) -> None:
        first = followers.first_held(self._run.folder)
        followed = {step for step in steps if step >= first}
        for step in self._followed - followed:  # it may have been scored
            self.metrics.forget(step)
        self._followed = followed

    def _note_backlog(self, count: int) -> None:
        if count >= _BACKLOG and not self._told_of_backlog:
            self._told_of_backlog = True
            logger.warning(
                "midrun: %d steps of %s are kept only because a follower has not reached them, and the run will grow "
                "until it does. Save less often, have it skip steps, or stop it. A dead one lets go in a minute.",
                *(count, self._run.folder),
            )

    def _note_other_metric(self, steps: list[int], old: set[int]) -> None:
        """An evaluator has scored steps, and none under the name that `keep_best` ranks by."""
        if (metric := self.retention.metric) is None or self._told_of_metric or not old or self._best(steps):
            return
        for step in old:
            found = self.metrics.of(step) or {}
            if annotations.has_late_metrics(self._annotations(step)) and metric not in found:
                self._told_of_metric = True
                self._notify(
                    f"keep_best ranks by {metric!r}, which no step has, so it keeps none. Step {step} was scored with "
                    f"{', '.join(map(repr, found))}. Is one misspelled?"
                )
                return

    def _has_new_claim(self, step: int) -> bool:
        return self._list_annotations(step) != self._annotations(step) or step >= followers.first_held(self._run.folder)

    def _list_annotations(self, step: int) -> list[str]:
        return annotations.among(commit.home(self._run.at(step)).list())

    def _best(self, steps: list[int]) -> list[int]:
        return [] if self.retention.metric is None else self.retention.best(steps, self.metrics.hinted)


def remove_unless_pinned(folder: Folder) -> bool:
    """For a step that has been set aside."""
    return commit.remove(folder, unless=lambda: annotations.is_pinned(folder.list()))
