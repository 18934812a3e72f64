"""Random kills, random damage and long runs. `make torture` runs them at full length."""

import gc
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from support import ROOT, TORTURE, assert_same, command, numbered, python, resumed

import midrun

pytestmark = pytest.mark.exhaustive

SEED = random.randrange(1 << 32) if TORTURE else 0

# Forks a trainer for each line of input. That says what it is about to save, and what has been acknowledged.
TRAINERS = """
import os, random, sys, time, warnings, numpy as np, midrun
if "://" in sys.argv[1]: import botocore.session, obstore
warnings.simplefilter("ignore")
def say(*words): os.write(1, f"{' '.join(map(str, words))}\\n".encode())
def state(n): return {"frozen": np.arange(70_000.0), "w": np.full(70_000, n), "n": n}
def train(rng):
    ckpt = midrun.Checkpointer(sys.argv[1], keep=2, share_unchanged=rng.random() < 0.5)
    resumed, step = ckpt.resume(state(0))
    say(os.getpid(), step, resumed["n"])
    while True:
        if rng.random() < 0.2 and (steps := ckpt.steps()):
            _, step = ckpt.resume(state(0), step=steps[-2:][0])
        step, n = step + 1, rng.randrange(1 << 60)
        say("saving", step, n)
        ckpt.save(step, state(n))
        ckpt.wait()
        say("saved", step, n)
for line in sys.stdin:
    if not (child := os.fork()):
        try: train(random.Random(line))
        except BaseException as error: say("failed", repr(error))
        time.sleep(60)  # until it is killed
        os._exit(1)
    say("ended", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def newest_two(steps):
    return dict(sorted(steps.items())[-2:])


def test_kills_at_random_moments(place):
    rng, steps, seen, in_bucket = random.Random(SEED), {}, Counter(), "://" in place
    # The steps that must be there and those that may, should a save under way have gone back or reached its commit.
    unsure, pinned = [], set()
    with subprocess.Popen(
        command(TRAINERS, place), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as trainers:
        for _ in range(1000 if TORTURE else 12):
            print(rng.random(), file=trainers.stdin, flush=True)
            pid, step, n = map(int, trainers.stdout.readline().split())
            time.sleep(rng.uniform(0, 0.3 if in_bucket else 0.05))
            os.kill(pid, signal.SIGKILL)
            # A server may carry out a request of the dead later still.
            known = [(newest_two(steps), steps), *unsure]
            needed, steps = next(
                (each for each in known if max(each[0].items(), default=(0, 0)) == (step, n)), known[0]
            )
            assert (step, n) == max(steps.items(), default=(0, 0))
            while (line := trainers.stdout.readline().split())[0] != "ended":
                if line[0] == "failed":
                    assert in_bucket and "Another" in " ".join(line), line
                    seen["refused after a late request"] += 1
                    continue
                step, n = map(int, line[1:])
                earlier = {old: value for old, value in steps.items() if old < step}
                if earlier != steps:
                    pinned.add(step - 1)
                    unsure.append(({step - 1: steps[step - 1]}, earlier))
                unsure.append((newest_two(earlier | {step: n}), earlier | {step: n}))
                if line[0] == "saved":
                    needed, unsure = unsure[-1][0], []
                    steps = {old: earlier[old] for old in pinned & earlier.keys()} | needed
                    seen["acknowledged"] += 1
            assert int(line[1]) == -signal.SIGKILL
            time.sleep(0.05 * in_bucket)
            found = {step: midrun.load(place, step=step) for step in midrun.Checkpointer(place).steps()}
            for each in found.values():
                assert_same(each, {"frozen": np.arange(70_000.0), "w": np.full(70_000, each["n"]), "n": each["n"]})
            found = {step: each["n"] for step, each in found.items()}
            seen["idle" if not unsure else "before the commit" if found.items() <= steps.items() else "after it"] += 1
            known = [(needed, steps), *unsure]
            assert any(must.items() <= found.items() <= may.items() for must, may in known), (found, known)
            steps, unsure = found, unsure[-3:] * (in_bucket and found.items() <= steps.items())
    print(f"seed {SEED}: {dict(seen)}")
    assert seen["before the commit"] + seen["after it"]


KEEPERS = """
import os, random, sys, time, warnings, numpy as np, midrun
if "://" in sys.argv[1]: import botocore.session, obstore
warnings.simplefilter("ignore")
def say(*words): os.write(1, f"{' '.join(map(str, words))}\\n".encode())
def state(n): return {"model": {"frozen": np.arange(70_000.0), "w": np.full(70_000, n)}, "opt": np.full(70_000, -n)}
def train(rng):
    ckpt = midrun.Checkpointer(sys.argv[1], keep_every=2, slim="model", share_unchanged=rng.random() < 0.5)
    _, step = ckpt.resume(state(0))
    say(os.getpid())
    while True:
        ckpt.save(step := step + 1, state(step))
        if step > 2:  # beside the save, which may be slimming this very step
            scored, name = (step - 1) // 2 * 2, f"{rng.randrange(1 << 60):x}"
            midrun.open(sys.argv[1], step=scored).add_metrics({f"a{name}": 1, f"b{name}": 2})
            say("scored", scored, name)
        ckpt.wait()
        say("saved", step)
""" + TRAINERS[TRAINERS.index("for line in sys.stdin") :]


def test_kills_while_slimming_and_adding_metrics(place):
    rng, newest, scores, seen = random.Random(SEED), 0, [], Counter()
    with subprocess.Popen(command(KEEPERS, place), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as keepers:
        for round_ in range(rounds := 1000 if TORTURE else 15):
            print(rng.random(), file=keepers.stdin, flush=True)
            pid, since = int(keepers.stdout.readline()), newest - 6
            # However slow the machine, the first round gets as far as a slim step and a score.
            first = [keepers.stdout.readline() for _ in range(0 if round_ else 4)]
            time.sleep(rng.uniform(0, 0.6 if "://" in place else 0.1))
            os.kill(pid, signal.SIGKILL)
            while (line := (first.pop(0) if first else keepers.stdout.readline()).split())[0] != "ended":
                assert line[0] != "failed" or ("://" in place and "Another" in " ".join(line)), line
                newest = int(line[1]) if line[0] == "saved" else newest
                scores += [(int(line[1]), line[2])] if line[0] == "scored" else []
            time.sleep(0.05 * ("://" in place))
            steps = midrun.Checkpointer(place).steps()
            assert set(range(2, newest + 1, 2)) <= set(steps) and max(steps, default=0) >= newest
            for step in [each for each in steps if each > since or round_ == rounds - 1]:
                loaded, metrics = midrun.load(place, step=step), midrun.open(place, step=step).metrics
                expected = {"model": {"frozen": np.arange(70_000.0), "w": np.full(70_000, step)}}
                is_whole = "opt" in loaded or step == steps[-1]
                assert_same(loaded, expected | ({"opt": np.full(70_000, -step)} if is_whole else {}))
                halves = [{name[1:] for name in metrics if name[0] == half} for half in "ab"]
                assert halves[0] == halves[1] >= {name for scored, name in scores if scored == step}
                seen["whole" if is_whole else "slim"] += round_ == rounds - 1
    print(f"seed {SEED}: {dict(seen)}, {len(scores)} scores")
    assert seen["slim"] and scores


def test_random_damage_gives_the_right_data_or_corrupt_checkpoint(path):
    folder, rng, seen = (
        shutil.copytree(ROOT / "tests/samples/format-1/step-00000002", path),
        random.Random(SEED),
        Counter(),
    )
    files, expected = sorted(folder.iterdir()), [midrun.load(folder, process=process) for process in (0, 1)]
    for _ in range(10_000 if TORTURE else 500):
        file, process = rng.choice(files), rng.randrange(2)
        whole = file.read_bytes()
        data, at = bytearray(whole), rng.randrange(len(whole))
        match harm := rng.choices(["flip", "cut", "gap", "delete"], [12, 4, 3, 1])[0]:
            case "flip":
                data[at] ^= 1 << rng.randrange(8)
            case "cut":
                del data[at:]
            case "gap":
                del data[at : at + rng.randint(1, 5000)]
        file.unlink() if harm == "delete" else file.write_bytes(data)
        outcome = "CorruptCheckpoint"
        with suppress(midrun.CorruptCheckpoint):
            assert_same(midrun.load(folder, process=process), expected[process])
            outcome = "the right data"  # the harm was to what this process does not read
        seen[outcome] += 1
        file.write_bytes(whole)
    print(f"seed {SEED}: {dict(seen)}")
    assert seen["CorruptCheckpoint"] > seen["the right data"]


def test_many_saves_leak_nothing(path):
    def usage():
        ckpt.wait()
        time.sleep(0.1)  # the thread of the last save is ending
        gc.collect()
        sys._clear_type_cache()  # it keeps up to 4,096 names
        return tracemalloc.get_traced_memory()[0], threading.active_count(), len(os.listdir("/dev/fd"))

    count, marks = 5000 if TORTURE else 200, []
    tracemalloc.start()
    try:
        with midrun.Checkpointer(path, keep=2, keep_best=("loss", "min", 1), share_unchanged=True) as ckpt:
            for step in range(50 + count + 1):
                ckpt.save(step, numbered(step) | {"frozen": np.ones(9)}, metrics={"loss": step % 7})
                marks += [usage()] if step in (50, 50 + count) else []
    finally:
        tracemalloc.stop()
    memory, threads, descriptors = np.subtract(marks[1], marks[0])
    print(f"{memory} bytes more after {count} saves")
    assert memory < 20_000 and threads <= 0 and descriptors <= 0


RIVAL = """
import sys, numpy as np, midrun
folder, name = sys.argv[1:]
with midrun.Checkpointer(folder) as ckpt:
    _, start = ckpt.resume({"by": "", "w": np.zeros(9)})
    print(flush=True), input()
    try:
        for step in range(start + 1, start + 9):
            ckpt.save(step, {"by": name, "w": np.zeros(9)})
    except midrun.CheckpointError as error:
        sys.exit(str(error))
"""


def test_two_jobs_that_start_together_have_one_winner(path):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    for round_ in range(50 if TORTURE else 2):
        jobs = {name: subprocess.Popen(command(RIVAL, path, name), **pipes, text=True) for name in "ab"}
        for job in jobs.values():
            job.stdout.readline()
        for job in jobs.values():
            print(file=job.stdin, flush=True)
        errors = {name: job.communicate(timeout=60)[1] for name, job in jobs.items()}
        winner, loser = sorted(jobs, key=lambda name: jobs[name].returncode)
        assert not errors[winner] and "Another" in errors[loser] and "nothing was saved" in errors[loser]
        assert [midrun.load(path, step=8 * round_ + n)["by"] for n in range(1, 9)] == [winner] * 8


INTERRUPTED = """
import os, random, signal, sys, threading, time, warnings, numpy as np, midrun
folder, rounds = sys.argv[1], int(sys.argv[2])
signal.signal(signal.SIGINT, signal.default_int_handler)
warnings.filterwarnings("ignore", "midrun: save was called after Ctrl-C")
def state(n): return {str(k): np.full(20_000, n) for k in range(20)}
def number(loaded):
    [n] = np.unique(list(loaded.values()))
    return n
midrun.save(folder + "-one", state(0))
with midrun.Checkpointer(folder, keep=2) as ckpt:
    step = 0
    for _ in range(rounds):
        timer = threading.Timer(random.uniform(0, 0.05), os.kill, (os.getpid(), signal.SIGINT))
        try:
            timer.start()
            while True:
                step += 1
                ckpt.save(step, state(step)) if step % 3 else midrun.save(folder + "-one", state(step), overwrite=True)
        except KeyboardInterrupt:
            timer.join()
        # What a handler would do. That is set aside, unless Ctrl-C came within a save.
        step += 1
        ckpt.save(step, state(step), force=True)
        ckpt.wait()
        kind = "step" if step in ckpt.steps() else "interrupted-step"
        assert number(midrun.load(f"{folder}/{kind}-{step:08}")) == step
        step += 1
        ckpt.save(step, state(step))
        ckpt.wait()
        assert ckpt.steps()[-1] == step and number(midrun.load(folder + "-one")) % 3 == 0
        assert all(number(midrun.load(folder, step=each)) == each for each in ckpt.steps())
"""


def test_ctrl_c_at_random_moments(path):
    assert not python(INTERRUPTED, path, 1000 if TORTURE else 20).stderr


FORKS = """
import os, sys, time, warnings, numpy as np, midrun
warnings.simplefilter("ignore", DeprecationWarning)
def numbered(step): return {"w": np.full(1000, step, np.float32), "n": step}
with midrun.Checkpointer(sys.argv[1]) as ckpt:
    for step in range(1, 11):
        ckpt.save(step, numbered(step))
        time.sleep(step / 2000)
        if not (child := os.fork()):
            midrun.save(f"{sys.argv[1]}-{step}", numbered(-step))
            sys.exit()  # through the `with` and the exit handlers
        assert os.waitpid(child, 0)[1] == 0
"""


def test_a_fork_during_a_save(path):
    assert not python(FORKS, path).stderr
    assert [resumed(path, step=step) for step in range(1, 11)] == list(range(1, 11))
    assert [midrun.load(f"{path}-{step}")["n"] for step in range(1, 11)] == list(range(-1, -11, -1))
