"""GPT-2 and a Llama at their real vocabularies, where the loss holds the peak: plans beside torch's checkpoint."""

import functools

import torch
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import midrun
from bench.peak import peak_bytes
from bench.planning import MODELS, PRODUCTS
from bench.recompute import ByTorch, compare, ratio
from bench.report import table

VOCABULARIES = {"GPT-2": 50257, "Llama": 32000}
SHARES = {0.7: 1.05, 0.45: None, 0.33: None}  # each budget, and the most time that it is meant to take


def measure(rounds):
    rows = [row for name in VOCABULARIES for row in _rows(name, rounds)]
    return table(["Model", "Recomputed by", "Peak, MiB", "Peak / plain", "Time / plain", "Same bits"], rows)


def _rows(name, rounds):
    make, blocks_of = MODELS[name]
    model, step = make(vocabulary=VOCABULARIES[name])
    step()
    plain, blocks = peak_bytes(step), list(blocks_of(model))
    selective = functools.partial(create_selective_checkpoint_contexts, PRODUCTS)
    ways = {
        "nothing": lambda: ByTorch([]),
        "torch, every block": lambda: ByTorch(blocks),
        "torch, selective": lambda: ByTorch(blocks, context_fn=selective),
    }
    limits = {}
    for share, most in SHARES.items():
        try:
            plan = midrun.plan_recompute(model, step, budget=int(share * plain))
        except ValueError:
            yield [name, f"a plan for {share:.0%}", "none fits **missed**", "", "", ""]
            continue
        ways[way := f"a plan for {share:.0%}"], limits[way] = plan.apply, (share * plain, most)
    peaks, seconds = compare(step, ways, 4 * rounds)
    expected = _gradients(model, step, ways["nothing"])
    for way, install in ways.items():
        (budget, most), time = limits.get(way, (plain, None)), ratio(seconds[way], seconds["nothing"])
        yield [
            name,
            way,
            f"{peaks[way] / 2**20:.0f}" + " **missed**" * (way in limits and peaks[way] > budget),
            f"{peaks[way] / plain:.2f}",
            f"{time:.2f}" + " **missed**" * (most is not None and time > most),
            "yes" if all(map(torch.equal, _gradients(model, step, install), expected)) else "**no**",
        ]


def _gradients(model, step, install):
    handle = install()
    torch.manual_seed(0)
    model.zero_grad(set_to_none=False)
    step()
    handle.remove()
    return [each.grad.clone() for each in model.parameters()]
