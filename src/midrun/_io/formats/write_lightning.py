"""Lightning's `.ckpt` file, from a step of `midrun.lightning.Checkpoint`. It is a torch file with fixed keys."""

from pathlib import Path
from typing import Any

from midrun._errors import UnsupportedState, warn
from midrun._io import tree
from midrun._io.formats.export import Bytes
from midrun._io.formats.write_torch import write_torch
from midrun._io.source import Source
from midrun._io.tree import Branch, Saved

_PARTS = (
    "model",
    "optimizers",
    "schedulers",
    "lightning/ckpt",
    "lightning/weights_at",
    "lightning/lost",
    "lightning/compiled",
)


def write_lightning(source: Source, data: Bytes, file: Path) -> None:
    parts: list[Any] = [tree.find(source.tree, name) for name in _PARTS]
    if missing := [name for name, part in zip(_PARTS, parts, strict=True) if part is None]:
        raise UnsupportedState(
            f"A .ckpt file needs a whole step of midrun.lightning.Checkpoint, and {source.folder} has no {missing[0]}. "
            "For the weights alone, convert to .pt or .safetensors."
        )
    model, optimizers, schedulers, ckpt = parts[:4]
    places, lost, compiled = (source.decode(each.value) for each in parts[4:])
    keys = {key.replace("_orig_mod.", ""): key for key in compiled}
    weights = {keys.get(key, key): each for key, each in model.items.items()}
    items = _items(ckpt) | {"optimizer_states": optimizers, "lr_schedulers": schedulers}
    items |= {key: Branch("dict", weights | _items(items.get(key))) for key in places}
    write_torch(source.replace(tree=Branch("dict", items)), data, file)
    if lost:
        warn(
            f"the hyperparameters {', '.join(lost)} are not plain values, so the file has only a note in the place of "
            "each. Pass them to load_from_checkpoint."
        )


def _items(node: Saved | None) -> dict[str, Saved]:
    branch = None if node is None else tree.as_branch(node)
    return dict(branch.items) if branch else {}
