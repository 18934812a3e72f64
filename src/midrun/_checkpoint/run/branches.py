"""Marks in a run's folder that say which local steps may continue it. Only rank 0 uses this.

A writer with a local tier draws a new *branch* id at each start. Its local steps carry that id, and the ids that it
found at the start, since it may die before it can reach the folder. A local step counts only while the folder has a
mark for its own id, or for one that it found and no step has been added since. Each writer replaces the marks with its
own, and a resume with that of the steps that it uploads. Going back, or writing with no local tier, removes them.
"""

import os
import re

from midrun._io.storage import Folder

_PREFIX = "branch-"  # not hidden, so that `rm -r run/*` starts a run over
_MARK = re.compile(rf"{re.escape(_PREFIX)}([0-9a-f]{{16}})")


def new() -> str:
    return os.urandom(8).hex()


def among(names: list[str]) -> list[str]:
    return [match[1] for match in map(_MARK.fullmatch, names) if match]


def mark(folder: Folder, branch: str) -> None:
    folder.create()
    folder.write(_PREFIX + branch, b"")
    folder.sync()


def remove_all(folder: Folder, *, but: str) -> None:
    if others := [_PREFIX + branch for branch in among(folder.list()) if branch != but]:
        folder.delete(*others)
        folder.sync()
