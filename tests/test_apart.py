"""The tests in apart/. Keras picks its backend once for each process, and torchax changes torch for good."""

import os
import subprocess
import sys

import pytest
from support import ROOT


def run(file, python=sys.executable, **environment):
    arguments = [python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", ROOT / "tests/apart" / file]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=900, env=os.environ | environment)
    assert result.returncode == 0, result.stdout[-20000:] + result.stderr[-5000:]


@pytest.mark.parametrize("backend", ["jax", "torch"])
@pytest.mark.parametrize("file", ["keras_state.py", "keras_fit.py"])
def test_keras(file, backend, compiles_once):
    run(file, KERAS_BACKEND=backend)


def test_torchax():
    run("torchax_state.py")


@pytest.fixture
def python():
    """That of the second environment, whose torch is conda-forge's."""
    if not (python := ROOT / ".venv/xla/bin/python").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs PyTorch/XLA and torchvision: run `make xla`")
    return python


def test_vision_models(python):
    run("vision_models.py", python, PYTEST_ADDOPTS="--noconftest")


def test_xla(tmp_path, python):
    # The first two keep it from asking a metadata address. The flags let the barrier show in the optimized program.
    flags = f"--xla_dump_to={tmp_path} --xla_disable_hlo_passes=cse_barrier_expander"
    environment = {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1", "XLA_FLAGS": flags, "HLO": str(tmp_path)}
    run("torch_xla_run.py", python, PYTEST_ADDOPTS="--noconftest", **environment)
