"""A run that gets NaN keeps its way back; going back; and pins."""

import shutil
import warnings

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, cli, make_run, numbered, python, read_manifest, resumed, write_manifest
from torch import nn

import midrun


def train(path, states, first=1, **options):
    """Saves each state in turn. Returns the steps that are left, and the warnings."""
    with warnings.catch_warnings(record=True) as caught, midrun.Checkpointer(path, **{"keep": 2} | options) as ckpt:
        warnings.simplefilter("always")
        for step, state in enumerate(states, first):
            ckpt.save(step, state)
    return ckpt.steps(), [str(each.message) for each in caught if "midrun" in str(each.message)]


def filled(value, dtype="float32"):
    array = np.ones(3000, dtype)
    array[1234] = value
    return array


def test_after_20_more_saves_and_a_restart_it_can_still_go_back(place):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        return {"model": model, "opt": torch.optim.Adam(model.parameters())}

    def run(until, bad_batch, **options):
        with midrun.Checkpointer(place, keep=2) as ckpt:
            state, start = ckpt.resume(build(), **options)
            for step in range(start + 1, until + 1):
                state["model"](torch.randn(8, 4) / (step != bad_batch)).square().mean().backward()
                state["opt"].step()
                state["opt"].zero_grad()
                ckpt.save(step, state)
        return ckpt.steps()

    with pytest.warns(
        UserWarning, match=r"step 6 has NaN in model/0.weight and \d+ other.*resume.state, step=5"
    ) as told:
        assert run(16, bad_batch=6) == [5, 15, 16]
    assert len(told) == 1
    with pytest.warns(UserWarning, match="Step 5 is the last without"):
        assert run(26, bad_batch=6) == [5, 25, 26]
    assert cli("prune", place, "--keep", 1, "--json")["deleted"][0]["step"] == 25
    assert [(each["last_finite"], each["diverged"]) for each in cli("ls", place, "--json")] == [(1, 0), (0, 1)]
    assert run(30, bad_batch=None, step=5) == [5, 29, 30]
    assert np.isfinite(midrun.load(place)["model"]["0.weight"]).all()


FLOATS = ["float16", "float32", "float64", "complex64", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]


@pytest.mark.parametrize("dtype", FLOATS, ids=lambda each: np.dtype(each).name)
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_every_float_type(path, dtype, bad):
    largest = ml_dtypes.finfo(dtype).max
    states = [{"n": np.arange(5), "w": filled(x, dtype)} for x in (largest, -largest, bad, bad, bad)]
    steps, [told] = train(path, states)
    assert steps == [2, 4, 5] and f"step 3 has {'NaN' if bad != bad else 'infinity'} in w." in told


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(st.sampled_from(["f2", "f4", "f8", "i4"]), st.sampled_from([0, 2, 999, 700_001])), max_size=6),
    st.data(),
)
def test_the_bad_leaf_is_found_wherever_it_lies(tmp_path_factory, shapes, data):
    state = {str(n): np.full(size, -1, dtype) for n, (dtype, size) in enumerate([*shapes, ("f4", 600_000)])}
    name = data.draw(st.sampled_from([name for name, x in state.items() if x.size and x.dtype.kind == "f"]))
    bad = state | {name: state[name].copy()}
    bad[name][data.draw(st.sampled_from([0, -1]) | st.integers(0, bad[name].size - 1))] = np.nan
    options = data.draw(st.sampled_from([{}, {"share_unchanged": True}, {"staging_limit": 0}]))
    steps, [told] = train(tmp_path_factory.mktemp("run"), [state, bad, bad, bad, bad], keep=1, **options)
    assert steps == [1, 5] and f"step 2 has NaN in {name}. " in told


def test_values_that_are_infinite_by_design_raise_no_alarm(path):
    from torch.ao.quantization import MinMaxObserver, PerChannelMinMaxObserver
    from torchmetrics import MinMetric

    model = nn.ModuleDict({"fc": nn.Linear(4, 4), "one": MinMaxObserver(), "each": PerChannelMinMaxObserver()})
    model.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(4))
    model.transitions = nn.Parameter(torch.tensor([0, -torch.inf]), requires_grad=False)
    state = {"model": model, "opt": torch.optim.SGD(model.fc.parameters()), "least": MinMetric()}

    def states():
        for step in range(1, 7):
            is_odd = step % 2 == 1
            for observer in (model.one, model.each):
                observer(torch.randn(4, 4)) if is_odd else observer.reset_min_max_vals()
            state["least"].update(1.0) if is_odd else state["least"].reset()
            model.fc.weight.grad = torch.full((4, 4), 1.0 if is_odd else torch.nan)  # as under a GradScaler
            scores = {"best": torch.full((3,), 1.0 if is_odd else torch.inf), "loss": torch.tensor(0.0) / is_odd}
            yield state | scores

    assert train(path, states(), scratch="**") == ([5, 6], [])


def test_nor_do_they_in_a_pytree(path):
    def state(step):
        best = jnp.float32(1 if step % 2 else jnp.inf)
        history = jnp.full(9, jnp.nan).at[:step].set(1)
        return {
            "w": jnp.ones(400),
            "mask": jnp.triu(jnp.full((step, 4), -jnp.inf), 1),
            "best": best,
            "history": history,
        }

    assert train(path, map(state, range(1, 7))) == ([5, 6], [])


def test_a_mask_that_gets_nan_has_diverged(path):
    steps, [told] = train(path, [{"w": filled(x)} for x in (-np.inf, -np.inf, np.nan, np.nan, np.nan)])
    assert steps == [2, 4, 5] and "step 3 has NaN" in told


def test_each_leaf_has_its_own_way_back_and_spreading_is_told_once(path):
    def state(step):
        return {name: filled(np.nan if step >= since else 1) for name, since in {"a": 3, "b": 4, "c": 9}.items()}

    steps, told = train(path, map(state, range(1, 14)))
    assert steps == [2, 3, 8, 12, 13] and [each.split(" and")[0][-8:] for each in told][1:] == ["NaN in c"]


def test_a_run_that_recovers_needs_no_way_back(path):
    assert train(path, [{"w": filled(x)} for x in (1, np.nan, np.nan, np.nan, 1, 1)])[0] == [5, 6]


def test_weights_that_are_nan_at_the_first_save(path):
    model = nn.Linear(2, 2)
    model.bias.data[0] = torch.nan
    steps, [told] = train(path, [model] * 3)
    assert steps == [2, 3] and "NaN in bias" in told and "no finite step" in told


@pytest.mark.parametrize(("then", "kept"), [(np.nan, [1, 4]), (1, [4])])
def test_after_a_step_of_format_1(path, then, kept):
    train(path, [{"w": filled(1), "mask": filled(-np.inf)}])
    write_manifest(step := path / "step-00000001", {k: v for k, v in read_manifest(step).items() if k != "nonfinite"})
    steps, told = train(path, [{"w": filled(then), "mask": filled(-np.inf)}] * 3, first=2, keep=1)
    assert steps == kept and len(told) == len(kept) - 1 and "mask" not in "".join(told)


GO_BACK = """
import os, signal, sys, numpy as np, midrun
ckpt = midrun.Checkpointer(sys.argv[1], every=100)
state, step = ckpt.resume({"w": np.zeros(1000, "float32"), "n": 0}, step=10)
assert not ckpt.save(step + 1, state)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.processes
def test_a_kill_before_the_next_save_stays_on_the_new_branch(place):
    make_run(place, [10, 20, 30])
    python(GO_BACK, place, status=-9)
    assert resumed(place) == 10
    assert [midrun.load(each["path"])["n"] for each in cli("ls", place, "--json")] == [10, 20, 30]


def test_ls_tells_the_branches_apart(path):
    make_run(path, [1, 2, 3, 4])
    assert cli("rollback", path, 2, "--json") == {"step": 2, "abandoned": [3, 4]}
    assert resumed(path) == 2
    with midrun.Checkpointer(path, keep=1) as ckpt:
        ckpt.resume(numbered(0))
        ckpt.save(3, numbered(3))
        ckpt.save(4, numbered(4))
        ckpt.resume(numbered(0), step=2)
        ckpt.save(5, numbered(5))
    listed = [
        (each["step"], each["branch"], each["went_back_to"], each["pinned"]) for each in cli("ls", path, "--json")
    ]
    assert listed == [(2, None, None, True), (5, None, None, False), (3, 1, 2, 0), (4, 1, 2, 0), (4, 2, 2, 0)]
    assert "abandoned (branch 2, left for step 2)" in cli("ls", path)


def test_rollback_refuses_a_live_run_and_a_missing_step(path):
    with midrun.Checkpointer(path) as ckpt:
        ckpt.save(1, numbered(1))
        ckpt.save(2, numbered(2))
        ckpt.wait()
        assert "Another Checkpointer" in cli("rollback", path, 1, status=2)
    assert "Its steps are 1, 2" in cli("rollback", path, 7, status=2)
    assert resumed(path) == 2


def test_a_pinned_step_stays_until_it_is_unpinned(place):
    def pin_the_first(info):
        if info.step == 1:
            midrun.open(info.path).pin()

    assert make_run(place, [1, 2, 3], keep=1, on_saved=pin_the_first) == [1, 3]
    cli("pin", place, 3)
    assert make_run(place, [4, 5], keep=1) == [1, 3, 5]
    assert cli("prune", place, "--keep", 1, "--json")["deleted"] == []
    cli("unpin", place, 1)
    assert "Give a step" in cli("unpin", place, status=2)
    assert make_run(place, [6], keep=1) == [3, 6]


def test_a_pin_goes_along_with_an_abandoned_step(path):
    make_run(path, [1, 2, 3])
    midrun.open(path, step=3).pin()
    cli("rollback", path, 1)
    assert [each["step"] for each in cli("prune", path, "--abandoned", "--json")["deleted"]] == [2]


def test_a_step_of_format_1_can_be_pinned_and_scored(path):
    checkpoint = midrun.open(shutil.copytree(ROOT / "tests/samples/format-1-run", path))
    checkpoint.pin()
    checkpoint.add_metrics({"late": 1})
    [entry] = cli("ls", path, "--json")
    assert entry["pinned"] and entry["metrics"]["late"] == 1


def test_harmless_nans_do_not_hide_the_models_last_finite_step(path):
    model = nn.Linear(2, 2)

    def states():
        for step in range(1, 15):
            model.weight.data[0] = torch.nan if step >= 10 else 1
            yield {"model": model} | {str(n): filled(np.nan if step > 1 and step % 2 == n else 1) for n in (0, 1)}

    steps, told = train(path, states())
    assert steps == [9, 13, 14] and len(told) == 2 and "NaN in model/weight" in told[1]


def test_a_pytree_that_is_nan_at_the_first_save(path):
    steps, [told] = train(path, [{"w": jnp.full(9, jnp.nan), "scale": jnp.ones(2)}] * 3)
    assert steps == [2, 3] and "no finite step" in told


@pytest.mark.filterwarnings("ignore:midrun. step 2 has NaN")
def test_the_way_back_outlasts_a_step_that_is_deleted_by_hand(path):
    with midrun.Checkpointer(path, keep=1) as ckpt:
        for step in range(1, 6):
            ckpt.save(step, {"w": filled(1 if step == 1 else np.nan)})
            ckpt.wait()
            if step == 3:
                shutil.rmtree(path / "step-00000003")
    assert ckpt.steps() == [1, 5]


def test_going_back_again_to_the_same_step_after_another_divergence(path):
    make_run(path, [1, 2])
    for _ in range(2):
        with pytest.warns(UserWarning, match="step=1") as told, midrun.Checkpointer(path, keep=1) as ckpt:
            assert ckpt.resume(numbered(0), step=1)[1] == 1
            ckpt.save(2, numbered(0) | {"w": np.full(1000, np.nan, "f4")})
        assert len(told) == 1


def test_a_forced_save_of_the_step_that_the_run_went_back_to(path):
    make_run(path, [10, 20])
    with midrun.Checkpointer(path) as ckpt:
        state, _ = ckpt.resume(numbered(0), step=10)
        ckpt.save(10, state, metrics={"loss": 1}, force=True)
        ckpt.save(11, numbered(11))
    assert [(each["step"], each["pinned"]) for each in cli("ls", path, "--json")] == [(10, 1), (11, 0), (20, 0)]


def test_prune_spares_a_new_step_that_has_taken_an_old_ones_number(path, monkeypatch):
    def go_back_meanwhile(*arguments):
        with midrun.Checkpointer(path) as ckpt:
            ckpt.resume(numbered(0), step=10)
            ckpt.save(20, numbered(20))

    make_run(path, [10, 20, 30])
    monkeypatch.setattr("midrun._cli.runs._verified", go_back_meanwhile)
    assert cli("prune", path, "--keep", 1, "--json")["deleted"] == [] and resumed(path) == 20
