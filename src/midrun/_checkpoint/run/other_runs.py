"""A folder with no steps may still hold a run: another tool's, or midrun's own further down."""

import re
from collections.abc import Collection

from midrun._checkpoint.run.steps import has_steps
from midrun._errors import CheckpointError, warn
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
_LEVELS, _FOLDERS = 3, 32  # in a bucket each is a request


def check_empty(folder: Folder, in_use: Collection[str]) -> None:
    """Raise where starting from step 0 would pass over a run. `in_use` are the folders of other Checkpointers."""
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
            elif has_steps(listed) and any(
                child.child(step).has("manifest.json") for step in listed if has_steps([step])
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
                    "Checkpointer a new folder, and start from the old checkpoint with midrun.load."
                )
    if suspects:
        warn(f"starting from step 0, though {suspects[0]} looks like a checkpoint. To start from it, use midrun.load.")


def _list(folder: Folder) -> list[str]:
    try:
        return folder.list()
    except OSError:  # such as lost+found
        return []


def _is_checkpoint(name: str, listed: list[str]) -> bool:
    return any(map(_WITHIN.fullmatch, listed or [name]))
