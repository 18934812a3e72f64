import collections
import copy
import functools
import gc
import itertools
import random
import re

import numpy as np
import pytest
import torch
import transformers
from regions import FAULTS, Block, call, train
from support import assert_same
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import midrun
from bench.peak import peak_bytes
from bench.planning import by_hand
from bench.recompute import gpt2, llama, resnet
from midrun._recompute.torch.planning import op_replay
from midrun._recompute.torch.planning.blocks import find_blocks
from midrun._recompute.torch.planning.solve import Problem, solve


def with_step(model, *shape, around=torch.enable_grad, times=1):
    x = torch.randn(shape)

    def step():
        for _ in range(times):
            with around():
                loss = model(x).float().square().mean()
            loss.backward()

    return model, step


def encoder(**options):
    layers = (nn.TransformerEncoderLayer(32, 2, 128, batch_first=True) for _ in range(3))
    return with_step(nn.Sequential(*layers), 8, 64, 32, **options)


class Unlike(nn.Module):
    """A skip connection, a block that is used twice, one that is not used, and one that changes its input."""

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU())
        self.twice = nn.Sequential(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.ReLU(True), nn.Conv2d(16, 16, 1))
        self.unused, self.in_place = Block(), nn.Sequential(nn.ReLU(True), nn.Conv2d(16, 16, 1))
        self.up = nn.Sequential(nn.Conv2d(32, 32, 1), nn.GELU(), nn.Dropout(), nn.Conv2d(32, 3, 1))

    def forward(self, x):
        skip = self.down(x)
        return self.up(torch.cat([skip, self.in_place(self.twice(self.twice(skip)))], 1))


MODELS = {
    "GPT-2": lambda: gpt2(width=48, layers=4, tokens=64),
    "Llama": lambda: llama(width=96, layers=4, tokens=64),
    "ResNet": lambda: resnet(width=8, depth=2, pixels=48),
    "autocast": lambda: encoder(around=functools.partial(torch.autocast, "cpu", torch.bfloat16)),
    "accumulation": lambda: encoder(times=2),
    "unlike blocks": lambda: with_step(Unlike(), 4, 3, 32, 32),
}


def outcome(model, step):
    """The peak of a step, and all that it leaves. The model is then as before."""
    before = copy.deepcopy(model.state_dict())
    model.zero_grad(set_to_none=False)
    torch.manual_seed(0)
    peak = peak_bytes(step)
    left = copy.deepcopy([[each.grad for each in model.parameters()], dict(model.state_dict()), torch.get_rng_state()])
    model.load_state_dict(before)
    return peak, left


def smallest(model, step):
    with pytest.raises(ValueError, match="The smallest budget that can be met") as error:
        midrun.plan_recompute(model, step, budget=1)
    return int(re.search(r"(\d+) bytes", str(error.value))[1])


def flops(step):
    with FlopCounterMode(display=False) as counter:
        step()
    return counter.get_total_flops()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MODELS)
def test_five_budgets_hold_and_are_exact(name):
    model, step = MODELS[name]()
    step()
    (plain, expected), least, names = outcome(model, step), smallest(model, step), list(model.state_dict())
    assert least < 0.9 * plain
    for budget in np.linspace(least, plain, 5).astype(int).tolist():
        with midrun.plan_recompute(model, step, budget=budget):
            assert list(model.state_dict()) == names
            for _ in range(3 if budget == least else 1):  # the first two are checked
                peak, left = outcome(model, step)
                assert peak <= budget
                assert_same(left, expected)
    assert outcome(model, step)[0] == plain


@pytest.mark.libraries
def test_whole_blocks_by_hand_need_more_flops():
    model, step = MODELS["GPT-2"]()
    step()
    for way in ("2 whole", "4 whole"):
        handle = by_hand(list(model.transformer.h))[way]()
        budget, theirs = int(1.1 * peak_bytes(step)), flops(step)
        handle.remove()
        with midrun.plan_recompute(model, step, budget=budget):
            assert flops(step) < theirs
    assert str(midrun.plan_recompute(model, step, budget="1GiB")).count("keep") == 4


@pytest.mark.libraries
def test_a_loop_stays_within_the_budget_without_the_collector():
    model, _ = MODELS["Llama"]()
    tokens = torch.randint(99, (4, 64))

    def step():
        model(tokens, labels=tokens, use_cache=True).loss.backward()

    step()
    budget = smallest(model, step)
    gc.disable()
    try:
        with midrun.plan_recompute(model, step, budget=budget):
            assert peak_bytes(lambda: [step() for _ in range(4)]) <= budget
        with midrun.torch.recompute_modules(model, "model.layers.*"):
            assert peak_bytes(step) * 1.01 >= peak_bytes(lambda: [step() for _ in range(4)])
    finally:
        gc.enable()


@pytest.mark.libraries
def test_half_the_memory_of_gpt2_needs_next_to_no_flops():
    model, step = gpt2()
    plain_flops = flops(step)
    budget = peak_bytes(step) // 2
    with midrun.plan_recompute(model, step, budget=budget):
        assert flops(step) <= 1.02 * plain_flops and peak_bytes(step) <= budget


def test_planning_changes_nothing_and_needs_the_least_memory(monkeypatch):
    model, _ = with_step(Unlike(), 1)
    x, calls = torch.randn(4, 3, 32, 32, requires_grad=True), []

    def step():
        calls.append(None)
        (model(x).sum() * random.random() * np.random.rand()).backward()

    def everything():
        tensors = [*model.parameters(), x]
        generators = [torch.get_rng_state(), random.getstate(), np.random.get_state()]
        forwards = ["forward" in vars(each) for each in model.modules()]
        return copy.deepcopy([dict(model.state_dict()), [each.grad for each in tensors], generators, forwards])

    step()
    model.up.zero_grad()
    before = everything()
    midrun.plan_recompute(model, step, budget="1GiB")
    assert_same(everything(), before)
    assert len(calls) <= 3

    from midrun._recompute.torch.planning.measure import measure

    model, step = MODELS["GPT-2"]()
    step()
    with midrun.torch.recompute_modules(model, "transformer.h.*"):
        whole = peak_bytes(step)
    assert measure(model, step).timeline.level.max() <= 1.001 * whole


class Some:
    """Stands for a random choice of operations."""

    def __init__(self, share):
        self.share = share

    def __contains__(self, name):
        return random.Random(name).random() < self.share


LARGE = "a large buffer, through .data"


def taped(share):
    return lambda fn, *args: op_replay.run(fn, args, {}, "the block", Some(share), True)


def overwrites(self, x):
    y = x.sigmoid() + 1
    z, kept = y * 2, x + 1
    y[:, :4].add_(x[:, 4:]).cumsum_(0)
    kept.sin().detach()
    out = (kept.sin() + z.cos()) * y
    kept.data.clamp_(0, 1)  # the plain gradient sees this
    return out


@pytest.mark.parametrize("fault", [*(name for name in FAULTS if name != LARGE), "overwrites"])
def test_any_choice_of_operations_is_exact(fault):
    make, around = FAULTS.get(fault, (lambda: Block(overwrites), FAULTS["dropout"][1]))
    expected = train(make, around, call, steps=2)
    for share in (0.4, 0.7, 1):
        assert_same(train(make, around, taped(share), steps=2), expected)


def test_changes_in_place_are_caught():
    block, x = Block(), torch.randn(4, 8)
    y = taped(1)(block, x)
    with torch.no_grad():
        block.a.bias += 1  # only the replay reads it
    with pytest.raises(midrun.RecomputeMismatch, match="changed or freed before backward"):
        y.sum().backward()
    with pytest.raises(midrun.RecomputeMismatch, match="plain call would fail too"):
        taped(1)(Block(lambda self, x: x.exp().mul_(2)), x).sum().backward()


def behind_torchs_back(self, x):
    x = x * 2
    with torch._C._DisableTorchDispatch():
        x.detach().numpy()[:] *= -1  # a sum of the bits would not change
    return x.sin().sin()


def test_a_kernel_outside_the_dispatcher():
    with pytest.raises(midrun.RecomputeMismatch, match="gave other values"):
        taped(1)(Block(behind_torchs_back), torch.randn(4, 8)).sum().backward()
    model, step = with_step(nn.Sequential(*(Block(behind_torchs_back) for _ in range(4))), 1 << 15, 8)
    step()
    plain, expected = outcome(model, step)
    with midrun.plan_recompute(model, step, budget=int(0.7 * plain)) as plan:
        assert "cheap ops" in str(plan)
        assert_same(outcome(model, step)[1], expected)


class Dirties(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with torch._C._DisableTorchDispatch():
            x.detach().numpy()[:] *= -1
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def rebinds(self, x):
    y = (x + self.b.bias).sin().sin()
    self.b.bias.data = self.b.bias.data + 1
    return y


@pytest.mark.parametrize("middle", [rebinds, lambda self, x: Dirties.apply(x * 2).sin()])
def test_what_needs_no_check(middle):
    def unchecked(fn, *args):
        return op_replay.run(fn, args, {}, "the block", Some(1), False)

    make, around = functools.partial(Block, middle), FAULTS["dropout"][1]
    assert_same(train(make, around, unchecked), train(make, around, call))


def test_a_compiled_function_stays_compiled():
    runs = collections.deque()
    compiled = torch.compile(torch.sin, backend=lambda graph, _: lambda *args: runs.append(1) or graph(*args))
    model, step = with_step(nn.Sequential(*(Block(lambda self, x: compiled(x * 2).cos()) for _ in "abc")), 1 << 15, 8)
    step()
    plain, expected = outcome(model, step)
    if torch.__version__ < "2.10":
        with pytest.raises(ValueError, match="would run eagerly"):
            midrun.plan_recompute(model, step, budget=int(0.8 * plain))
        return
    with midrun.plan_recompute(model, step, budget=int(0.8 * plain)) as plan:
        before = len(runs)
        assert "cheap ops" in str(plan)
        assert_same(outcome(model, step)[1], expected)
        assert len(runs) == before + 3


def test_a_large_buffer_that_each_call_changes():
    with pytest.raises(midrun.RecomputeMismatch, match="gave other values"):
        train(*FAULTS[LARGE], taped(1))
    block = FAULTS[LARGE][0]()
    model, step = with_step(nn.Sequential(block, block, block, Block()), 1 << 17, 8)
    step()
    plain, expected = outcome(model, step)
    with midrun.plan_recompute(model, step, budget=int(0.8 * plain)) as plan:
        assert "whole" not in str(plan)
        assert_same(outcome(model, step)[1], expected)


def test_retain_graph_and_double_backward():
    def run(through):
        torch.manual_seed(0)
        block, x = Block(nn.Sequential(nn.LayerNorm(8), nn.Dropout())), torch.randn(4, 8, requires_grad=True)
        (slope,) = torch.autograd.grad(y := through(block, x).sum(), x, create_graph=True)
        (slope.square().sum() + y).backward()
        return [each.grad for each in block.parameters()]

    assert_same(run(taped(1)), run(call))


def test_a_saved_plan_is_applied_without_measuring(tmp_path):
    model, step = encoder()
    step()
    budget = peak_bytes(step) // 2
    plan = midrun.plan_recompute(model, step, budget=budget)
    midrun.save(tmp_path / "c", {"plan": plan})
    model, step = encoder()
    step()
    empty = midrun.Plan(model)
    with pytest.raises(ValueError, match="empty"):
        empty.apply()
    with midrun.load(tmp_path / "c", {"plan": empty})["plan"] as loaded:
        assert str(loaded) == str(plan) and peak_bytes(step) <= budget
    with pytest.raises(midrun.CheckpointError, match="Plan again"):
        midrun.load(tmp_path / "c", {"plan": midrun.Plan(Block())})


def test_the_error_names_the_logits():
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=8000, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(8000, (2, 32))
    with pytest.raises(ValueError, match=r"MiB: \d\d% from (module lm_head|\w*(Softmax|Loss|loss))"):
        midrun.plan_recompute(model, lambda: model(tokens, labels=tokens).loss.backward(), budget="1MiB")


def test_bad_input():
    model, step = encoder()
    opt, before = torch.optim.SGD(model.parameters(), 1), copy.deepcopy(model.state_dict())
    by_torch = functools.partial(torch.utils.checkpoint.checkpoint, model, torch.randn(2, 4, 32), use_reentrant=False)
    for error, text, arguments, budget in [
        (TypeError, "torch module", (step, step), 1),
        (TypeError, "Do not call it", (model, None), 1),
        (ValueError, "512MiB", (model, step), "lots"),
        (ValueError, "no backward", (model, lambda: model(torch.randn(2, 4, 32))), 1),
        (ValueError, "optimizer", (model, lambda: (step(), opt.step())), 1),
        (ValueError, "already", (model, lambda: by_torch().sum().backward()), 1),
        (ValueError, "lazy", (nn.LazyLinear(2), step), 1),
        (ValueError, "compiled", (torch.compile(model), step), 1),
        (ZeroDivisionError, None, (model, lambda: (step(), 1 / 0)), 1),
    ]:
        with pytest.raises(error, match=text):
            midrun.plan_recompute(*arguments, budget=budget)
        assert_same(dict(model.state_dict()), dict(before))
        assert all(each.grad is None for each in model.parameters())


def test_blocks_are_found():
    t5 = transformers.T5Config(d_model=8, d_ff=8, d_kv=4, num_layers=2, num_heads=2, vocab_size=8)
    mixtral = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    mixtral = transformers.MixtralConfig(**mixtral, num_hidden_layers=2, vocab_size=8)
    stages = [f"resnet.encoder.stages.{stage}.layers.{layer}" for stage in range(3) for layer in range(2)]
    for model, names in [
        (MODELS["GPT-2"]()[0], [f"transformer.h.{n}" for n in range(4)]),
        (MODELS["ResNet"]()[0], ["resnet.embedder", *stages, "classifier"]),
        (transformers.T5Model(t5), [f"{side}.block.{n}" for side in ("encoder", "decoder") for n in range(2)]),
        (transformers.MixtralModel(mixtral), ["layers.0", "layers.1"]),
        (Unlike(), ["down", "twice", "unused", "in_place", "up"]),
        (nn.Sequential(nn.Linear(2, 2), nn.ReLU()), [""]),
    ]:
        assert list(find_blocks(model, set())) == names


def test_the_solver_agrees_with_trying_everything():
    rng = np.random.default_rng(0)
    for budget in rng.integers(100, 400, 30):
        # Four blocks in a chain: each holds its memory through the later ones, and has a peak of its own.
        held, peaks, costs = rng.integers(0, 100, (3, 4, 5))
        usage = [np.outer(held[n], np.arange(5) > n) + np.outer(peaks[n], np.arange(5) == n) for n in range(4)]
        problem = Problem(np.array([0, 0, 0, 0, 50]), usage, list(costs.astype(float)))
        fitting = [picks for picks in itertools.product(range(5), repeat=4) if problem.peak(picks) <= budget]
        picks = solve(problem, budget)
        assert (problem.peak(picks) <= budget) == bool(fitting)
        if fitting:
            assert costs[range(4), picks].sum() == min(costs[range(4), each].sum() for each in fitting)
