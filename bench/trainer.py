"""An attached transformers Trainer beside the stock one: how long a save stops training, and a resume in a stream."""

import itertools
import json
import os
import shutil
import statistics
import time

import datasets
import torch
import transformers

import midrun
from bench.report import table

FAR, BATCH = 10_000, 8  # steps into the stream, and its samples in each


class Clock(transformers.TrainerCallback):
    """From the end of each step to the start of the next, which is where a save is."""

    def __init__(self, pause=0.0):
        self._pause, self._ended, self._gaps, self._first_step = pause, None, [], None

    def on_step_begin(self, args, state, control, **_):
        self._first_step = self._first_step or time.perf_counter()
        if self._ended:
            self._gaps.append(time.perf_counter() - self._ended)
        time.sleep(self._pause)  # as saves are minutes apart, the one before has ended

    def on_step_end(self, args, state, control, **_):
        self._ended = time.perf_counter()


def measure(folder, rounds):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rows = []
    for name, work in {"A save stops training": _stall, f"Resume {FAR:,} steps into a stream": _resume}.items():
        stock, ours = (work(folder / str(attach), rounds, attach) for attach in (False, True))
        rows.append([name, f"{stock:.3f}", f"{ours:.3f}", f"{ours / stock:.2f}"])
    return table(["Seconds", "Stock Trainer", "Attached", "Ratio"], rows)


def _trainer(folder, attach, config, data, clock, **arguments):
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "logging_strategy": "no"}
    args = transformers.TrainingArguments(str(folder), **quiet, **arguments)
    trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), args, train_dataset=data, callbacks=[clock])
    trainer.remove_callback(transformers.PrinterCallback)
    return midrun.transformers.attach(trainer, scratch="callbacks/Clock") if attach else trainer


def _stall(folder, rounds, attach):
    """GPT-2 with AdamW, 1.49 GB. The first save, which allocates midrun's buffers, is left out."""
    data, clock = [{"input_ids": [1, 2], "labels": [1, 2]}] * 100, Clock(pause=3)
    arguments = {"per_device_train_batch_size": 1, "max_steps": rounds + 2, "save_steps": 1, "save_total_limit": 1}
    _trainer(folder, attach, transformers.GPT2Config(), data, clock, **arguments).train()
    shutil.rmtree(folder)
    os.sync()
    return statistics.median(clock._gaps[1:])


def _resume(folder, rounds, attach):
    """From the call of `train` to the start of its first step. The stream is of JSON lines, tokenized as it is read."""
    folder.mkdir()
    texts = (json.dumps({"text": f"sample {n} " * 20}) + "\n" for n in range((FAR + 1) * BATCH))
    for number in range(10):
        (folder / f"{number}.jsonl").write_text("".join(itertools.islice(texts, (FAR + 1) * BATCH // 10 + 1)))

    def train(steps, save_steps):
        files = sorted(map(str, folder.glob("*.jsonl")))
        data = datasets.load_dataset("json", data_files=files, split="train", streaming=True).map(_tokenized)
        config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, n_positions=8, vocab_size=256)
        arguments = {"per_device_train_batch_size": BATCH, "max_steps": steps, "save_steps": save_steps}
        trainer = _trainer(folder / "run", attach, config, data, clock := Clock(), **arguments)
        start = time.perf_counter()
        trainer.train(resume_from_checkpoint=steps > FAR or None)
        assert trainer.state.global_step == steps
        return clock._first_step - start

    torch.set_num_threads(1)
    train(FAR, FAR)
    seconds = []
    for _ in range(rounds):
        seconds.append(train(FAR + 1, FAR))
        shutil.rmtree(folder / f"run/checkpoint-{FAR + 1}")
    shutil.rmtree(folder)
    return statistics.median(seconds)


def _tokenized(row):
    ids = list(row["text"].encode()[:8])
    return {"input_ids": ids, "labels": ids}
