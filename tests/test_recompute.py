"""`recompute` under torch's autograd, against the plain call."""

import copy
import functools
import gc
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from regions import FAULTS, Block, call, plainly, train
from support import assert_same, through
from torch import nn

import midrun
from midrun import RecomputeMismatch, recompute
from midrun.torch import checkpoint, get_device_states, recompute_modules, set_device_states

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def unchecked(fn, *args):
    return midrun.recomputed(fn, check=False)(*args)


@pytest.mark.parametrize("way", [recompute, unchecked])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_same_outputs_gradients_and_state(fault, way):
    if (fault, way) == ("a large buffer, after a warm-up", unchecked):
        way = midrun.recomputed(call, check=True)  # check=False gives up watching large buffers
    assert_same(train(*FAULTS[fault], way), train(*FAULTS[fault], call))


@pytest.mark.parametrize("fault", sorted(FAULTS.keys() - {"dropout", "autocast"}))
def test_each_fault_is_one_in_torchs_own(fault):
    with pytest.raises((AssertionError, RuntimeError)):
        theirs = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
        assert_same(train(*FAULTS[fault], theirs), train(*FAULTS[fault], call))


def stateful():
    return Block(nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(), FAULTS["a generator"][0]()))


def by_global(model, x):
    global MODEL
    MODEL = model
    return recompute(lambda x: MODEL(x), x)


def late_binding(model, x):
    for layer in (model.a, model.middle, torch.tanh, model.b):
        x = recompute(lambda x: layer(x), x)  # noqa: B023
    return x


def nested(model, x):
    def outer(x):
        return recompute(model.b, recompute(lambda x: recompute(model.middle, x).tanh(), model.a(x)))

    return recompute(outer, x)


WAYS = {
    "bound method": lambda model, x: recompute(model.forward, x),
    "partial": lambda model, x: recompute(functools.partial(Block.forward, model), x),
    "closure": lambda model, x: recompute(lambda: model(x)),
    "global": by_global,
    "late binding": late_binding,
    "keywords": lambda model, x: recompute(lambda *, fn, check: fn(check), fn=model, check=x),
    "nested arguments": lambda model, x: recompute(lambda d: {"y": [d["m"](d["x"][0])]}, {"x": [x], "m": model})["y"][
        0
    ],
    "nested regions": nested,
    "decorator": lambda model, x: midrun.recomputed(check=True)(Block.forward)(model, x),
    "checkpoint": lambda model, x: checkpoint(
        model, x=x, use_reentrant=True, preserve_rng_state=False, early_stop=False
    ),
    "within torch's": lambda model, x: torch.utils.checkpoint.checkpoint(
        recompute, model.b, model.middle(model.a(x)).tanh(), use_reentrant=False
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_give_a_region(way):
    assert_same(train(stateful, plainly, WAYS[way]), train(stateful, plainly, call))


def gradients(model, loss, **options):
    return torch.autograd.grad(loss, list(model.parameters()), **options)


def double(model, x, way):
    [first] = torch.autograd.grad(way(model, x).square().sum(), x, create_graph=True)
    return gradients(model, first.square().sum())


def twice(model, x, way):
    y = way(model, x)
    return gradients(model, y.sum(), retain_graph=True), gradients(model, y.square().sum())


def within(model, x, way):
    def force(x):
        return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0].sin()

    return gradients(model, way(force, x).sum())


def branches(model, x, way):
    one, other = way(lambda x: (model.a(x).sin(), model.b(x).cos()), x.detach())
    one.sum().backward(), other.sum().backward()
    return model.a.weight.grad, model.b.weight.grad


def self_attention(model, x, way):
    attention = nn.MultiheadAttention(8, 2, 0.5)
    return gradients(attention, way(attention, x, x, x)[0].sum())


def changed_arguments(model, x, way):
    def region(x, cache, count, generator):
        cache.append(x.detach() + count.add_(1))
        return model(x * sum(cache) * torch.rand(8, generator=generator))

    state = [], torch.zeros(()), torch.Generator().manual_seed(0)
    return gradients(model, way(region, way(region, x, *state), *state).sum()), state[:2], state[2].get_state()


USES = {
    "no input needs a gradient": lambda model, x, way: gradients(model, way(model, x.detach()).sum()),
    "a saved tensor, outside backward": lambda model, x, way: way(
        lambda x: model(x).sin(), x
    ).grad_fn._saved_self.detach(),
    **{use.__name__: use for use in (double, twice, within, branches, self_attention, changed_arguments)},
}


@pytest.mark.parametrize("way", [recompute, unchecked])
@pytest.mark.parametrize("use", USES)
def test_each_use_of_autograd(use, way):
    def run(way):
        torch.manual_seed(0)
        model = stateful()
        return USES[use](model, torch.randn(6, 8, requires_grad=True), way), model.state_dict(), torch.rand(())

    assert_same(run(way), run(call))


def test_selective_checkpointing_through_context_fn():
    from torch.utils.flop_counter import FlopCounterMode

    keep = functools.partial(
        torch.utils.checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
    )
    flops = []
    for way in (call, functools.partial(checkpoint, context_fn=keep), checkpoint):
        with FlopCounterMode(display=False) as counter:
            result = train(stateful, plainly, way)
        flops.append(counter.get_total_flops())
        assert_same(result, train(stateful, plainly, call))
    assert flops[0] == flops[1] < flops[2]


LOCAL = threading.local()


class Scaled(nn.Module):
    def forward(self, x):
        return x * LOCAL.scale


def forward_under_a_thread_local(fn, scale=0.5):
    LOCAL.scale = scale
    y = fn(torch.randn(6, 8))
    LOCAL.scale = 1.0
    return y.sum()


def test_what_cannot_be_captured_is_caught():
    loss = forward_under_a_thread_local(functools.partial(recompute, Block(Scaled())))
    with pytest.raises(RecomputeMismatch, match=r"(?s)Block gave other values.*middle \(Scaled\).*thread-local"):
        loss.backward()
    assert not midrun.is_recomputing()


@pytest.mark.parametrize(("check", "caught"), [(None, [True, True]), (True, [True, True]), (False, [False, False])])
def test_when_values_are_compared(check, caught):
    def is_caught():
        try:
            forward_under_a_thread_local(region).backward()
        except RecomputeMismatch:
            return True
        return False

    region = midrun.recomputed(Block(Scaled()), check=check)
    first = is_caught()
    for _ in range(2):
        forward_under_a_thread_local(region, 1 + 1e-7).backward()  # rounding
    assert [first, is_caught()] == caught


@pytest.mark.parametrize(
    ("other", "message"), [(lambda x: x[:3].sin(), "in place of"), (torch.neg, "fewer operations")]
)
def test_another_graph_is_always_caught(other, message):
    functions = iter([torch.sin, other])
    with pytest.raises(RecomputeMismatch, match=message):
        unchecked(lambda x: next(functions)(x), torch.ones(6, requires_grad=True)).sum().backward()


@pytest.mark.parametrize("way", [recompute, unchecked])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_weight_that_is_changed_before_backward(way, frozen):
    model = Block().requires_grad_(not frozen)
    loss = way(model, torch.randn(6, 8, requires_grad=True)).sum()
    with torch.no_grad():
        model.b.weight.mul_(2)
    with pytest.raises(
        RecomputeMismatch, match="modified by an inplace" if frozen else r"Block.b.weight was changed in place"
    ):
        loss.backward()


def test_an_input_that_is_changed():
    x = torch.randn(6, 8, requires_grad=True) * 2
    with pytest.raises(RecomputeMismatch, match="changes its input in place"):
        recompute(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8)), x.clone())
    x += recompute(Block(), x)
    with pytest.raises(RecomputeMismatch, match="x = x \\+ y"):
        x.sum().backward()


def test_is_recomputing():
    model, seen = Block(), []
    model.a.register_forward_hook(lambda *_: seen.append(midrun.is_recomputing()))
    recompute(model, torch.randn(6, 8)).sum().backward()
    with torch.no_grad():
        recompute(model, torch.randn(6, 8))
    assert seen == [False, True, False]


@pytest.mark.parametrize("backward", [False, True])
def test_activations_are_dropped_and_no_step_keeps_the_one_before(backward):
    def keeps(self, x):
        inner.append(weakref.ref(x.untyped_storage()))
        self.norm = x.square().sum()
        self.stats["norm"] = self.norm
        self.logs = [x.exp().sum()] if backward else []
        return x

    gc.disable()
    try:
        model, inner, inputs = Block(keeps, stats={}), [], []
        for _ in range(5):
            x = torch.randn(6, 8, requires_grad=True) * 2
            inputs.append(weakref.ref(x.untyped_storage()))
            y = recompute(model, x)
            assert inner[-1]() is None
            if backward:
                y.sum().backward()
        assert [each() is None for each in inputs] == [True] * 4 + [False]
        assert not any(each() for each in inner)
    finally:
        gc.enable()


def stack():
    return nn.Sequential(stateful(), nn.ModuleDict(), stateful())[::2]


@pytest.mark.parametrize(
    ("which", "names"),
    [
        (Block, ["0", "2"]),
        ("*.middle", ["0.middle", "2.middle"]),
        ([nn.Dropout, "0.**.b"], ["0.middle.1", "0.middle.2.b", "0.b", "2.middle.1"]),
    ],
)
def test_recompute_modules(which, names):
    model, seen = stack(), []
    model.get_submodule("0.middle.1").register_forward_pre_hook(lambda *_: seen.append(midrun.is_recomputing()))
    before = (
        [(name, type(module), set(vars(module))) for name, module in model.named_modules()],
        list(model.state_dict()),
    )
    handle = recompute_modules(model, which)
    assert handle.names == names
    assert [name for name, _ in model.named_modules()] == [name for name, _, _ in before[0]]
    model(torch.randn(6, 8)).sum().backward()
    assert any(seen) == (not isinstance(which, list))
    handle.remove()
    assert before == (
        [(name, type(module), set(vars(module))) for name, module in model.named_modules()],
        list(model.state_dict()),
    )

    def make():
        recompute_modules(model := stack(), which)
        return copy.deepcopy(model)

    assert_same(train(make, plainly, call), train(stack, plainly, call))


@pytest.mark.parametrize(
    ("which", "error", "message"),
    [
        ("0.midle", ValueError, "0.middle"),
        (nn.Conv2d, ValueError, "Block"),
        (3, TypeError, "pattern"),
        ([], TypeError, "pattern"),
    ],
)
def test_recompute_modules_refuses(which, error, message):
    with pytest.raises(error, match=message):
        recompute_modules(stack(), which)


def test_a_wrapped_module_has_the_plain_names(path):
    plain, wrapped = nn.Sequential(stateful()), nn.Sequential(midrun.recomputed(stateful()))
    assert len(list(wrapped.parameters())) == len(list(plain.parameters()))
    assert_same(through(path, plain, wrapped).state_dict(), plain.state_dict())


@pytest.mark.parametrize("where", ["around", "within"])
def test_with_torch_compile(where):
    def make(recomputes):
        model = stack()
        if where == "within":
            for block in model:
                block.middle[0].compile(backend="aot_eager")
        if recomputes:
            recompute_modules(model, Block)
        return model

    def compiled(model, x):
        return torch.compile(model, backend="aot_eager")(x) if where == "around" else model(x)

    torch.compiler.reset()
    assert_same(train(lambda: make(True), plainly, compiled), train(lambda: make(False), plainly, call))


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_hugging_face_model_with_its_cache(name):
    import transformers

    def run(recomputes):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
        config = transformers.AutoConfig.for_model(
            name, vocab_size=50, bos_token_id=0, eos_token_id=0, attention_dropout=0.1, **sizes
        )
        model, tokens = transformers.AutoModelForCausalLM.from_config(config).train(), torch.randint(50, (2, 9))
        if recomputes:
            assert len(recompute_modules(model, transformers.GradientCheckpointingLayer).names) == 2
        result = model(tokens, labels=tokens, use_cache=True, output_hidden_states=True)
        found = gradients(model, result.loss)
        return found, result.hidden_states, result.past_key_values.get_seq_length(), torch.rand(())

    assert_same(run(True), run(False))


def test_bad_arguments():
    with pytest.raises(TypeError, match="Do not call it"):
        recompute(torch.ones(1))
    with pytest.raises(TypeError, match="check is True"):
        midrun.recomputed(Block(), check="always")
    with pytest.raises(ValueError, match="determinism_check"):
        checkpoint(Block(), determinism_check="strict")
    with pytest.raises(ValueError, match="1 devices and 0 states"):
        set_device_states(["xla"], [])
    with pytest.raises(TypeError, match="XLA's is an int"):
        set_device_states(["cuda:0"], [3])


def test_no_accelerator_is_started():
    assert get_device_states(torch.ones(1), {"a": [torch.ones(1, device="meta")]}, 3) == ([], [])
    started = torch.cuda.is_initialized()
    train(stateful, plainly, recompute, steps=1)
    assert torch.cuda.is_initialized() == started


def test_a_generator_that_the_region_does_not_use_is_left_alone():
    def region(x):
        if midrun.is_recomputing():
            drawn.append(np.random.rand())  # as by a loader's thread
        return x.sin()

    drawn = []
    recompute(region, torch.ones(2, requires_grad=True)).sum().backward()
    assert drawn[0] != np.random.rand()


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_read_only_buffer_and_a_hook_on_the_input(tmp_path):
    def region(self, x):
        return x * self.table

    def hooked(model, x):
        x.register_hook(lambda gradient: gradient / 2)
        return model(x)

    np.save(tmp_path / "table.npy", np.ones(8, "float32"))
    make = functools.partial(Block, region, table=torch.from_numpy(np.load(tmp_path / "table.npy", mmap_mode="r")))
    assert_same(train(make, plainly, functools.partial(recompute, hooked)), train(make, plainly, hooked))


def test_the_wrapper_passes_attributes_on():
    block = Block(lambda self, x: x / self.temperature, temperature=1.0)
    midrun.recomputed(block).temperature = 5.0
    assert block.temperature == 5.0


def test_torch_func_is_refused():
    with pytest.raises(RecomputeMismatch, match="torch.func"):
        torch.func.grad(lambda x: recompute(torch.sin, x))(torch.ones(()))


def test_a_region_runs_to_its_end():
    lock, block = threading.Lock(), nn.Sequential(nn.Linear(8, 8), nn.RReLU())
    block[1].register_forward_pre_hook(lambda *_: lock.acquire(blocking=False) and None)
    block[1].register_forward_hook(lambda *_: lock.release())
    for way in (recompute, unchecked, functools.partial(checkpoint, early_stop=True)):
        assert_same(
            train(lambda: copy.copy(block).apply(reset), plainly, way), train(lambda: block.apply(reset), plainly, call)
        )
        assert not lock.locked()


def reset(module):
    getattr(module, "reset_parameters", int)()


SCALE, LOG = 1.0, []


class ReadsGlobals(nn.Linear):
    def forward(self, x):
        global SCALE
        LOG.append(len(LOG))
        SCALE *= 0.9 if len(LOG) > 6 else 1
        return (super().forward(x) * SCALE).tanh()


def test_globals_that_a_module_changes_after_a_warm_up():
    def run(way):
        global SCALE
        SCALE, LOG[:] = 1.0, []
        return train(lambda: ReadsGlobals(8, 8), plainly, way, steps=6), SCALE, len(LOG)

    assert_same(run(recompute), run(call))


def moves_later(self, x):
    if self.learning:
        self.codes.data[:8] += x.detach().mean(0)
    return x * self.codes[:8].clone() if self.is_read else x


@pytest.mark.parametrize("is_read", [True, False])
@pytest.mark.parametrize("size", [1 << 15, 1 << 19])
def test_a_codebook_that_moves_after_a_warm_up_is_exact_or_refused(size, is_read):
    def run(way):
        steps = iter(range(99))
        codes = nn.Parameter(torch.ones(size), requires_grad=False)
        model = lambda: nn.Sequential(Block(moves_later, is_read=is_read))  # noqa: E731

        def around(model):
            model[0].codes, model[0].learning = codes, next(steps) >= 3
            return plainly(model)

        return train(model, around, way, steps=6, uses=1)

    if size * 4 > 1 << 20:
        with pytest.raises(RecomputeMismatch, match=r"\.data.*buffer"):
            run(recompute)
    else:
        assert_same(run(recompute), run(call))


def test_a_small_late_drift_in_bfloat16_is_caught():
    region = midrun.recomputed(Block(Scaled()).bfloat16())
    for _ in range(3):
        forward_under_a_thread_local(lambda x: region(x.bfloat16()), 1.0).backward()
    with pytest.raises(RecomputeMismatch):
        forward_under_a_thread_local(lambda x: region(x.bfloat16()), 1.01).backward()


@pytest.mark.parametrize("length", [0, 200_000])
def test_what_a_region_adds_to_its_closure_is_there_once(length):
    def run(way):
        torch.manual_seed(0)
        layer, extra, counts = nn.Linear(8, 8), [0.0] * length, {"deep": {"down": [torch.zeros(())]}}

        def region(x):
            hidden = layer(x).tanh()
            extra.append(hidden.square().mean())
            counts["deep"]["down"][0].add_(1)
            counts[len(counts)] = True
            return hidden.tanh()

        for _ in range(4):
            (way(region, torch.randn(4, 8)).sum() + extra[-1]).backward()
        return layer.weight.grad, len(extra), counts

    assert_same(run(recompute), run(call))


def test_state_at_any_depth_is_replayed():
    def counts(self, x):
        inner = self.deep
        while "n" not in inner:
            inner = inner["next"][0]
        inner["n"] += 1
        return x / inner["n"]

    def make():
        return Block(counts, deep=functools.reduce(lambda inner, _: {"next": [inner]}, range(50), {"n": 0}))

    assert_same(train(make, plainly, unchecked), train(make, plainly, call))


@pytest.mark.parametrize("given", [False, True])
def test_a_jax_ref_is_refused(given):
    import jax

    count = jax.new_ref(jax.numpy.zeros(()))

    def region(w, count=count):
        count[...] += 1
        return (jax.numpy.sin(w) * count[...]).sum()

    with pytest.raises(RecomputeMismatch, match="JAX ref"):
        jax.jit(jax.grad(lambda w: recompute(region, w, *[count] * given)))(jax.numpy.ones(2))
