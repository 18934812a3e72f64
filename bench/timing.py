"""Times every tool in turn, round after round, so that the machine's drift falls on all alike."""

import gc
import math
import os
import shutil
import statistics
import sys
import time
from collections import defaultdict

import jax
import jax.numpy as jnp
import psutil
import torch

from bench import latency, seaweed, tools, workloads
from bench.tools import Limit, Midrun, MidrunSave


class Arena:
    """A local disk. With several processes, a time runs until all are done, and the `first` sees to the files."""

    first = True
    restores = ("cold", "warm")
    patience = math.inf  # seconds; a tool whose first round takes longer is timed only that once

    def __init__(self, clear, is_restored, barrier=lambda: None):
        self.clear, self.is_restored, self.barrier = clear, is_restored, barrier

    def medians(self, contenders, folder, rounds):
        """For each tool's name, the median seconds of each figure. A first round warms up and is left out."""
        samples = {tool.name: defaultdict(list) for tool in contenders}
        for number in range(rounds + 1):
            for index, tool in enumerate(contenders):
                if tool.name not in samples:
                    continue
                print(f"round {number} of {rounds}: {tool.name}", file=sys.stderr)
                figures = self.one_round(tool, type(folder)(f"{folder}-{index}"))
                if not number and sum(figures.values()) > self.patience:
                    del samples[tool.name]
                    samples[f"{tool.name} (one round)"] = {figure: [seconds] for figure, seconds in figures.items()}
                elif number:
                    for figure, seconds in figures.items():
                        samples[tool.name][figure].append(seconds)
        for tool in contenders:
            tool.close()
        return {name: {key: statistics.median(all_) for key, all_ in each.items()} for name, each in samples.items()}

    def one_round(self, tool, folder):
        figures = {}
        self.settle()
        cpu, start = cpu_seconds(), self.now()
        tool.save(folder)
        figures["stall"] = self.now() - start
        tool.finish()
        if not isinstance(tool, Midrun | MidrunSave | Limit):
            self.each_file(folder, os.fsync)
        # The limit is the write alone, without the copy.
        figures["durable"] = self.now() - start - figures["stall"] * isinstance(tool, Limit)
        figures["cpu"] = cpu_seconds() - cpu
        for figure in self.restores:
            self.clear()
            tool.cached = figure == "warm"
            self.each_file(folder, read_all if tool.cached else evict)
            start = self.settle()
            restored = tool.load(folder)
            figures[figure] = self.now() - start
            assert isinstance(tool, Limit) or self.is_restored(restored), tool.name
            del restored
        if self.first:
            self.remove(folder)
        return figures

    def now(self):
        self.barrier()
        return time.perf_counter()

    def settle(self):
        os.sync()
        gc.collect()
        time.sleep(0.5)  # for the device to finish discarding the previous tool's blocks
        return self.now()

    def each_file(self, folder, action):
        self.barrier()
        for file in folder.rglob("*") if self.first else ():
            if file.is_file():
                with open(file, "rb") as handle:
                    action(handle.fileno())

    def remove(self, folder):
        shutil.rmtree(folder)


class BucketArena(Arena):
    restores = ("warm",)  # the server's own caches are left alone

    def each_file(self, folder, action):
        pass

    def remove(self, folder):
        client, prefix = self.server.client(), folder.split("/", 3)[3] + "/"
        for entry in client.list_objects_v2(Bucket=seaweed.BUCKET, Prefix=prefix)["Contents"]:
            client.delete_object(Bucket=seaweed.BUCKET, Key=entry["Key"])


def measure(workload, kinds, folder, rounds, server=None):
    state = workloads.tensors(workload)
    target = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    if any(kind.framework == "jax" for kind in kinds):
        arrays = jax.block_until_ready({name: jnp.array(tensor.numpy()) for name, tensor in state.items()})
        shapes = {name: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding) for name, a in arrays.items()}
    contenders = [kind(arrays, shapes) if kind.framework == "jax" else kind(state, target) for kind in kinds]
    arena = (BucketArena if server else Arena)(
        clear=lambda: [tensor.zero_() for tensor in target.values()],
        is_restored=lambda restored: workloads.equal(restored, state),
    )
    arena.server, arena.patience = server, 5 if workload == "many" else math.inf
    return arena.medians(contenders, f"s3://{seaweed.BUCKET}/{workload}" if server else folder / workload, rounds)


def measure_bucket(folder, rounds):
    with seaweed.Server(folder) as server, latency.relay(server.port, 0.03) as port:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(seaweed.environment(port))
        kinds = [Midrun, tools.Dcp, tools.DcpTunedInBucket, tools.SafetensorsInBucket]
        return measure("weights", kinds, folder, rounds, server)


def cpu_seconds():
    """Of this process and its children, since one tool writes from a child."""
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def evict(descriptor):
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def read_all(descriptor):
    while os.read(descriptor, 8 << 20):
        pass
