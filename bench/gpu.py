"""A short benchmark of a state on the GPU, or with none on the CPU. It needs only torch."""

import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import midrun
from bench import report, workloads

ROUNDS, HAS_GPU = 2, torch.cuda.is_available()


def with_midrun(folder, state, target):
    """Each of these yields after the stall, when the tool is done, and after a restore."""
    with midrun.Checkpointer(folder) as ckpt:
        for step in range(1, ROUNDS + 2):
            yield ckpt.save(step, state)
            yield ckpt.wait()
            yield midrun.load(folder, target)


def with_torch_save(folder, state, target):
    while True:
        folder.mkdir()
        yield torch.save(state, folder / "state.pt")
        yield
        loaded = torch.load(folder / "state.pt", mmap=True, map_location="cpu")
        yield [tensor.copy_(loaded[name]) for name, tensor in target.items()]


def with_dcp(folder, state, target):
    # A kept stager reuses its pinned memory. Staging ends within the call, as a step that follows at once needs.
    stager = DefaultStager(StagingOptions(HAS_GPU, False, False, HAS_GPU))
    while True:
        writer = dcp.FileSystemWriter(folder, thread_count=min(os.cpu_count(), 8), sync_files=False)
        yield (future := dcp.async_save(state, storage_writer=writer, async_stager=stager, no_dist=True))
        yield future.result()
        yield dcp.load(target, checkpoint_id=folder, no_dist=True)


def timed(tool):
    start = time.perf_counter()
    next(tool)
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def sync_and_evict(folder):
    """Returns the seconds of the sync, which the peers leave out."""
    seconds = 0.0
    for file in filter(Path.is_file, folder.rglob("*")):
        with open(file, "rb") as handle:
            start = time.perf_counter()
            os.fsync(handle.fileno())
            seconds += time.perf_counter() - start
            os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return seconds


def main():
    warnings.simplefilter("ignore")
    state = {name: tensor.to("cuda" if HAS_GPU else "cpu") for name, tensor in workloads.tensors("gpt2").items()}
    target, samples = {name: torch.zeros_like(tensor) for name, tensor in state.items()}, defaultdict(list)
    with tempfile.TemporaryDirectory() as root:
        folder = Path(root, "run")
        makers = {"midrun": with_midrun, "torch.save": with_torch_save, "DCP async_save": with_dcp}
        tools = {name: make(folder, state, target) for name, make in makers.items()}
        for _ in range(ROUNDS + 1):
            for name, tool in tools.items():
                stall = timed(tool)
                durable = stall + timed(tool) + sync_and_evict(folder)
                for tensor in target.values():
                    tensor.zero_()
                samples[name].append((stall, durable, timed(tool)))
                assert all(torch.equal(target[key], state[key]) for key in state), name
                shutil.rmtree(folder)
        tools["midrun"].close()
    # The first round warms up.
    means = {name: [statistics.mean(each) for each in zip(*rows[1:], strict=True)] for name, rows in samples.items()}
    rows = [
        [name, *(f"{value:.3f} s, {value / ours:.2f}x" for value, ours in zip(values, means["midrun"], strict=True))]
        for name, values in means.items()
    ]
    print(report.table(["1.49 GB; times as long as midrun", "Stall", "Durable", "Cold restore"], rows))


if __name__ == "__main__":
    main()
