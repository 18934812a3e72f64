"""Schedules, retention, going back, and the background."""

import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import assert_same, contents, damage, make_run, numbered, packs, python, resumed

import midrun
from midrun._checkpoint import save, trigger
from midrun._io.formats.native import commit


def test_a_fresh_run_gets_its_state_back_and_writes_nothing(path):
    state = numbered(7)
    with midrun.Checkpointer(path, every=5) as ckpt:
        restored, step = ckpt.resume(state)
        assert restored is state and step == 0 and ckpt.steps() == []
        # A save that is not due does not even look at the state.
        assert ckpt.save(1, object()) is False
    assert not path.exists()


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"every": 3}, [3, 6, 9]),
        ({"keep": 2}, [9, 10]),
        ({"keep": 2, "keep_every": 4}, [4, 8, 9, 10]),
        ({"every": 3, "keep_every": 4}, [4, 8, 9]),
    ],
)
def test_what_is_saved_and_kept(path, options, kept):
    assert make_run(path, range(1, 11), **options) == kept
    assert sorted(entry.name for entry in path.glob("step-*")) == [f"step-{step:08d}" for step in kept]


def test_every_as_a_duration(path, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(trigger, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with midrun.Checkpointer(path, every="10min") as ckpt:
        for step in range(1, 10):
            clock.now += 250
            ckpt.save(step, {})
    assert ckpt.steps() == [3, 6, 9]


@pytest.mark.parametrize(("share", "stall"), [("2%", 0.5), (" 10 %", 0.5), ("2%", 0.125), ("0.5%", 0.0625)])
def test_every_as_a_share_of_the_time(path, monkeypatch, share, stall):
    class Stalls:
        def state_dict(self):
            clock.now += stall
            return {}

        def load_state_dict(self, state): ...

    clock, saves = SimpleNamespace(now=0), 0
    for module in (trigger, save):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now, time=lambda: 0))
    with midrun.Checkpointer(path, every=share, keep=1) as ckpt:
        for step in range(1, 2001):
            clock.now += 0.25
            saves += ckpt.save(step, Stalls())
            ckpt.wait()
    assert 100 * saves * stall / clock.now == pytest.approx(float(share.strip(" %")), rel=0.06)


def test_with_a_share_no_save_is_due_while_one_is_being_written(path, gate):
    with midrun.Checkpointer(path, every="99%") as ckpt:
        assert [ckpt.save(step, step) for step in range(1, 1000)] == [True] + [False] * 998
        gate.set()


@pytest.mark.parametrize("every", ["0%", "100%", "-2%", "2,5%", "%", "two%"])
def test_a_bad_share(path, every):
    with pytest.raises(ValueError, match="above '0%' and below '100%'"):
        midrun.Checkpointer(path, every=every)


@pytest.mark.parametrize(("direction", "kept"), [("min", [2, 5, 7]), ("max", [1, 4, 7])])
def test_keep_best_across_a_restart(path, direction, kept):
    losses = {1: 0.9, 2: torch.tensor(0.1), 3: float("nan"), 4: 0.8, 5: np.float32(0.2), 6: 0.5}
    for steps in ([1, 2, 3], [4, 5, 6]):
        with midrun.Checkpointer(path, every=100, keep_best=("loss", direction, 2)) as ckpt:
            ckpt.resume(numbered(0))
            assert not ckpt.save(steps[0], numbered(0), metrics={"other": 1})
            assert all(ckpt.save(step, numbered(step), metrics={"loss": losses[step]}) for step in steps)
            if steps[-1] == 6:
                ckpt.save(7, numbered(7), force=True)
    assert ckpt.steps() == kept


def test_retention_deletes_only_what_midrun_wrote(path):
    make_run(path, [1])
    for name in ("notes.txt", "step-00000001/tokenizer.json", "step-00000001/model.safetensors"):
        (path / name).write_text("mine")
    assert make_run(path, [2], keep=1) == [2]
    assert contents(path / "step-00000001") == {"tokenizer.json": b"mine", "model.safetensors": b"mine"}
    assert (path / "notes.txt").read_text() == "mine"


@pytest.fixture
def gate(monkeypatch):
    """Holds background saves before they write anything, until it is set."""
    event, enter = threading.Event(), commit.Draft.begin
    monkeypatch.setattr(commit.Draft, "begin", lambda self: (event.wait(60), enter(self)))
    yield event
    event.set()


def test_the_checkpoint_holds_the_values_at_the_call(path, gate):
    state = {"torch": torch.ones(100_000), "numpy": np.ones(3), "log": [1], "nested": {"n": 1}}
    with midrun.Checkpointer(path) as ckpt:
        assert ckpt.save(1, state)
        state["torch"] += 1
        state["numpy"] += 1
        state["log"].append(2)
        state["nested"]["n"] = 2
        assert ckpt.steps() == []
        gate.set()
    expected = {"torch": np.ones(100_000, "f4"), "numpy": np.ones(3), "log": [1], "nested": {"n": 1}}
    assert_same(midrun.load(path), expected)


def test_a_state_that_changes_size(path):
    with midrun.Checkpointer(path) as ckpt:
        for step, size in enumerate([10, 3_000_000, 5]):
            ckpt.save(step, np.arange(size))
    for step, size in enumerate([10, 3_000_000, 5]):
        assert_same(midrun.load(path, step=step), np.arange(size))


def draws():
    return random.gauss(0, 1), np.random.normal(), torch.rand(()).item()


def test_global_generators_are_restored_and_saving_leaves_them_alone(path):
    def seed():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        draws()

    seed()
    expected = draws()
    seed()
    make_run(path, [1])
    assert draws() == expected
    midrun.load(path, numbered(0))
    assert draws() != expected
    resumed(path)
    assert draws() == expected


def test_resume_writes_nothing(path):
    make_run(path, [5, 10])
    before = contents(path)
    assert resumed(path, step=5) == 5
    assert contents(path) == before and resumed(path) == 10


@pytest.mark.parametrize("next_step", [6, 10, 12, 20])
def test_going_back_abandons_the_later_steps_and_destroys_none(path, next_step):
    make_run(path, [5, 10, 15])
    with midrun.Checkpointer(path, keep=2) as ckpt:
        ckpt.resume(numbered(0), step=5)
        assert ckpt.steps() == [5, 10, 15]
        ckpt.save(next_step, numbered(-1))
        ckpt.wait()
        assert ckpt.steps() == [5, next_step] and midrun.load(path)["n"] == -1
        for step in range(next_step + 1, 23):
            ckpt.save(step, numbered(step))
    assert ckpt.steps() == [5, 21, 22]
    assert [midrun.load(folder)["n"] for folder in sorted(path.glob("abandoned-*"))] == [10, 15]


def test_saving_at_or_below_the_current_step(path):
    make_run(path, [5, 10])
    with midrun.Checkpointer(path) as ckpt:
        ckpt.resume(numbered(0))
        with pytest.raises(midrun.CheckpointError, match=r"already has step 10.*resume"):
            ckpt.save(10, numbered(0))
        for step in (5, 7):
            with pytest.raises(midrun.CheckpointError, match=r"is at step 10.*resume\(state, step="):
                ckpt.save(step, numbered(0), force=True)
    assert resumed(path) == 10


def test_forcing_the_same_step(path):
    with midrun.Checkpointer(path) as ckpt:
        state = numbered(1)
        assert ckpt.save(1, state, metrics={"loss": 1})
        assert ckpt.save(1, state, force=True) is False
        for change in (lambda: state["w"].__setitem__(-1, 9), lambda: state.update(n=1.0), random.random):
            change()
            assert ckpt.save(1, state, force=True) is True
        assert ckpt.save(1, state, metrics={"acc": 2}, force=True) is True
    assert len(packs(path / "step-00000001")) == 1 and midrun.open(path).metrics == {"loss": 1, "acc": 2}
    before = contents(path)
    with midrun.Checkpointer(path) as ckpt:
        restored, step = ckpt.resume(numbered(0))
        assert ckpt.save(step, restored, force=True) is False
    assert_same(restored, state)
    assert contents(path) == before


def test_a_damaged_step_is_passed_over_then_set_aside(path):
    make_run(path, [1, 2])
    damage(path / "step-00000002", "w")
    with midrun.Checkpointer(path, keep=1) as ckpt:
        with pytest.warns(UserWarning, match="trying step 1.*step-00000002 is damaged: w fails its checksum"):
            state, step = ckpt.resume(numbered(0))
        assert_same((state, step), (numbered(1), 1))
        ckpt.save(2, numbered(2))
    assert resumed(path) == 2 and len(list(path.glob("abandoned-*"))) == 1


@pytest.mark.parametrize("call", ["wait", "close", "steps", "save", "resume"])
def test_a_background_failure_is_raised_by_the_next_call(path, call):
    make_run(path, [2])
    (path / "step-00000004").write_text("in the way")
    ckpt = midrun.Checkpointer(path, every=2, keep=1)
    ckpt.resume(numbered(0))
    assert ckpt.save(4, numbered(4))
    for thread in threading.enumerate():
        if thread.name == "midrun-save":
            thread.join()
    with pytest.raises(midrun.CheckpointError, match=r"Could not save step 4.*Earlier steps are intact"):
        getattr(ckpt, call)(*{"save": (5, numbered(5)), "resume": (numbered(0),)}.get(call, ()))
    assert ckpt.steps() == [2]
    if call != "close":
        ckpt.save(6, numbered(6))
        ckpt.close()
        assert resumed(path) == 6


@pytest.mark.processes
def test_at_exit_the_last_save_finishes_and_a_failure_is_printed(tmp_path):
    code = """
        import sys, numpy as np, midrun
        ckpt = midrun.Checkpointer(sys.argv[1])
        ckpt.save(1, np.arange(10_000_000))
    """
    assert python(code, tmp_path / "good").stderr == ""
    assert midrun.open(tmp_path / "good")[""][-1] == 9_999_999
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad/step-00000001").write_text("in the way")
    printed = python(code, tmp_path / "bad", status=1).stderr
    assert "a background save failed" in printed and "Could not save step 1" in printed


def test_a_relative_path_survives_chdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with midrun.Checkpointer("a/b/") as ckpt:
        monkeypatch.chdir("/")
        ckpt.save(1, numbered(1))
    assert resumed(tmp_path / "a/b") == 1


def test_a_count_that_jumps_over_the_multiples(path):
    assert make_run(path, range(1, 40, 6), every=10) == [13, 25, 31]


def test_without_resume_retention_spares_what_was_there(path):
    make_run(path, [4, 5])
    with pytest.warns(UserWarning, match="resume was not called"):
        assert make_run(path, [100, 200], keep=1) == [4, 5, 200]
    assert make_run(path, [201], keep=1) == [201]


def test_a_misspelled_metric_is_pointed_out(path):
    with midrun.Checkpointer(path, every=9, keep_best=("val_loss", "min", 1)) as ckpt:
        ckpt.save(1, 1, metrics={"train_loss": 1})
        with pytest.warns(UserWarning, match="misspelled"):
            ckpt.save(2, 2, metrics={"val/loss": 1})


def test_a_linked_step_is_never_changed_through_the_link(tmp_path):
    make_run(tmp_path / "a", [1])
    (tmp_path / "b").mkdir()
    (tmp_path / "b/step-00000001").symlink_to(tmp_path / "a/step-00000001")
    with midrun.Checkpointer(tmp_path / "b", keep=1) as ckpt:
        ckpt.resume(numbered(0))
        assert not ckpt.save(1, numbered(1), force=True)
        with pytest.raises(midrun.CheckpointError, match="is a link"):
            ckpt.save(1, numbered(7), force=True)
        ckpt.save(2, numbered(2))
    assert ckpt.steps() == [2] and resumed(tmp_path / "a") == 1


def test_steps_that_were_tampered_with_do_not_pass_silently(path):
    make_run(path, [1])
    (path / "step-00000001").rename(path / "step-00000009")
    with pytest.raises(midrun.CheckpointError, match="holds step 1"):
        resumed(path)
    for file in (path / "step-00000009").iterdir():
        file.unlink()
    with pytest.warns(UserWarning, match="It is empty"):
        assert resumed(path) == 0
    (path / "step-00000010").symlink_to(path / "nowhere")
    with pytest.raises(midrun.CorruptCheckpoint):
        resumed(path)


def test_forcing_a_step_that_lost_a_pack_writes_it_again(path):
    with midrun.Checkpointer(path) as ckpt:
        ckpt.save(1, numbered(1))
        ckpt.wait()
        next(path.glob("*/*.safetensors")).unlink()
        assert ckpt.save(1, numbered(1), force=True)
    assert resumed(path) == 1


def test_calls_do_not_overlap(path):
    class Meddler:
        def state_dict(self):
            other.start()
            other.join(0.2)
            assert other.is_alive()
            with pytest.raises(midrun.CheckpointError, match="in the middle of another call"):
                ckpt.save(3, 3)
            return {}

        def load_state_dict(self, state): ...

    with midrun.Checkpointer(path) as ckpt:
        other = threading.Thread(target=ckpt.save, args=(2, 2))
        ckpt.save(1, Meddler())
        other.join()
    assert ckpt.steps() == [1, 2]


@pytest.mark.processes
def test_a_save_from_an_exit_handler_is_finished(path):
    python("import atexit, sys, midrun; atexit.register(midrun.Checkpointer(sys.argv[1]).save, 1, 1)", path)
    assert midrun.load(path) == 1


@pytest.mark.processes
def test_a_failure_in_a_forked_child_is_printed(path):
    code = """
        import multiprocessing, os, sys, numpy as np, midrun
        os.pwrite = lambda *_: 1 / 0
        ckpt = midrun.Checkpointer(sys.argv[1])
        multiprocessing.get_context("fork").Process(target=ckpt.save, args=(1, np.ones(1))).start()
    """
    assert "a background save failed" in python(code, path).stderr


def test_a_reader_beside_a_writer_that_prunes(path):
    class Slow:
        def state_dict(self):
            if ckpt.steps() == [1]:
                ckpt.save(2, {"w": np.full(3, 2), "slow": {}})
                ckpt.wait()
            return {}

        def load_state_dict(self, state): ...

    with midrun.Checkpointer(path, keep=1) as ckpt:
        ckpt.save(1, {"w": np.full(3, 1), "slow": {}})
        ckpt.wait()
        opened = midrun.open(path)
        assert midrun.load(path, {"w": np.full(3, 0), "slow": Slow()})["w"].tolist() == [2, 2, 2]
    with pytest.raises(midrun.CheckpointNotFound, match="deleted or replaced"):
        opened["w"][0]


@pytest.mark.filterwarnings("ignore:midrun")
def test_a_later_step_that_was_emptied_by_hand_counts_for_no_retention(path):
    with midrun.Checkpointer(path, keep=1, keep_every=4) as ckpt:
        ckpt.save(4, 4), ckpt.save(7, 7), ckpt.wait()
        for file in (path / "step-00000007").iterdir():
            file.unlink()
        assert ckpt.resume(0) == (4, 4)
        ckpt.save(5, 5)
    assert ckpt.steps() == [4, 5]
