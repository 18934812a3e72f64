"""What a Checkpointer does about its local tier when it is made, resumes, or is dropped."""

import os
import sys

from midrun._checkpoint.tier.writer import TieredWriter
from midrun._distributed import job
from midrun._errors import CheckpointError
from midrun._io.storage import Folder, LocalFolder, PathLike, folder_at


def local_folder(local: PathLike, run: Folder) -> LocalFolder:
    if not isinstance(local, str | os.PathLike) or not os.fspath(local):
        raise ValueError(f"local is the path of a folder on the node's own storage, or None; got {local!r}.")
    if not isinstance(folder := folder_at(local, writes=True), LocalFolder):
        raise ValueError(f"local is a folder on the node's own storage; got {local}. Pass a bucket as the directory.")
    if f"{folder.path}/".startswith(f"{run.path}/"):
        raise ValueError(f"local is in the run's own folder, {run}. Choose one on the node's own disk or RAM disk.")
    return folder


def check_same_tier(has_tier: list[bool]) -> None:
    if len(set(has_tier)) > 1:
        raise CheckpointError(
            f"Process {has_tier.index(True)} has local=, and process {has_tier.index(False)} has none. Pass it to all."
        )


def finish_uploads(writer: TieredWriter) -> None:
    """Of a Checkpointer that was never closed. After an uncaught exception the other processes may be gone."""
    if getattr(sys, "last_value", None) is None or job.current().size == 1:
        writer.flush_unasked()
    writer.release()
