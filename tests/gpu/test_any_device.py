"""Tests for a GPU that run on the CPU too, so that CI tests the test."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.distributed as dist
from devices import needs_cuda, one_rank
from exactness import assert_resumes, weights
from regions import assert_same_gradients
from support import assert_same, through
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import midrun


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request, deterministic):
    return request.param


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(128), nn.Linear(128, 384), nn.Linear(128, 128)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # the CPU's has no dropout
            mixed = nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=0.1 * x.is_cuda, is_causal=True)
        return x + nn.functional.dropout(self.out(mixed.transpose(1, 2).flatten(2)), 0.1)


@pytest.mark.parametrize("way", ["recompute", "plan"])
def test_bf16_flash_attention(device, way):
    torch.manual_seed(0)
    model = nn.Sequential(*(Attention() for _ in range(4))).to(device, torch.bfloat16)
    x = torch.randn(4, 64, 128).to(device, torch.bfloat16)
    assert_same_gradients(model, x, way)


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"staging_limit": 0}], ids=str)
def test_fused_adamw_with_a_grad_scaler(path, device, options):
    def build():
        model = nn.Sequential(nn.Linear(8, 512), nn.Dropout(), nn.Linear(512, 512)).to(device)
        opt, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler(device, growth_interval=2)

        def step(state, number):
            with torch.autocast(device, torch.float16):
                loss = model(torch.randn(4, 8, device=device)).float().square().mean()
            scaler.scale(loss * (np.inf if number == 3 else 1)).backward()
            scaler.step(opt), scaler.update(), opt.zero_grad()
            return scaler.get_scale(), weights(model)

        return {"model": model, "opt": opt, "scaler": scaler}, step

    assert_resumes(path, build, **options)


def test_a_restore_into_meta(path, device):
    saved = nn.Linear(2048, 2048, device=device)
    restored = through(path, saved, nn.Linear(2048, 2048, device="meta"), device=device)
    with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
        assert torch.equal(restored.weight, saved.weight)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_job_of_one_rank(path, tmp_path, device, kind):
    from torch.distributed.fsdp import fully_shard

    def build():
        model = nn.Sequential(nn.Linear(8, 64), nn.Dropout(), nn.Linear(64, 1)).to(device)
        if kind == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
        else:
            fully_shard(model, mesh=dist.init_device_mesh(device, (1,)))
        opt = torch.optim.AdamW(model.parameters())

        def step(state, number):
            (loss := model(torch.randn(4, 8, device=device)).square().mean()).backward()
            opt.step(), opt.zero_grad()
            return loss.item()

        return {"model": model, "opt": opt}, step

    with one_rank(device, tmp_path):
        assert_resumes(path, build)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_jax_under_a_mesh(path, platform):
    import jax

    if platform not in ("cpu", jax.default_backend()):
        pytest.skip("needs a GPU, and JAX for it")
    mesh = jax.sharding.Mesh(np.array(jax.devices(platform)), "x")
    values = np.arange(mesh.size << 22, dtype="f4")
    with jax.set_mesh(mesh), midrun.Checkpointer(path) as ckpt:
        array = jax.device_put(values, jax.NamedSharding(mesh, jax.P("x")))
        ckpt.save(1, {"w": array})
        restored = ckpt.resume({"w": array * 0})[0]["w"]
    assert restored.sharding == array.sharding
    assert_same(np.asarray(restored), values)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("abstract", [False, True])
@pytest.mark.parametrize("weak", [False, True])
def test_a_jax_array_gets_the_targets_layout(path, platform, abstract, weak):
    """A step that was compiled ahead of time refuses any other."""
    import jax
    from jax.experimental.layout import Format, Layout

    if platform not in ("cpu", jax.default_backend()):
        pytest.skip("needs a GPU, and JAX for it")
    values = np.arange(1 << 20, dtype="f4").reshape(512, -1)
    values = jax.numpy.full(values.shape, 2.0) if weak else values
    array = jax.device_put(values, Format(Layout((1, 0)), jax.sharding.SingleDeviceSharding(jax.devices(platform)[0])))
    step = jax.jit(lambda x: x + 1).lower(array).compile()
    restored = through(
        path, array, jax.ShapeDtypeStruct(array.shape, "f4", sharding=array.format) if abstract else array
    )
    assert restored.format == array.format and restored.weak_type == weak
    assert_same(np.asarray(step(restored)), np.asarray(values) + 1)
