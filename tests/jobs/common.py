"""Scenarios that every process of a real job runs, whichever framework it is of.

A job's script is called as `script.py folder scenario...`. Each scenario gets a path of its own below `folder`.
"""

import faulthandler
import itertools
import logging
import os
import signal
import sys
import time
import warnings
from pathlib import Path

import nfs
import numpy as np
import pytest
from support import assert_same, damage, data_bytes, packs, python, read_manifest

import midrun
from midrun._distributed import channel

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def main(scenarios):
    warnings.filterwarnings("error", "midrun")
    root, *wanted = sys.argv[1:]
    for text in wanted:
        name, *arguments = text.split(",")
        faulthandler.dump_traceback_later(60, exit=True)  # a hang must leave no process behind
        (globals() | scenarios)[name](f"{root}/{'-'.join([name, *arguments[:1]])}", *arguments)
        say(f"passed {text}")


def say(text):
    os.write(1, f"{RANK}: {text}\n".encode())


def meet(folder, name):
    """A barrier that owes nothing to midrun or the framework."""
    Path(f"{folder}.{name}.{RANK}").touch()
    while not all(os.path.exists(f"{folder}.{name}.{rank}") for rank in range(SIZE)):
        time.sleep(0.01)


def mixed(step):
    return {"same": np.full(1000, step), "own": np.full(1000, step * 10 + RANK), "n": step}


def each_gets_its_own_back(folder):
    def build(k):
        tied = np.full(3, k)
        return {
            "arrays": {"same": np.full(50_000, k), "own": np.full(4, k * RANK), "ragged": np.full(RANK, k)},
            "values": {
                "same": "x" * k,
                "own": k * RANK,
                "type": [k, float(k)][RANK % 2],
                "zero": [0.0, -0.0][RANK % 2],
            },
            "keys": {"shared": np.full(50_000, 2 * k), f"stage{RANK}": np.full(2, k)},
            "ties": [tied, tied if RANK == 0 else np.full(3, 2 * k)],
            "pairs": np.full(50_000, k + RANK // 2),
        }

    midrun.save(folder, build(7), collective=True)
    assert_same(midrun.load(folder, build(0)), build(7))
    assert_same(midrun.load(folder), build(7))
    assert midrun.load(folder, process=1)["values"]["own"] == 7 and midrun.open(folder)["values/own"] == 0
    assert data_bytes(folder) // 400_000 == 2 + (SIZE + 1) // 2


def replicas_split_the_writing(folder):
    state = {f"w{n}": np.full(200_000, n) for n in range(12)}
    with midrun.Checkpointer(folder) as ckpt:
        ckpt.save(1, state)
    own = sum(pack.stat().st_size for pack in packs(f"{folder}/step-00000001") if f"-{RANK:05d}-" in pack.name)
    assert own == pytest.approx(12 * 1_600_000 / SIZE, rel=0.01)
    assert_same(midrun.load(folder), state)


def one_saves_alone(folder):
    if RANK == 0:
        midrun.save(folder, mixed(1))
        assert midrun.Checkpointer(f"{folder}-other").steps() == []
        assert midrun.load(folder)["n"] == 1
    meet(folder, "saved")


def a_whole_run(folder):
    with midrun.Checkpointer(folder, every=2, keep=2, keep_best=("loss", "min", 1)) as ckpt:
        assert ckpt.resume(mixed(0))[1] == 0
        for step in range(1, 10):
            ckpt.save(step, mixed(step), metrics={"loss": abs(step - 3) + RANK} if step % 3 == 0 else None)
        assert not ckpt.save(9, mixed(9), force=True)
        assert ckpt.save(9, mixed(9) | {"n": 9 + RANK}, force=True)
    assert ckpt.steps() == [3, 8, 9]
    with pytest.raises(FileExistsError, match="resume"):
        midrun.Checkpointer(folder).save(1, mixed(1))
    with midrun.Checkpointer(folder) as ckpt:
        assert_same(ckpt.resume(mixed(0), step=8), (mixed(8), 8))
        ckpt.save(10, mixed(10))
    assert ckpt.steps() == [3, 8, 10]


def a_key_that_only_one_has(folder):
    state = {"w": np.ones(3)} | ({"log": [1]} if RANK == 1 else {})
    with midrun.Checkpointer(folder) as ckpt:
        ckpt.save(1, state)
        assert_same(ckpt.resume(dict(state))[0], state)
    assert read_manifest(Path(folder, "step-00000001"))["tree"]["items"] == {"w": 0, "log": {"type": "per-process"}}
    assert list(midrun.load(folder, process=0)) == ["w"]


def from_one_process_to_many(folder):
    def state(seed):
        return {"own": np.random.default_rng(seed), "same": np.random.default_rng(0)}

    if RANK == 0:
        python(
            "import sys, numpy as np, midrun; g = np.random.default_rng; "
            "midrun.Checkpointer(sys.argv[1]).save(1, {'own': g(5), 'same': g(6)})",
            folder,
        )
    meet(folder, "saved")
    np.random.seed(RANK)
    with pytest.warns(UserWarning, match="derived afresh"):
        restored, _ = midrun.Checkpointer(folder).resume(state(RANK))
    assert restored["same"].random() == np.random.default_rng(6).random()
    midrun.save(f"{folder}-draws", {"own": restored["own"].random(), "global": np.random.rand()}, collective=True)
    draws = [midrun.load(f"{folder}-draws", process=rank).values() for rank in range(SIZE)]
    assert len({draw for each in draws for draw in each}) == 2 * SIZE


def messages_of_any_size(folder):
    state = {"log": ["x" * 1000] * 9000, "own": "y" * RANK}
    midrun.save(folder, state, collective=True)
    assert midrun.load(folder) == state


def a_failure_in_one_commits_nothing(folder):
    with midrun.Checkpointer(folder) as ckpt:
        ckpt.save(1, mixed(1)), ckpt.wait()
        with pytest.MonkeyPatch.context() as patch:
            if RANK == 1:
                patch.setattr(os, "posix_fallocate", lambda *_: os.write(os.open("/dev/full", os.O_WRONLY), b"x"))
            ckpt.save(2, mixed(2))
            with pytest.raises(midrun.CheckpointError, match="In process 1: " * (RANK != 1) + ".*No space"):
                ckpt.wait()
        for step, culprit in ((3, 0), (4, 1)):
            with pytest.raises(midrun.UnsupportedState, match="is a function"):
                ckpt.save(step, mixed(step) | {"f": print if culprit == RANK else None}), ckpt.wait()
        with pytest.raises(midrun.CheckpointError, match="step 5, and process 1 step 6"):
            ckpt.save(5 + RANK, mixed(5)), ckpt.wait()
        ckpt.save(9, mixed(9))
    assert sorted(os.listdir(folder)) == [".lock", "step-00000001", "step-00000009"]


def storage_must_be_shared(folder):
    with pytest.raises(midrun.CheckpointError, match="storage that they all share"):
        midrun.save(f"{folder}/{RANK}", mixed(1), collective=True)
    for holder in (None, 0, 1):  # of a run
        if holder == RANK:
            python("import sys, midrun; midrun.Checkpointer(sys.argv[1]).save(5, 0)", f"{folder}-{holder}/{RANK}")
        with pytest.raises(midrun.CheckpointError, match="Process 1 does not see.*storage that they all share"):
            midrun.Checkpointer(f"{folder}-{holder}/{RANK}").resume(0)
    assert RANK == 0 or not os.path.exists(f"{folder}-None/{RANK}")


def on_a_file_system_that_caches_misses(folder):
    with nfs.mounted(folder) as missing:
        # As after an earlier job, or a script that looks for a step.
        missing |= {folder, f"{folder}/one", *(f"{folder}/step-0000000{n}" for n in range(5))}
        with midrun.Checkpointer(folder, keep=2, share_unchanged=True) as ckpt:
            ckpt.resume(mixed(0))
            for step in range(1, 4):
                ckpt.save(step, mixed(step))
                if RANK and step == 2:
                    missing.add(f"{folder}/step-00000003/manifest.json")
        assert_same(midrun.Checkpointer(folder).resume(mixed(0)), (mixed(3), 3))
        midrun.save(f"{folder}/one", mixed(7), collective=True)
        assert_same(midrun.load(f"{folder}/one"), mixed(7))


def an_exception_reaches_the_others_at_once(folder):
    for culprit, every in ((1, 1), (0, 1), (1, "0.05s")):
        expected = pytest.raises(ZeroDivisionError if culprit == RANK else midrun.CheckpointError, match="by zero")
        # The scenario's own limit is far below the timeout.
        with expected, midrun.Checkpointer(f"{folder}-{culprit}-{every}", every=every, timeout=600) as ckpt:
            ckpt.resume(mixed(0))
            ckpt.save(1, mixed(1), force=True)
            for step in itertools.count(2):
                ckpt.save(step, 1 / (culprit != RANK))
                time.sleep(0.01)
        assert ckpt.steps() == [1]


def an_uncaught_exception(folder):
    ckpt = midrun.Checkpointer(folder, timeout=600)
    ckpt.resume(mixed(0))
    try:
        ckpt.save(1, 1 / (RANK != 1)), ckpt.wait()
    except midrun.CheckpointError as error:
        say(str(error))
        os._exit(0)


def damage_that_one_reads(folder):
    with midrun.Checkpointer(folder) as ckpt:
        ckpt.save(1, mixed(1)), ckpt.save(2, mixed(2))
    if RANK == 0:
        for pack in packs(f"{folder}/step-00000002"):
            if "-00001-" in pack.name:
                damage(pack.parent, "own", within=[pack])
        assert_same(midrun.load(folder), mixed(2))
    meet(folder, "damaged")
    with pytest.warns(UserWarning, match="passing over.*own fails its checksum"):
        assert_same(midrun.Checkpointer(folder).resume(mixed(0)), (mixed(1), 1))


def a_mismatch_in_one_changes_none(folder):
    with midrun.Checkpointer(folder) as ckpt:
        ckpt.save(1, mixed(1))
        target = mixed(0) | ({"own": np.zeros(1)} if RANK == 1 else {})
        with pytest.raises(midrun.StateMismatch, match="own +saved int64"):
            ckpt.resume(target)
    assert not target["same"].any()


def a_call_that_is_not_due_never_waits(folder):
    with midrun.Checkpointer(folder, every="0.01s", preemption=True, timeout=1) as ckpt:
        ckpt.resume(mixed(0))
        if RANK == 0:
            # The others never call. That holds up no step here, but does not go unnoticed either.
            with pytest.raises(midrun.CheckpointError, match="agree on a step to save: process(es)? 1"):
                for step in range(1, 1000):
                    assert not ckpt.save(step, mixed(step))
                    time.sleep(0.005)
            assert step > 20
        meet(folder, "done")


def all_agree_on_the_clock(folder):
    with midrun.Checkpointer(folder, every="0.2s") as ckpt:
        saved, step = [], 0
        while len(saved) < 3:
            step += 1
            assert step < 10_000
            time.sleep(0.002 * (1 + RANK))
            saved += [step] * ckpt.save(step, mixed(step))
        ckpt.wait()
        assert ckpt.steps() == saved
        assert_same(midrun.load(folder), mixed(step))
        # What is agreed for a high count must not hold up a lower one.
        ckpt.save(10**6, mixed(0))
        time.sleep(0.5)
        _, step = ckpt.resume(mixed(0), step=saved[0])
        while not ckpt.save(step := step + 1, mixed(step)):
            assert step < 10_000
            time.sleep(0.002)


def preempted(folder, name):
    with pytest.raises(midrun.Preempted) as caught, midrun.Checkpointer(folder, every=10**9, preemption=True) as ckpt:
        for step in range(1, 10_000):
            time.sleep(0.003)
            if (RANK, step) == (SIZE - 1, 20):
                os.kill(os.getpid(), getattr(signal, name))
            ckpt.save(step, mixed(step))
    assert caught.value.code == 128 + getattr(signal, name)
    assert ckpt.steps() == [step] == [caught.value.step]
    assert_same(midrun.load(folder), mixed(step))


def a_local_tier(folder):
    """Two ranks to a node. The last rank's disk is full for step 4, and it alone gets the signal."""
    local, real = f"{folder}-node{RANK // 2}", os.posix_fallocate

    def allocate(descriptor, *args):
        if RANK == SIZE - 1 and os.readlink(f"/proc/self/fd/{descriptor}").count(local) and step == 4:
            os.write(os.open("/dev/full", os.O_WRONLY), b"x")
        real(descriptor, *args)

    with (
        pytest.MonkeyPatch.context() as patch,
        warnings.catch_warnings(record=True) as told,
        pytest.raises(midrun.Preempted),
        midrun.Checkpointer(folder, local=local, upload_every=10**6, preemption=True) as ckpt,
    ):
        warnings.simplefilter("always")
        patch.setattr(os, "posix_fallocate", allocate)
        ckpt.resume(mixed(0))
        for step in range(1, 10_000):
            if (RANK, step) == (SIZE - 1, 6):
                os.kill(os.getpid(), signal.SIGTERM)
            ckpt.save(step, mixed(step))
            ckpt._wait_for_save()
    assert ckpt.steps() == [4, step] and len(told) == (RANK == 0)
    assert_same(midrun.load(folder, step=4), mixed(4))
    with midrun.Checkpointer(folder, local=local, upload_every=10**6) as ckpt:
        assert_same(ckpt.resume(mixed(0)), (mixed(step), step))
        ckpt.save(step + 1, mixed(1))
        if RANK == SIZE - 1:  # any one may ask for the upload
            ckpt.wait()
            assert ckpt.steps()[-1] == step + 1
        meet(folder, "uploaded")
    for attempt in range(5):  # whether or not an upload has been announced, none waits out the timeout
        with pytest.raises(ZeroDivisionError), midrun.Checkpointer(f"{folder}-{attempt}", local=local) as ckpt:
            ckpt.save(1, mixed(1)), ckpt._wait_for_save()
            meet(folder, f"saved-{attempt}")
            raise ZeroDivisionError
    with pytest.raises(midrun.CheckpointError, match="Process 0 has local=, and process 1 has none"):
        midrun.Checkpointer(folder, local=None if RANK else local).resume(mixed(0))


def no_key_is_left_behind(folder):
    kept = set()
    with pytest.MonkeyPatch.context() as patch, midrun.Checkpointer(folder, keep=1) as ckpt:
        for method in ("put", "claim"):
            real = getattr(channel.Channel, method)
            patch.setattr(channel.Channel, method, lambda c, k, v, real=real: kept.add((c, k)) or real(c, k, v))
        for step in range(1, 4):
            ckpt.save(step, mixed(step))
    meet(folder, "closed")
    assert len(kept) > 10 and not [key for owner, key in kept if owner.get(key)]


def killed_during_a_save(folder, victim):
    ckpt = midrun.Checkpointer(folder)
    ckpt.save(1, mixed(1)), ckpt.wait()
    ckpt._channel.timeout = 2
    if int(victim) == RANK:
        os.pwrite = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    start = time.monotonic()
    ckpt.save(2, mixed(2))
    try:
        ckpt.wait()
    except midrun.CheckpointError as error:
        say(f"after {time.monotonic() - start:.0f} s: {error}")
    os._exit(0)


def in_a_bucket(folder, url):
    with midrun.Checkpointer(url, keep=1) as ckpt:
        ckpt.save(1, mixed(1)), ckpt.save(2, mixed(2))
        assert_same(ckpt.resume(mixed(0)), (mixed(2), 2))
    assert ckpt.steps() == [2]


def all_agree_on_a_share(folder):
    class Stalls:
        def state_dict(self):
            time.sleep(0.1 * (RANK == SIZE - 1))
            return {}

        def load_state_dict(self, state): ...

    with midrun.Checkpointer(folder, every="20%", timeout=20) as ckpt:
        saved = []
        for step in itertools.count(1):
            meet(folder, step)
            if ckpt.save(step, Stalls()):
                saved.append((step, time.monotonic()))
            if len(saved) == 3:
                break
    assert ckpt.steps() == [step for step, _ in saved]
    # By the slowest rank's stall: four times as long.
    assert all(later - earlier > 0.3 for (_, earlier), (_, later) in itertools.pairwise(saved))


def operating_a_run(folder):
    """The last rank alone gets NaN."""

    def state(step):
        own = np.full(1000, np.nan if step > 4 and RANK == SIZE - 1 else step * 10.0 + RANK)
        model = {"same": np.full(50_000, step), "own": own, f"only{RANK}": np.full(3, step)}
        return {"model": model, "opt": {"same": np.full(50_000, -step), "own": np.full(9, RANK)}}

    infos, logged = [], []
    handler = logging.Handler()
    handler.emit = logged.append
    (logger := logging.getLogger("midrun")).addHandler(handler)
    logger.setLevel(logging.INFO)
    with (
        warnings.catch_warnings(record=True) as told,
        midrun.Checkpointer(folder, keep_every=3, slim="model", on_saved=infos.append) as ckpt,
    ):
        warnings.simplefilter("always")
        ckpt.resume(state(0))
        for step in range(1, 9):
            ckpt.save(step, state(step))
        ckpt.wait()
        assert ckpt.steps() == [3, 4, 6, 8] and [each.step for each in infos] == ([] if RANK else [*range(1, 9)])
        assert ["step 5 has NaN in model/own" in str(each.message) for each in told] == [True] * (RANK == 0)
        assert_same(midrun.load(folder, {"model": state(0)["model"]}, step=3), {"model": state(3)["model"]})
        assert not [name for name in midrun.open(folder, step=3) if "model" not in name]
        meet(folder, "looked")
        with pytest.raises(midrun.CheckpointError, match="slimmed"):
            ckpt.resume(state(0), step=3)
        assert_same(ckpt.resume(state(0), step=4), (state(4), 4))
        ckpt.save(5, state(1))
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)
    assert ckpt.steps() == [3, 4, 5] and bool(logged) == (RANK == 0)


def a_step_that_cannot_be_slimmed_stops_no_rank(folder):
    with (
        warnings.catch_warnings(record=True) as told,
        midrun.Checkpointer(folder, keep=2, keep_every=1, slim="own", timeout=20) as ckpt,
    ):
        warnings.simplefilter("always")
        for step in range(1, 5):
            ckpt.save(step, mixed(step))
            ckpt.wait()
            if step == 1 and RANK == SIZE - 1:
                damage(None, "own", within=[p for p in packs(f"{folder}/step-00000001") if f"-{RANK:05d}-" in p.name])
    assert ["step 1 was not slimmed" in str(each.message) for each in told] == [True] * (RANK == 0)
    assert "same" in midrun.open(folder, step=1) and list(midrun.open(folder, step=2)) == ["own"]
