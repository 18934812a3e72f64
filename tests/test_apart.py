"""The tests in apart/. Keras, torchax and Accelerate each change their process for good."""

import ast
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from support import ROOT, long

pytestmark = pytest.mark.processes


@pytest.fixture
def run(tmp_path):
    """Runs a file, and checks that each of its tests has passed, unless it is for Keras's other backend."""

    def run(name, python=sys.executable, **environment):
        file, report = ROOT / "tests/apart" / name, tmp_path / "report.xml"
        command = [python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={report}", file]
        environment = os.environ | environment
        result = subprocess.run(command, capture_output=True, text=True, timeout=900, env=environment)
        assert result.returncode == 0, result.stdout[-20000:] + result.stderr[-5000:]
        cases = list(ElementTree.parse(report).iter("testcase"))
        other = "torch" if environment["KERAS_BACKEND"] == "jax" else "jax"
        assert {each.get("message") for case in cases for each in case} <= {f"of the {other} backend"}
        assert sum(len(case) == 0 for case in cases) > len(cases) / 2
        if not {"-m", "-k"} & set(environment.get("PYTEST_ADDOPTS", "").split()):
            functions = {each.name for each in ast.parse(file.read_text()).body if isinstance(each, ast.FunctionDef)}
            ran = {case.get("name").partition("[")[0] for case in cases}
            assert ran == {each for each in functions if each.startswith("test_")}

    return run


@pytest.mark.parametrize(
    ("file", "backend"),
    [
        ("keras_fit.py", "jax"),
        ("keras_state.py", "torch"),
        long("keras_fit.py", "torch"),
        long("keras_state.py", "jax"),
    ],
)
def test_keras(run, file, backend, compiles_once):
    run(file, KERAS_BACKEND=backend)


@pytest.mark.parametrize("file", ["torchax_state.py", "adapters.py", "docstrings.py"])
def test_with_torchax(run, file):
    run(file)


@pytest.mark.libraries
@pytest.mark.parametrize("file", ["trainer.py", "lightning_fit.py"])
def test_trainer(run, file):
    run(file)


@pytest.mark.newest
@pytest.mark.libraries
def test_trainer_4(run):
    """`make table` runs them all. Without it, those in which the two versions' loops differ."""
    if not (folder := ROOT / ".venv/transformers4").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs transformers 4: run `make transformers4`")
    some = "" if os.environ.get("MIDRUN_TABLE") else "-k 'accumulation or epoch or lora or save_only or refused'"
    run("trainer.py", PYTHONPATH=str(folder), PYTEST_ADDOPTS=f"-p no:huggingface_hub -m 'not newest' {some}")


@pytest.fixture
def python():
    """That of the second environment, whose torch is conda-forge's."""
    if not (python := ROOT / ".venv/xla/bin/python").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs PyTorch/XLA and torchvision: run `make xla`")
    return python


def test_vision_models(run, python):
    run("vision_models.py", python, PYTEST_ADDOPTS="--noconftest")


def test_xla(run, tmp_path, python):
    # The first two keep it from asking a metadata address. The flags let the barrier show in the optimized program.
    flags = f"--xla_dump_to={tmp_path} --xla_disable_hlo_passes=cse_barrier_expander"
    environment = {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1", "XLA_FLAGS": flags, "HLO": str(tmp_path)}
    run("torch_xla_run.py", python, PYTEST_ADDOPTS="--noconftest", **environment)
