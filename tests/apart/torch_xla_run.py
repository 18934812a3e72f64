"""Real PyTorch/XLA, on the CPU."""

import os
from pathlib import Path

import pytest
import torch
import torch_xla
from regions import Block, call
from support import assert_same, python
from torch import nn

import midrun
from midrun._recompute.torch import xla
from midrun.torch import checkpoint, get_device_states, set_device_states


def test_it_is_not_started_by_accident():
    code = """
        import midrun, torch, torch_xla
        midrun.recompute(torch.nn.Linear(8, 8), torch.ones(2, 8)).sum().backward()
        print(torch_xla._XLAC._xla_runtime_is_initialized())
    """
    assert python(code).stdout == "False\n"


def build(seed=0, norm=nn.BatchNorm1d):
    torch.manual_seed(seed), torch_xla.manual_seed(seed)
    model = nn.Sequential(*(Block(nn.Sequential(norm(8), nn.Dropout())) for _ in range(2))).to("xla")
    torch_xla.sync()
    return {"model": model, "opt": torch.optim.SGD(model.parameters(), 0.01, 0.9)}


def step(state, way=call, autocast=False, sync=False):
    x = torch.rand(6, 8, device="xla")
    with torch.autocast("xla", torch.bfloat16, autocast):
        for block in state["model"]:
            x = way(block, x)
    if sync:
        torch_xla.sync()
    (x * torch.rand(6, 8, device="xla")).sum().backward()
    gradients = [parameter.grad.clone() for parameter in state["model"].parameters()]
    torch_xla.sync()
    state["opt"].step()
    state["opt"].zero_grad()
    torch_xla.sync()
    return [tensor.cpu() for tensor in (*gradients, *state["model"].state_dict().values())]


@pytest.mark.parametrize("options", [{}, {"autocast": True}, {"sync": True}], ids=str)
def test_dropout_and_autocast_over_several_steps(options):
    def run(way):
        state = build(norm=nn.Identity)
        return [step(state, way, **options) for _ in range(3)]

    assert_same(run(checkpoint), run(call))


def test_batch_norm():
    # The compiler fuses a program with a barrier otherwise, and so rounds these gradients otherwise.
    for ours, plain in zip(step(build(), checkpoint), step(build()), strict=True):
        torch.testing.assert_close(ours, plain, atol=1e-5, rtol=1e-5)


def test_a_difference_is_caught():
    scales = iter([1.0, 2.0])
    with pytest.raises(midrun.RecomputeMismatch, match="other values"):
        checkpoint(lambda x: (x * next(scales)).sin(), torch.ones(3, device="xla", requires_grad=True)).sum().backward()


def test_the_barrier_keeps_the_recompute_apart(monkeypatch):
    def dots(way, rows):
        model = nn.Sequential(*(Block() for _ in range(3))).to("xla")
        x = torch.ones(rows, 8).to("xla").requires_grad_()
        torch_xla.sync()
        before = set(Path(os.environ["HLO"]).iterdir())
        y = x
        for block in model:
            y = way(block, y)
        y.sum().backward()
        torch_xla.sync(wait=True)
        [program] = set(Path(os.environ["HLO"]).glob("*after_optimizations.txt")) - before
        return program.read_text().count(" dot(")

    def unchecked(block, x):
        return checkpoint(block, x, determinism_check="none")

    plain, ours = dots(call, 3), dots(unchecked, 4)
    monkeypatch.setattr(xla, "barrier_for", lambda output: None)
    # The second product of a block is not needed again.
    assert (plain, ours, dots(unchecked, 5)) == (18, 21, 18)


def test_device_states_with_a_tensor_state_beside_xlas(monkeypatch):
    x = torch.ones(1, device="xla")
    devices, states = get_device_states({"a": [x, x]}, torch.ones(1))
    assert (devices, [type(state) for state in states]) == ([x.device], [int])
    expected = torch.rand(3, device="xla").cpu()
    # There is no second accelerator here, so the CPU's generator stands in as one.
    monkeypatch.setattr(torch.cpu, "set_rng_state", lambda state, device: torch.set_rng_state(state), raising=False)
    state, on_cpu = torch.get_rng_state(), torch.rand(3)
    set_device_states(["cpu", *devices], [state, *states])
    assert_same([torch.rand(3, device="xla").cpu(), torch.rand(3)], [expected, on_cpu])


def test_a_run_resumes_exactly(tmp_path):
    state = build()
    expected = [step(state) for _ in range(4)]
    state = build()
    with midrun.Checkpointer(tmp_path) as ckpt:
        for number in range(4):
            assert_same(step(state), expected[number])
            ckpt.save(number + 1, state)
    fresh, _ = midrun.Checkpointer(tmp_path).resume(build(seed=1), step=2)
    assert {
        tensor.device.type
        for tensor in (*fresh["model"].parameters(), next(iter(fresh["opt"].state.values()))["momentum_buffer"])
    } == {"xla"}
    assert_same([step(fresh) for _ in range(2)], expected[2:])
