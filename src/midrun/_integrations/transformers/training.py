"""One call of an attached trainer's `train`.

The stock loop runs as it is. It is given a stand-in folder to resume from, which only steers it (`position.py`). The
real resume follows the callbacks' `on_train_begin`, and each call of `_maybe_log_save_evaluate` may end in a save.
"""

import dataclasses
import json
import numbers
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
from torch.utils.data import DataLoader
from transformers.trainer_callback import ExportableState

from midrun import _patterns
from midrun._checkpoint.api import load
from midrun._data.seeding import derive_seed
from midrun._errors import CheckpointError, UnsupportedState, warn
from midrun._integrations.loader import TrainerLoader
from midrun._integrations.parts import LazyState, MustMatch, Tracked, by_class_name, replacing
from midrun._integrations.transformers import compat, position
from midrun._integrations.transformers.model_files import Model
from midrun._integrations.transformers.output_dir import TRAINER_STATE, OutputDir, Start
from midrun._integrations.transformers.recompute import Recompute
from midrun._io.formats.native.extras import ExtraFiles
from midrun._io.formats.native.manifest import MANIFEST
from midrun._log import logger
from midrun._state import builtin

# The fields of `TrainerState` that belong to the run. The others follow from the arguments.
_OF_THE_RUN = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history", "stateful_callbacks"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
_SCRATCH = (
    "data/lookahead",
    "model/**forward",
    "model/**gradient_checkpointing*",
    "model/**_require_grads_hook*",
    "callbacks/**accelerator",
    "trainer/_logs",  # the completions that TRL prints
)


class Settings(NamedTuple):
    options: dict[str, Any]
    recompute_budget: int | None


class _ResumedFromAnother(Exception):
    """The newest step was damaged, and the loop has been steered to it already."""


def train(trainer: Any, wanted: Any, run_loop: Callable[[str | None], Any]) -> Any:
    """`wanted` is `resume_from_checkpoint`, and `run_loop` is the stock `train`."""
    wanted = wanted if wanted is None or isinstance(wanted, bool) else os.fspath(wanted)
    try:
        return Training(trainer).run(wanted, run_loop, None)
    except _ResumedFromAnother as error:
        known_step = error.args[0]
    return Training(trainer).run(wanted, run_loop, known_step)


class Training:
    steps_per_epoch: int
    max_steps: int
    start: Start

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._args = trainer, trainer.args
        self._limit = self._args.save_total_limit
        options, budget = trainer._midrun_settings
        stock = (f"trainer/{name}" for name in compat.stock_attributes() - compat.USERS_ATTRIBUTES)
        scratch = [*_patterns.as_patterns(options.get("scratch", ()), "scratch"), *_SCRATCH, *stock]
        self._output = OutputDir(self._args.output_dir, self._limit, **options | {"scratch": scratch})
        self._output.before_save = self._before_save
        self.recompute, self.stock_loads = Recompute(trainer, budget), list[Callable[[], None]]()
        self._position = position.Position(is_whole=not self._args.save_only_model)
        self._entry = position.Entry(0, is_in_epoch=False)
        self._has_data = not self._args.save_only_model and not self._args.ignore_data_skip
        self._is_stock_epoch = False  # whether the next epoch is one that the stock trainer has begun
        self._state_json = b""
        self._loader: TrainerLoader | None = None
        self._model: Model | None = None
        self._last: dict[str, Any] = {}  # the arguments of the last call of `_maybe_log_save_evaluate`
        self._step = self._saved_step = -1  # of that call, and of the last save
        self._was_stopping = self._is_asked = False  # before that call; and whether it has asked for a save
        self._unlogged_loss: float | None = None  # in version 4, until it has been added to the loop's own sum

    @property
    def is_from_stock(self) -> bool:
        """Whether the start is left to the stock trainer: from a checkpoint of its own, or from none."""
        return self.start.position is None

    def run(self, wanted: str | bool | None, run_loop: Callable[[str | None], Any], known_step: int | None) -> Any:
        handler = self._trainer.callback_handler
        with ExitStack() as stack:
            stack.callback(setattr, self._args, "save_total_limit", self._limit)
            stack.enter_context(self._output)
            self.start = start = self._output.find_start(wanted, known_step)
            if start.position and not start.position.is_whole and wanted is None:
                raise CheckpointError(
                    f"{start.folder} was saved with save_only_model, so it has no optimizer to resume. To go on from "
                    "its weights, pass resume_from_checkpoint=True; to start over, choose another output_dir."
                )
            if start.position and self._trainer.state.global_step > (start.step or 0):
                warn(
                    f"this trainer goes back from step {self._trainer.state.global_step} to {start.folder}. "
                    "Attributes of the model or the callbacks that first changed after that step keep their newer "
                    "values. For an exact resume, build the model and the trainer again."
                )
            stack.enter_context(compat.skipping_batches_by(self.skip_batches))
            stack.callback(self.recompute.end)
            stack.callback(self._end_workers)
            stack.enter_context(replacing(self._trainer, _midrun_training=self))
            events = ("on_train_begin", "on_epoch_begin", "on_epoch_end", "on_train_end")
            stack.enter_context(replacing(handler, **{name: getattr(self, f"_{name}") for name in events}))
            folder = (
                self._stand_in(stack.enter_context(tempfile.TemporaryDirectory())) if start.position else start.folder
            )
            result = run_loop(folder)
        return (
            result._replace(training_loss=result.metrics["train_loss"]) if hasattr(result, "training_loss") else result
        )

    def _end_workers(self) -> None:
        if self._loader is not None:
            self._loader.close()

    # Before the loop

    def wrap(self, loader: Any) -> TrainerLoader:
        if not isinstance(loader, DataLoader):
            raise UnsupportedState(
                f"The trainer's get_train_dataloader gives a {type(loader).__name__}, which midrun cannot resume. "
                "Return a DataLoader, prepared or not."
            )
        wrapped = TrainerLoader(loader)
        if self._loader is None:  # a later one is some callback's
            self._loader = wrapped
        return wrapped

    def steer_loop(self) -> None:
        """Just before the loop works out where to begin."""
        assert self.start.position is not None
        state, saved = self._trainer.state, self.start.position
        state.compute_steps(self._args, self.max_steps)
        is_over = saved.early_stop or state.global_step >= self.max_steps
        if is_over and self._args.process_index == 0:
            logger.warning(
                "midrun: the run in %s has finished at step %d, so nothing is trained. For another fold or stage, "
                "choose another output_dir.",
                *(self._args.output_dir, state.global_step),
            )
        self._entry = position.entry(
            saved, self.steps_per_epoch, is_over=is_over, restarts_epoch=self._args.ignore_data_skip
        )
        state.global_step = self._entry.global_step

    def skip_batches(self, loader: Any, count: int) -> TrainerLoader | None:
        if self._loader is None or loader is not self._loader:
            return None
        if self.is_from_stock or not self._has_data:
            self._loader.skip(count)
        return self._loader

    def _stand_in(self, folder: str) -> str:
        fields = json.loads(self.start.trainer_state)
        of_arguments = ("train_batch_size", "logging_steps", "eval_steps", "save_steps")
        fields |= {name: getattr(self._args, name) for name in of_arguments}
        known = {field.name for field in dataclasses.fields(self._trainer.state)}
        Path(folder, TRAINER_STATE).write_text(json.dumps({name: fields[name] for name in known & fields.keys()}))
        return folder

    def _on_train_begin(self, *args: Any) -> Any:
        trainer = self._trainer
        if self.start.position:
            trainer.state.global_step = self.start.step
        trainer.control = type(trainer.callback_handler).on_train_begin(trainer.callback_handler, *args)
        self.recompute.begin()
        self._model = Model(trainer)
        self._state = self._build_state()
        unused = () if self._has_data else ("data", "seed", "accumulation")
        _, step = self._output.resume(self._state, step=self.start.asked_step, allow_unused=unused)
        self._state["model"] = self._model  # a restore leaves the module itself there
        if step != (self.start.step if self.start.position else 0):
            raise _ResumedFromAnother(step)
        for stock_load in self.stock_loads:  # only now, so that midrun has seen the script's own settings
            stock_load()
        self._step = trainer.state.global_step
        if self.is_from_stock:
            self._position.steps = self._step % self.steps_per_epoch * (not self._args.ignore_data_skip)
            self._is_stock_epoch = bool(self._position.steps)
            return trainer.control
        self._saved_step = self._step
        compat.count_speed_from_here(trainer)
        if self._is_asked:  # the save came before this event, which may change the callbacks
            trainer.control = trainer.callback_handler.on_save(self._args, trainer.state, trainer.control)
            if trainer.control.should_training_stop and self._entry.is_in_epoch:
                self._entry.only_ends_it = self._position.early_stop = True
        return trainer.control

    def _build_state(self) -> dict[str, Any]:
        """The keys are stored names."""
        trainer = self._trainer
        state: dict[str, Any] = {"model": self._model, "progress": LazyState(self._progress, self._set_progress)}
        if self._model is not None and (digest := self._model.base_digest()):
            advice = "Only the adapter is saved. Load the same base model, in the same dtype and after the same seed."
            state["base_model"] = MustMatch(digest, advice)
        if self._args.save_only_model:
            return state
        callbacks = by_class_name(each for each in trainer.callback_handler.callbacks if not compat.only_reports(each))
        in_model = set(map(id, trainer.model_wrapped.modules()))
        # Such as an average of the weights, which is too large to be saved unasked.
        modules = {
            f"{name}.{attribute}": value
            for name, callback in callbacks.items()
            for attribute, value in getattr(callback, "__dict__", {}).items()
            if isinstance(value, torch.nn.Module) and in_model.isdisjoint(map(id, value.modules()))
        }
        state |= {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
        state |= {"scaler": trainer.accelerator.scaler} if trainer.accelerator.scaler is not None else {}
        if self._has_data:
            advice = "Train with the run's gradient_accumulation_steps, or pass ignore_data_skip=True."
            state["data"] = self._loader
            state["seed"] = MustMatch(self._args.seed, "Keep the run's seed, or give each seed its own output_dir.")
            state["accumulation"] = MustMatch(self._args.gradient_accumulation_steps, advice)
        return state | {
            "held": modules | {name: each for name, each in callbacks.items() if builtin.stateful(each)},
            "trainer": Tracked({"": trainer}),
            "callbacks": Tracked({name: each for name, each in callbacks.items() if not builtin.stateful(each)}),
        }

    # In the loop

    def _on_epoch_begin(self, *args: Any) -> Any:
        if self._entry.is_in_epoch:  # the callbacks have had this event
            if self._entry.only_ends_it and self._loader is not None:
                self._loader.cut_epoch_short()
            return self._trainer.control
        if not self._is_stock_epoch:
            self._position.steps = 0
        self._is_stock_epoch = False
        return type(self._trainer.callback_handler).on_epoch_begin(self._trainer.callback_handler, *args)

    def _on_epoch_end(self, args: Any, state: Any, control: Any) -> Any:
        if self._entry.is_in_epoch:  # no step has run since the resume
            control.should_training_stop = self._position.early_stop or state.global_step >= self.max_steps
        is_unfinished = self._position.steps < self.steps_per_epoch and getattr(self._loader, "position", 0) > 0
        self._position.is_cut_short = control.should_training_stop and is_unfinished and not self._position.epoch_stop
        was_stopping, handler = control.should_training_stop, self._trainer.callback_handler
        control = type(handler).on_epoch_end(handler, args, state, control)
        self._position.early_stop |= control.should_training_stop and not was_stopping
        return control

    def with_unlogged_loss(self, loss: torch.Tensor) -> torch.Tensor:
        unlogged, self._unlogged_loss = self._unlogged_loss, None
        return loss if unlogged is None else torch.tensor(unlogged, device=loss.device) + loss

    def after_step_or_epoch(self, log_save_evaluate: Callable[..., None], arguments: dict[str, Any]) -> None:
        trainer, at = self._trainer, self._position
        step, at.epoch = trainer.state.global_step, arguments["epoch"]
        at.has_ended = step == self._step
        at.steps += not at.has_ended
        if at.has_ended and self._entry.is_in_epoch:  # the step that this end follows was before the resume
            arguments |= {name: self._last[name] for name in ("grad_norm", "learning_rate")}
            arguments["tr_loss"].copy_(self.with_unlogged_loss(arguments["tr_loss"]))
        self._entry.is_in_epoch, self._step, self._last = False, step, arguments
        self._was_stopping, self._is_asked = trainer.control.should_training_stop, False
        log_save_evaluate(**arguments)
        if not self._is_asked and step != self._saved_step:
            self._save(force=False)

    def save(self) -> None:
        """In the place of `Trainer._save_checkpoint`."""
        trainer, self._is_asked = self._trainer, True
        trainer.store_flos()
        self._save(force=True)
        callbacks = trainer.callback_handler.callbacks
        if (
            self._args.push_to_hub
            or compat.extends_checkpoints(trainer)
            or any(map(compat.reads_saved_folder, callbacks))
        ):
            self._output.wait()
        if self._args.push_to_hub:
            compat.push(trainer, self._folder_of(self._step))

    def make_repeatable(self, eval_loader: Any, keys: list[str]) -> None:
        """Persistent workers would carry their RNGs from one evaluation to the next, so each gets new ones.

        Only the first draws their seed from the global RNG, as in the stock trainer.
        """
        for key in keys:
            if key in self._position.evaluated:
                seed = derive_seed(self._args.seed, self._trainer.state.global_step, key) >> 1
                getattr(eval_loader, "base_dataloader", eval_loader).generator = torch.Generator().manual_seed(seed)
            else:
                self._position.evaluated.append(key)

    def _save(self, *, force: bool) -> None:
        control, at = self._trainer.control, self._position
        at.epoch_stop = control.should_epoch_stop
        at.early_stop |= control.should_training_stop and not self._was_stopping
        recent = (entry for entry in self._trainer.state.log_history[-16:] if entry.get("step") == self._step)
        metrics = {k: v for entry in recent for k, v in entry.items() if isinstance(v, numbers.Real) and _is_metric(k)}
        if self._output.save(self._step, self._state, metrics=metrics, force=force):
            self._saved_step = self._step

    def _before_save(self, staging: str) -> tuple[ExtraFiles, int | None]:
        trainer, state = self._trainer, self._trainer.state
        best = state.best_global_step
        if best and (best == self._step or os.path.isdir(self._folder_of(best))):
            state.best_model_checkpoint = self._folder_of(best)
        exportable: dict[str, list[Any]] = {}
        for each in [*trainer.callback_handler.callbacks, trainer.control]:
            if isinstance(each, ExportableState):
                exportable.setdefault(type(each).__name__, []).append(each.state())
        state.stateful_callbacks = {name: each[0] if len(each) == 1 else each for name, each in exportable.items()}
        self._state_json = json.dumps(
            {each.name: getattr(state, each.name) for each in dataclasses.fields(state)}
        ).encode()
        assert self._model is not None
        if not self._args.save_only_model:
            compat.write_subclass_files(trainer, staging)
        return self._model.files(staging, self._state_json), self._best_step()

    def _best_step(self) -> int | None:
        number = os.path.basename(self._trainer.state.best_model_checkpoint or "").removeprefix("checkpoint-")
        return int(number) if number.isdecimal() else None

    def _folder_of(self, step: int) -> str:
        return os.path.join(self._args.output_dir, os.path.basename(self._output.path_of(step)))

    def _progress(self) -> dict[str, Any]:
        """The keys are stored names."""
        last = {
            name: None if (x := self._last.get(name)) is None else float(x)
            for name in ("tr_loss", "grad_norm", "learning_rate")
        }
        return last | {
            "position": msgspec.json.encode(self._position),
            "trainer_state": self._state_json,
            "totals": compat.totals(self._trainer),
            "is_training": self._trainer.model.training,
            "was_asked": self._is_asked,
        }

    def _set_progress(self, saved: dict[str, Any]) -> None:
        trainer, state, fields = self._trainer, self._trainer.state, json.loads(saved["trainer_state"])
        vars(state).update({name: fields[name] for name in _OF_THE_RUN})
        if state.best_model_checkpoint:  # the run may have been moved
            here = os.path.join(self._args.output_dir, os.path.basename(state.best_model_checkpoint))
            state.best_model_checkpoint = next(filter(os.path.isdir, [here, state.best_model_checkpoint]), None)
        compat.set_totals(trainer, saved["totals"])
        self._position = msgspec.json.decode(saved["position"], type=position.Position)
        self._position.is_whole = not self._args.save_only_model
        self._last, self._is_asked = saved, saved["was_asked"]
        if not compat.set_running_loss(trainer, saved["tr_loss"]):
            self._unlogged_loss = saved["tr_loss"]
        trainer.model.train(saved["is_training"])

    # After the loop

    def finish(self, logs: dict[str, float]) -> None:
        """Before the last log."""
        self._output.wait()
        self._args.save_total_limit = None  # or the stock trainer would delete steps, even pinned ones
        logs["train_loss"] = compat.mean_loss(self._trainer, self._unlogged_loss or 0.0)

    def _on_train_end(self, *args: Any) -> Any:
        self._args.save_total_limit = self._limit
        if self._limit == 1 and (best := self._best_step()) is not None:
            self._trainer.accelerator.wait_for_everyone()
            self._output.keep_only(best)
        return type(self._trainer.callback_handler).on_train_end(self._trainer.callback_handler, *args)

    def load_best_model(self) -> bool:
        """False if that is in a checkpoint of the stock trainer's."""
        self._output.wait()
        folder = self._trainer.state.best_model_checkpoint
        if is_ours := os.path.exists(os.path.join(folder, MANIFEST)):
            load(folder, {"model": self._model})
        return is_ours


def _is_metric(name: str) -> bool:
    """Timings are left out, so that a step that is saved again can be seen to be unchanged."""
    return name != "step" and not name.endswith(("_runtime", "_per_second", "_time"))
