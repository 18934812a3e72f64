"""Recompute and plans with CUDA's kernels and its allocator."""

from contextlib import nullcontext

import pytest
import torch
from devices import needs_cuda
from regions import FAULTS, assert_same_gradients, call, train
from support import assert_same
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import midrun
from bench.peak import peak_bytes

pytestmark = needs_cuda


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault(fault):
    make, around = FAULTS[fault]
    with torch.device("cpu" if fault in ("a generator", "a Sobol engine") else "cuda"):
        assert_same(train(make, around, midrun.recompute), train(make, around, call))


def test_device_states():
    states = midrun.torch.get_device_states(torch.ones(1, device="cuda"))
    expected = torch.rand(2, device="cuda")
    midrun.torch.set_device_states(*states)
    assert_same(torch.rand(2, device="cuda"), expected)


class Recurrent(nn.Module):
    def __init__(self, kind=nn.LSTM):
        super().__init__()
        self.rnn = kind(64, 64, num_layers=2, dropout=0.3)

    def forward(self, x):
        return nn.functional.dropout(self.rnn(x)[0], 0.1).tanh()


@pytest.mark.parametrize("way", ["recompute", "plan"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_network_with_dropout(kind, way):
    model = nn.Sequential(*(Recurrent(kind) for _ in range(6))).cuda()
    assert_same_gradients(model, torch.randn(64, 256, 64, device="cuda"), way)


def test_a_recurrent_network_beside_a_region():
    def gradients(through):
        torch.manual_seed(0)
        rnn, block = Recurrent().cuda(), nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.Tanh()).cuda()
        for _ in range(3):
            through(block, rnn(torch.randn(5, 4, 64, device="cuda"))).sum().backward()
        return [each.grad for each in rnn.parameters()]

    assert_same(gradients(midrun.recompute), gradients(call))


@pytest.mark.parametrize("way", ["recompute", "plan"])
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_each_kernel_of_attention(backend, dropout, way):
    layers = (nn.TransformerEncoderLayer(128, 2, 512, dropout, batch_first=True) for _ in range(4))
    model = nn.Sequential(*layers).to("cuda", torch.bfloat16)
    with sdpa_kernel(getattr(SDPBackend, backend)):
        assert_same_gradients(model, torch.randn(64, 64, 128).to("cuda", torch.bfloat16), way)


@pytest.mark.parametrize("way", ["recompute", "plan"])
def test_flex_attention(way):
    from torch.nn.attention.flex_attention import flex_attention

    attend = torch.compile(flex_attention)

    class Flex(nn.Linear):
        def forward(self, x):
            q, k, v = super().forward(x).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
            return x + attend(q, k, v).transpose(1, 2).flatten(2).tanh()

    model = nn.Sequential(*(Flex(128, 384) for _ in range(4))).to("cuda", torch.bfloat16)
    assert_same_gradients(model, torch.randn(32, 128, 128).to("cuda", torch.bfloat16), way)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sums_in_no_fixed_order_are_no_mismatch(dtype):
    """As in a graph network, or a mixture of experts. The plain call's own gradients differ from run to run."""
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 64).to("cuda", dtype), torch.randn(1 << 14, 64).to("cuda", dtype)
    index = torch.randint(512, (len(x),), device="cuda")

    def block(x):
        return x.new_zeros(512, 64).index_add(0, index, layer(x)).mul(0.2).tanh()

    assert len({block(x).double().sum().item() for _ in range(9)}) > 1
    for _ in range(12):
        ours, plain = (torch.autograd.grad(way(block, x).sum(), layer.weight)[0] for way in (midrun.recompute, call))
        assert (ours - plain).float().norm() <= 20 * torch.finfo(dtype).eps * plain.float().norm()


def test_a_hidden_change_is_still_a_mismatch():
    scales = iter([1.0, 1.5])
    with pytest.raises(midrun.RecomputeMismatch):
        x = torch.ones(9, device="cuda", requires_grad=True)
        midrun.recompute(lambda x: (x * next(scales)).sin().sin(), x).sum().backward()


def test_a_region_makes_the_cpu_wait_only_in_its_first_calls():
    model = nn.Sequential(*(nn.TransformerEncoderLayer(64, 2, 64) for _ in range(2))).cuda()
    x = torch.randn(8, 4, 64, device="cuda")
    with midrun.torch.recompute_modules(model, "*"):
        for _ in range(4):
            model(x).sum().backward()
        torch.cuda._sleep(2 * 10**9)
        (slept := torch.cuda.Event()).record()
        model(x).sum().backward()
        assert not slept.query()


@pytest.mark.skipif(torch.__version__ < "2.10", reason="torch cannot read its RNG during a capture")
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_region_within_a_captured_graph(dropout):
    def gradients(through):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(dropout), nn.Linear(64, 8)).cuda()
        x, graph, side = torch.randn(16, 8, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                through(model, x).square().sum().backward()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            through(model, x).square().sum().backward()
        graph.replay(), graph.replay()
        return [each.grad.clone() for each in model.parameters()], model.state_dict(), torch.rand(2, device="cuda")

    assert_same(gradients(midrun.recompute), gradients(call))


@pytest.mark.parametrize("inside", [False, True])
def test_with_inductor(inside):
    def gradients(through):
        torch.compiler.reset(), torch.manual_seed(0)
        block = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Dropout(), nn.Linear(64, 64)).cuda()
        inner = torch.compile(block) if inside else block
        step = (lambda fn: fn if inside else torch.compile(fn))(lambda x: through(inner, x).square().mean())
        for _ in range(3):
            step(torch.randn(32, 64, device="cuda")).backward()
        return [each.grad for each in block.parameters()]

    torch.testing.assert_close(gradients(midrun.recompute), gradients(call))


@pytest.mark.parametrize("share", [0.8, 0.55])
@pytest.mark.parametrize("precision", ["fp32", "autocast"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "resnet", "resnet, benchmarked"])
def test_a_plan_keeps_its_budget_and_the_bits(name, precision, share, deterministic, monkeypatch):
    from bench import recompute

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", "benchmarked" in name)
    with torch.device("cuda"):
        model, plain_step = recompute.resnet() if "resnet" in name else getattr(recompute, name)(vocabulary=8192)

    def step():
        with torch.autocast("cuda", torch.bfloat16) if precision == "autocast" else nullcontext():
            plain_step()

    def gradients():
        torch.manual_seed(0), model.zero_grad(set_to_none=False)
        step()
        return [each.grad.cpu() for each in model.parameters()]

    step()
    expected, budget = gradients(), int(share * peak_bytes(step))
    with midrun.plan_recompute(model, step, budget=budget):
        for _ in range(3):
            assert peak_bytes(step) <= budget
        assert_same(gradients(), expected)


def test_a_step_that_does_not_fit_is_planned():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 2048), nn.GELU(), nn.Linear(2048, 256)) for _ in range(16)))
    model, x = model.cuda(), torch.randn(1 << 14, 256, device="cuda")

    def step():
        model(x).square().mean().backward()

    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + (2 << 30)
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            step()
        with midrun.plan_recompute(model, step, budget="1.5GiB"):
            assert peak_bytes(step) <= 1.5 * 2**30
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
