"""How format-1-run was made: by commit f9962cc, with `python -m samples.make_run` in tests. Never make it again."""

import itertools
import json
import warnings
from pathlib import Path

import numpy as np
import torch
import torchmetrics
from loaders import KINDS

import midrun

RUN = Path(__file__).with_name("format-1-run")


def build():
    torch.manual_seed(0)
    opt = torch.optim.AdamW((model := torch.nn.Linear(2, 2)).parameters())
    sched = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 9)
    data = {kind: midrun.resumable(make()) for kind, make in KINDS.items()}
    return {"model": model, "opt": opt, "sched": sched, "metric": torchmetrics.MeanMetric(), "data": data}


def endless(loader):
    """Each batch, to the few digits that every machine has alike."""
    for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
        yield [np.asarray(part).round(4).tolist() for part in (batch.values() if isinstance(batch, dict) else [batch])]


if __name__ == "__main__":
    assert not RUN.exists()
    warnings.simplefilter("ignore")
    with midrun.Checkpointer(RUN) as ckpt:
        state, _ = ckpt.resume(build())
        state["opt"].step(), state["sched"].step()
        streams = {kind: endless(loader) for kind, loader in state["data"].items()}
        for stream in streams.values():
            list(itertools.islice(stream, 5))
        ckpt.save(5, state)
    (RUN / ".lock").unlink()
    following = {kind: list(itertools.islice(stream, 6)) for kind, stream in streams.items()}
    (RUN / "following.json").write_text(json.dumps(following, separators=(",", ":")))
