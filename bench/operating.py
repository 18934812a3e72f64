"""What looking for NaN costs a save, and `average` beside a mean that is taken in memory."""

import multiprocessing
import os
import statistics
import time
from unittest import mock

from safetensors.torch import load_file, save_file

import midrun
from bench import memory, workloads
from bench.report import table
from midrun._checkpoint.watch import Watch

STEPS = 5


def measure(folder, rounds):
    return _saves(folder, rounds) + "\n" + _averages(folder)


def _saves(folder, rounds):
    rows = []
    for workload in ("gpt2", "many"):
        state, infos = workloads.tensors(workload), []
        with midrun.Checkpointer(folder / workload, keep=1, on_saved=infos.append) as ckpt:
            for step in range(2 * (4 * rounds + 1)):
                os.sync()
                time.sleep(0.5)
                with mock.patch.object(Watch, "mark", Watch.mark if step % 2 else lambda *_: None):
                    ckpt.save(step, state)
                    ckpt.wait()
        for figure in ("stall_seconds", "write_seconds"):
            without, looking = (statistics.median(getattr(each, figure) for each in infos[n::2]) for n in (2, 3))
            rows.append([f"`{workload}`, {figure[:5]}", f"{without:.3f}", f"{looking:.3f}", f"{looking / without:.2f}"])
    return table(["Seconds", "Without", "Looking for NaN", "Ratio"], rows)


def _averages(folder):
    state = workloads.tensors("gpt2")
    with midrun.Checkpointer(folder / "run") as ckpt:
        for step in range(STEPS):
            for tensor in state.values():
                tensor += 1
            ckpt.save(step, state)
            save_file(state, folder / f"{step}.safetensors")
    del state
    os.sync()
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        results = {name: pool.apply(_timed, (work, folder)) for name, work in _AVERAGES.items()}
    assert workloads.equal(midrun.load(folder / "mean"), load_file(folder / "mean.safetensors"))
    rows = [[name, f"{seconds:.1f}", f"{extra:.0f}"] for name, (seconds, extra) in results.items()]
    return table([f"The mean of {STEPS} steps of 1.49 GB", "Seconds", "Extra memory, MiB"], rows)


def _timed(work, folder):
    start = time.perf_counter()
    extra = memory.extra_mib(lambda: work(folder))
    os.sync()
    return time.perf_counter() - start, extra


def _by_midrun(folder):
    midrun.average(sorted((folder / "run").glob("step-*")), folder / "mean")


def _by_torch(folder):
    """One file at a time."""
    total = {name: tensor.double() for name, tensor in load_file(folder / "0.safetensors").items()}
    for step in range(1, STEPS):
        for name, tensor in load_file(folder / f"{step}.safetensors").items():
            total[name] += tensor
    save_file({name: total.pop(name).div_(STEPS).float() for name in list(total)}, folder / "mean.safetensors")


_AVERAGES = {"midrun.average": _by_midrun, "safetensors and torch, in float64": _by_torch}
