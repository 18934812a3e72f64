"""Regions within `torch.compile`."""

from functools import partial

import pytest
import torch
import transformers
from regions import FAULTS, Block, call, plainly, train
from support import assert_same
from torch import nn
from torch._functorch import config as functorch_config

import midrun
from bench.peak import peak_bytes

pytestmark = pytest.mark.exhaustive

KEEPS_SIDE_EFFECTS = torch.__version__ >= "2.10"  # before that, setting an attribute in a region is a graph break
# Those that torch itself compiles as one graph.
WHOLE = [
    *("dropout", "batch norm", "spectral norm", "delayed scaling", "a cache, replaced", "a frozen parameter"),
    *("autocast", "eval() before backward", "a hook", "slots"),
]


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    with functorch_config.patch(enable_autograd_cache=False):  # or an earlier graph would be tested
        yield


def compiled(through, **options):
    return torch.compile(lambda model, x: through(model, x), **{"backend": "aot_eager", "fullgraph": True} | options)


@pytest.mark.parametrize("name", WHOLE)
@pytest.mark.parametrize("backend", ["aot_eager", "eager"])
def test_one_graph_with_the_same_gradients_and_state(name, backend):
    make, around = FAULTS[name] if name != "batch norm" else (lambda: Block(nn.BatchNorm1d(8)), plainly)
    is_whole = KEEPS_SIDE_EFFECTS or name not in ("a cache, replaced", "slots", "spectral norm")
    ours, plain = (compiled(through, backend=backend, fullgraph=is_whole) for through in (midrun.recompute, call))
    assert_same(train(make, around, ours, steps=2, uses=1), train(make, around, plain, steps=2, uses=1))


def test_with_inductor():
    def make():
        last = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)) if KEEPS_SIDE_EFFECTS else nn.Linear(8, 8)
        return Block(nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(), last))

    ours, plain = (
        train(make, plainly, compiled(each, backend="inductor"), steps=2) for each in (midrun.recompute, call)
    )
    assert_same(ours, plain)


@pytest.mark.parametrize("name", ["a generator", "NumPy", "layer drop"])
def test_a_graph_break_within_leaves_an_exact_eager_region(name):
    make, around = FAULTS[name]

    def breaking(model, x):
        return midrun.recompute(lambda x: torch._dynamo.graph_break() or model(x), x)

    assert_same(train(make, around, compiled(breaking, fullgraph=False)), train(make, around, call))


def test_a_function_mode_is_applied_once():
    assert_same(
        train(*FAULTS["a function mode"], compiled(midrun.recompute, fullgraph=False)),
        train(*FAULTS["a function mode"], call),
    )


@pytest.mark.parametrize("way", ["recompute_modules", "recomputed", "checkpoint", "selective"])
def test_each_way_saves_memory(way):
    def run(recomputes):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 512), nn.GELU(), nn.Linear(512, 32)) for _ in range(6)))
        function, x = model, torch.randn(256, 32)
        if recomputes and way == "recompute_modules":
            midrun.torch.recompute_modules(model, "*")
        elif recomputes and way == "recomputed":
            function = nn.Sequential(*map(midrun.recomputed, model))
        elif recomputes:
            contexts = partial(torch.utils.checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.t.default])
            checkpoint = partial(midrun.torch.checkpoint, context_fn=contexts if way == "selective" else None)

            def function(x):
                for block in model:
                    x = checkpoint(block, x, use_reentrant=False)
                return x

        function = torch.compile(function, backend="aot_eager", fullgraph=True)
        function(x).sum().backward()
        return peak_bytes(lambda: function(x).sum().backward()), [each.grad for each in model.parameters()]

    (ours, gradients), (plain, expected) = run(True), run(False)
    assert ours < plain / 2
    assert_same(gradients, expected)


@pytest.mark.newest
@pytest.mark.libraries
def test_a_llama_with_its_cache():
    def run(recomputes):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, attention_dropout=0.1, **sizes))
        if recomputes:
            midrun.torch.recompute_modules(model, transformers.GradientCheckpointingLayer)
        tokens = torch.randint(50, (2, 9))
        result = torch.compile(model, backend="aot_eager", fullgraph=True)(tokens, labels=tokens, use_cache=True)
        result.loss.backward()
        return [each.grad for each in model.parameters()], result.past_key_values.layers[1].keys, torch.rand(())

    assert_same(run(True), run(False))


@pytest.mark.parametrize("outer", [False, True])
def test_a_compiled_block_within_an_eager_region_stays_compiled(outer, capsys):
    # Printed, since a region undoes what its second run adds to a list.
    block = torch.compile(Block(), backend=lambda graph, _: lambda *given: print("the graph ran") or graph(*given))

    def function(x):
        return midrun.recompute(lambda x: torch._dynamo.graph_break() or block(x), x)

    (torch.compile(function, backend="eager") if outer else function)(torch.ones(2, 8)).sum().backward()
    assert capsys.readouterr().out.count("the graph ran") == 2


def test_a_plan_is_refused_whichever_comes_first():
    model, x = nn.Sequential(Block(), Block()), torch.ones(2, 8)
    plan = midrun.plan_recompute(model, lambda: model(x).sum().backward(), budget="1GiB")
    with plan, pytest.raises(ValueError, match="a plan is for eager code"):
        torch.compile(model, backend="eager")(x)
    model.compile(backend="eager")
    with pytest.raises(ValueError, match="a plan is for eager code"):
        plan.apply()
