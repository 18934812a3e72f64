"""The model in a step, and the files by which `from_pretrained` loads that step's folder.

The packs that hold the weights are safetensors files under the model's own keys. So an index is all that transformers
needs, and PEFT only a second name for the one pack. The config and tokenizer are written once, by the trainer, and
each step gets a copy.

Where the trainer or the model writes weights in its own way, as for a quantized model, it does so at each save. That
takes the stock trainer's time, and those weights are stored twice.
"""

import json
import os
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from accelerate.utils import broadcast_object_list

from midrun._distributed import job
from midrun._integrations.transformers import compat
from midrun._integrations.transformers.output_dir import TRAINER_STATE
from midrun._introspect.kinds import is_a
from midrun._io import names
from midrun._io.formats.native.extras import ExtraFiles, PackLink
from midrun._io.snapshot import Export
from midrun._state.adapters.torch.module import module_node
from midrun._state.nodes import Node
from midrun._state.walk import Walker

_ADAPTER, _WEIGHTS = "adapter_model.safetensors", "model.safetensors"


class Model:
    """Stands for the trainer's model in the state. Of a PEFT model, the frozen base weights are left out."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._module = trainer, trainer.model_wrapped
        self._model = model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        self._is_peft = is_a(model, "peft", "PeftModel")
        # Empty, so that nothing is gathered or written.
        stand_ins = {key: torch.empty(0) for key in model.state_dict()}
        keys = self._keys(stand_ins)  # in the files, by the names in the `state_dict`
        self._is_stock = keys is None
        is_pretrained = isinstance(model, transformers.PreTrainedModel)
        self._one_file = _ADAPTER if self._is_peft else None if is_pretrained else _WEIGHTS
        size, rank = job.current().size, job.current().rank
        self._exports = {
            names.segment(name): Export(key, bool(self._one_file), rank == (0 if self._one_file else number % size))
            for number, (name, key) in enumerate((keys or {}).items())
        }
        self._fixed_files: dict[str, bytes] = {}
        if keys is not None:
            with tempfile.TemporaryDirectory() as folder:
                compat.write_model_files(trainer, folder, stand_ins if self._is_peft else {})
                found = _files_in(folder).items()
                self._fixed_files = {
                    name: path.read_bytes() for name, path in found if name not in (_ADAPTER, _WEIGHTS)
                }

    def files(self, staging: str, trainer_state: bytes) -> ExtraFiles:
        """For a save that begins now. Whatever any rank has put in the folder `staging` is among them."""
        if self._is_stock:
            os.makedirs(staging, exist_ok=True)
            self._trainer.save_model(staging, _internal_call=True)
        return partial(self._files, staging, trainer_state)

    def base_digest(self) -> str | None:
        """Of the weights that are left out, by the start of each one's first row, which rank 0 has under FSDP too."""
        if not self._is_peft:
            return None
        digest = xxhash.xxh3_64()
        for weight in self._model.parameters() if job.current().rank == 0 else ():
            local = getattr(weight, "to_local", weight.detach)().data
            if not weight.requires_grad and type(local) is torch.Tensor and not local.is_meta and local.numel():
                start = torch.atleast_1d(local)[:1].flatten()[:64].cpu().clone()
                digest.update(start.view(torch.uint8).numpy().tobytes())
        return str(broadcast_object_list([digest.hexdigest()])[0])

    def _files(
        self, staging: str, trainer_state: bytes, packs: dict[str, str]
    ) -> Mapping[str, bytes | Path | PackLink]:
        files: dict[str, bytes | Path | PackLink] = {**self._fixed_files, **_files_in(staging)}
        if packs and self._one_file:
            (pack,) = set(packs.values())
            files[self._one_file] = PackLink(pack)
        elif packs:
            files[f"{_WEIGHTS}.index.json"] = _pretty({"metadata": {}, "weight_map": packs})
        return files | {TRAINER_STATE: _pretty(json.loads(trainer_state))}

    def _keys(self, stand_ins: dict[str, torch.Tensor]) -> dict[str, str] | None:
        """None if the trainer must write the weights itself."""
        trainer, model = self._trainer, self._model
        if compat.overrides_model_saving(trainer):
            return None
        if self._is_peft:
            return _adapter_keys(model, stand_ins)
        # A push copies the weights to the repository under the names that they have here.
        if isinstance(model, transformers.PreTrainedModel) and (
            compat.has_own_serialization(model) or trainer.args.push_to_hub
        ):
            return None
        return {key: key for key in stand_ins if key not in compat.keys_not_to_save(model)}

    @staticmethod
    def _midrun_node(walker: Walker, model: "Model", name: str) -> Node:
        node = module_node(walker, model._module, name)
        node.exported = model._exports
        if model._is_peft:
            buffers = set(map(id, model._module.buffers()))
            node.children = {
                segment: child
                for segment, child in node.children.items()
                if segment in model._exports or id(child.obj) in buffers or getattr(child.obj, "requires_grad", False)
            }
        return node


def _adapter_keys(model: Any, stand_ins: dict[str, torch.Tensor]) -> dict[str, str] | None:
    """None unless the adapter's file is a selection from the `state_dict`. A learned prompt's, for one, is computed."""
    import peft

    config = model.peft_config.get("default")
    if len(model.peft_config) > 1 or config is None or config.is_prompt_learning or config.peft_type == "ADALORA":
        return None
    name_of = {id(tensor): name for name, tensor in stand_ins.items()}
    try:
        selected = peft.get_peft_model_state_dict(model, state_dict=dict(stand_ins))
    except (IndexError, RuntimeError):  # it computes with the values
        return None
    keys = {name_of.get(id(tensor), ""): key for key, tensor in selected.items()}
    live = model.state_dict(keep_vars=True)
    # A pack has tied weights under one name, and PEFT needs each.
    return keys if "" not in keys and len({id(live[name]) for name in keys}) == len(selected) else None


def _files_in(folder: str) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*") if path.is_file()}


def _pretty(value: Any) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()
