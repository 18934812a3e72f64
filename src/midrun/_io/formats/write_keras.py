"""Writing Keras's `.weights.h5`, and the `.keras` archive that has one beside the model's config, without Keras."""

import json
import time
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from midrun._array import dtypes
from midrun._errors import UnsupportedState, table
from midrun._io import names, tree
from midrun._io.formats import export_notes
from midrun._io.formats.arrays import extra, is_from_keras
from midrun._io.formats.export import Bytes, refuse
from midrun._io.formats.export_blocks import blocks
from midrun._io.formats.export_notes import KerasNote
from midrun._io.source import Source
from midrun._io.tree import Branch, Value

ARCHIVE, WEIGHTS_FILE = ".keras", ".weights.h5"
_MEMBERS = {"config.json", "metadata.json", "model.weights.h5"}


class _Model(NamedTuple):
    groups: list[str]  # in the HDF5 file; some stay empty
    arrays: dict[str, tuple[str, int]]  # by its path there, the name and number of each
    config: Any  # or None
    version: str  # of Keras


def write_keras(source: Source, data: Bytes, file: Path) -> None:
    if not file.name.endswith((ARCHIVE, WEIGHTS_FILE)):
        raise ValueError(f"Keras reads only files whose names end in {ARCHIVE} or {WEIGHTS_FILE}; got {file.name!r}.")
    model = _from_keras(source) if is_from_keras(source) else _from_midrun(source)
    kinds = {name: source.info(array).dtype for name, array in model.arrays.values()}
    refuse([(name, f"has the dtype {dtype}") for name, dtype in kinds.items() if not _fits(dtype)], "A Keras file")
    if file.name.endswith(WEIGHTS_FILE):
        _write_weights(source, model, data, file)
        return
    if model.config is None:
        raise UnsupportedState(
            f"A .keras file needs the model's config, and there is none in what is selected from {source.folder}; "
            "nothing was written. A model is saved without one if its get_config fails, or if it holds a lambda or a "
            f"torch module. Select the whole model, or convert to {WEIGHTS_FILE}."
        )
    # HDF5 is not written in order, so it cannot go straight into the archive.
    _write_weights(source, model, data, weights := file.with_name("model.weights.h5"))
    metadata = {"keras_version": model.version, "date_saved": time.strftime("%Y-%m-%d@%H:%M:%S")}
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("metadata.json", json.dumps(metadata))
        archive.writestr("config.json", json.dumps(model.config))
        archive.write(weights, weights.name)
    weights.unlink()


def _fits(dtype: str) -> bool:
    return dtype == "bfloat16" or (dtype in dtypes.NAMES and dtypes.to_numpy(dtype).isbuiltin == 1)


def _from_midrun(source: Source) -> _Model:
    if (found := export_notes.find(source, KerasNote, "Keras model")) is None:
        raise UnsupportedState(
            f"{source.folder} has no Keras model with a record of where Keras keeps its variables in a file; nothing "
            "was written. A model lacks that if an earlier midrun saved it, or if it has been renamed. Load it with "
            "midrun.keras.load_model, and call its save or save_weights."
        )
    model, note = found
    if note.problem:
        raise UnsupportedState(
            f"The Keras model in {source.folder} {note.problem}; nothing was written. Load it with "
            "midrun.keras.load_model, and call its save or save_weights."
        )
    wanted = {
        names.join(group, f"vars/{key}"): name for group, leaves in note.groups.items() for key, name in leaves.items()
    }
    # An optimizer may be left out, if all of it is.
    left_out = {name.partition("/")[0] for name in wanted.values()} - model.items.keys() - {"weights"}
    arrays, missing = dict[str, tuple[str, int]](), list[tuple[str, str]]()
    for path, name in wanted.items():
        if type(leaf := tree.descend(model, name)) is int:
            arrays[path] = name, leaf
        elif name.partition("/")[0] not in left_out:
            missing.append((name, "is missing"))
    if missing:
        raise UnsupportedState(
            f"What is selected from {source.folder} lacks {len(missing)} of the Keras model's variables; nothing was "
            f"written.\n{table(missing, 20)}\nSelect all of its weights, and all or none of an optimizer."
        )
    text = source.decode(leaf.value) if type(leaf := model.items.get("config")) is Value else None
    config = None if text is None else json.loads(text, object_hook=_uncompiled if left_out else None)
    return _Model([names.join(group, "vars") for group in note.groups], arrays, config, note.version)


def _uncompiled(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key != "compile_config"}


def _from_keras(source: Source) -> _Model:
    """Its leaves have Keras's names already."""
    for file in getattr(source, "archives", ()):
        if others := [name for name in file.archive().namelist() if name not in _MEMBERS and name[-1] != "/"]:
            raise UnsupportedState(
                f"{source.folder} has files that midrun does not read, such as {others[0]}; nothing was written. Load "
                "it with keras.saving.load_model, and save it from there."
            )
    leaves = [(name, leaf) for name, leaf in tree.leaves(source.tree) if type(leaf) is not Branch]
    fits = {name: leaf for name, leaf in leaves if type(leaf) is int and "vars" in name.split("/")[:-1]}
    refuse([(name, "is no variable of Keras 3") for name, _ in leaves if name not in fits], "A Keras file")
    arrays = {"/".join(map(names.string_key, name.split("/"))): (name, leaf) for name, leaf in fits.items()}
    config = source.metadata.get("config")
    if config is not None and not any("optimizer" in path for path in arrays):
        config = json.loads(json.dumps(config), object_hook=_uncompiled)
    return _Model([], arrays, config, source.metadata.get("keras_version", ""))


def _write_weights(source: Source, model: _Model, data: Bytes, file: Path) -> None:
    # Through a Python file, so that a full disk is an OSError.
    with file.open("w+b") as stream, extra("h5py", "An export to Keras").File(stream, "w") as out:
        for group in model.groups:
            out.require_group(group)
        for path, (name, array) in model.arrays.items():
            info = source.info(array)
            dataset = out.create_dataset(path, info.shape, dtypes.to_numpy(info.dtype))
            if info.dtype == "bfloat16":  # HDF5 has none, so Keras stores its bytes
                dataset.attrs["dtype"] = info.dtype
            for index, block in blocks(info, data(name, array)):
                dataset[index] = block
