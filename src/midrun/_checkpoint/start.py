"""`resume(start_from=)`: starting a run that has no steps from a checkpoint of any format."""

import re
from dataclasses import replace
from typing import Any, TypeVar

from midrun._array import dtypes
from midrun._checkpoint import resume
from midrun._checkpoint.api import open_source
from midrun._distributed.collective import Collective
from midrun._distributed.job import Job
from midrun._errors import CheckpointError, warn
from midrun._io import read, tree
from midrun._io.source import Source
from midrun._io.storage import PathLike
from midrun._io.tree import Value
from midrun._log import announce
from midrun._state.placement import Placement
from midrun._state.restore import Matching
from midrun._state.tracking.tracker import Tracker

T = TypeVar("T")

# Not "steps" or "iters", which are as often the total.
_STEP = re.compile(
    r"(global_|train_|cur_|current_)?(step|iter|iteration)|(global|completed)_steps|iter_num|num_updates"
)
_PROGRESS = re.compile(r"(train_?|trainer_?)?state")  # a part that is no entry and may have the step, as torchtitan's
_COUNTS_STEPS = re.compile(r"(.*/)?(param_groups|last_epoch|count)\b")  # an optimizer's or a scheduler's leaves


class Start:
    """`step` picks a step of a run, or is the count for a checkpoint that has none of its own."""

    def __init__(self, path: PathLike, step: int | None, matching: Matching) -> None:
        self._path, self._given, self._matching = path, step, matching
        self._placement = Placement(on_placed=self._find_step)
        self._is_selection = matching.surgery.selects
        self._step_leaf: str | None = None
        self.step = 0

    def restore(self, collective: Collective, ranks: Job, state: T, tracker: Tracker, run: object) -> T:
        # Rank 0 chooses the step, since the other run may still be saving.
        path, step = collective.gather_broadcast(lambda: str(self._path), self._choose, (str, tuple[str, int | None]))
        opened: list[Source] = []
        collective.on_all_ranks(lambda: opened.append(self._open(path, ranks).replace(step=step)))
        matching = replace(self._matching, placement=self._placement)
        restored = resume.restore_source(collective, opened[0], lambda: self.step, state, matching, tracker)
        tracker.is_unused = lambda name: False  # a restart will not be given `allow_unused`
        outcomes: list[tuple[list[str], list[str]]] = []
        placed = self._placement.lacking, self._placement.left
        collective.gather_broadcast(lambda: placed, outcomes.extend, (tuple[list[str], list[str]], None))
        if outcomes:
            lacking = list(dict.fromkeys(entry for entries, _ in outcomes for entry in entries))
            self._tell(
                run, opened[0], lacking, [name for name in placed[1] if all(name in each for _, each in outcomes)]
            )
        return restored

    def afterwards(self) -> Matching:
        """How the run's own steps are matched."""
        advice = "With start_from=, the keywords of resume apply only to that start. To use them now, take it out."
        return Matching(device=self._matching.device, progress=self._matching.progress, advice=advice)

    def _tell(self, run: object, source: Source, lacking: list[str], left: list[str]) -> None:
        """Say what came over. It is a warning if an entry of the state did not, and the user has not chosen that."""
        moved = [
            (entry or "the state") + (f" (from {origin})" if origin and origin != entry else "")
            for entry, origin in self._placement.origins.items()
            if entry not in lacking
        ]
        has_rngs = tree.find(source.internal, "random") is not None
        moved += ["the global random generators"] * has_rngs
        count = f" (from {self._step_leaf})" if self._step_leaf else ""
        parts = {
            "Restored": moved,
            "Not restored, so as the script made them": lacking + ["the global random generators"] * (not has_rngs),
            "Not in the state, so left behind": [name for name in left if name != self._step_leaf],
        }
        text = f"{run} has no steps; starting from {source.folder} ({source.format}) at step {self.step}{count}."
        text += "".join(f" {what}: {_some(listed)}." for what, listed in parts.items() if listed)
        is_chosen = self._is_selection or set(lacking) <= set(self._matching.allow_missing)
        (announce if is_chosen else warn)(text)

    def _choose(self, paths: list[str]) -> tuple[str, int | None]:
        if len(set(paths)) > 1:
            raise CheckpointError(
                f"The processes would start from different paths: {set(paths)}. Pass the same to each."
            )
        source = open_source(self._path, None)
        if source.step is not None and self._given not in (None, source.step):
            source = open_source(self._path, self._given)
        return source.folder.path, source.step

    def _open(self, path: str, ranks: Job) -> Source:
        source = open_source(path, None, ranks)
        if source.is_foreign:
            from midrun._io.formats.recognize import with_trainer_state  # only now: see `open_source`

            source = with_trainer_state(source)
        if not self._is_selection:
            return source
        # A new run, which takes only what `load` would.
        return source.replace(internal=None, per_rank=tuple(n for n in source.per_rank if not n.startswith("@")))

    def _find_step(self, source: Source) -> None:
        """`source` has been through the user's surgery."""
        if source.step is None and self._given is not None:
            self.step = self._given
            return
        if source.step is not None and not self._is_selection:
            self.step = source.step
            return
        leaves = dict(tree.leaves(source.tree))
        named = (name for name in leaves if self._may_be_step(name))
        found = {name: n for name in named if (n := _count(source, name, leaves[name])) is not None}
        if len(set(found.values())) > 1:
            listed = ", ".join(f"{name} = {number}" for name, number in found.items())
            raise CheckpointError(
                f"{source.folder} has {listed}; nothing was changed. Say which is the step, with step=."
            )
        if found:
            self._step_leaf, self.step = next(iter(found.items()))
            return
        origins = tuple(f"{origin}/".lstrip("/") for origin in self._placement.origins.values() if origin)
        if not self._is_selection and any(name.startswith(origins) and _COUNTS_STEPS.match(name) for name in leaves):
            numbers = [
                f"{name} = {n}" for name in leaves if "/" not in name and (n := _count(source, name, leaves[name]))
            ]
            raise CheckpointError(
                f"{source.folder} has an optimizer or a scheduler, but does not say which step it is from"
                + (f" (it has {_some(numbers)})" if numbers else "")
                + "; nothing was changed. Pass the number that your loop had reached, as step=."
            )

    def _may_be_step(self, name: str) -> bool:
        """Not within a config or a scheduler, which may have such a name too."""
        parent, _, last = name.rpartition("/")
        is_placed = self._placement.is_beside_entries(name) or _PROGRESS.fullmatch(parent)
        return bool(is_placed and _STEP.fullmatch(last))


def _count(source: Source, name: str, leaf: Any) -> int | None:
    if type(leaf) is int and not source.info(leaf).shape and dtypes.category(source.info(leaf).dtype) == "int":
        leaf = Value(read.read_array(source, name, leaf).item())
    number = leaf.value if type(leaf) is Value and type(leaf.value) in (int, float) else -1
    return int(number) if number >= 0 and number == int(number) else None


def _some(listed: list[str]) -> str:
    return ", ".join(listed[:8]) + (f" and {len(listed) - 8} more" if len(listed) > 8 else "")
