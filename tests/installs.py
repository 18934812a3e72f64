"""`make installs`: the wheel and a git URL, in fresh environments outside the checkout. Arguments: other Pythons."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
STATES = {
    "numpy": "import numpy as np; make = lambda n: np.full(3, n)",
    "torch==2.13.0": "import torch; make = lambda n: torch.full((3,), n)",
    "jax": "import jax; make = lambda n: jax.numpy.full(3, n)",
}
RUN = """
import midrun, sys
with midrun.Checkpointer("run") as ckpt:
    state, step = ckpt.resume({"w": make(0)})
    assert state["w"].tolist() == [step] * 3 and step == int(sys.argv[1]) and "site-packages" in midrun.__file__
    ckpt.save(step + 1, {"w": make(step + 1)})
"""
IMPORT = "import time; start = time.perf_counter(); import midrun; print(time.perf_counter() - start)"


def check(python, source, framework):
    with tempfile.TemporaryDirectory() as folder:

        def run(*words):
            return subprocess.run(words, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

        run(python, "-m", "venv", "env")
        run("env/bin/pip", "install", "--quiet", source, framework)
        for step in "01":
            run("env/bin/python", "-W", "error:midrun", "-c", STATES[framework] + RUN, step)
        run("env/bin/midrun", "verify", "run")
        seconds = sorted(float(run("env/bin/python", "-c", IMPORT)) for _ in range(5))[2]
        print(f"{run('env/bin/python', '-V')}, {framework}, {source[:3]}: resumed; import {seconds:.2f} s", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as dist:
        subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", dist, ROOT], check=True)
        for source in (f"file://{next(Path(dist).iterdir())}", f"git+file://{ROOT}"):
            for python in (sys.executable, *sys.argv[1:]):
                for framework in STATES:
                    if python == sys.executable or "torch" not in framework:
                        check(python, source, framework)
