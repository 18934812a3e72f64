"""Lightning and Fabric on two ranks, each start in new processes.

python lightning_job.py FOLDER SCENARIO...
"""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import lightning
import lightning.pytorch as pl
import torch
from forking import start
from lightnings import ROWS, Model, copy_up_to, fit, outcome, rows, steps_in
from support import assert_same
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

import midrun


class Seeing(Model):
    def __init__(self):
        super().__init__()
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen += [ROWS[:, 0].tolist().index(value) for value in batch[:, 0].tolist()]
        return super().training_step(batch, batch_idx)


class Sharded(Seeing):
    def configure_model(self):
        for each in (self.backbone, self.head):
            fully_shard(each, mesh=self.device_mesh["data_parallel"])


class Split(Seeing):
    def __init__(self):
        super().__init__()
        self.backbone[1] = torch.nn.ReLU()

    def configure_model(self):
        plan = {"backbone.0": parallel.ColwiseParallel(), "head": parallel.RowwiseParallel()}
        parallel.parallelize_module(self, self.device_mesh["tensor_parallel"], plan)


def settings(name):
    model_parallel = pl.strategies.ModelParallelStrategy
    return {"devices": 2, "data": partial(rows, 16), "val_check_interval": 3} | {
        "ddp": {"model": Seeing, "strategy": "ddp", "accumulate_grad_batches": 2},
        "fsdp2": {"model": Sharded, "strategy": model_parallel(2, 1), "accumulate_grad_batches": 2},
        "tensor_parallel": {"model": Split, "strategy": model_parallel(1, 2), "limit_train_batches": 4},
    }[name]


def train(rank, name, folder, stop_at=None, by=signal.SIGKILL):
    class Kill(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.fit_loop.total_batch_idx + 1 == stop_at and rank == 1:
                os.kill(os.getpid(), by)
            time.sleep(0.2 * (by == signal.SIGTERM))  # or the run would end before the ranks agree on a step

    saving = {"unit": "step"} if by == signal.SIGKILL else {"every": 100}
    trainer = fit(folder.name != "stock" and folder, saving, callbacks=lambda: [Kill()], **settings(name))
    torch.save(outcome(trainer) | {"seen": trainer.lightning_module.seen}, f"{folder}-{rank}.pt")


def killed(folder, name):
    for run in ("unbroken", "stock"):
        assert start(2, train, name, folder / run) == {0}
    for step in range(3, 9):  # the save of two steps before is complete
        assert -signal.SIGKILL in start(2, train, name, folder / "killed", step)
        assert steps_in(folder / "killed")[-1] >= step - 2
    runs = ["killed"]
    for step in range(1, 8) if os.environ.get("MIDRUN_TABLE") else [4]:
        copy_up_to(step, folder / "unbroken", folder / f"from-{step}")
        runs.append(f"from-{step}")
    if name == "ddp":
        assert 0 not in start(2, train, name, folder / "preempted", 1, signal.SIGTERM)
        (step,) = steps_in(folder / "preempted")
        assert step < 8
        runs.append("preempted")
    for run in runs:
        assert start(2, train, name, folder / run) == {0}
    expected = [torch.load(folder / f"unbroken-{rank}.pt") for rank in range(2)]
    for run in [*runs, "stock"]:
        assert_same([torch.load(folder / f"{run}-{rank}.pt") for rank in range(2)], expected)
    if name != "tensor_parallel":
        assert sorted(expected[0]["seen"][:8] + expected[1]["seen"][:8]) == list(range(16))
    midrun.convert(folder / "killed", folder / "last.ckpt")
    loaded = dict(torch.load(folder / "last.ckpt")["state_dict"])
    assert_same(loaded, expected[0]["weights"])


def ranking(rank, folder):
    """Only one rank has the metric that makes a save due."""

    class Scored(Model):
        def on_validation_epoch_end(self):
            if self.trainer.is_global_zero:
                self.log("score", float(self.global_step % 5), rank_zero_only=True)

    saving = {"keep": 1, "keep_best": ("score", "max", 1)}
    fit(folder, saving, **settings("ddp") | {"model": Scored, "accumulate_grad_batches": 1})


def spawning(rank, folder):
    """Lightning starts the ranks, and sends them the callback."""
    for name, stages in {"unbroken": [2], "broken": [1, 2]}.items():
        for epochs in stages:
            pl.seed_everything(0)
            callbacks = [midrun.lightning.Checkpoint(folder / name)]
            trainer = pl.Trainer(
                strategy="ddp_spawn", devices=2, max_epochs=epochs, callbacks=callbacks, barebones=True
            )
            trainer.fit(model := Model(), rows(16))
        torch.save(dict(model.state_dict()), folder / f"{name}.pt")


def by_hand(rank, folder, until=None):
    fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2)
    fabric.launch()
    torch.manual_seed(rank)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    loader, seen = midrun.resumable(fabric.setup_dataloaders(rows(16))), []
    with midrun.Checkpointer(folder) as ckpt:
        state, step = ckpt.resume({"model": model, "optimizer": optimizer, "data": loader, "seen": seen})
        while loader.epoch < 2:
            for batch in loader:
                state["seen"] += batch[:, 0].tolist()
                with fabric.no_backward_sync(model, enabled=step % 2 == 0):
                    fabric.backward(model(batch).square().mean())
                if (step := step + 1) % 2 == 0:
                    optimizer.step(), optimizer.zero_grad()
                ckpt.save(step, state)
                if step == until:
                    return
    torch.save([dict(model.state_dict()), state["seen"]], f"{folder}-{rank}.pt")


def fabric(folder):
    for run, until in [("unbroken", None), ("broken", 3), ("broken", 4), ("broken", None)]:
        assert start(2, by_hand, folder / run, until) == {0}
    expected, got = ([torch.load(folder / f"{run}-{rank}.pt") for rank in range(2)] for run in ("unbroken", "broken"))
    assert_same(got, expected)
    first, second = (each[1] for each in got)
    assert len(set(first[:8] + second[:8])) == 16 and first[:8] != first[8:]


if __name__ == "__main__":
    for scenario in sys.argv[2:]:
        (own := Path(sys.argv[1], scenario)).mkdir(parents=True)
        if scenario == "fabric":
            fabric(own)
        elif scenario == "keep_best":
            assert start(2, ranking, own) == {0} and steps_in(own) == [3, 8]
        elif scenario == "spawn":
            assert start(1, spawning, own) == {0}
            assert_same(torch.load(own / "broken.pt"), torch.load(own / "unbroken.pt"))
        else:
            killed(own, scenario)
        print(f"passed {scenario}", flush=True)
