"""Small Lightning runs, for the tests in one process and in a job."""

import shutil
from pathlib import Path

import lightning.pytorch as pl
import torch
import torchmetrics
from support import DEVICE, assert_same
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import midrun

ROWS = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))


class Noisy(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return ROWS[index] + torch.rand(4)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS[:7])


def rows(count=8, **options):
    return DataLoader(ROWS[:count], 2, shuffle=True, **options)


class Steps:
    """For a `LightningModule` of either package."""

    def __init__(self, schedule="step", width=8):
        super().__init__()
        self.save_hyperparameters()
        self.backbone = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.2))
        self.head = nn.Linear(width, 1)
        self.error, self.epochs_begun = torchmetrics.MeanSquaredError(), 0

    def forward(self, batch):
        parts = batch.values() if isinstance(batch, dict) else [batch]
        return self.head(self.backbone(torch.cat([each for each in parts if each is not None])))

    def on_train_epoch_start(self):
        self.epochs_begun += 1

    def training_step(self, batch, batch_idx):
        output = self(batch)
        loss = (output - self.epochs_begun - batch_idx).square().mean()
        self.error(output, torch.ones_like(output))
        self.log("loss", loss, on_epoch=True, batch_size=2, sync_dist=True)
        self.log("largest", loss, on_step=False, on_epoch=True, reduce_fx="max", batch_size=2, sync_dist=True)
        self.log("error", self.error, on_epoch=True, batch_size=2)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self(batch).square().mean(), batch_size=2, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 0.01)
        if self.hparams.schedule == "plateau":
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
            return [optimizer], [{"scheduler": scheduler, "monitor": "val_loss"}]
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": self.hparams.schedule}]


class Model(Steps, pl.LightningModule):
    pass


def logger_for(package):
    class Logger(package.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step):
            self.rows.append((step, metrics))

    logger = Logger()
    logger.rows = []
    return logger


def events_for(package):
    class Events(package.Callback):
        """It has no `state_dict`. It shows an event that comes twice or not at all."""

        def __init__(self):
            self.seen = []

        def note(self, trainer, *_):
            self.seen.append((trainer.state.stage.value, trainer.current_epoch, trainer.global_step))

        on_train_epoch_start = on_train_batch_end = on_validation_end = on_train_epoch_end = note

    return Events()


def fit(
    folder, saving=None, *, model=Model, data=rows, validation=rows, callbacks=list, package=pl, start=None, **arguments
):
    """By default, two epochs of four batches. With no folder, midrun has no part in it."""
    torch.manual_seed(0)
    arguments |= {"plugins": arguments["plugins"]()} if "plugins" in arguments else {}
    saver = [midrun.lightning.Checkpoint(folder, **{"unit": "step"} if saving is None else saving)] if folder else []
    defaults = {"max_epochs": 2, "log_every_n_steps": 1, "accelerator": DEVICE, "logger": logger_for(package)}
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = package.Trainer(callbacks=[events_for(package), *saver, *callbacks()], **defaults | quiet | arguments)
    trainer.fit(model(), data(), validation and validation(), ckpt_path=start)
    return trainer


def outcome(trainer):
    """All that must be the same after a resume."""
    weights = trainer.lightning_module.state_dict().items()
    return {
        "weights": {name: each.full_tensor() if hasattr(each, "full_tensor") else each for name, each in weights},
        "rates": [group["lr"] for each in trainer.optimizers for group in each.param_groups],
        "metrics": dict(sorted(trainer.callback_metrics.items())),
        "events": next(each.seen for each in trainer.callbacks if hasattr(each, "note")),
        "loops": trainer.fit_loop.state_dict(),
    }


def steps_in(folder):
    return midrun.Checkpointer(folder).steps()


def copy_up_to(step, run, folder):
    """The run as a kill after that step's save would leave it."""
    for each in Path(run).glob("step-*"):
        if int(each.name.partition("-")[2]) <= step:
            shutil.copytree(each, Path(folder) / each.name)


def assert_resumes(tmp_path, saving=None, **arguments):
    """From every save, each as it was when it became durable. Returns the unbroken run's trainer."""
    copies = []

    def copy(info):
        copies.append(tmp_path / str(len(copies)))
        copy_up_to(info.step, tmp_path / "unbroken", copies[-1])

    saving = {"unit": "step"} if saving is None else saving
    unbroken = fit(tmp_path / "unbroken", saving | {"on_saved": copy}, **arguments)
    assert len(copies) > 1
    counts = []
    for folder in copies:
        resumed = fit(folder, saving, **arguments)
        assert_same(outcome(resumed), outcome(unbroken))
        counts.append(len(rows := resumed.logger.rows))
        assert rows == unbroken.logger.rows[len(unbroken.logger.rows) - len(rows) :]
    assert counts == sorted(counts, reverse=True)
    assert counts[0] > counts[-1] == (unbroken.max_steps > 0 and unbroken.max_steps % 4 != 0)  # a cut epoch ends again
    return unbroken
