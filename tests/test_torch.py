"""Tensors and modules."""

import copy

import pytest
import torch
from safetensors import safe_open
from support import assert_same, bits, data_bytes, packs, through
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import midrun

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
DENSE = sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype) and ".q" not in str(d)}, key=str)


def noise(dtype, *shape):
    raw = torch.randint(2 if dtype is torch.bool else 256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8)
    return raw.view(dtype)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DENSE, ids=str)
def test_every_dense_dtype(path, dtype):
    state = {"plain": noise(dtype, 3, 4), "strided": noise(dtype, 4, 3).T, "scalar": noise(dtype, 1)[0]}
    target = {"plain": noise(dtype, 4, 3).T, "strided": noise(dtype, 3, 4), "scalar": noise(dtype, 1)[0]}
    assert_same(through(path, state, target), state)
    assert bits(midrun.load(path)["strided"]) == bits(state["strided"])
    with safe_open(packs(path)[0], "pt") as file:
        assert bits(file.get_tensor("plain")) == bits(state["plain"])


VIEWS = {
    "offset": lambda t: t[1:],
    "stepped": lambda t: t[::2, :, 1::3],
    "permuted": lambda t: t.permute(2, 0, 1),
    "channels last": lambda t: t[None].contiguous(memory_format=torch.channels_last),
    "expanded": lambda t: t[:1].expand(4, -1, -1),
    "conjugate": lambda t: torch.complex(t, t).conj(),
    "negative": lambda t: torch.complex(t, t).conj().imag,
    "empty": lambda t: t[:0],
    "parameter": nn.Parameter,
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(path, view, device):
    source, target = (VIEWS[view](torch.randn(5, 700, 900, device=device)) for _ in range(2))
    strides = target.stride()
    with midrun.Checkpointer(path / "run") as ckpt:
        ckpt.save(1, source)
    assert through(path / "one", source, target) is target
    assert bits(target) == bits(source) == bits(midrun.load(path / "run"))
    assert target.stride() == strides


def test_an_expanded_target_needs_values_that_repeat(path):
    with pytest.raises(midrun.StateMismatch, match="expanded view"):
        through(path, torch.arange(3.0), torch.zeros(1).expand(3))


def test_inference_tensors(path):
    with torch.inference_mode():
        target = torch.zeros(3, 2).T
    assert through(path, torch.ones(2, 3), target).sum() == 6


def test_saving_leaves_a_tensor_resizable(path):
    tensor = torch.ones(2)
    midrun.save(path, tensor)
    assert tensor.resize_(100).shape == (100,)


def test_autograd_notices_a_load(path):
    weight = torch.ones(2, requires_grad=True)
    loss = (weight * weight).sum()
    through(path, torch.zeros(2), weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_float32_into_bfloat16_needs_cast(path):
    source, target = torch.randn(50), torch.zeros(50, dtype=torch.bfloat16)
    with pytest.raises(midrun.StateMismatch, match=r"(?s)saved float32\[50\], target bfloat16\[50\].*cast=True"):
        through(path, source, target)
    assert_same(midrun.load(path, target, cast=True), source.bfloat16())


def test_generators_sizes_and_dtypes(path):
    generator = torch.Generator().manual_seed(1)
    torch.rand(3, generator=generator)
    state = {"g": generator, "size": torch.Size([2, 3]), "dtype": torch.bfloat16, "device": torch.device("cuda", 1)}
    target = {"g": torch.Generator(), "size": torch.Size(), "dtype": torch.int8, "device": torch.device("cpu")}
    restored = through(path, state, target)
    assert_same(torch.rand(3, generator=restored.pop("g")), torch.rand(3, generator=state.pop("g")))
    assert_same(restored, state)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 4)
        self.blocks = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.head = nn.Linear(4, 50, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def used_net():
    net = Net()
    net(torch.arange(8))
    return net


NAMES = ["embed.weight", "blocks.0.weight", "blocks.0.bias", "blocks.1.weight", "blocks.1.bias"]
NAMES += ["blocks.1.running_mean", "blocks.1.running_var", "blocks.1.num_batches_tracked", "head.weight"]


def test_a_module_with_buffers_and_tied_weights(path):
    net, target = used_net(), Net()
    net(torch.arange(8)).sum().backward()
    weight = target.embed.weight
    assert through(path, {"model": net}, {"model": target})["model"] is target
    assert_same(target.state_dict(), net.state_dict())
    assert target.head.weight is target.embed.weight is weight
    # Stored once, and a module alone saves no gradients.
    assert data_bytes(path) == sum(t.nbytes for t in (*net.parameters(), *net.buffers()))
    assert list(midrun.open(path)) == [f"model/{name}" for name in NAMES]


def test_untied_weights_do_not_fit_a_tied_module(path):
    net = Net()
    net.head.weight = nn.Parameter(torch.zeros(50, 4))
    with pytest.raises(midrun.StateMismatch, match=r"head\.weight +is the same object or memory as embed\.weight"):
        through(path, net, Net())


@pytest.fixture
def process_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def wrap_inside(net):
    net.blocks[0] = checkpoint_wrapper(torch.compile(net.blocks[0]))
    net.blocks = torch.compile(net.blocks)
    return net


@pytest.mark.parametrize(
    "wrap",
    [
        torch.compile,
        nn.DataParallel,
        wrap_inside,
        lambda n: torch.compile(nn.parallel.DistributedDataParallel(wrap_inside(n))),
    ],
)
def test_wrappers_add_nothing_to_names(path, wrap, process_group):
    net, inner = used_net(), Net()
    tensors = inner.state_dict()
    wrapped = through(path, net, wrap(inner))
    assert_same(tensors, net.state_dict())
    assert_same(through(path, wrapped, Net()).state_dict(), net.state_dict())
    assert list(midrun.open(path)) == NAMES


def test_an_attribute_called_module_is_no_wrapper(path):
    midrun.save(path, nn.ModuleDict({"module": nn.Linear(1, 1, bias=False)}))
    assert list(midrun.open(path)) == ["module.weight"]


class WithExtra(nn.Linear):
    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize("fresh", [None, torch.zeros(0, dtype=torch.uint8), torch.zeros(9), {"other": 1}])
@pytest.mark.parametrize("extra", [torch.arange(5, dtype=torch.uint8), {"amax": [torch.ones(2)], "n": (1, b"x")}, None])
def test_extra_state_is_opaque(path, extra, fresh):
    restored = through(path, nn.Sequential(WithExtra(extra)), nn.Sequential(WithExtra(copy.deepcopy(fresh))))
    assert_same(restored[0].extra, extra)


def test_a_modules_own_hooks_run(path):
    def make():
        module = nn.Linear(2, 2)
        module.register_state_dict_post_hook(lambda m, state, *_: state.update(weight=-state["weight"].detach()))
        module.register_load_state_dict_pre_hook(lambda m, state, *_: state.update(weight=-state["weight"]))
        return module

    source = make()
    assert_same(through(path, source, make()).weight, source.weight)
    assert bits(midrun.load(path)["weight"]) == bits(-source.weight)


@pytest.mark.parametrize("device", DEVICES)
def test_a_meta_module_materializes_and_keeps_its_parameters(path, device):
    net = used_net()
    with torch.device("meta"):
        target = Net()
    target.blocks[0].bias.requires_grad_(False).note = "kept"
    before = list(target.parameters())
    through(path, net, target, device=device)
    assert_same(target.state_dict(), net.state_dict())
    assert all(a is b and type(a) is nn.Parameter for a, b in zip(before, target.parameters(), strict=True))
    assert target.head.weight is target.embed.weight and target.head.weight.device.type == device
    assert [p.requires_grad for p in before] == [True, True, False, True, True] and before[2].note == "kept"


def test_a_tensor_left_on_meta_is_named(path):
    with torch.device("meta"):
        target = nn.Linear(2, 2)
        target.register_buffer("mask", torch.ones(2), persistent=False)
        target.table = torch.ones(2)
    with pytest.raises(midrun.StateMismatch, match=r"(?s)m/mask +has no values.*m/table +has no.*m/bias +has no"):
        through(path, {"m": nn.Linear(2, 2, bias=False)}, {"m": target}, allow_missing="m/bias")
    assert target.weight.is_meta


def test_a_lazy_module_takes_the_saved_shapes(path):
    source = nn.Linear(3, 2)
    assert_same(through(path, source, nn.LazyLinear(2)).state_dict(), source.state_dict())


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(2, device="meta"), "meta device"),
        (lambda: torch.eye(2).to_mkldnn(), "to_dense"),
        (lambda: nn.LazyLinear(2), "not initialized"),
        (freed, "memory freed"),
    ],
)
def test_tensors_that_cannot_be_saved(path, make, message):
    with pytest.raises(midrun.UnsupportedState, match=f"a/b.* .*{message}"):
        midrun.save(path, {"a": {"b": make()}})
    assert not path.exists()
