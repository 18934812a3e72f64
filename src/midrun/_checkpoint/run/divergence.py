"""Noticing that a run has diverged, and which step is its way back. Only rank 0 uses this.

A leaf has diverged if it holds NaN or infinity that it did not hold in the step before. One that always has, such as a
mask, holds it by design. Each manifest lists both kinds, so the newest step alone tells retention what to keep, also
after a restart. Each leaf has its own way back, so that a harmless NaN cannot hide a divergence that follows it. Only
once a weight has diverged do later leaves share its way back.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from midrun._checkpoint.run.steps import Run
from midrun._checkpoint.watch import Finding
from midrun._errors import CheckpointError
from midrun._io import nonfinite, read, tree
from midrun._io.formats.native import commit
from midrun._io.formats.native.manifest import NonFinite
from midrun._io.formats.native.source import open_native
from midrun._io.source import Source
from midrun._io.storage import Folder


class Divergence:
    def __init__(self, run: Run, notify: Callable[[str], None]) -> None:
        self._run, self._notify = run, notify
        self._judged, self._findings = NonFinite(), list[Finding]()
        self._committed: dict[int | None, NonFinite] = {}  # of this process's last save, whose folder may be deleted
        self._told: set[str] = set()
        self._is_spreading = self._told_of_weight = False

    def judge(self, step: int, previous: int | None, findings: list[Finding]) -> NonFinite:
        """For the manifest of `step`, which follows or replaces `previous`."""
        self._judged, self._findings = NonFinite(), findings
        if not findings:
            return self._judged
        before = _Previous(None if previous is None else self._run.at(previous), self._committed.get(previous))
        old, new = (before.record or NonFinite()).diverged, self._judged
        new.diverged = {each.name: old[each.name] for each in findings if each.name in old}
        if weight := next((each.name for each in findings if each.is_weight and each.name in old), None):
            way_back = old[weight]
        else:
            way_back = previous if previous != step else max(filter(step.__gt__, self._run.steps()), default=None)
        for each in findings:
            if each.name in new.diverged:
                continue
            if before.was_better(each):
                new.diverged[each.name] = way_back
            else:
                new.by_design[each.name] = each.has_nan or new.by_design.get(each.name, False)
        return new

    def committed(self, step: int) -> set[int]:
        """Tell the user if the step that was last judged has newly diverged. Returns the steps that must stay."""
        self._committed, diverged = {step: self._judged}, self._judged.diverged
        news = [each for each in self._findings if each.name in diverged and each.name not in self._told]
        if news and not self._told_of_weight and (news[0].is_weight or not self._is_spreading):
            self._told_of_weight = news[0].is_weight
            self._notify(self._describe(step, news[0], len(diverged) - 1, diverged[news[0].name]))
        self._is_spreading = bool(news)
        self._told.update(diverged)
        return self._judged.last_finite_steps

    def went_back(self) -> None:
        self._committed, self._told, self._is_spreading, self._told_of_weight = {}, set(), False, False

    def _describe(self, step: int, first: Finding, others: int, way_back: int | None) -> str:
        found = f"step {step} has {'NaN' if first.has_nan else 'infinity'} in {first.name or 'its array'}"
        found += f" and {others} other leaves" * bool(others)
        if way_back is None:
            return f"{found}, and {self._run.folder} has no finite step to go back to."
        return (
            f"{found}. Step {way_back} is the last without, and retention will keep it. To go back, stop the job and "
            f"run `midrun rollback {self._run.folder} {way_back}`, or call resume(state, step={way_back})."
        )


def last_finite_steps(newest: Folder) -> set[int]:
    head = commit.summary(newest)
    return head.nonfinite.last_finite_steps if head and head.nonfinite else set()


class _Previous:
    """The step before, if there is one."""

    def __init__(self, folder: Folder | None, record: NonFinite | None) -> None:
        self._folder, self.record = folder, record  # a step of format 1 has none
        with suppress(CheckpointError):
            if record is None and folder and (head := commit.summary(folder)):
                self.record = head.nonfinite or None

    def was_better(self, finding: Finding) -> bool:
        """Whether the leaf was finite, or had only infinity and now has NaN."""
        if self.record is not None and finding.name in self.record.by_design:
            return finding.has_nan > self.record.by_design[finding.name]
        if (source := self._source) is None and self.record is not None:
            return True
        array = source and tree.descend(source.tree, finding.name)
        if source is None or type(array) is not int or source.info(array).shape != finding.shape:
            return finding.cannot_be_by_design
        if self.record is not None:
            return True
        now, dtype = nonfinite.NAN if finding.has_nan else nonfinite.INFINITE, source.info(array).dtype
        with suppress(CheckpointError):
            return read.holds_everywhere(source, finding.name, array, lambda x: nonfinite.of_array(x, dtype) < now)
        return False

    @cached_property
    def _source(self) -> Source | None:
        with suppress(CheckpointError):
            return open_native(self._folder) if self._folder else None
        return None
