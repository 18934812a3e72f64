"""Saves and restores of a state on the GPU, beside whichever peers are installed. With no GPU it runs on the CPU."""

import importlib.util
import itertools
import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import midrun
from bench import report, workloads

ROUNDS, HAS_GPU = 3, torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
FIGURES = ["stall", "durable", "cold", "warm"]


def with_midrun(folder, state, target):
    """Each of these yields after the stall, when the tool is done, and then twice what it has restored."""
    with midrun.Checkpointer(folder) as ckpt:
        for step in itertools.count():
            yield ckpt.save(step, state)
            yield ckpt.wait()
            for _ in range(2):
                yield midrun.load(folder, dict(target))


def with_file(save, load, folder, state, target):
    while True:
        folder.mkdir()
        yield save(dict(state), folder / "state")
        yield
        for _ in range(2):
            loaded = load(folder / "state")
            yield loaded if target is None else {name: each.copy_(loaded[name]) for name, each in target.items()}


def torch_save_with_no_crc(state, file):
    torch.serialization.set_crc32_options(False)
    torch.save(state, file)
    torch.serialization.set_crc32_options(True)


def with_dcp(folder, state, target, *, tuned):
    # A kept stager reuses its pinned memory. Staging ends within the call, as a step that follows at once needs.
    stager = DefaultStager(StagingOptions(HAS_GPU, False, False, HAS_GPU)) if tuned else None
    while True:
        writer = dcp.FileSystemWriter(folder, thread_count=min(os.cpu_count(), 8) if tuned else 1)
        yield (future := dcp.async_save(state, storage_writer=writer, async_stager=stager, no_dist=True))
        yield future.result()
        for _ in range(2):
            dcp.load(target, checkpoint_id=folder, no_dist=True)
            yield target


def with_orbax(folder, state, target, **options):
    import orbax.checkpoint as ocp

    restore = ocp.args.PyTreeRestore(target, ocp.checkpoint_utils.construct_restore_args(target))
    with ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        while True:
            yield checkpointer.save(folder, args=ocp.args.PyTreeSave(state))
            yield checkpointer.wait_until_finished()
            for _ in range(2):
                yield checkpointer.restore(folder, args=restore)


def in_torch(values, folder):
    state = {name: tensor.to(DEVICE) for name, tensor in values.items()}
    target = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    makers = {
        "midrun": with_midrun,
        "torch.save": partial(with_file, torch.save, torch.load),
        "torch.save, tuned": partial(
            with_file, torch_save_with_no_crc, partial(torch.load, mmap=True, map_location="cpu")
        ),
        "DCP": partial(with_dcp, tuned=False),
        "DCP, tuned": partial(with_dcp, tuned=True),
    }
    if importlib.util.find_spec("safetensors"):
        from safetensors.torch import load_file, save_file

        for name, options in {"": {}, ", to the GPU": {"device": DEVICE}, ", pread": {"backend": "pread"}}.items():
            makers[f"safetensors{name}"] = partial(with_file, save_file, partial(load_file, **options))

    def check(restored):
        is_same = all(torch.equal(restored[name], state[name]) for name in state)
        torch._foreach_zero_(list(target.values()))
        wait(None)
        return is_same

    def wait(_):
        return HAS_GPU and torch.cuda.synchronize()

    return medians({name: make(folder, state, target) for name, make in makers.items()}, folder, wait, check)


def in_jax(values, folder):
    import jax

    state = {}

    def renew():
        """As a step does. JAX keeps the host's copy of an array that has been fetched."""
        state.update(jax.block_until_ready({name: jax.device_put(each.numpy()) for name, each in values.items()}))

    renew()
    target = {name: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding) for name, a in state.items()}
    tools = {"midrun": with_midrun(folder, state, target)}
    if importlib.util.find_spec("orbax"):
        tools["Orbax"] = with_orbax(folder, state, target)
        tools["Orbax, uncompressed"] = with_orbax(folder, state, target, use_compression=False)
        tools["Orbax, uncompressed, no OCDBT"] = with_orbax(
            folder, state, target, use_compression=False, use_ocdbt=False
        )
    if importlib.util.find_spec("safetensors"):
        from safetensors.flax import load_file, save_file

        tools["safetensors"] = with_file(save_file, load_file, folder, state, None)
        tools["safetensors, pread"] = with_file(save_file, partial(load_file, backend="pread"), folder, state, None)

    def check(restored):
        return all(np.array_equal(restored[name], values[name].numpy()) for name in list(values)[::20])

    return medians(tools, folder, jax.block_until_ready, check, renew)


def medians(tools, folder, wait, check, before=lambda: None):
    """For each tool, of each figure. A first round warms up."""

    def timed(tool):
        start = time.perf_counter()
        wait(result := next(tool))
        return time.perf_counter() - start, result

    samples = defaultdict(list)
    for _, (name, tool) in itertools.product(range(ROUNDS + 1), tools.items()):
        before()
        row = [timed(tool)[0]]
        row.append(row[0] + timed(tool)[0] + each_file(folder, lambda file: os.fsync(file.fileno())))
        for prepare in (evict, read_all):
            each_file(folder, prepare)
            seconds, restored = timed(tool)
            assert check(restored), name
            row.append(seconds)
        samples[name].append(row)
        shutil.rmtree(folder)
    for tool in tools.values():
        tool.close()
    columns = {name: map(statistics.median, zip(*rows[1:], strict=True)) for name, rows in samples.items()}
    return {name: dict(zip(FIGURES, each, strict=True)) for name, each in columns.items()}


def each_file(folder, action):
    """Returns the seconds."""
    start = time.perf_counter()
    for file in filter(Path.is_file, folder.rglob("*")):
        with open(file, "rb", buffering=0) as handle:
            action(handle)
    return time.perf_counter() - start


def evict(file):
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_all(file):
    while file.read(8 << 20):
        pass


def main():
    warnings.simplefilter("ignore")
    values = workloads.tensors("gpt2")
    with tempfile.TemporaryDirectory() as root:
        for framework, measure in {"torch": in_torch, "jax": in_jax}.items():
            if importlib.util.find_spec(framework):
                print(f"1.49 GB in {framework}\n\n{report.duel(measure(values, Path(root, 'run')))}", flush=True)


if __name__ == "__main__":
    main()
