"""Regions under Flax NNX, and plans for JAX steps."""

import pickle
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch  # noqa: F401  # then its frames lie around each region too
from flax import nnx
from support import assert_same

import midrun
from bench.jax_planning import compiled, transformer

pytestmark = pytest.mark.exhaustive


class Block(nnx.Module):
    def __init__(self, rngs):
        self.a, self.norm, self.b = (
            nnx.Linear(4, 8, rngs=rngs),
            nnx.BatchNorm(8, rngs=rngs),
            nnx.Linear(8, 4, rngs=rngs),
        )
        self.drop, self.noise = nnx.Dropout(0.5, rngs=rngs), rngs.fork()

    def __call__(self, x, *, rngs=None, sows=False):
        h = self.drop(jnp.tanh(self.norm(self.a(x))), rngs=rngs)
        if sows:
            self.sow(nnx.Intermediate, "h", h)
        return x + self.b(h) * jax.random.uniform(self.noise(), ())


def plain(fn, *args, **kwargs):
    return fn(*args, **kwargs)


def state_of(*objects):
    leaves = jax.tree.leaves(nnx.state(objects))
    return [jax.random.key_data(each) if jnp.issubdtype(each.dtype, jax.dtypes.prng_key) else each for each in leaves]


def assert_close(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4 * (a.dtype.kind == "f"), atol=1e-5 * (a.dtype.kind == "f"))


WAYS = {
    "module": lambda through, block, x, rngs: through(block, through(block, x)),
    "closure": lambda through, block, x, rngs: through(lambda x: block(x, rngs=rngs), x),
    "argument": lambda through, block, x, rngs: through(lambda block, x: (block, block(x, sows=True)), block, x)[1],
    "nested": lambda through, block, x, rngs: through(lambda x: block(through(block.__call__, x, rngs=rngs)), x),
}


# Without jit, JAX 0.8's own checkpoint changes the last bits.
@pytest.mark.parametrize("jit", [pytest.param(False, marks=pytest.mark.newest), True])
@pytest.mark.parametrize("way", WAYS)
def test_gradients_and_state_are_those_of_the_plain_call(way, jit):
    def run(through):
        def step(block, rngs, x):
            return nnx.grad(lambda block, rngs: jnp.square(WAYS[way](through, block, x, rngs)).sum())(block, rngs)

        block, rngs, step = Block(nnx.Rngs(0)), nnx.Rngs(1), nnx.jit(step) if jit else step
        grads = [step(block, rngs, jnp.arange(12.0).reshape(3, 4) / n) for n in (5, 7)]
        return jax.tree.leaves(grads) + state_of(block, rngs)

    (assert_close if jit or way == "nested" else assert_same)(run(midrun.recompute), run(plain))


def test_under_scan():
    def run(through):
        blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))
        layers = nnx.scan(lambda x, block: through(block, x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        step = nnx.jit(nnx.grad(lambda blocks: layers(jnp.arange(12.0).reshape(3, 4), blocks).var()))
        return jax.tree.leaves(step(blocks)) + state_of(blocks)

    assert_close(run(midrun.recompute), run(plain))


def test_a_recomputed_module_keeps_its_names_and_follows_its_policy():
    def products(wrap):
        model = nnx.Sequential(wrap(Block(nnx.Rngs(0))))
        model.eval()
        graph, params, rest = nnx.split(model, nnx.Param, ...)
        grad = jax.grad(lambda params: nnx.merge(graph, params, rest, copy=True)(jnp.ones((3, 4))).var())
        return jax.tree.structure(nnx.to_pure_dict(params)), str(jax.make_jaxpr(grad)(params)), grad(params)

    names, _, expected = products(lambda block: block)
    whole = products(midrun.recomputed)
    kept = products(partial(midrun.recomputed, policy=jax.checkpoint_policies.dots_saveable))
    assert (
        whole[0] == kept[0] == names
        and "dots_saveable" not in whole[1]
        and "dots_saveable" in kept[1].replace("DotsSaveable", "dots_saveable")
    )
    assert_same(jax.tree.leaves(kept[2]), jax.tree.leaves(expected))
    twin = pickle.loads(pickle.dumps(module := midrun.recomputed(nnx.BatchNorm(2, rngs=nnx.Rngs(0), use_scale=False))))
    assert type(twin) is type(module) is not nnx.BatchNorm
    with pytest.raises(TypeError, match="checkpoint_policies"):
        midrun.recomputed(plain, policy="dots")


@pytest.fixture
def compilations(monkeypatch):
    counted, compile = [], jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *given: counted.append(1) or compile(*given))
    return counted


@pytest.mark.parametrize("scanned", [pytest.param(False, marks=pytest.mark.long), True])
def test_a_budget_halfway_takes_fewer_flops_than_full_remat(scanned, compilations, tmp_path):
    sizes = {"width": 32, "layers": 3, "tokens": 64, "scanned": scanned}
    step, args = transformer(midrun.recompute, **sizes)
    (none, _), (full, full_flops) = compiled(*transformer(plain, **sizes)), compiled(step, args)
    assert full < none / 2
    compilations.clear()
    plan = midrun.jax.plan_recompute(step, *args, budget=(budget := (none + full) // 2))
    assert len(compilations) <= 7 and "layer#0" in str(plan)
    midrun.save(tmp_path / "plan", plan)
    with midrun.load(tmp_path / "plan", midrun.Plan(step)) as loaded:
        memory, flops = compiled(step, args)
        assert str(loaded) == str(plan) and full < memory <= budget and flops < full_flops
        with pytest.warns(UserWarning, match="got inputs of the shapes"):
            step.trace(*transformer(plain, **sizes | {"tokens": 65})[1])
        with pytest.raises(ValueError, match="another step is applied"):
            midrun.load(tmp_path / "plan", midrun.Plan(transformer(midrun.recompute, **sizes)[0])).apply()
        with pytest.warns(UserWarning, match="does not cover"):
            deeper, more = transformer(midrun.recompute, **sizes | {"layers": 4, "scanned": False})
            deeper.trace(*more)
    assert compiled(step, args) == (full, full_flops)


def test_a_plan_for_an_nnx_step_and_what_cannot_be_planned():
    def step(model, optimizer, x):
        def loss(model):
            h = x
            for block in model.layers:
                h = midrun.recompute(block, h)
            return h.var()

        optimizer.update(model, nnx.grad(loss)(model))

    def build():
        model = nnx.Sequential(*(Block(nnx.Rngs(seed)) for seed in range(2)))
        return model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    x = jax.random.normal(jax.random.key(0), (4096, 4))
    with pytest.raises(ValueError, match="The smallest budget that can be met") as error:
        midrun.jax.plan_recompute(step, *nnx.eval_shape(build), jax.eval_shape(lambda: x), budget=1)
    least, ours, theirs, jitted = int(re.search(r"(\d+) bytes", str(error.value))[1]), build(), build(), nnx.jit(step)
    before = state_of(*ours)
    plan = midrun.jax.plan_recompute(jitted, *ours, x, budget=int(1.1 * least))
    assert_same(state_of(*ours), before)
    with plan:
        assert jitted.lower(*ours, x).compile().memory_analysis().temp_size_in_bytes <= 1.1 * least
        jitted(*ours, x)
    jitted(*theirs, x)
    assert_close(state_of(*ours), state_of(*theirs))
    for function in (jax.grad(jnp.sum), partial(midrun.recompute, jnp.sin)):
        with pytest.raises(ValueError, match="no gradient through a region"):
            midrun.jax.plan_recompute(function, x, budget=1)
