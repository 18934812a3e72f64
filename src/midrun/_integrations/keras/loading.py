"""Loading one Keras model out of a checkpoint, whatever else that holds."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras

from midrun._checkpoint.api import reading
from midrun._errors import StateMismatch
from midrun._integrations.keras import compat, keras_file
from midrun._io import names, tree
from midrun._io.formats.arrays import is_from_keras
from midrun._io.source import Source
from midrun._io.storage import PathLike
from midrun._io.tree import Branch, Saved, Value
from midrun._state import restore
from midrun._state.adapters.keras import naming
from midrun._state.adapters.keras.compat import ObjectSharingScope, SafeModeScope
from midrun._state.adapters.keras.model import CONFIG, WEIGHTS, layer_node
from midrun._state.nodes import Node
from midrun._state.walk import Walker


def load_model(
    path: PathLike,
    *,
    step: int | None = None,
    model: Any = None,
    optimizer: bool = False,
    iterations: bool = True,
    initial_epoch: bool | None = None,
    compile: bool = False,
    custom_objects: dict[str, Any] | None = None,
    name: str | None = None,
) -> Any:
    """Load the Keras model from any checkpoint that holds one, or from a `.keras` file.

    The callback's checkpoints hold the weights that training would go on from: not the averages of `use_ema`, or the
    best weights that `EarlyStopping` puts back at the end.

    Args:
        path: A checkpoint, a run's directory or a `.keras` file; or with `model`, a `.weights.h5` file.
        step: The step of a run to load. By default, the newest.
        model: Restore into this model. By default, one is rebuilt from the saved config, in Keras's safe mode.
        optimizer: Restore the optimizer too. A rebuilt model is then compiled.
        iterations: If False, the restored optimizer counts from 0, so that its schedule starts over.
        initial_epoch: Whether the model's next `fit` starts after the saved epoch. By default it does if the callback
            saved the checkpoint and `optimizer` is True. If True for any other checkpoint, its step counts as the
            epoch.
        compile: Compile a rebuilt model, with a fresh optimizer unless `optimizer` is True.
        custom_objects: The user's classes and functions that the config names, by name.
        name: Where the model is in the saved state, if there are several.

    Returns:
        `model`, or the rebuilt model.

    Raises:
        CheckpointNotFound: There is no such checkpoint or step.
        StateMismatch: The checkpoint has no model, or several and no `name`; the weights do not fit `model`; or the
            model cannot be rebuilt, as when it has a lambda or a torch module, and `model` was not given.
        UnsupportedState: The model is in a file of Keras's, and has a layer that only Keras's own code can load.
        ValueError: `optimizer` is True, and the model has none.

    Example:
        >>> import keras, midrun.keras
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="ones")])
        >>> midrun.save("dense", {"model": model})
        >>> midrun.keras.load_model("dense").get_weights()[0].tolist()
        [[1.0], [1.0]]
    """

    def load(source: Source) -> Any:
        saved = None if is_from_keras(source) else _find_model(source, name)
        epoch = tree.descend(source.tree, "progress/epoch")
        target = model
        if model is None:
            config = keras_file.safe_config(source) if saved is None else _config(source, saved)
            target = _rebuild(config, compile or optimizer, custom_objects)
            if saved is not None:
                _check_sharing(source, saved, target)
        if optimizer and not (optimizers := naming.optimizers(target)):
            raise ValueError("optimizer=True needs a model that has one. Compile it before the save, and before this.")
        if saved is None:
            keras_file.restore(source, target, with_optimizers=optimizer)
        else:
            only_model = source.replace(tree=saved if optimizer else Branch("record", {WEIGHTS: saved.items[WEIGHTS]}))
            restore.Restore(only_model, restore.Matching()).into(target if optimizer else _WeightsOnly(target))
        if optimizer and not iterations:
            for _, each in optimizers:
                for path, variable in naming.optimizer_variables(each, {}):
                    if path[-1] == "iteration" and "slots" not in path:
                        variable.assign(0)
        if optimizer if initial_epoch is None else initial_epoch:
            if type(epoch) is Value:
                compat.start_next_fit_at(target, epoch.value)
            elif initial_epoch:
                compat.start_next_fit_at(target, source.step or 0)
        return target

    return reading(path, step, load)


def load_config(path: PathLike, *, step: int | None = None, name: str | None = None) -> dict[str, Any]:
    """Read a saved Keras model's config, without building the model or reading its weights.

    Args:
        path: A checkpoint, a run's directory or a `.keras` file.
        step: The step of a run to read. By default, the newest.
        name: Where the model is in the saved state, if there are several.

    Returns:
        The config, as `keras.saving.serialize_keras_object` gave it at the save.

    Raises:
        CheckpointNotFound: There is no such checkpoint or step.
        StateMismatch: The checkpoint has no model, or several and no `name`; or the model was saved with no config.

    Example:
        >>> import keras, midrun.keras
        >>> midrun.save("small", keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)]))
        >>> midrun.keras.load_config("small")["config"]["layers"][-1]["config"]["units"]
        3
    """

    def read(source: Source) -> dict[str, Any]:
        return keras_file.config(source) if is_from_keras(source) else _config(source, _find_model(source, name))

    return reading(path, step, read)


@dataclass
class _WeightsOnly:
    """A model as a target, without its optimizers."""

    model: Any

    @staticmethod
    def _midrun_node(walker: Walker, weights: "_WeightsOnly", name: str) -> Node:
        return layer_node(walker, weights.model, name, with_optimizers=False)


def _models(saved: Saved, name: str) -> Iterator[tuple[str, Branch]]:
    """Yield the Keras models in a saved tree, with their names."""
    if type(saved) is Branch:
        if saved.kind == "record" and {CONFIG, WEIGHTS} <= saved.items.keys():
            yield name, saved
        else:
            for segment, child in saved.items.items():
                yield from _models(child, names.join(name, segment))


def _find_model(source: Source, name: str | None) -> Branch:
    models = dict(_models(source.tree, ""))
    if name is None and len(models) == 1:
        [name] = models
    elif name is None and all(at == "model" or at.startswith("held/") for at in models):
        name = "model"  # the others belong to callbacks
    if name not in models:
        advice = f"Pass name=, one of {list(models)}." if models else "Load it with midrun.load."
        raise StateMismatch(f"{source.folder} holds {len(models)} Keras models. {advice}")
    return models[name]


def _config(source: Source, saved: Branch) -> dict[str, Any]:
    node = saved.items[CONFIG]
    if not isinstance(text := source.decode(node.value) if type(node) is Value else None, str):
        raise StateMismatch(
            f"The model in {source.folder} was saved without a config: its get_config failed, or it holds a lambda or "
            "a torch module. Build it in code, and pass it to load_model as model=."
        )
    return json.loads(text)  # type: ignore[no-any-return]


def _check_sharing(source: Source, saved: Branch, rebuilt: Any) -> None:
    saved_arrays = {leaf for _, leaf in tree.leaves(saved.items[WEIGHTS]) if type(leaf) is int}
    if len(set(map(id, rebuilt.variables))) > len(saved_arrays):
        raise StateMismatch(
            f"The model in {source.folder} shares weights that Keras rebuilds apart, as it does for a layer in two "
            "inner models. Build it in code, and pass it as model=."
        )


def _rebuild(config: dict[str, Any], compiled: bool, custom_objects: dict[str, Any] | None) -> Any:
    config = config if compiled else config | {"compile_config": None}
    with ObjectSharingScope(), SafeModeScope(True):
        return keras.saving.deserialize_keras_object(config, custom_objects, safe_mode=True)
