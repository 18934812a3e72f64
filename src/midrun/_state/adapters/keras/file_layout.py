"""Where Keras's own files keep each of a model's variables. Keras is asked, with a store that only takes notes."""

import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras

from midrun._introspect import global_rng
from midrun._io import names
from midrun._io.formats.export_notes import KerasNote
from midrun._state.adapters.keras import compat, naming
from midrun._state.adapters.keras.naming import NamePath

# By model: the names and ids of its variables, and the note for them. Keras's walk is too slow for every save.
_notes = weakref.WeakKeyDictionary[Any, tuple[list[tuple[NamePath, int]], dict[str, Any]]]()


def stores(model: Any) -> dict[str, dict[str, Any]]:
    """By the path of each layer and optimizer in the file, and then by key: a variable, or what the layer computes."""
    rng_states = global_rng.get_rng_states()
    try:
        with warnings.catch_warnings(action="ignore"), _without_copies(model):
            return compat.stores_of(model)
    finally:
        global_rng.set_rng_states(rng_states)


def note(model: Any, variables: Mapping[NamePath, Any]) -> dict[str, Any]:
    """For an export, as the `notes` of the model's node. `variables` are by their names below the model."""
    signature = [(path, id(variable)) for path, variable in variables.items()]
    if model not in _notes or _notes[model][0] != signature:
        _notes[model] = signature, _note(model, variables).encoded()
    return _notes[model][1]


def _note(model: Any, variables: Mapping[NamePath, Any]) -> KerasNote:
    leaves = {"/".join(path + below): each for path, whole in variables.items() for below, each in _parts(whole)}
    name_of = {id(variable): name for name, variable in reversed(leaves.items())}
    try:
        found = stores(model)
    except Exception as error:  # any user's `save_own_variables`, which must not fail the save
        return KerasNote(keras.__version__, problem=f"raised {type(error).__name__} when asked how Keras saves it")
    for path, store in found.items():
        if any(id(value) not in name_of for value in store.values()):
            problem = f"computes what it saves for {path or 'itself'}, as a layer with LoRA enabled does"
            return KerasNote(keras.__version__, problem=problem)
    stored = {id(value) for store in found.values() for value in store.values()}
    for name, variable in leaves.items():
        if id(variable) not in stored and getattr(variable, "name", None) != "seed_generator_state":
            return KerasNote(keras.__version__, problem=f"has {name}, which Keras's files leave out")
    groups = {path: {str(key): name_of[id(value)] for key, value in store.items()} for path, store in found.items()}
    return KerasNote(keras.__version__, groups)


def _parts(variable: Any) -> list[tuple[NamePath, Any]]:
    """A wrapped torch module stands for its tensors."""
    if not hasattr(variable, "state_dict"):
        return [((), variable)]
    return [((names.segment(key),), tensor) for key, tensor in variable.state_dict(keep_vars=True).items()]


@contextmanager
def _without_copies(model: Any) -> Iterator[None]:
    """Keras's optimizers and its torch wrapper store NumPy copies. Meanwhile, have them store the originals."""
    holders, replaced = [layer for _, layer in naming.layers(model)], []
    for holder in holders:
        holders += [each for _, each in naming.optimizers(holder) if not any(each is other for other in holders)]
        method = getattr(holder.save_own_variables, "__func__", None)
        if method is keras.Optimizer.save_own_variables:
            originals = {str(number): variable for number, variable in enumerate(holder.variables)}
        elif method is keras.layers.TorchModuleWrapper.save_own_variables:
            originals = holder.module.state_dict(keep_vars=True)
        else:
            continue
        replaced.append((holder, originals))
    try:
        for holder, originals in replaced:
            vars(holder)["save_own_variables"] = partial(_put, originals)
        yield
    finally:
        for holder, _ in replaced:
            vars(holder).pop("save_own_variables", None)


def _put(originals: Mapping[str, Any], store: dict[str, Any]) -> None:
    store.update(originals)
