"""Symbolic links. Those in a path that the user gave are theirs; those inside a checkpoint may be a stranger's."""

import errno
import os
from pathlib import Path

from midrun._errors import Refusal


def leads_out(path: str, folder: str) -> bool:
    """Whether `path` is a link to something that exists, and is not the folder's own."""
    if not os.path.islink(path) or not os.path.exists(path):
        return False
    homes = [real := Path(os.path.realpath(folder))]
    for above in real.parents:
        # Hugging Face's cache: models--name/snapshots/revision has links to the blobs of that model, or of all.
        if above.name == "snapshots" and "--" in above.parent.name:
            homes += [above.parent / "blobs", above.parent.parent / "blobs"]
    return not any(map(Path(os.path.realpath(path)).is_relative_to, homes))


def confined(path: str, folder: str) -> str:
    """The path to open."""
    if not os.path.islink(path):
        return path
    if leads_out(path, folder):
        raise Refusal(
            f"{path} is a link to {os.path.realpath(path)}, outside the checkpoint's folder",
            "If you trust it, pass the path that it leads to, or make a copy with no links: cp -rL.",
            errno.EXDEV,
        )
    return os.path.realpath(path)
