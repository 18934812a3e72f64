"""One property, for any training code: saved, restored into fresh objects and continued equals unbroken."""

import os
import random

import numpy as np
import torch
from support import assert_same

import midrun

WHOLE_TABLE = bool(os.environ.get("MIDRUN_TABLE"))  # `make table`


def rows(table, quick):
    assert set(quick) <= set(table)
    return list(table) if WHOLE_TABLE else quick


def seeded(build):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    return build()


def start(folder, build, stop, **options):
    """One start of a script, up to step `stop`. `build()` gives a state, and a function that trains one step of it.

    Returns what that function has returned, by step.
    """
    state, train = seeded(build)
    with midrun.Checkpointer(folder, keep=1, **options) as ckpt:
        state, done = ckpt.resume(state)
        seen = {}
        for step in range(done + 1, stop + 1):
            seen[step] = train(state, step)
            ckpt.save(step, state)
    return seen


def assert_resumes(folder, build, stops=(1, 3, 4, 7), **options):
    """Against a run that never meets a Checkpointer. A warning of midrun's is an error in these tests."""
    state, train = seeded(build)
    expected = {step: train(state, step) for step in range(1, stops[-1] + 1)}
    assert len({repr(each) for each in expected.values()}) > 1, "it does not train"
    seen = {}
    for stop in stops:
        part = start(folder, build, stop, **options)
        assert min(part) == len(seen) + 1
        seen |= part
    assert_same(seen, expected)


def weights(model):
    return [each.detach().clone() for each in model.parameters()]


def torch_run(model, opt=None, batch=lambda: torch.randn(4, 8), before=None, loss=None, **others):
    """The usual step. It returns the loss and the weights."""
    opt = opt or torch.optim.Adam(model.parameters(), 0.01)

    def train(state, step):
        if before is not None:
            before(step)
        model.zero_grad()
        value = (loss or (lambda x: model(x).square().mean()))(batch())
        value.backward()
        opt.step()
        return value.item(), weights(model)

    return {"model": model, "opt": opt, **others}, train
