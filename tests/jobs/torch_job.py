import copy
import datetime
import hashlib
import os
import random
import signal
import time

import common
import layouts
import numpy as np
import pytest
import torch
import torch.distributed as dist
from common import RANK, SIZE, say
from safetensors import safe_open
from support import assert_same, bits, data_bytes, packs
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch_model import plain, state_of, train_step, whole

import midrun
from bench.launch import leave_torch


def build(kind, seed=0, device="cpu"):
    with torch.device(device):
        model = plain(seed)
    if kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif kind == "tp":
        mesh = init_device_mesh("cpu", (SIZE // 2, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        for part in (model[0], model[2], model):
            fully_shard(part, mesh=mesh["dp"])
    else:
        shape, names = ((2, SIZE // 2), ("replicate", "shard")) if kind == "hsdp" else ((SIZE,), ("shard",))
        fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=names))
    # Tensor parallelism needs the same data and dropout within a group.
    replica = RANK // 2 if kind == "tp" else RANK
    torch.manual_seed(seed + 100 + replica)
    return state_of(model, seed + replica)


def cheap_saves(folder):
    state = build("fsdp") | {"frozen": torch.arange(1 << 19), "own": torch.full((1 << 19,), RANK)}
    for limit in (None, 0):
        options = {"share_unchanged": True, "overlap": True, "staging_limit": limit}
        with midrun.Checkpointer(f"{folder}-{limit}", **options) as ckpt:
            for step in range(1, 5):
                train_step(state)
                expected = whole(state)
                ckpt.save(step, state)
            train_step(state)
        large = [pack for pack in packs(f"{folder}-{limit}/step-00000004") if pack.stat().st_size > 1 << 20]
        assert len(large) >= SIZE and all(pack.stat().st_nlink == 3 for pack in large)
        fresh = build("fsdp", 1) | {"frozen": state["frozen"] * 0, "own": state["own"] * 0}
        midrun.Checkpointer(f"{folder}-{limit}").resume(fresh)
        assert_same([whole(fresh), fresh["frozen"], fresh["own"]], [expected, state["frozen"], state["own"]])


def recompute_changes_nothing(folder):
    from regions import Block

    def run(kind, way):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            *(Block(torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Dropout())) for _ in "abc")
        )
        if way == "around":
            model[0] = midrun.recomputed(model[0])
        if kind == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        else:
            for part in (model[0].a, *(m for m in model.modules() if type(m) is Block), model):
                fully_shard(part)
        if way == "within":
            assert midrun.torch.recompute_modules(model, "*").names == ["0", "1", "2"]
        state = state_of(model, RANK)
        for _ in range(4):
            model(torch.randn(4, 8, generator=state["data"])).square().sum().backward()
            state["opt"].step()
            state["opt"].zero_grad()
        return [getattr(value, "full_tensor", value.clone)() for value in model.state_dict().values()]

    for kind in ("ddp", "fsdp"):
        for way in ("around", "within"):
            assert_same(run(kind, way), run(kind, "plain"))


def all_ranks_get_one_plan(folder):
    from regions import Block

    from bench.peak import peak_bytes

    def run(kind, planned):
        torch.manual_seed(0)
        middle = (torch.nn.LayerNorm(8), torch.nn.GELU(), torch.nn.Dropout())
        model = torch.nn.Sequential(*(Block(copy.deepcopy(torch.nn.Sequential(*middle))) for _ in range(4)))
        if kind == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        else:
            for part in (model[0].a, *model, model):
                fully_shard(part)
        x = torch.randn(8192 * (RANK + 1), 8)  # the plan must fit the larger batch

        def step():
            model(x).square().sum().backward()

        step(), step()
        budget = [0.6 * peak_bytes(step)]
        dist.broadcast_object_list(budget, SIZE - 1)
        if planned:
            if kind == "fsdp":
                model.set_requires_gradient_sync(False)
                midrun.plan_recompute(model, step, budget="1GiB")
                model.set_requires_gradient_sync(True)
            plan, plans = midrun.plan_recompute(model, step, budget=int(budget[0])).apply(), [None] * SIZE
            dist.all_gather_object(plans, plan.state_dict())
            assert plans == [plan.state_dict()] * SIZE
        peak = peak_bytes(step)
        assert not planned or peak <= budget[0]
        return [getattr(each.grad, "full_tensor", each.grad.clone)() for each in model.parameters()]

    for kind in ("ddp", "fsdp"):
        assert_same(run(kind, True), run(kind, False))


def train(folder, kind, ending):
    state = build(kind, seed=ending == "resumed")
    with midrun.Checkpointer(folder + "-unbroken" * (ending == "unbroken"), every=3, keep=2) as ckpt:
        state, step = ckpt.resume(state)
        say(f"{ending} from {step}")
        while step < 12:
            train_step(state)
            step += 1
            ckpt.save(step, state)
            if (ending, step, RANK) == ("killed", 9, 1):
                os.kill(os.getpid(), signal.SIGKILL)
    say(f"{ending} digest {hashlib.sha256(b''.join(map(bits, whole(state).values()))).hexdigest()}")


def reshard(folder, kind, source=None, target=None):
    """Resume what `source` processes saved, if any; train; and save for the next job."""
    state = build(target or kind, seed=SIZE)
    if source:
        with pytest.warns(UserWarning) as caught:
            midrun.Checkpointer(f"{folder}-{source}").resume(state)
        assert_same(whole(state), torch.load(f"{folder}-{source}.truth"))
        text = " ".join(str(warning.message) for warning in caught)
        assert all(part in text for part in ("running_mean", "from process 0", "data: derived", "global random"))
        draws = [None] * SIZE
        dist.all_gather_object(
            draws, [torch.rand(1).item(), random.random(), np.random.rand(), bits(state["data"].get_state())]
        )
        assert all(len(set(column)) == SIZE for column in zip(*draws, strict=True))
        if (target or kind) == "tp":
            torch.manual_seed(RANK // 2), state["data"].manual_seed(RANK // 2)
    train_step(state)
    with midrun.Checkpointer(f"{folder}-{SIZE}{target or ''}") as ckpt:
        ckpt.save(1, state)
        truth = whole(state)
        assert_same(whole(ckpt.resume(build(target or kind, seed=9))[0]), truth)
    if RANK == 0 and not target:
        torch.save(truth, f"{folder}-{SIZE}.truth")


def a_sharded_model_on_meta(folder):
    state = build("fsdp")
    train_step(state)
    midrun.save(folder, state, collective=True)
    target = midrun.load(folder, build("fsdp", seed=1, device="meta"))
    for each in (state, target):
        torch.manual_seed(0)
        train_step(each)
    assert_same(whole(target), whole(state))


def ddp_writes_one_copy(folder):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)), torch.nn.BatchNorm1d(512))
    model = torch.nn.parallel.DistributedDataParallel(model)
    opt = torch.optim.AdamW(model.parameters())
    torch.manual_seed(RANK)
    model(torch.randn(4, 512)).square().mean().backward()
    opt.step(), opt.zero_grad()
    with midrun.Checkpointer(folder) as ckpt:
        ckpt.save(1, {"model": model, "opt": opt})
    written = sum(entry.stat().st_size for entry in os.scandir(f"{folder}/step-00000001"))
    assert 1 < written / (3 * sum(parameter.nbytes for parameter in model.parameters())) < 1.01


def every_placement(folder):
    mesh = init_device_mesh("cpu", (2, 2))

    def sliced(whole, mesh, layout):
        if not isinstance(layout[0], _StridedShard):
            return distribute_tensor(whole, mesh, layout, src_data_rank=None)
        # As FSDP2 shards what tensor parallelism has sharded. In torch 2.8, distribute_tensor cuts odd sizes otherwise.
        local = whole
        for position in reversed(mesh.get_coordinate()):
            size = -(-len(local) // 2)
            local = local[position * size :][:size]
        return DTensor.from_local(local.clone(), mesh, layout, shape=whole.shape, stride=whole.stride())

    ways = [Replicate(), Shard(0), Shard(1)]
    layouts = [(a, b) for a in ways for b in ways] + [(_StridedShard(0, split_factor=2), Shard(0))]
    values = [torch.arange(rows * 3.0).reshape(rows, 3) for rows in (0, 1, 5, 8)]
    for number, layout in enumerate(layouts):
        midrun.save(f"{folder}/{number}", [sliced(v, mesh, layout) for v in values], collective=True)
        assert_same([torch.from_numpy(array) for array in midrun.load(f"{folder}/{number}")], values)
        assert data_bytes(f"{folder}/{number}") == sum(value.nbytes for value in values)
        for other in layouts[number % 3 :: 3]:
            loaded = midrun.load(f"{folder}/{number}", [sliced(v * 0, mesh, other) for v in values])
            assert_same([t.to_local() for t in loaded], [sliced(v, mesh, other).to_local() for v in values])


def replicas_that_differ(folder):
    mesh, half = init_device_mesh("cpu", (2, 2)), DeviceMesh("cpu", [2, 3])

    def state(k):
        return {
            "drifted": DTensor.from_local(torch.full((2,), k + k * (RANK == 3)), mesh, [Replicate(), Shard(0)]),
            "own": DTensor.from_local(torch.full((2,), k * RANK), mesh, [Replicate(), Replicate()]),
            "half": distribute_tensor(torch.full((3,), k), half, [Shard(0)], src_data_rank=None),
        }

    midrun.save(folder, state(5), collective=True)
    loaded = midrun.load(folder, state(0))
    assert_same([t.to_local() for t in loaded.values()], [t.to_local() for t in state(5).values()])
    assert midrun.load(folder, process=3)["drifted"].tolist() == [5, 5, 10, 10]
    assert midrun.open(folder)["half"][...].tolist() == [5, 5, 5]
    assert all(list(safe_open(pack, "np").keys()) for pack in packs(folder))


def what_is_refused(folder):
    mesh = init_device_mesh("cpu", (SIZE,))
    sharded = distribute_tensor(torch.ones(8), mesh, [Shard(0)])
    if RANK == 0:
        with pytest.raises(midrun.UnsupportedState, match="w +lies partly on other processes.*collective=True"):
            midrun.save(folder, {"w": sharded})
        midrun.save(f"{folder}-whole", DTensor.from_local(torch.ones(2), mesh, [Replicate()]))
    with pytest.raises(midrun.UnsupportedState, match="pending reduction"):
        midrun.save(folder, DTensor.from_local(torch.ones(2), mesh, [Partial()]), collective=True)
    with pytest.raises(midrun.UnsupportedState, match="shards of w. do not make up the whole"):
        midrun.save(folder, {f"w{RANK}": sharded}, collective=True)


def hidden_gradients_are_pointed_out(folder):
    state = build("fsdp")
    state["model"].set_requires_gradient_sync(False)
    state["model"](torch.randn(4, 6)).sum().backward()
    with pytest.warns(UserWarning, match="FSDP2 is accumulating"):
        midrun.save(folder, state, collective=True)
    with (
        pytest.raises(midrun.UnsupportedState, match="synchronized backward"),
        midrun.Checkpointer(f"{folder}-run") as ckpt,
    ):
        ckpt.save(1, state)
    with pytest.raises(midrun.UnsupportedState, match="ZeroRedundancyOptimizer"):
        midrun.save(f"{folder}-zero", ZeroRedundancyOptimizer(plain(0).parameters(), torch.optim.Adam))


def reads_only_its_own_blocks(folder):
    mesh = init_device_mesh("cpu", (SIZE,))
    midrun.save(folder, torch.ones(SIZE * 1024, 1024), collective=True)
    target, real, counts = distribute_tensor(torch.zeros(SIZE * 1024, 1024), mesh, [Shard(0)]), os.preadv, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "preadv", lambda *args: counts.append(count := real(*args)) or count)
        midrun.load(folder, target)
    assert target.to_local().all() and sum(counts) == pytest.approx(4 << 20, rel=0.01)


def until_preempted(folder):
    loader = midrun.resumable(torch.utils.data.DataLoader(range(100_000), num_workers=1))
    with midrun.Checkpointer(folder, every=10**9, preemption=True) as ckpt:
        for step, batch in enumerate(loader, 1):
            dist.all_reduce(batch)
            time.sleep(0.01)
            ckpt.save(step, {"n": step})
            if step == 5:
                say("running")


def restarted(folder):
    """torchrun starts the workers anew, and keeps its store."""
    with midrun.Checkpointer(folder, timeout=30) as ckpt:
        state, step = ckpt.resume(common.mixed(0))
        assert_same(state, common.mixed(step))
        ckpt.save(step + 1, common.mixed(step + 1))
        if step == 0:
            ckpt.wait()
            # Gloo's own old keys would hang it.
            store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
            assert any("midrun" in key for key in store.list_keys())
            for key in store.list_keys():
                if "default_pg" in key and "midrun" not in key:
                    store.delete_key(key)
            ckpt.save(2, common.mixed(2)) if RANK else time.sleep(0.5)
            os._exit(1)


dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
common.main(globals() | vars(layouts))
leave_torch()
