"""A training step of GPT-2 with every block recomputed: by midrun, by torch, and not at all."""

import functools
import statistics
import time

import torch
import torch.utils.checkpoint
import transformers

import midrun
from bench.peak import peak_bytes
from bench.report import table


def gpt2(attention="eager", width=384, layers=6, tokens=256, vocabulary=1024):
    sizes = {"n_layer": layers, "n_embd": width, "n_head": 6, "n_positions": 256, "vocab_size": vocabulary}
    config = transformers.GPT2Config(
        **sizes, use_cache=False, bos_token_id=0, eos_token_id=0, attn_implementation=attention
    )
    model, batch = transformers.GPT2LMHeadModel(config).train(), torch.randint(vocabulary, (4, tokens))
    return model, lambda: model(batch, labels=batch).loss.backward()


def llama(width=384, layers=6, tokens=256, vocabulary=1024):
    sizes = {"hidden_size": width, "intermediate_size": 8 * width // 3, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=vocabulary, num_attention_heads=6, num_key_value_heads=2, use_cache=False
    )
    model, batch = transformers.LlamaForCausalLM(config).train(), torch.randint(vocabulary, (4, tokens))
    return model, lambda: model(batch, labels=batch).loss.backward()


def resnet(width=32, depth=3, pixels=160):
    sizes = {"embedding_size": width, "hidden_sizes": [4 * width, 8 * width, 16 * width], "depths": [depth] * 3}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes, num_labels=10)).train()
    images, labels = torch.randn(16, 3, pixels, pixels), torch.randint(10, (16,))
    return model, lambda: model(images, labels=labels).loss.backward()


class ByTorch:
    def __init__(self, blocks, **options):
        self.blocks = blocks
        for block in blocks:
            block.forward = functools.partial(
                torch.utils.checkpoint.checkpoint, block.forward, use_reentrant=False, **options
            )

    def remove(self):
        for block in self.blocks:
            del block.forward


def compare(step, ways, turns):
    """For each way: its peak, and its seconds in each turn. They take turns, since the machine's speed drifts."""
    peaks, seconds = {}, {name: [] for name in ways}
    for turn in range(-2, turns):
        for name in list(ways)[:: 1 if turn % 2 else -1]:
            handle, start = ways[name](), time.perf_counter()
            step()
            seconds[name] += [time.perf_counter() - start] * (turn >= 0)
            if turn == turns - 1:
                peaks[name] = peak_bytes(step)
            handle.remove()
    return peaks, seconds


def ratio(ours, theirs):
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def measure(rounds):
    model, step = gpt2()
    ways = {
        "midrun": lambda: midrun.torch.recompute_modules(model, "transformer.h.*"),
        "torch.utils.checkpoint": lambda: ByTorch(model.transformer.h),
        "midrun, check=False": lambda: midrun.torch.recompute_modules(model, "transformer.h.*", check=False),
        "none": lambda: ByTorch([]),
    }
    peaks, seconds = compare(step, ways, 8 * rounds)
    rows = [[name, f"{peaks[name] / 2**20:.1f}", f"{statistics.median(seconds[name]):.3f}"] for name in ways]
    ours, theirs, *_ = ways
    ratios = [(peaks[ours] / peaks[theirs], 1.02), (ratio(seconds[ours], seconds[theirs]), 1.03)]
    rows.append(["midrun / torch", *(f"{value:.3f}" + " **missed**" * (value > most) for value, most in ratios)])
    return table(["Recomputed by", "Peak, MiB", "Step, s"], rows)
