"""Scenarios for a torch job of three or more: DDP's order of sums, and pipeline stages."""

import contextlib
import gc
from collections import OrderedDict

import pytest
import torch
from common import RANK, SIZE
from support import assert_same
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch_model import after, stage, train_stage

import midrun


class Crossed(nn.Module):
    """Its gradients come in another order than its parameters do."""

    def __init__(self, sparse=False, unused=False, reentrant=False):
        super().__init__()
        self.last, self.table, self.norm = nn.Linear(64, 1), nn.Embedding(9, 64, sparse=sparse), nn.BatchNorm1d(64)
        self.middle, self.unused, self.reentrant = nn.Linear(64, 64), nn.Linear(3, 3) if unused else None, reentrant

    def forward(self, x):
        x = self.norm(self.table(x))
        for _ in range(2):
            x = checkpoint(self.middle, x, use_reentrant=True) if self.reentrant else self.middle(x)
        return self.last(x.tanh())


# The options of the model and of DDP, and what else is special.
DDP = {
    "plain": ({}, {}, ""),
    "small buckets": ({}, {"bucket_cap_mb": 0.001, "gradient_as_bucket_view": True}, "bare"),
    "accumulating": ({}, {}, "no_sync"),
    # torch 2.8 cannot broadcast buffers between a forward and its backward.
    "a state_dict, and a teacher": ({}, {"broadcast_buffers": False} if torch.__version__ < "2.9" else {}, "teacher"),
    "sparse": ({"sparse": True}, {}, ""),
    "a hook": ({}, {}, "hook"),
    "stepping in backward": ({}, {}, "in_backward"),
    "static": ({"unused": True, "reentrant": True}, {"static_graph": True}, ""),
    "find unused": ({"unused": True}, {"find_unused_parameters": True}, ""),
}


def train_ddp(folder, kind, stop):
    torch.manual_seed(0)
    own, options, special = DDP[kind]
    model = DistributedDataParallel(Crossed(**own), **options)
    opt, calls = torch.optim.SGD(model.parameters(), 0.01), []
    if special == "hook":
        model.register_comm_hook(None, fp16_compress_hook)
    if special == "in_backward":
        model.module.last.weight.register_post_accumulate_grad_hook(calls.append)
    torch.manual_seed(RANK + 1)
    with midrun.Checkpointer(folder) if folder else contextlib.nullcontext() as ckpt:
        state = {"model": model.module if special == "bare" else model, "opt": opt}
        if special == "teacher":
            state["model"] = model.state_dict()
        step = ckpt.resume(state)[1] if ckpt else 0
        assert not calls
        while step < stop:
            step += 1
            is_whole = special != "no_sync" or step % 2 == 0
            with contextlib.nullcontext() if is_whole else model.no_sync():
                output, target = model(torch.randint(9, (8,))), 0
                if special == "teacher":
                    with torch.no_grad():
                        target = model(torch.randint(9, (8,)))
                (output - target).square().mean().backward()
            if is_whole:
                opt.step(), opt.zero_grad()
            if ckpt:
                ckpt.save(step, state)
    return model.state_dict()


def ddp_resumes_exactly(folder):
    gc.freeze()
    for kind in DDP:
        for stop in (1, 2, 3, 6) if kind in ("accumulating", "static") else (1, 3, 6):
            resumed = train_ddp(f"{folder}/{kind}", kind, stop)
        assert_same(resumed, train_ddp(None, kind, 6))


def ddp_after_resume_is_refused(folder):
    state = {"model": Crossed()}
    with (
        pytest.raises(midrun.UnsupportedState, match="Wrap the model before resume"),
        midrun.Checkpointer(folder) as ckpt,
    ):
        ckpt.resume(state), ckpt.save(0, state)
        wrapped = DistributedDataParallel(state["model"])
        ckpt.save(1, state)
    assert wrapped.module is state["model"]


SPLITS = {
    "even": [[0, 1], [2, 3], [4, 5], [6, 7]],
    "uneven": [[0], [1, 2, 3, 4], [5], [6, 7]],
    "replicated": [[0, 1, 2], [0, 1, 2], [3, 4, 5, 6, 7], [3, 4, 5, 6, 7]],
}


def stages_are_split_another_way(folder):
    assert SIZE == 4
    for step, split in enumerate(["even", "even", "uneven", "replicated", "even"], 1):
        layers = SPLITS[split][RANK]
        with midrun.Checkpointer(folder) as ckpt:
            state, _ = ckpt.resume(stage(layers, seed=100 * (step > 1)))
            assert_same(train_stage(state), after(step, layers))
            ckpt.save(step, state)
    layers = SPLITS["uneven"][RANK]
    assert_same(midrun.load(folder, stage(layers, 7))["model"].state_dict(), after(5, layers))
    with pytest.raises(midrun.StateMismatch, match="model/layer7.weight +is in no process's state"):
        midrun.Checkpointer(folder).resume(stage([[0], [1, 2], [3, 4], [5, 6]][RANK]))


def stages_as_state_dicts_and_sharded(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, layers = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp")), SPLITS["replicated"][RANK]
    sharded = fully_shard(nn.Sequential(OrderedDict(stage(layers)["model"])), mesh=mesh["dp"])
    midrun.save(
        folder, {"sharded": sharded, "dict": stage(SPLITS["even"][RANK])["model"].state_dict()}, collective=True
    )
    other = stage(SPLITS["uneven"][RANK], 7)["model"].state_dict()
    assert_same(midrun.load(folder, {"dict": other})["dict"], stage(SPLITS["uneven"][RANK])["model"].state_dict())


def what_is_no_pipeline_stays_per_process(folder):
    def build(kind):
        return {"cache": kind((name, torch.tensor(RANK + 10)) for name in ("a", "b"))}

    for kind in (dict, OrderedDict):
        with midrun.Checkpointer(f"{folder}/{kind.__name__}") as ckpt:
            state, _ = ckpt.resume(build(kind))
            state["cache"].pop("a" if RANK == 0 else "none", None)
            ckpt.save(1, state)
        assert_same(midrun.Checkpointer(f"{folder}/{kind.__name__}").resume(build(kind))[0], state)
    torch.manual_seed(RANK)
    midrun.save(f"{folder}/local", nn.Sequential(*(nn.Linear(2, 2) for _ in range(RANK + 1))), collective=True)
    assert list(midrun.open(f"{folder}/local")) == ["0.weight", "0.bias"]


def a_stage_whose_optimizer_lacks_a_layer(folder):
    with midrun.Checkpointer(folder) as ckpt:
        train_stage(state := stage(SPLITS["even"][RANK]))
        ckpt.save(1, state)
    state["opt"] = torch.optim.Adam(list(state["model"].parameters())[:2])
    with pytest.raises(midrun.StateMismatch, match="the target optimizer has no such parameter"):
        midrun.Checkpointer(folder).resume(state)
