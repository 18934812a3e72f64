"""The routing to Transformer Engine, against a stand-in; and the real one where that can run."""

import functools
import importlib.util
import os
import threading

import engine
import pytest
import regions
import torch
from regions import FAULTS, Block, call, plainly
from support import assert_same, through
from torch import nn

import midrun
from midrun import recompute
from midrun.torch import checkpoint

train = functools.partial(regions.train, uses=1)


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
    assert_same(train(make, plainly, way), train(make, plainly, call))
    assert [each["use_reentrant"] for each in calls] == [False] * 4 * routed


def test_without_the_routing_the_scales_would_be_wrong(calls):
    with pytest.raises(AssertionError):
        theirs = lambda *args: torch.utils.checkpoint.checkpoint(*args, use_reentrant=False)  # noqa: E731
        assert_same(train(engine.Linear, plainly, theirs), train(engine.Linear, plainly, call))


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

    assert_same(train(make, plainly, lambda *args: checkpoint(*args, **options)), train(make, plainly, call))
    assert calls == [options | {"use_reentrant": True}] * 4 * (kind is engine.Linear)


def test_what_it_cannot_do(calls):
    model, x = mixed(), torch.randn(6, 8)
    with pytest.raises(midrun.RecomputeMismatch, match="within another region"):
        recompute(lambda x: recompute(model, x), x)
    with pytest.raises(ValueError, match="requires grad"):
        checkpoint(model, x, distribute_saved_activations=True)
    loss = recompute(model, x).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(midrun.RecomputeMismatch, match="one backward only"):
        loss.backward()


@pytest.mark.parametrize("dropped", [False, True])
def test_scales_that_would_come_back_out_of_order(calls, dropped):
    model = engine.Linear()
    for _ in range(3):
        recompute(model, torch.randn(6, 8)).sum().backward()
    with pytest.raises(midrun.RecomputeMismatch, match="order of their forwards"):
        first = recompute(model, torch.randn(6, 8) * 9)
        recompute(model, first.detach() if dropped else first).sum().backward()


def test_extra_state_of_any_length(calls, path):
    model = mixed()
    model(torch.randn(6, 8))
    assert_same(through(path, model, mixed()).state_dict(), model.state_dict())
    assert through(path, mixed(), model).middle[1][0].fp8_meta["history"] is None
    assert "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE" not in os.environ


@pytest.mark.skipif(
    not (torch.cuda.is_available() and importlib.util.find_spec("transformer_engine")),
    reason="needs CUDA, and Transformer Engine",
)
def test_the_real_one():
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import DelayedScaling

    def run(way):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Sequential(te.Linear(64, 64)), nn.BatchNorm1d(64), nn.Dropout(), te.Linear(64, 64)
        ).cuda()
        for _ in range(3):
            with te.autocast(recipe=DelayedScaling()):
                y = way(model, torch.randn(32, 64, device="cuda", requires_grad=True))
            y.square().sum().backward()
        return [parameter.grad for parameter in model.parameters()], list(model.buffers())

    assert_same(run(recompute), run(call))
