"""Restoring a model from one of Keras's own files, with midrun's checks: all is matched before any variable changes."""

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import keras
import numpy as np
from msgspec import structs

from midrun._array import dtypes
from midrun._errors import StateMismatch, UnsupportedState
from midrun._io import names, read, tree
from midrun._io.plan_read import LazyArray
from midrun._io.source import Source, add_lazy
from midrun._io.tree import Branch, Saved
from midrun._state.adapters.keras import compat, file_layout, naming
from midrun._state.adapters.keras.model import finalize
from midrun._state.restore import Matching, Restore


def config(source: Source) -> dict[str, Any]:
    if not isinstance(found := source.metadata.get("config"), dict):
        raise StateMismatch(
            f"{source.folder} has weights and no config. Build the model in code, and pass it to load_model as model=."
        )
    return found


def safe_config(source: Source) -> dict[str, Any]:
    """Refuses the configs that midrun would not have saved, whatever this version's safe mode lets through."""
    text = json.dumps(found := config(source))
    if any(f'"class_name": "{name}"' in text for name in ("__lambda__", "TorchModuleWrapper")):
        raise StateMismatch(
            f"The config in {source.folder} holds a lambda or a pickled torch module, and midrun runs no code from a "
            "file. Build the model in code, and pass it to load_model as model=."
        )
    return found


def restore(source: Source, model: Any, *, with_optimizers: bool) -> None:
    if not model.built:
        raise UnsupportedState("The model is not built; nothing was changed. Call it on a batch first.")
    optimizer = getattr(model, "optimizer", None)
    if with_optimizers and optimizer is not None and not optimizer.built:
        optimizer.build(model.trainable_variables)
    if keras.backend.backend() == "jax" and isinstance(model, keras.Model):
        compat.sync_from_fit(model)
    stores = file_layout.stores(model)
    for problem in _problems(model, stores):
        raise UnsupportedState(
            f"The model in {source.folder} has {problem}, so only Keras can read its file; nothing was changed. Use "
            "keras.saving.load_model, or the model's load_weights."
        )
    target = {
        names.join(path, f"vars/{key}"): variable for path, store in stores.items() for key, variable in store.items()
    }
    leaves = {name: leaf for name, leaf in tree.leaves(source.tree) if type(leaf) is int}
    saved = {"/".join(map(names.string_key, name.split("/"))): leaf for name, leaf in leaves.items()}
    if not with_optimizers:
        ours = {id(each) for _, weight in naming.weights(model) for each in _tensors(weight)}
        others = {path for path, variable in target.items() if id(variable) not in ours}
        target = {path: variable for path, variable in target.items() if path not in others}
        # A model that is not compiled cannot say where its optimizers would be.
        others |= {at for at in saved if re.search(r"(^|/|_)optimizer(_\d+|s)?/", at)}
        saved = {at: leaf for at, leaf in saved.items() if at in target or at not in others}
    lazy = dict(source.lazy)
    for path in saved.keys() & target.keys():
        saved[path] = _counter(source, lazy, path, saved[path], target[path])
    Restore(source.replace(tree=_branch(_nested(saved)), lazy=lazy), Matching()).into(_nested(target))
    finalize(model)


def _tensors(weight: Any) -> list[Any]:
    return list(weight.state_dict(keep_vars=True).values()) if hasattr(weight, "state_dict") else [weight]


def _problems(model: Any, stores: dict[str, dict[str, Any]]) -> Iterator[str]:
    for _, layer in naming.layers(model):
        if hasattr(type(layer), "save_assets"):
            yield f"the layer {layer.name}, with a vocabulary"
        if not type(layer).load_own_variables.__module__.startswith("keras."):
            yield f"the layer {layer.name}, with its own load_own_variables"
    ours = {id(each) for _, weight in naming.weights(model) for each in _tensors(weight)}
    for path, store in stores.items():
        if any(not isinstance(value, keras.Variable) and id(value) not in ours for value in store.values()):
            yield f"a layer that computes what it saves, as with LoRA, at {path or 'its top'}"


def _counter(source: Source, lazy: dict[int, LazyArray], name: str, array: int, variable: Any) -> int:
    """An optimizer counts its steps in int64 on TensorFlow, and in int32 on jax and torch."""
    info = source.info(array)
    if (info.dtype, info.shape, variable.dtype) != ("int64", (), "int32"):
        return array
    value = read.read_array(source, name, array)
    if value != (narrow := value.astype(dtypes.to_numpy("int32"))):
        return array
    return add_lazy(lazy, LazyArray(structs.replace(info, dtype="int32"), partial(_constant, narrow)))


def _constant(value: Any, _: Any) -> Any:
    return np.asarray(value)


def _nested(leaves: dict[str, Any]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for path, leaf in leaves.items():
        *parents, key = path.split("/")
        home = root
        for parent in parents:
            home = home.setdefault(parent, {})
        home[key] = leaf
    return root


def _branch(node: Any) -> Saved:
    if type(node) is int:
        return node
    return Branch("dict", {names.segment(key): _branch(child) for key, child in node.items()})
