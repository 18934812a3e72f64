"""What a `.ckpt` file holds besides the weights, optimizers and schedulers, under its keys.

So the hooks that add to such a file work as usual, and `convert` can write one (`_io/formats/write_lightning.py`).
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from midrun._integrations.lightning import compat
from midrun._io import values


def dump(trainer: Any) -> dict[str, Any]:
    model, data, precision = trainer.lightning_module, trainer.datamodule, trainer.precision_plugin
    loops = {name: getattr(trainer, name).state_dict() for name in ("fit_loop", "validate_loop", "test_loop")}
    ckpt = {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "pytorch-lightning_version": compat.module(trainer).__version__,
        "loops": loops | {"predict_loop": trainer.predict_loop.state_dict()},
        "callbacks": {each.state_key: state for each in trainer.callbacks if (state := each.state_dict())},
    }
    ckpt |= {type(each).__qualname__: state for each in (precision, data) if each and (state := each.state_dict())}
    lost: list[str] = []
    ckpt |= _plain(compat.hyper_parameters(model) | compat.hyper_parameters(data), (), lost)
    for_export = {"lost": lost, "compiled": _compiled_keys(model)}
    if not any(compat.overrides(each, "on_save_checkpoint") for each in (model, *trainer.callbacks)):
        return {"ckpt": ckpt, "weights_at": ["state_dict"]} | for_export
    weights = model.state_dict()
    ckpt |= _live(trainer) | {"state_dict": (given := dict(weights))}
    for each in trainer.callbacks:
        each.on_save_checkpoint(trainer, model, ckpt)
    model.on_save_checkpoint(ckpt)
    # The weights are saved as the model. A hook may have moved them to another key, or added to them.
    places = [key for key, value in ckpt.items() if value is given]
    ckpt |= {place: {key: value for key, value in given.items() if value is not weights.get(key)} for place in places}
    return {"ckpt": {key: value for key, value in ckpt.items() if key not in _LIVE}, "weights_at": places} | for_export


def restore(trainer: Any, saved: dict[str, Any], without_folder: list[Any]) -> None:
    """Once the model, optimizers and schedulers have been restored.

    `without_folder` has each `ModelCheckpoint` that follows the logger's folder. That is a new one at each start, and
    in a new folder it would forget its best models.
    """
    model, ckpt = trainer.lightning_module, dict(saved["ckpt"])
    compat.set_counters(trainer, ckpt["loops"]["fit_loop"])
    if any(compat.overrides(each, "on_load_checkpoint") for each in (model, *trainer.callbacks)):
        ckpt |= _live(trainer) | {key: model.state_dict() | ckpt.get(key, {}) for key in saved["weights_at"]}
        model.on_load_checkpoint(ckpt)
        for each in trainer.callbacks:
            each.on_load_checkpoint(trainer, model, ckpt)
    for each in (trainer.precision_plugin, trainer.datamodule):
        if type(each).__qualname__ in ckpt:
            each.load_state_dict(ckpt[type(each).__qualname__])
    for each in without_folder:
        each.dirpath = ckpt["callbacks"].get(each.state_key, {}).get("dirpath", each.dirpath)
    for each in trainer.callbacks:
        if each.state_key in ckpt["callbacks"]:
            each.load_state_dict(ckpt["callbacks"][each.state_key])


def _plain(value: Any, path: tuple[Any, ...], lost: list[str]) -> Any:
    """Hyperparameters. Lightning pickles other objects. Each leaves a note here, or a default would take its place."""
    if isinstance(value, np.generic):
        value = value.item()
    if values.is_plain(value):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping) and values.is_plain(list(value)):
        return {key: _plain(item, (*path, key), lost) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        items = [_plain(item, (*path, index), lost) for index, item in enumerate(value)]
        return tuple(items) if isinstance(value, tuple) else items
    lost.append(".".join(map(str, path[1:])))
    return f"<not saved: pass {path[1]}= to load_from_checkpoint>"


def _compiled_keys(model: Any) -> list[str]:
    """Those of its `state_dict` that have a compiled submodule's prefix. Their stored names lack it."""
    if not any("_orig_mod" in name for name, _ in model.named_modules()):
        return []
    return [key for key in model.state_dict() if "_orig_mod." in key]


_LIVE = ("optimizer_states", "lr_schedulers")


def _live(trainer: Any) -> dict[str, Any]:
    """For the hooks to read."""
    parts = trainer.optimizers, [config.scheduler for config in trainer.lr_scheduler_configs]
    return {key: [each.state_dict() for each in objects] for key, objects in zip(_LIVE, parts, strict=True)}
