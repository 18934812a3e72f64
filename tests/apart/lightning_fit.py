"""`midrun.lightning.Checkpoint` and Fabric, in one process."""

import copy
import enum
import itertools
import os
import signal
import time
from functools import partial
from pathlib import Path

import lightning
import lightning.pytorch as pl
import numpy as np
import pytest
import pytorch_lightning
import torch
import torchmetrics
from lightning.pytorch import callbacks as stock
from lightning.pytorch.utilities import CombinedLoader
from lightnings import ROWS, Model, Noisy, Steps, Stream, assert_resumes, fit, outcome, rows, steps_in
from support import assert_same
from torch.utils.data import DataLoader, IterableDataset

import midrun

pytestmark = [
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("ignore:(?!midrun)"),
]


class Manual(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        first, second = self.optimizers()
        first.step(), first.zero_grad()
        if batch_idx % 2:
            second.step(), second.zero_grad()

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters()), torch.optim.SGD(self.backbone.parameters(), 0.01, 0.9)


class Hooked(Model):
    """Its random number generator is saved only by the hooks."""

    def __init__(self):
        super().__init__()
        self.noise = partial(next, itertools.repeat(torch.Generator().manual_seed(1)))

    def training_step(self, batch, batch_idx):
        return super().training_step(batch + torch.rand(4, generator=self.noise()), batch_idx)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["noise"] = self.noise().get_state()
        del checkpoint["state_dict"]["head.bias"]

    def on_load_checkpoint(self, checkpoint):
        self.noise().set_state(checkpoint["noise"])


class Skipping(Model):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 2 else None


class Old(Steps, pytorch_lightning.LightningModule):
    pass


class Data(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.seen = self.unlisted = 0

    def train_dataloader(self):
        return rows()

    def val_dataloader(self):
        return rows()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.seen, self.unlisted = self.seen + 1, self.unlisted + 2
        return batch + (self.seen + self.unlisted) / 100

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Average(pl.Callback):
    """As people write one. It is too large to be saved unasked."""

    def on_fit_start(self, trainer, model):
        self.average = copy.deepcopy(model.backbone[0])

    def on_train_batch_end(self, trainer, model, *_):
        self.average.weight.data.lerp_(model.backbone[0].weight.data, 0.1)

    def on_train_end(self, trainer, model):
        model.backbone[0].load_state_dict(self.average.state_dict())

    def state_dict(self):
        return self.average.state_dict()

    def load_state_dict(self, state):
        self.average.load_state_dict(state)


class OneCycle(Model):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Peeking(Model):
    def on_train_batch_end(self, *_):
        self.log("peeked", next(iter(self.trainer.train_dataloader)).sum(), reduce_fx=sum, on_epoch=True, batch_size=2)


class Rollouts(Model):
    """As in Lightning's example of PPO: the model collects each epoch's data, in a list of its own."""

    def __init__(self):
        super().__init__()
        self.collected = []

    def collect(self):
        with torch.no_grad():
            self.collected += [row + self.head(self.backbone[0](row)) for row in ROWS[:8]]
        yield from self.collected
        self.collected.clear()

    def train_dataloader(self):
        return DataLoader(Generated(self.collect), 2)


class Generated(IterableDataset):
    def __init__(self, generate):
        self.generate = generate

    def __iter__(self):
        return self.generate()


def two(mode):
    return lambda: CombinedLoader({"a": rows(), "b": rows(4)}, mode)


def workers():
    return DataLoader(Noisy(), 2, shuffle=True, num_workers=1, persistent_workers=True)


# For each, whether the bits of a run without midrun follow too.
CASES = {
    "plain": (True, {}),
    "by epoch": (True, {"model": partial(Model, "epoch"), "saving": {}, "max_epochs": 3}),
    "epoch scheduler": (True, {"model": partial(Model, "epoch")}),
    "plateau": (True, {"model": partial(Model, "plateau"), "max_epochs": 3}),
    "accumulation": (True, {"accumulate_grad_batches": 3}),
    "growing accumulation": (True, {"callbacks": lambda: [stock.GradientAccumulationScheduler({1: 2})]}),
    "val_check_interval": (True, {"val_check_interval": 3, "num_sanity_val_steps": 0}),
    "validation across epochs": (True, {"val_check_interval": 3, "check_val_every_n_epoch": None}),
    "max_steps": (True, {"max_steps": 6}),
    "limit_train_batches": (True, {"limit_train_batches": 3}),
    "an epoch is ended": (True, {"model": Skipping}),
    "manual optimization": (True, {"model": Manual}),
    "bf16": (True, {"precision": "bf16-mixed"}),
    "fp16": (True, {"plugins": lambda: scaling(pl), "accumulate_grad_batches": 2, "max_epochs": 4}),
    "stream": (True, {"data": lambda: DataLoader(Stream(), 3, drop_last=True), "max_epochs": 3}),
    "hooks": (True, {"model": Hooked}),
    "data module": (True, {"data": Data, "validation": None}),
    "early stopping": (True, {"callbacks": lambda: [stock.EarlyStopping("val_loss", 9, 1)], "max_epochs": 5}),
    "weight averaging": (True, {"callbacks": lambda: [stock.EMAWeightAveraging(decay=0.5)]}),
    "own average": (True, {"callbacks": lambda: [Average()], "model": partial(Model, width=100_000), "max_steps": 3}),
    "fine-tuning": (True, {"callbacks": lambda: [stock.BackboneFinetuning(1, train_bn=False)], "max_epochs": 3}),
    "progress bar": (True, {"enable_progress_bar": True, "max_steps": 5}),
    "pytorch_lightning": (True, {"package": pytorch_lightning, "model": Old}),
    "estimated_stepping_batches": (True, {"model": OneCycle}),
    "a hook looks at a batch": (True, {"model": Peeking}),
    "rollouts": (True, {"model": Rollouts, "data": lambda: None, "saving": {}, "max_epochs": 3}),
    "two loaders, cycled": (False, {"data": two("max_size_cycle")}),
    "two loaders, min_size": (False, {"data": two("min_size")}),
    "two loaders, max_size": (False, {"data": two("max_size")}),
    "workers": (False, {"data": workers, "validation": workers, "num_sanity_val_steps": 0}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_resume_from_any_save_equals_an_unbroken_run_and_that_equals_one_without_midrun(tmp_path, case):
    is_as_stock, arguments = CASES[case]
    unbroken = assert_resumes(tmp_path, **arguments)
    without = fit(None, **arguments)
    assert outcome(without)["events"] == outcome(unbroken)["events"]
    if is_as_stock:
        assert_same(outcome(without), outcome(unbroken))
        assert without.logger.rows == unbroken.logger.rows


def at_batch(number, action):
    def hook(self, trainer, *_):
        if trainer.fit_loop.total_batch_idx + 1 == number:
            action()

    return lambda: [type("At", (pl.Callback,), {"on_train_batch_start": hook})()]


def test_sigterm_saves_after_the_batch_even_if_the_unit_is_the_epoch(tmp_path):
    kill, marker = at_batch(6, lambda: os.kill(os.getpid(), signal.SIGTERM)), tmp_path / "done"
    with pytest.raises(midrun.Preempted):
        fit(tmp_path / "run", {"marker": marker}, callbacks=kill)
    assert steps_in(tmp_path / "run") == [4, 6] and not marker.exists()
    assert_same(outcome(fit(tmp_path / "run", {"marker": marker})), outcome(fit(None)))
    assert marker.read_text() == "COMPLETED"


def test_under_slurm_the_job_is_still_queued_again(tmp_path, monkeypatch):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/called')
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    for name, value in {"NTASKS": "1", "JOB_ID": "7", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    expected, kill = outcome(fit(None)), at_batch(6, lambda: os.kill(os.getpid(), signal.SIGUSR1))
    with pytest.raises(midrun.Preempted):
        fit(tmp_path / "run", {}, callbacks=kill, default_root_dir=tmp_path)
    assert (tmp_path / "called").read_text() == "requeue 7\n" and steps_in(tmp_path / "run") == [4, 6]
    assert_same(outcome(fit(tmp_path / "run", {}, default_root_dir=tmp_path)), expected)


@pytest.mark.parametrize("unit", ["epoch", "step"])
def test_keep_best_ranks_each_validation_once_and_no_other_step(tmp_path, unit):
    saved = []
    saving = {"unit": unit, "keep_best": ("val_loss", "min", 9), "keep": 9, "on_saved": saved.append}
    trainer = fit(tmp_path, saving, val_check_interval=3)
    scores = {step + 1: row["val_loss"] for step, row in trainer.logger.rows if "val_loss" in row}
    metrics = {step: midrun.open(tmp_path, step=step).metrics for step in steps_in(tmp_path)}
    assert {step: each["val_loss"] for step, each in metrics.items() if "val_loss" in each} == scores
    assert list(scores) == [3, 7]
    assert [each.step for each in saved] == ([3, 4, 7, 8] if unit == "epoch" else [*range(1, 9), 8])


@pytest.mark.parametrize("unit", ["epoch", "step"])
@pytest.mark.parametrize(("metric", "pick"), [("val_loss", max), ("largest", min)])
def test_keep_best_reads_what_is_logged(tmp_path, unit, metric, pick):
    trainer = fit(
        tmp_path, {"unit": unit, "every": 3, "keep": 1, "keep_best": (metric, pick.__name__, 1)}, max_epochs=4
    )
    scores = {step + 1: row[metric] for step, row in trainer.logger.rows if metric in row}
    best = pick(scores, key=scores.get)
    assert best < 16 and steps_in(tmp_path) == [best, 16]
    assert midrun.open(tmp_path, step=best).metrics[metric] == scores[best]


def test_spent_gradients_are_not_saved(tmp_path):
    fit(tmp_path, accumulate_grad_batches=2)
    has_gradients = [any("/grads/model" in name for name in midrun.open(tmp_path, step=step)) for step in (1, 2)]
    assert has_gradients == [True, False]


@pytest.mark.parametrize("callbacks", [list, lambda: [stock.EMAWeightAveraging(decay=0.5)]], ids=["plain", "average"])
def test_lightning_reads_a_converted_step(tmp_path, callbacks):
    # With no random numbers, its own resume is exact too.
    def model():
        made = Model("epoch", width=3)
        made.backbone[2].p, made.on_train_epoch_start = 0, lambda: None
        return made

    arguments = {"model": model, "data": lambda: DataLoader(ROWS[:8], 2), "callbacks": callbacks, "max_epochs": 3}
    expected = outcome(fit(tmp_path / "run", {}, **arguments))
    midrun.convert(tmp_path / "run", tmp_path / "last.ckpt")
    assert_same(dict(Model.load_from_checkpoint(tmp_path / "last.ckpt").state_dict()), expected["weights"])
    midrun.convert(tmp_path / "run", tmp_path / "first", step=4, to="lightning")
    resumed = fit(None, start=tmp_path / "first", **arguments)
    assert_same(outcome(resumed)["weights"], expected["weights"])
    assert resumed.global_step == 12 and outcome(resumed)["rates"] == expected["rates"]
    with pytest.raises(midrun.UnsupportedState, match="needs a whole step"):
        midrun.convert(tmp_path / "run", tmp_path / "part.ckpt", select="model")


def test_beside_a_model_checkpoint_and_from_its_file(tmp_path):
    def saver(name):
        return {"enable_checkpointing": True, "callbacks": lambda: [stock.ModelCheckpoint(tmp_path / name)]}

    fit(tmp_path / "beside", max_epochs=1, **saver("own"))
    (file,) = (tmp_path / "own").iterdir()
    assert torch.load(file)["global_step"] == 4
    unbroken = assert_resumes(tmp_path, start=file, max_epochs=3)
    assert steps_in(tmp_path / "unbroken") == list(range(5, 13)) and unbroken.global_step == 12


def test_a_finished_run_says_so_and_goes_on_with_more_epochs(tmp_path, caplog):
    fit(tmp_path, {}), fit(tmp_path, {})
    assert caplog.text.count("nothing is trained") == 1
    assert_same(outcome(fit(tmp_path, {}, max_epochs=3)), outcome(fit(None, max_epochs=3)))


@pytest.mark.parametrize("saving", [{}, {"unit": "step"}], ids=["epoch", "step"])
def test_a_higher_max_steps_goes_on_within_the_epoch(tmp_path, saving):
    fit(tmp_path, saving, max_steps=6)
    assert_same(outcome(fit(tmp_path, saving, max_steps=7)), outcome(fit(None, max_steps=7)))


def test_a_higher_max_time_goes_on(tmp_path):
    assert fit(tmp_path, {}, max_time={"seconds": 1}, callbacks=at_batch(2, lambda: time.sleep(1))).should_stop
    (step,) = steps_in(tmp_path)
    assert fit(tmp_path, {}, max_time={"seconds": 1}).global_step == step < 3
    assert fit(tmp_path, {}, max_time={"hours": 1}).global_step == 8


def test_a_data_module_builds_its_loaders_from_its_saved_state(tmp_path):
    class Split(Data):
        offsets = itertools.count()  # as an unseeded split is another at each start

        def setup(self, stage):
            self.offset = next(self.offsets)

        def train_dataloader(self):
            return DataLoader(ROWS[:8] + self.offset, 2)

        val_dataloader = train_dataloader

        def state_dict(self):
            return super().state_dict() | {"offset": self.offset}

        def load_state_dict(self, state):
            self.seen, self.offset = state["seen"], state["offset"]

    assert_resumes(tmp_path, data=Split, validation=None)


def test_a_model_checkpoint_with_no_folder_keeps_its_best(tmp_path):
    def run(name, epochs):
        arguments = {"logger": pl.loggers.CSVLogger(tmp_path / f"{name}-logs"), "enable_checkpointing": True}
        saver = stock.ModelCheckpoint(monitor="val_loss", mode="max")
        fit(tmp_path / name, {}, callbacks=lambda: [saver], max_epochs=epochs, **arguments)
        return Path(saver.best_model_path).relative_to(tmp_path / f"{name}-logs")

    best = run("unbroken", 4)
    run("broken", 3)
    assert run("broken", 4) == best and "epoch=3" not in best.name


class Mode(enum.Enum):
    A, B = 1, 2


class Configured(Model):
    def __init__(self, rate=1.0, paths=None, mode=Mode.A):
        super().__init__()
        self.save_hyperparameters("rate", "paths", "mode")
        self.hparams.schedule = "step"
        self.head = torch.compile(self.head, backend="eager")


def test_a_converted_step_has_a_compiled_part_and_no_default_for_a_lost_hyperparameter(tmp_path):
    model = partial(Configured, np.float64(0.5), {"in": Path("a"), "sizes": (1, 2)}, Mode.B)
    weights = outcome(fit(tmp_path / "run", {}, model=model, max_epochs=1))["weights"]
    with pytest.warns(UserWarning, match="hyperparameters mode are"):
        midrun.convert(tmp_path / "run", tmp_path / "last.ckpt")
    loaded = Configured.load_from_checkpoint(tmp_path / "last.ckpt")
    assert_same(dict(loaded.state_dict()), weights)
    assert (loaded.hparams.rate, loaded.hparams.paths) == (0.5, {"in": "a", "sizes": (1, 2)})
    assert "pass mode=" in loaded.hparams.mode


def test_the_tuner_and_fast_dev_run_save_nothing(tmp_path):
    def model():
        made = Model()
        made.lr = 0.1
        return made

    fit(tmp_path / "run", fast_dev_run=True)
    assert not list(tmp_path.glob("run/step-*"))
    finder = partial(stock.LearningRateFinder, num_training_steps=20, update_attr=False)
    assert_resumes(tmp_path, model=model, callbacks=lambda: [finder()], default_root_dir=tmp_path)
    assert len(steps_in(tmp_path / "unbroken")) == 8


def test_what_is_refused(tmp_path):
    class DeepSpeedStrategy(pl.strategies.SingleDeviceStrategy):
        pass

    for text, arguments in {
        "uses DeepSpeedStrategy": {"strategy": DeepSpeedStrategy()},
        "Use WeightAveraging": {"callbacks": lambda: [stock.StochasticWeightAveraging(0.1)]},
        "uses ModelPruning": {"callbacks": lambda: [stock.ModelPruning("l1_unstructured")]},
        "changes the model as it is read": {"model": Rollouts, "data": lambda: None},
        "Make it an attribute of the model": {"callbacks": lambda: [Scoring()]},
        "reload_dataloaders_every_n_epochs": {"reload_dataloaders_every_n_epochs": 1},
        "a Batches, which has no position": {"data": lambda: {"a": rows(), "b": Batches([ROWS[:2]])}},
    }.items():
        with pytest.raises(midrun.UnsupportedState, match=text):
            fit(tmp_path, **arguments)
    assert not list(tmp_path.glob("step-*"))


def test_errors_at_a_resume_name_the_next_step(tmp_path):
    fit(tmp_path, max_steps=2)
    with pytest.raises(midrun.StateMismatch, match="accumulate_grad_batches"):
        fit(tmp_path, accumulate_grad_batches=2)
    with pytest.raises(midrun.StateMismatch, match="afresh, pass exact=False"):
        fit(tmp_path, data=partial(rows, 10))
    with pytest.raises(IsADirectoryError, match="midrun resumes from"):
        fit(tmp_path, start=tmp_path)
    assert fit(tmp_path, {"exact": False}, data=partial(rows, 10)).global_step == 10


class Scoring(pl.Callback):
    def on_train_start(self, *_):
        self.mean = torchmetrics.MeanMetric()

    def on_train_batch_end(self, trainer, model, *_):
        self.mean(1.0)
        self.log("mean", self.mean, metric_attribute="mean", on_epoch=True)


class Batches:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def test_without_exact_the_counts_still_hold(tmp_path):
    class Growing(Model):
        def train_dataloader(self):
            return rows(8 + 2 * self.current_epoch)

    saving = {"unit": "step", "exact": False}
    arguments = {"model": Growing, "data": lambda: None, "reload_dataloaders_every_n_epochs": 1}
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, saving, callbacks=at_batch(7, lambda: 1 / 0), **arguments)
    assert outcome(fit(tmp_path, saving, **arguments))["events"] == outcome(fit(None, **arguments))["events"]


def test_recompute_in_a_module_changes_no_bit_and_leaves_the_trainer_alone(tmp_path):
    class Recomputing(Model):
        def forward(self, batch):
            return midrun.recompute(self.inner, batch)

        def inner(self, batch):
            if midrun.is_recomputing():
                self.trainer.signalled = True  # as a signal handler may, meanwhile
            return super().forward(batch)

    class Planning(Model):
        def on_train_start(self):
            with pytest.raises(ValueError, match="can be met is") as raised:
                midrun.plan_recompute(self, step := lambda: self(ROWS).sum().backward(), budget=1)
            least = int(str(raised.value).partition("can be met is ")[2].split()[0])
            midrun.plan_recompute(self, step, budget=least).apply()

    expected, trainer = outcome(fit(None)), fit(tmp_path / "a", model=Recomputing)
    assert trainer.signalled
    assert_same(outcome(trainer), expected)
    assert_same(outcome(assert_resumes(tmp_path, {}, model=Planning)), expected)


def scaling(package):
    """fp16 with a scaler, which Lightning would not choose for a CPU."""
    return package.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**20, growth_interval=2))


def fabric_with(precision):
    option = {"plugins": scaling(lightning.fabric)} if precision == "scaled" else {"precision": precision}
    return lightning.Fabric(accelerator="cpu", **option)


def test_fabrics_scaler_cannot_be_left_out(tmp_path):
    model = torch.nn.Linear(1, 1)
    model, optimizer = fabric_with("scaled").setup(model, torch.optim.AdamW(model.parameters()))
    with pytest.raises(midrun.UnsupportedState, match=r"put fabric\.strategy\.precision in the state"):
        midrun.Checkpointer(tmp_path).resume({"model": model, "optimizer": optimizer})


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "scaled"])
def test_a_fabric_loop(tmp_path, precision):
    def train(folder, until=None):
        fabric = fabric_with(precision)
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
        model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        loader = midrun.resumable(fabric.setup_dataloaders(rows()))
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": loader}
        state["precision"] = fabric.strategy.precision
        with midrun.Checkpointer(folder) as ckpt:
            state, step = ckpt.resume(state)
            while loader.epoch < 2:
                for batch in loader:
                    fabric.backward(model(batch).square().mean())
                    if (step := step + 1) % 2 == 0:
                        optimizer.step(), optimizer.zero_grad(), scheduler.step()
                    ckpt.save(step, state)
                    if step == until:
                        return None
        return dict(model.state_dict())

    for step in range(1, 9):
        train(tmp_path / "broken", until=step)
    assert_same(train(tmp_path / "broken"), train(tmp_path / "unbroken"))
    assert "model/0.weight" in midrun.open(tmp_path / "broken")
