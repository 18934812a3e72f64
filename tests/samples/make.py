"""How the samples here were made: `python make.py` in this folder. format-1 must never be made again."""

import collections
import enum
import os
import sys
from dataclasses import dataclass

import ml_dtypes
import numpy as np


class Phase(enum.Enum):
    WARM, COLD = "warm", "cold"


@dataclass
class Progress:
    tokens: int
    phase: Phase


def portable(k, rank):
    """The part that needs no framework. `k` is 1 in the checkpoint, and 0 for a target."""
    tied = np.arange(5, dtype=np.int16) * k
    kinds = [bool, np.uint8, np.int64, np.float16, np.complex64, np.complex128, ">i4", "U3", "M8[s]"]
    kinds += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4, [("a", "<i2"), ("b", "<f4")]]
    return {
        "plain": {
            "tuple": (k, 2.5 * k),
            "numbers": [2**80 * k, float("inf"), -0.0, 1j * k, None, bool(k)],
            "text": ["é" * k, "\udc80" * k, b"\xff" * k, bytearray(k)],
            "sets": [{k}, frozenset([k]), collections.deque([k], 3)],
        },
        "dtypes": [(np.arange(3) * k).astype(kind) for kind in kinds],
        "shapes": [np.float32(k), np.array(k), np.zeros((0, 3)), np.arange(300.0) * k],
        "tied": (tied, tied),
        "keys": {"a/b": np.array([k]), "": k, 3: k, (1, "x"): k, "__metadata__": k},
        "ordered": collections.OrderedDict(b=np.array([k]), a=collections.Counter(x=k)),
        "queue": collections.deque([np.array([k])]),
        "blob": bytes(range(256)) * 300 * k,
        "own": {"array": np.full(rank + 1, k * (rank + 1)), "value": k * rank},
    }


def objects(k):
    import jax
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    opt = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    for parameter in model.parameters():
        parameter.data.fill_(2 * k)
        parameter.grad = torch.ones_like(parameter)
    if k:
        opt.step()
    arrays = [jax.numpy.arange(3) * k, jax.numpy.asarray(2.0 * k), jax.random.key(k)]
    progress = Progress(k, Phase.COLD if k else Phase.WARM)
    return {"model": model, "opt": opt, "jax": arrays, "progress": progress, "rng": torch.Generator().manual_seed(k)}


def one_of_two():
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    import midrun
    from midrun._io.formats.native import checksums

    checksums.BLOCK = 1024  # so that a small array has several
    torch.distributed.init_process_group("gloo")
    w = distribute_tensor(torch.arange(24.0, dtype=torch.float64).view(4, 6), init_device_mesh("cpu", (2,)), [Shard(1)])
    state = portable(1, torch.distributed.get_rank()) | objects(1) | {"w": w}
    with midrun.Checkpointer("format-1", keep=1, share_unchanged=True) as ckpt:
        for step in (1, 2):
            ckpt.save(step, state, metrics={"loss": 0.25})


def of_other_tools():
    import orbax.checkpoint as ocp
    import safetensors.torch
    import torch
    import torch.distributed.checkpoint as dcp

    tensors = {"w": torch.arange(24.0, dtype=torch.float64).view(4, 6), "half": torch.ones(3, dtype=torch.bfloat16)}
    state = tensors | {"view": tensors["w"].t(), "plain": {"tuple": (1, 2)}, "numpy": np.arange(3), "set": {1}}
    torch.save(state, "torch.pt")
    torch.save(state, "legacy.pt", _use_new_zipfile_serialization=False)
    np.savez("arrays.npz", w=tensors["w"].numpy())
    dcp.save(tensors | {"n": 1}, checkpoint_id="dcp")
    os.mkdir("shards")
    safetensors.torch.save_file(tensors, "shards/a.safetensors")
    with open("shards/model.safetensors.index.json", "w") as index:
        index.write('{"weight_map": {"w": "a.safetensors", "half": "a.safetensors"}}')
    with ocp.PyTreeCheckpointer(use_ocdbt=False) as saver:
        saver.save(os.path.abspath("orbax"), {"w": tensors["w"].numpy(), "list": [1, "text"]})


if __name__ == "__main__" and "RANK" in os.environ:
    one_of_two()
elif __name__ == "__main__":
    from bench import launch

    assert not os.path.exists("format-1")
    for status, output in launch.side_by_side(2, __file__):
        if status:
            sys.exit(output)
    os.remove("format-1/.lock")
    of_other_tools()
