"""JAX on a GPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same, python, through

import midrun
from bench.jax_planning import compiled, transformer

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU, and JAX for it")


@pytest.mark.parametrize("dtype", ["bool", "int4", "uint8", "float8_e4m3fn", "float4_e2m1fn", "bfloat16", "complex64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (2050, 2050)])
def test_dtypes_and_shapes(path, dtype, shape):
    array = jnp.asarray(np.random.default_rng(0).integers(5, size=shape).astype(jnp.dtype(dtype)))
    restored = through(path, array, jnp.zeros_like(array))
    assert restored.sharding == array.sharding
    assert_same(np.asarray(restored), np.asarray(array))


@pytest.mark.parametrize("options", [{}, {"staging_limit": 0}, {"overlap": True}], ids=str)
def test_a_state_that_the_next_step_donates(path, options):
    step = jax.jit(partial(jax.tree.map, lambda x: x + 1), donate_argnums=0)
    state = {"large": jnp.zeros(1 << 24), "small": jnp.zeros(3)}
    with midrun.Checkpointer(path, keep=None, **options) as ckpt:
        for number in (1, 2, 3):
            before, state = state, step(state)
            assert all(each.is_deleted() for each in before.values())
            ckpt.save(number, state)
    assert all((each == number).all() for number in (1, 2, 3) for each in midrun.load(path, step=number).values())


@pytest.mark.parametrize("abstract", [False, True])
@pytest.mark.parametrize("named", [False, True])
def test_a_state_that_is_offloaded_to_the_host(path, named, abstract):
    place = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    place = jax.NamedSharding(jax.make_mesh((1,), ("x",)), jax.P("x")) if named else place
    array = jax.device_put(np.arange(1 << 20, dtype="f4"), place.with_memory_kind("pinned_host"))
    restored = through(
        path, array, jax.ShapeDtypeStruct(array.shape, "f4", sharding=array.sharding) if abstract else array
    )
    assert restored.sharding == array.sharding and restored.sharding.memory_kind == "pinned_host"
    assert_same(np.asarray(restored), np.asarray(array))


@pytest.mark.processes
def test_a_state_that_fills_most_of_the_gpu_resumes(path, monkeypatch):
    code = """
        import sys, jax, jax.numpy as jnp, midrun
        count = int(0.7 * jax.devices()[0].memory_stats()["bytes_limit"]) >> 26
        for expected in (0, 1):
            with midrun.Checkpointer(sys.argv[1]) as ckpt:
                state, step = ckpt.resume([jnp.full(1 << 24, n + expected) for n in range(count)])
                assert step == expected and [int(each.max()) for each in state] == list(range(count))
                ckpt.save(1, state) if not step else print(count)
            del state
    """
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.02")
    assert int(python(code, path).stdout) > 1


@pytest.mark.parametrize("scanned", [False, True])
def test_a_plan_keeps_its_budget(scanned):
    make = partial(transformer, scanned=scanned, layers=4)
    none, (step, args) = compiled(*make(lambda fn, *args: fn(*args)))[0], make(midrun.recompute)
    least = compiled(step, args)[0]
    with midrun.jax.plan_recompute(step, *args, budget=(none + least) // 2):
        assert least < compiled(step, args)[0] <= (none + least) // 2
