"""Plans for language models, whose loss holds the peak; and that a plan's peak holds in a real loop."""

import copy
import functools

import numpy as np
import pytest
import torch
import transformers
from support import assert_same
from test_planning import outcome, smallest
from torch import nn
from torch.nn import functional as F

import midrun
from bench.peak import peak_bytes
from bench.recompute import gpt2, llama
from midrun._recompute.torch import cross_entropy

pytestmark = pytest.mark.libraries

TOKENS = torch.randint(4000, (4, 64), generator=torch.Generator().manual_seed(0))
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
autocast = functools.partial(torch.autocast, "cpu", torch.bfloat16)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(cross_entropy, "_CHUNK_ELEMENTS", 1)


def stock(kind, auto=transformers.AutoModelForCausalLM, **options):
    config = transformers.AutoConfig.for_model(kind, vocab_size=4000, bos_token_id=0, eos_token_id=0, **SMALL | options)
    return auto.from_config(config).train()


def once(model, around=torch.enable_grad):
    def step():
        with around():
            loss = model(TOKENS, labels=TOKENS).loss
        loss.backward()

    return model, step


def holding_the_outputs(model):
    def step():
        (outputs := model(TOKENS, labels=TOKENS)).loss.backward()
        model.seen = outputs.logits.detach().sum()

    return model, step


def two_forwards(model):
    return model, lambda: sum(model(each, labels=each).loss for each in (TOKENS, TOKENS.flip(0))).backward()


class Nano(nn.Module):
    def __init__(self):
        super().__init__()
        layers = (nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(2))
        self.embed, self.blocks, self.head = nn.Embedding(4000, 32), nn.Sequential(*layers), nn.Linear(32, 4000)

    def forward(self, tokens):
        logits = self.head(self.blocks(self.embed(tokens)))
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten(), label_smoothing=0.1)


# Each with the share of the plain step's memory that a plan must get down to.
STEPS = {
    "GPT-2": (lambda: once(stock("gpt2")), 0.45),
    "Llama in bfloat16": (lambda: once(stock("llama").bfloat16()), 0.33),
    "autocast": (lambda: once(stock("llama"), autocast), 0.33),
    "outputs that are held": (lambda: holding_the_outputs(stock("llama")), 0.62),
    "two forwards": (lambda: two_forwards(stock("llama")), 0.4),
    "capped logits": (lambda: once(stock("gemma2", num_key_value_heads=2, head_dim=16)), 0.8),
    "a head in a block": (lambda: once(stock("bert", transformers.AutoModelForMaskedLM)), 0.5),
    "by hand": (lambda: (model := Nano(), lambda: model(TOKENS).backward()), 0.45),
}


@pytest.mark.parametrize("name", STEPS)
def test_budgets_hold_and_are_exact(name):
    make, share = STEPS[name]
    model, step = make()
    step()
    (plain, expected), least, seen = outcome(model, step), smallest(model, step), getattr(model, "seen", None)
    assert least < share * plain
    for budget in [*np.linspace(least, plain, 3).astype(int).tolist(), 2 * plain]:
        with midrun.plan_recompute(model, step, budget=budget) as plan:
            peak, left = outcome(model, step)
        assert peak <= plan._contents["peak"] <= budget
        assert_same([left, getattr(model, "seen", None)], [expected, seen])
        if budget == least:
            assert ("logits too" in str(plan)) == (name == "two forwards")
    assert peak == plain and plan._contents["plain"] < 1.25 * plain


def test_a_head_that_changes_before_backward_is_noticed():
    model, step = two_forwards(stock("llama"))
    with midrun.plan_recompute(model, step, budget=smallest(model, step)):
        loss = model(TOKENS, labels=TOKENS).loss
        model.lm_head.weight.data.mul_(2)
        with pytest.raises(midrun.RecomputeMismatch, match="other logits"):
            loss.backward()


def test_a_planned_model_can_be_copied_and_evaluated():
    model, step = once(stock("gpt2"))
    with midrun.plan_recompute(model, step, budget=smallest(model, step)):
        twin = copy.deepcopy(model).eval()
    assert_same(*(each(TOKENS, labels=TOKENS).loss for each in (twin, model.eval())))


@pytest.mark.parametrize("around", [torch.enable_grad, autocast])
@pytest.mark.parametrize("make", [gpt2, llama])
def test_a_loop_with_accumulation_and_shorter_batches_stays_within_the_budget(make, around):
    model, _ = make(width=48, layers=3, vocabulary=4000)

    def step(rows=3, length=64):
        tokens, mask = TOKENS[:rows, :length], torch.ones(rows, length, dtype=torch.long)
        mask[0, :2] = 0
        with around():
            loss = model(tokens, attention_mask=mask, labels=tokens).loss
        loss.backward()

    step()
    least, plain = smallest(model, step), peak_bytes(step)
    for budget in (least, (3 * least + plain) // 4):
        with midrun.plan_recompute(model, step, budget=budget):
            for shape in [(3, 64), (3, 63), (3, 61), (2, 64), (1, 33), (1, 5)]:
                assert peak_bytes(lambda shape=shape: [step(*shape) for _ in range(2)]) <= budget, shape


def test_a_larger_batch_is_reported_once():
    model = stock("llama")

    def step(tokens):
        model(tokens, labels=tokens).loss.backward()

    with midrun.plan_recompute(model, lambda: step(TOKENS), budget="1GiB"):
        for tokens in (TOKENS.view(2, 128), TOKENS.repeat(2, 1)):
            with pytest.warns(UserWarning, match="may exceed its budget") as caught:
                step(tokens), step(tokens)
            assert len(caught) == 1
        with torch.no_grad():
            model(TOKENS.repeat(4, 4))


def test_a_batch_of_only_two_chunks_is_chunked_too():
    model = stock("llama").bfloat16()

    def step(length=20):
        model(TOKENS[:2, :length], labels=TOKENS[:2, :length]).loss.backward()

    step()
    with midrun.plan_recompute(model, step, budget=(budget := smallest(model, step))):
        assert peak_bytes(lambda: step(16)) <= budget


@pytest.mark.parametrize("case", ["spectral norm", "its own forward", "changed logits", "class weights"])
def test_heads_and_losses_that_are_left_alone(case):
    class Model(Nano):
        def forward(self, tokens):
            logits = self.head(self.blocks(self.embed(tokens))).flatten(0, 1)
            loss = F.cross_entropy(logits, tokens.flatten(), torch.ones(4000) if case == "class weights" else None)
            if case == "changed logits":
                logits.detach().div_(2)
            return loss

    model = Model()
    if case == "spectral norm":
        nn.utils.parametrizations.spectral_norm(model.head)
    elif case == "its own forward":
        model.head.forward = lambda x: F.linear(x, model.head.weight) / 2

    def step():
        (model(TOKENS) + model(TOKENS)).backward()

    step()
    _, expected = outcome(model, step)
    with midrun.plan_recompute(model, step, budget=(budget := smallest(model, step))) as plan:
        peak, left = outcome(model, step)
    assert peak <= budget and "logits too" not in str(plan)
    assert_same(left, expected)


def test_evaluation_is_chunked_too_and_more_logits_are_reported():
    model = stock("llama")

    def loss(rows):
        return model(TOKENS, labels=TOKENS[:, -rows:].contiguous(), logits_to_keep=rows).loss

    expected = loss(32)
    expected.backward()
    budget = smallest(model, step := lambda: loss(32).backward())
    with midrun.plan_recompute(model, step, budget=budget):
        with torch.inference_mode():
            assert peak_bytes(lambda: loss(32)) <= budget and loss(32) == expected
        with pytest.warns(UserWarning, match="the loss got inputs"):
            loss(64)
