"""A step of GPT-2 on the GPU, in bf16 autocast: regions and plans, beside torch's checkpoint."""

import functools
import statistics

import torch
import transformers
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import midrun
from bench.peak import peak_bytes
from bench.planning import PRODUCTS
from bench.recompute import ByTorch, compare, ratio
from bench.report import table


def main():
    if not torch.cuda.is_available():
        print("This needs a GPU.")
        return
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)).train()
        batch, blocks = torch.randint(50257, (16, 1024)), list(model.transformer.h)

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(batch, labels=batch).loss
        loss.backward()
        torch.cuda.synchronize()

    step()
    plain, selective = peak_bytes(step), functools.partial(create_selective_checkpoint_contexts, PRODUCTS)
    ways = {
        "nothing": lambda: ByTorch([]),
        "torch, every block": lambda: ByTorch(blocks),
        "torch, selective": lambda: ByTorch(blocks, context_fn=selective),
        "midrun, every block": lambda: midrun.torch.recompute_modules(model, "transformer.h.*"),
        "the same, `check=False`": lambda: midrun.torch.recompute_modules(model, "transformer.h.*", check=False),
    }
    for share in (0.7, 0.45, 0.25):
        ways[f"a plan for {share:.0%}"] = midrun.plan_recompute(model, step, budget=int(share * plain)).apply

    def in_steady_state(install):
        """A region's first calls are checked in detail."""
        handle = install()
        step(), step()
        return handle

    peaks, seconds = compare(step, {name: functools.partial(in_steady_state, way) for name, way in ways.items()}, 5)
    rows = [
        [
            name,
            f"{peaks[name] / 2**30:.2f}",
            f"{peaks[name] / plain:.2f}",
            f"{statistics.median(seconds[name]) * 1000:.0f}",
            f"{ratio(seconds[name], seconds['nothing']):.2f}",
        ]
        for name in ways
    ]
    print(table(["Recomputed by", "Peak, GiB", "Peak / plain", "Step, ms", "Time / plain"], rows))


if __name__ == "__main__":
    main()
