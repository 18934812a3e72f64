"""A restart does what the user meant, and a mistake does not pass without a word."""

import os
import shutil
import signal
import zipfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from exactness import start, torch_run
from support import ROOT, flip, make_run, numbered, python, resumed
from torch import nn, optim
from torch.optim import lr_scheduler as lr
from torch.utils.serialization import config as serialization

import midrun
from midrun._cli.runs import listing
from midrun._io.storage import folder_at


def scheduled(rate=0.01, length=10, kind="cosine"):
    model = nn.Linear(8, 8)
    opt = optim.AdamW(model.parameters(), rate)
    sched = {
        "cosine": lambda: lr.CosineAnnealingLR(opt, length),
        "warm-up": lambda: lr.LambdaLR(opt, lambda n: n / length),
        "sequential": lambda: lr.SequentialLR(opt, [lr.ConstantLR(opt), lr.CosineAnnealingLR(opt, length)], [4]),
        "steps": lambda: lr.MultiStepLR(opt, [length // 3, length]),
        "none": lambda: None,
    }[kind]()
    state, train = torch_run(model, opt, sched=sched)
    return state, lambda *arguments: (train(*arguments), sched and sched.step(), opt.param_groups[0]["lr"])[2]


@pytest.mark.parametrize("kind", ["cosine", "warm-up", "sequential", "none"])
def test_a_changed_rate_is_told_and_can_win(tmp_path, kind):
    old, new = (start(tmp_path / str(rate), lambda rate=rate: scheduled(rate, kind=kind), 7) for rate in (0.01, 0.0003))
    start(path := tmp_path / "run", lambda: scheduled(kind=kind), 2)
    with pytest.warns(UserWarning, match=r"(?s)lr +0.0003 in the script, 0.01 in the run.*new_settings=True") as caught:
        assert start(path, lambda: scheduled(0.0003, kind=kind), 3) == {3: old[3]}
    assert len(caught) == 1
    # It may stay in the script, or go.
    for stop, options in ((4, {"new_settings": True}), (5, {"new_settings": True}), (7, {})):
        assert start(path, lambda: scheduled(0.0003, kind=kind), stop, **options)[stop] == pytest.approx(new[stop])


@pytest.mark.parametrize("kind", ["cosine", "sequential"])
def test_a_changed_schedule_length(path, kind):
    start(path, lambda: scheduled(kind=kind), 2)
    with pytest.warns(UserWarning, match="T_max +20 in the script, 10 in the run"):
        midrun.Checkpointer(path).resume(scheduled(length=20, kind=kind)[0])
    sched = midrun.Checkpointer(path, new_settings=True).resume(scheduled(length=20, kind=kind)[0])[0]["sched"]
    assert (sched.last_epoch, getattr(sched, "_schedulers", [sched])[-1].T_max) == (2, 20)


def test_changed_milestones(tmp_path):
    new = start(tmp_path / "new", lambda: scheduled(length=15, kind="steps"), 7)
    start(path := tmp_path / "run", lambda: scheduled(kind="steps"), 1)
    with pytest.warns(UserWarning, match="milestones +{5: 1, 15: 1} in the script, {3: 1, 10: 1} in the run"):
        start(path, lambda: scheduled(length=15, kind="steps"), 2)
    for stop, options in ((4, {"new_settings": True}), (7, {})):
        assert start(path, lambda: scheduled(length=15, kind="steps"), stop, **options)[stop] == new[stop]


def test_a_rate_in_optaxs_state(path):
    def build(rate):
        return {"opt": optax.inject_hyperparams(optax.sgd)(rate).init(jnp.ones(2))}, lambda *_: None

    start(path, lambda: build(0.5), 1)
    with pytest.warns(UserWarning, match="learning_rate +0.25 in the script, 0.5 in the run"):
        midrun.Checkpointer(path).resume(build(0.25)[0])
    state, _ = midrun.Checkpointer(path, new_settings=True).resume(build(0.25)[0])
    assert state["opt"].hyperparams["learning_rate"] == 0.25


def test_objects_that_are_trained_already_have_no_new_settings(path):
    state, train = scheduled()
    start(path, lambda: (state, train), 2)
    train(state, 3)
    assert midrun.Checkpointer(path).resume(state)[0]["sched"].last_epoch == 2


def restart(path, stop, **keywords):
    with midrun.Checkpointer(path, keep=2) as ckpt:
        state, first = ckpt.resume({"a": 0, "b": 0}, **keywords)
        for step in range(first + 1, stop + 1):
            ckpt.save(step, state := {key: value + 1 for key, value in state.items()})
    return first, state


@pytest.mark.parametrize(
    ("keywords", "first", "state"),
    [({"step": 2}, 2, {"a": 8, "b": 8}), ({"step": 3}, 3, {"a": 8, "b": 8}), ({"select": "a"}, 3, {"a": 8, "b": 5})],
)
def test_a_keyword_that_is_left_in_the_script_acts_once(path, keywords, first, state):
    restart(path, 3)
    assert restart(path, 6, **keywords)[0] == first
    for stop in (7, 8):
        with pytest.warns(UserWarning, match="already.*Take that out"):
            found = restart(path, stop, **keywords)
    assert found == (7, state)


def test_going_back_again_on_purpose(path):
    make_run(path, [1, 2])
    with midrun.Checkpointer(path) as ckpt:
        ckpt.resume(numbered(0), step=1)
        ckpt.save(2, numbered(2))
    with midrun.Checkpointer(path) as ckpt, pytest.warns(UserWarning, match="call resume a second time"):
        assert [ckpt.resume(numbered(0), step=1)[1] for _ in range(2)] == [2, 1]


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("error", [KeyboardInterrupt(), MemoryError(), SystemExit(1)])
def test_a_save_after_an_interruption_is_set_aside(path, error, step):
    with (
        pytest.raises(type(error)),
        pytest.warns(UserWarning, match="half a step"),
        midrun.Checkpointer(path, keep=1) as ckpt,
    ):
        try:
            ckpt.save(1, numbered(1))
            raise error
        finally:
            ckpt.save(step, numbered(-1), force=True)
    assert resumed(path) == 1 and midrun.load(path / f"interrupted-step-0000000{step}")["n"] == -1
    assert [entry["status"] for entry in listing(folder_at(path))] == ["ok", "interrupted"]


def test_so_is_one_from_a_signal_handler(path):
    with midrun.Checkpointer(path) as ckpt, pytest.warns(UserWarning, match="from a signal handler"):
        previous = signal.signal(signal.SIGUSR2, lambda *_: ckpt.save(1, numbered(-1), force=True))
        ckpt.save(1, numbered(1))
        signal.raise_signal(signal.SIGUSR2)
        signal.signal(signal.SIGUSR2, previous)
    assert resumed(path) == 1


def test_but_not_one_at_the_end_of_an_epoch_or_in_a_run_within_a_handler(path):
    try:
        raise FileNotFoundError
    except FileNotFoundError:
        with midrun.Checkpointer(path) as ckpt:
            ckpt.save(1, numbered(1))
            try:
                next(iter([]))
            except StopIteration:
                ckpt.save(2, numbered(2))
    assert ckpt.steps() == [1, 2]


@pytest.mark.processes
@pytest.mark.parametrize(("presses", "status", "steps"), [(1, 130, [4]), (2, -signal.SIGINT, [])])
def test_ctrl_c(path, presses, status, steps):
    code = """
        import signal, sys, midrun
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with midrun.Checkpointer(sys.argv[1], every=100, preemption=True) as ckpt:
            for step in range(1, 9):
                for _ in range(int(sys.argv[2]) * (step == 4)):
                    signal.raise_signal(signal.SIGINT)
                ckpt.save(step, step)
    """
    assert "Ctrl-C again" in python(code, path, presses, status=status).stderr
    assert midrun.Checkpointer(path).steps() == steps


@pytest.mark.processes
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_failed_last_save_fails_a_child_process(tmp_path, method):
    (tmp_path / "step-00000001").write_text("in the way")
    code = """
        import multiprocessing, sys
        script = f"import midrun; midrun.Checkpointer({sys.argv[1]!r}).save(1, 1)"
        (child := multiprocessing.get_context(sys.argv[2]).Process(target=exec, args=(script, {}))).start()
        child.join()
        sys.exit(child.exitcode)
    """
    assert "a background save failed" in python(code, tmp_path, method, status=1).stderr


@pytest.mark.processes
def test_other_exit_handlers_still_run_and_files_are_flushed(tmp_path):
    (tmp_path / "step-00000001").write_text("in the way")
    code = """
        import atexit, sys
        atexit.register(print, "bye")
        import midrun
        (log := open(sys.argv[1] + "/log", "w")).write("kept")
        (ckpt := midrun.Checkpointer(sys.argv[1])).save(1, 1)
    """
    assert python(code, tmp_path, status=1).stdout == "bye\n" and (tmp_path / "log").read_text() == "kept"


@pytest.mark.parametrize("mangle", [os.path.abspath, os.path.normpath, Path, lambda url: Path(url).resolve() / "a"])
@pytest.mark.parametrize("scheme", ["s3", "gs", "az", "s3a", "https"])
def test_a_url_that_lost_a_slash(tmp_path, monkeypatch, scheme, mangle):
    monkeypatch.chdir(tmp_path)
    for call in (midrun.Checkpointer, midrun.load, lambda path: midrun.save(path, 1)):
        with pytest.raises(ValueError, match=f"{scheme}://bucket/run"):
            call(mangle(f"{scheme}://bucket/run"))
    assert not os.listdir()


def touch(folder, *files):
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_bytes(b"x")


@pytest.mark.parametrize(
    "file",
    ["checkpoint-500/model.safetensors", "global_step9/a.pt", "step_7/.metadata", "epoch=3-step=5.ckpt", "ckpt_500.pt"],
)
def test_resume_in_another_tools_run(path, file):
    touch(path, file)
    with pytest.raises(midrun.CheckpointError, match="another tool's.*start_from"):
        resumed(path)


@pytest.mark.parametrize("file", ["last.ckpt", "model.pt", "version_0/checkpoints/last.ckpt", "checkpoints/step-5.pt"])
def test_resume_beside_what_may_be_a_checkpoint(path, file):
    touch(path, file)
    with pytest.warns(UserWarning, match="starting from step 0, though"):
        assert resumed(path) == 0


@pytest.mark.parametrize("below", ["run", "home/run"])
def test_resume_above_a_run(path, below):
    make_run(path / below, [3])
    with pytest.raises(midrun.CheckpointError, match=f"{below} is a run"):
        resumed(path)
    with midrun.Checkpointer(path / below):  # the script knows of it
        assert resumed(path) == 0


def test_resume_beside_logs_and_data(path):
    touch(
        path,
        "config.yaml",
        "logs/events.out.tfevents.1",
        "00001.npz",
        "samples/500/a.png",
        "train.bin",
        "2026-12-29_10-00/args.pkl",
    )
    assert resumed(path) == 0


def test_an_orbax_item_that_cannot_be_read(tmp_path):
    import orbax.checkpoint as ocp

    items = ocp.args.Composite(state=ocp.args.StandardSave({"w": np.ones(3)}), notes=ocp.args.JsonSave({"a": 1}))
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as orbax:
        orbax.save(old := tmp_path / "old", items)
    for damage in ((old / "state/_METADATA").unlink, lambda: shutil.rmtree(old / "state")):
        damage()
        for read in (
            lambda: midrun.convert(old, tmp_path / "new"),
            lambda: midrun.load(old, {"state": {"w": np.ones(3)}}),
        ):
            with pytest.raises(midrun.CheckpointError, match="cannot read: state"):
                read()
    assert midrun.load(old, select="notes") == {"notes": {"a": 1}}


@pytest.mark.parametrize("sample", ["arrays.npz", "torch.pt", "dcp/__0_0.distcp"])
def test_a_flipped_bit_in_a_zip_archive(tmp_path, sample):
    shutil.copytree(ROOT / "tests/samples", tmp_path, dirs_exist_ok=True)
    flip(file := tmp_path / sample, file.read_bytes().index(np.arange(24.0).tobytes()) + 190)
    source = tmp_path / Path(sample).parts[0]
    for read in (
        midrun.load,
        lambda source: midrun.open(source)["w"][0],
        lambda source: midrun.convert(source, tmp_path / "a"),
    ):
        with pytest.raises(midrun.CorruptCheckpoint, match="CRC"):
            read(source)


def test_a_file_that_torch_wrote_with_no_crc(path):
    with serialization.patch({"save.compute_crc32": False}):
        torch.save({"w": torch.ones(3)}, path)
    assert not any(entry.CRC for entry in zipfile.ZipFile(path).infolist() if "data/" in entry.filename)
    assert midrun.load(path)["w"].tolist() == [1, 1, 1]


def test_a_preemption_waits_for_a_whole_step(path):
    with midrun.Checkpointer(path, every=9, preemption=True) as ckpt:
        signal.raise_signal(signal.SIGUSR1)
        try:
            raise MemoryError
        except MemoryError:
            with pytest.warns(UserWarning, match="half a step"):
                ckpt.save(1, numbered(1))
        with pytest.raises(midrun.Preempted):
            ckpt.save(2, numbered(2))
    assert ckpt.steps() == [2]


@pytest.mark.processes
@pytest.mark.parametrize(("leave", "steps"), [("sys.exit(0)", [1]), ("signal.raise_signal(signal.SIGTERM)", [])])
def test_a_clean_exit_is_no_interruption_unless_a_signal_caused_it(path, leave, steps):
    code = f"""
        import signal, sys, midrun
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        ckpt = midrun.Checkpointer(sys.argv[1])
        try:
            {leave}
        finally:
            ckpt.save(1, 1)
    """
    python(code, path)
    assert midrun.Checkpointer(path).steps() == steps


@pytest.mark.processes
def test_a_save_after_ctrl_c_was_caught_is_set_aside_until_the_loop_goes_on(path):
    code = """
        import contextlib, signal, sys, midrun
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with midrun.Checkpointer(sys.argv[1]) as ckpt:
            ckpt.resume("new")
            ckpt.save(1, "whole")
            with contextlib.suppress(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
            ckpt.save(1, "half", force=True)
            ckpt.save(2, "whole again")
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    """
    assert "after Ctrl-C" in python(code, path).stderr
    folders = ("step-00000001", "interrupted-step-00000001", "step-00000002")
    assert [midrun.load(path / each) for each in folders] == ["whole", "half", "whole again"]
