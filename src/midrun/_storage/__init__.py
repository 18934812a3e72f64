"""Where bytes are kept. Knows nothing of what they mean."""

import os

from midrun._errors import CheckpointError
from midrun._storage.local import Folder

PathLike = str | os.PathLike[str]

__all__ = ["Folder", "PathLike", "folder_at"]


def folder_at(path: PathLike) -> Folder:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The path comes first, as a str or a Path; got {type(path).__name__}.")
    text = os.fsdecode(path)
    if not text:
        raise ValueError("The path is empty. Name a folder, or pass '.' for the current one.")
    if "://" in text:
        raise CheckpointError(f"{text} is a URL, and midrun reads and writes local folders only. Pass a path.")
    # Absolute, so that a later chdir cannot move a run.
    return Folder(os.path.abspath(os.path.expanduser(text)))
