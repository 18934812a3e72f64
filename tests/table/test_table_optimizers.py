"""Other people's optimizers and schedulers."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import pytorch_optimizer as extra
import schedulefree
import torch
import torchao.optim
import transformers
from exactness import assert_resumes, rows, weights
from torch import nn, optim
from torch.optim import lr_scheduler as lr

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore::UserWarning", "error:midrun")]


def network(width=8):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))


def run(make, *, width=8, second_order=False, schedule=None, sparse=False):
    model = nn.Embedding(9, 4, sparse=True) if sparse else network(width)
    opt = make(model)
    state = {"model": model, "opt": opt} | ({"sched": schedule(opt)} if schedule else {})
    if hasattr(opt, "train"):
        opt.train()

    def train(state, step):
        x = torch.randint(9, (5,)) if sparse else torch.randn(4, width)

        def closure():
            model.zero_grad()
            with torch.enable_grad():
                loss = (model(x) - 1).square().mean()
                loss.backward(create_graph=second_order)
            return loss

        loss = closure()
        opt.step(closure) if "closure" in inspect.signature(opt.step).parameters else opt.step()
        if schedule:
            state["sched"].step(*[step % 3] * isinstance(state["sched"], lr.ReduceLROnPlateau))
        return loss.item(), weights(model)

    return state, train


def matrices(model):
    return [each for each in model.parameters() if each.ndim == 2]


def usual(kind, *arguments, **options):
    return lambda model: kind(model.parameters(), *arguments, **options)


def grouped(kind, **options):
    return lambda model: kind([{"params": matrices(model), **options}])


def of_pytorch_optimizer(name):
    kind = extra.load_optimizer(name)
    parameters = inspect.signature(kind.__init__).parameters
    options = {"num_iterations": 10} if "num_iterations" in parameters else {}
    options |= {"num_data": 10} if "num_data" in parameters else {}
    if name == "spectralsphere":
        return {"make": grouped(kind)}
    if "muon" in name or name in ("adago",):
        return {"make": grouped(kind, use_muon=True)}
    make = (lambda model: kind(model, **options)) if "model" in parameters else usual(kind, **options)
    return {"make": make, "second_order": name in ("adahessian", "sophiah")}


# These have no `step`, or need a process group.
UNUSUAL = {"lomo", "adalomo", "demo", "distributedmuon"}
TORCH = [kind for kind in vars(optim).values() if isinstance(kind, type) and issubclass(kind, optim.Optimizer)]
OPTIMIZERS = {
    **{f"torch {kind.__name__}": {"make": usual(kind)} for kind in TORCH if kind is not optim.Optimizer},
    **({"torch Muon": {"make": grouped(optim.Muon)}} if hasattr(optim, "Muon") else {}),  # from torch 2.9 on
    "torch SparseAdam": {"make": usual(optim.SparseAdam), "sparse": True},
    "torch Adagrad, sparse": {"make": usual(optim.Adagrad), "sparse": True},
    "torch SGD, sparse momentum": {"make": usual(optim.SGD, 0.1, 0.9), "sparse": True},
    **{
        f"torchao {name}": {"make": usual(getattr(torchao.optim, name)), "width": 64}
        for name in ("Adam4bit", "Adam8bit", "AdamFp8", "AdamW4bit", "AdamW8bit", "AdamWFp8", "_AdamW")
    },
    **{
        f"schedulefree {name}": {"make": usual(kind, lr=0.01)}
        for name, kind in vars(schedulefree).items()
        if name[0].isupper() and "Wrapper" not in name
    },
    "schedulefree wrapper": {
        "make": lambda model: schedulefree.ScheduleFreeWrapper(optim.SGD(model.parameters(), 0.1, 0.5))
    },
    "transformers Adafactor": {"make": usual(transformers.Adafactor)},
    **{f"extra {name}": of_pytorch_optimizer(name) for name in extra.get_supported_optimizers() if name not in UNUSUAL},
    "extra GaLore, projected": {
        "make": grouped(extra.GaLore, rank=2, update_proj_gap=3, scale=1.0, projection_type="std")
    },
    "extra Lookahead": {"make": lambda model: extra.Lookahead(optim.Adam(model.parameters()), k=3)},
    "extra OrthoGrad": {"make": lambda model: extra.OrthoGrad(optim.Adam(model.parameters()))},
    "extra TRAC": {"make": lambda model: extra.TRAC(optim.Adam(model.parameters()))},
    "extra ScheduleFreeWrapper": {"make": lambda model: extra.ScheduleFreeWrapper(optim.RMSprop(model.parameters()))},
    **{
        f"extra {name}": {"make": usual(getattr(extra, name), optim.Adam)} for name in ("SAM", "LookSAM", "FriendlySAM")
    },
}
# What midrun warns of, since it cannot know that these are computed again.
CACHES = {"extra sara": "opt/_mask_indices"}
QUICK = ["torch LBFGS", "torch SparseAdam", "torch SGD, sparse momentum", "torchao AdamW4bit", "torchao AdamW8bit"]
QUICK += ["schedulefree AdamWScheduleFree", "schedulefree wrapper", "transformers Adafactor"]
QUICK += [
    f"extra {name}" for name in ("scalableshampoo", "soap", "ranger21", "prodigy", "kron", "splus", "spam", "adashift")
]
QUICK += [f"extra {name}" for name in ("GaLore, projected", "Lookahead", "TRAC", "SAM", "magma")]


@pytest.mark.parametrize("name", rows(OPTIMIZERS, QUICK))
def test_torch_optimizer(path, name):
    with torch.compiler.set_stance("force_eager"):
        assert_resumes(path, lambda: run(**OPTIMIZERS[name]), scratch=CACHES.get(name, ()))


SCHEDULERS = {
    "LambdaLR": lambda o: lr.LambdaLR(o, lambda n: 1 / (n + 1)),
    "MultiplicativeLR": lambda o: lr.MultiplicativeLR(o, lambda n: 0.9),
    "StepLR": lambda o: lr.StepLR(o, 2),
    "MultiStepLR": lambda o: lr.MultiStepLR(o, [2, 5]),
    "ConstantLR": lr.ConstantLR,
    "LinearLR": lr.LinearLR,
    "ExponentialLR": lambda o: lr.ExponentialLR(o, 0.9),
    "PolynomialLR": lambda o: lr.PolynomialLR(o, 9),
    "CosineAnnealingLR": lambda o: lr.CosineAnnealingLR(o, 10),
    "CosineAnnealingWarmRestarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 2, 2),
    "OneCycleLR": lambda o: lr.OneCycleLR(o, 0.1, total_steps=10),
    "CyclicLR": lambda o: lr.CyclicLR(o, 0.01, 0.1, 2),
    "ReduceLROnPlateau": lambda o: lr.ReduceLROnPlateau(o, patience=1),
    "SequentialLR": lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.MultiStepLR(o, [1])], [4]),
    "ChainedScheduler": lambda o: lr.ChainedScheduler([lr.ConstantLR(o), lr.ExponentialLR(o, 0.9)]),
    "SWALR": lambda o: optim.swa_utils.SWALR(o, 0.1),
    "transformers cosine": lambda o: transformers.get_cosine_schedule_with_warmup(o, 2, 10),
    "extra restarts": lambda o: extra.CosineAnnealingWarmupRestarts(o, 4, warmup_steps=1),
    "extra REX": lambda o: extra.REXScheduler(o, 10, 0.1),
}


def test_every_scheduler_of_torchs_is_in_the_table():
    assert set(lr.__all__) - {"LRScheduler"} <= set(SCHEDULERS)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_scheduler(path, name):
    assert_resumes(path, lambda: run(usual(optim.AdamW), schedule=SCHEDULERS[name]))


SIMPLE = "adabelief adadelta adafactor adagrad adam adamw adamax adan amsgrad lamb lars lion nadamw novograd radam"
OPTAX = {
    **{
        name: lambda name=name: getattr(optax, name)(0.01)
        for name in (*SIMPLE.split(), "rmsprop", "rprop", "sm3", "yogi")
    },
    "noisy_sgd": lambda: optax.noisy_sgd(0.01, key=jax.random.key(0)),
    "muon": lambda: optax.contrib.muon(0.01),
    "prodigy": optax.contrib.prodigy,
    "schedule_free": optax.contrib.schedule_free_adamw,
    "MultiSteps": lambda: optax.MultiSteps(optax.adam(0.01), 2),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(optax.cosine_decay_schedule(0.1, 9)),
    "multi_transform": lambda: optax.multi_transform({0: optax.adam(0.1), 1: optax.set_to_zero()}, {"w": 0, "b": 1}),
    "apply_if_finite": lambda: optax.apply_if_finite(optax.chain(optax.ema(0.9), optax.sgd(0.1, 0.9)), 3),
}


@pytest.mark.parametrize("name", rows(OPTAX, ["noisy_sgd", "MultiSteps", "inject_hyperparams", "multi_transform"]))
def test_optax(path, name):
    tx = OPTAX[name]()

    @jax.jit
    def update(params, opt, x):
        grads = jax.grad(lambda p: jnp.square(jnp.tanh(x @ p["w"] + p["b"]) - 0.5).mean())(params)
        updates, opt = tx.update(grads, opt, params)
        return optax.apply_updates(params, updates), opt

    def train(state, step):
        state["params"], state["opt"] = update(state["params"], state["opt"], np.random.randn(4, 8))
        return jax.tree.map(np.array, state["params"])

    def build():
        params = {"w": jnp.asarray(np.random.randn(8, 8)), "b": jnp.zeros(8)}
        return {"params": params, "opt": tx.init(params)}, train

    assert_resumes(path, build)
