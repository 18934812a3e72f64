"""Resuming what only a GPU has: cuDNN's state, graphs, streams and offloading."""

import subprocess
import sys

import pytest
import torch
from devices import needs_cuda, one_rank
from exactness import assert_resumes, torch_run, weights
from support import ROOT, assert_same, command, python
from torch import nn

import midrun

pytestmark = needs_cuda


def mlp(width=64):
    return nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 8)).cuda()


def batch():
    return torch.randn(4, 8, device="cuda")


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_dropout_between_the_layers_of_a_recurrent_network(path, kind):
    def build():
        model = kind(8, 16, num_layers=2, dropout=0.5).cuda()
        return torch_run(model, batch=batch, loss=lambda x: model(x)[0].square().mean())

    assert_resumes(path, build)


def test_a_generator_of_the_gpu(path):
    def build():
        rng = torch.Generator("cuda").manual_seed(3)
        return torch_run(mlp(), batch=lambda: torch.randn(4, 8, device="cuda", generator=rng), rng=rng)

    assert_resumes(path, build)


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}, {"capturable": True}], ids=str)
@pytest.mark.parametrize("kind", ["Adam", "AdamW"])
def test_each_implementation_of_an_optimizer(path, kind, options):
    def build():
        model = mlp()
        return torch_run(model, getattr(torch.optim, kind)(model.parameters(), **options), batch)

    assert_resumes(path, build)


def test_a_step_that_is_captured_in_a_graph_before_the_resume(path):
    """The graph holds the addresses of the weights, the moments and the learning rate."""

    def build():
        model, x, graph = mlp(1 << 16), batch(), torch.cuda.CUDAGraph()
        opt = torch.optim.AdamW(model.parameters(), torch.tensor(0.01, device="cuda"), capturable=True)
        sched = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)

        def step():
            opt.zero_grad()
            model(x).square().mean().backward()
            opt.step()

        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            step()

        def train(state, number):
            x.copy_(batch())
            graph.replay()
            sched.step()
            return weights(model)

        return {"model": model, "opt": opt, "sched": sched}, train

    assert_resumes(path, build)


def test_graphed_callables(path):
    assert_resumes(path, lambda: torch_run(torch.cuda.make_graphed_callables(mlp(), (batch(),)), batch=batch))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model(path, mode):
    def build():
        torch.compiler.reset()
        return torch_run(torch.compile(mlp(), mode=mode), batch=batch)

    assert_resumes(path, build, stops=(1, 4, 7))


def test_channels_last_convolutions_in_bf16(path, deterministic):
    def build():
        model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.Dropout2d(), nn.Conv2d(32, 8, 3))
        model.to("cuda", memory_format=torch.channels_last)
        loss = torch.autocast("cuda", torch.bfloat16)(lambda x: model(x).float().square().mean())
        return torch_run(model, batch=lambda: torch.randn(4, 8, 16, 16, device="cuda"), loss=loss)

    assert_resumes(path, build)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_that_pins_its_batches(path, workers):
    def build():
        rows = torch.utils.data.TensorDataset(torch.randn(40, 8))
        loader = midrun.resumable(torch.utils.data.DataLoader(rows, 4, True, num_workers=workers, pin_memory=True))
        batches = (x for _ in range(2) for [x] in loader)

        def pinned():
            x = next(batches)
            assert x.is_pinned()
            return x.cuda(non_blocking=True)

        return torch_run(mlp(), batch=pinned, data=loader)

    assert_resumes(path, build)


@pytest.mark.parametrize("options", [{}, {"overlap": True}], ids=str)
@pytest.mark.parametrize("policy", ["offload", "bf16"])
def test_fsdp_with_a_policy(path, tmp_path, policy, options):
    from torch.distributed import fsdp

    def build():
        model = nn.Sequential(nn.Linear(8, 2048), nn.Dropout(), nn.Linear(2048, 2048)).cuda()
        chosen = {"offload_policy": fsdp.CPUOffloadPolicy()}
        chosen = chosen if policy == "offload" else {"mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16)}
        for each in (model[0], model[2], model):
            fsdp.fully_shard(each, **chosen)
        state, train = torch_run(model, batch=batch)
        return state, lambda *arguments: [each.to_local() for each in train(*arguments)[1]]

    with one_rank("cuda", tmp_path):
        assert_resumes(path, build, **options)


def test_an_optimizer_that_torchao_keeps_on_the_cpu(path):
    from torchao import optim

    def build():
        model = mlp(4096)
        return torch_run(model, optim.CPUOffloadOptimizer(model.parameters(), torch.optim.AdamW, fused=True), batch)

    assert_resumes(path, build)


def test_a_pinned_tensor_that_a_queued_copy_is_still_to_fill(path):
    """As an average of the weights that is kept on the CPU is."""
    average, weight = torch.zeros(1 << 20, pin_memory=True), torch.ones(1 << 20, device="cuda")
    with midrun.Checkpointer(path) as ckpt:
        ckpt.save(1, {"average": average})
        ckpt.wait()
        torch.cuda._sleep(10**9)
        average.copy_(weight, non_blocking=True)
        ckpt.save(2, {"average": average})
    assert (midrun.load(path)["average"] == 1).all()


def test_a_tensor_that_another_stream_is_still_to_write(path):
    weight, side = torch.zeros(1 << 20, device="cuda"), torch.cuda.Stream()
    with midrun.Checkpointer(path) as ckpt:
        weight += 1
        ckpt.save(1, weight)
        ckpt.wait()
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**9)
            weight += 1
        ckpt.save(2, weight)
    assert (midrun.load(path) == 2).all()


def test_staging_is_pinned_and_waits_for_a_side_stream(path):
    with midrun.Checkpointer(path) as ckpt, torch.cuda.stream(torch.cuda.Stream()):
        weight = torch.zeros(1 << 24, device="cuda")
        torch.cuda._sleep(10**9)
        weight += 1
        ckpt.save(1, weight)
        weight += 1
        assert torch.frombuffer(ckpt._saver._staging._memory, dtype=torch.uint8).is_pinned()
        expected = torch.rand(3, device="cuda")
        assert (ckpt.resume(weight)[0] == 1).all()
        assert_same(torch.rand(3, device="cuda"), expected)


def test_a_failure_to_pin_breaks_no_later_kernel():
    from midrun._state.adapters.torch.cuda import CudaPinner

    with pytest.warns(UserWarning, match="could not pin"):
        CudaPinner(torch.device("cuda", 0)).pin(0, 4096)
    assert torch.ones(2, device="cuda").sum().item() == 2


@pytest.mark.parametrize("name", [name for name, each in vars(torch).items() if isinstance(each, torch.dtype)])
def test_each_dtype(path, name):
    from midrun._state.adapters.torch.tensor import DTYPES

    if (dtype := getattr(torch, name)) not in DTYPES.values():
        pytest.skip("cannot be saved from the CPU either")
    raw = torch.randint(2 if dtype is torch.bool else 256, (1 << 11, 1 << 11), dtype=torch.uint8, device="cuda")
    midrun.save(path, {"x": raw.view(dtype).T})
    restored = midrun.load(path, {"x": torch.zeros_like(raw).view(dtype).T})["x"]
    assert (restored.dtype, restored.is_cuda) == (dtype, True) and torch.equal(restored.T.view(torch.uint8), raw)


def test_a_save_and_a_restore_take_little_of_the_gpu(path):
    state = {"plain": torch.randn(1 << 13, 1 << 13, device="cuda")}
    state["transposed"] = state["plain"].clone().T
    expected = {name: each.cpu() for name, each in state.items()}
    torch.cuda.reset_peak_memory_stats()
    with midrun.Checkpointer(path) as ckpt:
        ckpt.save(1, state)
        [each.zero_() for each in state.values()]
        ckpt.resume(state)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 64 << 20
    assert all(torch.equal(state[name].cpu(), each) for name, each in expected.items())


@pytest.mark.processes
def test_a_machine_with_no_gpu_opens_the_checkpoint(path, monkeypatch):
    midrun.save(path, {"w": torch.arange(5, device="cuda")})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code = "import midrun, sys, torch; print(midrun.load(sys.argv[1])['w'])"
    assert python(code, path).stdout.strip() == "[0 1 2 3 4]"


@pytest.mark.processes
def test_a_run_on_the_cpu_does_not_start_cuda(path):
    code = """
        import midrun, sys, torch
        for _ in range(2):
            with midrun.Checkpointer(sys.argv[1]) as ckpt:
                state, step = ckpt.resume({"model": (model := torch.nn.Linear(2, 2))})
                midrun.recompute(model, torch.ones(2)).sum().backward()
                ckpt.save(step + 1, state)
        print(torch.cuda.is_initialized())
    """
    assert python(code, path).stdout.strip() == "False"


@pytest.mark.processes
def test_a_killed_run_ends_with_the_same_bits():
    result = subprocess.run([sys.executable, ROOT / "examples/kill_and_resume.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "on cuda" in result.stdout and "midrun:" not in result.stderr


DDP = """
    import sys, midrun, torch, torch.distributed as dist
    from torch import nn
    folder, rank = sys.argv[1], int(sys.argv[2])
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
    for name, stop in [("unbroken", 6), ("resumed", 3), ("resumed", 6)]:
        torch.manual_seed(rank)
        layers = nn.Sequential(nn.Linear(16, 512), nn.Dropout(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1))
        model = nn.parallel.DistributedDataParallel(layers.cuda())
        opt = torch.optim.AdamW(model.parameters())
        with midrun.Checkpointer(f"{folder}/{name}", every=3) as ckpt:
            state, step = ckpt.resume({"model": model, "opt": opt})
            for step in range(step + 1, stop + 1):
                model(torch.randn(8, 16, device="cuda")).square().mean().backward()
                opt.step(), opt.zero_grad()
                ckpt.save(step, state)
    dist.destroy_process_group()
"""


@pytest.mark.processes
def test_ddp_on_three_ranks_that_share_the_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = [subprocess.Popen(command(DDP, tmp_path, rank)) for rank in range(3)]
    try:
        assert [each.wait(120) for each in ranks] == [0, 0, 0]
    finally:
        [each.kill() for each in ranks]
    assert_same(*(midrun.load(tmp_path / name)["model"] for name in ("unbroken", "resumed")))
