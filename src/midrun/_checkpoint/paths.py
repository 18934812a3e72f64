"""What a user's path names, and what to tell them when it is not what they think."""

import os

from midrun._checkpoint.run.steps import Run, has_steps
from midrun._errors import CheckpointError, CheckpointExists, CheckpointNotFound
from midrun._io.formats.native import commit, manifest
from midrun._io.formats.native.manifest import MANIFEST
from midrun._io.storage import Folder


def is_ours(folder: Folder, names: list[str]) -> bool:
    name = os.path.basename(folder.path)
    if name == MANIFEST or commit.is_ours(name):
        return True
    return has_steps(names) or (commit.status(names) != "none" and not _foreign_manifest(folder, names))


def find(folder: Folder, names: list[str], step: int | None) -> Folder:
    """The checkpoint that a path, with these files, and a step name."""
    if has_steps(names):
        run = Run(folder)
        steps = run.up_to_newest() if step is None else run.listed()
        if step is not None or steps:
            return run.at(steps[-1]) if step is None else run.require(step, steps)
        raise CheckpointNotFound(f"{folder} is a run with no finished step. Wait for its first save, or save again.")
    status = commit.status(names)
    if status == "no manifest" or (status == "committed" and not _foreign_manifest(folder, names)):
        if step is not None and (head := commit.summary(folder)) and head.step != step:
            holds = "one checkpoint, not a run" if head.step is None else f"step {head.step}"
            raise CheckpointNotFound(f"{folder} is {holds}. For step {step}, pass the folder of a run.")
        return folder
    if folder.is_file():
        raise CheckpointError(
            f"{folder} is a file, and a midrun checkpoint is a folder. Pass the folder that holds it."
        )
    if status == "unfinished":
        raise CheckpointNotFound(f"The save to {folder} is still running, or was killed. Wait for it, or save again.")
    if not folder.exists():
        folder.check_not_dangling()
        raise CheckpointNotFound(f"{folder} does not exist. Check the path.")
    holds = f"It holds {', '.join(sorted(names)[:5])}{', ...' if len(names) > 5 else ''}" if names else "It is empty"
    raise CheckpointNotFound(f"{folder} is neither a checkpoint nor a run. {holds}. Check the path.")


def check_free(folder: Folder, overwrite: bool) -> None:
    """Refuse a path that `save` may not write to."""
    folder.check_not_dangling()
    if folder.is_file():
        raise CheckpointExists(f"{folder} is a file, and a checkpoint is a folder. Choose another path.")
    names = folder.list()
    if has_steps(names):
        raise CheckpointExists(f"{folder} is a run of steps. Save to it with a Checkpointer, or choose another path.")
    if _foreign_manifest(folder, names):
        raise CheckpointExists(f"{folder} has a {MANIFEST} that midrun did not write. Choose another path.")
    if overwrite:
        return
    if commit.status(names) in ("committed", "no manifest"):
        raise CheckpointExists(f"{folder} already holds a checkpoint. Pass overwrite=True to replace it.")
    if any(not name.startswith(".") and not commit.is_ours(name) for name in names):
        raise CheckpointExists(
            f"{folder} is not empty. Choose another path, or pass overwrite=True to save beside its files."
        )


def _foreign_manifest(folder: Folder, names: list[str]) -> bool:
    if MANIFEST not in names or commit.settled_tokens(names):
        return False
    return not manifest.looks_like_manifest(commit.read_json(commit.home(folder), MANIFEST))
