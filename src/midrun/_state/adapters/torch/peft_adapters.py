"""What a save notes about the PEFT models in a module, so that their adapters can be exported without PEFT.

PEFT is asked which tensors an adapter's file has, and under which keys. It is given empty stand-ins, so nothing is
gathered or copied. Where it computes a tensor instead of picking one, the note says that there can be no export.
"""

import json
import sys
import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn import Module

from midrun._io.formats.export_notes import PeftAdapter, PeftNote

_COMPUTED = "computes the weights that it saves"
# The prompt methods in which the prompt is the embedding itself, unless it has layers after it.
_PLAIN_PROMPTS = ("PROMPT_TUNING", "PREFIX_TUNING")
# By model: what its adapters were derived from, and those. Asking PEFT is too slow for every save.
_known = weakref.WeakKeyDictionary[Module, tuple[Any, list[PeftAdapter]]]()


def note(members: Iterable[tuple[str, str, Module]], keys: Mapping[str, str]) -> dict[str, str] | None:
    """As the `notes` of the module's node. `keys` has the key in its `state_dict` for each segment."""
    return PeftNote(models).encoded() if (models := _models(members, keys)) else None


def only_adapter(members: Iterable[tuple[str, str, Module]], keys: Mapping[str, str]) -> dict[str, str]:
    """If the module has just one adapter: the segment for each key in that adapter's file."""
    adapters = [adapter for each in _models(members, keys).values() for adapter in each]
    return adapters[0].leaves if len(adapters) == 1 else {}


def _models(members: Iterable[tuple[str, str, Module]], keys: Mapping[str, str]) -> dict[str, list[PeftAdapter]]:
    if (peft_model := getattr(sys.modules.get("peft"), "PeftModel", None)) is None:
        return {}
    models = {}
    for prefix, plain, member in members:
        if isinstance(member, peft_model):
            segments = {key.removeprefix(prefix): segment for segment, key in keys.items() if key.startswith(prefix)}
            models[plain] = _adapters(member, segments)
    return models


def _adapters(model: Any, segments: dict[str, str]) -> list[PeftAdapter]:
    trained = [name for name, each in model.named_parameters() if each.requires_grad]
    basis = repr(model.peft_config), segments, trained, _vocabulary(model)
    if model not in _known or _known[model][0] != basis:
        with warnings.catch_warnings(action="ignore"):
            adapters = [_adapter(model, name, segments) for name in model.peft_config]
        # PEFT leaves these out and yet loads them. Without them, the export would not be the model that was trained.
        statistics = [
            f"{name}.{buffer}"
            for name, module in model.named_modules()
            if getattr(module, "track_running_stats", False) and "original_module" not in name
            for buffer, _ in module.named_buffers(recurse=False)
        ]
        taken = {segment for adapter in adapters for segment in adapter.leaves.values()}
        changed = {_plain(key): segments[key] for key in (*trained, *statistics) if key in segments}
        for adapter in (each for each in adapters if not each.problem):
            rest = {key: segment for key, segment in changed.items() if segment not in taken}
            adapter.leaves = rest | adapter.leaves
        _known[model] = basis, adapters
    return _known[model][1]


def _adapter(model: Any, name: str, segments: dict[str, str]) -> PeftAdapter:
    config = model.peft_config[name]
    if config.peft_type == "ADALORA" and config.rank_pattern is not None:  # asking would change the config
        return PeftAdapter(name, problem=_COMPUTED)
    if any(hasattr(module, "_tp_info") for module in model.modules()):  # asking would be a collective
        return PeftAdapter(name, problem="is sharded in a way that only PEFT can gather")
    stand_ins = {key: torch.empty(0) for key in segments}
    segment_of = {id(tensor): segments[key] for key, tensor in stand_ins.items()}
    if config.is_prompt_learning:
        encoder = model.prompt_encoder[name]
        if config.peft_type not in _PLAIN_PROMPTS or len(list(encoder.parameters())) > 1:
            return PeftAdapter(name, problem=_COMPUTED)
        segment_of[id(encoder.embedding.weight)] = segments.get(f"prompt_encoder.{name}.embedding.weight", "")
    was_inference = config.inference_mode
    try:
        # As in the file. It also makes PEFT take a prompt as it is, without running its encoder.
        config.inference_mode = True
        saved_config = _config(model, config)
        # "auto" would ask the Hub.
        picked = sys.modules["peft"].get_peft_model_state_dict(
            model, dict(stand_ins), name, save_embedding_layers=_is_resized(model, config)
        )
    except Exception as error:  # most likely it computes with the values; that must not fail the save
        return PeftAdapter(name, problem=f"raised {type(error).__name__} when asked what PEFT saves of it")
    finally:
        config.inference_mode = was_inference
    if not all(id(tensor) in segment_of for tensor in picked.values()):
        return PeftAdapter(name, problem=_COMPUTED)
    return PeftAdapter(name, saved_config, {_plain(key): segment_of[id(tensor)] for key, tensor in picked.items()})


def _config(model: Any, config: Any) -> dict[str, Any]:
    """What `save_pretrained` writes."""
    base = model.get_base_model()
    fields = {key: sorted(value) if isinstance(value, set) else value for key, value in config.to_dict().items()}
    fields["base_model_name_or_path"] = config.base_model_name_or_path or vars(base).get("name_or_path") or None
    if config.task_type is None:
        fields["auto_mapping"] = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    return dict(json.loads(json.dumps(fields)))


def _vocabulary(model: Any) -> Any:
    return getattr(getattr(model, "config", None), "vocab_size", None)


def _is_resized(model: Any, config: Any) -> bool:
    """Whether the embeddings have another size than the base model's, as far as its config on this machine shows."""
    if not _vocabulary(model) or not config.base_model_name_or_path:
        return False
    try:
        original = type(model.config).from_pretrained(config.base_model_name_or_path, local_files_only=True)
    except (OSError, ValueError):
        return False
    return bool(original.vocab_size != _vocabulary(model))


def _plain(key: str) -> str:
    return key.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")
