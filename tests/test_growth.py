"""States whose structure changes in training, and everyday values. Another model must still be refused."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import uuid
import zoneinfo
from argparse import Namespace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import packaging.version
import pytest
import torch
from exactness import assert_resumes, start, torch_run
from flax import nnx
from omegaconf import OmegaConf
from support import assert_same, read_manifest, through, write_manifest
from torch import nn, optim

import midrun

Transition = collections.namedtuple("Transition", "observation reward")


class Phase(enum.Enum):
    WARM, COLD = 1, 2


@dataclasses.dataclass(frozen=True)
class Episode:
    phase: Phase
    frames: np.ndarray


class Holder:
    def __init__(self, it):
        self.it = it

    def state_dict(self):
        return {"it": self.it}

    def load_state_dict(self, state):
        self.it = state["it"]


def grown(container, item):
    container.append(item)
    return container


def with_attribute(record, step):
    setattr(record, f"a{step}", np.ones(step))
    return record


# What it starts as, and what each step makes of it.
GROWTH = {
    "a deque of named tuples": (
        lambda: collections.deque(maxlen=3),
        lambda it, n: grown(it, Transition(torch.rand(2), n)),
    ),
    "a list of dataclasses": (list, lambda it, n: grown(it, Episode(Phase.COLD, np.ones(n)))),
    "a list that is not empty": (lambda: [np.zeros(1)], lambda it, n: grown(it, np.ones(n))),
    "a list of numbers": (lambda: [0.0], lambda it, n: grown(it, torch.rand(2))),
    "a list that shrinks": (lambda: [np.ones(n) for n in range(1, 9)], lambda it, n: it[1:]),
    "a table": (lambda: {"a": np.zeros(1)}, lambda it, n: it | {(n, "x"): {"when": datetime.date(2026, 1, n)}}),
    "a table that loses keys": (
        lambda: {n: np.ones(2) for n in range(9)},
        lambda it, n: {k: v for k, v in it.items() if k != n},
    ),
    "deques in a table": (dict, lambda it, n: it | {n: collections.deque([np.ones(n)], n)}),
    "a namespace": (Namespace, with_attribute),
    "None, then an array": (lambda: None, lambda it, n: np.ones(2) if it is None else it + 1),
    "an array, then None": (lambda: np.ones(2), lambda it, n: np.ones(n) if n % 2 == 0 else None),
    "a number, then a vector": (lambda: 0.0, lambda it, n: it + torch.rand(3)),
    "a tensor that gets longer": (lambda: torch.zeros(1), lambda it, n: torch.cat([it, torch.rand(1)])),
    "another dtype": (lambda: jnp.zeros(2, int), lambda it, n: it + 0.5),
    "Optax's state, made late": (lambda: None, lambda it, n: optax.adam(1).init(jnp.ones(n))),
    "a sparse tensor": (lambda: None, lambda it, n: torch.eye(n).to_sparse_csr()),
}


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("owned", [False, True])
@pytest.mark.parametrize("name", GROWTH)
def test_it_resumes(path, name, owned):
    first, change = GROWTH[name]

    def train(state, step):
        holder = vars(state["holder"]) if owned else state
        before = repr(holder["it"])
        holder["it"] = change(holder["it"], step)
        return step, before

    assert_resumes(path, lambda: ({"holder": Holder(first())} if owned else {"it": first()}, train))


def test_an_empty_container_takes_what_was_saved_in_any_load(path):
    saved = {
        "list": [Transition(np.ones(2), 1.0)],
        "dict": {"a": np.ones(2)},
        "none": np.ones(2),
        "rows": np.ones((2, 3)),
    }
    target = {"list": (listed := []), "dict": {}, "none": None, "rows": np.ones((0, 3))}
    assert_same(through(path, saved, target), saved)
    assert len(listed) == 1


def test_a_class_that_is_gone(path):
    midrun.save(path, {"tuples": [Transition(np.ones(1), 2.0)], "records": [Episode(Phase.WARM, np.ones(1))]})
    manifest = read_manifest(path)
    for key in ("tuples", "records"):
        manifest["tree"]["items"][key]["items"]["0"]["of"] += "Gone"
    write_manifest(path, manifest)
    assert midrun.load(path, {"tuples": []})["tuples"][0].reward == 2
    with pytest.raises(midrun.StateMismatch, match=r"EpisodeGone.*\n.*define its class"):
        midrun.load(path, {"records": []})


@pytest.mark.parametrize("label", ["record:subprocess:Popen", "helper:test_growth:Holder", "enum:os:_wrap_close", "x"])
def test_a_label_makes_nothing_outside_its_family(path, label):
    midrun.save(path, [Episode(Phase.WARM, np.ones(1))])
    manifest = read_manifest(path)
    manifest["tree"]["items"]["0"]["of"] = label
    write_manifest(path, manifest)
    with pytest.raises(midrun.StateMismatch, match="saved from an object"):
        midrun.load(path, [])


class Normalizer(nn.Linear):
    def __init__(self, kind):
        super().__init__(8, 8)
        if kind != "registered in forward":
            self.register_buffer("mean", {"None": None, "empty": torch.empty(0), "a number": torch.zeros(())}[kind])

    def forward(self, x):
        known = getattr(self, "mean", None) is not None and self.mean.shape == (8,)
        self.register_buffer("mean", x.mean(0) + (self.mean if known else 0))
        return super().forward(x - self.mean)


@pytest.mark.parametrize("kind", ["None", "empty", "a number", "registered in forward"])
def test_a_buffer_that_takes_its_shape_in_forward(path, kind):
    assert_resumes(path, lambda: torch_run(nn.Sequential(Normalizer(kind))))


@pytest.mark.parametrize("kind", ["None", "empty"])
def test_such_a_buffer_in_a_load(path, kind):
    (model := Normalizer(kind))(torch.randn(3, 8))
    assert_same(through(path, model, Normalizer(kind)).mean, model.mean)


@pytest.mark.parametrize(
    ("began", "now"),
    [
        (lambda: nn.Linear(8, 8), lambda: nn.Linear(8, 9)),
        (lambda: nn.Linear(8, 8), lambda: nn.Linear(8, 8, bias=False)),
        (lambda: nn.BatchNorm1d(8, affine=False), lambda: nn.BatchNorm1d(1, affine=False)),
        (lambda: nn.BatchNorm1d(8), lambda: nn.BatchNorm1d(8, track_running_stats=False)),
        (lambda: {"a": np.ones(2), "b": np.ones(2)}, lambda: {"a": np.ones(2)}),
        (lambda: [np.ones(2)] * 3, lambda: [np.ones(2)] * 2),
        (lambda: nnx.Linear(2, 2, rngs=nnx.Rngs(0)), lambda: nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))),
    ],
)
def test_another_model_is_refused(path, began, now):
    start(path, lambda: ({"model": began(), "log": []}, lambda state, _: state["log"].append(np.ones(1))), 1)
    for load in (midrun.Checkpointer(path).resume, lambda state: midrun.load(path, state)):
        with pytest.raises(midrun.StateMismatch, match="model"):
            load({"model": now(), "log": []})


def test_what_grew_does_not_fit_another_start(path):
    start(path, lambda: ({"x": np.ones(2)}, lambda state, _: state.update(x=np.ones(5))), 1)
    with pytest.raises(midrun.StateMismatch, match=r"saved float64\[5\], target float64\[3\]"):
        midrun.Checkpointer(path).resume({"x": np.ones(3)})


CANNOT = {
    "ema": lambda state: state.update(ema=nn.Linear(2, 2)),
    "meters/0": lambda state: state["meters"].append(Holder(1)),
    "model/1.weight": lambda state: state["model"].append(nn.Linear(2, 2, bias=False)),
    "opt": lambda state: state.update(opt=optim.SGD(state["model"].parameters())),
    "sched": lambda state: state.update(sched=optim.lr_scheduler.ExponentialLR(state["opt"], 0.5)),
    "kept": lambda state: state.pop("kept"),
}


@pytest.mark.parametrize("name", CANNOT)
def test_what_a_restart_would_lack_is_refused_at_the_first_save(path, name):
    def build():
        state, _ = torch_run(nn.Sequential(nn.Linear(2, 2)), ema=None, meters=[], kept=Holder(1))
        return state | {"sched": optim.lr_scheduler.StepLR(state["opt"], 1)}, lambda state, _: CANNOT[name](state)

    with pytest.raises(midrun.UnsupportedState, match=rf"(?s)restart could not resume.*  {name} .*scratch="):
        start(path, build, 1)
    assert not path.exists()
    assert list(start(path, build, 1, scratch=name)) == [1]


class Outer(optim.Optimizer):
    """Its own state_dict knows nothing of the inner one."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})
        self.base = optim.RMSprop(self.param_groups)
        self.base.param_groups = self.param_groups

    def add_param_group(self, group):
        super().add_param_group(getattr(getattr(self, "base", None), "defaults", {}) | group)

    def step(self):
        self.param_groups[0]["lr"] *= 0.9
        self.base.step()


class Reloading(Outer):
    def load_state_dict(self, state):
        super().load_state_dict(state)


@pytest.mark.parametrize("kind", [optim.Adam, Outer, Reloading])
@pytest.mark.parametrize("how", ["a group", "to a group"])
def test_parameters_that_join_an_optimizer(path, kind, how):
    def build():
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        opt = kind(model[1].parameters())

        def before(step):
            if step == 2 and how == "a group":
                opt.add_param_group({"params": model[0].parameters(), "lr": 0.1})
            elif step == 2:
                opt.param_groups[0]["params"] += model[0].parameters()

        return torch_run(model, opt, before=before)

    assert_resumes(path, build)


def test_a_group_that_the_script_dropped_is_refused(path):
    def build(count):
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        return torch_run(model, optim.Adam([{"params": layer.parameters()} for layer in model[:count]]))

    start(path, lambda: build(2), 1)
    with pytest.raises(midrun.StateMismatch, match="saved 2 parameter groups, target 1"):
        start(path, lambda: build(1), 2)


class Preconditioner:
    def __init__(self, weight):
        self.weight, self.rng, self.sums = weight, np.random.default_rng(0), [torch.zeros_like(weight)]

    def state_dict(self): ...
    def load_state_dict(self, state): ...


class Preconditioned(optim.Optimizer):
    def __init__(self, parameters, make=Preconditioner):
        super().__init__(parameters, {})
        self.make = make

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            helper = self.state[weight].setdefault("helper", self.make(weight))
            helper.weight -= helper.sums[0].add_(weight.grad) * 0.1 * helper.rng.random()


def test_an_object_in_an_optimizers_state(path):
    assert_resumes(path, lambda: torch_run(model := nn.Linear(8, 8), Preconditioned(model.parameters())))


def test_another_packages_object_there_is_refused(path):
    opt = optim.SGD([weight := nn.Parameter(torch.ones(1))])
    opt.state[weight]["helper"] = Preconditioner(weight)
    with pytest.raises(midrun.UnsupportedState, match="helper.*a new optimizer would lack.*midrun.register"):
        midrun.save(path, opt)


def test_a_quantized_weight_and_a_sparse_buffer(path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def build(seed):
        torch.manual_seed(seed)
        quantize_(model := nn.Sequential(nn.Linear(32, 4)), Int8WeightOnlyConfig())
        model.register_buffer("graph", torch.rand(3, 3).round().to_sparse())
        return model

    x, restored = torch.randn(32), through(path, build(0), build(1))
    assert_same([restored(x), restored.graph.to_dense()], [build(0)(x), build(0).graph.to_dense()])


def test_options_that_a_newer_version_added(path):
    def build():
        opt = optim.AdamW([nn.Parameter(torch.ones(2))])
        return {"opt": opt, "sched": optim.lr_scheduler.StepLR(opt, 3)}

    old = build()
    del old["opt"].param_groups[0]["decoupled_weight_decay"], old["sched"]._is_initial
    old["sched"].verbose, old["sched"].last_epoch = False, 7
    new = through(path, old, build())
    assert new["opt"].param_groups[0]["decoupled_weight_decay"] and new["sched"].last_epoch == 7
    with pytest.raises(midrun.StateMismatch, match="amsgrad +not in the checkpoint"):
        through(path, optim.RAdam([nn.Parameter(torch.ones(2))]), optim.Adam([nn.Parameter(torch.ones(2))]))


def everyday(n):
    paris = zoneinfo.ZoneInfo("Europe/Paris")
    return [
        *(datetime.datetime(2026, 10, 25, 2, n, tzinfo=paris, fold=1), datetime.datetime(2026, 1, n, microsecond=n)),
        *(datetime.date(2026, 1, n), datetime.time(n), datetime.timedelta(n, 1, 2), Path(f"runs/{n}"), Phase(n)),
        *(decimal.Decimal(n) / 3, fractions.Fraction(n, 3), uuid.UUID(int=n), range(n), slice(n, None)),
        *(np.dtype(f"f{4 * n}"), torch.Size([n]), [torch.float32, torch.int8][n - 1], OmegaConf.create({"a": [n]})),
    ]


@pytest.mark.parametrize("target", [lambda: everyday(2), list])
def test_everyday_values(path, target):
    assert repr(through(path, everyday(1), target())) == repr(everyday(1))
    assert midrun.load(path)[0] == everyday(1)[0]


def test_version_strings(path):
    saved = {"torch": torch.__version__, "other": packaging.version.Version("1.2")}
    restored = through(path, saved, {"torch": type(torch.__version__)("0"), "other": packaging.version.Version("0")})
    assert restored == saved and restored["torch"] > (1, 0)
    assert midrun.load(path, {"torch": ""}) == {"torch": str(torch.__version__)}


@dataclasses.dataclass
class Schema:
    rate: float = 0.1
    twice: str = "${rate}"
    phase: Phase = Phase.WARM
    extra: dict = dataclasses.field(default_factory=dict)


def test_a_config_is_filled_in_place_and_keeps_its_schema(path):
    target = OmegaConf.structured(Schema(extra={"old": 1}))
    OmegaConf.set_readonly(target, True)
    through(path, {"cfg": OmegaConf.structured(Schema(0.5, phase=Phase.COLD, extra={"new": [1]}))}, {"cfg": target})
    assert OmegaConf.to_object(target) == Schema(0.5, "0.5", Phase.COLD, {"new": [1]})
    assert OmegaConf.is_interpolation(target, "twice") and OmegaConf.is_readonly(target)


def mesh(*shape):
    return jax.make_mesh(shape, ("d", "m"), axis_types=(jax.sharding.AxisType.Auto,) * 2)


@pytest.mark.parametrize("sharded", ["a weight", "only the data"])
def test_the_shardings_that_jit_chose(path, sharded):
    on = lambda *spec: jax.NamedSharding(mesh(2, 4), jax.P(*spec))  # noqa: E731

    @jax.jit
    def update(params, x):
        grads = jax.grad(lambda p: ((jnp.tanh(x @ p["a"]) * p["scale"] @ p["b"] - x) ** 2).mean())(params)
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)

    def train(state, step):
        before = {name: str(getattr(each.sharding, "spec", None)) for name, each in state.items()}
        state.update(update(state, jax.device_put(np.random.randn(8, 8), on("d", "m"))))
        return before, {name: np.array(each) for name, each in state.items()}

    def build():
        a = jax.device_put(np.random.randn(8, 8), on(None, "m") if sharded == "a weight" else None)
        return {"a": a, "b": jnp.asarray(np.random.randn(8, 8)), "scale": jnp.ones(8)}, train

    assert_resumes(path, build)
    other = jax.NamedSharding(mesh(4, 2), jax.P("d"))
    target = {name: jax.device_put(each, other) for name, each in build()[0].items()}
    assert {each.sharding for each in midrun.Checkpointer(path).resume(target)[0].values()} == {other}


def test_a_further_name_for_a_weight(path):
    def build():
        state, train = torch_run(model := nn.Linear(8, 8), best=None)
        return state, lambda state, step: (state.update(best=state["best"] or model.state_dict()), train(state, step))[
            1
        ]

    assert_resumes(path, build)
