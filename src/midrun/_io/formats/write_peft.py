"""Writing a folder for `PeftModel.from_pretrained`, without PEFT: each adapter's weights, and its config."""

import json
import os
from pathlib import Path

from midrun._errors import UnsupportedState, table
from midrun._io import names, tree
from midrun._io.formats import export_notes
from midrun._io.formats.export import Bytes
from midrun._io.formats.export_notes import PeftAdapter, PeftNote
from midrun._io.formats.write_safetensors import write_safetensors
from midrun._io.source import Source
from midrun._io.storage import split
from midrun._io.tree import Branch, Saved

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_BY_HAND = "Load the checkpoint into the model, and call its save_pretrained."


def write_peft(source: Source, data: Bytes, folder: Path) -> None:
    if (found := export_notes.find(source, PeftNote, "PEFT model")) is None:
        (folder / _CONFIG).write_bytes(_config_beside(source))
        write_safetensors(source, data, folder / _WEIGHTS)
        return
    module, note = found
    models = {start: each for start, each in note.models.items() if any(key.startswith(start) for key in module.items)}
    if len(models) != 1:
        raise UnsupportedState(
            f"What is selected from {source.folder} has leaves of {len(models)} PEFT models; nothing was written. "
            f"Select the leaves of one: {' or '.join(repr(f'**/{start}*') for start in note.models)}."
        )
    [adapters] = models.values()
    weights = [_weights(source, module, adapter) for adapter in adapters]
    for adapter, leaves in zip(adapters, weights, strict=True):
        # As PEFT lays them out, except that a lone adapter needs no folder of its own, whatever its name.
        home = folder if adapter.name == "default" or len(adapters) == 1 else folder / _folder_name(source, adapter)
        home.mkdir(exist_ok=True)
        (home / _CONFIG).write_text(json.dumps(adapter.config, indent=2, sort_keys=True))
        write_safetensors(source.replace(tree=leaves), data, home / _WEIGHTS)


def _weights(source: Source, module: Branch, adapter: PeftAdapter) -> Branch:
    if adapter.problem:
        raise UnsupportedState(
            f"The PEFT adapter {adapter.name!r} in {source.folder} {adapter.problem}; nothing was written. "
            + _advice(source, _BY_HAND)
        )
    if missing := [(name, "is missing") for name in adapter.leaves.values() if name not in module.items]:
        raise UnsupportedState(
            f"What is selected from {source.folder} lacks {len(missing)} leaves of the PEFT adapter {adapter.name!r}; "
            f"nothing was written.\n{table(missing, 20)}\n" + _advice(source, "Select the whole model.")
        )
    items: dict[str, Saved] = {names.segment(key): module.items[name] for key, name in adapter.leaves.items()}
    return Branch("dict", items)


def _folder_name(source: Source, adapter: PeftAdapter) -> str:
    if os.path.basename(adapter.name) != adapter.name or adapter.name.startswith(".") or not adapter.name:
        raise UnsupportedState(
            f"The PEFT adapter {adapter.name!r} in {source.folder} has a name that no folder can have; nothing was "
            f"written. {_BY_HAND}"
        )
    return adapter.name


def _config_beside(source: Source) -> bytes:
    """For a source that is an adapter's folder or file already."""
    home, name = split(source.folder) if source.folder.is_file() else (source.folder, _WEIGHTS)
    is_flat = all("/" not in leaf for leaf, _ in tree.leaves(source.tree))
    if source.format != "midrun" and is_flat and name.startswith("adapter_model.") and home.has(_CONFIG):
        return home.read(_CONFIG)
    raise UnsupportedState(
        f"{source.folder} has no PEFT model with a record of its adapter's config; nothing was written. A model lacks "
        f"that if an earlier midrun or another tool saved it, if only its state_dict() was saved, or if it has been "
        f"renamed. {_advice(source, _BY_HAND)}"
    )


def _advice(source: Source, otherwise: str) -> str:
    """A step of a transformers `Trainer` has PEFT's own files too."""
    if source.format == "midrun" and {_CONFIG, _WEIGHTS} <= set(source.folder.list()):
        return f"The step is an adapter folder too: pass it to from_pretrained, or convert {source.folder}/{_WEIGHTS}."
    return otherwise
