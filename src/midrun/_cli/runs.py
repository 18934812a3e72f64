"""`ls` and `prune`."""

import os
import re
from contextlib import suppress
from typing import Any

from midrun._checkpoint.paths import find
from midrun._checkpoint.run.retention import Pruner, Retention
from midrun._checkpoint.run.steps import INTERRUPTED, Run, has_steps
from midrun._errors import CheckpointError, CheckpointNotFound, CorruptCheckpoint, OutsideLink, explained
from midrun._io import values
from midrun._io.formats import orbax
from midrun._io.formats.native import commit
from midrun._io.formats.native.source import open_native
from midrun._io.storage import Folder

_ABANDONED = re.compile(r"abandoned-step-(\d+)-[0-9a-f]{8}")


def listing(folder: Folder) -> list[dict[str, Any]]:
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
        return found + [
            _entry(int(m[1]), folder.child(m[0]), m[0].partition("-")[0])
            for m in (_ABANDONED.fullmatch(name) or INTERRUPTED.fullmatch(name) for name in sorted(names))
            if m and folder.child(m[0]).list()
        ]


def is_run(folder: Folder) -> bool:
    return has_steps(names := folder.list()) or bool(orbax.steps(folder, names))


def _entry(step: int | None, folder: Folder, status: str) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "step": step,
        "path": str(folder),
        "status": status,
        "bytes": None,
        "time": None,
        "metrics": {},
    }
    if status == "Orbax":
        return entry
    with suppress(FileNotFoundError, OutsideLink):  # as it is being pruned, or has a link that leads out
        home = commit.home(folder)
        entry["bytes"] = sum(home.size(name) for name in home.list() if commit.is_ours(name) or name == "manifest.json")
    with suppress(CorruptCheckpoint, OutsideLink, ValueError):
        if head := commit.summary(folder):
            entry["step"] = head.step if step is None else step
            entry["status"] = status if head.step in (None, entry["step"]) else "misnamed"
            return entry | {"time": head.time, "metrics": values.decode(head.metrics) or {}}
    return entry | {"status": "damaged"}


def to_delete(folder: Folder, retention: Retention, abandoned: bool) -> tuple[list[dict[str, Any]], Folder | None]:
    """What would go, and the newest step."""
    if not has_steps(folder.list()):
        raise CheckpointNotFound(
            f"{folder} is no run of midrun's steps. Pass the folder that a Checkpointer was given."
        )
    entries = listing(folder)
    for entry in entries:
        if entry["status"] == "misnamed":
            raise CheckpointError(
                f"{entry['path']} holds another step; nothing was deleted. Give it its own name back."
            )
    live = {entry["step"]: entry for entry in entries if entry["status"] == "ok"}
    if retention.metric and not any(retention.metric in entry["metrics"] for entry in live.values()):
        raise ValueError(f"No step has the metric {retention.metric!r}; nothing was deleted. `midrun ls` shows them.")
    old = Pruner(Run(folder), retention).select(list(live))
    gone = [live[step] for step in old] + [
        entry for entry in entries if abandoned and entry["status"] in ("abandoned", "interrupted")
    ]
    # An abandoned step may have been brought back by a link.
    needed = {os.path.realpath(commit.home(Run(folder).at(step)).path) for step in live.keys() - set(old)}
    gone = [entry for entry in gone if os.path.realpath(entry["path"]) not in needed]
    return gone, Run(folder).at(max(live)) if live else None


def prune(folder: Folder, entries: list[dict[str, Any]], newest: Folder | None, advance: Any) -> None:
    """It takes no lock, which in a bucket would stop the run's writer."""
    with explained(f"prune {folder}"):
        try:
            if newest is None:
                raise CorruptCheckpoint(f"{folder} has no good step.")
            open_native(newest).verify(advance)
            newest.sync()  # its writer may have died just before that
        except CheckpointError as error:
            error.add_note("Nothing was deleted, since an older step may be all that is left.")
            raise
        for entry in entries:
            commit.remove(folder.child(os.path.basename(entry["path"])))
