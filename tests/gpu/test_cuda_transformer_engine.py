"""The real Transformer Engine, where it is installed."""

import importlib.util

import pytest
import torch
from exactness import assert_resumes, weights
from support import assert_same
from torch import nn

import midrun


@pytest.fixture
def te():
    if not torch.cuda.is_available() or not importlib.util.find_spec("transformer_engine"):
        pytest.skip("needs a CUDA GPU, and Transformer Engine")
    return importlib.import_module("transformer_engine.pytorch")


@pytest.mark.parametrize("way", ["recompute", "plan"])
def test_transformer_engine(te, way):
    from transformer_engine.common.recipe import DelayedScaling

    def run(way):
        torch.manual_seed(0)
        model = nn.Sequential(
            *(nn.Sequential(te.Linear(256, 256), nn.Dropout(), te.Linear(256, 256)) for _ in range(4))
        )
        model, x, recipe = model.cuda(), torch.randn(1024, 256, device="cuda", requires_grad=True), DelayedScaling()

        def step():
            with (getattr(te, "fp8_autocast", None) or te.autocast)(True, False, recipe):
                y = model(x)
            y.square().sum().backward()

        if way == "plan":
            plain = midrun.plan_recompute(model, step, budget="8GiB")._contents["plain"]
            midrun.plan_recompute(model, step, budget=plain * 0.9).apply()
        elif way == "recompute":
            midrun.torch.recompute_modules(model, "*")
        step(), step(), step()
        return [each.grad for each in model.parameters()]

    assert_same(run(way), run(None))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_transformer_engines_fused_adam(te, path, dtype):
    def build():
        model = te.Linear(64, 64, params_dtype=torch.bfloat16)
        options = {"master_weights": True, "exp_avg_dtype": dtype, "exp_avg_sq_dtype": dtype}
        opt = te.optimizers.FusedAdam(model.parameters(), **options)

        def step(state, number):
            model(torch.randn(16, 64, device="cuda", dtype=torch.bfloat16)).square().mean().backward()
            opt.step(), opt.zero_grad()
            return weights(model)

        return {"model": model, "opt": opt}, step

    assert_resumes(path, build)
