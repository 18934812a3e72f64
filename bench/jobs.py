"""The gpt2 workload, sharded over real processes. Each runs this module."""

import json
import os
import sys
import zlib
from functools import partial
from pathlib import Path

import numpy as np

from bench import launch, workloads


def measure(framework, processes, folder, rounds):
    results = launch.side_by_side(processes, "-m", "bench.jobs", framework, folder, rounds, timeout=3600)
    if any(status for status, _ in results):
        raise RuntimeError("\n".join(output for _, output in results))
    return json.loads((folder / "figures.json").read_text())


def fingerprint(arrays):
    return [zlib.crc32(np.ascontiguousarray(array)) for array in arrays]


def fsdp2():
    import torch
    import torch.distributed as dist
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from bench import timing, tools

    dist.init_process_group("gloo")
    model = torch.nn.Module()
    for name, tensor in workloads.tensors("weights").items():
        model.register_parameter(name.replace(".", "_"), torch.nn.Parameter(tensor))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    opt = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    opt.step()
    opt.zero_grad()

    def shards():
        slots = ((p, opt.state[p]["exp_avg"], opt.state[p]["exp_avg_sq"]) for p in model.parameters())
        return [tensor.detach().to_local() for tensors in slots for tensor in tensors]

    class Sharded:
        distributed = True

        def save(self, folder):
            self.state = dict(zip(("model", "opt"), get_state_dict(model, opt), strict=True))
            super().save(folder)

        def load(self, folder):
            self.target = dict(zip(("model", "opt"), get_state_dict(model, opt), strict=True))
            super().load(folder)
            set_state_dict(model, opt, model_state_dict=self.target["model"], optim_state_dict=self.target["opt"])

    class Dcp(Sharded, tools.Dcp): ...

    class DcpTuned(Sharded, tools.DcpTuned): ...

    state, expected = {"model": model, "opt": opt}, fingerprint(shards())
    arena = timing.Arena(
        clear=lambda: [shard.zero_() for shard in shards()],
        is_restored=lambda _: fingerprint(shards()) == expected,
        barrier=partial(dist.barrier, dist.new_group()),  # DCP uses the default group in the background
    )
    return [tools.Midrun(state, state), Dcp(None, None), DcpTuned(None, None)], arena


def sharded_jax():
    launch.join_jax(devices=1)
    import jax
    from jax.experimental.multihost_utils import sync_global_devices

    from bench import timing, tools

    mesh, state = jax.sharding.Mesh(np.array(jax.devices()), "hosts"), {}
    for name, tensor in workloads.tensors("gpt2").items():
        sharding = jax.NamedSharding(mesh, jax.P(*[None] * (tensor.ndim - 1), "hosts"))
        state[name] = jax.make_array_from_callback(tensor.shape, sharding, lambda i, t=tensor: t.numpy()[i].copy())
    shapes = {name: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding) for name, a in state.items()}

    def local(arrays):
        return fingerprint(arrays[name].addressable_data(0) for name in state)

    expected = local(state)
    arena = timing.Arena(lambda: None, lambda restored: local(restored) == expected, lambda: sync_global_devices(""))
    return [kind(state, shapes) for kind in (tools.MidrunJax, *tools.ORBAX)], arena


if __name__ == "__main__":
    contenders, arena = {"fsdp2": fsdp2, "jax": sharded_jax}[sys.argv[1]]()
    arena.first = os.environ["RANK"] == "0"
    figures = arena.medians(contenders, Path(sys.argv[2]) / sys.argv[1], int(sys.argv[3]))
    if arena.first:
        (Path(sys.argv[2]) / "figures.json").write_text(json.dumps(figures))
    if sys.argv[1] == "fsdp2":
        launch.leave_torch()
