"""Whether a folder can hold a run: that it is no other kind of thing, hides no other run, and all ranks share it."""

import errno
import os
import re
from collections.abc import Collection
from contextlib import suppress

from midrun._checkpoint.run.steps import TRAINER_NAMES, has_steps, step_names_of
from midrun._distributed.collective import Collective
from midrun._errors import CheckpointError, warn
from midrun._io.formats.native import commit
from midrun._io.formats.native.manifest import MANIFEST
from midrun._io.storage import Folder

_SUFFIX = r"\.(pt|pth|pth\.tar|ckpt|bin|safetensors|keras|h5|msgpack|distcp|pkl|npz)"
# As in checkpoint-500, global_step500, iter_0000500, epoch=3-step=500.ckpt and model_500.pt.
_NUMBERED = re.compile(
    r"\d+|.*(checkpoint|ckpt|step|iter|epoch|model|snapshot|weights)s?[-_=.]?\d+([-_.].*)?", re.IGNORECASE
)
_NAMED = re.compile(
    rf".*(checkpoint|ckpt|last|latest|best|model|weights|state|snapshot).*{_SUFFIX}|.*\.(ckpt|distcp|keras)",
    re.IGNORECASE,
)
_WITHIN = re.compile(rf".*{_SUFFIX}|_CHECKPOINT_METADATA|_METADATA|\.metadata|trainer_state\.json")
_SHARED_MARK = ".shared-"
_LEVELS, _FOLDERS = 3, 32  # in a bucket each is a request


def check_empty(folder: Folder, in_use: Collection[str], *, warns: bool) -> None:
    """Raise where starting from step 0 would pass over a run. `in_use` are the folders of other Checkpointers."""
    if step_names_of(folder.list()) is TRAINER_NAMES:
        raise CheckpointError(f"{folder} is a Trainer's run. Resume it with midrun.transformers.attach.")
    suspects, level = list[Folder](), [(folder, folder.list())]
    for depth in range(_LEVELS):
        children = [
            parent.child(name) for parent, listed in level for name in sorted(listed, reverse=True) if name[0] != "."
        ]
        named = {child.path: child.path.rstrip("/").rpartition("/")[2] for child in children}
        suspects += [child for child in children if _NAMED.fullmatch(named[child.path])]
        level = [(child, _list(child)) for child in children[:_FOLDERS] if child.path not in in_use]
        for child, listed in level:
            name = named[child.path]
            is_aside = name.startswith(("abandoned-step-", "interrupted-step-"))
            if has_steps([name]) or is_aside:
                suspects += [child] * is_aside
                listed.clear()  # midrun's own
            elif (step_names := step_names_of(listed)) and any(
                child.child(step).has("manifest.json") for step in listed if step_names.pattern.fullmatch(step)
            ):
                raise CheckpointError(
                    f"{folder} has no steps, but {child} is a run. To resume it, give the Checkpointer that folder, or "
                    "move its steps up; to start a new run, choose a folder that holds no other."
                )
            elif _NUMBERED.fullmatch(name) and "manifest.json" not in listed and _is_checkpoint(name, listed):
                if depth:
                    suspects.append(child)
                    continue
                raise CheckpointError(
                    f"{folder} holds a run of another tool's ({name}), which resume cannot continue. Give the "
                    "Checkpointer a new folder, and pass the old checkpoint to resume as start_from=."
                )
    if suspects and warns:
        warn(f"starting from step 0, though {suspects[0]} looks like a checkpoint. To start from it, pass start_from=.")


def _list(folder: Folder) -> list[str]:
    try:
        return folder.list()
    except OSError:  # such as lost+found
        return []


def _is_checkpoint(name: str, listed: list[str]) -> bool:
    return any(map(_WITHIN.fullmatch, listed or [name]))


def check_shared(folder: Folder, collective: Collective) -> None:
    """Each process looks for a file that process 0 has just made."""

    name = f"{_SHARED_MARK}{os.urandom(4).hex()}"

    def leave_mark() -> str | None:
        try:
            folder.create()
            folder.write(name, b"")
        except OSError as error:
            if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOSPC, errno.EDQUOT):
                raise
            return None  # a run can be read without being written
        return name

    def judge(seen: list[bool]) -> None:
        folder.delete(name)
        if not all(seen):
            raise CheckpointError(
                f"Process {seen.index(False)} does not see the folder {folder} of process 0, as when each "
                "host has its own disk; nothing was changed. Give every process the same path, on storage that "
                "they all share."
            )

    if collective.size > 1 and (mark := collective.on_rank_0(leave_mark, str | None)):
        collective.gather_broadcast(lambda: folder.await_shared(mark), judge, (bool, None))


def check_is_run(folder: Folder) -> None:
    """Raise for a file, one checkpoint, or a run of Orbax's."""
    folder.check_not_dangling()
    if folder.is_file():
        raise CheckpointError(f"{folder} is a file. Give the Checkpointer a folder.")
    names = folder.list()
    if not has_steps(names) and any(folder.child(n).has("_CHECKPOINT_METADATA") for n in names if n.isdecimal()):
        raise CheckpointError(
            f"{folder} is a run of Orbax's. Give the Checkpointer a new folder, and pass this one to resume as "
            "start_from=."
        )
    if MANIFEST in names and commit.settled_tokens(names):
        raise CheckpointError(
            f"{folder} is one checkpoint, not a run of steps. Give the Checkpointer the folder above it "
            "or a new one; to start from this checkpoint, pass it to resume as start_from=."
        )


def remove_marks(folder: Folder) -> None:
    """Those that a `check_shared` which was killed has left."""
    with suppress(OSError):
        folder.delete(*(name for name in folder.list() if re.fullmatch(f"{_SHARED_MARK}[0-9a-f]{{8}}", name)))
