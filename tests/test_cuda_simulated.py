"""cuDNN's dropout, queued work and graph capture, against a model of CUDA that follows torch's source.

tests/gpu has the same cases for a real GPU.
"""

import types
from contextlib import nullcontext

import pytest
import torch
from exactness import assert_resumes, start, torch_run
from regions import FAULTS, call, train
from support import assert_same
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
            seed = torch.empty((), dtype=torch.int64).random_(100)
            self.buffer = torch.randint_like(seed.expand(self.size), 99, generator=self.generator.draw()).byte()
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
        def through(model, x):
            for number, block in enumerate(model):
                x = way(block, x) if number in regions else block(x)
            return x

        return train(lambda: nn.Sequential(with_dropout(gpu), recurrent(gpu)), lambda _: nullcontext(), through)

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
