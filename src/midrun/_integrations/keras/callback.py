"""The callback that saves and resumes `fit`."""

import inspect
import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import keras
from keras.src.trainers.epoch_iterator import EpochIterator
from keras.src.utils.io_utils import print_msg

from midrun._arguments import flags
from midrun._checkpoint.checkpointer import Checkpointer
from midrun._data.attributes import Attributes
from midrun._distributed import job
from midrun._errors import StateMismatch, UnsupportedState, explained, warn
from midrun._integrations.keras import compat, parts
from midrun._integrations.keras.feed import KerasFeed, OwnFeed
from midrun._integrations.keras.loading import start_at
from midrun._integrations.keras.sources import source_of
from midrun._introspect import global_rng
from midrun._introspect.listing import FILE_ORDER_ADVICE
from midrun._io.storage import PathLike, folder_at, split

# By directory. Keras tells no callback when `fit` raises, so the next one there closes what was left open.
_open: dict[str, Checkpointer] = {}


@dataclass
class _Progress:
    epoch: int = 0  # the finished ones
    batch: int = 0  # of the next
    logs: list[tuple[str, float]] = field(default_factory=list)  # of that batch
    stopped: bool = False  # by a callback, at the end of an epoch


@dataclass
class Data:
    """What `midrun.keras.fit` has noted of the `PyDataset`s before Keras touched them."""

    training: Attributes | None
    validation: Attributes | None
    validates_on_lasting_workers: bool
    file_order: str | None


class Checkpoint(keras.callbacks.Callback):  # type: ignore[misc]
    """Saves `fit` in the background, and resumes it from the newest step in `directory`.

    Args:
        every: how many units lie between saves, or a duration such as "10min".
        unit: "epoch" or "step". A checkpoint's number is the count of those that are finished.
        marker: a file in which process 0 writes COMPLETED once training has ended and all is durable.
        exact: refuse to start a run whose data could not be resumed exactly.
        options: further keywords of `Checkpointer`, such as `keep`.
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
        self._step = self._saved = 0
        self._cut_short = self._has_trained = False
        Checkpointer(directory, **self._options).close()  # for its checks
        self._key, self._marker = str(folder_at(directory)), None if marker is None else os.fspath(marker)
        self._first = keras.callbacks.LambdaCallback(on_epoch_end=self._note_stop)
        self._data: Data | None = None
        if unit == "step":
            # Only then, since this hook makes Keras wait for each step's logs.
            self.on_train_batch_end = self._end_batch

    def on_train_begin(self, logs: Any = None) -> None:
        self._list, self._epochs = _in_callers(keras.callbacks.CallbackList), _in_callers(EpochIterator)
        if self._list is None or self._epochs is None:
            raise RuntimeError("midrun.keras.Checkpoint is for model.fit. In a loop of your own, use a Checkpointer.")
        if sum(isinstance(callback, Checkpoint) for callback in self._list.callbacks) > 1:
            raise ValueError(
                "Two midrun.keras.Checkpoint callbacks would both resume. Use one, with keep_best= or keep_every=."
            )
        self._others = [callback for callback in self._list.callbacks if callback not in (self, self._first)]
        # The others reset themselves in this hook, and change the state in the later ones, so this goes last.
        self._list.callbacks.append(keras.callbacks.LambdaCallback(on_train_begin=self._resume))
        self._list.callbacks = [self._first, *self._others, self]
        if self._unit == "step":
            compat.replace(self._list, "_async_train", False)  # as Keras decides too, if the callbacks came as a list

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._progress.batch:
            # Keras has reset the metrics, and the others have begun this epoch a second time.
            self._restore(self._step)
        if not self._has_trained:
            self._has_trained = True
            self._mark(done=False)
        self._progress.epoch = epoch
        if not self._feed.exact:
            self._progress.batch = 0

    def on_test_begin(self, logs: Any = None) -> None:
        # A loader with persistent workers draws their seed only in the first epoch of a process.
        lasting = self._data and self._data.validates_on_lasting_workers
        self._generators = global_rng.get_rng_states() if lasting else None

    def on_test_end(self, logs: Any = None) -> None:
        if self._generators is not None:
            global_rng.set_rng_states(self._generators)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._cut_short:
            return
        self._progress = _Progress(epoch + 1, stopped=bool(self.model.stop_training))
        self._step = epoch + 1 if self._unit == "epoch" else self._step
        last = epoch + 1 >= self.params["epochs"] or self._progress.stopped
        self._save(_numbers(logs), force=last or self._saved == self._step)

    def on_train_end(self, logs: Any = None) -> None:
        self._close()
        self._mark(done=not self._cut_short)

    def _mark(self, *, done: bool) -> None:
        if self._marker is not None and job.current().rank == 0:
            folder, name = split(folder_at(self._marker, writes=True))
            with explained(f"write {self._marker}", "The checkpoints are intact."):
                folder.create()
                folder.delete(name)
                if done:
                    folder.write(name, b"COMPLETED")
                folder.sync()

    def _resume(self, logs: Any) -> None:
        self._close()
        self._run = _open[self._key] = Checkpointer(self._directory, **self._options)
        source = self._data and source_of(self._epochs.data_adapter, self._data.training)
        self._feed = OwnFeed(self._epochs, source) if source else KerasFeed(self._epochs)
        is_generator = isinstance(_fit_locals().get("validation_data"), Iterator)
        if self._exact and (is_generator or not self._feed.exact):
            self._refuse_inexact_data(is_generator)
        compat.replace(self._epochs, "_enumerate_iterator", self._steps)
        self._callbacks, self._layers = parts.of_callbacks(self._others), parts.of_layers(self.model)
        self._progress, self._cut_short, self._has_trained = _Progress(), False, False
        self._saved = self._step = self._restore(None)
        if self._step:
            epochs, progress = self.params["epochs"], self._progress
            start_at(self.model, max(epochs, progress.epoch) if progress.stopped else progress.epoch)
            if self.params.get("verbose"):
                ended = ": the run has ended, so nothing is trained" * (progress.stopped or progress.epoch >= epochs)
                print_msg(f"Resumed from {self._unit} {self._step} of {self._key}{ended}.")

    def _refuse_inexact_data(self, validates_on_generator: bool) -> None:
        has_none = self._data or type(self._epochs.data_adapter).__name__ in (
            "GeneratorDataAdapter",
            "TFDatasetAdapter",
        )
        problem = "an interrupted epoch starts over, and the data may come in another order"
        if self._run.steps():  # a run that is under way is not stranded
            warn(f"a resume of this fit is not exact: {problem}. Pass exact=False to the Checkpoint to accept that.")
            return
        self._close()
        advice = (
            "Generators and tf.data have no position to save; use arrays, a PyDataset, Grain or a torch loader"
            if has_none or validates_on_generator
            else "Call midrun.keras.fit(model, ..., checkpoint=...) in place of model.fit"
        )
        raise UnsupportedState(
            f"A resume of this fit would not be exact: {problem}. {advice}; or pass exact=False to the Checkpoint to "
            "accept that."
        )

    def _restore(self, step: int | None) -> int:
        try:
            _, step = self._run.resume(self._state(), step=step)
        except StateMismatch as error:
            error.add_note(
                "A run belongs to one fit. Give a fit with other layers, data or settings its own directory."
            )
            raise
        self.model.make_train_function()  # if the restore has dropped it
        return step

    def _state(self) -> dict[str, Any]:
        # Not `self.model`, which on jax copies the training state back to the variables.
        model = self._model if isinstance(self._model, keras.Model) else self.model
        state = {
            "model": model,
            "unit": parts.Fact(self._unit),
            "progress": self._progress,
            "metrics": parts.of_metrics(model, lambda: bool(self._progress.batch)),
            "layers": self._layers,
            "callbacks": self._callbacks,
            "held": parts.Held(model, self._others),
            "data": self._feed.state(),
        }
        if self._data and self._data.file_order:
            state["file_order"] = parts.Fact(self._data.file_order, FILE_ORDER_ADVICE, is_optional=True)
        if self._data and self._data.validation:
            state["validation"] = parts.of_dataset(self._data.validation)
        return state

    def _steps(self) -> Iterator[tuple[Any, ...]]:
        done, ran = self._progress.batch, False
        for step in self._feed.steps(done):
            ran = True
            yield compat.step(*step)
        if done and not ran:
            # The save was on the epoch's last batch. Keras needs one step's logs to end an epoch.
            model, logs = self.model, dict(self._progress.logs)
            function, callbacks = model.train_function, self._list.callbacks
            model.train_function = lambda *given: (logs, given[0]) if len(given) == 2 else logs
            self._list.callbacks = []
            try:
                yield compat.step(done - 1, done - 1, itertools.repeat(None))
            finally:
                model.train_function, self._list.callbacks = function, callbacks

    def _end_batch(self, batch: int, logs: Any = None) -> None:
        progress, numbers = self._progress, _numbers(logs)
        batch = compat.last_batch(batch, self._epochs.steps_per_execution)
        self._step += batch + 1 - progress.batch
        progress.batch, progress.logs = batch + 1, list(numbers.items())
        # If the epoch is known to end here, its end saves this step.
        if progress.batch < (self.params.get("steps") or progress.batch + 1):
            ranked = (self._options.get("keep_best") or [None])[0]  # it would make every step due
            self._save({name: number for name, number in numbers.items() if name != ranked}, force=False)

    def _note_stop(self, epoch: int, logs: Any) -> None:
        """Keras ends an epoch that was stopped half-way like any other."""
        self._cut_short = bool(self.model.stop_training)

    def _save(self, metrics: dict[str, float], *, force: bool) -> None:
        if self._run.save(self._step, self._state(), metrics=metrics, force=force):
            self._saved = self._step

    def _close(self) -> None:
        if self._key in _open:
            _open.pop(self._key).close()


def _numbers(logs: Mapping[str, Any] | None) -> dict[str, float]:
    return {name: float(value) for name, value in (logs or {}).items() if isinstance(value, int | float)}


def _in_callers(kind: type) -> Any:
    return next((each for each in _fit_locals().values() if isinstance(each, kind)), None)


def _fit_locals() -> dict[str, Any]:
    """Keras gives a callback neither the other callbacks nor the data."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "fit" and any(isinstance(each, EpochIterator) for each in frame.f_locals.values()):
            return dict(frame.f_locals)
    return {}
