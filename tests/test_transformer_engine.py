"""The routing to Transformer Engine, against a stand-in. test_gpu.py has the real one."""

import functools
import os
import threading

import engine
import pytest
import regions
import torch
from exactness import assert_resumes, torch_run
from regions import FAULTS, Block, call
from support import assert_same, through
from torch import nn

import midrun
from midrun import recompute
from midrun.torch import checkpoint

train = functools.partial(regions.train, uses=1)


def in_fp8(model):
    return engine.autocast()


@pytest.fixture
def calls(monkeypatch):
    engine.install(monkeypatch)
    return engine.state.calls


class Mine(engine.Linear):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def mixed(kind=engine.Linear):
    return Block(nn.Sequential(nn.BatchNorm1d(8), nn.Sequential(kind()), nn.Dropout(), FAULTS["NumPy"][0]()))


@pytest.mark.parametrize(
    ("make", "way", "routed"),
    [
        (mixed, recompute, True),
        (lambda: mixed(engine.Operation), recompute, True),
        (lambda: mixed(Mine), checkpoint, True),
        (mixed, lambda model, x: recompute(lambda *, debug: model(debug), debug=x), True),
        (Block, lambda model, x: recompute(lambda x: model(x), x), True),
        (lambda: mixed(nn.Identity), recompute, False),
        (lambda: mixed(nn.Identity), lambda model, x: recompute(model.forward, x), False),
    ],
    ids=["nested", "ops", "subclass", "closure", "opaque", "pure", "pure method"],
)
def test_routing(calls, make, way, routed):
    assert_same(train(make, in_fp8, way), train(make, in_fp8, call))
    assert [each["use_reentrant"] for each in calls] == [False] * 4 * routed


def test_without_the_routing_the_scales_would_be_wrong(calls):
    with pytest.raises(AssertionError):
        theirs = lambda *args: torch.utils.checkpoint.checkpoint(*args, use_reentrant=False)  # noqa: E731
        assert_same(train(engine.Linear, in_fp8, theirs), train(engine.Linear, in_fp8, call))


class Tracker(threading.local):
    """Like the real one, it shows its live generators. midrun cannot see into it."""

    def get_states(self):
        return {"tensor-parallel": self.generator}

    def set_states(self, states):
        self.generator = states["tensor-parallel"]


@pytest.mark.parametrize("kind", [engine.Linear, nn.Identity])
def test_the_tracker_and_the_tensor_parallel_options(calls, kind):
    tracker = Tracker()
    options = {"get_rng_state_tracker": lambda: tracker, "tp_group": "group", "distribute_saved_activations": True}

    def make():
        tracker.generator = torch.Generator().manual_seed(0)
        return Block(lambda self, x: self.inner(x) * torch.rand(8, generator=tracker.generator), inner=kind())

    assert_same(train(make, in_fp8, lambda *args: checkpoint(*args, **options)), train(make, in_fp8, call))
    assert calls == [options | {"use_reentrant": True}] * 4 * (kind is engine.Linear)


def test_what_it_cannot_do(calls):
    model, x = mixed(), torch.randn(6, 8)
    with pytest.raises(midrun.RecomputeMismatch, match="within another region"):
        recompute(lambda x: recompute(model, x), x)
    with pytest.raises(ValueError, match="requires grad"):
        checkpoint(model, x, distribute_saved_activations=True)
    loss = recompute(model, x).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(midrun.RecomputeMismatch, match="one backward only.*call backward once"):
        loss.backward()


@pytest.mark.parametrize("dropped", [False, True])
def test_scales_that_would_come_back_out_of_order(calls, dropped):
    model, region = engine.Linear(), engine.autocast()(recompute)
    for _ in range(3):
        region(model, torch.randn(6, 8)).sum().backward()
    with pytest.raises(midrun.RecomputeMismatch, match="order of their forwards"):
        first = region(model, torch.randn(6, 8) * 9)
        region(model, first.detach() if dropped else first).sum().backward()


def test_extra_state_of_any_length(calls, path):
    model = mixed()
    with engine.autocast():
        model(torch.randn(6, 8))
    assert_same(through(path, model, mixed()).state_dict(), model.state_dict())
    assert midrun.load(path)["middle.1.0._extra_state"].size
    assert through(path, mixed(), model) is model
    assert "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE" not in os.environ


def stack():
    return nn.Sequential(
        *(nn.Sequential(engine.Linear(64), nn.GELU(), nn.Dropout(), engine.Linear(64)) for _ in range(4))
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("share", [0.9, 0.7, 0.5])
@pytest.mark.parametrize("warm_up", [0, 2])
def test_a_plan_is_exact_and_planning_leaves_the_scales(calls, share, warm_up):
    def run(planned):
        torch.manual_seed(0)
        model, x = stack(), torch.randn(1024, 64)

        def step():
            with engine.autocast():
                y = model(x)
            y.square().mean().backward()

        for number in range(4):
            if planned and number == warm_up:
                plain = midrun.plan_recompute(model, step, budget="1GiB")._contents["plain"]
                assert (
                    midrun.plan_recompute(model, step, budget=plain * share).apply()._contents["blocks"][0]["choice"]
                    != "keep"
                )
            step()
        return [each.grad for each in model.parameters()], model.state_dict()

    assert_same(run(planned=True), run(planned=False))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_fused_adam_resumes(path, dtype):
    def build():
        model = nn.Linear(8, 8).bfloat16()
        return torch_run(model, engine.FusedAdam(model.parameters(), dtype), lambda: torch.randn(4, 8).bfloat16())

    assert_resumes(path, build)


def test_delayed_scaling_resumes(calls, path):
    def build():
        model = mixed()
        return torch_run(model, loss=engine.autocast()(lambda x: recompute(model, x).square().mean()))

    assert_resumes(path, build)
