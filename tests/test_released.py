"""A checkpoint of each released format, committed as it was written. These tests are never to be changed to pass."""

import itertools
import json
import shutil

import jax
import numpy as np
import pytest
from samples import make_run
from samples.make import Phase, Progress, objects, portable
from support import ROOT, assert_same, bits

import midrun
from midrun._cli.main import app

FORMAT_1 = ROOT / "tests/samples/format-1"


@pytest.mark.parametrize("process", [0, 1])
def test_format_1_loads_without_a_target(process):
    loaded = midrun.load(FORMAT_1, process=process)
    assert_same({key: loaded[key] for key in portable(1, process)}, portable(1, process))
    assert_same(loaded["w"], np.arange(24.0).reshape(4, 6))
    assert loaded["tied"][0] is loaded["tied"][1]


def test_format_1_loads_into_live_objects():
    loaded, expected = midrun.load(FORMAT_1, objects(0)), objects(1)
    for key in ("model", "opt"):
        assert_same(dict(loaded[key].state_dict()), dict(expected[key].state_dict()))
    assert_same(loaded["rng"].get_state(), expected["rng"].get_state())
    assert loaded["progress"] == Progress(1, Phase.COLD)
    assert [bits(each) for each in loaded["jax"][:2]] == [bits(each) for each in expected["jax"][:2]]
    assert loaded["jax"][1].weak_type and loaded["jax"][2] == jax.random.key(1)


def test_format_1_is_verified_opened_and_carried_on(path):
    assert not app(["verify", str(FORMAT_1)], standalone_mode=False)
    with midrun.open(FORMAT_1) as opened:
        assert (opened.step, opened.metrics, opened["w"][1, 2:4].tolist()) == (2, {"loss": 0.25}, [8, 9])
        assert any(name.startswith("@midrun/random/") for name in opened)
    with midrun.Checkpointer(shutil.copytree(FORMAT_1, path)) as ckpt, pytest.warns(UserWarning, match="process"):
        state, step = ckpt.resume({"w": np.zeros((4, 6))}, select="w")
        ckpt.save(step + 1, state)
    assert ckpt.steps() == [2, 3] and midrun.load(path)["w"].sum() == 276


@pytest.mark.exhaustive
def test_a_run_of_format_1_resumes_with_the_same_batches():
    state, step = midrun.Checkpointer(make_run.RUN).resume(make_run.build())
    following = {kind: list(itertools.islice(make_run.endless(loader), 6)) for kind, loader in state["data"].items()}
    assert following == json.loads((make_run.RUN / "following.json").read_text())
    assert (step, state["sched"].last_epoch) == (5, 1)
