"""`share_unchanged`, `overlap` and `staging_limit`."""

import copy
import errno
import gc
import os
import shutil
import signal
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, damage, flip, packs, python, read_manifest
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks

import midrun
from midrun._array import memory
from midrun._checkpoint import save
from midrun._io import nonfinite, sharing, snapshot, staging
from midrun._io.storage import headroom

MIB = 1 << 20


def lora():
    rng = np.random.default_rng(0)
    frozen = {f"w{n}": rng.random(MIB // 4, np.float32) for n in range(4)}
    return frozen | {"bias": np.zeros(3), "twin": np.zeros(3), "adapter": np.zeros(1000, np.float32)}


@pytest.fixture
def written(monkeypatch):
    """The bytes of packs that each save has sent to the storage."""
    sizes, real = [], save.write_rank

    def write_rank(folder, *arguments):
        sizes.append(0)
        send = folder.write_all

        def counting(uploads):
            sizes[-1] += sum(upload.size for upload in uploads)
            send(uploads)

        folder.write_all = counting
        return real(folder, *arguments)

    monkeypatch.setattr(save, "write_rank", write_rank)
    return sizes


def train(place, state, steps, **options):
    with midrun.Checkpointer(place, share_unchanged=True, **options) as ckpt:
        state, _ = ckpt.resume(state)
        for step in steps:
            state["adapter"] += 1
            ckpt.save(step, state)
    return state


@pytest.mark.parametrize("limit", [None, 0])
def test_unchanged_arrays_are_written_once_also_after_a_resume(place, written, limit):
    train(place, lora(), range(1, 5), keep=1, staging_limit=limit)
    state = train(place, lora(), range(5, 7), keep=1, staging_limit=limit)
    assert min(written[:2]) > 4 * MIB and max(written[2:]) < 16_000
    assert_same(midrun.load(place), state)


@given(st.lists(st.lists(st.tuples(st.sampled_from([3, MIB, 2 * MIB + 8]), st.integers(0, 2)), max_size=3), max_size=6))
@settings(deadline=None, max_examples=30)
def test_staging_that_skips_unchanged_blocks_holds_each_steps_bytes(tmp_path_factory, steps):
    """Arrays come, go, move and change in their last byte or not at all."""
    folder = tmp_path_factory.mktemp("run")
    states = [[np.pad(np.ones(size - 1, "u1"), (0, 1), constant_values=last) for size, last in each] for each in steps]
    with midrun.Checkpointer(folder, keep=None, share_unchanged=True) as ckpt:
        for step, state in enumerate(states):
            ckpt.save(step, {"arrays": state})
    for step, state in enumerate(states):
        assert_same(midrun.load(folder, step=step)["arrays"], state)


@pytest.mark.processes
def test_a_forked_child_that_goes_on_saving_copies_every_block(path):
    code = """
        import os, sys, numpy as np, midrun
        state, ckpt = {"w": np.ones(1 << 20)}, midrun.Checkpointer(sys.argv[1], share_unchanged=True)
        for step in range(3):
            ckpt.save(step, state), ckpt.wait()
        if child := os.fork():
            os._exit(os.waitpid(child, 0)[1] != 0)
        state["w"][0] = 2
        ckpt.save(3, state), ckpt.wait()
    """
    python(code, path)
    assert midrun.load(path, step=3)["w"].sum() == (1 << 20) + 1


def test_unchanged_blocks_are_neither_copied_nor_scanned_again(path):
    state = lora()
    with midrun.Checkpointer(path, share_unchanged=True) as ckpt:
        for step in range(4):
            ckpt.save(step, state)
        ckpt.wait()
        state["w2"][-1] += 1
        with (
            mock.patch.object(memory, "copy", wraps=memory.copy) as copies,
            mock.patch.object(nonfinite, "_worst", wraps=nonfinite._worst) as scans,
        ):
            ckpt.save(4, state)
            assert sum(len(call.args[0]) for call in copies.call_args_list) >= MIB
            ckpt.wait()
            ckpt.save(5, state), ckpt.save(6, state), ckpt.wait()
            copies.reset_mock(), scans.reset_mock()
            ckpt.save(7, state), ckpt.wait()
    assert sum(len(call.args[0]) for call in copies.call_args_list + scans.call_args_list) < MIB
    assert_same(midrun.load(path), state)


@pytest.mark.filterwarnings("ignore:midrun")
def test_a_shared_array_with_nan_is_reported_in_every_step(path):
    state = lora()
    for steps in (range(1, 7), range(7, 10)):
        with midrun.Checkpointer(path, keep=None, share_unchanged=True) as ckpt:
            state, _ = ckpt.resume(state)
            for step in steps:
                state["w1"][5] = np.nan if step > 1 else 0
                ckpt.save(step, state)
    found = ["w1" in str(read_manifest(each).get("nonfinite")) for each in sorted(path.glob("step-*"))]
    assert found == [False] + [True] * 8


def test_a_step_stands_alone_and_change_is_told_by_content(tmp_path, written):
    state = train(tmp_path / "run", lora(), range(1, 4))
    before = copy.deepcopy(state)
    with midrun.Checkpointer(tmp_path / "run", share_unchanged=True) as ckpt:
        ckpt.resume(state)
        state["twin"][0] = 1
        ckpt.save(4, state)
        state["w2"].view("uint32")[-1] ^= 1
        ckpt.save(5, state)
    assert written[3] < 32_000 < written[4]
    assert_same(midrun.load(tmp_path / "run", step=3), before)
    shutil.copytree(tmp_path / "run/step-00000005", tmp_path / "copy")
    shutil.rmtree(tmp_path / "run")
    assert_same(midrun.load(tmp_path / "copy"), state)


def test_without_hard_links_they_are_written_again(path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", refuse)
    state = train(path, lora(), range(1, 5))
    assert_same(midrun.load(path), state)


@pytest.mark.parametrize("harm", ["flip", "cut", "delete", "header"])
def test_a_damaged_shared_pack_is_written_anew(path, harm):
    state = lora()
    warns = pytest.warns(UserWarning, match="written anew")
    with warns, midrun.Checkpointer(path, share_unchanged=True, keep=1) as ckpt:
        for step in range(1, 4 + sharing._SAVES):
            state["adapter"] += 1
            ckpt.save(step, state)
            ckpt.wait()
            if step == 3:
                file = damage(path / "step-00000003", "w1")
                os.truncate(file, MIB) if harm == "cut" else file.unlink() if harm == "delete" else None
                flip(file, 8) if harm == "header" else None
            elif harm != "flip":
                assert_same(midrun.load(path), state)
    assert_same(midrun.load(path), state)


def test_when_it_is_off_that_is_said_once(path, monkeypatch):
    monkeypatch.setattr(sharing, "_WORTH_SAYING", MIB)
    with pytest.warns(UserWarning, match="100% of the state did not change") as said, midrun.Checkpointer(path) as ckpt:
        for step in range(1, 5):
            ckpt.save(step, lora())
    assert len(said) == 1
    assert {pack.stat().st_nlink for pack in packs(path / "step-00000004")} == {1}


def training():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
    return step({"model": model, "opt": torch.optim.AdamW(model.parameters())})


def backward(state):
    state["model"](torch.randn(4, 8)).square().sum().backward()


def step(state):
    backward(state)
    state["opt"].step()
    state["opt"].zero_grad()
    return state


@pytest.fixture
def copying(monkeypatch):
    """The background's copy begins only once this is set."""
    go, real = threading.Event(), staging.Staging.hold

    def hold(self, *arguments):
        finish = real(self, *arguments)
        return lambda: (go.wait(30), finish())

    monkeypatch.setattr(staging.Staging, "hold", hold)
    return go


def test_the_optimizer_step_waits_for_an_overlapped_copy(tmp_path, copying):
    state = training()
    midrun.save(tmp_path / "expected", state)
    with midrun.Checkpointer(tmp_path / "run", overlap=True) as ckpt:
        ckpt.save(1, state)
        backward(state)  # which changes the buffers
        threading.Timer(0.3, copying.set).start()
        state["opt"].step()
        assert copying.is_set()
    assert_same(midrun.load(tmp_path / "run"), midrun.load(tmp_path / "expected"))
    assert not _global_optimizer_pre_hooks


@pytest.mark.parametrize(
    "change", [lambda weight: weight.detach().mul_(2), lambda weight: setattr(weight, "data", weight * 2)]
)
def test_a_change_during_an_overlapped_copy_fails_the_save(path, copying, change):
    state = training()
    with midrun.Checkpointer(path, overlap=True) as ckpt:
        ckpt.save(1, state)
        change(state["model"][0].weight)
        copying.set()
        with pytest.raises(midrun.CheckpointError, match="while overlap=True was copying"):
            ckpt.wait()
        assert ckpt.steps() == []
        ckpt.save(2, step(state))
    assert ckpt.steps() == [2]


@pytest.mark.libraries
def test_an_adapter_that_is_merged_during_an_overlapped_copy(tmp_path, copying):
    import peft

    config = peft.LoraConfig(target_modules=["0", "2"], init_lora_weights=False)
    model = peft.get_peft_model(training()["model"], config)
    state = step({"model": model, "opt": torch.optim.AdamW(model.parameters())})
    midrun.save(tmp_path / "expected", state)
    with midrun.Checkpointer(tmp_path / "run", overlap=True) as ckpt:
        ckpt.save(1, state)
        model.merge_adapter()
        copying.set()
    assert_same(midrun.load(tmp_path / "run"), midrun.load(tmp_path / "expected"))


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("limit", [0, "2.5MiB"])
def test_a_state_beyond_the_limit_has_the_values_of_the_call(tmp_path, monkeypatch, limit, overlap):
    monkeypatch.setattr(snapshot, "PACK_BYTES", MIB)
    state = lora() | training()
    midrun.save(tmp_path / "expected", state)
    with midrun.Checkpointer(tmp_path / "run", staging_limit=limit, overlap=overlap) as ckpt:
        ckpt.save(1, state)
        for n in range(4):
            state[f"w{n}"] += 1
        step(state)
    assert_same(midrun.load(tmp_path / "run"), midrun.load(tmp_path / "expected"))


@pytest.mark.processes
def test_an_interrupted_streaming_save_is_dropped(path):
    code = """
        import os, signal, sys, time, numpy as np, midrun
        from midrun._checkpoint import save
        real = save.write_rank
        save.write_rank = lambda *given: (os.kill(os.getpid(), signal.SIGINT), time.sleep(0.5), real(*given))[2]
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ckpt = midrun.Checkpointer(sys.argv[1], staging_limit=0)
        try:
            ckpt.save(1, np.ones(3))
        except KeyboardInterrupt:
            save.write_rank = real
        ckpt.save(2, np.ones(3))
    """
    python(code, path)
    assert midrun.Checkpointer(path).steps() == [2]


@pytest.mark.processes
def test_memory_stays_within_the_limit(path):
    code = """
        import sys, numpy as np, midrun
        from bench.memory import extra_mib
        state = [np.full(50 << 20, n, "uint8") for n in range(16)]
        with midrun.Checkpointer(sys.argv[1], staging_limit="256MiB") as ckpt:
            print(extra_mib(lambda: (ckpt.save(1, state), ckpt.wait())))
    """
    assert 200 < float(python(code, path).stdout) <= 256 + 128


def test_the_default_limit_follows_the_container_and_the_other_ranks(tmp_path, monkeypatch):
    files = {
        "proc/meminfo": "MemTotal: 9999 kB\nMemAvailable:    1000 kB\n",
        "proc/self/cgroup": "0::/job/task\n",
        "sys/fs/cgroup/job/task/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "900000\n",
        "sys/fs/cgroup/job/memory.current": "600000\n",
        "sys/fs/cgroup/job/memory.stat": "file 7\ninactive_file 100000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert headroom.for_staging(20_000, tmp_path) == 90_000
    (tmp_path / "sys/fs/cgroup/job/memory.max").unlink()
    assert headroom.for_staging(0, tmp_path) == 192_000


def test_too_little_memory_is_said_once(path, monkeypatch):
    monkeypatch.setattr(headroom, "for_staging", lambda held: 0)
    with pytest.warns(UserWarning, match="too little free memory") as said:
        state = train(path, lora(), [1, 2])
    assert len(said) == 1
    assert_same(midrun.load(path), state)


@pytest.mark.parametrize("limit", ["1 gig", -1, 1.5])
def test_a_bad_limit(path, limit):
    with pytest.raises((TypeError, ValueError), match="staging_limit"):
        midrun.Checkpointer(path, staging_limit=limit)


def test_a_dropped_checkpointer_still_guards_and_a_forked_child_does_not_wait(tmp_path, copying):
    state = training()
    midrun.Checkpointer(tmp_path, overlap=True).save(1, state)
    gc.collect()
    if not (child := os.fork()):
        signal.alarm(10)
        torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    threading.Timer(0.3, copying.set).start()
    step(state)
    assert copying.is_set()
    for thread in threading.enumerate():
        thread.join() if thread.name == "midrun-save" else None
    assert midrun.Checkpointer(tmp_path).steps() == [1]
