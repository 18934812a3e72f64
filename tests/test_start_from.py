"""Moving a live run in: `resume(start_from=)`, from files that the real tools wrote."""

import copy
import logging
import shutil
import warnings

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from flax import nnx
from support import assert_same, make_run, numbered
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.utils.data import DataLoader

import midrun

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::FutureWarning")


def build(seed=0, kind=torch.optim.AdamW, named=False, head=2):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, head))
    listed = list(model.named_parameters())
    groups = [[each if named else each[1] for each in listed if each[1].dim() == dim] for dim in (2, 1)]
    opt = kind([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.0}], lr=0.1)
    return {"model": model, "opt": opt, "sched": torch.optim.lr_scheduler.MultiStepLR(opt, [2, 5])}


def train(state, start, stop, ckpt=None):
    for step in range(start + 1, stop + 1):
        state["model"](torch.arange(12.0).view(3, 4).mul(step).sin()).square().mean().backward()
        state["opt"].step(), state["sched"].step(), state["opt"].zero_grad()
        if ckpt:
            ckpt.save(step, state)
    return state


def dicts(state):
    return {name: each.state_dict() for name, each in state.items()}


def assert_same_run(a, b):
    assert_same(a["model"].state_dict(), b["model"].state_dict())
    assert_same(a["opt"].state_dict()["state"], b["opt"].state_dict()["state"])
    assert a["sched"].state_dict() == b["sched"].state_dict()


def tutorial(state, path):
    model, opt, sched = dicts(state | {"model": nn.DataParallel(state["model"])}).values()
    ema = {key: value + 1 for key, value in model.items()}
    torch.save({"ema": ema, "model_state_dict": model, "optimizer_state_dict": opt, "s": sched, "iter_num": 3}, path)


def with_dcp(state, path, **options):
    model, opt = get_state_dict(state["model"], state["opt"], options=StateDictOptions(**options))
    rest = {"lr_scheduler": state["sched"].state_dict(), "train_state": {"step": torch.tensor(3)}}
    # torchtitan has the weights at the root.
    dcp.save(
        rest | (model | {"optimizer": opt} if options else {"app": {"model": model, "optim": opt}}), checkpoint_id=path
    )


def with_midrun(state, path):
    with midrun.Checkpointer(path) as ckpt:
        ckpt.save(3, {"net": state["model"], "optimizer": state["opt"], "sched": state["sched"]})


TOOLS = {
    "torch.save": lambda state, path: torch.save(dicts(state) | {"step": 3}, path),
    "torch.save, other names": tutorial,
    "DCP": with_dcp,
    "DCP, flattened": lambda state, path: with_dcp(state, path, flatten_optimizer_state_dict=True),
    "DCP, by position": lambda state, path: dcp.save(dicts(state) | {"step": 3}, checkpoint_id=path),
    "midrun": with_midrun,
}
KINDS = [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adafactor, torch.optim.NAdam]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tool", TOOLS)
def test_a_moved_run_has_the_bits_of_one_that_never_moved(tmp_path, tool, kind):
    TOOLS[tool](train(build(kind=kind), 0, 3), tmp_path / "old")
    for stop, expected in ((5, 3), (8, 5)):
        with midrun.Checkpointer(tmp_path / "run") as ckpt:
            state, step = ckpt.resume(build(stop, kind), start_from=tmp_path / "old")
            assert step == expected
            train(state, step, stop, ckpt)
        shutil.move(tmp_path / "old", tmp_path / f"gone-{stop}") if stop == 5 else None
    assert_same_run(state, train(build(kind=kind), 0, 8))


def start(tmp_path, state, **options):
    with midrun.Checkpointer(tmp_path / "run") as ckpt:
        return ckpt.resume(state, start_from=tmp_path / "old", **options)


def test_one_message_says_what_came_over(tmp_path, caplog):
    tutorial(train(build(), 0, 3), tmp_path / "old")
    with caplog.at_level(logging.INFO, "midrun"):
        start(tmp_path, build())
    [message] = caplog.messages
    assert (
        "at step 3 (from iter_num). Restored: model (from model_state_dict), opt (from optimizer_state_dict)" in message
    )
    assert message.endswith("the global random generators. Not in the state, so left behind: ema.")
    with pytest.warns(UserWarning, match="as the script made them: data, the global") as caught:
        start(tmp_path, build() | {"data": midrun.resumable(DataLoader(range(4)))})
    assert len(caught) == 1


def reordered(state):
    """The same model, whose two layers of one shape are registered the other way round."""
    layers = state["model"]._modules
    layers.update({key: layers.pop(key) for key in "2103"})
    groups = [[p for p in state["model"].named_parameters() if p[1].dim() == dim] for dim in (2, 1)]
    opt = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.0}], lr=0.1)
    return {"model": state["model"], "opt": opt, "sched": torch.optim.lr_scheduler.MultiStepLR(opt, [2, 5])}


@pytest.mark.parametrize("tool", ["torch.save", "DCP"])
def test_names_are_followed_where_the_file_has_them(tmp_path, tool):
    old = train(build(named=tool == "torch.save"), 0, 3)
    TOOLS[tool](old, tmp_path / "old")
    new, _ = start(tmp_path, reordered(build(1)))
    for name, parameter in new["model"].named_parameters():
        assert_same(new["opt"].state[parameter], old["opt"].state[old["model"].get_parameter(name)])


def test_positions_are_checked(tmp_path):
    TOOLS["torch.save"](train(build(), 0, 3), tmp_path / "old")
    model = build(1)["model"]
    matrices, vectors = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
    before = {key: value.clone() for key, value in model.state_dict().items()}
    for groups, problem in [
        ([matrices[::-1], vectors], r"3.weight/exp_avg +saved float32\[4, 4\], for a parameter float32\[2, 4\]"),
        ([matrices + vectors], "saved 2 parameter groups, target 1"),
        ([matrices[1:], vectors], "saved 3 parameters, target 2"),
    ]:
        with pytest.raises(midrun.StateMismatch, match=problem):
            start(tmp_path, {"model": model, "opt": torch.optim.AdamW([{"params": each} for each in groups])})
    assert_same(dict(model.state_dict()), before)
    with pytest.raises(midrun.StateMismatch, match="had this one before model/2."):
        start(tmp_path, reordered(build(1)))


def test_what_is_unclear_is_refused(tmp_path):
    old = dicts(train(build(), 0, 3))
    rest = {"opt": old["opt"], "sched": old["sched"]}
    other = {f"net.{key}": value for key, value in old["model"].items()}
    for saved, problem, options in [
        ({"a": old["model"], "b": old["model"], "step": 3}, "could be the saved a or b", {"rename": {"b": "model"}}),
        (
            {"w": other, "step": 3},
            "like no part of the checkpoint, which has w left",
            {"rename": {"w/net.*": "model/*"}},
        ),
        (
            {"state_dict": old["model"], "model_ema": old["model"], "step": 3},
            "state_dict or model_ema",
            {"rename": {"state_dict": "model"}},
        ),
        (
            {"state_dict": old["model"], "ema": {"model": old["model"]}, "step": 3},
            "state_dict or ema/model",
            {"rename": {"state_dict": "model"}},
        ),
        ({"model": old["model"], "args": {"steps": 99, "step": 9}, "iters": 99}, "which step it is from", {"step": 3}),
        ({"model": old["model"], "epoch": 3}, r"which step it is from \(it has epoch = 3\)", {"step": 3}),
        ({"model": old["model"], "iter": 3, "global_step": 6}, "iter = 3, global_step = 6", {"step": 3}),
    ]:
        torch.save(saved | rest, tmp_path / "old")
        with pytest.raises(midrun.CheckpointError, match=problem):
            start(tmp_path, state := build(1))
        assert_same_run(state, build(1))
        state, step = start(tmp_path, state, **options)
        assert step == 3
        assert_same_run(state, train(build(), 0, 3))
    torch.save({"x": 1}, tmp_path / "old")
    with pytest.raises(midrun.StateMismatch, match="like no part"):
        start(tmp_path, build())


@pytest.mark.parametrize("tool", ["torch.save", "midrun", "safetensors"])
def test_a_fine_tune_with_a_new_head(tmp_path, tool):
    old, saved = train(build(), 0, 3), {"torch.save": "model", "midrun": "net"}.get(tool)
    if saved:
        TOOLS[tool](old, tmp_path / "old")
        options = {"select": saved, "rename": {f"{saved}/3.*": None}}
    else:
        safetensors.torch.save_file(old["model"].state_dict(), tmp_path / "old")
        options = {"select": "**", "rename": {"3.*": None}}
    unbroken = build(1, head=7)
    unbroken["model"][:3].load_state_dict(old["model"][:3].state_dict())
    for stop, expected in ((2, 0), (4, 2)):
        with midrun.Checkpointer(tmp_path / "run") as ckpt:
            state = build(1 + expected, head=7)
            state, step = ckpt.resume(state, start_from=tmp_path / "old", allow_missing="model/3.*", **options)
            assert step == expected
            train(state, step, stop, ckpt)
    assert_same_run(state, train(unbroken, 0, 4))
    with pytest.raises(midrun.StateMismatch, match="apply only to that start"):
        start(tmp_path, build(head=7) | {"new": torch.ones(1)}, allow_missing="new")


def test_derive_at_the_start(tmp_path):
    np.savez(file := tmp_path / "a.npz", kernel=np.arange(6.0).reshape(2, 3))
    options = {"derive": {"w": (np.transpose, "kernel")}}
    state, step = midrun.Checkpointer(tmp_path / "run").resume({"w": np.zeros((3, 2))}, start_from=file, **options)
    assert (state["w"][2, 1], step) == (5, 0)
    with pytest.raises(ValueError, match="Pass start_from="):
        midrun.Checkpointer(tmp_path / "run").resume(state, **options)


def test_a_step_of_another_run_and_going_back_later(tmp_path):
    make_run(tmp_path / "old", [1, 2, 3])
    for asked, expected, then in [(2, 2, [2, 4, 5]), (2, 5, [6]), (4, 4, [7]), (4, 7, [])]:
        with midrun.Checkpointer(tmp_path / "run") as ckpt:
            state, step = ckpt.resume(numbered(0), start_from=tmp_path / "old", step=asked)
            assert state["n"] == step == expected
            for step in then:
                ckpt.save(step, numbered(step), force=True)
    assert ckpt.steps() == [2, 4, 7]


def test_a_midrun_step_brings_the_generators_and_the_data_position(tmp_path):
    def run(folder, stop, **options):
        torch.manual_seed(stop)
        loader = midrun.resumable(DataLoader(range(9), shuffle=True, generator=torch.Generator().manual_seed(1)))
        with midrun.Checkpointer(tmp_path / folder) as ckpt:
            state, done = ckpt.resume({"data": loader}, **options)
            seen = []
            for step, batch in zip(range(done + 1, stop + 1), loader, strict=False):
                seen.append((batch.item(), torch.rand(1).item()))
                ckpt.save(step, state)
        return seen

    assert run("old", 7)[3:6] == run("new", 6, start_from=tmp_path / "old/step-00000003")


def batches(kind):
    source = grain.MapDataset.source(np.arange(64, dtype="float32").reshape(32, 2)).shuffle(seed=1).repeat()
    if kind == "loader":
        sampler = grain.samplers.IndexSampler(32, shuffle=True, seed=1)
        return iter(grain.DataLoader(data_source=grain.sources.RangeDataSource(0, 32, 1), sampler=sampler))
    if kind == "elastic":
        return grain.experimental.ElasticIterator(source, 2, grain.sharding.ShardOptions(0, 1))
    return iter(source.batch(2).to_iter_dataset(grain.ReadOptions(0, 0)))


@pytest.mark.newest
@pytest.mark.parametrize(("version", "kind"), [(0, "stream"), (0, "loader"), (1, "stream"), (1, "elastic")])
def test_an_orbax_run_with_its_grain_position(tmp_path, version, kind):
    tx = optax.adamw(optax.linear_schedule(0.1, 0.0, 9))

    def fresh():
        params = {"w": jnp.ones(2), "layers": {0: jnp.ones(()), 1: jnp.ones(())}}
        return {"params": params, "opt_state": tx.init(params), "data": batches(kind)}

    @jax.jit
    def update(params, opt_state, x):
        grads = jax.grad(lambda p: jnp.sin(x * p["w"] * p["layers"][0] + p["layers"][1]).sum())(params)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    def go(state, steps):
        for _ in range(steps):
            state["params"], state["opt_state"] = update(state["params"], state["opt_state"], next(state["data"]))
        return state

    tree = go(fresh(), 3)
    data = tree.pop("data")
    if version:
        with ocp.v1.training.Checkpointer(tmp_path / "old") as manager:
            manager.save_checkpointables(3, {"state": tree, "iter": data})
    else:
        with ocp.CheckpointManager(tmp_path / "old") as manager:
            items = {"items": ocp.args.StandardSave(tree), "iter": grain.checkpoint.CheckpointSave(data)}
            manager.save(3, args=ocp.args.Composite(**items))
    state, step = start(tmp_path, fresh())
    moved, unbroken = go(state, 4), go(fresh(), 7)
    assert step == 3
    assert_same(*(jax.tree.leaves(each | {"data": next(each["data"])}) for each in (moved, unbroken)))


@pytest.mark.newest
def test_flax_nnx_from_orbax(tmp_path):
    def fresh(seed):
        model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)), nnx.Dropout(0.5, rngs=nnx.Rngs(seed)))
        return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)}

    old = fresh(0)
    old["optimizer"].update(old["model"], nnx.grad(lambda model: model(jnp.ones(2)).sum())(old["model"]))
    with ocp.CheckpointManager(tmp_path / "old") as manager:
        manager.save(
            1, args=ocp.args.StandardSave({"net": nnx.state(old["model"]), "opt": nnx.state(old["optimizer"])})
        )
    new, step = start(tmp_path, fresh(1))
    assert step == 1
    assert_same(
        *(jax.tree.leaves([nnx.state(each["optimizer"]), each["model"](jnp.ones((9, 2)))]) for each in (old, new))
    )


def test_weights_alone_start_at_step_0_with_a_warning(tmp_path):
    torch.save(build()["model"].state_dict(), tmp_path / "old")
    with pytest.warns(UserWarning, match="at step 0. Restored: model. Not restored.*: opt, sched"):
        state, step = start(tmp_path, build(1))
    with warnings.catch_warnings(action="error"):
        assert start(tmp_path, build(1), allow_missing=["opt", "sched"])[1] == step == 0
        assert_same(start(tmp_path, build(1)["model"])[0].state_dict(), build()["model"].state_dict())
    assert_same_run(state, build())


def test_the_scripts_own_options_are_not_replaced_silently(tmp_path):
    TOOLS["torch.save"](train(build(), 0, 3), tmp_path / "old")
    for new_settings, expected in ((False, 0.01), (True, 0.2)):
        (state := build())["opt"].param_groups[0]["weight_decay"] = 0.2
        with warnings.catch_warnings(record=True, action="always") as caught:
            midrun.Checkpointer(tmp_path / "run", new_settings=new_settings).resume(state, start_from=tmp_path / "old")
        assert ["0.2 in the script" in str(each.message) for each in caught] == [True] * (not new_settings)
        assert state["opt"].param_groups[0]["weight_decay"] == expected


def test_an_optimizer_of_an_old_torch_with_an_empty_group(tmp_path):
    def fresh():
        state = build()
        state["opt"].add_param_group({"params": []})
        return state | {"sched": torch.optim.lr_scheduler.StepLR(state["opt"], 2)}

    saved = copy.deepcopy(dicts(old := train(fresh(), 0, 3)))
    for slots in saved["opt"]["state"].values():
        slots["step"] = int(slots["step"])
    known = ("lr", "initial_lr", "betas", "eps", "weight_decay", "amsgrad", "params")
    saved["opt"]["param_groups"] = [{key: group[key] for key in known} for group in saved["opt"]["param_groups"]]
    torch.save({"optimizer": saved.pop("opt"), "step": 3} | saved, tmp_path / "old")
    assert_same_run(train(start(tmp_path, fresh())[0], 3, 5), train(old, 3, 5))


def test_a_nested_state(tmp_path):
    TOOLS["torch.save"](old := train(build(), 0, 3), tmp_path / "old")
    state, step = start(tmp_path, {"train": build(1)})
    assert step == 3
    assert_same_run(state["train"], old)


@pytest.mark.libraries
def test_a_peft_adapter(tmp_path):
    import peft

    def fresh(seed):
        base = build()["model"]
        base[1] = nn.LayerNorm(4)
        torch.manual_seed(seed)
        return peft.get_peft_model(base, peft.LoraConfig(target_modules=["0", "2"], modules_to_save=["3"]))

    (old := fresh(1)).save_pretrained(tmp_path / "old")
    assert_same(start(tmp_path, {"model": fresh(2)})[0]["model"].state_dict(), old.state_dict())
