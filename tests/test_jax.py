"""JAX arrays, shardings, and the libraries built on pytrees."""

import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors import safe_open
from support import assert_same, bits, data_bytes, packs, python, through

import midrun

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


def assert_same_leaves(a, b):
    def plain(tree):
        leaves = [leaf for leaf in jax.tree.leaves(tree) if eqx.is_array(leaf)]
        return [jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x for x in leaves]

    assert plain(a)
    assert_same(plain(a), plain(b))


def sharding(shape, *spec):
    devices = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
    return NamedSharding(Mesh(devices, ("x", "y")), P(*spec))


@pytest.mark.parametrize(
    "dtype",
    ["float32", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int4", "uint4", "bool", "complex64"],
)
def test_dtypes(path, dtype):
    array = jnp.arange(-3, 3).reshape(2, 3).astype(dtype)
    assert_same(through(path, array, jnp.zeros_like(array)), array)
    assert_same(midrun.load(path, jax.ShapeDtypeStruct((2, 3), array.dtype)), array)
    assert_same(midrun.load(path), np.asarray(array))


SHARDINGS = {
    "one device": lambda: jax.sharding.SingleDeviceSharding(jax.devices()[3]),
    "rows": lambda: sharding((8, 1), "x"),
    "columns": lambda: sharding((1, 3), None, "y"),
    "both": lambda: sharding((2, 4), "y", "x"),
    "partly replicated": lambda: sharding((2, 2), None, "x"),
    "replicated": lambda: sharding((4, 2)),
}


@pytest.mark.parametrize("saved", SHARDINGS)
def test_any_mesh_to_any_other(path, saved):
    values = np.arange(1600 * 1500, dtype=np.int32).reshape(1600, 1500)
    midrun.save(path, {"w": jax.device_put(values, SHARDINGS[saved]())})
    assert data_bytes(path) == values.nbytes
    for make in SHARDINGS.values():
        restored = midrun.load(path, {"w": jax.ShapeDtypeStruct(values.shape, values.dtype, sharding=make())})["w"]
        assert restored.sharding == make()
        assert all(np.array_equal(shard.data, values[shard.index]) for shard in restored.addressable_shards)
    assert_same(midrun.open(path)["w"][700:900:3, 400:], values[700:900:3, 400:])
    with safe_open(packs(path)[0], "np") as file:
        assert sum(file.get_tensor(name).size for name in file.keys()) == values.size  # noqa: SIM118


@pytest.mark.processes
def test_saved_on_eight_devices_and_loaded_on_one(path, monkeypatch):
    midrun.save(path, jax.device_put(np.arange(16.0), sharding((8, 1), "x")))
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    code = "import sys, jax, midrun; print(jax.device_count(), midrun.load(sys.argv[1], jax.numpy.zeros(16)).tolist())"
    assert python(code, path).stdout.strip() == f"1 {np.arange(16.0).tolist()}"


def test_explicit_axes_and_shapes_from_eval_shape(path):
    with jax.set_mesh(jax.make_mesh((8,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))):
        array = jax.device_put(jnp.arange(16.0), P("x"))
        restored = through(path, array, jax.eval_shape(lambda x: x * 2, array))
    assert_same(restored, array)
    assert restored.sharding == array.sharding


def test_a_leaf_is_committed_only_if_its_target_is(path):
    free, fixed = through(path, [X, X], [jnp.zeros((4, 3)), jax.device_put(X, jax.devices()[2])])
    assert not free.committed and fixed.committed and fixed.devices() == {jax.devices()[2]}
    shapes = [jax.ShapeDtypeStruct((4, 3), "float32")] * 2
    assert midrun.load(path, shapes, device=jax.devices()[5])[0].devices() == {jax.devices()[5]}


def test_weak_types_come_back_as_saved(path):
    weak, strong = jnp.full(2, 0.5), jnp.ones(2)
    restored = through(path, [weak, strong], [strong, weak])
    assert [(x.weak_type, x.committed) for x in restored] == [(True, False), (False, False)]
    assert_same(restored, [weak, strong])


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_typed_keys(path, impl):
    keys = jax.device_put(jax.random.split(jax.random.key(1, impl=impl), 8), sharding((8, 1), "x"))
    other = jax.device_put(jax.random.split(jax.random.key(2, impl=impl), 8), sharding((2, 1), "x"))
    restored = through(path, keys, other)
    assert (restored.dtype, restored.sharding) == (keys.dtype, other.sharding)
    assert_same_leaves(restored, keys)
    assert_same_leaves(through(path, keys[3], jax.eval_shape(lambda: jax.random.key(0, impl=impl))), keys[3])


def test_another_kind_of_key_is_a_mismatch(path):
    with pytest.raises(midrun.StateMismatch, match="saved a rbg key, target a unsafe_rbg key"):
        through(path, jax.random.key(0, impl="rbg"), jax.random.key(0, impl="unsafe_rbg"))


@pytest.mark.parametrize(
    "target", [lambda d: jnp.zeros(2, d.replace("64", "32")), lambda d: jax.ShapeDtypeStruct((2,), d)]
)
@pytest.mark.parametrize(("dtype", "fits", "changes"), [("int64", -5, 2**40), ("float64", np.nan, 0.1)])
def test_64_bits_narrow_only_if_no_value_changes(path, target, dtype, fits, changes):
    assert_same(through(path, np.array([1, fits], dtype), target(dtype)), jnp.array([1, fits]))
    with pytest.raises(midrun.StateMismatch, match=f"(?s)saved {dtype}, with values that would change.*jax_enable_x64"):
        through(path, np.array([1, changes], dtype), target(dtype))
    with jax.enable_x64():
        assert midrun.load(path, jax.ShapeDtypeStruct((2,), dtype))[1] == changes


def test_donation_after_a_background_save(path):
    bump = jax.jit(lambda x: x + 1, donate_argnums=0)
    array = bump(jnp.zeros(1 << 20))
    with midrun.Checkpointer(path) as ckpt:
        ckpt.save(1, {"w": array})
        bump(array).block_until_ready()
        # JAX skips a donation, silently, while anyone holds a view of the buffer.
        assert array.is_deleted()
        with pytest.raises(midrun.UnsupportedState, match="w +was donated"):
            ckpt.save(2, {"w": array})
    assert (midrun.load(path, {"w": array})["w"] == 1).all()


def test_leaves_get_buffers_of_their_own(path):
    ones, params = jnp.ones(64), {"w": jnp.zeros(64)}
    restored = through(path, {"a": {"w": ones}, "b": {"w": ones}}, {"a": params, "b": params})
    assert data_bytes(path) == ones.nbytes
    assert restored["a"]["w"].unsafe_buffer_pointer() != restored["b"]["w"].unsafe_buffer_pointer()
    restored = through(path, {"params": {"w": ones}, "ema": {"w": ones * 2}}, {"params": params, "ema": params})
    assert (restored["params"]["w"][0], restored["ema"]["w"][0]) == (1, 2)


def test_tracers_and_shapes_cannot_be_saved(path):
    with pytest.raises(midrun.UnsupportedState, match="is a tracer"):
        jax.jit(lambda x: midrun.save(path, x))(1.0)
    with pytest.raises(midrun.UnsupportedState, match="has no values"):
        midrun.save(path, jax.ShapeDtypeStruct((1,), "int32"))


@jax.tree_util.register_pytree_node_class
class Pair:
    def __init__(self, a, b, label):
        self.a, self.b, self.label = a, b, label

    def tree_flatten(self):
        return (self.a, self.b), self.label

    @classmethod
    def tree_unflatten(cls, label, children):
        return cls(*children, label)


def test_any_pytree(path):
    def make(n):
        return Pair(flax.core.freeze({"w": {"k": jnp.full(2, n)}}), [None, n], "static")

    restored = through(path, make(1), make(0))
    assert jax.tree.structure(restored) == jax.tree.structure(make(1))
    assert_same(jax.tree.leaves(restored), jax.tree.leaves(make(1)))
    assert list(midrun.open(path)) == ["0/w/k", "1"]


def linen_state(seed, tx):
    model = flax.linen.Dense(2)
    return TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(seed), X)["params"], tx=tx)


@jax.jit
def linen_step(state):
    return state.apply_gradients(grads=jax.grad(lambda p: (state.apply_fn({"params": p}, X) ** 2).sum())(state.params))


@pytest.mark.libraries
@pytest.mark.parametrize("shapes_only", [False, True])
@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.clip_by_global_norm(1), optax.adamw(optax.linear_schedule(0.1, 0, 9))),
        optax.MultiSteps(optax.inject_hyperparams(optax.adam)(0.1), 2).gradient_transformation(),
        optax.partition({"a": optax.adafactor(0.1), "b": optax.set_to_zero()}, {"kernel": "a", "bias": "b"}),
    ],
)
def test_train_state_and_optax(path, tx, shapes_only):
    state = linen_step(linen_step(linen_step(linen_state(0, tx))))
    fresh = jax.eval_shape(lambda: linen_state(1, tx)) if shapes_only else linen_state(1, tx)
    before = jax.tree.leaves(fresh)
    restored = through(path, state, fresh)
    assert restored.step == 3
    assert all(a is b for a, b in zip(jax.tree.leaves(fresh), before, strict=True))
    assert_same_leaves(linen_step(restored), linen_step(state))


def test_forcing_a_resumed_train_state_finds_no_change(path):
    with midrun.Checkpointer(path) as ckpt:
        ckpt.save(1, linen_step(linen_state(0, optax.adam(0.1))))
    with midrun.Checkpointer(path) as ckpt:
        state, step = ckpt.resume(linen_state(1, optax.adam(0.1)))
        assert not ckpt.save(step, state, force=True)


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(3, 3, use_bias=False, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)])
        self.drop, self.again = nnx.Dropout(0.5, rngs=rngs), self.layers[0]
        self.offset = jnp.float32(seed)

    def __call__(self, x):
        return self.again(self.drop(self.layers[1](self.layers[0](x)))) + self.offset


def nnx_state(seed):
    model = Net(seed)
    return {"model": model, "opt": nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)}


def nnx_step(state):
    state["opt"].update(state["model"], nnx.grad(lambda model: (model(X) ** 2).mean())(state["model"]))
    return state


@pytest.mark.libraries
@pytest.mark.parametrize("shapes_only", [False, True])
def test_nnx_is_updated_in_place(path, shapes_only):
    state = nnx_step(nnx_state(0))
    target = nnx.eval_shape(lambda: nnx_state(1)) if shapes_only else nnx_state(1)
    # To NNX, the shape of an array that is in no Variable is not state.
    target["model"].offset = nnx.data(jnp.float32(1))
    model = target["model"]
    through(path, state, target)
    assert target["model"] is model and model.again is model.layers[0]
    assert_same_leaves(nnx_step(target), nnx_step(state))


def test_an_nnx_module_and_its_state_have_the_same_names(path):
    assert_same_leaves(through(path, Net(0), nnx.state(Net(1))), nnx.state(Net(0)))
    assert_same_leaves(through(path, nnx.state(Net(2)), Net(1)), Net(2))


@pytest.mark.libraries
def test_equinox(path):
    def make(seed):
        mlp = eqx.nn.MLP(3, 3, 4, 1, activation=jax.nn.gelu, key=jax.random.key(seed))
        norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="batch")
        return {"model": eqx.nn.Sequential([mlp, eqx.nn.Lambda(jnp.tanh)]), "norm": norm, "state": state}

    def apply(s):
        layer = jax.vmap(s["norm"], (0, None), (0, None), axis_name="batch")
        out, s["state"] = layer(jax.vmap(s["model"])(X), s["state"])
        return out, s["state"]

    state = make(0)
    apply(state)
    shapes = make(1) | {"model": eqx.filter_eval_shape(lambda: make(1)["model"])}
    restored = [through(path, state, target) for target in (make(1), shapes)]
    expected = apply(state)
    for each in restored:
        assert_same_leaves(apply(each), expected)


def test_stored_names(path):
    linear = eqx.nn.Linear(1, 1, use_bias=False, key=jax.random.key(0))
    midrun.save(path, {"linen": linen_state(0, optax.adam(0.1)), "eqx": linear, **nnx_state(0)})
    assert list(midrun.open(path)) == [
        *["linen/step", "linen/params/kernel", "linen/params/bias", "linen/opt_state/0/count"],
        *[f"linen/opt_state/0/{moment}/{name}" for moment in ("mu", "nu") for name in ("bias", "kernel")],
        *["linen/opt_state/1", "eqx/weight", "eqx/bias", "model/again/kernel", "model/drop/rngs/count"],
        *["model/drop/rngs/key", *[f"model/layers/#1/{name}" for name in ("bias", "mean", "scale", "var")]],
        *["model/offset", "opt/opt_state/#0/trace/again/kernel", "opt/opt_state/#0/trace/layers/#1/bias"],
        *["opt/opt_state/#0/trace/layers/#1/scale", "opt/step"],
    ]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_from_torch_to_jax_and_back(path, dtype):
    module = torch.nn.Linear(4, 8).to(getattr(torch, dtype))
    shapes = {
        name: jax.ShapeDtypeStruct(tuple(p.shape), getattr(jnp, dtype), sharding=sharding((8, 1), "x"))
        for name, p in module.named_parameters()
    }
    params = through(path, {"model": module}, {"model": shapes})["model"]
    assert bits(params["weight"].astype("float32")) == bits(module.weight.float())
    back = through(path, {"model": params}, {"model": torch.nn.Linear(4, 8).to(getattr(torch, dtype))})["model"]
    assert_same(back.state_dict(), module.state_dict())
