"""The callback that saves and resumes `fit`.

It is a `Checkpointer` driven from Keras's hooks. At `on_train_begin` it moves itself behind the other callbacks,
resumes, tells Keras which epoch to start at, and puts a feed (`feed.py`) in charge of the batches so that an epoch can
start in its middle. `_state` lists what a checkpoint holds.

Keras has no public way to do most of this, so a new Keras version may need changes in `compat.py`.
"""

import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import keras

from midrun._arguments import flags
from midrun._checkpoint.checkpointer import Checkpointer
from midrun._data.attributes import Attributes
from midrun._errors import StateMismatch, UnsupportedState, warn
from midrun._integrations.keras import compat, fit_state
from midrun._integrations.keras.feed import KerasFeed, MidrunFeed, resumable_data
from midrun._integrations.marker import write_marker
from midrun._integrations.parts import MustMatch
from midrun._introspect import global_rng
from midrun._introspect.listing import FILE_ORDER_ADVICE
from midrun._io.storage import PathLike, folder_at

# By directory. Keras tells no callback when `fit` raises, so the next callback for that directory closes what is left.
_open_runs: dict[str, Checkpointer] = {}


@dataclass
class _Progress:
    """The names of the fields are stored."""

    epoch: int = 0  # the number of finished epochs
    batch: int = 0  # the number of finished batches in the next epoch
    logs: list[tuple[str, float]] = field(default_factory=list)  # of the last of those batches
    stopped: bool = False  # whether a callback has stopped the run, at the end of an epoch


@dataclass
class DataInfo:
    """What `midrun.keras.fit` has recorded about the data, before Keras touched it."""

    training: Attributes | None  # None unless it is a `PyDataset`
    validation: Attributes | None  # the same
    validation_has_persistent_workers: bool
    file_order: str | None  # a digest of the training dataset's list of files


class Checkpoint(keras.callbacks.Callback):  # type: ignore[misc]
    """A callback that saves `fit` in the background, and resumes it from the newest step in `directory`.

    A checkpoint holds the model, the optimizer, the metrics of an unfinished epoch, the other callbacks and the global
    RNGs, and has the logs as its metrics. The last epoch is always saved, and `fit` returns once it is durable. The
    other callbacks run before this one, wherever it stands in the list.

    Passed to `model.fit`, it resumes exactly only if the data is arrays. For other data, use `midrun.keras.fit`.

    Args:
        directory: The run's folder, or a bucket URL. Give each `fit` its own.
        every: How many units lie between saves, or a duration such as `"10min"`.
        unit: `"epoch"` or `"step"`. A checkpoint's number is the count of finished units.
        marker: A file in which process 0 writes `COMPLETED`, once training has ended and every save is durable.
        exact: If True, refuse to start a run whose data could not be resumed exactly. If False, accept data that has
            no position: a resume then starts the interrupted epoch over.
        **options: Further keywords of `midrun.Checkpointer`, such as `keep`.

    Raises:
        ValueError: `unit` or an option is invalid; or, from `fit`, there are two of these callbacks.
        UnsupportedState: From `fit`, if `exact` is True and the data of a new run could not be resumed exactly.
        StateMismatch: From `fit`, if the run in `directory` has other layers, data or settings.

    Example:
        >>> import keras, midrun.keras, numpy as np
        >>> def build():
        ...     model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        ...     model.compile("sgd", "mse")
        ...     return model
        >>> x, y = np.ones((8, 2)), np.ones((8, 1))
        >>> _ = build().fit(x, y, epochs=2, verbose=0, callbacks=[midrun.keras.Checkpoint("run")])

        After a restart, only the third epoch is trained, and the history has all three:

        >>> build().fit(x, y, epochs=3, verbose=0, callbacks=[midrun.keras.Checkpoint("run")]).epoch
        [0, 1, 2]
        >>> midrun.open("run").step
        3
    """

    __module__ = "midrun.keras"

    def __init__(
        self,
        directory: PathLike,
        *,
        every: int | str = 1,
        unit: Literal["epoch", "step"] = "epoch",
        marker: PathLike | None = None,
        exact: bool = True,
        **options: Any,
    ) -> None:
        super().__init__()
        if unit not in ("epoch", "step"):
            raise ValueError(f"unit is 'epoch' or 'step'; got {unit!r}.")
        flags(exact=exact)
        self._directory, self._unit, self._exact = directory, unit, exact
        self._options: dict[str, Any] = {"every": every, **options}
        self._step = self._saved_step = 0  # counts of finished units: now, and at the last save
        self._epoch_cut_short = self._has_trained = False
        Checkpointer(directory, **self._options).close()  # so that bad options fail before any training
        self._location, self._marker = str(folder_at(directory)), None if marker is None else os.fspath(marker)
        self._stop_detector = keras.callbacks.LambdaCallback(on_epoch_end=self._note_stop)
        self._data_info: DataInfo | None = None
        if unit == "step":
            # Not a method, because merely having this hook makes Keras wait for each step's logs.
            self.on_train_batch_end = self._end_batch

    def on_train_begin(self, logs: Any = None) -> None:
        """Arrange to resume, once the other callbacks have had this hook.

        Args:
            logs: Unused.

        Raises:
            RuntimeError: The caller is not `model.fit`. In a loop of your own, use a `midrun.Checkpointer`.
            ValueError: The `fit` has two of these callbacks.
        """
        if (fit := compat.running_fit()) is None:
            raise RuntimeError("midrun.keras.Checkpoint is for model.fit. In a loop of your own, use a Checkpointer.")
        self._callback_list, self._epoch_iterator = fit.callbacks, fit.epoch_iterator
        self._validates_on_generator = isinstance(fit.validation_data, Iterator)
        if sum(isinstance(callback, Checkpoint) for callback in self._callback_list.callbacks) > 1:
            raise ValueError(
                "Two midrun.keras.Checkpoint callbacks would both resume. Use one, with keep_best= or keep_every=."
            )
        self._others = [
            callback for callback in self._callback_list.callbacks if callback not in (self, self._stop_detector)
        ]
        # The others reset themselves in this hook, so the resume must follow them. Keras is iterating over the old list
        # right now, and will reach what is appended to it.
        self._callback_list.callbacks.append(keras.callbacks.LambdaCallback(on_train_begin=self._resume))
        # In the later hooks the others change the state, so this callback saves after them.
        self._callback_list.callbacks = [self._stop_detector, *self._others, self]
        if self._unit == "step":
            compat.call_batch_hooks_in_order(self._callback_list)  # Keras does so itself only if it was given a list

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Note the epoch. After a resume in mid-epoch, undo what beginning it again has changed.

        Args:
            epoch: The epoch's index.
            logs: Unused.
        """
        if self._progress.batch:
            # A resume in mid-epoch. Keras has just reset the metrics, and the other callbacks have begun this epoch
            # a second time. Restoring again undoes both.
            self._restore(self._step)
        if not self._has_trained:
            self._has_trained = True
            write_marker(self._marker, done=False)
        self._progress.epoch = epoch
        if not self._feed.exact:
            self._progress.batch = 0

    def on_test_begin(self, logs: Any = None) -> None:
        """Remember the global RNGs, if the validation data is a loader with persistent workers.

        Args:
            logs: Unused.
        """
        # A loader with persistent workers draws their seed once in each process, so a restart would draw once more
        # than an unbroken run. Undoing validation's draws makes both the same.
        persistent = self._data_info and self._data_info.validation_has_persistent_workers
        self._rng_states = global_rng.get_rng_states() if persistent else None

    def on_test_end(self, logs: Any = None) -> None:
        """Restore the RNGs that `on_test_begin` remembered, if any.

        Args:
            logs: Unused.
        """
        if self._rng_states is not None:
            global_rng.set_rng_states(self._rng_states)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Save, if a save is due or this is the last epoch. An epoch that `stop_training` cut short is not saved.

        Args:
            epoch: The epoch's index.
            logs: Its numbers become the checkpoint's metrics.
        """
        if self._epoch_cut_short:
            return
        self._progress = _Progress(epoch + 1, stopped=bool(self.model.stop_training))
        self._step = epoch + 1 if self._unit == "epoch" else self._step
        last = epoch + 1 >= self.params["epochs"] or self._progress.stopped
        self._save(_numbers(logs), force=last or self._saved_step == self._step)

    def on_train_end(self, logs: Any = None) -> None:
        """Wait until every save is durable, and write the marker.

        Args:
            logs: Unused.

        Raises:
            CheckpointError: A save has failed.
        """
        self._close()
        write_marker(self._marker, done=not self._epoch_cut_short)

    def _resume(self, logs: Any) -> None:
        self._close()
        self._checkpointer = _open_runs[self._location] = Checkpointer(self._directory, **self._options)
        data = self._data_info and resumable_data(self._epoch_iterator.data_adapter, self._data_info.training)
        self._feed = MidrunFeed(self._epoch_iterator, data) if data else KerasFeed(self._epoch_iterator)
        if self._exact and (self._validates_on_generator or not self._feed.exact):
            self._refuse_inexact_data()
        compat.set_executions(self._epoch_iterator, self._executions)
        self._callback_states, self._layer_state = (
            fit_state.callback_states(self._others),
            fit_state.layer_state(self.model),
        )
        self._progress, self._epoch_cut_short, self._has_trained = _Progress(), False, False
        self._saved_step = self._step = self._restore(None)
        if self._step:
            epochs, progress = self.params["epochs"], self._progress
            compat.start_next_fit_at(self.model, max(epochs, progress.epoch) if progress.stopped else progress.epoch)
            if self.params.get("verbose"):
                ended = ": the run has ended, so nothing is trained" * (progress.stopped or progress.epoch >= epochs)
                compat.print_msg(f"Resumed from {self._unit} {self._step} of {self._location}{ended}.")

    def _refuse_inexact_data(self) -> None:
        has_no_position = self._data_info or compat.has_no_position(self._epoch_iterator.data_adapter)
        problem = "an interrupted epoch starts over, and the data may come in another order"
        if self._checkpointer.steps():  # a run that has steps must be able to go on
            warn(f"a resume of this fit is not exact: {problem}. Pass exact=False to the Checkpoint to accept that.")
            return
        self._close()
        advice = (
            "Generators and tf.data have no position to save; use arrays, a PyDataset, Grain or a torch loader"
            if has_no_position or self._validates_on_generator
            else "Call midrun.keras.fit(model, ..., checkpoint=...) in place of model.fit"
        )
        raise UnsupportedState(
            f"A resume of this fit would not be exact: {problem}. {advice}; or pass exact=False to the Checkpoint to "
            "accept that."
        )

    def _restore(self, step: int | None) -> int:
        """Restore this step, or with None the newest. Returns the step, which is 0 for a new run."""
        try:
            _, step = self._checkpointer.resume(self._state(), step=step)
        except StateMismatch as error:
            error.add_note(
                "A run belongs to one fit. Give a fit with other layers, data or settings its own directory."
            )
            raise
        self.model.make_train_function()  # the restore may have dropped the compiled step
        return step

    def _state(self) -> dict[str, Any]:
        """The keys are stored names."""
        model = compat.model_without_sync(self)
        state = {
            "model": model,
            "unit": MustMatch(self._unit),
            "progress": self._progress,
            "metrics": fit_state.metric_state(model, lambda: bool(self._progress.batch)),
            "layers": self._layer_state,
            "callbacks": self._callback_states,
            "held": fit_state.CallbackObjects(model, self._others),
            "data": self._feed.state(),
        }
        if self._data_info and self._data_info.file_order:
            state["file_order"] = MustMatch(self._data_info.file_order, FILE_ORDER_ADVICE, is_optional=True)
        if self._data_info and self._data_info.validation:
            state["validation"] = fit_state.dataset_state(self._data_info.validation)
        return state

    def _executions(self) -> Iterator[tuple[Any, ...]]:
        """What Keras iterates over in each epoch."""
        done, ran = self._progress.batch, False
        for execution in self._feed.executions(done):
            ran = True
            yield compat.as_keras_yields(execution)
        if done and not ran:
            # The save was on the epoch's last batch, so nothing is left to train. But Keras cannot end an epoch without
            # one step's logs. Run a dummy step, with no callbacks, that returns the saved logs (and on jax, the state).
            model, logs = self.model, dict(self._progress.logs)
            function, callbacks = model.train_function, self._callback_list.callbacks
            model.train_function = lambda *given: (logs, given[0]) if len(given) == 2 else logs
            self._callback_list.callbacks = []
            try:
                yield compat.as_keras_yields(compat.Execution(done - 1, done - 1, itertools.repeat(None)))
            finally:
                model.train_function, self._callback_list.callbacks = function, callbacks

    def _end_batch(self, batch: int, logs: Any = None) -> None:
        progress, numbers = self._progress, _numbers(logs)
        batch = compat.last_batch(batch, self._epoch_iterator.steps_per_execution)
        self._step += batch + 1 - progress.batch
        progress.batch, progress.logs = batch + 1, list(numbers.items())
        # If this is known to be the epoch's last batch, leave the save to `on_epoch_end`, which has the validation too.
        if progress.batch < (self.params.get("steps") or progress.batch + 1):
            # Leave out the metric of `keep_best`: a step that reports it is always saved.
            ranked = (self._options.get("keep_best") or [None])[0]
            self._save({name: number for name, number in numbers.items() if name != ranked}, force=False)

    def _note_stop(self, epoch: int, logs: Any) -> None:
        """Runs before the other callbacks. If training has been stopped by then, it was stopped in mid-epoch."""
        self._epoch_cut_short = bool(self.model.stop_training)

    def _save(self, metrics: dict[str, float], *, force: bool) -> None:
        if self._checkpointer.save(self._step, self._state(), metrics=metrics, force=force):
            self._saved_step = self._step

    def _close(self) -> None:
        if self._location in _open_runs:
            _open_runs.pop(self._location).close()


def _numbers(logs: Mapping[str, Any] | None) -> dict[str, float]:
    return {name: float(value) for name, value in (logs or {}).items() if isinstance(value, int | float)}
