"""Trainers that are killed, and Accelerate and Fabric on two ranks. The scenarios are in jobs/."""

import os
import subprocess
import sys

import pytest
from support import ROOT

pytestmark = [pytest.mark.processes, pytest.mark.libraries, pytest.mark.newest, pytest.mark.long]

# The pretrained models take minutes on two ranks, so only the whole table has those.
JOBS = [["by_hand", "stream,ddp", "tiny,ddp", "tiny,fsdp2"], ["masked,one"]]
if os.environ.get("MIDRUN_TABLE"):
    JOBS += [["stream,fsdp2"], ["masked,ddp"], ["masked,fsdp2"], ["sft,one"], ["sft,ddp"], ["sft,fsdp2"]]
LIGHTNING = [["ddp", "fsdp2", "tensor_parallel", "fabric", "keep_best"]] + [["spawn"]] * bool(
    os.environ.get("MIDRUN_TABLE")
)


@pytest.mark.parametrize("scenarios", JOBS, ids=" ".join)
def test_transformers(run, scenarios):
    run("trainer_job.py", scenarios)


@pytest.mark.parametrize("scenarios", LIGHTNING, ids=" ".join)
def test_lightning(run, scenarios):
    run("lightning_job.py", scenarios)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'tests'}", prepend=":")
    monkeypatch.delenv("HF_HUB_OFFLINE")

    def run(script, scenarios):
        command = [sys.executable, ROOT / "tests/jobs" / script, tmp_path, *scenarios]
        result = subprocess.run(command, capture_output=True, text=True, timeout=900)
        assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-10000:]
        assert [line[7:] for line in result.stdout.splitlines() if line.startswith("passed ")] == scenarios

    return run
