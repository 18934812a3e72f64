"""What training changes outside any state_dict is saved, or the user is told."""

import array
import gc
import itertools
import random
import re
import threading
import time
import warnings
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from exactness import assert_resumes, start, torch_run
from support import read_manifest, through, write_manifest
from torch import nn
from torch.utils.data import DataLoader

import midrun


class Scaled(nn.Linear):
    """`scale` changes something, and gives a number that depends on that."""

    def __init__(self, scale, **attributes):
        super().__init__(8, 8)
        self.scale = scale
        for name, value in attributes.items():
            self.register_buffer(name, value, persistent=False) if name == "buffer" else setattr(self, name, value)

    def forward(self, x):
        return super().forward(x) * self.scale(self)


class Meter:
    total = 0

    def add(self):
        self.total += 1
        return self.total


class SlottedMeter:
    __slots__ = ("total",)

    def add(self):
        self.total = getattr(self, "total", 0) + 1
        return self.total


def buried(depth):
    return Meter() if not depth else SimpleNamespace(inner=[{"key": buried(depth - 1)}])


def dig(obj):
    while not isinstance(obj, Meter):
        obj = obj.inner[0]["key"]
    return obj.add()


def bump(obj, name, default=0):
    setattr(obj, name, getattr(obj, name, default) + 1)
    return getattr(obj, name)


def lazily(name, make, use):
    return lambda self: use(vars(self).setdefault(name, make()))


@dataclass
class Totals:
    count: int = 0


SAVED = {
    "a counter": lambda: Scaled(lambda self: bump(self, "calls"), calls=0),
    "a new attribute": lambda: Scaled(lambda self: bump(self, "calls")),
    "a tensor, replaced": lambda: Scaled(lambda self: bump(self, "mean"), mean=torch.zeros(8)),
    "a tensor, through .data": lambda: Scaled(lambda self: self.mean.data.add_(1).clone(), mean=torch.zeros(8)),
    "a buffer that is not persistent": lambda: Scaled(lambda self: bump(self, "buffer"), buffer=torch.zeros(8)),
    "a NumPy array": lambda: Scaled(lambda self: np.add(self.a, 1, out=self.a).item(), a=np.zeros(1)),
    "a list": lambda: Scaled(lambda self: self.log.append(torch.rand(())) or sum(self.log), log=[]),
    "a dict with code in it": lambda: Scaled(
        lambda self: self.d.update(n=self.d["n"] + 1) or self.d["n"], d={"n": 0, "m": Meter()}
    ),
    "a helper": lambda: Scaled(lambda self: self.meter.add(), meter=Meter()),
    "a helper with slots": lambda: Scaled(lambda self: self.meter.add(), meter=SlottedMeter()),
    "a helper, 600 levels down": lambda: Scaled(lambda self: dig(self.deep), deep=buried(200)),
    "generators": lambda: Scaled(
        lambda self: self.rngs[0].random() + self.rngs[1].random() + torch.rand((), generator=self.rngs[2]),
        rngs=[random.Random(0), np.random.default_rng(0), torch.Generator().manual_seed(0)],
    ),
    "a generator that is made on first use": lambda: Scaled(
        lazily("rng", lambda: random.Random(0), random.Random.random)
    ),
    "a record that is made on first use": lambda: Scaled(
        lazily("totals", Totals, lambda totals: bump(totals, "count"))
    ),
    "an attribute that goes": lambda: Scaled(lambda self: vars(self).pop("first", 1), first=5),
    "a transposed matrix": lambda: Scaled(lambda self: bump(self, "m", torch.rand(4, 8).T).stride(0)),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SAVED)
def test_data_is_saved(path, name):
    assert_resumes(path, lambda: torch_run(nn.Sequential(SAVED[name]())))


def network():
    return nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8))


AT_STEP_2 = {
    "unfrozen": lambda model: model.requires_grad_(True),
    "frozen": lambda model: model[3].requires_grad_(False),
    "a norm in evaluation mode": lambda model: model[1].eval(),
    "the whole model in evaluation mode": lambda model: model.eval(),
    "another dropout rate": lambda model: setattr(model[2], "p", 0.1),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", AT_STEP_2)
def test_what_the_loop_does_once(path, name):
    def build():
        model = network()
        return torch_run(model, before=lambda step: step == 2 and AT_STEP_2[name](model))

    assert_resumes(path, build)


def test_a_save_after_an_evaluation_resumes_in_training_mode(path):
    with midrun.Checkpointer(path) as ckpt:
        state, _ = ckpt.resume({"model": network()})
        ckpt.save(1, state)
        state["model"].eval()
        ckpt.save(2, state)
    assert midrun.Checkpointer(path).resume({"model": network()})[0]["model"][1].training


def test_what_only_the_script_changed_stays_the_scripts(path):
    start(path, lambda: torch_run(network()), 2)
    model = network().requires_grad_(True)
    model[2].p = 0.25
    midrun.Checkpointer(path).resume({"model": model}, allow_unused="opt")
    assert model[0].weight.requires_grad and model[2].p == 0.25
    assert read_manifest(path / "step-00000002")["version"] == 1


def test_attributes_need_version_2_and_only_a_resume_restores_them(path):
    start(path, lambda: torch_run(SAVED["a counter"]()), 2)
    assert read_manifest(path / "step-00000002")["version"] == 2
    assert midrun.load(path, {"model": SAVED["a counter"]()})["model"].calls == 0
    state = torch_run(SAVED["a counter"]())[0]
    with midrun.Checkpointer(path) as ckpt:
        assert ckpt.resume(state)[0]["model"].calls == 2
        assert not ckpt.save(2, state, force=True)


def test_going_back_in_one_process(path):
    state, train = torch_run(nn.Sequential(SAVED["a new attribute"](), SAVED["a list"]()))
    state["table"] = {}
    with midrun.Checkpointer(path) as ckpt:
        ckpt.resume(state)
        for step in (1, 2, 3):
            train(state, step)
            state["table"][step] = np.ones(step)
            state["model"][0].bias.requires_grad_(step < 3)
            ckpt.save(step, state)
        ckpt.resume(state, step=1)
    assert (state["model"][0].calls, len(state["model"][1].log), list(state["table"])) == (1, 1, [1])
    assert state["model"][0].bias.requires_grad


def swaps_its_activation(self):
    self.act = nn.Tanh()
    return 1


def sets_itself_up(self):
    if not self.ready:
        self.ready, self.meter = True, Meter()
    return self.meter.add()


def holds_an_optimizer(self):
    self.weight.grad = torch.ones(8, 8)
    self.opts.setdefault("a", None).step()
    return 1


def with_optimizer():
    model = Scaled(holds_an_optimizer)
    model.opts = {"a": torch.optim.Adam([model.weight])}
    return model


TOLD = {
    "model/meter": lambda: Scaled(lazily("meter", Meter, Meter.add)),
    "model/counter": lambda: Scaled(lambda self: next(self.counter), counter=itertools.count(1)),
    "model/numbers": lambda: Scaled(lambda self: next(self.numbers), numbers=(n for n in range(1, 99))),
    "model/act": lambda: Scaled(swaps_its_activation, act=nn.ReLU()),
    "model/bank": lambda: Scaled(lambda self: self.bank[7].add_(1).clone(), bank=torch.zeros(17 << 20)),
    "model/_forward_hooks.": lambda: Scaled(
        lambda self: bool(self._forward_hooks or self.register_forward_hook(lambda *_: None))
    ),
    "model/opts.a.state": with_optimizer,
}


@pytest.mark.parametrize("name", TOLD)
def test_the_rest_is_told_once_with_a_line_that_silences_it(tmp_path, name):
    with pytest.warns(UserWarning, match=f"(?s)not being saved.*{re.escape(name)}") as caught:
        start(tmp_path / "a", lambda: torch_run(TOLD[name]()), 3)
    assert len(caught) == 1 and caught[0].filename.endswith("exactness.py")
    scratch = re.search(r"scratch=\['(.*)'\]\)", str(caught[0].message))[1]
    assert list(start(tmp_path / "b", lambda: torch_run(TOLD[name]()), 3, scratch=scratch)) == [1, 2, 3]


def test_a_flag_does_not_come_back_without_what_it_stands_for(path):
    with pytest.warns(UserWarning, match="model/meter"):
        for stop in (2, 4):
            assert len(start(path, lambda: torch_run(Scaled(sets_itself_up, ready=False)), stop)) == 2


def test_scratch_is_neither_saved_nor_restored(path):
    start(path, lambda: torch_run(SAVED["a counter"]()), 2, scratch="model/calls")
    assert not any("attributes" in name for name in midrun.open(path))


def test_clocks_and_shared_objects_are_no_state(path):
    def logs(self):
        self.last_time, self.logger.lines = time.time(), self.logger.lines + 1
        return 1

    start(path, lambda: torch_run(Scaled(logs, logger=SimpleNamespace(lock=threading.Lock(), lines=0))), 2)
    assert not any("attributes" in name for name in midrun.open(path))


class Trainer:
    """Its state_dict renames one attribute, copies a large one, and forgets a third and the model's counter."""

    def __init__(self):
        self.model, self.count, self.shadow, self.forgotten = SAVED["a counter"](), 0, np.zeros(100_000), 0.0

    def state_dict(self):
        return {"model": self.model.state_dict(), "n": self.count, "copy": self.shadow.copy()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.count, self.shadow = state["n"], state["copy"]

    def train(self, *_):
        self.count, self.forgotten = self.count + 1, self.forgotten + 0.5
        self.shadow += 1
        return self.count, self.forgotten, self.shadow[0], self.model(torch.ones(8)).sum().item()


def test_an_object_with_a_state_dict(path):
    assert_resumes(path, lambda: ({"trainer": (trainer := Trainer())}, trainer.train))
    assert not any("shadow" in name for name in midrun.open(path))


class Skipping:
    """Finds its place by reading again."""

    def __init__(self):
        self.given, self.skip = 0, 0

    def __iter__(self):
        for number in itertools.count():
            self.given += 1
            if number >= self.skip:
                yield number

    def state_dict(self):
        return {"n": self.given}

    def load_state_dict(self, state):
        self.skip = state["n"]


def test_an_iterable_with_a_state_dict_is_left_to_itself(path):
    def build():
        numbers = iter(source := Skipping())
        return {"data": source}, lambda *_: next(numbers)

    assert_resumes(path, build)


class Curriculum:
    level = 0

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return index + self.level


def test_a_dataset_that_the_loop_changes(path):
    def build():
        loader = midrun.resumable(DataLoader(Curriculum(), 2))

        def train(state, step):
            loader.dataset.level += 10 * (step % 2)
            return [batch.tolist() for batch in loader]

        return {"data": loader}, train

    assert_resumes(path, build)


def test_with_no_resume_it_watches_from_the_first_call(path):
    state, train = torch_run(SAVED["a counter"]())
    with midrun.Checkpointer(path, every=3) as ckpt:
        for step in (1, 2, 3):
            train(state, step)
            ckpt.save(step, state)
    assert midrun.Checkpointer(path).resume(torch_run(SAVED["a counter"]())[0])[0]["model"].calls == 3


def test_an_attribute_with_no_place_is_told(path):
    start(path, lambda: torch_run(SAVED["a helper"]()), 1)
    with pytest.warns(UserWarning, match="model/meter.total.*no place"):
        midrun.Checkpointer(path).resume(torch_run(nn.Linear(8, 8))[0])


def test_a_metric_by_itself_is_saved_by_save_too(path):
    import torchmetrics

    metric = torchmetrics.MetricCollection({"mean": torchmetrics.MeanMetric(), "all": torchmetrics.CatMetric()})
    metric.update(torch.tensor([1.0, 4.0]))
    fresh = torchmetrics.MetricCollection({"mean": torchmetrics.MeanMetric(), "all": torchmetrics.CatMetric()})
    with warnings.catch_warnings(action="error"):
        assert {key: each.tolist() for key, each in through(path, metric, fresh).compute().items()} == {
            "all": [1, 4],
            "mean": 2.5,
        }


def trims(self):
    self.history.append(len(self.history))
    self.history = self.history[-100:]
    return sum(self.history) + 1


def parts_from_its_alias(self):
    self.first = self.first + 1
    return self.second.add_(2) * self.first


@pytest.mark.parametrize(
    "make",
    [
        lambda: Scaled(trims, history=[]),
        lambda: Scaled(parts_from_its_alias, first=(both := torch.ones(1)), second=both),
        lambda: Scaled(lambda self: self.pair[0].append(1) or len(self.pair[0]), pair=([], [])),
        lambda: Scaled(lambda self: bump(self, "last_loss", time.monotonic() // 1e9)),
    ],
)
def test_values_that_are_easy_to_lose(path, make):
    assert_resumes(path, lambda: torch_run(make()))


class Shards:
    """Keeps one shard loaded, in a reader that midrun leaves alone or in an attribute that it cannot save."""

    def __init__(self, locked):
        self.key, self.reader = None, SimpleNamespace(lock=threading.Lock()) if locked else None

    def __len__(self):
        return 99

    def __getitem__(self, index):
        if self.key != index // 3:
            self.key, self.reader = index // 3, self.reader if hasattr(self.reader, "lock") else Meter()
            self.reader.rows = range(self.key * 3, self.key * 3 + 3)
        return self.reader.rows[index % 3]


@pytest.mark.parametrize("locked", [False, True])
def test_the_key_of_a_cache_does_not_come_back_without_it(tmp_path, locked):
    def in_a_model():
        shards, count = Shards(locked), itertools.count(1)
        return torch_run(Scaled(lambda self: self.shards[next(count) // 99], shards=shards))

    with pytest.warns(UserWarning, match="model/shards.key +has changed along with"):
        start(tmp_path / "a", in_a_model, 2)
    assert not any("attributes" in name for name in midrun.open(tmp_path / "a"))

    def in_a_loader():
        batches = iter(loader := midrun.resumable(DataLoader(Shards(locked))))
        return {"data": loader}, lambda *_: next(batches)

    assert_resumes(tmp_path / "b", in_a_loader)


def test_train_after_resume_does_not_reach_a_script_that_evaluates(path):
    def build():
        return torch_run(model := network().eval(), before=lambda _: model.train())

    start(path, build, 3)
    assert not any(each.training for each in midrun.Checkpointer(path).resume(build()[0])[0]["model"].modules())


def test_a_model_that_begins_to_train_in_mid_run(path):
    assert_resumes(path, lambda: torch_run(model := network().eval(), before=lambda step: step == 3 and model.train()))


def test_a_static_field_of_a_pytree_is_told(path):
    from flax import struct

    class Config(struct.PyTreeNode):
        w: np.ndarray
        phase: int = struct.field(pytree_node=False)

    def train(state, step):
        state["it"] = state["it"].replace(phase=step // 2)

    with pytest.warns(UserWarning, match="it +is a pytree whose static fields have changed") as caught:
        start(path, lambda: ({"it": Config(np.ones(1), 0)}, train), 5)
    assert len(caught) == 1


def test_a_checkpoint_cannot_replace_code(path):
    start(path, lambda: torch_run(SAVED["a counter"]()), 1)
    manifest = read_manifest(path / "step-00000001")
    manifest["own"]["items"]["attributes"]["items"]["values"]["value"] = {
        "dict": [["model/forward", 1], ["model/scale", 1]]
    }
    write_manifest(path / "step-00000001", manifest)
    with pytest.warns(UserWarning, match="model/forward, model/scale.*not restored"):
        assert list(start(path, lambda: torch_run(SAVED["a counter"]()), 2)) == [2]


def test_a_closed_checkpointer_keeps_no_model(path):
    state, train = torch_run(SAVED["a counter"]())
    with midrun.Checkpointer(path) as ckpt:
        ckpt.resume(state)
        train(state, 1)
        ckpt.save(1, state)
    weight = weakref.ref(state["model"].weight)
    del state, train
    gc.collect()
    assert weight() is None and ckpt.steps() == [1]


def test_a_grad_scaler_is_no_finding(path):
    def build():
        model, scaler = torch.nn.Linear(8, 1), torch.amp.GradScaler("cpu", growth_interval=2)
        opt = torch.optim.AdamW(model.parameters(), fused=True)

        def train(state, step):
            opt.zero_grad()
            scaler.scale(model(torch.randn(4, 8)).square().mean()).backward()
            scaler.step(opt), scaler.update()
            return scaler.get_scale(), model.weight.detach().clone()

        return {"model": model, "opt": opt, "scaler": scaler}, train

    assert_resumes(path, build)


@pytest.mark.parametrize("make", [bytearray, lambda items: array.array("q", items)])
def test_the_standard_librarys_arrays_are_saved_when_they_change_in_place(path, make):
    for expected in ([0, 0], [1, 0, 7], [2, 0, 7, 7]):
        model = nn.Linear(1, 1)
        seen = model.seen = make([0, 0])
        with midrun.Checkpointer(path) as ckpt:
            _, step = ckpt.resume(model)
            assert model.seen is seen and list(seen) == expected
            seen[0] += 1
            seen.append(7)
            ckpt.save(step + 1, model)
