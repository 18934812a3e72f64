"""One model out of a checkpoint, whatever else that holds."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
from keras.src.saving.serialization_lib import ObjectSharingScope

from midrun._checkpoint.api import reading
from midrun._errors import StateMismatch
from midrun._integrations.keras import compat
from midrun._io import names, tree
from midrun._io.source import Source
from midrun._io.storage import PathLike
from midrun._io.tree import Branch, Saved, Value
from midrun._state import restore
from midrun._state.adapters.keras import naming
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
    """Return the Keras model in a checkpoint, or in a run's newest step or `step`.

    Args:
        model: restore into this one. Otherwise it is rebuilt from its config, in Keras's safe mode.
        optimizer: restore the optimizer too. A rebuilt model is then compiled.
        iterations: if False, the restored optimizer's count starts at 0, and so does its schedule.
        initial_epoch: whether the next `fit` goes on after the saved epoch. By default, if the optimizer is restored.
        compile: compile a rebuilt model, even without its optimizer's state.
        name: where the model is in the saved state, if there are several.
    """

    def load(source: Source) -> Any:
        saved = _find(source, name)
        epoch = tree.descend(source.tree, "progress/epoch")
        target = _rebuild(_config(source, saved), compile or optimizer, custom_objects) if model is None else model
        if model is None and len(set(map(id, target.variables))) > len(
            {a for _, a in tree.leaves(saved.items[WEIGHTS]) if type(a) is int}
        ):
            raise StateMismatch(
                f"The model in {source.folder} shares weights that Keras rebuilds apart, as it does for a layer in two "
                "inner models. Build it in code, and pass it as model=."
            )
        if optimizer and not (optimizers := naming.optimizers(target)):
            raise ValueError("optimizer=True needs a model that has one. Compile it before the save, and before this.")
        only_model = source.replace(tree=saved if optimizer else Branch("record", {WEIGHTS: saved.items[WEIGHTS]}))
        restore.Restore(only_model, restore.Matching()).into(target if optimizer else _Weights(target))
        if optimizer and not iterations:
            for _, each in optimizers:
                for path, variable in naming.optimizer_variables(each, {}):
                    if path[-1] == "iteration" and "slots" not in path:
                        variable.assign(0)
        if optimizer if initial_epoch is None else initial_epoch:
            if type(epoch) is Value:
                start_at(target, epoch.value)
            elif initial_epoch:
                start_at(target, source.step or 0)
        return target

    return reading(path, step, load)


def load_config(path: PathLike, *, step: int | None = None, name: str | None = None) -> dict[str, Any]:
    """The model's config, as `keras.saving.serialize_keras_object` gave it at the save."""
    return reading(path, step, lambda source: _config(source, _find(source, name)))


def start_at(model: Any, epoch: int) -> None:
    """For the next `fit` alone. Keras would keep it for good, and later fits would train nothing."""

    class Once(int):
        def __bool__(self) -> bool:
            model._initial_epoch = None
            return epoch != 0

    compat.replace(model, "_initial_epoch", Once(epoch))


@dataclass
class _Weights:
    model: Any

    @staticmethod
    def _midrun_node(walker: Walker, weights: "_Weights", name: str) -> Node:
        return layer_node(walker, weights.model, name, with_optimizers=False)


def _models(saved: Saved, name: str) -> Iterator[tuple[str, Branch]]:
    if type(saved) is Branch:
        if saved.kind == "record" and {CONFIG, WEIGHTS} <= saved.items.keys():
            yield name, saved
        else:
            for segment, child in saved.items.items():
                yield from _models(child, names.join(name, segment))


def _find(source: Source, name: str | None) -> Branch:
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


def _rebuild(config: dict[str, Any], compiled: bool, custom_objects: dict[str, Any] | None) -> Any:
    config = config if compiled else config | {"compile_config": None}
    with ObjectSharingScope():
        return keras.saving.deserialize_keras_object(config, custom_objects, safe_mode=True)
