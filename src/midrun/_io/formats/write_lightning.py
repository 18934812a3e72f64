"""Lightning's `.ckpt` file, from a step of `midrun.lightning.Checkpoint`. It is a torch file with fixed keys."""

from pathlib import Path
from typing import Any

from midrun._errors import UnsupportedState
from midrun._io import tree
from midrun._io.formats.export import Bytes
from midrun._io.formats.write_torch import write_torch
from midrun._io.source import Source
from midrun._io.tree import Branch, Saved

_PARTS = ("model", "optimizers", "schedulers", "lightning/ckpt", "lightning/weights_at")


def write_lightning(source: Source, data: Bytes, file: Path) -> None:
    parts: list[Any] = [tree.find(source.tree, name) for name in _PARTS]
    if missing := [name for name, part in zip(_PARTS, parts, strict=True) if part is None]:
        raise UnsupportedState(
            f"A .ckpt file needs a whole step of midrun.lightning.Checkpoint, and {source.folder} has no {missing[0]}. "
            "For the weights alone, convert to .pt or .safetensors."
        )
    model, optimizers, schedulers, ckpt, places = parts
    items = _items(ckpt) | {"optimizer_states": optimizers, "lr_schedulers": schedulers}
    items |= {key: Branch("dict", model.items | _items(items.get(key))) for key in source.decode(places.value)}
    write_torch(source.replace(tree=Branch("dict", items)), data, file)


def _items(node: Saved | None) -> dict[str, Saved]:
    branch = None if node is None else tree.as_branch(node)
    return dict(branch.items) if branch else {}
