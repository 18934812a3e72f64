"""The branches for accelerators, forced on a CPU. test_gpu.py has what needs the real thing."""

import gc
import threading
import types
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from regions import assert_same_gradients
from support import assert_same, through
from torch import nn

import midrun
from midrun._introspect import global_rng
from midrun._introspect.global_rng import torch as torch_rng
from midrun._io import staging
from midrun._recompute.torch.planning import measure
from midrun._state.adapters.jax import array as jax_array
from midrun._state.adapters.jax import device as jax_device
from midrun._state.adapters.torch import cuda, tensor

aten = torch.ops.aten
# Each of CUDA's attention kernels, with the arguments that follow query, key and value.
KERNELS = {
    "_scaled_dot_product_flash_attention": (0.1, True),
    "_scaled_dot_product_efficient_attention": (None, True, 0.1, True),
    "_scaled_dot_product_cudnn_attention": (None, True, 0.1, True),
}


@pytest.fixture(params=KERNELS)
def attention(request):
    """The real operation with a CPU kernel, so autograd saves what it does on CUDA. Its meta kernel gives shapes."""
    name = request.param
    op, library = getattr(aten, name).default, torch.library.Library("aten", "IMPL")

    def forward(q, k, v, *rest, **options):
        shapes = op(*(each.to("meta") for each in (q, k, v)), *rest, **options)
        # Seeds and scratch memory, which need not be the same in a replay.
        others = (scratch(each) if torch.is_tensor(each) else each for each in shapes[1:])
        return ((q @ k.mT).softmax(-1) @ v, *others)

    def scratch(like):
        noise = np.random.default_rng().integers(0, 100, like.nbytes, np.uint8)
        return (
            torch.from_numpy(noise).view(like.dtype).view(like.shape)
            if like.numel()
            else torch.empty_like(like, device="cpu")
        )

    def backward(gradient, q, k, v, *rest, **options):
        return gradient * k, gradient * v, gradient * q, *[None] * ("efficient" in name)

    library.impl(name, forward, "CPU")
    library.impl(f"{name}_backward", backward, "CPU")
    yield lambda q, k, v: op(q, k, v, *KERNELS[name])[0]
    library._destroy()


@pytest.mark.parametrize("way", ["recompute", "plan"])
def test_what_cudas_attention_saves(attention, way):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)

        def forward(self, x):
            return x + self.out(attention(*self.qkv(x).tanh().chunk(3, -1)))

    model, x = nn.Sequential(*(Block() for _ in range(4))).bfloat16(), torch.randn(4, 2, 32, 16).bfloat16()
    assert_same_gradients(model, x, way)


@pytest.mark.parametrize("dtype", sorted(tensor.DTYPES.values(), key=str), ids=str)
def test_a_region_may_save_return_and_hold_any_dtype(dtype):
    def make(size):
        return torch.zeros(size * dtype.itemsize, dtype=torch.uint8).view(dtype)

    class Saves(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, make(2), make(1).view(()))
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient * ctx.saved_tensors[0]

    x, held = torch.ones(3, requires_grad=True), [make(2), make(1 << 21)]
    for _ in range(3):
        midrun.recompute(lambda x, held: (Saves.apply(x), make(64)), x, held)[0].sum().backward()
    assert x.grad.tolist() == [6, 6, 6]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float32])
def test_a_plan_leaves_a_mask_alone(dtype):
    class Block(nn.Linear):
        def forward(self, x):
            h = super().forward(x)
            return h * torch.empty_like(h, dtype=dtype).bernoulli_(0.5)

    model, x = nn.Sequential(*(Block(64, 64) for _ in range(6))), torch.randn(4096, 64)

    def step():
        torch.manual_seed(0), model.zero_grad()
        model(x).square().mean().backward()
        return model[0].weight.grad

    expected, plain = step(), midrun.plan_recompute(model, step, budget="1GiB")._contents["plain"]
    with midrun.plan_recompute(model, step, budget=plain - 100_000) as plan:
        assert any("bernoulli_#0" in (row["ops"] or ()) for row in plan._contents["blocks"])
        assert_same(step(), expected)


def test_a_first_calls_workspaces_are_not_planned_for(monkeypatch):
    tried = []

    class Block(nn.Linear):
        def forward(self, x):
            if not midrun.is_recomputing() and not tried:
                tried.append(torch.empty(1 << 24).numel())
            return super().forward(x).tanh()

    monkeypatch.setattr(measure, "_tries_kernels", lambda model: True)
    model = nn.Sequential(Block(8, 8), Block(8, 8))
    assert midrun.plan_recompute(model, lambda: model(torch.ones(8)).sum().backward(), budget="1MiB") and tried


class FakeCuda:
    """The per-thread state of CUDA's runtime, as torch's contexts use it. Setting a device makes a context there."""

    def __init__(self, monkeypatch):
        self.thread, self.contexts = threading.local(), set()
        for name in ("device", "stream", "cudart"):
            monkeypatch.setattr(torch.cuda, name, getattr(self, name))

    def set(self, index):
        self.thread.device = index
        self.contexts.add(index)

    @contextmanager
    def device(self, device):
        before = getattr(self.thread, "device", 0)
        self.set(device.index)
        yield
        self.thread.device = before  # `_maybe_exchange_device` makes no context

    @contextmanager
    def stream(self, stream):
        before = getattr(self.thread, "device", 0)
        self.set(stream.device.index)
        yield
        self.set(before)

    def cudart(self):
        def register(*_):
            self.contexts.add(getattr(self.thread, "device", 0))
            self.thread.last_error = 2
            return 2

        return types.SimpleNamespace(cudaHostRegister=register)


def test_no_thread_makes_a_context_on_gpu_0_or_keeps_an_error(path, monkeypatch):
    fake, third = FakeCuda(monkeypatch), torch.device("cuda", 3)
    real = tensor.TensorView.__init__

    def as_on_a_gpu(window, *args):
        real(window, *args)
        window.raw, window.stream = None, types.SimpleNamespace(device=third)

    monkeypatch.setattr(tensor.TensorView, "__init__", as_on_a_gpu)
    monkeypatch.setattr(tensor.TensorView, "pinner", lambda window: cuda.CudaPinner(third))
    monkeypatch.setattr(staging._threads, "cores", lambda: 8)
    values = torch.arange(6e6)
    with midrun.Checkpointer(path) as ckpt:
        with pytest.warns(UserWarning, match="could not pin"):
            ckpt.save(1, values)
        assert_same(ckpt.resume(torch.zeros_like(values))[0], values)
    assert fake.contexts == {3} and not hasattr(fake.thread, "last_error")


def test_one_thread_at_a_time_uses_another_accelerator():
    window = tensor.TensorView(torch.empty(1, device="meta"))
    with window._on_stream():
        assert tensor.TensorView(torch.empty(1, device="meta"))._on_stream().locked()


def test_a_restore_into_meta_waits_for_its_copies(path, monkeypatch):
    settled = []
    monkeypatch.setattr(tensor, "wait_for_copies", lambda values: settled.append(values.data_ptr()))
    assert [through(path, torch.ones(2), torch.empty(2, device="meta")).data_ptr()] == settled


@pytest.fixture
def gpus(monkeypatch):
    """A function that gives the process new GPUs, of which some hold tensors. It returns their generators' states."""

    def plug_in(count, used, seed):
        states = [torch.tensor([seed, 0], dtype=torch.int64) for _ in range(count)]
        backend = types.SimpleNamespace(
            is_initialized=lambda: True,
            is_available=lambda: True,
            device_count=lambda: count,
            current_device=lambda: 0,
            memory_allocated=lambda index: index in used,
            get_rng_state=lambda device: states[device.index].view(torch.uint8).clone(),
            set_rng_state=lambda state, device: states[device.index].copy_(state.view(torch.int64)),
        )
        monkeypatch.setattr(torch_rng, "_accelerator", lambda: ("cuda", backend))
        monkeypatch.setattr(torch_rng, "_backend", lambda device: backend)
        return states

    return plug_in


@pytest.mark.parametrize("format_1", [False, True])
@pytest.mark.parametrize(("then", "now"), [((1, [0]), (4, [2])), ((4, [1]), (1, [0])), ((4, [0, 1]), (4, [2, 3]))])
def test_a_generator_follows_the_gpu_in_use(path, gpus, monkeypatch, then, now, format_1):
    states = gpus(*then, seed=7)
    for number, index in enumerate(then[1], 1):
        states[index][1] = 400 * number
    with monkeypatch.context() as patch, midrun.Checkpointer(path) as ckpt:
        if format_1:
            patch.setattr(global_rng, "devices_in_use", list)
        ckpt.save(1, {})
    states = gpus(*now, seed=0)
    midrun.Checkpointer(path).resume({})
    assert [states[index].tolist() for index in now[1]] == [[7, 400], [7, 800]][: len(now[1])]


def test_another_number_of_gpus_in_use_is_pointed_out(path, gpus):
    gpus(2, [0], 7)
    with midrun.Checkpointer(path) as ckpt:
        ckpt.save(1, {})
    gpus(2, [0, 1], 0)
    with pytest.warns(UserWarning, match="random numbers may differ"):
        midrun.Checkpointer(path).resume({})


@pytest.mark.parametrize("limit", [None, 0])
def test_jax_fetches_each_shard_once_and_compiles_nothing_under_a_mesh(path, monkeypatch, caplog, limit):
    monkeypatch.setattr(jax_array, "_is_on_host", lambda array: False)
    mesh, fetches, begin = jax.make_mesh((2, 4), ("a", "b")), [], jax_device.DeviceView._begin
    monkeypatch.setattr(jax_device.DeviceView, "_begin", lambda window: fetches.append(window) or begin(window))
    values = [np.arange(6e6, dtype="f4").reshape(2, 4, -1), np.ones((2, 4), "i1"), np.float32(3)]
    with jax.set_mesh(mesh):
        state = [jax.device_put(each, jax.P(*"ab"[:count])) for each, count in zip(values, (1, 2, 0), strict=True)]
        with jax.log_compiles(), midrun.Checkpointer(path, staging_limit=limit) as ckpt:
            ckpt.save(1, state)
    assert "Compiling" not in caplog.text and len(fetches) == 2 + 8 + 1
    assert all(window._fetched is None and window._array._npy_value is None for window in fetches)
    assert_same(midrun.load(path), [np.asarray(each) for each in values])


@pytest.mark.parametrize("is_tight", [False, True])
def test_jax_resumes_a_state_that_fills_the_device(path, monkeypatch, is_tight):
    def build(value):
        weights = {f"w{n}": jnp.full(1 << 18, value + n) for n in range(8)}
        return {"train": (weights, jax.random.key(int(value))), "kept": weights["w0"]}

    def live():
        return sum(each.nbytes for each in jax.live_arrays() if not each.is_deleted())

    with midrun.Checkpointer(path) as ckpt:
        ckpt.save(1, {"train": build(10.0)["train"]})
    target, peaks, close = build(0.0), [], jax_array.JaxArray.close
    monkeypatch.setattr(jax_device, "_free_bytes", lambda device: 1 << (21 if is_tight else 30))
    monkeypatch.setattr(jax_array.JaxArray, "close", lambda *args: (close(*args), peaks.append(live()))[0])
    gc.collect()
    before = live()
    state, _ = midrun.Checkpointer(path).resume(target, allow_missing="kept")
    assert max(peaks) - before <= (1 if is_tight else 8) * 2**20 + 100
    assert [float(each[0]) for each in (*state["train"][0].values(), state["kept"])] == [*range(10, 18), 0]
    assert target["kept"].is_deleted() is False


def test_jax_keeps_the_old_arrays_where_there_is_room(path):
    first = jnp.zeros(4)
    with midrun.Checkpointer(path) as ckpt:
        ckpt.save(1, [first + 1])
        assert ckpt.resume([first])[0][0].all() and not first.any()


def test_hosts_of_a_pod_that_have_no_job_are_refused(path, monkeypatch):
    jax.devices()
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    for call in (lambda: midrun.Checkpointer(path).resume({}), lambda: midrun.save(path, {}, collective=True)):
        with pytest.raises(midrun.CheckpointError, match=r"4 processes.*jax.distributed.initialize\(\)"):
            call()


def test_the_generator_of_a_gpu_that_is_used_now_and_then_comes_back(path, gpus):
    gpus(2, [0], seed=7)[1][1] = 400
    with midrun.Checkpointer(path) as ckpt:
        ckpt.save(1, {})
    states = gpus(2, [0], seed=0)
    midrun.Checkpointer(path).resume({})
    assert states[1].tolist() == [7, 400]


def test_arrays_that_an_objects_loading_code_reads_are_not_deleted(path, monkeypatch):
    class Own:
        def __init__(self, value):
            self.w = jnp.full(4, value)

        def state_dict(self):
            return {"w": self.w}

        def load_state_dict(self, state):
            self.w = self.w.at[:].set(state["w"])

    monkeypatch.setattr(jax_device, "_free_bytes", lambda device: 0)
    with midrun.Checkpointer(path) as ckpt:
        ckpt.save(1, Own(1.0))
    assert midrun.Checkpointer(path).resume(Own(0.0))[0].w.all()
