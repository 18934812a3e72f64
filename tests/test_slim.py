"""`slim=`: old steps cut down to the weights."""

import shutil

import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors.numpy import load_file
from support import ROOT, assert_same, cli, contents, damage, data_bytes, make_run, numbered, packs, read_manifest

import midrun


def slimmed(run):
    return [each["step"] for each in cli("ls", run, "--json") if each["slim"]]


def test_old_steps_keep_their_weights_and_the_newest_stay_whole(place):
    def build():
        model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9))
        model[1].weight = model[0].weight
        return {"model": model, "opt": torch.optim.Adam(model.parameters())}

    state, weights = build(), {}
    with midrun.Checkpointer(place, keep=2, keep_every=3, keep_best=("loss", "min", 1), slim="model") as ckpt:
        for step in range(1, 11):
            state["model"](torch.arange(9)).square().mean().backward()
            state["opt"].step()
            weights[step] = {name: each.numpy().copy() for name, each in state["model"].state_dict().items()}
            ckpt.save(step, state, metrics={"loss": abs(step - 4)})
    assert ckpt.steps() == [3, 4, 6, 9, 10] and slimmed(place) == [3, 4, 6]
    for step in (3, 4, 6):
        assert_same(midrun.load(place, step=step), {"model": weights[step]})
        assert midrun.open(place, step=step).metrics == {"loss": abs(step - 4)}
        midrun.load(place, {"model": build()["model"]}, step=step)
    assert cli("verify", place).count(": ok") == 5
    assert midrun.Checkpointer(place).resume(build(), step=9)[1] == 9


def test_the_space_is_freed_and_an_older_reader_refuses_the_step(path):
    with midrun.Checkpointer(path, keep_every=1, slim="train/1") as ckpt:
        for step in (1, 2):
            ckpt.save(step, {"train": (np.ones(9000), {"w": np.arange(5.0), "none": np.ones(0), "n": 1})})
    step = path / "step-00000001"
    assert_same(midrun.load(step), {"train": {"1": {"w": np.arange(5.0), "none": np.ones(0), "n": 1}}})
    assert data_bytes(step) == 40 and len(contents(step)) == 3 and read_manifest(step)["version"] == 2
    assert load_file(*packs(step))["train/1/w"].tolist() == [0, 1, 2, 3, 4]


def test_sharded_arrays(path):
    mesh = Mesh(np.reshape(jax.devices(), (4, 2)), ("a", "b"))
    w = jax.device_put(np.arange(96.0, dtype="f4").reshape(8, 12), NamedSharding(mesh, PartitionSpec("a", "b")))
    with midrun.Checkpointer(path, keep_every=1, slim="w") as ckpt:
        for step in (1, 2):
            ckpt.save(step, {"w": w, "m": w + 1})
    assert_same(midrun.load(path, step=1), {"w": np.asarray(w)})


def test_a_step_of_two_processes_in_format_1(path):
    old = shutil.copytree(ROOT / "tests/samples/format-1/step-00000002", path / "step-00000002")
    before = [midrun.load(old, process=process) for process in (0, 1)]
    kept = list(before[0])[::2]
    with midrun.Checkpointer(path, keep_every=2, slim=kept) as ckpt:
        ckpt.save(3, dict.fromkeys(kept, 0))
    for process in (0, 1):
        assert_same(midrun.load(old, process=process), {key: before[process][key] for key in kept})
    assert slimmed(path) == [2] and cli("verify", old).endswith("ok\n")


def test_resume_never_takes_a_slimmed_step(path):
    make_run(path, [1])
    midrun.open(path).pin()
    make_run(path, [2, 3], keep_every=1, slim="w")
    with pytest.raises(midrun.CheckpointError, match="slimmed to w, so the run cannot be resumed"):
        midrun.Checkpointer(path).resume(numbered(0), step=2, allow_missing="**")
    assert "has been slimmed" in cli("rollback", path, 2, status=2)
    damage(path / "step-00000003", "w")
    with pytest.warns(UserWarning) as told:
        assert midrun.Checkpointer(path).resume(numbered(0), allow_missing="n")[1] == 1
    assert "from step 1, since the later steps are slimmed or damaged" in str(told[-1].message)
    shutil.rmtree(path / "step-00000001")
    with pytest.warns(UserWarning), pytest.raises(midrun.CorruptCheckpoint, match="slimmed or damaged"):
        midrun.Checkpointer(path).resume(numbered(0))
    shutil.rmtree(path / "step-00000003")
    with pytest.raises(midrun.CheckpointError, match="has been slimmed"):
        midrun.Checkpointer(path).resume(numbered(0))


def test_a_followed_step_is_slimmed_later_and_keeps_its_late_metrics(path):
    steps = midrun.follow(path)
    make_run(path, [1, 2], keep_every=1, slim="w")
    (first := next(steps)).add_metrics({"a": 1})
    assert slimmed(path) == []
    steps.close()
    make_run(path, [3], keep_every=1, slim="w")
    first.add_metrics({"b": 2})
    assert slimmed(path) == [1, 2] and midrun.open(path, step=1).metrics == {"a": 1, "b": 2}


def test_the_last_finite_step_stays_whole(path):
    with pytest.warns(UserWarning, match="NaN"):
        assert make_run(path, [1, 2], keep_every=1) == [1, 2]
        with midrun.Checkpointer(path, keep_every=1, slim="w") as ckpt:
            for step in (3, 4):
                ckpt.save(step, numbered(np.nan))
    assert slimmed(path) == [1, 3]


def test_damage_is_not_copied_under_new_checksums(path):
    make_run(path, [1])
    damage(step := path / "step-00000001", "w")
    before = contents(step)
    with pytest.warns(UserWarning, match="step 1 was not slimmed.*checksum") as told:
        assert make_run(path, [2, 3], keep_every=1, slim="w") == [1, 2, 3]
    assert contents(step) == before and len(told) == 1 and slimmed(path) == [2]


def test_a_pattern_that_matches_nothing_cuts_nothing(path):
    with pytest.raises(midrun.CheckpointError, match="'modle' matches no leaf.*entries are: w, n"):
        make_run(path, [1], keep_every=1, slim=["w", "modle"])
    make_run(path, [1])
    with (
        pytest.warns(UserWarning, match="step 1 was not slimmed.*'model' matches none"),
        midrun.Checkpointer(path, keep_every=1, slim="model") as ckpt,
    ):
        ckpt.save(2, {"model": 1})
    assert_same(midrun.load(path, step=1), numbered(1))
    with pytest.raises(ValueError, match="keep_every or keep_best"):
        midrun.Checkpointer(path, keep=2, slim="model")


def test_a_linked_step_is_left_alone(tmp_path):
    make_run(tmp_path / "a", [1])
    (tmp_path / "b").mkdir()
    (tmp_path / "b/step-00000001").symlink_to(tmp_path / "a/step-00000001")
    make_run(tmp_path / "b", [2], keep_every=1, slim="w")
    assert_same(midrun.load(tmp_path / "a"), numbered(1))
