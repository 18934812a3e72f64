"""Trainers that are killed three times, and Accelerate on two ranks. The scenarios are in jobs/trainer_job.py."""

import os
import subprocess
import sys

import pytest
from support import ROOT

pytestmark = [pytest.mark.processes, pytest.mark.libraries, pytest.mark.newest]

# The pretrained models take minutes on two ranks, so only `make table` runs those.
JOBS = [["by_hand", "stream,ddp", "tiny,ddp", "tiny,fsdp2"], ["masked,one"]]
if os.environ.get("MIDRUN_TABLE"):
    JOBS += [["stream,fsdp2"], ["masked,ddp"], ["masked,fsdp2"], ["sft,one"], ["sft,ddp"], ["sft,fsdp2"]]


@pytest.mark.parametrize("scenarios", JOBS, ids=" ".join)
def test_the_job_ends_as_an_unbroken_one(tmp_path, monkeypatch, scenarios):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'tests'}", prepend=":")
    monkeypatch.delenv("HF_HUB_OFFLINE")
    command = [sys.executable, ROOT / "tests/jobs/trainer_job.py", tmp_path, *scenarios]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-10000:]
    assert [line[7:] for line in result.stdout.splitlines() if line.startswith("passed ")] == scenarios
