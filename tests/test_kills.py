"""SIGKILL before each call that changes the disk, in turn."""

import itertools
import shutil

import pytest
from support import assert_same, make_run, numbered, python, resumed

import midrun

pytestmark = pytest.mark.processes

# Runs the action in one forked child for each kill point, each in its own copy of the folder.
KILLER = """
import itertools, os, shutil, signal, sys, numpy as np, midrun
def numbered(step): return {"w": np.full(1000, step, np.float32), "n": step}
start, action = sys.argv[1:]
for point in itertools.count():
    folder = shutil.copytree(start, f"{start}-{point}")
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != -signal.SIGKILL:
            sys.exit(status)
        continue
    calls = itertools.count()
    def fatal(real):
        def call(*args):
            if next(calls) == point:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*args)
        return call
    for name in ("mkdir", "pwrite", "fsync", "link", "replace", "unlink", "rmdir"):
        setattr(os, name, fatal(getattr(os, name)))
    exec(action)
    os._exit(0)
"""


def killed_at_every_point(start, action):
    python(KILLER, start, action)
    folders = sorted(start.parent.glob(f"{start.name}-*"), key=lambda folder: int(folder.name.split("-")[1]))
    assert len(folders) > 10
    return folders


def in_run(*lines):
    return "\n  ".join(["with midrun.Checkpointer(folder, keep=2) as ckpt:", *lines])


def switches_once(outcomes, before, after):
    """The old outcome up to some point, and the new one from there on."""
    count = outcomes.count(before)
    return 0 < count < len(outcomes) and outcomes == [before] * count + [after] * (len(outcomes) - count)


def assert_recovers(folder, pinned=()):
    """The run goes on, and no leftover stays."""
    with midrun.Checkpointer(folder, keep=1) as ckpt:
        ckpt.resume(numbered(0))
        ckpt.save(99, numbered(99))
    assert sorted(entry.name for entry in folder.glob("[!a]*")) == [".lock", *pinned, "step-00000099"]
    assert len(list((folder / "step-00000099").iterdir())) == 3


def test_an_overwrite(path):
    midrun.save(path, numbered(1))
    folders = killed_at_every_point(path, "midrun.save(folder, numbered(2), overwrite=True)")
    assert switches_once([midrun.load(folder)["n"] for folder in folders], 1, 2)
    for folder in folders:
        midrun.save(folder, numbered(3), overwrite=True)
        assert len(list(folder.iterdir())) == 3


@pytest.mark.filterwarnings("ignore:midrun. starting from step 0")  # a kill between mkdir and the marker
def test_the_first_save_of_a_run(path):
    path.mkdir()
    folders = killed_at_every_point(path, in_run("ckpt.save(1, numbered(1))"))
    assert switches_once([resumed(folder) for folder in folders], 0, 1)
    for folder in folders:
        assert_recovers(folder)


def test_a_save_and_its_retention(path):
    make_run(path, [1, 2])
    folders = killed_at_every_point(path, in_run("ckpt.save(3, numbered(3))"))
    assert switches_once([resumed(folder) for folder in folders], 2, 3)
    for folder in folders:
        steps = midrun.Checkpointer(folder).steps()
        assert steps in ([1, 2], [1, 2, 3], [2, 3])
        assert [resumed(folder, step=step) for step in steps] == steps
        assert_recovers(folder)


@pytest.mark.parametrize("step", [6, 10])
def test_going_back(path, step):
    make_run(path, [5, 10, 15])
    action = in_run("ckpt.resume(numbered(0), step=5)", f"ckpt.save({step}, numbered(-1))")
    folders = killed_at_every_point(path, action)
    outcomes = [{s: midrun.load(f, step=s)["n"] for s in midrun.Checkpointer(f).steps()} for f in folders]
    assert [each for each, _ in itertools.groupby(outcomes)] == [{5: 5, 10: 10, 15: 15}, {5: 5}, {5: 5, step: -1}]
    for folder, outcome in zip(folders, outcomes, strict=True):
        is_pinned = any(folder.glob("step-00000005/*.pin"))
        assert is_pinned or 15 in outcome
        assert_recovers(folder, ["step-00000005"] * is_pinned)
        if 15 not in outcome:
            assert [midrun.load(aside)["n"] for aside in sorted(folder.glob("abandoned-*"))] == [10, 15]
        shutil.rmtree(folder)


@pytest.mark.filterwarnings("ignore:midrun")
def test_a_step_that_a_kill_left_half_set_aside_counts_for_no_retention(path):
    """Its folder may outlast it: with someone else's file in it, or in a store that lists empty folders."""
    make_run(path, [5, 15])
    (path / "step-00000015/notes.txt").touch()
    for folder in killed_at_every_point(path, in_run("ckpt.resume(numbered(0), step=5)", "ckpt.save(6, numbered(6))")):
        with midrun.Checkpointer(folder, keep=1) as ckpt:
            step = ckpt.resume(numbered(0))[1] + 1
            ckpt.save(step, numbered(step))
        assert resumed(folder) == step


def test_slimming(path):
    make_run(path, [2])
    midrun.open(path).add_metrics({"late": 1})
    action = "with midrun.Checkpointer(folder, keep_every=2, slim='w') as ckpt: ckpt.save(3, numbered(3))"
    folders = killed_at_every_point(path, action)
    assert switches_once([list(midrun.load(folder, step=2)) for folder in folders], ["w", "n"], ["w"])
    for folder in folders:
        make_run(folder, [resumed(folder) + 1], keep_every=2, slim="w")
        assert_same(midrun.load(folder, step=2), {"w": numbered(2)["w"]})
        assert midrun.open(folder, step=2).metrics == {"late": 1} and len(list(folder.glob("*2/*"))) == 4


def test_adding_metrics(path):
    make_run(path, [1])
    action = "for n in (1, 2, 3): midrun.open(folder).add_metrics({'a': n, 'b': n})"
    folders = killed_at_every_point(path, action)
    outcomes = [each for each, _ in itertools.groupby(midrun.open(folder).metrics for folder in folders)]
    assert outcomes == [{}, *({"a": n, "b": n} for n in (1, 2, 3))]
    for folder in folders:
        assert_recovers(folder)
