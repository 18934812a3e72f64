"""The examples, through a real kill and a resume."""

import os
import re
import subprocess
import sys

import pytest
from support import ROOT, long

import midrun

pytestmark = pytest.mark.processes


@pytest.mark.parametrize(
    "script", ["torch_gpt.py", "nnx_gpt.py", *map(long, ["keras_text.py", "torchax_text.py", "lightning_lstm.py"])]
)
def test_killed_and_resumed_ends_with_the_same_bits(script, compiles_once):
    arguments = [sys.executable, ROOT / "examples/kill_and_resume.py", ROOT / "examples" / script]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    unbroken, resumed = re.findall(r"weights sha256 (\w+)", result.stdout)
    assert unbroken == resumed
    # An epoch has 50 steps, so the third start is in mid-epoch.
    assert int(re.findall(r"starting after step (\d+)", result.stdout)[2]) % 50 != 0
    assert "midrun:" not in result.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("script", "steps"),
    [("finetune_distilgpt2.py", "12 21 33"), pytest.param("trl_sft.py", "5 9 13", marks=pytest.mark.newest)],
)
def test_a_lora_fine_tune_that_is_killed_three_times(monkeypatch, script, steps):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    scripts = [ROOT / "examples" / name for name in ("kill_and_resume.py", script)]
    command = [sys.executable, *scripts, "--kill-at", *steps.split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    unbroken, resumed = re.findall(r"loss .* weights sha256 \w+", result.stdout)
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


@pytest.mark.long
def test_with_trainer_and_evaluator_both_killed_the_best_step_is_kept(path):
    losses = {}

    def start(job, steps=600):
        script = ROOT / "examples/train_and_evaluate.py"
        return subprocess.Popen(
            [sys.executable, script, job, path, f"--steps={steps}"], stdout=subprocess.PIPE, text=True
        )

    def read(job, until=None):
        """Notes the losses that it prints, and kills it at that step."""
        with job:
            for words in map(str.split, job.stdout):
                losses.update({int(words[1]): float(words[3])} if len(words) == 4 else {})
                if words[1:2] == [str(until)]:
                    job.kill()
        assert job.returncode == (0 if until is None else -9)

    evaluator = start("evaluate")
    assert evaluator.stdout.readline() == "following\n"
    trainer = start("train")
    read(evaluator, until=40)
    read(trainer, until=200)
    # The first evaluator's lease has a minute to run, so the steps that it had not reached stay meanwhile.
    trainer, evaluator = start("train"), start("evaluate")
    read(trainer), read(evaluator)
    best = min(losses, key=losses.get)
    assert sorted(losses) == list(range(20, 601, 20)) and 40 < best < 600
    for lease in path.glob(".followers/*"):
        os.utime(lease, (0, 0))  # that minute is over
    read(start("train", steps=620))
    assert midrun.Checkpointer(path).steps() == [best, 620]
    kept = midrun.open(path, step=best)
    assert kept.metrics == {"val_loss": losses[best]} and all(name.startswith("model/") for name in kept)
