"""The command line."""

import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import ROOT, cli, contents, damage, long, make_run, numbered, python

import midrun


def in_a_process(*arguments, status=0, **options):
    result = subprocess.run(
        [sys.executable, "-m", "midrun", *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr or arguments[0] == "check"
    return json.loads(result.stdout) if "--json" in arguments else result.stdout + result.stderr


@pytest.mark.exhaustive
def test_ls_verify_and_prune(place):
    with midrun.Checkpointer(place) as ckpt:
        for step in range(1, 7):
            ckpt.save(step, numbered(step), metrics={"loss": abs(step - 2)})
        ckpt.resume(numbered(0), step=4)
        ckpt.save(5, numbered(5))
    assert "loss=1" in cli("ls", place)
    entries = cli("ls", place, "--json")
    assert [(each["step"], each["status"]) for each in entries] == [
        *((n, "ok") for n in range(1, 6)),
        (5, "abandoned"),
        (6, "abandoned"),
    ]
    assert entries[0]["bytes"] > 4000 and entries[0]["metrics"] == {"loss": 1}
    assert cli("verify", place).count(": ok") == 5
    rules = ["--keep", 1, "--keep-best", "loss", "min", 1, "--abandoned"]
    assert "Would delete 4 steps" in cli("prune", place, *rules, "--dry-run")
    assert "No step has the metric" in cli("prune", place, "--keep-best", "los", "min", 1, status=2)
    assert cli("ls", place, "--json") == entries
    cli("prune", place, *rules)
    assert [each["step"] for each in cli("ls", place, "--json")] == [2, 4, 5]  # 4 is pinned


@pytest.mark.exhaustive
def test_damage(tmp_path):
    make_run(tmp_path, [1, 2])
    damage(tmp_path / "step-00000002", "w", 3999)
    results = cli("verify", tmp_path, "--json", status=1)
    assert [each["ok"] for each in results] == [True, False] and "w fails its checksum" in results[1]["problem"]
    cli("verify", tmp_path, "--step", 1)
    before = contents(tmp_path)
    assert "Nothing was deleted" in cli("prune", tmp_path, "--keep", 1, status=1)
    assert contents(tmp_path) == before
    (tmp_path / "step-00000001").rename(tmp_path / "step-00000009")
    assert "holds another step" in cli("prune", tmp_path, "--keep", 1, status=2)


def test_verify_uses_the_checksums_of_a_zip(path):
    torch.save({"w": torch.full((100,), 7, dtype=torch.uint8)}, path)
    cli("verify", path)
    path.write_bytes(path.read_bytes().replace(b"\7" * 100, b"\6" * 100))
    assert "CRC" in cli("verify", path, status=1)


@pytest.mark.exhaustive
def test_show_prints_names_as_text(path):
    name = "[red]\x1b[2J\nx\u202e"
    midrun.save(path, {name: np.array([1, np.nan, -np.inf, 3], "float16"), "note": "\x1b]0;a\x07"}, metadata={name: 1})
    shown = cli("show", path, "--stats")
    assert r"[red]\x1b[2J\nx\u202e  float16[4]" in shown and "1 to 3, 1 NaN, 1 infinite" in shown
    assert not set(shown + cli("show", path, "--select", "[red", status=2)) & set("\x1b\x07\u202e")
    leaf = {"dtype": "float16", "shape": [4], "bytes": 8, "min": 1, "max": 3, "nan": 1, "inf": 1}
    assert cli("show", path, "--stats", "--json")["leaves"][name] == leaf


@pytest.mark.exhaustive
def test_convert_and_diff(tmp_path):
    first = {"a": np.array([3, 4, np.nan], "float32"), "b": np.array([3.0, 4.0]), "c": np.ones(2), "n": 1, "gone": 0}
    midrun.save(tmp_path / "first", {"model": first})
    cli("convert", tmp_path / "first", tmp_path / "a.pt", "--rename", "model=")
    assert "All 5 leaves are the same" in cli("diff", tmp_path / "first", tmp_path / "a.pt", "--rename", "model=")
    midrun.save(tmp_path / "second", {"a": first["a"], "b": np.array([3, 4.5]), "c": np.ones(3), "n": 2, "new": 0})
    found = cli("diff", tmp_path / "a.pt", tmp_path / "second", "--json", status=1)["differences"]
    kinds = {"b": "elements", "c": "shape", "n": "value", "gone": "only in the first", "new": "only in the second"}
    assert {each["name"]: each["kind"] for each in found} == kinds
    assert (found[0]["elements"], found[0]["largest"], found[0]["relative"]) == (1, 0.5, 0.1)
    cli("convert", tmp_path / "a.pt", tmp_path / "half", "--select", "b", "--dtype", "float16")
    assert "float64[2] and float16[2]; 1 elements differ, by up to 0.5" in cli(
        "diff", tmp_path / "second", tmp_path / "half", "--select", "b", status=1
    )
    assert "--overwrite" in cli("convert", tmp_path / "a.pt", tmp_path / "half", status=2)


@pytest.mark.processes
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ls", "nowhere"], "no run of steps"),
        (["show", "nowhere"], "does not exist"),
        (["show", "run", "--step", "5"], "Its steps are 1"),
        (["show", "ftp://a"], "cannot reach"),
        (["convert", "run", "out", "--dtype", "half"], "bfloat16"),
        (["convert", "run", "out", "--rename", "w"], "OLD=NEW"),
        (["prune", "run"], "Say what to keep"),
        (["prune", "run", "--keep", "0"], "at least 1"),
        (["check", "--", "no-such-program"], "cannot be run"),
        (["check", "--", sys.executable, "-c", "exit('broken')"], "broken"),
    ],
)
def test_mistakes(tmp_path, arguments, message):
    make_run(tmp_path / "run", [1])
    assert message in in_a_process(*arguments, status=2, cwd=tmp_path)


@pytest.mark.processes
def test_it_needs_no_framework_and_shows_progress_on_a_terminal(path):
    torch.save({"w": torch.ones(3, dtype=torch.bfloat16)}, path)
    code = "import sys; sys.modules.update(torch=None, jax=None); from midrun._cli.main import main; main()"
    assert "bfloat16[3]" in python(code, "show", path, "--stats").stdout
    screen, terminal = pty.openpty()
    at_once = "import midrun._progress; midrun._progress._DELAY = 0; "
    subprocess.run(
        [sys.executable, "-c", at_once + code, "verify", path],
        stderr=terminal,
        check=True,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(terminal)  # so that reading nothing fails, and does not wait
    assert b"Verifying" in os.read(screen, 1 << 16)
    os.close(screen)


SCRIPT = """
import os, sys, numpy as np, midrun
flaw = sys.argv[1]
if flaw != "unseeded global":
    np.random.seed(0)
rng = np.random.default_rng(None if flaw == "unseeded" else 0)
ckpt = midrun.Checkpointer(f"run{os.getpid()}" if flaw == "another folder" else "run", every=1000)
weights = midrun.load("pretrained.npz")["w"]
state = {"w": weights.copy() if flaw == "a copy" else weights} | ({} if flaw == "forgotten" else {"rng": rng})
with ckpt:
    state, start = ckpt.resume(state) if ckpt.steps() else (state, 0)
    for step in range(start + 1, 3 if flaw == "short" else 10**6):
        weights += rng.random() + np.random.rand()
        ckpt.save(step, state)
        midrun.save("best", {"w": weights}, overwrite=True)
"""


@pytest.mark.processes
@pytest.mark.parametrize(
    ("flaw", "verdict", "step", "words"),
    [
        ("none", "exact", None, "exact over steps 1 to 6, with kills after 2 and 3"),
        ("short", "inconclusive", None, "saved 2 steps"),
        ("a copy", "inconclusive", None, "no saved array changed"),
        ("unseeded", "not deterministic", 1, "rng/state/state"),
        ("unseeded global", "not deterministic", 1, "generator of numpy is not seeded"),
        ("another folder", "state is missing", 1, "starts over"),
        ("forgotten", "state is missing", 3, "['w']"),
    ],
)
def test_check(tmp_path, flaw, verdict, step, words):
    np.savez(tmp_path / "pretrained.npz", w=np.zeros(3))
    make_run(tmp_path / "run", [7])
    before = contents(tmp_path)
    found = in_a_process(
        "check", "--steps", 6, "--json", "--", sys.executable, "-c", SCRIPT, flaw, status=flaw != "none", cwd=tmp_path
    )
    assert (found["verdict"], found["first_difference"]) == (verdict, step)
    assert words in str(found)
    assert contents(tmp_path) == before


UNSAVED = """
import itertools, sys, numpy as np, midrun

class Model:
    w, cache = np.zeros(3), 0
    def __init__(self): self.noise = itertools.count()
    def state_dict(self): return {"w": self.w}
    def load_state_dict(self, state): self.w = state["w"]

with midrun.Checkpointer("run", scratch="model/cache") as ckpt:
    state, start = ckpt.resume({"model": (model := Model())})
    for step in range(start + 1, 99):
        model.cache += sys.argv[1] == "cache"
        model.w = model.w + (model.cache or next(model.noise))
        ckpt.save(step, state)
"""


@pytest.mark.processes
@pytest.mark.parametrize("name", ["cache", "noise"])
def test_check_names_the_attribute_that_differs_first(tmp_path, name):
    found = in_a_process(
        "check", "--steps", 6, "--json", "--", sys.executable, "-c", UNSAVED, name, status=1, cwd=tmp_path
    )
    assert (found["first_difference"], found["leaves"]) == (3, [f"model/{name}", "model/w"])


@pytest.mark.processes
def test_check_names_a_scheduler_that_is_left_out(tmp_path):
    script = (ROOT / "examples/torch_gpt.py").read_text()
    assert '"sched": sched, ' in script
    (tmp_path / "train.py").write_text(script.replace('"sched": sched, ', ""))
    said = in_a_process("check", "--steps", 4, "--", sys.executable, "train.py", "run", status=1, cwd=tmp_path)
    assert "state is missing" in said and "opt/param_groups/0/lr" in said and "put the scheduler in the state" in said


@pytest.mark.processes
@pytest.mark.parametrize("script", ["torch_gpt.py", "nnx_gpt.py", long("keras_text.py"), long("torchax_text.py")])
def test_check_passes_on_the_examples(tmp_path, script, compiles_once):
    assert "exact over steps 1 to 4" in in_a_process(
        "check", "--steps", 4, "--", sys.executable, ROOT / "examples" / script, "run", cwd=tmp_path
    )
    assert not os.listdir(tmp_path)
