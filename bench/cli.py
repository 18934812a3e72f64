"""The command line on a checkpoint of 5 GB: its peak memory, its time, and what a small read costs."""

import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import midrun
from bench.report import table

LARGEST = 200 << 20
# A child's own peak, since the one that `wait` reports starts at its parent's.
_COMMAND = """
import atexit, re
from midrun._cli.main import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]))
main()
"""


def measure(folder):
    block = np.random.default_rng(0).random(LARGEST // 4 + 24, np.float32)
    state = {f"layer{n}": block[n:][: LARGEST // 4].reshape(-1, 4096) for n in range(24)} | {"small": block[:1000]}
    with midrun.Checkpointer(folder / "run") as ckpt:
        for step in range(100):
            ckpt.save(step, {"small": state["small"]}, metrics={"loss": 1.0})
    midrun.save(folder / "large", state)
    commands = [
        "verify large",
        "convert large large.safetensors",
        "diff large large.safetensors",
        "convert large.safetensors half.pt --dtype bfloat16",
        "convert half.pt half",
        "show half --stats",
        "ls run",
    ]
    rows = []
    for command in commands:
        start = time.perf_counter()
        said = subprocess.check_output([sys.executable, "-c", _COMMAND, *command.split()], cwd=folder, text=True)
        rows.append([f"`{command}`", f"{time.perf_counter() - start:.2f}", str(int(said.split()[-1]) >> 10)])
    reads = [[name, f"{_bytes_read(folder / name) >> 10}"] for name in ("large", "large.safetensors", "half.pt")]
    return table(["Command", "Seconds", "Peak, MiB"], rows) + "\n" + table(["One small leaf of", "KiB read"], reads)


def _bytes_read(path):
    def so_far():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    midrun.open(path)  # for its imports
    before = so_far()
    midrun.load(path, select="small")
    return so_far() - before
