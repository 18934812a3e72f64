"""A private name that a library has dropped is an error that says so. `make test-oldest` runs the old versions."""

import sys
import tomllib

import pytest
import torch
from loaders import Counted
from support import ROOT, through
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

import midrun
from midrun._data import compat, workers
from midrun._introspect.compat import hidden_gradients
from midrun._recompute.torch import settings


def is_refused(library):
    return pytest.raises(midrun.CheckpointError, match=f"midrun needs .*, which {library} .* does not have. Install")


def test_a_setting_of_torchs(monkeypatch):
    monkeypatch.delattr(torch._C, "_get_cudnn_benchmark")
    monkeypatch.setattr(settings, "_accessors", settings._accessors.__wrapped__)
    with is_refused("torch"):
        midrun.recompute(torch.sin, torch.ones(1, requires_grad=True))


def test_the_groups_of_fsdp2():
    from torch.distributed.fsdp import FSDPModule

    class Sharded(FSDPModule):
        _get_fsdp_state = object

    with is_refused("torch"):
        hidden_gradients(object.__new__(Sharded))


def test_the_layout_of_a_generators_state(monkeypatch):
    monkeypatch.setattr(torch, "initial_seed", lambda: 0)
    with torch.random.fork_rng(), is_refused("torch"):
        compat.set_initial_seed(5)


def test_the_job_of_jaxs(path, monkeypatch):
    import jax  # noqa: F401

    monkeypatch.delattr(sys.modules["jax._src.distributed"], "global_state")
    with is_refused("jax"):
        midrun.Checkpointer(path).resume({})


def test_a_fact_of_grains(path, monkeypatch):
    import grain

    from midrun._state.adapters.grain import compat

    batching = type(grain.MapDataset.range(4).batch(2))

    def renamed(self, *args, real=batching.__init__, **options):
        real(self, *args, **options)
        self.renamed = vars(self).pop("_batch_size")

    monkeypatch.setattr(batching, "__init__", renamed)
    monkeypatch.setattr(compat, "_check_attributes", compat._check_attributes.__wrapped__)
    with is_refused("grain"):
        midrun.save(path, iter(grain.MapDataset.range(4).to_iter_dataset()))


def test_pinning_leaves_a_datasets_state_alone(path, monkeypatch):
    class Paired(Counted):
        def state_dict(self):
            return self.cursor | {"pair": (1, 2), "tensor": torch.ones(1)}

        def load_state_dict(self, state):
            assert type(state.pop("pair")) is tuple and state.pop("tensor") == 1
            self.cursor = state

    def make():
        return midrun.resumable(DataLoader(Paired(), 2, collate_fn=len))

    run = workers.Workers.run
    monkeypatch.setattr(workers.Workers, "run", lambda *args: map(pin_memory, run(*args)))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda *_: 1 / 0)
    next(iter(loader := make()))
    assert list(through(path, loader, make())) == [2, 2, 1]


def test_the_declared_floors_are_those_that_are_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "constraints-oldest.txt").read_text().splitlines()
    tested = dict(line.split("==") for line in lines if line[0] != "#") | {"numpy": "1.26.4"}
    extras = project["optional-dependencies"]
    for requirement in [*project["dependencies"], *extras["torch"], *extras["jax"], *extras["keras"]]:
        name, floor = requirement.split(">=")
        assert tested[name].startswith(f"{floor}."), name
