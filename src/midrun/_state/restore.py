"""Restoring a whole state from a `Source`: match it to the target, read the arrays, then build the result."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from midrun import _patterns
from midrun._distributed.collective import Collective
from midrun._errors import Damaged, explained, warn
from midrun._io import tree
from midrun._io.source import Source
from midrun._io.tree import Saved
from midrun._progress import Progress
from midrun._state import adapters, nodes, numpy_arrays, pipeline, recreate, world_size
from midrun._state.align import align
from midrun._state.fill import Fills
from midrun._state.match import Matcher
from midrun._state.nodes import Build, Node
from midrun._state.placement import Placement
from midrun._state.report import Mismatches
from midrun._state.surgery import Surgery
from midrun._state.tracking.resumption import Resumption
from midrun._state.world_size import RankInfo


@dataclass
class Matching:
    """The keywords that `load` and `resume` share."""

    allow_missing: str | Iterable[str] = ()
    allow_unused: str | Iterable[str] = ()
    cast: bool = False
    device: Any = None
    surgery: Surgery = field(default_factory=Surgery)
    progress: Progress = field(default_factory=Progress)
    placement: Placement | None = None  # for a run that starts from another one
    advice: str = ""  # to add to any mismatch

    def __post_init__(self) -> None:
        self.allow_missing = _patterns.as_patterns(self.allow_missing, "allow_missing")
        self.allow_unused = _patterns.as_patterns(self.allow_unused, "allow_unused")
        if not isinstance(self.cast, bool):
            raise TypeError(f"cast is True or False; got {self.cast!r}.")


def rehearse(state: Any) -> Node:
    """Raise now for what a save would refuse."""
    root = adapters.walker().walk(state, "saved")
    _warn_of_copies(state)
    return root


def _warn_of_copies(state: Any) -> None:
    for key, entry in state.items() if isinstance(state, dict) else ():
        if type(entry) is dict and entry.keys() == {"state", "param_groups"}:
            warn(
                f"{key} looks like optimizer.state_dict(), a copy that does not follow the optimizer or restore it. "
                "Put the optimizer itself in the state."
            )


def read_tree(source: Source, saved: Saved, name: str = "", progress: Progress | None = None) -> Any:
    """A part of the saved tree, with no target: arrays as NumPy, records as dicts."""
    with explained(f"read {source.folder}"):
        report = Mismatches(str(source.folder), (), ())
        fills = Fills(source, report, cast=False)
        matcher = Matcher(source, report, fills, numpy_arrays.blank, recreate.UNTARGETED)
        build = matcher.as_saved(saved, name, records=True)
        fills.prepare(None, progress or Progress(), verify_first=False)
        fills.read()
        fills.close()
        return build()


def read_all(source: Source, ranks: RankInfo | None, progress: Progress) -> Any:
    """The whole saved tree, with no target."""
    if ranks is not None and ranks.world_size != source.world_size:
        report = Mismatches(str(source.folder), (), ())
        world_size.adapt(source, None, report, ranks, every_entry=True)
        report.check(tree.leaves(source.tree))
    return read_tree(source, source.tree, progress=progress)


class Restore:
    """Checks everything, then reads everything, and only then runs the objects' own loading code.

    With no `ranks`, per-rank leaves are taken as the source shows them. A resume gives its `collective`, and then no
    rank takes the next of these stages unless all have passed the one before.
    """

    def __init__(
        self,
        source: Source,
        matching: Matching,
        ranks: RankInfo | None = None,
        collective: Collective | None = None,
        tracking: Resumption | None = None,
    ) -> None:
        self._source, self._matching, self._ranks, self._tracking = source, matching, ranks, tracking
        self._collective, self._is_resume = collective or Collective(""), collective is not None
        self._report = Mismatches(str(source.folder), matching.allow_missing, matching.allow_unused)
        self._report.last_advice = matching.advice
        self._notes: list[str] = []

    def into(self, state: Any) -> Any:
        collective, tracking = self._collective, self._tracking
        target, fills, build = collective.on_all_ranks(partial(self._match, state))
        is_split_anew = self._is_resume and pipeline.check_all_taken(collective, self._source, self._report)
        if tracking:
            collective.on_all_ranks(partial(tracking.prepare, is_split_anew=is_split_anew))
        try:
            collective.on_all_ranks(partial(self._read, fills))
        except Damaged as damage:
            raise Damaged(damage.finding, fills.changes_target()) from None
        restored = collective.on_all_ranks(partial(self._build, target, fills, build))
        if self._ranks is not None:
            world_size.announce(self._source, self._ranks.world_size, self._notes)
        return restored

    def _match(self, state: Any) -> tuple[Node, Fills, Build]:
        """Raises for whatever does not fit. Changes nothing."""
        matching, report, tracking = self._matching, self._report, self._tracking
        target = adapters.walker().walk(state, "restored")
        adapters.synchronize(target)
        _warn_of_copies(state)
        with explained(f"read {self._source.folder}", "Nothing was changed."):
            # Before any renaming, since they are saved by name.
            shardings = tracking.shardings(self._source, target) if tracking and matching.device is None else {}
            source, asked = self._edited(target)
            source, changes = tracking.reconcile(source, target) if tracking else (source, None)
            self._source, fills = source, Fills(source, report, matching.cast, shardings)
            matcher = Matcher(source, report, fills, adapters.blank, adapters.families(), changes)
            build = matcher.root(target, source.tree, asked, every_entry=self._is_resume)
            if tracking:
                tracking.plan(target, matcher)
            if not report.clean:
                source.require_whole()  # the likely cause
            report.check(nodes.leaves(target))
            fills.check_values()
            report.check(nodes.leaves(target))
            # A fallback overwrites all that a damaged step wrote, except the leaves that it is allowed to lack.
            may_lack = bool(matching.allow_missing or not matching.surgery.is_empty)
            fills.prepare(matching.device, matching.progress, verify_first=self._is_resume and may_lack)
        return target, fills, build

    def _edited(self, target: Node) -> tuple[Source, Collection[str]]:
        """The source as this rank's target needs it, and the top-level entries that the user has asked for."""
        ranks, report = self._ranks, self._report
        source = pipeline.fit(self._source, target, report, 1 if ranks is None else ranks.world_size)
        outcome = self._matching.surgery.apply(source)
        if self._matching.placement is not None:
            outcome = self._matching.placement.apply(outcome, target, report)
        report.allow(outcome.may_miss)
        source = outcome.source
        if source.is_foreign:
            source = source.replace(tree=align(target, source.tree))
        if ranks is not None and ranks.world_size != source.world_size:
            source, self._notes = world_size.adapt(source, target, report, ranks, every_entry=self._is_resume)
        return source, outcome.asked

    def _read(self, fills: Fills) -> None:
        outcome = "The target is partly restored." if fills.changes_target() else ""
        with explained(f"read {self._source.folder}", outcome):
            fills.read()

    def _build(self, target: Node, fills: Fills, build: Build) -> Any:
        if self._is_resume:
            replaced = fills.replaced(target)
            for make_room in filter(None, (adapter.make_room for adapter in adapters.in_use())):
                make_room(replaced)
        fills.close()
        restored = build()
        if self._tracking:
            self._tracking.finish()
        return restored
