"""A JAX plan halfway between no remat and full remat, beside JAX's own policies. Nothing is run, only compiled."""

import functools
import time

import jax
import jax.numpy as jnp

import midrun
from bench.report import table


def layer(weights, x):
    h = jax.nn.standardize(x)
    q, k, v = jnp.split((h @ weights["qkv"]).reshape(*x.shape[:2], 4, -1), 3, -1)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k)), v)
    x = x + mixed.reshape(x.shape) @ weights["out"]
    return x + jax.nn.gelu(jax.nn.standardize(x) @ weights["up"]) @ weights["down"]


def transformer(through, *, width=128, layers=6, tokens=256, scanned=False):
    """A jitted step, and abstract arguments for it. Each layer is called as `through(layer, weights, x)`."""

    def loss(weights, x):
        if scanned:
            return jax.lax.scan(lambda x, each: (through(layer, each, x), None), x, weights)[0].var()
        for each in weights:
            x = through(layer, each, x)
        return x.var()

    shapes = {"qkv": (width, 3 * width), "out": (width, width), "up": (width, 4 * width), "down": (4 * width, width)}
    weights = {name: jax.ShapeDtypeStruct((layers,) * scanned + shape, "float32") for name, shape in shapes.items()}
    x = jax.ShapeDtypeStruct((4, tokens, width), "float32")
    return jax.jit(jax.grad(loss)), (weights if scanned else [weights] * layers, x)


def compiled(step, args):
    """The temporary bytes and the FLOPs. XLA counts the body of a scan once."""
    program = step.lower(*args).compile()
    return program.memory_analysis().temp_size_in_bytes, program.cost_analysis()["flops"]


def measure():
    def remat(policy):
        return lambda fn, *args: jax.checkpoint(fn, policy=policy)(*args)

    ways = {
        "no remat": lambda fn, *args: fn(*args),
        "`jax.checkpoint`": remat(None),
        "`dots_saveable`": remat(jax.checkpoint_policies.dots_saveable),
        "`midrun.recompute`": midrun.recompute,
    }
    rows = []
    for scanned in (False, True):
        make = functools.partial(transformer, scanned=scanned)
        found = {name: compiled(*make(through)) for name, through in ways.items()}
        (none, flops), (step, args) = found["no remat"], make(midrun.recompute)
        budget, start = (none + found["`midrun.recompute`"][0]) // 2, time.perf_counter()
        with midrun.jax.plan_recompute(step, *args, budget=budget):
            name = f"a plan for {budget / 2**20:.0f} MiB, made in {time.perf_counter() - start:.0f} s"
            found[name] = compiled(step, args)
        layers = "scanned" if scanned else "unrolled"
        rows += [[layers, name, f"{size / 2**20:.0f}", f"{work / flops:.3f}"] for name, (size, work) in found.items()]
    return table(["Layers", "Recomputed by", "Temporary MiB", "FLOPs / no remat"], rows)
