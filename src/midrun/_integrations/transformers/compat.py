"""What midrun relies on in `Trainer` besides the methods in `hooks.py`, and where versions 4 and 5 differ."""

import dis
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
import transformers.trainer
from transformers import Trainer

from midrun._introspect.private import gone, private

_SAVERS = ("_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")
_HOOKS = (
    *_SAVERS,
    "_evaluate",
    "_load_best_model",
    "_load_callback_state",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_load_scaler",
    "_maybe_log_save_evaluate",
    "_push_from_checkpoint",
    "_save",
    "_save_checkpoint",
    "compute_loss_context_manager",
    "get_batch_samples",
    "set_initial_training_values",
)
# The trainer's attributes that hold the user's objects. Those are tracked, unlike its own bookkeeping.
USERS_ATTRIBUTES = frozenset({"args", "compute_loss_func", "compute_metrics", "preprocess_logits_for_metrics"})
# The sums from which the trainer logs its loss and FLOPs.
_TOTALS = ("_total_loss_scalar", "_globalstep_last_logged", "current_flos")
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"  # a layer's


def require_hooks() -> None:
    for name in _HOOKS:
        private("transformers", Trainer, name)
    private("transformers", transformers.trainer, "skip_first_batches")
    if missing := set(_TOTALS) - stock_attributes():
        raise gone("transformers", f"Trainer.{min(missing)}")
    parameters = inspect.signature(Trainer._maybe_log_save_evaluate).parameters
    if missing := {"tr_loss", "grad_norm", "epoch", "learning_rate"} - parameters.keys():
        raise gone("transformers", f"the argument {min(missing)} of Trainer._maybe_log_save_evaluate")


def unsupported(trainer: Any) -> tuple[str, str] | None:
    """What the trainer uses that midrun cannot resume, and what to do."""
    args, plugin = trainer.args, getattr(trainer.accelerator.state, "fsdp_plugin", None)
    checks = {
        "DeepSpeed": (trainer.is_deepspeed_enabled or args.deepspeed, "Use DDP or FSDP2."),
        "FSDP1": (trainer.is_fsdp_enabled and getattr(plugin, "fsdp_version", 1) != 2, "Set FSDP's version to 2."),
        "XLA": (args.device.type == "xla", "Write a loop with a midrun.Checkpointer."),
        "SageMaker's model parallelism": (transformers.utils.is_sagemaker_mp_enabled(), "Use DDP or FSDP2."),
        "save_on_each_node": (args.save_on_each_node, "Give all nodes one shared output_dir."),
        "auto_find_batch_size": (args.auto_find_batch_size, "Set the batch size that it has found."),
        "enable_jit_checkpoint": (
            getattr(args, "enable_jit_checkpoint", False),
            "Turn it off: midrun saves on SIGTERM.",
        ),
    }
    return next(((name, advice) for name, (is_used, advice) in checks.items() if is_used), None)


@functools.cache
def stock_attributes() -> frozenset[str]:
    """The names of the attributes that `Trainer`'s own methods set."""
    methods = (inspect.unwrap(each) for each in vars(Trainer).values() if inspect.isfunction(each))
    instructions = (each for method in methods for each in dis.get_instructions(method))
    return frozenset(each.argval for each in instructions if each.opname == "STORE_ATTR")


@contextmanager
def skipping_batches_by(skip: Callable[[Any, int], Any]) -> Iterator[None]:
    """Version 4 has no method for this. `skip` gives None for a loader that it does not know."""
    stock = transformers.trainer.skip_first_batches

    def replacement(loader: Any, count: int = 0) -> Any:
        return stock(loader, count) if (skipped := skip(loader, count)) is None else skipped

    transformers.trainer.skip_first_batches = replacement
    try:
        yield
    finally:
        transformers.trainer.skip_first_batches = stock


def totals(trainer: Any) -> list[Any]:
    return [getattr(trainer, name) for name in _TOTALS]


def set_totals(trainer: Any, values: list[Any]) -> None:
    vars(trainer).update(zip(_TOTALS, values, strict=True))


def set_running_loss(trainer: Any, value: float) -> bool:
    """The sum since the last log. False in version 4, which keeps it in a local variable."""
    if has_attribute := "_tr_loss" in stock_attributes():
        trainer._tr_loss.fill_(value)
    return has_attribute


def count_speed_from_here(trainer: Any) -> None:
    trainer._initial_global_step = trainer.state.global_step
    trainer._initial_num_input_tokens_seen = trainer.state.num_input_tokens_seen


def mean_loss(trainer: Any, unlogged: float) -> float:
    """Of the whole run, at its end."""
    return float((trainer._total_loss_scalar + unlogged) / max(trainer.state.global_step, 0.001))


def drop_eval_workers(trainer: Any) -> list[str]:
    """Forget the evaluation loaders that it keeps for their persistent workers. Returns their keys."""
    return list(vars(trainer).pop("_eval_dataloaders", ()))


def overrides_model_saving(trainer: Any) -> bool:
    return any(getattr(type(trainer), name) is not getattr(Trainer, name) for name in ("_save", "save_model"))


def extends_checkpoints(trainer: Any) -> bool:
    """Whether a subclass may write into a step's folder. TRL's only write a model card beside it."""
    owners = (kind for kind in type(trainer).__mro__ if "_save_checkpoint" in vars(kind))
    return any(kind.__module__.partition(".")[0] not in ("trl", "transformers", "midrun") for kind in owners)


def write_subclass_files(trainer: Any, folder: str) -> None:
    """What a subclass saves along with the optimizer, the scaler or the RNGs. `Trainer`'s own part does nothing."""
    for name in _SAVERS:
        if not getattr(type(trainer), name).__module__.startswith("midrun."):
            os.makedirs(folder, exist_ok=True)
            getattr(trainer, name)(folder)


def write_model_files(trainer: Any, folder: str, state_dict: dict[str, torch.Tensor]) -> None:
    """The config, the tokenizer and the training arguments, with these weights."""
    trainer._save(folder, state_dict=state_dict)


def push(trainer: Any, folder: str) -> None:
    trainer._push_from_checkpoint(folder)


def has_own_serialization(model: Any) -> bool:
    """Whether `save_pretrained` writes something other than the model's `state_dict`."""
    is_overridden = type(model).save_pretrained is not transformers.PreTrainedModel.save_pretrained
    return is_overridden or any(getattr(model, name, None) for name in ("hf_quantizer", "_hf_peft_config_loaded"))


def keys_not_to_save(model: Any) -> set[str]:
    return set(getattr(model, "_keys_to_ignore_on_save", None) or ())


def reads_saved_folder(callback: Any) -> bool:
    """Whether its `on_save` may. That of a tracker's callback does only if it uploads checkpoints."""
    if type(callback).on_save is transformers.TrainerCallback.on_save:
        return False
    match type(callback).__module__.partition(".")[0], type(callback).__name__:
        case "transformers", "WandbCallback":
            return bool(getattr(callback, "_log_model", "checkpoint") == "checkpoint")
        case "transformers", "MLflowCallback":
            return bool(getattr(callback, "_log_artifacts", True))
    return True


def only_reports(callback: Any) -> bool:
    """Whether it is one of transformers' own that have no state of the run, such as a progress bar or a tracker."""
    is_stock = type(callback).__module__.startswith("transformers.")
    return is_stock and not isinstance(callback, transformers.trainer_callback.ExportableState)


def turn_off_checkpointing(layer: Any) -> None:
    layer.gradient_checkpointing = False


def on_device(trainer: Any, inputs: Any) -> Any:
    """A copy, since `compute_loss` may take the labels out."""
    return trainer._prepare_inputs(dict(inputs))
