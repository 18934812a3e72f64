"""A stand-in for `transformer_engine.pytorch`, which needs CUDA. It follows the control flow of 2.20's source.

- Delayed scaling keeps its tensors outside the buffers, makes them in the first forward, and updates all modules' at
  once when the outermost `autocast` ends.
- A checkpoint's forward stashes each module's scales, and its recompute takes them first in, first out.
- The non-reentrant checkpoint packs each tensor as an int, enters the user's contexts inside its hooks, and recomputes
  once. The reentrant one runs its forward with no gradients.
- `FusedAdam` shows every slot as float32, and converts it back when it loads.
"""

import pickle
import sys
import types
from collections import deque
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

HOME = "transformer_engine.pytorch"
state = types.SimpleNamespace()


def install(monkeypatch):
    monkeypatch.setitem(sys.modules, HOME, sys.modules[__name__])
    vars(state).update(phase=None, fp8=False, depth=0, registered=[], stashes=[], calls=[])


@contextmanager
def autocast(enabled=True):
    before, state.fp8 = state.fp8, enabled
    state.depth += 1
    try:
        yield
    finally:
        state.fp8, state.depth = before, state.depth - 1
        if enabled and not state.depth and torch.is_grad_enabled() and state.phase != "recompute":
            for history, scale in state.registered:
                if history.max() > 0:
                    scale.copy_(448 / history.max())
                history.copy_(history.roll(1))
                history[0] = 0


class Scaling:
    __module__ = f"{HOME}.quantization"

    def __init__(self):
        self.scale, self.amax_history = torch.ones(1), torch.zeros(4)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, scaling):
        if scaling is not None:
            scaling.amax_history[0] = torch.maximum(scaling.amax_history[0], x.abs().max())
            x = (x * scaling.scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() / scaling.scale
        ctx.save_for_backward(x, weight)
        return x @ weight.T + bias

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.T @ x, gradient.sum(0), None


class Linear(nn.Linear):
    __module__ = f"{HOME}.module.linear"

    def __init__(self, width=8):
        super().__init__(width, width)
        self.fp8, self.fp8_meta = False, {}

    def forward(self, x):
        meta, self.forwarded_at_least_once = self.fp8_meta, True
        if self.fp8 and state.phase == "recompute":
            scaling = meta["scaling_fwd"]
            now = scaling.amax_history.clone(), scaling.scale.clone()
            self._set(*state.stashes[meta["stash"]].popleft())
            output = _Product.apply(x, self.weight, self.bias, scaling)
            self._set(*now)
            return output
        self.fp8 = state.fp8
        if self.fp8:
            scaling = meta.setdefault("scaling_fwd", Scaling())
            if "registered" not in meta:
                meta["registered"] = True
                state.registered.append((scaling.amax_history, scaling.scale))
            if self.training and state.phase == "forward":
                if meta.setdefault("stash", len(state.stashes)) == len(state.stashes):
                    state.stashes.append(deque())
                state.stashes[meta["stash"]].append((scaling.amax_history.clone(), scaling.scale.clone()))
        return _Product.apply(x, self.weight, self.bias, meta["scaling_fwd"] if self.fp8 else None)

    def _set(self, history, scale):
        scaling = self.fp8_meta.setdefault("scaling_fwd", Scaling())
        scaling.amax_history.copy_(history), scaling.scale.copy_(scale)

    def get_extra_state(self):
        if (scaling := self.fp8_meta.get("scaling_fwd")) is None:
            return torch.empty(0, dtype=torch.uint8)
        pickled = pickle.dumps([scaling.amax_history.tolist(), scaling.scale.tolist()])
        return torch.frombuffer(bytearray(pickled), dtype=torch.uint8)

    def set_extra_state(self, extra):
        if extra.numel():
            self._set(*map(torch.tensor, pickle.loads(extra.numpy().tobytes())))


class Operation(Linear):
    """Of `te.ops`, which its own list of classes misses."""

    __module__ = f"{HOME}.ops.basic"


@contextmanager
def _phase(name):
    state.phase = name
    try:
        yield
    finally:
        state.phase = None  # they do not nest


@contextmanager
def _as_in_forward(generator, fp8):
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), _phase("recompute"), autocast(fp8):
        torch.set_rng_state(generator)
        yield


class _Reentrant(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, contexts, *args):
        ctx.function, ctx.again, ctx.then = function, contexts[1], (torch.get_rng_state(), state.fp8)
        ctx.save_for_backward(*args)
        with torch.no_grad(), contexts[0], _phase("forward"):
            return function(*args)

    @staticmethod
    def backward(ctx, *gradients):
        inputs = [each.detach().requires_grad_(each.requires_grad) for each in ctx.saved_tensors]
        with ctx.again, _as_in_forward(*ctx.then):
            output = ctx.function(*inputs)
        torch.autograd.backward(output, gradients)
        return None, None, *(each.grad for each in inputs)


def checkpoint(function, *args, use_reentrant=True, context_fn=lambda: (nullcontext(), nullcontext()), **options):
    assert not isinstance(function, nn.Module), "the real one would look through it, and might go to torch's"
    assert options.keys() <= {"distribute_saved_activations", "get_rng_state_tracker", "tp_group"}
    state.calls.append(options | {"use_reentrant": use_reentrant})
    first, again = context_fn()
    if use_reentrant:
        return _Reentrant.apply(function, (first, again), *args)
    then, recomputed, count = (torch.get_rng_state(), state.fp8), [], iter(range(10**6))
    hooks = torch.autograd.graph.saved_tensors_hooks

    def unpack(index):
        if not recomputed:
            with hooks(lambda tensor: recomputed.append(tensor.detach()), id), _as_in_forward(*then), again:
                function(*args)
        tensor, recomputed[index] = recomputed[index], None
        return tensor

    with hooks(lambda _: next(count), unpack), _phase("forward"), first:
        return function(*args)


class FusedAdam(torch.optim.Optimizer):
    __module__ = f"{HOME}.optimizers.fused_adam"

    def __init__(self, params, dtype):
        super().__init__(params, {"lr": 0.01})
        self.name_to_dtype_map = {"exp_avg": dtype, "exp_avg_sq": dtype, "master_param": torch.float32}
        self._scales = {}

    def get_unscaled_state(self, param, name):
        slot = self.state[param][name]
        assert slot.dtype == self.name_to_dtype_map[name]
        return slot.float() * self._scales[param][name] if slot.dtype == torch.float16 else slot.float()

    def set_scaled_state(self, param, name, values):
        assert values.dtype == torch.float32
        if (dtype := self.name_to_dtype_map[name]) == torch.float16:
            scale = self._scales.setdefault(param, {})[name] = values.abs().max()[None] / 32752
            values.mul_(torch.where(scale > 0, scale.reciprocal(), 0.0))
        self.state[param][name] = values.to(dtype, copy=True)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for param in group["params"]:
                if not self.state[param]:
                    for name in self.name_to_dtype_map:
                        self.set_scaled_state(param, name, param.float() * (name == "master_param"))
                mean, square, master = (self.get_unscaled_state(param, name) for name in self.name_to_dtype_map)
                mean, square = mean.lerp(param.grad.float(), 0.1), square.lerp(param.grad.float() ** 2, 0.01)
                param.copy_(master := master - group["lr"] * mean / (square.sqrt() + 1e-8))
                for name, values in zip(self.name_to_dtype_map, (mean, square, master), strict=True):
                    self.set_scaled_state(param, name, values)

    def state_dict(self):
        shown, params = super().state_dict(), [each for group in self.param_groups for each in group["params"]]
        slots = {
            n: {name: self.get_unscaled_state(params[n], name) for name in held} for n, held in shown["state"].items()
        }
        return shown | {"state": slots}

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        params = [each for group in self.param_groups for each in group["params"]]
        for number, held in saved["state"].items():
            self.state[params[number]] = {}
            for name, values in held.items():
                self.set_scaled_state(params[number], name, values.float())
