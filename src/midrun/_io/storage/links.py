"""Symbolic links. Those in a path that the user gave are theirs; those inside a checkpoint may be a stranger's."""

import os
from pathlib import Path

from midrun._errors import DanglingLink, OutsideLink


def leads_out(path: str, folder: str) -> bool:
    """Whether `path` is a link to something that exists, and is not the folder's own."""
    if not os.path.islink(path) or not os.path.exists(path):
        return False
    homes = [real := Path(os.path.realpath(folder))]
    # Hugging Face's cache: models--name/snapshots/revision has links to the blobs of that model, or of all.
    # Only to files, since a folder there could hold further links.
    for above in real.parents if os.path.isfile(path) else ():
        if above.name == "snapshots" and "--" in above.parent.name:
            homes += [above.parent / "blobs", above.parent.parent / "blobs"]
    return not any(map(Path(os.path.realpath(path)).is_relative_to, homes))


def confined(path: str, folder: str) -> str:
    """The path to open."""
    if leads_out(path, folder):
        raise OutsideLink(
            f"{path} is a link to {os.path.realpath(path)}, outside the checkpoint's folder. If you trust it, make a "
            "copy with no links (cp -rL); or, if this folder only mirrors another, pass that one."
        )
    return os.path.realpath(path) if os.path.islink(path) else path


def check_not_dangling(path: str) -> None:
    """Of the path and the folders above it."""
    for each in (Path(path), *Path(path).parents):
        if os.path.exists(each):
            return
        if os.path.islink(each):
            raise DanglingLink(
                f"{each} is a link to {os.readlink(each)}, which does not exist. Mount it, or remove the link."
            )
