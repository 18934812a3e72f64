"""A stand-in for `transformer_engine.pytorch`, which needs CUDA. It keeps the real one's protocol, as of 2.21:
scales outside the buffers, stashed first in, first out; phase flags that do not nest; one recompute for each region."""

import sys
import types
from collections import deque

import torch
from torch import nn

HOME = "transformer_engine.pytorch"
state = types.SimpleNamespace(phase=None, calls=[])


class Linear(nn.Linear):
    """Delayed scaling: the input is cast to FP8 with a scale from the maxima of earlier calls."""

    __module__ = f"{HOME}.module.linear"

    def __init__(self):
        super().__init__(8, 8)
        self.fp8_meta = {"history": None, "stash": deque()}

    def forward(self, x):
        meta = self.fp8_meta
        if state.phase == "recompute":
            history = meta["stash"].popleft()
        else:
            history = torch.ones(4) if meta["history"] is None else meta["history"]
            if state.phase == "forward":
                meta["stash"].append(history)
            meta["history"] = torch.cat([x.detach().abs().max()[None], history[:-1]])
        scale = 448 / history.max()
        cast = (x * scale).clamp(-448, 448).to(torch.float8_e4m3fn).float().detach() / scale
        return super().forward(x + (cast - x).detach())

    def get_extra_state(self):
        history = self.fp8_meta["history"]
        return torch.empty(0, dtype=torch.uint8) if history is None else history.view(torch.uint8).clone()

    def set_extra_state(self, extra):
        self.fp8_meta["history"] = extra.view(torch.float32) if extra.numel() else None


class Operation(Linear):
    """Of `te.ops`, which its own list of classes misses."""

    __module__ = f"{HOME}.ops.basic"


def checkpoint(function, *args, use_reentrant=True, context_fn=None, **options):
    assert not isinstance(function, nn.Module), "the real one would look through it, and might go to torch's"
    assert options.keys() <= {"distribute_saved_activations", "get_rng_state_tracker", "tp_group"}
    state.calls.append(options | {"use_reentrant": use_reentrant})
    generator, saved, count = torch.get_rng_state(), [], iter(range(10**6))

    def run(phase, pack, unpack):
        state.phase = phase
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            output = function(*args)
        state.phase = None
        return output

    def unpack(index):
        if not saved:
            with torch.random.fork_rng():
                torch.set_rng_state(generator)
                run("recompute", lambda tensor: saved.append(tensor.detach()), id)
        tensor, saved[index] = saved[index], None
        return tensor

    return run("forward", lambda _: next(count), unpack)


def install(monkeypatch):
    monkeypatch.setitem(sys.modules, HOME, sys.modules[__name__])
    state.phase, state.calls = None, []
