"""Noticing that a run has diverged, and which step is its way back. Only rank 0 uses this.

A leaf has diverged if it holds NaN or infinity that it did not hold in the step before. One that always has, such as a
mask, holds it by design. Each manifest lists both kinds, so the newest step alone tells retention what to keep, also
after a restart. Leaves that go bad in consecutive saves share a way back. One that goes bad later gets its own, so that
a harmless NaN cannot hide a divergence that follows it.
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
        self._newest, self._findings = NonFinite(), list[Finding]()
        self._told = False

    def judge(self, step: int, previous: int | None, findings: list[Finding]) -> NonFinite:
        """For the manifest of `step`, which follows or replaces `previous`."""
        self._newest, self._findings = NonFinite(), findings
        if not findings:
            return self._newest
        before = _Previous(None if previous is None else self._run.at(previous))
        old, new = before.record or NonFinite(), self._newest
        names = {each.name for each in findings}
        new.diverged = {name: back for name, back in old.diverged.items() if name in names}
        if old.is_spreading and old.diverged:
            way_back = [*old.diverged.values()][-1]
        else:
            way_back = previous if previous != step else max(filter(step.__gt__, self._run.steps()), default=None)
        for each in findings:
            if each.name in new.diverged:
                continue
            if before.was_better(each):
                new.diverged[each.name], new.is_spreading = way_back, True
            else:
                new.by_design[each.name] = each.has_nan or new.by_design.get(each.name, False)
        return new

    def committed(self, step: int) -> set[int]:
        """Tell the user, once, if the step that was last judged has diverged. Returns the steps that must stay."""
        diverged = self._newest.diverged
        if diverged and not self._told:
            first = next(each for each in self._findings if each.name in diverged)
            others = f" and {len(diverged) - 1} other leaves" * (len(diverged) > 1)
            found = f"step {step} has {'NaN' if first.has_nan else 'infinity'} in {first.name or 'its array'}{others}"
            if (back := diverged[first.name]) is None:
                self._notify(f"{found}, and {self._run.folder} has no finite step to go back to.")
            else:
                self._notify(
                    f"{found}. Step {back} is the last without, and retention will keep it. To go back, call "
                    f"resume(state, step={back}), or stop the job and run `midrun rollback {self._run.folder} {back}`."
                )
        self._told = self._told or bool(diverged)
        return self._newest.last_finite_steps

    def went_back(self) -> None:
        self._told = False


def last_finite_steps(newest: Folder) -> set[int]:
    head = commit.summary(newest)
    return head.nonfinite.last_finite_steps if head and head.nonfinite else set()


class _Previous:
    """The step before. One that cannot be read counts as none."""

    def __init__(self, folder: Folder | None) -> None:
        self._folder = folder
        self.record: NonFinite | None = None  # a step of format 1 has none
        with suppress(CheckpointError):
            head = folder and commit.summary(folder)
            self.record = (head and head.nonfinite) or None

    def was_better(self, finding: Finding) -> bool:
        """Whether the leaf was finite, or had only infinity and now has NaN. Of new leaves, only NaN weights count."""
        if self.record is not None and finding.name in self.record.by_design:
            return finding.has_nan > self.record.by_design[finding.name]
        source = self._source
        array = source and tree.descend(source.tree, finding.name)
        if source is None or type(array) is not int or source.info(array).shape != finding.shape:
            return finding.is_weight and finding.has_nan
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
