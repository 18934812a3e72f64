"""cuDNN's dropout, queued work and graph capture, against a model of CUDA that follows torch's source.

tests/gpu has the same cases for a real GPU.
"""

import types
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from exactness import assert_resumes, start, torch_run
from regions import FAULTS, call, train
from support import assert_same, read_manifest, through
from torch import nn

import midrun
from midrun._introspect.global_rng import cudnn
from midrun._introspect.global_rng import torch as torch_rng
from midrun._recompute.torch import check


class Generator:
    """Handles share a seed and an offset. Each has its own mark for cuDNN, which setting it raises."""

    def __init__(self, shared):
        self.shared, self.is_marked = shared, True

    def get_state(self):
        return torch.tensor(self.shared).view(torch.uint8)

    def set_state(self, state):
        self.shared[:], self.is_marked = state.view(torch.int64).tolist(), True

    def graphsafe_get_state(self):
        return Generator(self.shared)

    def draw(self):
        self.shared[1] += 4
        return torch.Generator().manual_seed(sum(self.shared))


class Gpu:
    def __init__(self):
        self.generator, self.buffer, self.size = Generator([0, 0]), None, 8
        self.queued, self.is_capturing, self.probes = [], False, 0

    def seed(self):
        self.generator.set_state(torch.zeros(16, dtype=torch.uint8))

    def dropout_state(self):
        """As `get_dropout_state` in torch's RNN.cpp."""
        is_marked, self.generator.is_marked = self.generator.is_marked, False
        if is_marked or self.buffer is None:
            torch.empty((), dtype=torch.int64).random_(100)
            self.buffer = torch.randint(99, (self.size,), generator=self.generator.draw()).byte()
        return self.buffer

    def probe(self, x):
        self.probes += 1
        with torch.random.fork_rng([]):
            torch.ops.aten._cudnn_rnn(
                x, [x], 4, x, x, None, 1, 1, 0, 2, False, 0.5, True, False, [], self.dropout_state()
            )

    def recurrent_mask(self):
        with torch.random.fork_rng([]):
            buffer = self.dropout_state()
        buffer.numpy()[:] += 37
        return buffer[:8] / 100

    def synchronize(self, index):
        while self.queued:
            self.queued.pop(0)()


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()
    for name, value in {
        "is_initialized": lambda: True,
        "is_available": lambda: True,
        "init": lambda: None,
        "device_count": lambda: 1,
        "memory_allocated": lambda index: 1,
        "memory_reserved": lambda index: 1,
        "device": lambda index: nullcontext(),
        "default_generators": [gpu.generator],
        "get_rng_state": lambda device: gpu.generator.get_state(),
        "is_current_stream_capturing": lambda: gpu.is_capturing,
        "synchronize": gpu.synchronize,
        "manual_seed_all": lambda seed: gpu.seed(),
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch_rng, "_accelerator", lambda: ("cuda", torch.cuda))
    monkeypatch.setattr(torch_rng, "_backend", lambda device: torch.cuda)
    monkeypatch.setattr(cudnn, "_is_in_use", False)
    monkeypatch.setattr(cudnn, "_tiny_network", lambda index: (types.SimpleNamespace(forward=gpu.probe), torch.ones(1)))
    return gpu


def recurrent(gpu):
    class Recurrent(nn.RNN):
        def forward(self, x):
            return (x @ self.weight_ih_l0 * gpu.recurrent_mask()).tanh()

    return Recurrent(8, 8, num_layers=2, dropout=0.5)


def with_dropout(gpu):
    class Dropped(nn.Linear):
        def forward(self, x):
            return (super().forward(x) * torch.rand(8, generator=gpu.generator.draw())).tanh()

    return Dropped(8, 8)


@pytest.mark.parametrize("first", [1, 3])
def test_recurrent_dropout_resumes(path, gpu, first):
    """The network is first used in step `first`."""

    def build():
        model, steps = nn.Sequential(with_dropout(gpu), recurrent(gpu)), []
        loss = lambda x: (model if steps[-1] >= first else model[0])(x).square().mean()  # noqa: E731
        return torch_run(model, before=steps.append, loss=loss)

    assert_resumes(path, build)


def test_the_state_of_another_cudnn_is_pointed_out(path, gpu):
    start(path, lambda: torch_run(recurrent(gpu)), 2)
    gpu.size = 12
    with pytest.warns(UserWarning, match="another GPU or cuDNN"):
        assert list(start(path, lambda: torch_run(recurrent(gpu)), 3)) == [3]


@pytest.mark.parametrize("regions", [(0,), (1,), (0, 1)], ids=["beside", "inside", "both"])
def test_recurrent_dropout_and_a_region(gpu, regions):
    def run(way):
        def forward(model, x):
            for number, block in enumerate(model):
                x = way(block, x) if number in regions else block(x)
            return x

        return train(lambda: nn.Sequential(with_dropout(gpu), recurrent(gpu)), lambda _: nullcontext(), forward)

    assert_same(run(midrun.recompute), run(call))


def test_without_such_a_network_cudnn_is_left_alone(path, gpu):
    assert_resumes(path, lambda: torch_run(with_dropout(gpu)))
    assert gpu.probes == 0


def test_a_save_and_a_restore_wait_for_queued_work(path, gpu):
    average = torch.zeros(3)
    gpu.queued.append(lambda: average.fill_(1))
    midrun.save(path, average)
    gpu.queued.append(lambda: average.fill_(2))
    midrun.load(path, average)
    gpu.synchronize(0)
    assert average.tolist() == [1, 1, 1]


@pytest.mark.parametrize("fault", ["batch norm", "a large buffer, through .data", "a frozen parameter"])
def test_while_a_graph_is_captured_no_value_is_fetched(gpu, monkeypatch, fault):
    expected, gpu.is_capturing = train(*FAULTS[fault], call), True
    monkeypatch.delattr(check, "_fetch")
    assert_same(train(*FAULTS[fault], midrun.recompute), expected)


def test_recurrent_dropout_is_refused_in_a_captured_region(gpu):
    gpu.is_capturing = True
    with pytest.raises(midrun.RecomputeMismatch, match="recurrent network"):
        midrun.recompute(recurrent(gpu), torch.ones(8))


def test_a_torch_that_cannot_read_its_rng_in_a_capture(gpu, monkeypatch):
    gpu.is_capturing = True
    monkeypatch.setattr(torch.cuda, "get_rng_state", mock.Mock(side_effect=RuntimeError("Cannot call current_seed")))
    with pytest.raises(midrun.RecomputeMismatch, match="Upgrade to torch"):
        midrun.recompute(nn.Linear(8, 8), torch.ones(8))


def test_only_a_region_with_such_a_network_reads_cudnns_state(path, gpu):
    start(path, lambda: torch_run(recurrent(gpu)), 1)
    assert read_manifest(next(path.glob("step-*")))["version"] == 2
    gpu.probes = 0
    midrun.recompute(with_dropout(gpu), torch.ones(8)).sum().backward()
    assert gpu.probes == 0


def test_cudnns_state_moves_with_the_gpu_in_use(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda index: index)
    saved = {"torch.cuda:0": np.ones(24, "u1"), "torch.cuda:1": np.zeros(16, "u1")}
    moved = torch_rng.move_rng_states(saved, ["torch.cuda:0"])
    assert {name: len(state) for name, state in moved.items()} == {"torch.cuda:0": 16, "torch.cuda:1": 24}


def test_a_state_with_no_tensor_waits_for_nothing(path, gpu):
    gpu.queued.append(print)
    through(path, np.ones(2), np.zeros(2))
    assert gpu.queued


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make", [torch.jit.script, lambda rnn: torch.jit.trace(rnn, torch.ones(1, 2), check_trace=False)]
)
def test_torchscripts_networks_are_recognized(gpu, make):
    assert cudnn.is_used_by(make(nn.LSTM(2, 2, num_layers=2, dropout=0.5)).modules())
    assert not cudnn.is_used_by([nn.LSTM(2, 2, num_layers=2)])
