"""What a run shows of itself: the log, `on_saved`, progress bars and the version."""

import logging
import os
import pty
import re
import subprocess
import sys
import threading
from contextlib import suppress

import numpy as np
import pytest
from support import command, damage, make_run, numbered, packs, python

import midrun


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "midrun")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "midrun"]


def test_one_line_for_each_resume_save_and_deletion(path, lines):
    with midrun.Checkpointer(path, every=2, keep=1) as ckpt:
        ckpt.resume(numbered(0))
        for step in range(1, 6):
            ckpt.save(step, numbered(step))
    midrun.Checkpointer(path).resume(numbered(0))
    expected = [
        "has no steps; starting from step 0",
        rf"saved step 2 to {path}/step-00000002: [\d.]+ KiB in [\d.]+ s, with training stalled for [\d.]+ s",
        "saved step 4",
        f"deleted step 2 of {path}",
        rf"resumed {path} from step 4 in [\d.]+ s$",
    ]
    assert [bool(re.search(*pair)) for pair in zip(expected, lines(), strict=True)] == [True] * 5


def test_the_resume_line_says_what_was_passed_over(path, lines):
    make_run(path, [1, 2, 3])
    damage(path / "step-00000003", "w")
    with pytest.warns(UserWarning, match="damaged"):
        midrun.Checkpointer(path).resume(numbered(0))
    assert re.search(r"from step 2 in .* passing over step 3 \(damaged\)", lines()[-1])
    midrun.Checkpointer(path).resume(numbered(0), step=1)
    assert lines()[-1].endswith("passing over later steps up to 3")


def on_terminal(code, *arguments):
    """What the code prints to a standard error that is a terminal."""
    ours, theirs = pty.openpty()
    child = subprocess.Popen(command(code, *arguments), stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while data := terminal.read(1 << 16):
            shown += data
    assert child.wait(60) == 0, shown
    return shown.decode()


RESUME = """
import logging, sys, midrun
exec(sys.argv[2])
with midrun.Checkpointer(sys.argv[1]) as ckpt:
    ckpt.save(ckpt.resume({"n": 0})[1] + 1, {"n": 1})
"""


@pytest.mark.processes
@pytest.mark.parametrize(
    ("setup", "resumes", "saves"),
    [
        ("", 1, 0),
        ("logging.basicConfig()", 1, 0),
        ("logging.basicConfig(level=logging.INFO)", 1, 1),
        ("logging.getLogger('midrun').setLevel(logging.WARNING)", 0, 0),
    ],
)
def test_a_terminal_shows_the_resume_line_once(path, setup, resumes, saves):
    assert python(RESUME, path, "").stderr == ""  # a log file gets nothing unasked
    shown = on_terminal(RESUME, path, setup)
    assert (shown.count("from step 1"), shown.count("saved step")) == (resumes, saves)


LONG_CALLS = """
import os, sys, numpy as np, midrun
os.chdir(sys.argv[1])
state, options = {"w": np.ones(1 << 20)}, eval(sys.argv[2])
midrun.save("a", state, overwrite=True, **options)
midrun.load("a", state, **options)
midrun.convert("a", "a.safetensors", overwrite=True, **options)
midrun.load("a.safetensors", **options)
midrun.average(["a", "a"], "b", overwrite=True, **options)
with midrun.Checkpointer("run") as ckpt:
    ckpt.resume(state)
    ckpt.save(1, state, force=True)
midrun.Checkpointer("run").resume(state, **options)
"""


@pytest.mark.processes
def test_progress_bars_appear_on_a_terminal_only(tmp_path):
    shown = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", on_terminal(LONG_CALLS, tmp_path, {"progress": True}))
    complete = re.findall(r"(\w+) \S+ 8\.0/8\.0 MiB", shown)
    assert list(dict.fromkeys(complete)) == ["Saving", "Loading", "Converting", "Averaging", "Resuming"]
    assert "MiB" not in on_terminal(LONG_CALLS, tmp_path, {"progress": False})
    assert python(LONG_CALLS, tmp_path, {"progress": True}).stderr == ""


@pytest.mark.processes
def test_by_default_a_long_load_gets_a_bar(tmp_path):
    code = """
        import sys, time, numpy as np, midrun
        midrun.save(sys.argv[1], {"w": np.ones(9)})
        midrun.load(sys.argv[1], derive={"x": (lambda w: time.sleep(1.5) or w, "w")})
    """
    assert "Loading" in on_terminal(code, tmp_path / "a")


def test_on_saved_sees_each_step_durable_and_not_yet_deleted(path):
    seen = []

    def on_saved(info):
        assert threading.current_thread() is not threading.main_thread()
        assert info.bytes == info.bytes_written == sum(file.stat().st_size for file in packs(info.path))
        assert info.stall_seconds > 0 and info.write_seconds > 0
        seen.append((info.step, info.metrics, midrun.load(info.path)["n"], ckpt.steps()))

    with midrun.Checkpointer(path, keep=1, on_saved=on_saved) as ckpt:
        for step in (1, 2):
            ckpt.save(step, numbered(step), metrics={"loss": np.float32(step)})
    assert seen == [(1, {"loss": 1}, 1, [1]), (2, {"loss": 2}, 2, [1, 2])]


def test_bytes_written_leaves_out_what_is_shared(path):
    infos, state = [], {"frozen": np.arange(1 << 18), "trained": np.zeros(10)}
    with midrun.Checkpointer(path, share_unchanged=True, on_saved=infos.append) as ckpt:
        for step in (4, 5, 6):
            state["trained"] += 1
            ckpt.save(step, state)
    files = [file.stat() for file in packs(infos[-1].path)]
    assert infos[-1].bytes == sum(file.st_size for file in files)
    assert infos[-1].bytes_written == sum(file.st_size for file in files if file.st_nlink == 1) < infos[-1].bytes / 10


@pytest.mark.parametrize("next_call", ["a due save", "a save that is not due", "wait", "close"])
def test_an_exception_in_on_saved_surfaces_once_and_loses_no_step(path, next_call):
    go_on = threading.Event()

    def on_saved(info):
        if go_on.wait(60) and info.step == 2:
            raise KeyError("the tracker is down")

    ckpt = midrun.Checkpointer(path, every=2, on_saved=on_saved)
    ckpt.save(2, numbered(2))
    go_on.set()
    for thread in [each for each in threading.enumerate() if each.name == "midrun-save"]:
        thread.join()
    with pytest.raises(KeyError, match="tracker is down") as raised:
        step = {"a due save": 4, "a save that is not due": 3}.get(next_call)
        ckpt.save(step, numbered(step)) if step else getattr(ckpt, next_call)()
    assert "step 2, which is saved" in raised.value.__notes__[0]
    ckpt.close()
    assert ckpt.steps() == ([2, 4] if next_call == "a due save" else [2])


@pytest.mark.parametrize("call", [lambda c: c.wait(), lambda c: c.close(), lambda c: c.save(9, 9)])
def test_on_saved_cannot_wait_for_itself(path, call):
    with (
        pytest.raises(midrun.CheckpointError, match="on_saved cannot call"),
        midrun.Checkpointer(path, on_saved=lambda info: call(ckpt)) as ckpt,
    ):
        ckpt.save(1, 1)
    assert ckpt.steps() == [1]


@pytest.mark.processes
def test_a_failure_of_the_last_on_saved_fails_the_process(path):
    code = "import sys, midrun; c = midrun.Checkpointer(sys.argv[1], on_saved=lambda _: 1 / 0)\ntry: c.save(1, 1)\n"
    code += "except ZeroDivisionError: sys.exit('on_saved failed')"  # if it was that quick
    assert "on_saved failed" in python(code, path, status=1).stderr and midrun.load(path) == 1


@pytest.mark.processes
def test_the_version():
    printed = subprocess.run([sys.executable, "-m", "midrun", "--version"], capture_output=True, text=True, check=True)
    assert printed.stdout == f"midrun {midrun.__version__}\n" and re.match(r"\d+\.\d+\.\d+", midrun.__version__)
