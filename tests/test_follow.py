"""Following a run from another job, and metrics that come later."""

import json
import os
import shutil
import subprocess
import threading
import time

import numpy as np
import pytest
from support import UNPRIVILEGED, cli, command, contents, damage, flip, make_run, numbered, python

import midrun
from midrun._checkpoint.run import followers
from midrun._io.formats.native import commit


def saved(ckpt, *steps, **options):
    for step in steps:
        ckpt.save(step, numbered(step), **options)
    ckpt.wait()
    return ckpt.steps()


def test_it_yields_what_is_there_and_then_what_comes(place):
    steps = midrun.follow(place, after=1, timeout=60)  # before the run exists
    writer = threading.Thread(target=make_run, args=(place, range(1, 8)), kwargs={"keep": 1})
    writer.start()
    for expected, checkpoint in zip(range(2, 8), steps, strict=False):
        assert checkpoint.step == checkpoint["n"] == midrun.load(checkpoint.path)["w"][0] == expected
    writer.join()
    assert expected == 7 and [each.step for each in midrun.follow(place, after=6, timeout=0.1)] == [7]


def test_a_follower_holds_its_step_and_the_later_ones_until_it_lets_go(place):
    with midrun.Checkpointer(place, keep=1) as ckpt:
        saved(ckpt, 1)
        steps = midrun.follow(place)
        first = next(steps)
        assert saved(ckpt, 2, 3) == [1, 2, 3] and first["w"][0] == 1
        assert cli("prune", place, "--keep", 1, "--json")["deleted"] == []
        next(steps)
        assert saved(ckpt, 4) == [2, 3, 4]
        del steps
        assert saved(ckpt, 5) == [5]


FOLLOWER = """
import sys, time, midrun
from midrun._checkpoint.run import followers
followers.RENEW_SECONDS = 0.1
time.time = lambda: 0.0  # this host's clock does not matter
for checkpoint in midrun.follow(sys.argv[1]):
    print(checkpoint.step, flush=True), input()
"""


@pytest.mark.processes
def test_a_slow_follower_holds_on_and_a_dead_one_does_not(place, monkeypatch):
    monkeypatch.setattr(followers, "EXPIRY_SECONDS", 2)
    with midrun.Checkpointer(place, keep=1) as ckpt:
        saved(ckpt, 1)
        with subprocess.Popen(command(FOLLOWER, place), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as follower:
            assert follower.stdout.readline() == b"1\n"
            time.sleep(3.2)
            assert saved(ckpt, 2) == [1, 2]
            follower.kill()
        time.sleep(3.2)
        assert saved(ckpt, 3) == [3]


@pytest.mark.parametrize("claim", ["follow", "pin", "score"])
def test_a_claim_that_comes_as_the_step_is_about_to_go(path, monkeypatch, claim):
    held, remove = [], commit.remove
    claims = {
        "follow": lambda: held.append(midrun.follow(path)),
        "pin": lambda: midrun.open(path, step=1).pin(),
        "score": lambda: midrun.open(path, step=1).add_metrics({"loss": 0}),
    }
    monkeypatch.setattr(commit, "remove", lambda *args, **options: (claims[claim](), remove(*args, **options))[1])
    assert make_run(path, [1, 2], keep_best=("loss", "min", 1)) == [1, 2]
    assert not list(path.rglob("*.trash"))


def test_keep_best_goes_by_late_metrics_and_waits_for_them(place):
    losses, steps = {1: 0.5, 2: 0.1, 3: 0.4, 4: 0.3, 5: 0.2}, midrun.follow(place)
    with midrun.Checkpointer(place, keep_best=("loss", "min", 1)) as ckpt:
        assert saved(ckpt, 1, 2, 3, 4) == [1, 2, 3, 4]
        for _ in range(3):
            (checkpoint := next(steps)).add_metrics({"loss": np.float32(losses[checkpoint.step])})
        assert saved(ckpt, 5) == [2, 3, 4, 5]
    for _ in range(2):
        (checkpoint := next(steps)).add_metrics({"loss": losses[checkpoint.step]})
    steps.close()
    assert make_run(place, [6], keep_best=("loss", "min", 1)) == [2, 6]
    assert [each["metrics"] for each in cli("ls", place, "--json")] == [{"loss": np.float32(0.1)}, {}]


def test_a_late_metric_that_changes_the_ranking_is_seen_without_a_follower(path):
    with midrun.Checkpointer(path, keep=2, keep_best=("loss", "min", 1)) as ckpt:
        for step in (1, 2, 3):
            saved(ckpt, step, metrics={"loss": step})
        midrun.open(path, step=1).add_metrics({"loss": 9})
        assert saved(ckpt, 4) == [2, 3, 4]


def test_metrics_from_many_writers_all_stay_and_the_latest_value_wins(place):
    with midrun.Checkpointer(place) as ckpt:
        saved(ckpt, 1, metrics={"loss": 3})
    earlier = midrun.open(place)
    threads = [threading.Thread(target=midrun.open(place).add_metrics, args=({f"m{n}": n},)) for n in range(6)]
    [each.start() for each in threads], [each.join() for each in threads]
    for value in (5, 1, 2):
        midrun.open(place).add_metrics({"loss": value})
    assert earlier.metrics == {"loss": 2} | {f"m{n}": n for n in range(6)}


def test_late_metrics_belong_to_their_checkpoint(tmp_path):
    midrun.save(one := tmp_path / "one", numbered(1))
    (old := midrun.open(one)).add_metrics({"score": float("inf")})
    midrun.convert(one, tmp_path / "converted")
    for copy in (shutil.copytree(one, tmp_path / "copy"), tmp_path / "converted"):
        assert midrun.open(copy).metrics == cli("show", copy, "--json")["metrics"] | {"score": float("inf")} != {}
    midrun.save(one, numbered(2), overwrite=True)
    before = contents(one)
    with pytest.raises(midrun.CheckpointNotFound, match="deleted or replaced"):
        old.add_metrics({"score": 1})
    assert midrun.open(one).metrics == {} and contents(one) == before and len(before) == 3


def test_a_deleted_step_leaves_nothing_and_takes_no_metrics(place):
    make_run(place, [1])
    (first := midrun.open(place)).add_metrics({"a": 1})
    make_run(place, [2], keep=1)
    with pytest.raises(midrun.CheckpointNotFound, match="midrun.follow"):
        first.add_metrics({"b": 1})
    with pytest.raises(midrun.CheckpointNotFound, match="does not exist"):
        midrun.open(first.path)


def test_damaged_late_metrics_are_reported_and_cost_no_step(path):
    make_run(path, [1])
    midrun.open(path).add_metrics({"loss": 0})
    flip(next(path.glob("*/*.metrics-*")), -4)
    with pytest.raises(midrun.CorruptCheckpoint, match="holds only metrics"):
        _ = midrun.open(path).metrics
    assert "holds only metrics" in cli("verify", path, status=1)
    assert midrun.Checkpointer(path).resume(numbered(0))[1] == 1
    assert make_run(path, [2, 3], keep_best=("loss", "min", 1)) == [1, 3]


def test_a_step_that_is_saved_again_under_a_follower(path):
    with midrun.Checkpointer(path) as ckpt:
        saved(ckpt, 1)
        steps = midrun.follow(path, timeout=0)
        checkpoint = next(steps)
        ckpt.save(1, numbered(7), force=True)
    assert checkpoint["w"][0] == 1 and midrun.load(path)["n"] == 7
    checkpoint.add_metrics({"score": 1})
    assert list(steps) == [] and midrun.open(path).metrics == {"score": 1}
    assert len(list(path.glob("*/*.safetensors"))) == 1


def test_a_follower_goes_along_when_the_run_goes_back(path):
    with midrun.Checkpointer(path, keep=1, keep_every=10) as ckpt:
        saved(ckpt, 10, 20, 30)
        steps = midrun.follow(path, timeout=0)
        *_, last = (next(steps) for _ in range(3))
        ckpt.resume(numbered(0), step=10)
        assert saved(ckpt, 15, 20, 25, 30) == [10, 15, 20, 25, 30]
    last.add_metrics({"score": 1})
    assert [(each.step, each.metrics) for each in steps] == [(15, {}), (20, {}), (25, {}), (30, {})]
    assert midrun.open(next(path.glob("abandoned-step-00000030-*"))).metrics == {"score": 1}


def test_a_damaged_or_unfinished_step_is_passed_over(path):
    make_run(path, [1, 2, 3])
    os.truncate(path / "step-00000002/manifest.json", 60)
    (path / "step-00000004").mkdir()
    with pytest.warns(UserWarning, match="passing over step 2"):
        assert [each.step for each in midrun.follow(path, timeout=0)] == [1, 3]
    damage(path / "step-00000003", "w")
    with pytest.raises(midrun.CorruptCheckpoint):
        next(midrun.follow(path, after=2))["w"][0]


def test_a_backlog_is_pointed_out_once(path, caplog):
    steps = midrun.follow(path)
    make_run(path, range(1, 15), keep=1)
    assert ["a follower has not reached them" in each for each in caplog.messages] == [True]
    steps.close()


@pytest.mark.processes
def test_a_run_that_is_read_only(path):
    make_run(path, [1])
    path.chmod(0o555)
    code = "import sys, json, midrun; print(json.dumps([c.step for c in midrun.follow(sys.argv[1], timeout=0)]))"
    result = python(code, path, prefix=UNPRIVILEGED)
    path.chmod(0o755)
    assert json.loads(result.stdout) == [1] and "cannot be held" in result.stderr


def test_bad_input(tmp_path):
    midrun.save(tmp_path / "one", {"w": np.ones(2)})
    midrun.convert(tmp_path / "one", tmp_path / "one.safetensors")
    for name in ("one", "one.safetensors"):
        with pytest.raises(midrun.CheckpointError, match="is no run"):
            midrun.follow(tmp_path / name)
    with pytest.raises(ValueError, match="timeout is a number of seconds"):
        midrun.follow(tmp_path / "run", timeout="soon")
    with pytest.raises(midrun.CheckpointError, match="not in midrun's format"):
        midrun.open(tmp_path / "one.safetensors").add_metrics({"a": 1})
    for metrics in (0.3, {"a": np.ones(2)}, {"a": "high"}):
        with pytest.raises(TypeError, match="metrics"):
            midrun.open(tmp_path / "one").add_metrics(metrics)
    assert not (tmp_path / "run").exists()


def test_an_evaluator_that_raises_holds_its_steps_for_a_restart(path):
    make_run(path, [1, 2, 3])
    with pytest.raises(ZeroDivisionError):
        for checkpoint in midrun.follow(path):
            checkpoint.add_metrics({"loss": 1 / (2 - checkpoint.step)})
    assert make_run(path, [4], keep=1) == [2, 3, 4]


def test_a_generator_that_is_open_at_exit_lets_go(path):
    make_run(path, [1])
    assert not python("import sys, midrun; steps = midrun.follow(sys.argv[1]); next(steps)", path).stderr
    assert make_run(path, [2], keep=1) == [2]


def test_a_new_branch_is_seen_though_the_old_one_is_gone(path):
    make_run(path, [1, 2, 3])
    steps = midrun.follow(path, timeout=0)
    assert [next(steps).step for _ in range(3)] == [1, 2, 3]
    cli("rollback", path, 1), cli("prune", path, "--abandoned")
    make_run(path, [2, 3])
    assert [each.step for each in steps] == [2, 3]


def test_metrics_that_come_as_a_step_is_being_set_aside(path, monkeypatch):
    make_run(path, [1, 2])
    late, remove = [midrun.open(path)], commit.remove

    def score_first(*args, **options):
        late and late.pop().add_metrics({"score": 1})
        return remove(*args, **options)

    monkeypatch.setattr(commit, "remove", score_first)
    cli("rollback", path, 1)
    assert midrun.open(next(path.glob("abandoned-*"))).metrics == {"score": 1}


def test_a_late_metric_of_another_name_is_pointed_out(path):
    make_run(path, [1])
    midrun.open(path).add_metrics({"eval_loss": 1})
    with pytest.warns(UserWarning, match="ranks by 'val_loss', which no step has.*'eval_loss'"):
        make_run(path, [2], keep_best=("val_loss", "min", 1))
