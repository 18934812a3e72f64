"""Train in one process and evaluate in another. Either may be killed and started again.

python examples/train_and_evaluate.py evaluate runs/overfit &
python examples/train_and_evaluate.py train runs/overfit
midrun ls runs/overfit

The model overfits, so its best step comes early. The trainer never sees the validation loss, and keeps that step.
"""

import argparse
import time

import torch
from torch import nn

import midrun


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 128), nn.GELU(), nn.Linear(128, 1))


def noisy_data(count, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 8, generator=generator)
    return x, x.sum(1, keepdim=True) + 1.5 * torch.randn(count, 1, generator=generator)


def train(args):
    model, (x, y) = build(), noisy_data(96, seed=1)
    state = {"model": model, "opt": torch.optim.Adam(model.parameters(), 2e-3)}
    with midrun.Checkpointer(args.run, every=20, keep=1, keep_best=("val_loss", "min", 1), slim="model") as ckpt:
        state, start = ckpt.resume(state)
        for step in range(start + 1, args.steps + 1):
            rows = torch.randint(len(x), (32,))
            nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
            state["opt"].step()
            state["opt"].zero_grad()
            time.sleep(0.005)  # stands for a larger model
            if ckpt.save(step, state):
                print(f"step {step}", flush=True)


def evaluate(args):
    model, (x, y) = build(), noisy_data(2000, seed=2)
    checkpoints = midrun.follow(args.run, timeout="5min")
    print("following", flush=True)
    for checkpoint in checkpoints:
        if "val_loss" not in checkpoint.metrics:  # it was scored before a restart
            midrun.load(checkpoint.path, {"model": model})
            loss = nn.functional.mse_loss(model(x), y).item()
            print(f"step {checkpoint.step}  val_loss {loss!r}", flush=True)
            checkpoint.add_metrics({"val_loss": loss})
        if checkpoint.step >= args.steps:
            break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=["train", "evaluate"])
    parser.add_argument("run", help="the folder for the checkpoints")
    parser.add_argument("--steps", type=int, default=600, help="a multiple of 20")
    args = parser.parse_args()
    {"train": train, "evaluate": evaluate}[args.job](args)
