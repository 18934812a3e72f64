"""Times every tool in turn, round after round, so that the machine's drift falls on all alike."""

import gc
import os
import shutil
import statistics
import sys
import time
from collections import defaultdict

import jax
import jax.numpy as jnp
import torch

from bench import workloads
from bench.tools import Limit, Midrun, MidrunSave


def measure(workload, kinds, folder, rounds):
    """For each tool's name, the median seconds of each figure. A first round warms up and is left out."""
    state = workloads.tensors(workload)
    arrays = jax.block_until_ready({name: jnp.array(tensor.numpy()) for name, tensor in state.items()})
    shapes = {name: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding) for name, a in arrays.items()}
    target = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    tools = [kind(arrays, shapes) if kind.framework == "jax" else kind(state, target) for kind in kinds]
    samples = {tool.name: defaultdict(list) for tool in tools}
    for number in range(rounds + 1):
        for index, tool in enumerate(tools):
            print(f"{workload}, round {number} of {rounds}: {tool.name}", file=sys.stderr)
            for figure, seconds in one_round(tool, folder / f"{workload}-{index}", state, target).items():
                samples[tool.name][figure] += [seconds] * (number > 0)
    for tool in tools:
        tool.close()
    return {name: {key: statistics.median(values) for key, values in each.items()} for name, each in samples.items()}


def one_round(tool, folder, state, target):
    figures = {}
    start = settle()
    tool.save(folder)
    figures["stall"] = time.perf_counter() - start
    tool.finish()
    if not isinstance(tool, Midrun | MidrunSave | Limit):
        each_file(folder, os.fsync)
    # The limit is the write alone, without the copy.
    figures["durable"] = time.perf_counter() - start - figures["stall"] * isinstance(tool, Limit)
    for figure in ("cold", "warm"):
        for tensor in target.values():
            tensor.zero_()
        tool.cached = figure == "warm"
        each_file(folder, read_all if tool.cached else evict)
        start = settle()
        restored = tool.load(folder)
        figures[figure] = time.perf_counter() - start
        if not isinstance(tool, Limit):
            workloads.assert_equal(restored, state)
        del restored
    shutil.rmtree(folder)
    return figures


def settle():
    os.sync()
    gc.collect()
    time.sleep(0.5)  # for the device to finish discarding the previous tool's blocks
    return time.perf_counter()


def each_file(folder, action):
    for file in folder.rglob("*"):
        if file.is_file():
            with open(file, "rb") as handle:
                action(handle.fileno())


def evict(descriptor):
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def read_all(descriptor):
    while os.read(descriptor, 8 << 20):
        pass
