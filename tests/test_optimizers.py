"""torch optimizers, gradients, schedulers and the loss scaler."""

import copy
import re
import warnings

import pytest
import torch
from support import assert_same, python, through
from torch import nn, optim
from torch.optim import lr_scheduler as lr

import midrun

X = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))


def build(make=optim.Adam, seed=0, order=list):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Tanh(), nn.Linear(3, 3, bias=False))
    return {"model": model, "opt": make(order(list(model.parameters())))}


def backward(state):
    loss = state["model"](X.to(state["model"][0].weight.dtype)).square().mean()
    loss.backward()
    return loss


def train(state, steps=3):
    for _ in range(steps):
        state["opt"].step(lambda: (state["opt"].zero_grad(), backward(state))[1])
        state["opt"].zero_grad()
        if "sched" in state:
            state["sched"].step(*[1.0] * isinstance(state["sched"], lr.ReduceLROnPlateau))
    return state


def assert_same_training(a, b):
    assert_same(a["model"].state_dict(), b["model"].state_dict())
    for p, q in zip(a["model"].parameters(), b["model"].parameters(), strict=True):
        assert_same(a["opt"].state.get(p), b["opt"].state.get(q))
        assert_same(p.grad, q.grad)


OPTIMIZERS = {
    name: kind
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and name not in ("Optimizer", "SparseAdam")
} | {
    "momentum": lambda p: optim.SGD(p, 0.1, momentum=0.9),
    "fused": lambda p: optim.AdamW(p, fused=True),
    "tensor lr": lambda p: optim.Adam(p, lr=torch.tensor(0.01), amsgrad=True),
}


@pytest.mark.parametrize("steps_in_target", [0, 5])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_continues(path, name, steps_in_target):
    state = train(build(OPTIMIZERS[name]))
    restored = through(path, state, train(build(OPTIMIZERS[name], seed=1), steps_in_target))
    assert_same_training(restored, state)
    assert_same_training(train(restored), train(state))


def test_stored_names(path):
    state = train(build(lambda p: optim.SGD(p, momentum=0.9)))
    state["model"][0].weight.grad = torch.ones(3, 3)
    midrun.save(path, {"opt": state["opt"], "model": state["model"]})
    settings = ["lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize", "foreach", "differentiable"]
    assert list(midrun.open(path)) == [
        *[f"opt/param_groups/0/{name}" for name in (*settings, "fused", "params")],
        *["opt/state/model/0.weight/momentum_buffer", "opt/state/model/2.weight/momentum_buffer"],
        *["opt/grads/model/0.weight", "model/0.weight", "model/2.weight"],
    ]


def test_saving_before_the_first_step_changes_nothing(path):
    state, untouched = build(), build()
    backward(state), backward(untouched)
    restored = through(path, state, train(build(seed=1)))
    assert not state["opt"].state and not restored["opt"].state
    assert_same_training(state, untouched)
    assert_same_training(restored, untouched)


def test_a_parameter_without_a_gradient_still_has_no_slots(path):
    state = build()
    state["model"][0].requires_grad_(False)
    restored = through(path, train(state), build(seed=1))
    assert list(restored["opt"].state) == [restored["model"][2].weight]


def test_parameters_in_another_order_get_their_own_moments(path):
    state = train(build())
    restored = through(path, state, build(seed=1, order=lambda parameters: parameters[::-1]))
    assert_same_training(train(restored), train(state))


def test_a_save_between_micro_batches(path):
    state = train(build())
    backward(state)
    restored = through(path, state, build(seed=1))
    for each in (state, restored):
        backward(each)
        each["opt"].step()
    assert_same_training(restored, state)


def test_an_absent_gradient_restores_as_none(path):
    target = build(seed=1)
    backward(target)
    assert [p.grad for p in through(path, train(build()), target)["model"].parameters()] == [None, None]


@pytest.mark.processes
def test_large_gradients_are_mentioned_once(path):
    """In a process of its own, since it is once in each."""
    code = """
        import sys, warnings, midrun, torch
        weight = torch.zeros(17 << 20, requires_grad=True)
        weight.grad = torch.zeros_like(weight)
        optimizer = torch.optim.SGD([weight])
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(2):
                midrun.save(sys.argv[1], optimizer, overwrite=True)
        [warning] = caught
        assert warning.category is UserWarning and warning.filename == sys._getframe().f_code.co_filename
        print(warning.message)
    """
    assert re.search("68 MiB of gradients.*zero_grad", python(code, path).stdout)


def test_a_meta_model_listed_after_its_optimizer(path):
    state = train(build())
    backward(state)
    with torch.device("meta"):
        target = build()
    restored = through(path, state, {"opt": target["opt"], "model": target["model"]})
    assert_same_training(restored, state)
    assert_same_training(train(restored), train(state))


def test_slots_take_the_layout_of_their_parameter(path):
    def make():
        model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        return {"model": model, "opt": optim.Adam(model.parameters(), fused=True)}

    state = make()
    state["model"](torch.ones(1, 3, 4, 4)).sum().backward()
    state["opt"].step()
    restored = through(path, state, make())
    weight = restored["model"].weight
    assert restored["opt"].state[weight]["exp_avg"].stride() == weight.grad.stride() == weight.stride()


class MasterWeights(optim.Optimizer):
    """Keeps float32 slots for bfloat16 parameters, which torch's `load_state_dict` would round."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self, closure):
        closure()
        self.state["calls"] = self.state.get("calls", 0) + 1
        for p in self.param_groups[0]["params"]:
            self.state[p].setdefault("master", p.detach().float()).sub_(p.grad.float(), alpha=0.1)
            self.state[p]["note"] = "text"
            p.data.copy_(self.state[p]["master"])


class Hooked(MasterWeights):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.loaded = True


@pytest.mark.parametrize("kind", [MasterWeights, Hooked])
def test_slots_keep_their_own_dtype(path, kind):
    state, target = build(kind), build(kind, seed=1)
    state["model"].bfloat16(), target["model"].bfloat16()
    through(path, train(state), target)
    assert_same_training(target, state)
    assert target["opt"].state["calls"] == 3 and hasattr(target["opt"], "loaded") == (kind is Hooked)


def test_cast_converts_slots_with_their_parameter(path):
    target = build(seed=1)
    target["model"].bfloat16()
    slots = through(path, train(build()), target, cast=True)["opt"].state[target["model"][0].weight]
    assert (slots["exp_avg"].dtype, slots["step"].dtype) == (torch.bfloat16, torch.float32)


def test_an_optimizer_alone(path):
    state, target = train(build()), build(seed=1)
    through(path, {"opt": state["opt"]}, {"opt": target["opt"]})
    assert_same(target["opt"].state_dict(), state["opt"].state_dict())
    with pytest.raises(midrun.StateMismatch, match=r"saved for a parameter float32\[3, 3\], target float32\[2\]"):
        midrun.load(path, {"opt": optim.Adam([nn.Parameter(torch.ones(2)) for _ in range(2)])})


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda: build(optim.SGD), "momentum +not in the checkpoint"),
        (lambda: build(order=lambda p: [{"params": [q]} for q in p]), "saved 1 parameter groups, target 2"),
        (lambda: build(order=lambda p: p[:1]), r"state/model/2\.weight +the target optimizer has no such parameter"),
        (lambda: {"opt": build()["opt"]}, "list the module there"),
    ],
)
def test_another_optimizer_does_not_fit(path, target, message):
    with pytest.raises(midrun.StateMismatch, match=message):
        through(path, train(build()), target())


def test_a_new_layer_is_allowed_by_its_own_name(path):
    state, target = train(build()), build(seed=1)
    target["model"].append(nn.Linear(3, 3))
    target["opt"] = optim.Adam(target["model"].parameters())
    through(path, state, target, allow_missing="model/3.*")
    assert len(target["opt"].state) == 2
    assert_same_training(through(path, target, build(seed=2), allow_unused="model/3.*"), state)


SCHEDULERS = {
    "step": lambda o: lr.StepLR(o, 2),
    "multi-step": lambda o: lr.MultiStepLR(o, [2, 5]),
    "lambda": lambda o: lr.LambdaLR(o, lambda n: 1 / (n + 1)),
    "cosine": lambda o: lr.CosineAnnealingLR(o, 10),
    "restarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 2, 2),
    "one cycle": lambda o: lr.OneCycleLR(o, 0.1, total_steps=10),
    "cyclic": lambda o: lr.CyclicLR(o, 0.01, 0.1, 2),
    "plateau": lambda o: lr.ReduceLROnPlateau(o, patience=2),
    "sequential": lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.MultiStepLR(o, [1])], [4]),
    "chained": lambda o: lr.ChainedScheduler([lr.ConstantLR(o), lr.ExponentialLR(o, 0.9)]),
    "swa": lambda o: optim.swa_utils.SWALR(o, 0.1),
}


@pytest.mark.parametrize("scheduler_first", [False, True])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_scheduler_continues(path, name, scheduler_first):
    state, target = build(), build(seed=1)
    for each in (state, target):
        each["sched"] = SCHEDULERS[name](each["opt"])
    restored = through(path, train(state), dict(reversed(target.items())) if scheduler_first else target)
    assert restored["opt"].param_groups[0]["lr"] == state["opt"].param_groups[0]["lr"]
    assert_same(restored["sched"].state_dict(), state["sched"].state_dict())
    assert_same_training(train(restored, 5), train(state, 5))


def test_another_scheduler_does_not_fit(path):
    with pytest.raises(midrun.StateMismatch, match="step_size +not in the target"):
        through(path, lr.StepLR(build()["opt"], 2), lr.ExponentialLR(build()["opt"], 0.5))


def test_grad_scaler(path):
    def advance(state, scaler):
        scaler.scale(state["model"](X).sum()).backward()
        scaler.step(state["opt"])
        scaler.update()
        return scaler.get_scale()

    state, scaler = build(), torch.amp.GradScaler("cpu", growth_interval=2)
    for _ in range(3):
        advance(state, scaler)
    restored = through(path, scaler, torch.amp.GradScaler("cpu"))
    assert advance(build(), restored) == advance(state, scaler) == 2**18
    with pytest.raises(midrun.StateMismatch, match="scale +not in the target"):
        midrun.load(path, torch.amp.GradScaler("cpu", enabled=False))


class Trainer:
    """Shows plain `state_dict`s of its parts, as much existing code does."""

    def __init__(self, seed):
        self.parts = build(seed=seed)

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


def test_an_object_that_nests_state_dicts(path):
    trainer = Trainer(0)
    train(trainer.parts)
    assert_same_training(train(through(path, trainer, Trainer(1)).parts), train(trainer.parts))


def test_a_scheduler_stepped_once_an_epoch_stopped_at_every_position(tmp_path):
    class Stop(Exception):
        pass

    def run(folder, stop_at=None):
        """Saves in the loop, and after the scheduler's step; stops after the save with this number."""
        state = build(seed=0 if not folder.exists() else 1)
        model, opt = state.values()
        loader = midrun.resumable(torch.utils.data.DataLoader(X, batch_size=3, shuffle=True))
        state |= {"sched": lr.ExponentialLR(opt, 0.5), "data": loader}
        saves = iter(range(100))
        with midrun.Checkpointer(folder, keep=1) as ckpt:

            def save(**options):
                ckpt.save(step, state, **options)
                if next(saves) == stop_at:
                    raise Stop

            state, step = ckpt.resume(state)
            while loader.epoch < 3:
                for batch in loader:
                    nn.functional.dropout(model(batch)).sum().backward()
                    opt.step()
                    opt.zero_grad()
                    step += 1
                    save()
                state["sched"].step()
                save(force=True)
        return step, copy.deepcopy([each.state_dict() for each in state.values()])

    expected = run(tmp_path / "unbroken")
    assert expected[0] == 9 and expected[1][2]["last_epoch"] == 3
    with warnings.catch_warnings(action="error"):
        for stop_at in range(12):
            with pytest.raises(Stop):
                run(tmp_path / str(stop_at), stop_at)
            assert_same(run(tmp_path / str(stop_at)), expected)
