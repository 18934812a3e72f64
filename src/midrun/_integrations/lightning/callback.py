"""The callback."""

import importlib.util
import os
from typing import TYPE_CHECKING, Any, Literal

from midrun._arguments import as_number, flags, whole_number
from midrun._checkpoint.checkpointer import Checkpointer
from midrun._errors import UnsupportedState
from midrun._integrations.lightning import compat
from midrun._integrations.lightning.fit import Fit, Settings
from midrun._io.storage import PathLike

_INSTALLED = [name for name in compat.PACKAGES if importlib.util.find_spec(name.partition(".")[0])]
if not _INSTALLED:
    raise ImportError("midrun.lightning needs Lightning. Run `pip install lightning`.")

if TYPE_CHECKING:
    _Callback = object
else:  # each package takes only its own callbacks
    _Callback = type("Callback", tuple(importlib.import_module(name).Callback for name in _INSTALLED), {})


class Checkpoint(_Callback):
    """A callback that saves `fit` in the background, and resumes it exactly from the newest step in `directory`.

    A checkpoint's step is the number of training batches so far, and its metrics are the values that `self.log` has
    just given. The end of training is always saved. On SIGTERM it saves after the current batch, and `fit` raises
    `Preempted`.

    Args:
        directory: The run's folder, or a bucket URL. Give each `fit` its own.
        every: How many units lie between saves. A duration such as `"10min"` or a share such as `"2%"` needs no unit.
        unit: `"epoch"`, or `"step"` for a training batch.
        marker: A file in which process 0 writes `COMPLETED`, once training has ended and every save is durable.
        exact: If True, refuse data that could not be resumed exactly. If False, save no data position: a resume then
            takes the rest of the epoch's batches from the start of the data.
        **options: Further keywords of `midrun.Checkpointer`, such as `keep`. `preemption` is True by default.

    Raises:
        ValueError: `unit` or an option is invalid; or, from `fit`, there are two of these callbacks.
        UnsupportedState: From `fit`, for a strategy, callback or kind of data that midrun cannot resume.

    Example:
        >>> import lightning, midrun, torch
        >>> class Model(lightning.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layer = torch.nn.Linear(2, 1)
        ...
        ...     def training_step(self, batch):
        ...         return self.layer(batch).square().mean()
        ...
        ...     def configure_optimizers(self):
        ...         return torch.optim.Adam(self.parameters())
        >>> for epochs in (2, 3):  # the second `fit` trains only the third epoch
        ...     callback = midrun.lightning.Checkpoint("run")
        ...     trainer = lightning.Trainer(max_epochs=epochs, callbacks=[callback], barebones=True)
        ...     trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 2)))
        >>> midrun.Checkpointer("run").steps()
        [4, 8, 12]
    """

    __module__ = "midrun.lightning"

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
        if unit not in ("epoch", "step"):
            raise ValueError(f"unit is 'epoch' or 'step'; got {unit!r}.")
        flags(exact=exact)
        options = {"every": every, "preemption": True} | options
        Checkpointer(directory, **options).close()  # so that bad options fail before any training
        epochs = whole_number(every, "every", 1) if unit == "epoch" and as_number(every) is not None else None
        self._settings = Settings(directory, options, epochs, None if marker is None else os.fspath(marker), exact)
        self._fit: Fit | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Refuse what cannot be resumed, and arrange to save and resume the rest.

        Args:
            trainer: The trainer.
            pl_module: Unused.
            stage: Only "fit" is saved.

        Raises:
            ValueError: The trainer has two of these callbacks.
            UnsupportedState: It uses something that midrun cannot resume.
        """
        if stage != "fit":
            return
        if sum(isinstance(each, Checkpoint) for each in trainer.callbacks) > 1:
            raise ValueError("A trainer takes one midrun.lightning.Checkpoint. Combine their keep rules in one.")
        compat.require_hooks(trainer)
        if found := compat.unsupported(trainer, exact=self._settings.exact):
            raise UnsupportedState(f"midrun cannot resume a trainer that uses {found[0]}. {found[1]}")
        if not trainer.fast_dev_run:
            self._fit = Fit(trainer, self._settings, is_trial=lambda: self not in trainer.callbacks)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Leave the trainer as it was.

        Args:
            trainer: Unused.
            pl_module: Unused.
            stage: Only "fit" is saved.
        """
        if stage == "fit":
            self._close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Leave the trainer as it was.

        Args:
            trainer: The trainer.
            pl_module: Unused.
            exception: What ends the call.
        """
        self._close()
        if isinstance(exception, IsADirectoryError) and trainer.ckpt_path:
            exception.add_note(
                f"ckpt_path is for Lightning's own files. midrun resumes from {self._settings.directory} without it. "
                "For a file from one of its steps, use midrun.convert."
            )

    def _close(self) -> None:
        fit, self._fit = self._fit, None
        if fit is not None:
            fit.close()
