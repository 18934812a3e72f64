"""At a resume: finding what the nodes have of the run, and making its newest step durable."""

import errno
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from midrun._checkpoint.run import branches, folder_checks
from midrun._checkpoint.run.steps import Run
from midrun._checkpoint.tier.folder import LocalStep, NodeFolder, Part
from midrun._errors import CheckpointError
from midrun._io.formats.native import commit
from midrun._io.formats.native.index import PackIndex
from midrun._io.formats.native.manifest import Summary


class Candidate(NamedTuple):
    saved: LocalStep
    holders: list[int]  # for the part of each rank that saved, the process that is to upload it


class Survey(NamedTuple):
    branches: list[str]  # that the run's folder has marks of
    steps: list[int]  # of the run's folder
    candidates: list[Candidate]  # the whole local steps that continue those, the latest first
    copy: str | None  # the id of the local copy of the last of `steps`
    passed_over: str  # why the newest local step is no candidate


def survey(run: Run, found: list[list[Part]]) -> Survey:
    """On rank 0, given what each process sees."""
    folder_checks.check_is_run(run.folder)
    marks, steps, head = branches.among(run.folder.list()), run.up_to_newest(), None
    with suppress(CheckpointError):
        head = commit.summary(run.at(steps[-1])) if steps else None
    seen: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    saves = {part.of.id: part.of for parts in found for part in parts}
    for process, parts in enumerate(found):
        for part in parts:
            seen[part.of.id][part.rank].append(process)
    newer = sorted((each for each in saves.values() if _is_newer(each, steps, head)), key=lambda each: -each.time)
    ours = [each for each in newer if set(each.branches) & set(marks)]
    candidates = [
        Candidate(each, [_holder(seen[each.id][rank], rank) for rank in range(each.world_size)])
        for each in ours
        if all(rank in seen[each.id] for rank in range(each.world_size))
    ]
    # Clocks differ between nodes, so within one start the step decides.
    latest = candidates[0].saved.branches if candidates else None
    candidates.sort(key=lambda each: -each.saved.step if each.saved.branches == latest else 1)
    passed_over = ""
    if newer and (not candidates or newer[0].step > candidates[0].saved.step):
        why = (
            "not all of its parts are there"
            if newer[0] in ours
            else "it is of another run, or of a branch that was left"
        )
        passed_over = f"local step {newer[0].step} ({why})"
    copy = next((each.id for each in saves.values() if head and (each.step, each.time) == (head.step, head.time)), None)
    return Survey(marks or _first_mark(run), steps, candidates, copy, passed_over)


def _is_newer(saved: LocalStep, steps: list[int], head: Summary | None) -> bool:
    """Or it is the same step, saved again or damaged in the run's folder."""
    if not steps or saved.step != steps[-1]:
        return not steps or saved.step > steps[-1]
    return head is None or saved.time > head.time


def _holder(processes: list[int], rank: int) -> int:
    return rank if rank in processes else processes[rank % len(processes)]


def _first_mark(run: Run) -> list[str]:
    """Now, since the store may be gone by the first save. A run can be read without being written."""
    try:
        branches.mark(run.folder, branch := branches.new())
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOSPC, errno.EDQUOT):
            raise
        return []
    return [branch]


def lend_copies(node: NodeFolder) -> Callable[[PackIndex], None]:
    """A function that has a step of the run's folder read those packs from this node that it has."""

    def lend(index: PackIndex) -> None:
        head = index.manifest
        for saved, rank in node.parts():
            if (saved.step, saved.time) == (head.step, head.time) and not head.slim:
                folder = node.at(saved.step, saved.id, rank)
                with suppress(OSError):
                    # The same names, but for the token.
                    packs = (name for name in folder.list() if name.endswith(".safetensors"))
                    index.copies |= {head.token + name[len(head.token) :]: (folder, name) for name in packs}

    return lend
