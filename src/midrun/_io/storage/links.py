"""Symbolic links. One in a path that the user gave is trusted. One inside a checkpoint is not, and must stay inside."""

import os
from pathlib import Path

from midrun._errors import DanglingLink, OutsideLink


def leads_out(path: str, folder: str) -> bool:
    """Whether `path` is a link to something that exists outside `folder`."""
    if not os.path.islink(path) or not os.path.exists(path):
        return False
    allowed = [real := Path(os.path.realpath(folder))]
    # In Hugging Face's cache, models--name/snapshots/revision links to a `blobs` folder: the model's, or a shared one.
    # Allow that for files only, since a linked folder could hold further links.
    for above in real.parents if os.path.isfile(path) else ():
        if above.name == "snapshots" and "--" in above.parent.name:
            allowed += [above.parent / "blobs", above.parent.parent / "blobs"]
    return not any(map(Path(os.path.realpath(path)).is_relative_to, allowed))


def confined(path: str, folder: str) -> str:
    """Return the real path to open, or raise if it is outside `folder`."""
    if leads_out(path, folder):
        raise OutsideLink(
            f"{path} is a link to {os.path.realpath(path)}, outside the checkpoint's folder. If you trust it, make a "
            "copy with no links (cp -rL); or, if this folder only mirrors another, pass that one."
        )
    return os.path.realpath(path) if os.path.islink(path) else path


def check_not_dangling(path: str) -> None:
    """Raise if the path, or a folder above it, is a link to nothing."""
    for each in (Path(path), *Path(path).parents):
        if os.path.exists(each):
            return
        if os.path.islink(each):
            target = os.readlink(each)
            advice = (
                "Mount it, or remove the link."
                if os.path.isabs(target)
                else "If the folder was copied or moved, as out of a hub's cache, copy it again with cp -rL."
            )
            raise DanglingLink(f"{each} is a link to {target}, which does not exist. {advice}")
