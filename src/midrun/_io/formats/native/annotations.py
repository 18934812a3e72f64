"""What is added to a checkpoint after its commit: late metrics, a pin, and the branch that it was left on.

Each is a small file of its own in the checkpoint's folder, so writers need no lock, and it is copied with the folder.
Its name starts with the checkpoint's `identity`, so it outlasts a step being saved again or slimmed, but never applies
to another checkpoint that takes the same path.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from msgspec import Struct

from midrun._errors import CheckpointError, Damaged, Vanished
from midrun._io import values
from midrun._io.formats.native import commit, manifest
from midrun._io.formats.native.manifest import ANNOTATION, Summary
from midrun._io.storage import Folder


class _LateMetrics(Struct):
    metrics: Any


class LeftBranch(Struct, frozen=True):
    """Why a step was set aside. The steps of one branch have the same."""

    went_back_to: int
    time: float


def among(names: Iterable[str]) -> list[str]:
    """The annotations in a folder with these files. Metrics are in the order in which they were added."""
    return sorted(name for name in names if ANNOTATION.fullmatch(name) and not name.endswith(".tmp"))


def is_pinned(names: Iterable[str]) -> bool:
    return any(name.endswith(".pin") for name in among(names))


def has_late_metrics(names: Iterable[str]) -> bool:
    return any(".metrics-" in name for name in among(names))


def pin(folder: Folder, identity: str) -> None:
    name = f"{identity}.pin"
    _change(folder, identity, name, lambda: folder.write(name, b""))


def unpin(folder: Folder, identity: str) -> None:
    name = f"{identity}.pin"
    _change(folder, identity, name, lambda: folder.delete(name))


def metrics(folder: Folder, head: Summary, names: Iterable[str]) -> dict[str, float]:
    """Those of the manifest, and over them the late ones. `names` are the folder's."""
    found = manifest.decode_metrics(head.metrics)
    for name in _metric_files(names, head.identity):
        try:
            late = manifest.decode_with_checksum(commit.read_json(folder, name), _LateMetrics, f"{name} in {folder}")
            found |= manifest.decode_metrics(late.metrics)
        except FileNotFoundError:
            raise Vanished(f"{folder} was deleted while its metrics were being read.") from None
        except ValueError as error:
            raise Damaged(
                f"{folder} is damaged: {name}, which holds only metrics and may be deleted, cannot be read: {error}."
            ) from None
    return found


def add_metrics(folder: Folder, identity: str, added: Mapping[str, float]) -> None:
    number = max((int(name.split("-")[1]) + 1 for name in _metric_files(folder.list(), identity)), default=0)
    stem = f"{identity}.metrics-{number:06d}-{os.urandom(4).hex()}"

    def write() -> None:
        folder.write(f"{stem}.tmp", b"")
        try:
            data = manifest.with_checksum(_LateMetrics(values.encode(dict(added))))
            folder.publish(f"{stem}.tmp", f"{stem}.json", data, None)
        except BaseException:
            with suppress(OSError):
                folder.delete(f"{stem}.tmp")
            raise

    _change(folder, identity, f"{stem}.json", write)


def left_branch(folder: Folder, identity: str) -> LeftBranch | None:
    with suppress(FileNotFoundError, CheckpointError, ValueError):
        return manifest.decode_with_checksum(commit.read_json(folder, f"{identity}.branch.json"), LeftBranch, "")
    return None


def set_left_branch(folder: Folder, identity: str, branch: LeftBranch) -> None:
    folder.write(f"{identity}.branch.json", manifest.with_checksum(branch))


def _metric_files(names: Iterable[str], identity: str) -> list[str]:
    return [name for name in among(names) if name.startswith(f"{identity}.metrics-")]


def _change(folder: Folder, identity: str, name: str, write: Callable[[], object]) -> None:
    """Raises `Vanished`, and leaves no file of that name, unless the checkpoint is there both before and after."""
    with suppress(FileNotFoundError):
        if (head := commit.summary(folder)) and head.identity == identity:
            write()
            folder.sync()
            if (head := commit.settled_summary(folder)) and head.identity == identity:
                return
            folder.delete(name)
            folder.remove()
    raise Vanished(
        f"{folder} has been deleted or replaced since it was opened. To hold a step against retention, "
        "take it from midrun.follow."
    )
