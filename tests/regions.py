"""What goes wrong in recompute, as regions; and one way to compare any of them with the plain call."""

import contextvars
import random
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from support import assert_same
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import midrun


class Block(nn.Module):
    """`middle` is a module, or a function of the block and a tensor."""

    def __init__(self, middle=lambda self, x: x, **attributes):
        super().__init__()
        self.a, self.middle, self.b = nn.Linear(8, 8), middle, nn.Linear(8, 8)
        for name, value in attributes.items():
            self.register_buffer(name, value) if torch.is_tensor(value) else setattr(self, name, value)

    def forward(self, x):
        x = self.a(x)
        return self.b((self.middle(x) if isinstance(self.middle, nn.Module) else self.middle(self, x)).tanh())


def delayed_scaling(self, x):
    scale = 100 / self.history.max()
    self.history.copy_(self.history.roll(1))
    self.history[0] = x.detach().abs().max()
    return x + ((x * scale).round() / scale - x).detach()


def replaces_cache(self, x):
    previous, self.cache = self.cache, x.detach()
    return x if previous is None else x * previous


def appends(self, x):
    self.memory["past"].append(x.detach())
    return x * sum(self.memory["past"])


def through_data(self, x):
    self.large.data.add_(0.1)
    return x * self.large[:8].clone()


def in_numpy(self, x):
    self.count += 1
    return x * float(self.count[0])


def codebook(self, x):
    with torch.no_grad():
        self.codes.lerp_(x.mean(0), 0.5)
    return x * self.codes.clone()


def attention(self, x):
    return F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]


ADAPTER = contextvars.ContextVar("adapter", default=1.0)


@contextmanager
def adapter(model):
    token = ADAPTER.set(0.5)
    yield
    ADAPTER.reset(token)


class Halves(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result / 2 if func is F.linear else result


class Doubles(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result * 2 if func is torch.ops.aten.addmm.default else result


@contextmanager
def eval_before_backward(model):
    model.train()
    yield
    model.eval()


@contextmanager
def steering(model):
    with model.a.register_forward_hook(lambda module, args, output: output * 3):
        yield


@contextmanager
def other_weights(model):
    with torch.nn.utils.stateless._reparametrize_module(model, {"a.weight": model.a.weight * 2}):
        yield


@contextmanager
def frozen_in_forward(model):
    model.a.requires_grad_(False)
    yield
    model.a.requires_grad_(True)


def after_a_warm_up(self, x):
    self.calls += 1
    return through_data(self, x) if self.calls > 6 else x


def hooks_a_weight(self, x):
    self.a.weight.register_hook(lambda gradient: gradient / 2)
    return x


class Slotted:
    __slots__ = ("count",)

    def __call__(self, block, x):
        self.count = getattr(self, "count", 0) + 1
        return x / self.count


def plainly(model):
    return nullcontext()


# The model, and what stands around its forward only.
FAULTS = {
    "dropout": (lambda: Block(nn.Dropout()), plainly),
    "batch norm": (lambda: Block(nn.BatchNorm1d(8, momentum=None)), plainly),
    "spectral norm": (lambda: Block(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))), plainly),
    "spectral norm, by a hook": (lambda: Block(nn.utils.spectral_norm(nn.Linear(8, 8))), plainly),
    "delayed scaling": (lambda: Block(delayed_scaling, history=torch.ones(4)), plainly),
    "fake quantization": (lambda: Block(torch.ao.quantization.default_per_channel_weight_fake_quant()), plainly),
    "a generator": (
        lambda: Block(lambda self, x: x * torch.rand(8, generator=self.rng), rng=torch.Generator().manual_seed(0)),
        plainly,
    ),
    "NumPy": (
        lambda: Block(lambda self, x: x * np.random.rand() * self.rng.random(), rng=np.random.default_rng(0)),
        plainly,
    ),
    "layer drop": (lambda: Block(lambda self, x: x if random.random() < 0.5 else self.a(x)), plainly),
    "a cache, replaced": (lambda: Block(replaces_cache, cache=None), plainly),
    "a cache, appended to": (lambda: Block(appends, memory={"past": []}), plainly),
    "a large buffer, through .data": (lambda: Block(through_data, large=torch.ones(1 << 18)), plainly),
    "a NumPy array": (lambda: Block(in_numpy, count=np.zeros(1)), plainly),
    "a frozen parameter": (lambda: Block(codebook, codes=nn.Parameter(torch.ones(8), requires_grad=False)), plainly),
    "a lazy module": (lambda: Block(nn.Sequential(nn.LazyLinear(8), nn.Dropout())), plainly),
    "a contextvar": (lambda: Block(lambda self, x: x * ADAPTER.get()), adapter),
    "a function mode": (Block, lambda _: Halves()),
    "a dispatch mode": (Block, lambda _: Doubles()),
    "sdpa_kernel": (lambda: Block(attention), lambda _: sdpa_kernel(SDPBackend.MATH)),
    "autocast": (Block, lambda _: torch.autocast("cpu", torch.bfloat16)),
    "eval() before backward": (lambda: Block(nn.Sequential(nn.BatchNorm1d(8), nn.Dropout())), eval_before_backward),
    "frozen in forward": (Block, frozen_in_forward),
    "a large buffer, after a warm-up": (lambda: Block(after_a_warm_up, large=torch.ones(1 << 15), calls=0), plainly),
    "a gradient hook": (lambda: Block(hooks_a_weight), plainly),
    "slots": (lambda: Block(Slotted()), plainly),
    "a Sobol engine": (
        lambda: Block(lambda self, x: x * self.draw(), draw=torch.quasirandom.SobolEngine(8).draw),
        plainly,
    ),
    "a hook": (Block, steering),
    "functional_call": (Block, other_weights),
}


def call(fn, *args, **kwargs):
    return fn(*args, **kwargs)


def held(value):
    if isinstance(value, torch.Generator):
        return value.get_state()
    return value.bit_generator.state if isinstance(value, np.random.Generator) else value


def train(make, around, through, steps=4, uses=2):
    """Outputs, gradients and all state, for each step."""
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    model, record = make(), []
    for _ in range(steps):
        x = y = torch.randn(6, 8, requires_grad=True)
        with around(model):
            for _ in range(uses):
                y = through(model, y)
        (y * torch.rand(8)).sum().backward()
        record.append([y.detach(), x.grad, [p.grad.clone() for p in model.parameters() if p.grad is not None]])
        record.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter -= 0.01 * parameter.grad
        model.zero_grad()
    attributes = [held(value) for name, value in vars(model).items() if name[0] != "_" and not callable(value)]
    return record, attributes, random.random(), np.random.rand(), torch.rand(())


def assert_same_gradients(model, x, way):
    """For a `Sequential` of blocks: with all of them recomputed, or with `way="plan"` under a plan."""

    def step():
        model(x).float().square().mean().backward()

    def gradients():
        torch.manual_seed(1), model.zero_grad()
        step(), step(), step()
        return [each.grad.clone() for each in model.parameters()]

    expected = gradients()
    if way == "plan":
        plain = midrun.plan_recompute(model, step, budget="1GiB")._contents["plain"]
        applied = midrun.plan_recompute(model, step, budget=plain * 0.8)
    else:
        applied = midrun.torch.recompute_modules(model, type(model[0]))
    with applied:
        assert_same(gradients(), expected)
