"""The examples, through a real kill and a resume."""

import re
import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.parametrize("script", ["torch_gpt.py", "nnx_gpt.py", "keras_text.py", "torchax_text.py"])
def test_killed_and_resumed_ends_with_the_same_bits(script, compiles_once):
    arguments = [sys.executable, ROOT / "examples/kill_and_resume.py", ROOT / "examples" / script]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    unbroken, resumed = re.findall(r"weights sha256 (\w+)", result.stdout)
    assert unbroken == resumed
    # An epoch has 50 steps, so the third start is in mid-epoch.
    assert int(re.findall(r"starting after step (\d+)", result.stdout)[2]) % 50 != 0
    assert "midrun:" not in result.stderr


def test_a_lora_fine_tune_that_is_killed_three_times(monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    scripts = [ROOT / "examples" / name for name in ("kill_and_resume.py", "finetune_distilgpt2.py")]
    command = [sys.executable, *scripts, "--kill-at", "12", "21", "33"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    unbroken, resumed = re.findall(r"mean loss .* weights sha256 \w+", result.stdout)
    assert unbroken == resumed
    assert len(set(re.findall(r"starting after step (\d+)", result.stdout))) == 4
    assert "midrun:" not in result.stderr


def test_published_weights_in_flax(monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    result = subprocess.run(
        [sys.executable, ROOT / "examples/distilgpt2_to_nnx.py"], capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert float(re.search(r"at most (\S+)\.$", result.stdout)[1]) <= 1e-4
