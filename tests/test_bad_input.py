"""Mistakes get an error that says what to do, and lose nothing."""

import os
import shutil
import subprocess
import threading

import numpy as np
import pytest
from support import command, contents, make_run, numbered, python, resumed
from torch.utils.data import DataLoader

import midrun
from midrun._io.formats.native import commit


@pytest.mark.parametrize("read", [midrun.load, midrun.open])
def test_paths_that_hold_no_checkpoint(tmp_path, read):
    make_run(tmp_path / "run", [1, 2])
    (tmp_path / "empty").mkdir()
    for where, step, message in [
        ("nothing", None, "does not exist"),
        ("empty", None, "It is empty"),
        (".", None, "It holds empty, run"),
        ("run", 3, "no step 3. Its steps are 1, 2"),
        ("run/step-00000001", 2, "is step 1"),
    ]:
        with pytest.raises(midrun.CheckpointNotFound, match=message) as caught:
            read(tmp_path / where, step=step)
        assert isinstance(caught.value, FileNotFoundError)
    with pytest.raises(midrun.CheckpointError, match="Pass the folder that holds it"):
        read(tmp_path / "run/step-00000001/manifest.json")


def test_a_path_that_exists(tmp_path):
    midrun.save(tmp_path / "one", numbered(1))
    make_run(tmp_path / "run", [1])
    for name in ("file", "mine/notes.txt", "site/manifest.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    before = contents(tmp_path)
    for where, overwrite, message in [
        ("one", False, "overwrite=True"),
        ("mine", False, "is not empty"),
        ("file", True, "is a file"),
        ("file/below", True, "A part of the path is a file"),
        ("run", True, "is a run"),
        ("site", True, "that midrun did not write"),
    ]:
        with pytest.raises(midrun.CheckpointError, match=message):
            midrun.save(tmp_path / where, numbered(2), overwrite=overwrite)
    for where, message in [("one", "is one checkpoint"), ("file", "is a file")]:
        with pytest.raises(midrun.CheckpointError, match=message):
            resumed(tmp_path / where)
        with pytest.raises(midrun.CheckpointError, match=message):
            make_run(tmp_path / where, [1])
    assert contents(tmp_path) == before


def test_overwrite_replaces_the_checkpoint_and_keeps_other_files(path):
    midrun.save(path, numbered(1))
    (path / "notes.txt").write_text("mine")
    midrun.save(path, numbered(2), overwrite=True)
    assert midrun.load(path)["n"] == 2 and len(list(path.iterdir())) == 4 and (path / "notes.txt").exists()


@pytest.mark.parametrize("overwrite", [False, True])
def test_two_saves_to_one_path_have_a_clean_winner(path, monkeypatch, overwrite):
    real = commit.Draft.commit

    def overtaken(self, *args, **kwargs):
        monkeypatch.undo()
        midrun.save(path, numbered(2), overwrite=overwrite)
        real(self, *args, **kwargs)

    monkeypatch.setattr(commit.Draft, "commit", overtaken)
    with pytest.raises(midrun.CheckpointError, match="Another writer"):
        midrun.save(path, numbered(1), overwrite=overwrite)
    assert midrun.load(path)["n"] == 2 and len(list(path.iterdir())) == 3


def test_a_second_writer_in_this_process(path):
    with midrun.Checkpointer(path) as first, midrun.Checkpointer(path) as second:
        first.save(1, numbered(1))
        first.wait()
        assert second.resume(numbered(0))[1] == 1
        with pytest.raises(midrun.CheckpointError, match="Another Checkpointer"):
            second.save(2, numbered(-2))
        first.save(2, numbered(2))
        first.close()
        with pytest.raises(midrun.CheckpointError, match="Another writer added step 2"):
            second.save(3, numbered(-3))
    assert resumed(path) == 2


@pytest.mark.processes
def test_a_second_writer_is_refused_until_the_first_dies_though_its_workers_live(path):
    code = """
        import os, sys, midrun
        ckpt = midrun.Checkpointer(sys.argv[1])
        ckpt.save(1, {})
        ckpt.wait()
        if os.fork() == 0:
            print("forked", flush=True)
        sys.stdin.read()
        os._exit(0)
    """
    with subprocess.Popen(command(code, path), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        with pytest.raises(midrun.CheckpointError, match="Another Checkpointer"):
            make_run(path, [2])
        first.kill()
        first.wait()
        assert make_run(path, [2]) == [1, 2]


@pytest.mark.parametrize("every", [1, 4, 7])
def test_a_forgotten_resume(path, every):
    make_run(path, [4])
    before = contents(path)
    with pytest.raises(midrun.CheckpointError, match=r"already has step 4.*ckpt\.resume\(state\)"):
        make_run(path, range(1, 9), every=every, keep=1)
    assert contents(path) == before


@pytest.mark.processes
def test_a_full_disk(tmp_path):
    isolated = ["unshare", "--map-root-user", "--mount"]
    if "CI" not in os.environ and (not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode):
        pytest.skip("needs a mount namespace")
    code = """
        import errno, os, subprocess, sys, numpy as np, midrun
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "none", sys.argv[1]], check=True)
        os.chdir(sys.argv[1])
        small, large = np.arange(1000), np.arange(1_000_000)
        ckpt = midrun.Checkpointer("run", keep=1)
        midrun.save("one", small), ckpt.save(1, small), ckpt.wait()
        files = list(os.walk("."))
        for attempt in (lambda: midrun.save("one", large, overwrite=True), lambda: (ckpt.save(2, large), ckpt.wait())):
            try:
                attempt()
            except midrun.CheckpointError as error:
                print(error.errno == errno.ENOSPC, error)
        assert list(os.walk(".")) == files
        assert (midrun.load("one") == small).all() and (midrun.load("run") == small).all()
        ckpt.save(3, small), ckpt.close()
        assert ckpt.steps() == [3]
    """
    lines = python(code, tmp_path, prefix=isolated).stdout.splitlines()
    assert len(lines) == 2
    assert all(line.startswith("True Could not save") and "intact. Free some space" in line for line in lines)


def test_every_leaf_that_cannot_be_saved_is_named(path):
    cycle = []
    cycle.append(cycle)
    state = {
        "fine": np.ones(2),
        "a": {"lock": threading.Lock(), "fn": [len]},
        "objects": np.array([{}]),
        "masked": np.ma.array([1]),
        "cycle": cycle,
        "keys": {object(): 1},
        "data": DataLoader(range(3)),
    }
    for attempt in (
        midrun.save,
        lambda p, s: midrun.Checkpointer(p).save(1, s),
        lambda p, s: midrun.Checkpointer(p).resume(s),
    ):
        with pytest.raises(midrun.UnsupportedState) as caught:
            attempt(path, state)
        head, *rows = str(caught.value).splitlines()
        assert head == "7 leaves of the state cannot be saved; nothing was changed."
        assert [row.split()[0] for row in rows] == ["a/lock", "a/fn/0", "objects", "masked", "cycle/0", "keys", "data"]
        assert "midrun.register" in rows[0] and "midrun.resumable(loader)" in rows[-1]
    assert not path.exists()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: midrun.save({"w": 1}, p), TypeError, "path comes first"),
        (lambda p: midrun.save("", 1), ValueError, "empty"),
        (lambda p: midrun.save("ftp://127.0.0.1/a", 1), midrun.CheckpointError, "is a URL"),
        (lambda p: midrun.save(p, 1, metadata={"a": np.ones(1)}), midrun.UnsupportedState, "metadata holds a ndarray"),
        (lambda p: midrun.load(p, {}, allow_missing=True), TypeError, "takes patterns"),
        (lambda p: midrun.load(p, cast=True), ValueError, "Pass into="),
        (lambda p: midrun.Checkpointer(p, every=0), ValueError, "at least 1"),
        (lambda p: midrun.Checkpointer(p, every=0.5), TypeError, "whole number"),
        (lambda p: midrun.Checkpointer(p, every="10 epochs"), ValueError, "'10min'"),
        (lambda p: midrun.Checkpointer(p, keep=0), ValueError, "keep must be at least 1"),
        (lambda p: midrun.Checkpointer(p, keep_best="loss"), ValueError, "'min' or 'max'"),
        (lambda p: midrun.Checkpointer(p).save({}, 1), TypeError, "step must be a whole number"),
        (lambda p: midrun.Checkpointer(p).save(-1, {}), ValueError, "at least 0"),
        (lambda p: midrun.Checkpointer(p).save(1, {}, metrics={"a": np.ones(2)}), TypeError, "single numbers"),
        (lambda p: midrun.Checkpointer(p).resume({}, step=1), midrun.CheckpointNotFound, "no steps at all"),
    ],
)
def test_bad_arguments(path, call, error, message):
    with pytest.raises(error, match=message):
        call(path)
    assert not path.exists()


def test_a_closed_checkpointer(path):
    with midrun.Checkpointer(path) as ckpt:
        pass
    ckpt.close()
    with pytest.raises(midrun.CheckpointError, match="is closed"):
        ckpt.save(1, {})


def test_the_string_false_is_not_taken_for_true(path):
    for keyword in ("overlap", "share_unchanged", "preemption"):
        with pytest.raises(TypeError, match=f"{keyword} is True or False"):
            midrun.Checkpointer(path, **{keyword: "false"})
    midrun.save(path, 1)
    for call in (lambda **o: midrun.save(path, 2, **o), lambda **o: midrun.convert(path, path.parent / "b", **o)):
        with pytest.raises(TypeError, match="overwrite is True or False"):
            call(overwrite="false")
    with pytest.raises(TypeError, match="force is True or False"):
        midrun.Checkpointer(path.parent / "run").save(1, 1, force="false")
