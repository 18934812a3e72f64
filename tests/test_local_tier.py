"""`Checkpointer(local=...)`. The scenarios for several processes are in jobs/common.py and jobs/tier_job.py."""

import errno
import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import warnings
from contextlib import nullcontext

import numpy as np
import pytest
from proxy import error
from support import ROOT, TORTURE, assert_same, cli, damage, make_run, numbered, packs, python, resumed

import midrun
from midrun._checkpoint.run.pruner import Pruner
from midrun._checkpoint.run.writer import RunWriter
from midrun._checkpoint.tier.folder import NodeFolder
from midrun._io.formats.native import transfer

pytestmark = pytest.mark.filterwarnings("error:midrun")


@pytest.fixture
def local(tmp_path):
    return tmp_path / "node"


def parts(local):
    return sorted(each.parent for each in local.glob("*/step-*/manifest.json"))


def local_steps(local):
    return [int(each.name.split("-")[1]) for each in parts(local)]


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def crash(path, local, steps, first=None, waits=True, **options):
    """Saves these steps, lets the uploads that are due finish, and ends as a kill would: with no last upload."""
    ckpt = midrun.Checkpointer(path, local=local, **{"upload_every": 1000} | options)
    ckpt.resume(numbered(0), step=first)
    for step in steps:
        ckpt.save(step, numbered(step))
        ckpt._wait_for_save()
        if waits:
            ckpt._writer._uploader.drain(30)
    ckpt._may_be_alone = True
    ckpt.close()


@pytest.fixture
def held(monkeypatch):
    """Uploads wait until `held.set()`. `held.reached` is set once one does."""
    gate, real = threading.Event(), transfer.copy_rank
    gate.reached = threading.Event()

    def copy_rank(*args):
        gate.reached.set()
        assert gate.wait(60)
        return real(*args)

    monkeypatch.setattr(transfer, "copy_rank", copy_rank)
    yield gate
    gate.set()


def test_some_steps_are_uploaded_and_the_last_on_close(place, local):
    infos = []
    with midrun.Checkpointer(place, local=local, every=2, upload_every=6, on_saved=infos.append) as ckpt:
        ckpt.resume(numbered(0))
        for step in range(1, 16):
            assert ckpt.save(step, numbered(step), metrics={"loss": step}) == (step % 2 == 0)
            until(lambda step=step: len(infos) == step // 6)
    assert ckpt.steps() == [6, 12, 14] == [each.step for each in infos] == [each.metrics["loss"] for each in infos]
    assert local_steps(local) == [14]
    shutil.rmtree(local)
    assert [each.step for each in midrun.follow(place, timeout=0.01)] == [6, 12, 14]
    assert resumed(place) == 14
    cli("verify", place)


def test_the_newest_local_step_is_resumed_and_made_durable(place, local):
    crash(place, local, range(1, 8), upload_every=5)
    assert midrun.Checkpointer(place).steps() == [5]
    assert resumed(place, local=local) == 7
    assert_same(midrun.load(place), numbered(7))


def test_a_run_that_has_only_local_steps(path, local):
    crash(path, local, [1, 2])
    with pytest.raises(FileExistsError, match="already has step 2.*resume"):
        midrun.Checkpointer(path, local=local).save(1, numbered(9))
    assert resumed(path, local=local) == 2


def test_a_resume_reads_the_local_copy(path, local):
    make_run(path, [1], local=local)
    damage(path / "step-00000001", "w")
    assert resumed(path, local=local) == 1


def test_a_damaged_local_copy_is_read_from_the_directory(path, local):
    make_run(path, [1], local=local)
    damage(parts(local)[0], "w")
    with pytest.warns(UserWarning, match="without its local copies"):
        assert resumed(path, local=local) == 1


@pytest.mark.parametrize(
    "harm",
    [
        lambda part: damage(part, "w"),
        lambda part: packs(part)[0].unlink(),
        lambda part: os.truncate(packs(part)[0], 100),
        lambda part: (part / "manifest.json").write_text("{"),
    ],
)
def test_a_damaged_local_step_is_never_uploaded(path, local, harm):
    crash(path, local, range(1, 4), upload_every=2)
    harm(parts(local)[-1])
    with pytest.warns(UserWarning, match="passing over a damaged local step"):
        assert resumed(path, local=local) == 2
    assert midrun.Checkpointer(path).steps() == [2]


@pytest.mark.parametrize("is_noticed", [False, True])
def test_damage_to_the_last_step_before_its_upload_is_raised(path, local, held, is_noticed):
    ckpt = midrun.Checkpointer(path, local=local)
    ckpt.save(1, numbered(1))
    held.reached.wait()
    damage(parts(local)[0], "w")
    held.set()
    until(lambda: ckpt._writer.notices or not is_noticed)
    with warnings.catch_warnings(action="ignore"), pytest.raises(midrun.CorruptCheckpoint, match="1 could not be up"):
        ckpt.close()
    assert not list(path.glob("step-*/manifest.json"))


def test_runs_share_a_local_folder(tmp_path, local):
    crash(tmp_path / "a/run", local, [1, 2])
    crash(tmp_path / "b/run", local, [1])
    assert [resumed(tmp_path / name, local=local) for name in ("a/run", "b/run", "c/run")] == [2, 1, 0]


@pytest.mark.parametrize(
    ("upload_every", "deleted", "expected"), [(2, "", 0), (9, "*", 0), (2, "step-*", 0), (2, "step-*4", 2)]
)
def test_what_was_deleted_does_not_come_back(path, local, upload_every, deleted, expected):
    crash(path, local, range(1, 6), upload_every=upload_every)
    subprocess.run(f"rm -r {path}/{deleted}", shell=True, check=True)
    with pytest.warns(UserWarning, match="local step 5.*another run"):
        assert resumed(path, local=local) == expected


@pytest.mark.parametrize(("deleted", "expected"), [("*step-*", 0), ("step-*4", 2)])
@pytest.mark.parametrize("start", ["a restart", "going back", "a full disk"])
def test_a_deletion_counts_before_any_upload(path, local, monkeypatch, start, deleted, expected):
    make_run(path, {"a restart": [2, 4], "going back": [2, 4, 6], "a full disk": [2]}[start])
    real = NodeFolder.commit
    monkeypatch.setattr(NodeFolder, "commit", lambda *args: down() if args[1].step == 4 else real(*args))
    with warnings.catch_warnings(action="ignore"):
        crash(path, local, [4, 5] if start == "a full disk" else [5], first=4 if start == "going back" else None)
    subprocess.run(f"rm -r {path}/{deleted}", shell=True, check=True)
    with pytest.warns(UserWarning, match="local step 5.*another run"):
        assert resumed(path, local=local) == expected


def test_the_directory_by_another_name(path, local):
    crash(path, local, [1])
    path.with_name("link").symlink_to(path)
    assert resumed(path.with_name("link"), local=local) == 1


def down(*args):
    raise OSError(errno.EIO, "The store is down")


@pytest.mark.parametrize("other_goes_on", [False, True])
def test_a_writer_that_never_reached_the_store(path, local, monkeypatch, other_goes_on):
    with midrun.Checkpointer(path, local=local.with_name("other")) as other:
        other.save(1, numbered(1)), other.wait()
        with monkeypatch.context() as patch:
            patch.setattr(RunWriter, "claim", down)
            crash(path, local, [5], waits=False)
        if other_goes_on:
            other.save(2, numbered(2))
    with pytest.warns(UserWarning, match="local step 5") if other_goes_on else nullcontext():
        assert resumed(path, local=local) == (2 if other_goes_on else 5)


def test_steps_that_a_rule_keeps_survive_a_crash_in_an_outage(path, local, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(transfer, "copy_rank", down)
        crash(path, local, range(1, 9), waits=False, keep_every=3)
    with midrun.Checkpointer(path, local=local, keep_every=3) as ckpt:
        assert ckpt.resume(numbered(0))[1] == 8
        ckpt.save(10, numbered(10))
    assert ckpt.steps() == [3, 6, 10]


def test_a_resume_that_is_stopped_between_two_uploads(path, local, monkeypatch):
    """Of a writer that never reached the store, so that no mark there is its own."""
    with monkeypatch.context() as patch:
        patch.setattr(RunWriter, "claim", down)
        crash(path, local, range(1, 6), waits=False, keep_every=2)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(RunWriter, "committed", lambda *args: sys.exit())
        resumed(path, local=local)
    assert midrun.Checkpointer(path).steps() == [2]
    assert resumed(path, local=local) == 5


def test_a_resume_that_uploads_one_branch_leaves_the_other(path, local, monkeypatch):
    make_run(path, [2])
    crash(path, local, [7])
    with monkeypatch.context() as patch:
        patch.setattr(RunWriter, "claim", down)
        crash(path, local.with_name("other"), [5], waits=False)
    assert resumed(path, local=local.with_name("other")) == 5
    with pytest.warns(UserWarning, match="local step 7.*branch that was left"):
        assert resumed(path, local=local) == 5


def test_a_local_step_goes_on_from_a_damaged_durable_one(path, local, monkeypatch):
    make_run(path, [2, 4])
    with monkeypatch.context() as patch:
        patch.setattr(RunWriter, "claim", down)
        crash(path, local, [7], waits=False)
    (path / "step-00000004/manifest.json").write_text("{")
    assert resumed(path, local=local) == 7


def test_a_resume_deletes_no_step(path, local):
    crash(path, local, range(1, 6), upload_every=2, keep=2)
    with midrun.Checkpointer(path, local=local, keep=2) as ckpt:
        assert_same(ckpt.resume(numbered(0), step=2), (numbered(2), 2))


def test_a_step_that_cannot_be_deleted_holds_up_no_upload(path, local, monkeypatch):
    monkeypatch.setattr(Pruner, "delete", down)
    infos = []
    with (
        pytest.warns(UserWarning, match="Could not clear away"),
        midrun.Checkpointer(path, local=local, keep=1, on_saved=infos.append) as ckpt,
    ):
        for step in range(1, 4):
            ckpt.save(step, numbered(step)), ckpt.wait()
    assert [each.step for each in infos] == [1, 2, 3]


def test_keep_best_uploads_only_the_best_so_far(path, local):
    infos, best = [], ("loss", "min", 1)
    with midrun.Checkpointer(path, local=local, upload_every=100, keep_best=best, on_saved=infos.append) as ckpt:
        for step, loss in enumerate([5, 6, 4, 7, 8, 9], 1):
            ckpt.save(step, numbered(step), metrics={"loss": loss})
            ckpt._wait_for_save(), ckpt._writer._uploader.drain(30)
    assert [each.step for each in infos] == [1, 3, 6]


def went_back_elsewhere(path, local):
    crash(path, local.with_name("other"), [3], first=2)


def went_on_elsewhere(path, local):
    crash(path, local.with_name("other"), [5], upload_every=5)


def went_on_without_a_tier(path, local):
    with midrun.Checkpointer(path) as ckpt:
        ckpt.resume(numbered(0))
        ckpt.save(5, numbered(5))


@pytest.mark.parametrize(
    ("leave", "expected"),
    [
        (went_back_elsewhere, 2),
        (went_on_elsewhere, 5),
        (went_on_without_a_tier, 5),
        (lambda path, local: cli("rollback", path, 2), 2),
        (lambda path, local: cli("rollback", path, 4), 4),
    ],
)
def test_a_branch_that_was_left_is_not_used(path, local, leave, expected):
    crash(path, local, [2, 4, 7], upload_every=4, keep_every=2)
    leave(path, local)
    with pytest.warns(UserWarning, match="local step 7.*branch that was left"):
        assert resumed(path, local=local) == expected


@pytest.mark.parametrize("steps", [[3], []])
def test_going_back_on_the_same_node(path, local, steps):
    crash(path, local, range(1, 8), upload_every=2)
    crash(path, local, steps, first=2)
    assert resumed(path, local=local) == (3 if steps else 7)


def test_going_back_in_the_same_process(path, local):
    with midrun.Checkpointer(path, local=local, upload_every=100, keep_every=2) as ckpt:
        for step in range(1, 6):
            ckpt.save(step, numbered(step))
        assert_same(ckpt.resume(numbered(0), step=2), (numbered(2), 2))
        ckpt.save(3, numbered(30))
    assert ckpt.steps() == [2, 3]
    assert_same(midrun.Checkpointer(path, local=local).resume(numbered(0)), (numbered(30), 3))


def test_a_slow_store_holds_up_no_save_and_local_space_is_bounded(path, local, held, caplog):
    caplog.set_level(logging.INFO, "midrun")
    with midrun.Checkpointer(path, local=local, keep=1, keep_every=8, keep_best=("loss", "min", 1)) as ckpt:
        ckpt.resume(numbered(0))
        for step in range(1, 21):
            ckpt.save(step, numbered(step), metrics={"loss": abs(step - 5)})
            held.reached.wait()
        until(lambda: local_steps(local) == [1, 5, 8, 16, 20])
        assert ckpt.steps() == []
        held.set()
    assert ckpt.steps() == [5, 8, 16, 20]
    assert "no step yet" in caplog.text
    assert_same(midrun.load(path, step=5), numbered(5))


def test_the_last_finite_step_is_uploaded(path, local, held):
    with (
        pytest.warns(UserWarning, match="has NaN"),
        midrun.Checkpointer(path, local=local, upload_every=100, keep_every=100) as ckpt,
    ):
        for step in range(100, 110):
            ckpt.save(step, {"model": [np.full(9, 1 if step < at else np.nan, np.float32) for at in (104, 107)]})
        held.set()
    assert {103, 109} < set(ckpt.steps())


@pytest.mark.parametrize(("first", "kept"), [(1, 4), (3, 2)], ids=["by design", "on the way"])
def test_nan_where_there_was_infinity(path, local, held, first, kept):
    with pytest.warns(UserWarning, match="has"), midrun.Checkpointer(path, local=local, upload_every=100) as ckpt:
        for step in range(1, 9):
            ckpt.save(step, [np.array([1 if step < 5 else np.nan, 1 if step < first else -np.inf])])
        held.set()
    assert kept in ckpt.steps()


def test_nan_in_the_first_step_after_a_resume_is_uploaded(path, local):
    with midrun.Checkpointer(path) as ckpt:
        ckpt.save(1, [np.ones(9)])
    with pytest.warns(UserWarning, match="has NaN"), midrun.Checkpointer(path, local=local, upload_every=100) as ckpt:
        ckpt.resume([np.ones(9)])
        for step in (2, 3, 4):
            ckpt.save(step, [np.full(9, np.nan)])
    assert ckpt.steps() == [1, 2, 4]


@pytest.mark.parametrize("when", ["before the first save", "in an upload", "between uploads"])
def test_a_folder_that_goes_away_for_a_while(path, local, caplog, held, when):
    make_run(path, [1] * (when == "before the first save"))
    with midrun.Checkpointer(path, local=local) as ckpt:
        if not ckpt.resume(numbered(0))[1]:
            ckpt.save(1, numbered(1))
            held.reached.wait() if when == "in an upload" else (held.set(), ckpt.wait())
        away = path.rename(path.with_name("away"))
        held.set()
        for step in range(2, 6):
            ckpt.save(step, numbered(step))
        until(lambda: "Saves go on locally" in caplog.text and local_steps(local)[-1] == 5)
        assert not path.exists()
        away.rename(path)
    assert ckpt.steps()[-1] == 5 and len(ckpt.steps()) <= 3


def test_a_bucket_that_is_down_at_the_end(url, proxy, local):
    ckpt = midrun.Checkpointer(url, local=local, timeout=1)
    ckpt.resume(numbered(0))
    proxy.intercept = lambda request: error(503, "SlowDown")
    assert all(ckpt.save(step, numbered(step)) for step in range(1, 6))
    with pytest.raises(midrun.CheckpointError, match="still on local storage"):
        ckpt.close()
    proxy.intercept = lambda request: None
    assert resumed(url, local=local) == 5


@pytest.mark.parametrize("call", ["posix_fallocate", "mkdir"])
def test_a_full_local_disk_falls_back_to_the_directory(path, local, monkeypatch, call):
    real, is_full = getattr(os, call), False

    def fail(where, *args):
        if is_full and str(local) in (os.readlink(f"/proc/self/fd/{where}") if type(where) is int else str(where)):
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(where, *args)

    monkeypatch.setattr(os, call, fail)
    with (
        pytest.warns(UserWarning, match="straight to.*No space") as told,
        midrun.Checkpointer(path, local=local, upload_every=100, staging_limit=100) as ckpt,
    ):
        state = numbered(0)
        for step in range(1, 6):
            state["w"][:], state["n"], is_full = step, step, step in (2, 3)
            ckpt.save(step, state)
            ckpt._wait_for_save()
    assert ckpt.steps() == [2, 3, 5] and len(told) == 1
    for step in ckpt.steps():
        assert_same(midrun.load(path, step=step), numbered(step))


def test_unchanged_arrays_are_uploaded_once(place, local):
    frozen, infos = np.arange(1 << 20), []
    with midrun.Checkpointer(place, local=local, keep=1, share_unchanged=True, on_saved=infos.append) as ckpt:
        for step in range(1, 5):
            ckpt.save(step, numbered(step) | {"frozen": frozen}), ckpt.wait()
    assert infos[-1].bytes_written < frozen.nbytes / 100 < frozen.nbytes < infos[-1].bytes
    assert_same(midrun.load(place), numbered(4) | {"frozen": frozen})
    with midrun.Checkpointer(place, local=local, keep=1, share_unchanged=True, on_saved=infos.append) as ckpt:
        ckpt.resume(numbered(0) | {"frozen": frozen})
        ckpt.save(5, numbered(5) | {"frozen": frozen})
    assert infos[-1].step == 5 and infos[-1].bytes_written < frozen.nbytes / 100
    assert_same(midrun.load(place), numbered(5) | {"frozen": frozen})


def test_a_step_that_is_saved_again(path, local):
    with midrun.Checkpointer(path, local=local, upload_every=100) as ckpt:
        ckpt.save(1, numbered(1), metrics={"loss": 1})
        assert not ckpt.save(1, numbered(1), force=True)
        assert ckpt.save(1, numbered(2), metrics={"score": 2}, force=True)
    with midrun.Checkpointer(path, local=local) as ckpt:
        assert_same(ckpt.resume(numbered(0)), (numbered(2), 1))
        assert not ckpt.save(1, numbered(2), force=True)
    assert midrun.open(path).metrics == {"loss": 1, "score": 2}


def test_a_second_writer_is_refused(path, local):
    with midrun.Checkpointer(path, local=local) as ckpt:
        ckpt.save(1, numbered(1)), ckpt.wait()
        for other in (local, local.with_name("other")):
            with pytest.raises(midrun.CheckpointError, match="Another"), midrun.Checkpointer(path, local=other) as late:
                late.resume(numbered(0))
                late.save(9, numbered(9))
    assert resumed(path, local=other) == 1


SCRIPT = """
import os, signal, sys, midrun
ckpt = midrun.Checkpointer(sys.argv[1], local=sys.argv[2], upload_every=100, preemption=True)
for step in range(1, 4):
    if step == 3:
        exec(sys.argv[3])
    ckpt.save(step, step)
"""


@pytest.mark.processes
@pytest.mark.parametrize(
    ("end", "status", "step"),
    [("", 0, 3), ("1 / 0", 1, 2), ("os.kill(os.getpid(), signal.SIGTERM)", 128 + signal.SIGTERM, 3)],
)
def test_the_last_step_is_uploaded_however_the_script_ends(path, local, end, status, step):
    python(SCRIPT, path, local, end, status=status)
    assert midrun.load(path) == step


def test_bad_arguments(path, local):
    for options, message in [
        ({"upload_every": 5}, "Pass local="),
        ({"local": local, "upload_every": "often"}, "upload_every"),
        ({"local": "s3://bucket/x"}, "node's own storage"),
        ({"local": True}, "local is the path"),
        ({"local": ""}, "local is the path"),
        ({"local": path}, "run's own folder"),
        ({"local": path / "below"}, "run's own folder"),
    ]:
        with pytest.raises(ValueError, match=message):
            midrun.Checkpointer(path, **options)


def kill_loop(tmp_path, run, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'tests'}", prepend=":")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    rounds = 100 if TORTURE else 12
    print(python("from jobs.tier_job import main; main()", tmp_path, run, rounds, timeout=3600).stdout)


@pytest.mark.processes
def test_kill_loop_on_two_nodes(tmp_path, path, monkeypatch):
    kill_loop(tmp_path, path, monkeypatch)


@pytest.mark.processes
def test_kill_loop_on_two_nodes_with_a_bucket(tmp_path, url, proxy, monkeypatch):
    proxy.intercept = lambda request: "drop" if (tmp_path / "down").exists() else None
    kill_loop(tmp_path, url, monkeypatch)
