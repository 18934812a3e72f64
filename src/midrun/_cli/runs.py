"""`ls`, `prune` and `rollback`."""

import os
from contextlib import suppress
from typing import Any

from midrun._checkpoint.paths import find
from midrun._checkpoint.run import branches
from midrun._checkpoint.run.divergence import last_finite_steps
from midrun._checkpoint.run.pruner import Pruner, remove_unless_pinned
from midrun._checkpoint.run.retention import Retention
from midrun._checkpoint.run.steps import ABANDONED, INTERRUPTED, Run, has_steps
from midrun._checkpoint.run.writer import RunWriter
from midrun._distributed.collective import Collective
from midrun._errors import (
    CheckpointError,
    CheckpointNotFound,
    CorruptCheckpoint,
    OutsideLink,
    Vanished,
    explained,
    warn,
)
from midrun._io.formats import orbax
from midrun._io.formats.native import annotations, commit
from midrun._io.formats.native.source import NativeSource, open_native
from midrun._io.storage import Folder
from midrun._progress import Progress

Entry = dict[str, Any]  # as `ls --json` prints it


def listing(folder: Folder) -> list[Entry]:
    with explained(f"read {folder}"):
        names = folder.list()
        if not has_steps(names):
            if steps := orbax.steps(folder, names):
                return [_entry(step, each, "Orbax") for step, each in steps.items()]
            if commit.status(names) == "none":
                raise CheckpointNotFound(
                    f"{folder} is no run of steps. Check the path, or use `show` for one checkpoint."
                )
            return [_entry(None, find(folder, names, None), "ok")]
        run = Run(folder)
        found = [_entry(step, run.at(step), "ok") for step in run.scan()]
        if readable := [entry for entry in found if entry["status"] == "ok"]:
            way_back = last_finite_steps(run.at(readable[-1]["step"]))
            for entry in found:
                entry["last_finite"] = entry["step"] in way_back
        aside = [
            _entry(int(m[1]), folder.child(m[0]), m[0].partition("-")[0])
            for m in (ABANDONED.fullmatch(name) or INTERRUPTED.fullmatch(name) for name in sorted(names))
            if m and folder.child(m[0]).list()
        ]
        # Until here a branch is known by the time at which it was left.
        times = sorted({entry["branch"] for entry in aside} - {None})
        for entry in aside:
            entry["branch"] = None if entry["branch"] is None else times.index(entry["branch"]) + 1
        return found + sorted(aside, key=lambda entry: (entry["status"] == "interrupted", entry["branch"] or 0))


def is_run(folder: Folder) -> bool:
    return has_steps(names := folder.list()) or bool(orbax.steps(folder, names))


def _entry(step: int | None, folder: Folder, status: str) -> Entry:
    entry: Entry = {"step": step, "path": str(folder), "status": status, "bytes": None, "time": None, "metrics": {}}
    entry |= dict.fromkeys(["pinned", "slim", "diverged", "last_finite"], False)
    entry |= dict.fromkeys(["branch", "went_back_to"])
    if status == "Orbax":
        return entry
    with suppress(FileNotFoundError, OutsideLink):  # as it is being pruned, or has a link that leads out
        names = (home := commit.home(folder)).list()
        entry["pinned"] = annotations.is_pinned(names)
        entry["bytes"] = sum(home.size(name) for name in names if commit.is_ours(name) or name == "manifest.json")
    with suppress(CorruptCheckpoint, OutsideLink, Vanished, ValueError):
        if head := commit.summary(folder):
            home = commit.home(folder)
            entry["step"] = head.step if step is None else step
            entry["status"] = status if head.step in (None, entry["step"]) else "misnamed"
            entry |= {"slim": bool(head.slim), "diverged": bool(head.nonfinite and head.nonfinite.diverged)}
            if status == "abandoned" and (branch := annotations.left_branch(home, head.identity)):
                entry |= {"branch": branch.time, "went_back_to": branch.went_back_to}
            return entry | {"time": head.time, "metrics": annotations.metrics(home, head, home.list())}
    return entry | {"status": "damaged"}


def prune(folder: Folder, retention: Retention, *, abandoned: bool, dry_run: bool, progress: Progress) -> list[Entry]:
    """Returns what has gone, or would go. It takes no lock, which in a bucket would stop the run's writer."""
    run = _run_at(folder)
    entries = listing(folder)
    for entry in entries:
        if entry["status"] == "misnamed":
            raise CheckpointError(
                f"{entry['path']} holds another step; nothing was deleted. Give it its own name back."
            )
    live = {entry["step"]: entry for entry in entries if entry["status"] == "ok"}
    if retention.metric and not any(retention.metric in entry["metrics"] for entry in live.values()):
        raise ValueError(f"No step has the metric {retention.metric!r}; nothing was deleted. `midrun ls` shows them.")
    with explained(f"prune {folder}"):
        pruner = Pruner(run, retention)
        pruner.last_finite = {step for step, entry in live.items() if entry["last_finite"]}
        for step, entry in live.items():
            pruner.metrics.note(step, entry["metrics"])
        old = pruner.select(list(live))
        gone = [live[step] for step in old]
        if abandoned:
            gone += [each for each in entries if each["status"] in ("abandoned", "interrupted") and not each["pinned"]]
        # An abandoned step may have been brought back by a link.
        needed = {os.path.realpath(commit.home(run.at(step)).path) for step in live.keys() - set(old)}
        gone = [entry for entry in gone if os.path.realpath(entry["path"]) not in needed]
        if dry_run or not gone:
            return gone
        try:
            if not live:
                raise CorruptCheckpoint(f"{folder} has no good step.")
            _verified(run.at(max(live)), progress)
        except CheckpointError as error:
            error.add_note("Nothing was deleted, since an older step may be all that is left.")
            raise

        def delete(entry: Entry) -> bool:
            step = folder.child(os.path.basename(entry["path"]))
            if entry["status"] != "ok":
                return remove_unless_pinned(step)
            # The run may have gone back meanwhile, and saved this number again.
            return pruner.delete(entry["step"], lambda: getattr(commit.summary(step), "time", None) != entry["time"])

        return list(filter(delete, gone))


def rollback(folder: Folder, step: int, progress: Progress) -> list[int]:
    """Returns the steps that it has set aside."""
    run = _run_at(folder)
    with explained(f"go back in {folder}", "No step is lost."):
        steps = run.up_to_newest()
        head = _verified(run.require(step, steps), progress).index.manifest
        if head.nonfinite and head.nonfinite.diverged:
            warn(f"step {step} has NaN or infinity in {next(iter(head.nonfinite.diverged))} already.")
        if head.slim:
            raise CheckpointError(
                f"Step {step} has been slimmed, so it cannot be resumed. `midrun ls` shows the others."
            )
        writer = RunWriter(run, Retention(None, None, None))
        writer.resumed(step, steps, was_chosen=True)
        try:
            if abandoned := writer.order.abandoned:
                writer.go_back(Collective(f"go back in {folder}", "No step is lost."))
            elif branches.among(folder.list()):  # so that later steps in a local tier count no more
                writer.claim()
        finally:
            writer.release()
        return abandoned


def _run_at(folder: Folder) -> Run:
    if not has_steps(folder.list()):
        raise CheckpointNotFound(
            f"{folder} is no run of midrun's steps. Pass the folder that a Checkpointer was given."
        )
    return Run(folder)


def _verified(folder: Folder, progress: Progress) -> NativeSource:
    source = open_native(folder)
    progress.expect(source.total_size())
    source.verify(progress.advance)
    folder.sync()  # its writer may have died just before that
    return source
