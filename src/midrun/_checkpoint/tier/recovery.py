"""At a resume: finding what the nodes have of the run, and which of its steps to make durable."""

import errno
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from midrun._checkpoint.run import branches, folder_checks
from midrun._checkpoint.run.steps import Run
from midrun._checkpoint.tier.folder import LocalStep, NodeFolder, Origin, Part
from midrun._errors import CheckpointError
from midrun._io.formats.native import commit
from midrun._io.formats.native.index import PackIndex
from midrun._io.formats.native.manifest import Summary


class Candidate(NamedTuple):
    saved: LocalStep
    holders: list[int]  # for the part of each rank that saved, the process that is to upload it


class Survey(NamedTuple):
    origin: Origin
    steps: list[int]  # of the run's folder
    candidates: list[Candidate]  # the whole local steps that continue those, ascending
    copy: str | None  # the id of the local copy of the last of `steps`
    passed_over: str  # a warning, if the newest local step is no candidate


def survey(run: Run, found: list[list[Part]]) -> Survey:
    """On rank 0, given what each process sees."""
    folder_checks.check_is_run(run.folder)
    marks, steps, head = branches.among(run.folder.list()), run.up_to_newest(), None
    with suppress(CheckpointError):
        head = commit.summary(run.at(steps[-1])) if steps else None
    seen: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for process, parts in enumerate(found):
        for part in parts:
            seen[part.of.id][part.rank].append(process)
    parts = [part for each in found for part in each]
    saves = sorted({part.of.id: part.of for part in parts}.values(), key=lambda each: each.time)
    newest, time = steps[-1] if steps else None, head.time if head else None
    # Someone has gone back by deleting a step that was durable.
    durable = [(each.branch, each.step if is_uploaded else each.origin.step) for each, _, is_uploaded in parts]
    cut = {branch for branch, step in durable if step is not None and (newest is None or step > newest)}

    def continues(saved: LocalStep) -> bool:
        is_next = saved.origin.step == newest and (head is None or saved.origin.time == time)
        is_heir = is_next and not set(saved.origin.branches).isdisjoint(marks)
        return (saved.branch in marks or is_heir) and saved.branch not in cut

    newer = [each for each in saves if _is_newer(each, steps, head)]
    whole = [each for each in newer if continues(each) and seen[each.id].keys() >= set(range(each.world_size))]
    candidates = [
        Candidate(each, [_holder(seen[each.id][rank], rank) for rank in range(each.world_size)])
        for each in sorted(whole, key=lambda each: each.step)
        if each.branch == whole[-1].branch
    ]
    passed_over = ""
    if newer and (not candidates or newer[-1].step > candidates[-1].saved.step):
        why = "is of another run, or of a branch that was left"
        why = "lacks the part of some process" if continues(newer[-1]) else why
        passed_over = f"passing over local step {newer[-1].step}, which {why}. The next save deletes it."
        passed_over += f" {run.folder} is empty; if that is because it is not mounted, stop now." * (
            not (marks or steps)
        )
    copy = next((each.id for each in saves if (each.step, each.time) == (newest, time)), None)
    return Survey(Origin(marks or _first_mark(run), newest, time), steps, candidates, copy, passed_over)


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
        for saved, rank, _ in node.parts():
            if (saved.step, saved.time) == (head.step, head.time) and not head.slim:
                folder = node.at(saved.step, saved.id, rank)
                with suppress(OSError):
                    # The same names, but for the token.
                    packs = (name for name in folder.list() if name.endswith(".safetensors"))
                    index.copies |= {head.token + name[len(head.token) :]: (folder, name) for name in packs}

    return lend
