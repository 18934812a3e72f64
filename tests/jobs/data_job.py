"""Data iterators in a real job, of JAX or under torchrun. Each process logs its samples for the test to count."""

import itertools
import json
import os
import warnings
from pathlib import Path

import common
import pytest
from common import RANK, SIZE

import midrun
from bench.launch import join_jax, leave_torch


def log(folder, case, samples):
    with Path(f"{folder}.{case}.{RANK}.log").open("a") as file:
        print(json.dumps(samples), file=file)


def each_case(folder, way):
    from iterators import LOCAL, WAYS, Colocated, Slow, take

    remote = {kind.__name__: lambda *shard, kind=kind: kind(f"{folder}.remote", *shard) for kind in (Colocated, Slow)}
    save, load = WAYS[way](folder)
    for step, (kind, make) in enumerate((LOCAL | remote).items()):
        if kind != "processes" or way == "orbax":  # they take seconds to start
            iterator = make(RANK, SIZE)
            take(iterator, 2 + RANK * ("elastic" not in kind))
            save(step, iterator)
            assert take(load(step, make(RANK, SIZE)), 9) == take(iterator, 9)


def four_shards(folder, way, step):
    """Step 1 starts; each later one goes on from the one before, and step 3 runs to the end."""
    from iterators import LOCAL, WAYS, flat, take

    step = int(step)
    for kind in ("wrapped", "data loader", "elastic", "elastic files"):
        save, load = WAYS[way](f"{folder}/{kind}")
        iterator = LOCAL[kind](RANK, SIZE if "elastic" in kind else 4)
        parts = [iterator]
        if "elastic" not in kind and SIZE == 2:
            with pytest.raises(midrun.StateMismatch, match=r"(?s)saved 4, now 2.*a list of 2 iterators"):
                load(step - 1, iterator)
            iterator = parts = [iterator, LOCAL[kind](RANK + 2, 4)]
        if step > 1:
            load(step - 1, iterator, SIZE / 4)
        for number, part in enumerate(parts):
            log(folder, kind, flat(part) if step == 3 else take(part, 3 - number))
        save(step, iterator, SIZE / 4)


def two_shards(folder, way, step):
    """Two processes load, however many there are."""
    from iterators import LOCAL, WAYS, OnHost, flat, take

    (save, load), step = WAYS[way](folder), int(step)
    hosts = [0, 1] if SIZE == 2 else [3, 1]
    options = {} if SIZE == 2 else {"loading_hosts": hosts}
    iterator = LOCAL["standard"](hosts.index(RANK), 2) if RANK in hosts else OnHost(itertools.repeat(0))
    if step > 1:
        with pytest.raises(midrun.StateMismatch, match=r"(?s)saved 2, now 4.*expansion_factor_real_data=2"):
            load(1, LOCAL["standard"](RANK, 4))
        load(1, iterator, SIZE / 2, **options)
    if RANK in hosts:
        log(folder, "standard", take(iterator, 3))
    save(step, iterator, SIZE / 2, **options)
    if step > 1:
        load(step, iterator, SIZE / 2, **options)
        log(folder, "standard", flat(iterator) if RANK in hosts else [])
        if way != "state":
            names = sorted(file.name for file in Path(folder, "2/iter").glob("process_*"))
            assert names == ["process_0-of-2.json", "process_1-of-2.json"]


def distributed_sampler(folder, name, step):
    import torch
    from loaders import Reversed, Stream
    from torch.utils.data import DataLoader, DistributedSampler

    step = int(step)
    torch.manual_seed(RANK)
    loader = midrun.resumable(
        DataLoader(range(96), step + 1, sampler=DistributedSampler(range(96)), num_workers=step % 2)
    )
    with midrun.Checkpointer(folder) as ckpt, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "midrun.*derived afresh")
        ckpt.resume({"data": loader})
        log(folder, "torch", [n for batch in itertools.islice(loader, 2 if step < 3 else None) for n in batch.tolist()])
        ckpt.save(step, {"data": loader})
    for number, fixed in enumerate([DataLoader(Stream()), DataLoader(range(9), sampler=Reversed(range(9)))]):
        fixed = midrun.resumable(fixed)
        if step == 1:
            next(iter(fixed))
            midrun.save(f"{folder}.{number}", fixed, collective=True)
        elif step == 2:
            with pytest.raises(midrun.StateMismatch, match="processes +saved 4, now 2"):
                midrun.load(f"{folder}.{number}", fixed)


if __name__ == "__main__":  # Grain's workers import this file
    if "TORCHELASTIC_RUN_ID" in os.environ:
        import torch.distributed as dist

        dist.init_process_group("gloo")
        common.main(globals())
        leave_torch()
    else:
        join_jax(devices=1)
        common.main(globals())
