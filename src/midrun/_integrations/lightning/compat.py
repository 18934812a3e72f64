"""What midrun relies on of Lightning's private parts."""

import importlib
import signal
from typing import Any

from midrun._introspect.kinds import package_of
from midrun._introspect.private import private

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_NEEDED = {
    "fit_loop": "run on_run_start on_run_end on_advance_start on_advance_end on_iteration_done setup_data "
    "_combined_loader _load_combined_loader_states _data_fetcher _can_stop_early",
    "fit_loop.epoch_loop": "reset on_run_start on_advance_end batch_progress _results _should_accumulate "
    "_num_ready_batches_reached",
    "fit_loop.epoch_loop.val_loop": "run setup_data _combined_loader _seen_batches_per_dataloader _has_run",
    "_signal_connector": "_slurm_sigusr_handler_fn",
    "_logger_connector": "_callback_metrics _logged_metrics _progress_bar_metrics _current_fx _first_loop_iter",
}
_STRATEGIES = ("DeepSpeedStrategy", "FSDPStrategy", "XLAStrategy", "SingleDeviceXLAStrategy")
_METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_current_fx", "_first_loop_iter")


def module(trainer: Any, name: str = "") -> Any:
    """A module of the package that this trainer is from."""
    return importlib.import_module(PACKAGES[package_of(type(trainer.fit_loop)) == PACKAGES[1]] + name)


def require_hooks(trainer: Any) -> None:
    library = package_of(type(trainer.fit_loop))
    for path, names in _NEEDED.items():
        owner = trainer
        for name in path.split("."):
            owner = private(library, owner, name)
        for name in names.split():
            private(library, owner, name)


def unsupported(trainer: Any, *, exact: bool) -> tuple[str, str] | None:
    """What the trainer uses that midrun cannot resume, and what to do."""
    classes = {kind.__name__ for each in (trainer.strategy, *trainer.callbacks) for kind in type(each).__mro__}
    takes_iterator = module(trainer, ".utilities.signature_utils").is_param_in_hook_signature(
        trainer.lightning_module.training_step, "dataloader_iter", explicit=True
    )
    inexact = "To save it with no data position, pass exact=False."
    checks = {
        **{name: (name in classes, "Use DDP or ModelParallelStrategy.") for name in _STRATEGIES},
        "StochasticWeightAveraging": ("StochasticWeightAveraging" in classes, "Use WeightAveraging."),
        "ModelPruning": ("ModelPruning" in classes, "Prune before `fit`, and give each round its own directory."),
        "reload_dataloaders_every_n_epochs": (exact and trainer.reload_dataloaders_every_n_epochs, inexact),
        "training_step(dataloader_iter)": (exact and takes_iterator, inexact),
    }
    return next(((name, advice) for name, (is_used, advice) in checks.items() if is_used), None)


def is_stock(obj: Any) -> bool:
    return package_of(type(obj)) in ("lightning", "pytorch_lightning", "midrun")


def overrides(obj: Any, method: str) -> bool:
    """Whether anything but Lightning's base classes defines it."""
    return getattr(getattr(obj, method), "__qualname__", "").partition(".")[0] not in (
        "Callback",
        "CheckpointHooks",
        "LightningDataModule",
        "LightningModule",
        "ModelHooks",
    )


def requeue_on(trainer: Any, number: int) -> None:
    """Under SLURM, Lightning has the job queued again at this signal. midrun has taken the signal in its place."""
    handlers = getattr(signal.getsignal(number), "signal_handlers", ())
    if (requeue := trainer._signal_connector._slurm_sigusr_handler_fn) in handlers:
        requeue(number, None)


def batches_done(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.processed)


def is_last_batch(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop._num_ready_batches_reached())


def is_stopping(trainer: Any) -> bool:
    """Whether training ends without another batch, however many the epoch has left."""
    return bool(
        0 <= trainer.max_steps <= trainer.global_step or (trainer.should_stop and trainer.fit_loop._can_stop_early)
    )


def is_out_of_time(trainer: Any) -> bool:
    """By `max_time`, on this process's clock."""
    timers = (each for each in trainer.callbacks if isinstance(each, module(trainer, ".callbacks").Timer))
    return any(left is not None and left <= 0 for left in (each.time_remaining() for each in timers))


def has_spent_gradients(trainer: Any) -> bool:
    """Whether the next batch will clear them unread. Lightning does that before a backward, and not after a step."""
    model = trainer.lightning_module
    is_read = any(overrides(each, "on_before_zero_grad") for each in (model, *trainer.callbacks))
    is_cleared = model.automatic_optimization and not overrides(model, "optimizer_zero_grad")
    return bool(is_cleared and not is_read and not trainer.fit_loop.epoch_loop._should_accumulate())


def set_counters(trainer: Any, saved: dict[str, Any]) -> None:
    """Without the flags by which the loops would guess where a checkpoint was made, and correct them."""
    fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
    fit.load_state_dict(saved)
    for loop in (fit, epoch, epoch.val_loop, epoch.automatic_optimization, epoch.manual_optimization):
        loop.on_iteration_done()


def logger_state(trainer: Any) -> dict[str, Any]:
    validation = trainer.fit_loop.epoch_loop.val_loop
    state = {name: getattr(trainer._logger_connector, name) for name in _METRICS}
    return state | {"validated": [dict(validation._seen_batches_per_dataloader), validation._has_run]}


def set_logger_state(trainer: Any, saved: dict[str, Any]) -> None:
    validation = trainer.fit_loop.epoch_loop.val_loop
    vars(trainer._logger_connector).update({name: saved[name] for name in _METRICS})
    seen, validation._has_run = saved["validated"]
    validation._seen_batches_per_dataloader.update(seen)


def callback_metrics(trainer: Any) -> dict[str, Any]:
    """The public property would compute them again."""
    return dict(trainer._logger_connector._callback_metrics)


def training_data(trainer: Any) -> Any:
    return trainer.fit_loop._combined_loader


def drop_data(trainer: Any) -> None:
    """So that the loaders are built again."""
    trainer.fit_loop._combined_loader = None


def set_loaders(combined: Any, loaders: list[Any]) -> None:
    """For the loop only. `trainer.train_dataloader` stays as it is, so a hook that looks at a batch takes none away."""
    private(package_of(type(combined)), combined, "_flattened")
    combined._flattened = loaders


def validation_data(trainer: Any) -> Any:
    """Set up now, if the first validation would have done that. None if there is none."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    if trainer.enable_validation:
        trainer.validating = True
        loop.setup_data()
        trainer.training = True
    return loop._combined_loader


def end_workers(loader: Any) -> None:
    """The persistent ones of a bare `DataLoader`, which end when their iterator is dropped."""
    loader._iterator = None


def fetcher_state(trainer: Any) -> dict[str, Any]:
    """`ahead` has the batch that Lightning has read ahead from data with no length."""
    fetcher, iterator = trainer.fit_loop._data_fetcher, training_data(trainer)._iterator
    state = {"fetched": fetcher.fetched, "done": fetcher.done, "ahead": list(fetcher.batches)}
    return state | {"index": iterator._idx, "consumed": list(getattr(iterator, "_consumed", ()))}


def set_fetcher_state(trainer: Any, saved: dict[str, Any]) -> None:
    fetcher, iterator = trainer.fit_loop._data_fetcher, training_data(trainer)._iterator
    fetcher.fetched, fetcher.done, fetcher.batches = saved["fetched"], saved["done"], saved["ahead"]
    iterator._idx, iterator._consumed = saved["index"], saved["consumed"]


def start_data_again(trainer: Any) -> None:
    """This epoch's, from its first batch, for as many batches as the epoch has left."""
    fit = trainer.fit_loop
    fit.setup_data()
    for each in training_data(trainer).flattened:
        module(trainer, ".loops.fit_loop")._set_sampler_epoch(each, trainer.current_epoch)
    iter(fit._data_fetcher)
    fit._data_fetcher.fetched += fit.epoch_loop.batch_progress.current.ready


def results(trainer: Any) -> dict[str, Any]:
    """The metrics behind the values that training has logged in this epoch."""
    return trainer.fit_loop.epoch_loop._results  # type: ignore[no-any-return]


def hyper_parameters(owner: Any) -> dict[str, Any]:
    """Under the keys that a `.ckpt` file has them."""
    if not (owner and owner.hparams):
        return {}
    name = {owner.CHECKPOINT_HYPER_PARAMS_NAME: owner._hparams_name} if hasattr(owner, "_hparams_name") else {}
    return name | {owner.CHECKPOINT_HYPER_PARAMS_KEY: dict(owner.hparams)}
