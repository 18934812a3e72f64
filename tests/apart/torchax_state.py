"""torchax, on 8 devices."""

import io

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import torchax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from support import assert_same, data_bytes, through
from torch import nn
from torchax import interop

import midrun

torchax.enable_globally()
BOTH = pytest.mark.parametrize("wrap", [interop.JittableModule, midrun.torchax.JittableModule], ids=["theirs", "ours"])
INPUT = np.random.default_rng(0).normal(size=(8, 16)).astype("float32")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.norm, self.b = nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 16, bias=False)
        self.frozen = nn.Parameter(torch.rand(16), requires_grad=False)
        self.register_buffer("scratch", torch.ones(16), persistent=False)

    def forward(self, x):
        return self.b(self.norm(self.a(x))) * self.frozen * self.scratch


def sharding(axis, rank):
    mesh = jax.make_mesh((8,), ("x",), axis_types=(AxisType.Auto,))
    return NamedSharding(mesh, PartitionSpec(*(None,) * axis, "x") if rank > axis else PartitionSpec())


def build(wrap=interop.JittableModule, axis=0, tied=False, dtype=torch.float32):
    model = Net().to(dtype).eval().to("jax")
    if tied:
        model.b.weight = model.a.weight
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.apply_jax_(jax.device_put, sharding(axis, tensor.ndim))
    return wrap(model)


def output(module):
    return np.asarray(module(interop.torch_view(jax.numpy.array(INPUT))).jax())


def assert_close(a, b):
    np.testing.assert_allclose(a, b, atol=1e-5)


def plain_output(model):
    return model.eval()(torch.from_numpy(INPUT)).detach().numpy()


def step(module, state=None):
    """A functional step, which leaves the inner module stale."""
    optimizer, x = optax.adam(0.1), interop.torch_view(jax.numpy.array(INPUT))
    state = interop.call_jax(optimizer.init, module.params) if state is None else state

    def loss(params):
        return module.functional_call("forward", params, module.buffers, x).square().mean()

    _, grads = interop.jax_value_and_grad(loss)(module.params)
    updates, state = interop.call_jax(optimizer.update, grads, state)
    module.params = interop.call_jax(optax.apply_updates, module.params, updates)
    return state


def assert_sharded(module, axis):
    for tensor in (*module.params.values(), *module._model.parameters()):
        assert tensor.jax().sharding.is_equivalent_to(sharding(axis, tensor.ndim), tensor.ndim)


@BOTH
@pytest.mark.parametrize("tied", [False, True])
def test_the_weights_in_use_and_optax_state_go_to_another_sharding(path, wrap, tied):
    module, fresh = build(wrap, 0, tied), build(wrap, 1, tied)
    stale = output(module)
    state, target = {"model": module, "opt": step(module)}, {"model": fresh}
    target["opt"] = interop.call_jax(optax.adam(0.1).init, fresh.params)
    through(path, state, target)
    assert not np.allclose(output(module), stale)
    assert_close(output(fresh), output(module))
    assert_close(output(fresh._model), output(module))
    assert_sharded(fresh, 1)
    assert target["opt"][0].mu["a.weight"].jax().sharding.is_equivalent_to(sharding(1, 2), 2)
    assert {name for name in midrun.open(path) if name.startswith("model/")} == {
        f"model/{key}" for key in Net().state_dict()
    }
    step(module, state["opt"]), step(fresh, target["opt"])
    assert_close(output(fresh), output(module))


def test_a_tie_is_stored_once_and_shards_one_by_one(path):
    midrun.save(path, build(tied=True))
    assert data_bytes(path) == (16 * 16 + 6 * 16 + 1) * 4
    assert len(safetensors.numpy.load_file(next(path.glob("*.safetensors")))) == 7 * 8 + 1


def test_after_a_step_that_donated_its_inputs(path):
    module = build()
    old = module.params
    step(module)
    for tensor in old.values():
        tensor.jax().delete()
    fresh = through(path, {"parent": nn.ModuleList([module])}, {"parent": nn.ModuleList([build()])})["parent"][0]
    assert_same(output(fresh), output(module))
    assert "parent/0.a.weight" in midrun.open(path)
    midrun.load(path, {"parent": nn.ModuleList([module])})
    assert_same(output(module._model), output(fresh._model))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_from_plain_torch_and_back(path, dtype):
    plain = Net().to(dtype)
    plain(torch.randn(4, 16, dtype=dtype))
    module = through(path, plain, build(dtype=dtype))
    assert_sharded(module, 0)
    if dtype == torch.float32:
        assert_close(output(module), plain_output(plain))
    assert_same(through(path, module, Net().to(dtype)).state_dict(), plain.state_dict())


def test_an_int64_that_does_not_fit(path):
    plain, module = Net(), build()
    plain.norm.num_batches_tracked.fill_(2**40 + 1)
    before = output(module)
    with pytest.raises(midrun.StateMismatch, match="would change as int32"):
        through(path, plain, module)
    with pytest.raises(RuntimeError, match="do not fit int32"):
        midrun.torchax.load_state_dict(module, plain.state_dict())
    assert_same(output(module), before)


def test_eager_training_with_a_torch_optimizer(path):
    def make():
        model = nn.Linear(16, 16).to("jax")
        return {"model": model, "opt": torch.optim.Adam(model.parameters(), 0.1)}

    def train(state):
        state["opt"].zero_grad()
        sum((parameter * parameter).sum() for parameter in state["model"].parameters()).backward()
        state["opt"].step()
        return output(state["model"])

    state = make()
    train(state)
    assert_same(train(through(path, state, make())), train(state))
    assert "opt/state/model/weight/exp_avg" in midrun.open(path)


@pytest.mark.parametrize("key", [jax.random.key(1), jax.random.PRNGKey(1)], ids=["typed", "raw"])
def test_the_random_key(tmp_path, key):
    env = torchax.default_env()
    env.prng_key = key
    with midrun.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {})
    expected = np.asarray(torch.rand(3, device="jax").jax())
    env.manual_seed(5)
    midrun.Checkpointer(tmp_path).resume({})
    assert env.prng_key.dtype == key.dtype
    assert_same(np.asarray(torch.rand(3, device="jax").jax()), expected)


def test_a_leaked_tracer(tmp_path):
    env = torchax.default_env()
    jax.jit(lambda key: setattr(env, "prng_key", key))(jax.random.key(0))
    try:
        with midrun.Checkpointer(tmp_path) as ckpt, pytest.raises(midrun.UnsupportedState, match="manual_seed"):
            ckpt.save(1, {})
    finally:
        env.manual_seed(0)


@BOTH
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cpu_state_dict(wrap, dtype):
    module = build(wrap, tied=True, dtype=dtype)
    if dtype == torch.float32:
        step(module)
    state = midrun.torchax.cpu_state_dict(module)
    assert {(type(tensor), tensor.device.type) for tensor in state.values()} == {(torch.Tensor, "cpu")}
    assert state["a.weight"].dtype == dtype
    torch.save(state, file := io.BytesIO())
    for loaded in (torch.load(io.BytesIO(file.getvalue())), safetensors.torch.load(safetensors.torch.save(state))):
        (plain := Net()).load_state_dict(loaded)
        np.testing.assert_allclose(plain_output(plain), output(module), atol=1e-5 if dtype == torch.float32 else 0.05)
    before = output(module)
    state["a.weight"].zero_()
    assert_same(output(module), before)


@BOTH
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("prefix", ["", "_model."])
def test_load_state_dict(wrap, prefix, assign, recwarn):
    module, plain = build(wrap, 1), Net()
    step(module)
    for tensor in module.params.values():
        tensor.apply_jax_(jax.device_put, sharding(1, tensor.ndim))
    state = {prefix + key: value for key, value in plain.state_dict().items()}
    assert midrun.torchax.load_state_dict(module, state, assign=assign) == ([], [])
    assert_close(output(module), plain_output(plain))
    assert_close(output(module._model), plain_output(plain))
    assert_sharded(module, 1)

    zeros = {key: torch.zeros_like(value) for key, value in state.items() if key != f"{prefix}a.bias"} | {"odd": 1}
    with pytest.raises(RuntimeError, match="(?s)Missing keys: .*a.bias.*Unexpected keys: odd"):
        midrun.torchax.load_state_dict(module, zeros)
    with pytest.raises(RuntimeError, match="b.weight: given the shape"):
        midrun.torchax.load_state_dict(module, zeros | {f"{prefix}b.weight": torch.zeros(3)}, strict=False)
    assert_close(output(module), plain_output(plain))
    result = midrun.torchax.load_state_dict(module, zeros, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == ([f"{prefix}a.bias"], ["odd"])
    assert not output(module).any()
    assert not [warning for warning in recwarn if "meta" in str(warning.message)]


def test_assign_fills_a_module_on_meta():
    source = build(midrun.torchax.JittableModule)
    with torch.device("meta"):
        empty = Net().eval()
    empty.scratch = torch.ones(16).to("jax")
    module = midrun.torchax.JittableModule(empty)
    with pytest.raises(RuntimeError, match="assign=True"):
        module.load_state_dict(source.state_dict())
    module.load_state_dict(source.state_dict(), assign=True)
    assert_same(output(module), output(source))
    assert_sharded(module, 0)


def test_the_subclass_with_code_that_only_knows_torch():
    module, fresh = build(midrun.torchax.JittableModule), build(midrun.torchax.JittableModule, 1)
    step(module)
    assert isinstance(module, Net) and isinstance(module, interop.JittableModule)
    assert list(module.state_dict()) == list(module.cpu_state_dict()) == list(Net().state_dict())
    assert nn.ModuleList([fresh]).load_state_dict(nn.ModuleList([module]).state_dict()) == ([], [])
    assert_close(output(fresh), output(module))
    assert_sharded(fresh, 1)


def test_the_first_weights_kept_as_a_reference(path):
    def make():
        module = build()
        reference = module.params
        step(module)
        return {"model": module, "reference": reference}

    state, fresh = make(), make()
    through(path, state, fresh)
    assert_same(*(np.asarray(each["reference"]["a.weight"].jax()) for each in (state, fresh)))


def test_unequal_values_for_a_tie():
    with pytest.raises(RuntimeError, match="b.weight: is tied to a.weight"):
        midrun.torchax.load_state_dict(build(tied=True), Net().state_dict())


def test_state_dicts_of_a_parent():
    parent, fresh = nn.ModuleList([build()]), nn.ModuleList([build()])
    step(parent[0])
    state = midrun.torchax.cpu_state_dict(parent)
    assert list(state) == list(nn.ModuleList([Net()]).state_dict())
    midrun.torchax.load_state_dict(fresh, state)
    assert_same(output(fresh[0]), output(parent[0]))


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.calls = nn.Parameter(torch.rand(16)), 0
        self.register_buffer("total", torch.zeros(16))

    def forward(self, x):
        self.calls += 1
        with torch.no_grad():
            self.total.add_(x.mean(0))
        for _ in range(4):
            x = (x * self.scale + self.total).tanh() * torch.rand(x.shape, device="jax")
        return nn.functional.dropout(x, 0.5) * self.scale


def noisy(way):
    torch.manual_seed(0), torchax.default_env().manual_seed(0)
    model = Noisy().to("jax")
    return model, lambda x: way(model, way(model, x)).sum(), interop.torch_view(jax.numpy.array(INPUT))


def state_of(model, *tensors):
    key = np.asarray(torchax.default_env().prng_key)
    return [np.asarray(tensor.jax()) for tensor in tensors], model.calls, key


def test_recompute_in_eager_mode():
    def run(way):
        model, loss, x = noisy(way)
        loss(x).backward()
        return state_of(model, model.scale.grad, model.total)

    assert_same(run(midrun.recompute), run(lambda model, x: model(x)))


def test_recompute_under_jax_transforms():
    from jax._src.ad_checkpoint import saved_residuals

    def run(way):
        model, loss, x = noisy(way)

        def step(scale, total):
            with torch.nn.utils.stateless._reparametrize_module(model, {"scale": scale, "total": total}):
                return loss(x), total

        (value, total), gradient = interop.jax_value_and_grad(step, {"has_aux": True})(model.scale, model.total)
        state = state_of(model, value, total), np.asarray(gradient.jax())
        with torchax.default_env().override_property(prng=jax.random.key(0)):
            kept = saved_residuals(
                lambda *given: interop.jax_view(step)(*given)[0], model.scale.jax(), model.total.jax()
            )
        return state, sum(shape.size for shape, _ in kept if shape.shape == INPUT.shape)

    (ours, few), (plain, many) = run(midrun.recompute), run(lambda model, x: model(x))
    assert_same(ours[0], plain[0])
    # JAX adds up a weight's gradients region by region, which is another order.
    np.testing.assert_allclose(ours[1], plain[1], rtol=1e-5)
    assert few <= 2 * INPUT.size < many / 5
