"""Peak resident memory above the state itself, each case in a process of its own."""

import multiprocessing
import re
import shutil
from pathlib import Path

import midrun
from bench import workloads


def measure(folder):
    """MiB for each case, by the size of the state in MiB."""
    results = {}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for copies in (1, 3):
            for case in CASES:
                size, extra = pool.apply(_run, (case, copies, folder / "memory"))
                results.setdefault(size, {})[case] = extra
            shutil.rmtree(folder / "memory")
    return results


def _background(folder, state):
    with midrun.Checkpointer(folder / "run", keep=1) as ckpt:
        for step in range(3):
            ckpt.save(step, state)


CASES = {
    "save": lambda folder, state: midrun.save(folder / "one", state),
    "load": lambda folder, state: midrun.load(folder / "one", state),
    "background": _background,
}


def _run(case, copies, folder):
    state = workloads.tensors("gpt2", copies)
    return sum(tensor.nbytes for tensor in state.values()) >> 20, extra_mib(lambda: CASES[case](folder, state))


def extra_mib(work):
    before = reset_peak()
    work()
    return peak() - before


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")
    return _mebibytes("VmRSS")


def peak():
    return _mebibytes("VmHWM")


def _mebibytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
