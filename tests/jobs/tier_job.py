"""Two ranks with a local folder each are killed again and again, while folders are lost and the store goes down.

Which step must be resumed is worked out from the files alone, by docs/format.md.
"""

import collections
import itertools
import os
import random
import shutil
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import boto3
import numpy as np
import torch.distributed as dist
from jobs.forking import start

import midrun


def new_state(rank):
    np.random.seed(rank)
    return {"same": {str(n): np.zeros(20_000) for n in range(4)}, "own": np.zeros(5_000)}


def train(state, step):
    for name, array in state["same"].items():
        array += np.random.default_rng([step, int(name)]).random(100).repeat(200)
    state["own"] += np.random.random()


def bits(state):
    return [array.tobytes() for array in (*state["same"].values(), state["own"])], np.random.get_state()[1].tobytes()


def die_at_call(count):
    """Of any function that changes a file, on any thread."""
    calls = itertools.count()

    def counted(real):
        return lambda *a, **k: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == count else real(*a, **k)

    for name in ("pwrite", "fsync", "rename", "replace", "unlink", "mkdir", "rmdir", "link"):
        setattr(os, name, counted(getattr(os, name)))


def go_down(root, run):
    (root / "down").touch()
    if "://" not in run:
        os.rename(run, root / "unmounted")


def rank_main(rank, *args):
    try:
        run_rank(rank, *args)
    except Exception:
        time.sleep(5)  # if it comes of the other rank's death, this one is killed meanwhile
        raise


def run_rank(rank, root, run, expected, plan):
    warnings.filterwarnings("ignore", "midrun: passing over local step")
    dist.init_process_group("gloo")
    state = new_state(rank)
    for step in range(1, expected + 1):
        train(state, step)
    right = bits(state)
    if plan["victim"] == rank and plan["in_resume"]:
        die_at_call(plan["calls"] % 45)
    with midrun.Checkpointer(run, local=root / f"node{rank}", upload_every=plan["upload_every"], keep=2) as ckpt:
        state, first = ckpt.resume(new_state(rank))
        if (first, bits(state)) != (expected, right):
            (root / "wrong").write_text(f"rank {rank} resumed step {first}; it should have the bits of step {expected}")
        if plan["victim"] is None:
            return
        if plan["victim"] == rank:
            die_at_call(plan["calls"])
        if plan["outage"] is not None and rank == 0:
            threading.Timer(plan["outage"], go_down, (root, run)).start()
        for step in range(first + 1, first + 1000):
            train(state, step)
            time.sleep(0.01)
            ckpt.save(step, state)


def durable_steps(run):
    if "://" in run:
        bucket, prefix = run.removeprefix("s3://").split("/", 1)
        listed = boto3.client("s3").list_objects_v2(Bucket=bucket, Prefix=f"{prefix}/step-").get("Contents", [])
        files = [Path(each["Key"]) for each in listed]
    else:
        files = Path(run).glob("step-*/*")
    return [int(file.parent.name.removeprefix("step-")) for file in files if file.name == "manifest.json"]


def whole_local_steps(root):
    parts = collections.Counter(each.parent.name[:-6] for each in root.glob("node?/*/step-*/manifest.json"))
    return [int(name.split("-")[1]) for name, count in parts.items() if count == 2]


def main():
    root, run, rounds = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    rng, seen = random.Random(rounds), collections.Counter()
    for number in range(rounds + 1):
        lost = {3: 0, 5: 1}.get(number % 6)
        if lost is not None:
            shutil.rmtree(root / f"node{lost}", ignore_errors=True)
        durable, local = max(durable_steps(run), default=0), max(whole_local_steps(root), default=0)
        seen["from a local step" if local > durable else "from the store"] += 1
        plan = {
            "victim": rng.randrange(2) if number < rounds else None,
            "in_resume": number % 7 == 6 or number % 8 == 2,
            "calls": rng.randrange(30, 200),
            "upload_every": rng.choice([1, 3, 50]),
            "outage": rng.uniform(0, 0.1) if number % 4 == 1 else None,
        }
        codes = start(2, rank_main, root, run, max(durable, local), plan)
        assert codes == {0 if number == rounds else -signal.SIGKILL}, (number, plan, codes)
        assert not (root / "wrong").exists(), (root / "wrong").read_text()
        if (root / "down").exists():
            seen["outages"] += 1
            (root / "down").unlink()
            if "://" in run:
                time.sleep(0.1)
            elif (root / "unmounted").exists():  # the kill may have come first
                shutil.rmtree(run, ignore_errors=True)  # what was written to the bare mount point
                os.rename(root / "unmounted", run)
        elif "://" in run:
            time.sleep(0.3)  # a request that was sent before the kill may still commit a step
    print(dict(seen), "up to step", max(durable, local))
    assert len(seen) == 3, seen
