"""`midrun.torch.cross_entropy` against torch's own. `make test-gpu` runs this on a GPU too."""

import random

import pytest
import torch
from support import assert_same
from torch.nn import functional as F

import midrun
from bench.peak import peak_bytes
from midrun._recompute.torch import cross_entropy as module
from midrun.torch import cross_entropy

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request, monkeypatch):
    monkeypatch.setattr(module, "_CHUNK_ELEMENTS", 1)
    return request.param


def outcome(function, logits, *args, autocast=None, **options):
    leaf = logits.clone().requires_grad_()
    with torch.autocast(logits.device.type, autocast, autocast is not None):
        loss = function(leaf * 1, *args, **options)
    upstream = torch.randn(loss.shape, generator=torch.Generator().manual_seed(0)).to(loss)
    return loss.detach(), torch.autograd.grad(loss, leaf, upstream)[0]


def is_chunked(loss):
    nodes = [loss.grad_fn]
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each]
    return any("RowTerms" in node.name() for node in nodes)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_bits_are_torchs(device, dtype, reduction, weighted, smoothing):
    for seed in range(6):
        rng = random.Random(f"{seed}{dtype}{reduction}{weighted}{smoothing}")
        torch.manual_seed(rng.getrandbits(32))
        rows, classes = rng.choice([33, 49, 64, 97]), rng.choice([257, 1000, 4099] if seed else [50257])
        logits = (torch.randn(rows, classes, device=device) * rng.choice([0.1, 3, 30])).to(dtype)
        target, ignored = (
            torch.randint(classes, (rows,), device=device),
            rng.choice([-100, -1, 0, classes - 1, classes]),
        )
        target[torch.rand(rows, device=device) < rng.choice([0, 0.3, 0.3, 1])] = ignored
        weight = torch.rand(classes, device=device).to(dtype) if weighted else None
        options = {"ignore_index": ignored, "reduction": reduction, "label_smoothing": smoothing}
        if device == "cpu" or not smoothing:
            assert is_chunked(cross_entropy(logits.clone().requires_grad_(), target, weight, **options))
        options["autocast"] = rng.choice([None, None, torch.bfloat16])
        assert_same(*(outcome(each, logits, target, weight, **options) for each in (cross_entropy, F.cross_entropy)))


@pytest.mark.parametrize("threads", [1, 7, 64])
def test_with_any_number_of_threads(device, threads):
    before, logits, target = torch.get_num_threads(), torch.randn(33, 50257), torch.randint(50257, (33,))
    torch.set_num_threads(threads)
    try:
        given = logits.to(device), target.to(device)
        assert_same(*(outcome(each, *given, label_smoothing=0.2) for each in (cross_entropy, F.cross_entropy)))
    finally:
        torch.set_num_threads(before)


def test_other_arguments_give_what_torch_gives(device):
    logits, target = torch.randn(40, 300, device=device), torch.randint(300, (40,), device=device)
    masked = logits.masked_fill(logits < -1, -torch.inf)
    for given, options in [
        ((logits, logits.softmax(1)), {}),
        ((logits.view(40, 100, 3), target[:, None].expand(40, 3) % 100), {}),
        ((logits[0], target[0]), {}),
        ((logits[:0], target[:0]), {"reduction": "sum"}),
        ((logits.T.contiguous().T, target), {}),
        ((logits.double(), target), {}),
        ((masked, logits.argmax(1)), {}),
        ((logits[:, :4], target % 4, torch.rand(4, device=device)), {}),
    ]:
        assert_same(*(outcome(each, *given, **options) for each in (cross_entropy, F.cross_entropy)))
    assert_same(*(torch.func.grad(each)(logits, target) for each in (cross_entropy, F.cross_entropy)))
    compiled = torch.compile(cross_entropy, backend="eager", fullgraph=True)
    assert_same(outcome(compiled, logits, target), outcome(F.cross_entropy, logits, target))


def test_bad_arguments_raise_as_in_torch(monkeypatch):
    monkeypatch.setattr(module, "_CHUNK_ELEMENTS", 1)
    logits, target = torch.randn(40, 300), torch.randint(300, (40,))
    for given, options in [
        ((logits, target + 300), {}),
        ((logits, target[1:]), {}),
        ((logits, target, torch.ones(3)), {}),
        ((logits, target, torch.ones(300).double()), {}),
        ((logits, target), {"reduction": "all"}),
        ((logits, target), {"label_smoothing": 2.0}),
    ]:
        with pytest.raises(Exception) as theirs:
            F.cross_entropy(*given, **options)
        with pytest.raises(theirs.type):
            cross_entropy(*given, **options)


@pytest.mark.parametrize("holder", ["tensor", "view", "detached", "storage", "graph", "hook", "retain_graph", "NumPy"])
def test_logits_that_anyone_can_see_are_not_overwritten(device, holder):
    if holder == "NumPy" and device != "cpu":
        return
    leaf, target = torch.randn(40, 300, device=device, requires_grad=True), torch.randint(300, (40,), device=device)
    expected = torch.autograd.grad(F.cross_entropy(leaf * 2, target), leaf)[0]
    logits, held = leaf * 2, []
    if holder == "NumPy":
        logits = torch.from_numpy(array := torch.zeros(40, 300).numpy().copy()).add_(logits)
    if holder == "hook":
        with torch.autograd.graph.saved_tensors_hooks(lambda t: held.append(t.detach()) or held[-1], lambda t: t):
            loss = cross_entropy(logits, target)
    else:
        loss = cross_entropy(logits, target)
    hold, see = {
        "tensor": (lambda t: t, lambda t: t),
        "view": (lambda t: t.view(-1), lambda view: view),
        "detached": (lambda t: t.detach(), lambda t: t),
        "storage": (lambda t: t.untyped_storage(), lambda storage: leaf.new_empty(0).set_(storage)),
        "graph": (lambda t: t.sin(), lambda y: y.grad_fn._saved_self),
        "hook": (lambda t: held, lambda held: next(each for each in held if each.shape == (40, 300))),
        "NumPy": (lambda t: array, torch.from_numpy),
        "retain_graph": (lambda t: None, lambda _: leaf * 2),
    }[holder]
    holding = hold(logits)
    del logits
    for last in (False, True) if holder == "retain_graph" else (True,):
        assert_same(torch.autograd.grad(loss, leaf, retain_graph=not last)[0], expected)
    assert torch.equal(see(holding).view(40, 300), leaf * 2)


def test_a_second_derivative_and_a_region(device):
    logits, target = torch.randn(40, 300, device=device).double(), torch.randint(300, (40,), device=device)

    def penalty(function):
        def run(x, target):
            (slope,) = torch.autograd.grad(loss := function(x * 2, target), x, create_graph=True)
            return loss + slope.square().sum()

        return outcome(run, logits, target)

    torch.testing.assert_close(penalty(cross_entropy), penalty(F.cross_entropy), rtol=1e-12, atol=1e-15)
    recomputed = midrun.recomputed(cross_entropy)
    assert_same(outcome(recomputed, logits, target), outcome(F.cross_entropy, logits, target))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_trial_that_decides_for_a_device_can_pass_and_fail(device, dtype, monkeypatch):
    trial = module._has_torchs_bits.__wrapped__
    assert trial(torch.device(device), dtype, 1001, False, None) and trial(
        torch.device(device), dtype, 1001, True, None
    )
    monkeypatch.setattr(F, "cross_entropy", lambda x, target: F.nll_loss(x - x.logsumexp(1, True), target))
    assert not trial(torch.device(device), dtype, 1001, False, None)


def test_memory():
    leaf, target = torch.randn(1, 50257, requires_grad=True), torch.randint(50257, (512,))

    def peak(function, holds):
        def step():
            held = [leaf + torch.zeros(512, 1)]
            function(held[0] if holds else held.pop(), target).backward()

        return peak_bytes(step) / (512 * leaf.nbytes)

    assert peak(F.cross_entropy, False) > 2.99
    assert peak(cross_entropy, False) < 1.2 < 2 < peak(cross_entropy, True) < 2.2
