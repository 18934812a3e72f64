"""`make test-gpu`: the demo, the GPU tests and the benchmarks, with what is installed, into one report."""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
NEEDED = ["bitmath", "ml_dtypes", "pytimeparse2", "msgspec", "numpy", "pytest", "torch", "xxhash"]
PYTEST = "-m pytest -v -ra --tb=short -p no:cacheprovider --continue-on-collection-errors"
# Each with its limit in seconds.
PARTS = {
    "Demo": (120, ["examples/kill_and_resume.py"]),
    "Tests": (900, [*PYTEST.split(), "tests/gpu"]),
    "Tests of tensors and the loss": (120, [*PYTEST.split(), "tests/test_torch.py", "tests/test_cross_entropy.py"]),
    "Benchmark of saves": (400, ["-m", "bench.gpu"]),
    "Benchmark of recompute": (120, ["-m", "bench.gpu_recompute"]),
}


def run(arguments, limit):
    """The outcome and the output. JAX must leave some of the GPU to torch."""
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "HF_HUB_OFFLINE": "1"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, **options) as process:
        try:
            output, _ = process.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return "ran out of time", process.communicate()[0]
    return "failed" if process.returncode else "passed", output


def machine():
    import torch

    names = ("torch", "jax", "numpy", "transformer_engine")
    versions = [f"{name} {importlib.metadata.version(name)}" for name in names if importlib.util.find_spec(name)]
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    found = ", ".join(gpus) or "**No GPU**: what needs one is skipped, and the benchmark ran on the CPU"
    return f"{found}. Python {platform.python_version()}, {', '.join(versions)}."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    report = parser.parse_args().report
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Install that, or name another Python in PYTHON=.")
    sections, outcomes = [f"# midrun on this machine\n\n{machine()}\n"], []
    for name, (limit, arguments) in PARTS.items():
        start = time.monotonic()
        outcome, output = run(arguments, limit)
        outcomes.append(outcome)
        title = f"{name}: {outcome}, {time.monotonic() - start:.0f} s"
        sections.append(f"## {title}\n\n```\n{output.strip()}\n```\n")
        report.write_text("\n".join(sections), "utf-8")
        print(title, flush=True)
    print(f"The report is {report}.")
    sys.exit(any(outcome != "passed" for outcome in outcomes))


if __name__ == "__main__":
    main()
