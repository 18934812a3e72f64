"""What it adds to a save's stall to look for changes outside the state."""

import statistics
import time
from unittest import mock

import torch
import transformers
from peft import LoraConfig, get_peft_model

import midrun
from bench.report import table
from midrun._state.tracking.tracker import Tracker

SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 1000}


def language_model(kind, **sizes):
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))


MODELS = {
    "GPT-2 small": lambda: language_model("gpt2"),
    "GPT-2 small, LoRA": lambda: get_peft_model(language_model("gpt2"), LoraConfig(fan_in_fan_out=True)),
    "Llama, 32 layers of width 64": lambda: language_model("llama", num_hidden_layers=32, **SMALL),
    "Llama, 2 layers of width 64": lambda: language_model("llama", num_hidden_layers=2, **SMALL),
}


def one(model, folder, saves):
    """Both times are of the same save, and each save follows a step, which empties the caches."""
    opt = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    state = {"model": model.eval(), "opt": opt, "sched": torch.optim.lr_scheduler.CosineAnnealingLR(opt, 100)}
    stalls, looks, look = [], [], Tracker.additions

    def timed(*arguments):
        start, found = time.perf_counter(), look(*arguments)
        looks.append(time.perf_counter() - start)
        return found

    with midrun.Checkpointer(folder, keep=1) as ckpt, mock.patch.object(Tracker, "additions", timed):
        ckpt.resume(state)
        model.train()  # as after from_pretrained, so that every module has changed
        for step in range(1, saves + 3):
            model(tokens := torch.randint(1000, (1, 8)), labels=tokens).loss.backward()
            opt.step()
            opt.zero_grad()
            state["sched"].step()
            start = time.perf_counter()
            ckpt.save(step, state)
            stalls.append(time.perf_counter() - start)
            ckpt.wait()
    added = statistics.median(part / (whole - part) for part, whole in zip(looks[2:], stalls[2:], strict=True))
    times = (f"{statistics.median(each[2:]) * 1000:.2f}" for each in (stalls, looks))
    return [str(len(list(model.modules()))), *times, f"{added:.1%}" + " **missed**" * (added >= 0.05)]


def measure(folder, rounds):
    rows = [[name, *one(make(), folder / str(n), 5 * rounds)] for n, (name, make) in enumerate(MODELS.items())]
    return table(["With AdamW and a scheduler", "Modules", "Stall, ms", "Of that, looking, ms", "Added"], rows)
