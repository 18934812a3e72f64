"""One call of `fit`.

Lightning's hooks come before its loops have finished with a batch or an epoch, so its own resume has to guess what is
left to do. midrun saves between two turns of a loop instead, where nothing is: after a batch and any validation that
follows it, and after an epoch. A resume follows the hooks for the start of training, and enters the same place.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from midrun import _patterns
from midrun._checkpoint.checkpointer import Checkpointer
from midrun._errors import DROP_POSITION_ADVICE, Preempted, StateMismatch
from midrun._integrations.lightning import compat, contents, data, logged
from midrun._integrations.marker import write_marker
from midrun._integrations.parts import LazyState, MustMatch, Tracked, by_class_name, replacing
from midrun._io.storage import PathLike
from midrun._log import logger

_SCRATCH = ("**lookahead", "model/**_metric_attributes", "model/**_current_fx_name")


class Settings(NamedTuple):
    directory: PathLike
    options: dict[str, Any]
    epochs: int | None  # between saves, if that is the unit
    marker: str | None
    exact: bool


class _Saved(NamedTuple):
    step: int
    is_in_epoch: bool
    is_ranked: bool  # whether it has the metric of `keep_best`


class _Checkpointer(Checkpointer):
    trainer: Any

    def _start(self, step: int, state: Any, metrics: Mapping[str, Any] | None, force: bool) -> bool:
        """Gradients that are of no more use are not saved."""
        parameters = self.trainer.lightning_module.parameters() if compat.has_spent_gradients(self.trainer) else ()
        hidden = [(each, each.grad) for each in parameters if each.grad is not None]
        for parameter, _ in hidden:
            parameter.grad = None
        try:
            return super()._start(step, state, metrics, force)
        finally:
            for parameter, gradient in hidden:
                parameter.grad = gradient


class Fit:
    """It lasts from the callback's `setup` to its `teardown`. `is_trial` says whether a tuner is running the loop."""

    def __init__(self, trainer: Any, settings: Settings, is_trial: Callable[[], bool]) -> None:
        self._trainer, self._settings, self._is_trial = trainer, settings, is_trial
        self._ranked: str | None = (settings.options.get("keep_best") or [None])[0]
        self._metrics = logged.StepMetrics(trainer, self._ranked)
        self._accumulation = trainer.accumulate_grad_batches  # before any callback changes it
        self._without_folder = [each for each in trainer.checkpoint_callbacks if getattr(each, "dirpath", "") is None]
        self._is_in_epoch = False  # whether the epoch's start is behind, and its end ahead
        self._has_validated = False  # since the last batch
        self._was_out_of_time = False  # at the save that was resumed
        self._saved = _Saved(0, is_in_epoch=False, is_ranked=False)
        self._data = data.Data(trainer, settings.directory, exact=settings.exact)
        self._stack = ExitStack()
        self._stack.callback(self._data.close)
        self._stack.enter_context(replacing(trainer.fit_loop, run=partial(self._run, trainer.fit_loop.run)))

    def close(self) -> None:
        self._stack.close()

    # Each of these stands in for one of the loops' methods, which it is given as `stock`.

    def _run(self, stock: Callable[[], None]) -> None:
        if self._is_trial():
            return stock()
        fit, epoch = self._trainer.fit_loop, self._trainer.fit_loop.epoch_loop
        methods: list[tuple[Any, str, Callable[..., Any]]] = [
            (fit, "on_run_start", self._start_training),
            (fit, "on_advance_start", self._start_epoch),
            (epoch, "reset", self._unless_resumed),
            (epoch, "on_run_start", self._start_batches),
            (epoch.val_loop, "run", self._validate),
            (epoch, "on_advance_end", self._end_batch),
            (fit, "on_advance_end", self._end_epoch),
            (fit, "on_run_end", self._end_training),
        ]
        self._checkpointer = self._open()  # only now, so that its signal handlers replace Lightning's
        try:
            with self._checkpointer, ExitStack() as stack:
                for loop, name, method in methods:
                    stack.enter_context(replacing(loop, **{name: partial(method, getattr(loop, name))}))
                write_marker(self._settings.marker, done=False)
                self._data.before_loop()
                stock()
        except Preempted as stop:
            compat.requeue_on(self._trainer, stop.args[1])
            raise
        except StateMismatch as error:
            error.args = (str(error).replace(DROP_POSITION_ADVICE, "pass exact=False."),)
            raise
        return write_marker(self._settings.marker, done=True)

    def _start_training(self, stock: Callable[[], None]) -> None:
        trainer = self._trainer
        stock()
        self._data.wrap_validation()
        self._state = self._build_state()
        self._metrics.start_with({})
        _, step = self._checkpointer.resume(self._state, allow_unused=() if self._settings.exact else "data")
        self._saved = _Saved(step, self._is_in_epoch, is_ranked=False)
        if step and trainer.strategy.broadcast(self._was_out_of_time and not compat.is_out_of_time(trainer)):
            trainer.should_stop = False  # `max_time` has been raised
        if not (step and trainer.fit_loop.done):
            return
        if self._is_in_epoch:  # it has had its last step, but not that epoch's end
            self._start_epoch(stock)
            trainer.fit_loop.on_advance_end()
        if trainer.is_global_zero:
            logger.warning(
                "midrun: the run in %s has finished, so nothing is trained. For another fold or stage, choose another "
                "directory.",
                self._settings.directory,
            )

    def _start_epoch(self, stock: Callable[[], None]) -> None:
        if not self._is_in_epoch:
            stock()
            return
        if not self._settings.exact:
            compat.start_data_again(self._trainer)
        if bar := self._trainer.progress_bar_callback:
            bar.on_train_epoch_start(self._trainer, self._trainer.lightning_module)

    def _unless_resumed(self, stock: Callable[[], None]) -> None:
        if not self._is_in_epoch:
            stock()

    def _start_batches(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        if not self._is_in_epoch:
            stock(fetcher)
        self._is_in_epoch = True

    def _validate(self, stock: Callable[[], Any]) -> Any:
        self._has_validated = True
        return stock()

    def _end_batch(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        self._has_validated = False
        stock(fetcher)
        self._metrics.update(may_rank=self._has_validated)
        # By epoch, a last batch is not worth a save of its own: that would be replaced in a moment.
        self._save(force=self._cuts_epoch(), ranks=not (self._settings.epochs and compat.is_last_batch(self._trainer)))

    def _end_epoch(self, stock: Callable[[], None]) -> None:
        was_cut = self._cuts_epoch()
        stock()
        if was_cut and self._cuts_epoch():
            return  # the save after its last batch stays, so a longer run goes on with the rest of this epoch
        self._is_in_epoch, epochs = False, self._settings.epochs
        self._metrics.update(may_rank=True)
        self._save(force=bool(epochs and self._trainer.current_epoch % epochs == 0))

    def _end_training(self, stock: Callable[[], None]) -> None:
        """Before the hooks, since those may put an average in the place of the weights."""
        self._save(force=True)
        stock()

    # The state

    def _open(self) -> Checkpointer:
        settings = self._settings
        options: dict[str, Any] = settings.options | ({"every": sys.maxsize} if settings.epochs else {})
        options["scratch"] = [*_patterns.as_patterns(options.get("scratch", ()), "scratch"), *_SCRATCH]
        checkpointer = _Checkpointer(settings.directory, **options)
        checkpointer.trainer = self._trainer
        return checkpointer

    def _cuts_epoch(self) -> bool:
        return compat.is_stopping(self._trainer) and not compat.is_last_batch(self._trainer)

    def _save(self, *, force: bool, ranks: bool = True) -> None:
        """An epoch's end has the step of its last batch. It takes that one's place if forced, or to give it a rank."""
        metrics = {name: value for name, value in self._metrics.values.items() if ranks or name != self._ranked}
        now, last = _Saved(compat.batches_done(self._trainer), self._is_in_epoch, self._ranked in metrics), self._saved
        if now.step == last.step:
            force = force or (now.is_ranked and not last.is_ranked)
            if not (force and now.step and now.is_in_epoch != last.is_in_epoch):
                return
        if self._checkpointer.save(now.step, self._state, metrics=metrics, force=force):
            self._saved = now

    def _build_state(self) -> dict[str, Any]:
        """The keys are stored names."""
        trainer = self._trainer
        others = by_class_name(each for each in trainer.callbacks if not compat.is_stock(each))
        restore = partial(contents.restore, trainer, without_folder=self._without_folder)
        return {
            "model": trainer.model,
            "optimizers": list(trainer.optimizers),
            "schedulers": [config.scheduler for config in trainer.lr_scheduler_configs],
            **self._data.state(),
            "accumulate_grad_batches": MustMatch(self._accumulation),
            "lightning": LazyState(partial(contents.dump, trainer), restore),
            "progress": LazyState(self._progress, self._set_progress),
            "callbacks": Tracked(others),
            "datamodule": Tracked({"": trainer.datamodule} if trainer.datamodule is not None else {}),
        }

    def _progress(self) -> dict[str, Any]:
        """The keys are stored names."""
        trainer = self._trainer
        return {
            "is_in_epoch": self._is_in_epoch,
            "should_stop": trainer.should_stop,
            "is_out_of_time": compat.is_out_of_time(trainer),
            "accumulation": trainer.accumulate_grad_batches,
            "logged": logged.state(trainer),
            "logger": compat.logger_state(trainer),
            "metrics": self._metrics.values,
            "fetcher": compat.fetcher_state(trainer) if self._settings.exact else None,
            "exhausted": [each.is_exhausted for each in self._data.loaders],
        }

    def _set_progress(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        self._is_in_epoch, trainer.should_stop = saved["is_in_epoch"], saved["should_stop"]
        self._was_out_of_time = saved["is_out_of_time"]
        if self._is_in_epoch:  # a callback may have set it at the epoch's start
            trainer.accumulate_grad_batches = saved["accumulation"]
        logged.restore(trainer, saved["logged"])
        compat.set_logger_state(trainer, saved["logger"])
        self._metrics.start_with(saved["metrics"])
        if self._settings.exact:
            compat.set_fetcher_state(trainer, saved["fetcher"])
            for loader, is_exhausted in zip(self._data.loaders, saved["exhausted"], strict=True):
                loader.is_exhausted = is_exhausted
