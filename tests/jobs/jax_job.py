import functools
import hashlib
import os
import signal
import sys

import common
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from common import RANK, SIZE, say
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_same, data_bytes

import midrun
from bench.launch import join_jax

EARLY = midrun.Checkpointer(f"{sys.argv[1]}/early", preemption=True) if "made_before_the_job" in sys.argv else None
ALONE = midrun.Checkpointer(f"{sys.argv[1]}/alone")
ALONE.resume({})
join_jax(devices=2)
MESH = Mesh(np.array(jax.devices()).reshape(SIZE, 2), ("hosts", "local"))
SPECS = [P(), P("hosts"), P("local"), P(None, "hosts"), P("local", "hosts"), P(("hosts", "local"))]
VALUES = np.arange(24 * 12, dtype="f4").reshape(24, 12)


def spread(values, spec, mesh=MESH):
    return jax.make_array_from_callback(values.shape, NamedSharding(mesh, spec), lambda i: values[i], values.dtype)


def shards(array):
    return [np.asarray(shard.data) for shard in array.addressable_shards]


def train(folder, kind, ending):
    tx, seed = optax.adam(0.01), int(ending == "resumed")
    params = {"w": spread(VALUES / 300 + seed, P("hosts", "local")), "b": spread(VALUES[0] + seed, P())}
    everywhere = NamedSharding(MESH, P())
    key = jax.jit(lambda: jax.random.key(seed), out_shardings=everywhere)()
    opt = jax.tree.map(lambda a: a if a.ndim else spread(np.asarray(a), P()), tx.init(params))
    state = {"train": (params, opt, key), "data": np.random.default_rng([RANK, seed])}

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=jax.tree.map(lambda a: a.sharding, state["train"]))
    def train_step(train, x):
        params, opt, key = train
        key, noise = jax.random.split(key)
        grads = jax.grad(lambda p: jnp.mean((x @ p["w"] + p["b"] - jax.random.normal(noise, (12,))) ** 2))(params)
        updates, opt = tx.update(grads, opt)
        return optax.apply_updates(params, updates), opt, key

    with midrun.Checkpointer(folder + "-unbroken" * (ending == "unbroken"), every=3, keep=2) as ckpt:
        state, step = ckpt.resume(state)
        say(f"{ending} from {step}")
        while step < 12:
            x = jax.make_array_from_process_local_data(
                NamedSharding(MESH, P("hosts")), state["data"].random((4, 24), "f4")
            )
            state["train"] = jax.block_until_ready(train_step(state["train"], x))
            step += 1
            ckpt.save(step, state)
            if (ending, step) == ("killed", 9):
                os.kill(os.getpid(), signal.SIGKILL)
    leaves = multihost_utils.process_allgather(jax.tree.leaves(state["train"][:2]), tiled=True)
    say(f"{ending} digest {hashlib.sha256(b''.join(leaf.tobytes() for leaf in leaves)).hexdigest()}")


def reshard(folder, kind, source=None):
    def state(values, specs):
        return {"arrays": [spread(values, spec) for spec in specs], "key": jax.random.key(RANK)}

    if source:
        with pytest.warns(UserWarning, match="derived afresh"):
            loaded, _ = midrun.Checkpointer(f"{folder}-{source}").resume(state(VALUES * 0, SPECS[::-1]))
        assert_same(list(map(shards, loaded["arrays"])), list(map(shards, state(VALUES, SPECS[::-1])["arrays"])))
        keys = multihost_utils.process_allgather(np.asarray(jax.random.key_data(loaded["key"])))
        assert len({key.tobytes() for key in keys}) == SIZE
    with midrun.Checkpointer(f"{folder}-{SIZE}") as ckpt:
        ckpt.save(1, state(VALUES, SPECS))
        assert not ckpt.save(1, state(VALUES, SPECS), force=True)


def made_before_the_job(folder):
    with pytest.raises(midrun.CheckpointError, match="before the distributed job began"):
        ALONE.save(1, {})
    with pytest.raises(midrun.Preempted), EARLY:
        EARLY.resume({})
        os.kill(os.getpid(), signal.SIGTERM)
        for step in range(1, 500):
            EARLY.save(step, {})


def global_and_local_arrays(folder):
    last, local = Mesh(MESH.devices[-1], "d"), Mesh(np.array(jax.local_devices()), "d")

    def state(k):
        return {
            "sharded": spread(VALUES * k, P("hosts")),
            "on the last host": spread(VALUES * k, P("d"), last),
            "on the first host": spread(VALUES * k, P(), Mesh(MESH.devices[0], "d")),
            "each host's own": spread(VALUES * k * RANK, P("d"), local),
            "empty": spread(VALUES[:0], P(None, "hosts")),
        }

    midrun.save(folder, state(3), collective=True)
    assert_same(*([shards(array) for array in each.values()] for each in (midrun.load(folder, state(0)), state(3))))
    assert data_bytes(folder) == (3 + SIZE) * VALUES.nbytes
    with pytest.raises(midrun.UnsupportedState, match="collective=True"):
        midrun.save(f"{folder}-alone", state(1)["sharded"])


common.main(globals())
