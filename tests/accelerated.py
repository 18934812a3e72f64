"""A hand-written loop with Accelerate, for the tests in one process and in a job."""

import contextlib

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader, IterableDataset

import midrun


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(21))


def train_by_hand(folder, until=None, *, is_stream=False, mixed_precision=None, **loading):
    """Two epochs, with a save after each micro-batch. With no folder, midrun has no part in it."""
    torch.manual_seed(0)
    accelerator = Accelerator(
        cpu=True,
        gradient_accumulation_steps=2,
        mixed_precision=mixed_precision,
        dataloader_config=DataLoaderConfiguration(**loading),
    )
    model = torch.nn.Sequential(torch.nn.Embedding(21, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = DataLoader(Stream(), 4) if is_stream else DataLoader(range(21), 4, shuffle=True)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    state = {"accelerator": accelerator, "model": model, "optimizer": optimizer, "scheduler": scheduler}
    state |= {"batches": [], "epoch": 0}
    with midrun.Checkpointer(folder, keep=1) if folder else contextlib.nullcontext() as ckpt:
        if ckpt:
            state["data"] = loader = midrun.resumable(loader)
            state, _ = ckpt.resume(state)
        while state["epoch"] < 2:
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch).square().mean())
                    optimizer.step(), scheduler.step(), optimizer.zero_grad()
                state["batches"].append(batch.tolist())
                if ckpt:
                    ckpt.save(len(state["batches"]), state)
                if len(state["batches"]) == until:
                    return None
            state["epoch"] += 1
    return {"weights": dict(model.state_dict()), "batches": state["batches"], "rate": scheduler.get_last_lr()}
