"""Plans at five budgets, beside the fastest choice that a person could make with torch's tools within each."""

import functools
import itertools
import statistics
import time

import torch
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import midrun
from bench.peak import peak_bytes
from bench.recompute import ByTorch, compare, gpt2, llama, ratio, resnet
from bench.report import table

MODELS = {
    "GPT-2": (gpt2, lambda model: model.transformer.h),
    "Llama": (llama, lambda model: model.model.layers),
    "ResNet": (resnet, lambda model: [block for stage in model.resnet.encoder.stages for block in stage.layers]),
}
PRODUCTS = [getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "bmm", "convolution")]


def by_hand(blocks):
    """The first k blocks, which for that k free the most: their memory is held longest, and is the largest."""
    selective = {"context_fn": functools.partial(create_selective_checkpoint_contexts, PRODUCTS)}
    ways = {"none": functools.partial(ByTorch, [])}
    for k, (name, options) in itertools.product(range(1, len(blocks) + 1), [("whole", {}), ("selective", selective)]):
        ways[f"{k} {name}"] = functools.partial(ByTorch, blocks[:k], **options)
    return ways


def measure(rounds):
    rows = [row for name, (make, blocks_of) in MODELS.items() for row in _frontier(name, *make(), blocks_of, rounds)]
    titles = ["Budget, MiB", "Peak, MiB", "Time / plain", "Best by hand", "Time / its time", "Planning, steps"]
    return table(["Model", *titles], rows)


def _frontier(name, model, step, blocks_of, rounds):
    step()
    hand, peaks = by_hand(list(blocks_of(model))), {}
    for way, install in hand.items():
        handle = install()
        peaks[way] = peak_bytes(step)
        handle.remove()
    least = 1.02 * min(peaks.values())
    budgets = [int(max(least, share * peaks["none"])) for share in (0, 0.4, 0.5, 0.7, 0.9)]
    for budget in sorted(set(budgets)):
        start = time.perf_counter()
        plan = midrun.plan_recompute(model, step, budget=budget)
        planning = time.perf_counter() - start
        # Of each kind, the fewest blocks that fit.
        rivals = {way.split()[-1]: way for way in reversed(hand) if peaks[way] <= budget}.values()
        ways = {"plan": plan.apply, "none": hand["none"]} | {way: hand[way] for way in rivals}
        measured, seconds = compare(step, ways, 6 * rounds)
        best = max(rivals, key=lambda way: ratio(seconds["plan"], seconds[way]))
        against, steps = ratio(seconds["plan"], seconds[best]), planning / statistics.median(seconds["none"])
        yield [
            name,
            f"{budget / 2**20:.0f} ({budget / peaks['none']:.0%})",
            f"{measured['plan'] / 2**20:.0f}" + " **missed**" * (measured["plan"] > budget),
            f"{ratio(seconds['plan'], seconds['none']):.2f}",
            best,
            f"{against:.2f}" + " **missed**" * (against > 1),
            f"{steps:.1f}" + " **missed**" * (steps > 10),
        ]
