"""The methods of an attached trainer. Outside `train` they are the stock ones.

The instance gets a new class, `(Outer, its own class, Inner, Trainer)`. So a subclass's override of a method of `Inner`
still runs, and its call of `super()` reaches midrun in the place of `Trainer`.
"""

import inspect
from typing import Any

from transformers import Trainer

from midrun._errors import UnsupportedState
from midrun._integrations.transformers import compat
from midrun._integrations.transformers.training import Settings, Training, train

_LOG_SAVE_EVALUATE = inspect.signature(Trainer._maybe_log_save_evaluate)


class Inner(Trainer):  # type: ignore[misc]
    _midrun_training: Training | None = None

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._midrun_training.save() if self._midrun_training else super()._save_checkpoint(model, trial)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._midrun_training:
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if not self._midrun_training:
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if not self._midrun_training:
            super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if not self._midrun_training or self._midrun_training.is_from_stock:
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._midrun_training or self._midrun_training.is_from_stock:
            super()._load_rng_state(checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._midrun_load(super()._load_optimizer_and_scheduler, checkpoint)

    def _load_scaler(self, checkpoint: str | None) -> None:
        self._midrun_load(super()._load_scaler, checkpoint)

    def _midrun_load(self, load: Any, checkpoint: str | None) -> None:
        if not self._midrun_training:
            load(checkpoint)
        elif self._midrun_training.is_from_stock:
            self._midrun_training.stock_loads.append(lambda: load(checkpoint))

    def _load_callback_state(self) -> None:
        if not self._midrun_training or self._midrun_training.is_from_stock:
            super()._load_callback_state()
        else:
            self._midrun_training.steer_loop()

    def _load_best_model(self) -> None:
        if not self._midrun_training or not self._midrun_training.load_best_model():
            super()._load_best_model()


class Outer:
    _midrun_training: Training | None
    _midrun_settings: Settings

    def train(self: Any, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        if trial is not None:
            raise UnsupportedState(
                "midrun cannot take over a hyperparameter search. Use a trainer that is not attached."
            )
        stock = super().train  # type: ignore[misc]
        return train(self, resume_from_checkpoint, lambda folder: stock(folder, None, *args, **kwargs))

    def get_train_dataloader(self: Any) -> Any:
        loader = super().get_train_dataloader()  # type: ignore[misc]
        return self._midrun_training.wrap(loader) if self._midrun_training else loader

    def get_resumed_dataloader(self: Any, dataloader: Any, num_batches: int) -> Any:
        skipped = self._midrun_training.skip_batches(dataloader, num_batches) if self._midrun_training else None
        return super().get_resumed_dataloader(dataloader, num_batches) if skipped is None else skipped  # type: ignore[misc]

    def get_eval_dataloader(self: Any, *args: Any, **kwargs: Any) -> Any:
        loader = super().get_eval_dataloader(*args, **kwargs)  # type: ignore[misc]
        if self._midrun_training:
            self._midrun_training.make_repeatable(loader, compat.drop_eval_workers(self))
        return loader

    def set_initial_training_values(self: Any, *args: Any, **kwargs: Any) -> Any:
        found = super().set_initial_training_values(*args, **kwargs)  # type: ignore[misc]
        if self._midrun_training:
            self._midrun_training.steps_per_epoch, self._midrun_training.max_steps = found[1], found[-1]
        return found

    def _load_from_checkpoint(self: Any, folder: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_checkpoint(self._midrun_folder(folder), *args, **kwargs)  # type: ignore[misc]

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(self._midrun_folder(checkpoint))  # type: ignore[misc]

    def _midrun_folder(self, folder: str | None) -> str | None:
        """A subclass may load files of its own, so it is given the step's real folder."""
        return self._midrun_training.start.folder if self._midrun_training and folder else folder

    def _evaluate(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("skip_scheduler") and self._midrun_training and self._midrun_training.start.position:
            return None  # `eval_on_start`, which the run has had
        return super()._evaluate(*args, **kwargs)  # type: ignore[misc]

    def _maybe_log_save_evaluate(self: Any, *args: Any, **kwargs: Any) -> None:
        stock = super()._maybe_log_save_evaluate  # type: ignore[misc]
        if not self._midrun_training:
            return stock(*args, **kwargs)  # type: ignore[no-any-return]
        arguments = dict(list(_LOG_SAVE_EVALUATE.bind(self, *args, **kwargs).arguments.items())[1:])
        self._midrun_training.after_step_or_epoch(stock, arguments)

    def training_step(self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if training := self._midrun_training:
            training.recompute.before_step(model, inputs)
        loss = super().training_step(model, inputs, *args, **kwargs)  # type: ignore[misc]
        return training.with_unlogged_loss(loss) if training else loss

    def compute_loss_context_manager(self: Any) -> Any:
        if self._midrun_training:
            self._midrun_training.recompute.before_forward()
        return super().compute_loss_context_manager()  # type: ignore[misc]

    def log(self: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._midrun_training and {"train_runtime", "total_flos"} <= logs.keys():  # the summary at the end
            self._midrun_training.finish(logs)
        super().log(logs, *args, **kwargs)  # type: ignore[misc]


def install(trainer: Any, settings: Settings) -> None:
    if not isinstance(trainer, Outer):
        own = type(trainer)
        bases = (Outer, Inner) if own is Trainer else (Outer, own, Inner)
        trainer.__class__ = type(own.__name__, bases, {"__module__": own.__module__, "__doc__": own.__doc__})
    trainer._midrun_settings = settings
