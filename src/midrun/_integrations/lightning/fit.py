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
from midrun._errors import Preempted
from midrun._integrations.lightning import compat, contents, data, logged
from midrun._integrations.marker import write_marker
from midrun._integrations.parts import LazyState, Tracked, by_class_name, replacing
from midrun._io.storage import PathLike
from midrun._log import logger

_SCRATCH = ("**lookahead", "model/**_metric_attributes", "model/**_current_fx_name")


class Settings(NamedTuple):
    directory: PathLike
    options: dict[str, Any]
    epochs: int | None  # between saves, if that is the unit
    marker: str | None
    exact: bool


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
    def __init__(self, trainer: Any, settings: Settings) -> None:
        self._trainer, self._settings, self._stack = trainer, settings, ExitStack()
        options: dict[str, Any] = settings.options | ({"every": sys.maxsize} if settings.epochs else {})
        options["scratch"] = [*_patterns.as_patterns(options.get("scratch", ()), "scratch"), *_SCRATCH]
        self._checkpointer = _Checkpointer(settings.directory, **options)
        self._checkpointer.trainer = trainer
        self._loaders: list[data.Loader] = []
        self._is_in_epoch = False  # whether the epoch's start is behind, and its end ahead
        self._saved = (0, False)  # the step and `_is_in_epoch` of the last save
        self._reported: dict[str, Any] = {}  # the logged values that `save` has been given

    def run(self) -> None:
        try:
            self._run()
        except Preempted as stop:
            compat.requeue_on(self._trainer, stop.args[1])
            raise

    def _run(self) -> None:
        fit, epoch = self._trainer.fit_loop, self._trainer.fit_loop.epoch_loop
        with self._stack as stack:
            stack.enter_context(self._checkpointer)
            methods: list[tuple[Any, str, Callable[..., None]]] = [
                (fit, "_load_combined_loader_states", self._before_first_iterator),
                (fit, "on_run_start", self._start_training),
                (fit, "on_advance_start", self._start_epoch),
                (epoch, "reset", self._unless_resumed),
                (epoch, "on_run_start", self._start_batches),
                (epoch, "on_advance_end", self._end_batch),
                (fit, "on_advance_end", self._end_epoch),
                (fit, "on_run_end", self._end_training),
            ]
            for loop, name, method in methods:
                stack.enter_context(replacing(loop, **{name: partial(method, getattr(loop, name))}))
            write_marker(self._settings.marker, done=False)
            fit.run()
        write_marker(self._settings.marker, done=True)

    # Each of these stands in for one of the loops' methods, which it is given as `stock`.

    def _before_first_iterator(self, stock: Callable[[], None]) -> None:
        stock()
        if self._settings.exact:
            self._wrap(compat.training_data(self._trainer), lambda _: True)

    def _start_training(self, stock: Callable[[], None]) -> None:
        trainer = self._trainer
        stock()
        if self._settings.exact and (validation := compat.validation_data(trainer)) is not None:
            self._wrap(validation, data.carries_over)
        self._state = self._build_state()
        _, step = self._checkpointer.resume(self._state, allow_unused=() if self._settings.exact else "data")
        self._saved, self._reported = (step, self._is_in_epoch), compat.callback_metrics(trainer)
        if step and trainer.is_global_zero and not self._is_in_epoch and trainer.fit_loop.done:
            logger.warning(
                "midrun: the run in %s has finished, so nothing is trained. For another fold or stage, choose another "
                "directory.",
                self._settings.directory,
            )
        if self._is_in_epoch and trainer.fit_loop.done:  # it has had its last step, but not that epoch's end
            self._start_epoch(stock)
            trainer.fit_loop.on_advance_end()

    def _start_epoch(self, stock: Callable[[], None]) -> None:
        if not self._is_in_epoch:
            stock()
        elif bar := self._trainer.progress_bar_callback:
            bar.on_train_epoch_start(self._trainer, self._trainer.lightning_module)

    def _unless_resumed(self, stock: Callable[[], None]) -> None:
        if not self._is_in_epoch:
            stock()

    def _start_batches(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        if not self._is_in_epoch:
            stock(fetcher)
        elif not self._settings.exact:
            compat.count_as_fetched(self._trainer)
        self._is_in_epoch = True

    def _end_batch(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        stock(fetcher)
        self._save(force=False, with_metrics=not self._settings.epochs)

    def _end_epoch(self, stock: Callable[[], None]) -> None:
        stock()
        self._is_in_epoch, epochs = False, self._settings.epochs
        is_due = bool(epochs and self._trainer.current_epoch % epochs == 0)
        self._save(force=is_due, with_metrics=True)

    def _end_training(self, stock: Callable[[], None]) -> None:
        """Before the hooks, since those may put an average in the place of the weights."""
        self._reported = {}
        self._save(force=True, with_metrics=True)
        stock()

    # The state

    def _wrap(self, combined: Any, is_wanted: Callable[[Any], bool]) -> None:
        self._loaders += self._stack.enter_context(data.wrapped(combined, is_wanted, self._trainer.current_epoch))

    def _save(self, *, force: bool, with_metrics: bool) -> None:
        """An epoch's end has the step of its last batch. If that has been saved, it takes its place only if forced."""
        step, metrics = compat.batches_done(self._trainer), {}
        if not step or self._saved == (step, self._is_in_epoch):
            return
        if with_metrics:
            before, self._reported = self._reported, compat.callback_metrics(self._trainer)
            metrics = {name: value for name, value in self._reported.items() if value is not before.get(name)}
        if not self._is_in_epoch:
            watched = self._settings.options.get("keep_best")
            force = force or (watched is not None and watched[0] in metrics)
            metrics = self._reported if force else metrics
        if (force or step != self._saved[0]) and self._checkpointer.save(
            step, self._state, metrics=metrics, force=force
        ):
            self._saved = step, self._is_in_epoch

    def _build_state(self) -> dict[str, Any]:
        """The keys are stored names."""
        trainer = self._trainer
        others = by_class_name(each for each in trainer.callbacks if not compat.is_stock(each))
        return {
            "model": trainer.model,
            "optimizers": list(trainer.optimizers),
            "schedulers": [config.scheduler for config in trainer.lr_scheduler_configs],
            **({"data": list(self._loaders)} if self._settings.exact else {}),
            "lightning": LazyState(partial(contents.dump, trainer), partial(contents.restore, trainer)),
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
            "accumulation": trainer.accumulate_grad_batches,
            "logged": logged.state(trainer),
            "logger": compat.logger_state(trainer),
            "fetcher": compat.fetcher_state(trainer) if self._settings.exact else None,
            "exhausted": [each.is_exhausted for each in self._loaders],
        }

    def _set_progress(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        self._is_in_epoch, trainer.should_stop = saved["is_in_epoch"], saved["should_stop"]
        if self._is_in_epoch:  # a callback may have set it at the epoch's start
            trainer.accumulate_grad_batches = saved["accumulation"]
        logged.restore(trainer, saved["logged"])
        compat.set_logger_state(trainer, saved["logger"])
        if self._settings.exact:
            compat.set_fetcher_state(trainer, saved["fetcher"])
            for loader, is_exhausted in zip(self._loaders, saved["exhausted"], strict=True):
                loader.is_exhausted = is_exhausted
