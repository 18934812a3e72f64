"""Small runs of transformers' Trainer, for the tests in one process and in a job."""

import re
import shutil
from pathlib import Path

import datasets
import torch
import transformers
from support import DEVICE, assert_same
from transformers import Trainer, TrainerCallback, TrainingArguments

import midrun

VOCABULARY = 32


def rows(count, first=0):
    generator = torch.Generator().manual_seed(first)
    return [{"input_ids": [n, *torch.randint(VOCABULARY, (5,), generator=generator).tolist()]} for n in range(count)]


def collate(rows):
    ids = torch.tensor([row["input_ids"] for row in rows])
    return {"input_ids": ids, "labels": ids.clone()}


def collate_randomly(rows):
    batch = collate(rows)
    batch["labels"][:, 2:][torch.rand(len(rows), 4) < 0.3] = -100
    return batch


def stream(count=14):
    return datasets.Dataset.from_list(rows(count)).to_iterable_dataset(2)


def gpt2():
    config = transformers.GPT2Config(
        n_layer=2, n_head=1, n_embd=8, n_positions=8, vocab_size=VOCABULARY, use_cache=False
    )
    config.bos_token_id = config.eos_token_id = 0
    return transformers.GPT2LMHeadModel(config)


def with_lora(**options):
    import peft

    return peft.get_peft_model(gpt2(), peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, **options))


class Events(TrainerCallback):
    """A callback with state, which also shows an event that comes twice or not at all."""

    def __init__(self):
        self.seen, self.steps = [], 0

    def on_epoch_begin(self, args, state, control, **_):
        self.seen.append(("begin", state.global_step))

    def on_step_end(self, args, state, control, **_):
        self.steps += 1

    def on_epoch_end(self, args, state, control, **_):
        self.seen.append(("end", state.global_step))

    def on_evaluate(self, args, state, control, **_):
        self.seen.append(("evaluate", state.global_step))


def make(folder, *, model=gpt2, data=lambda: rows(14), collator=collate, callbacks=list, kind=Trainer, **arguments):
    """By default, two epochs of four steps."""
    transformers.set_seed(0)
    defaults = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "save_steps": 1, "logging_steps": 3}
    quiet = {"use_cpu": DEVICE == "cpu", "report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}
    args = TrainingArguments(str(folder), learning_rate=1e-2, **defaults | quiet | arguments)
    trainer = kind(model(), args, collator, data(), rows(6, first=1), callbacks=[Events(), *callbacks()])
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def attached(folder, options=None, **arguments):
    return midrun.transformers.attach(make(folder, **arguments), **options or {})


def weights(model):
    whole = {
        name: each.full_tensor() if hasattr(each, "full_tensor") else each for name, each in model.state_dict().items()
    }
    return {name: each.clone() for name, each in whole.items()}


def outcome(trainer, **options):
    """Trains, and gives all that must be the same after a resume."""
    result, state = trainer.train(**options), trainer.state
    for loader in getattr(trainer, "_eval_dataloaders", {}).values():
        # Ends the stock loader's persistent workers. Left to the garbage collector, each takes 5 seconds.
        getattr(loader, "base_dataloader", loader)._iterator = None
    timings = ("_runtime", "_per_second", "_time")
    return {
        "weights": weights(trainer.model),
        "moments": [
            each["exp_avg"].clone()
            for each in trainer.optimizer.state.values()
            if not hasattr(each["exp_avg"], "placements")
        ],
        "log": [{k: v for k, v in entry.items() if not k.endswith(timings)} for entry in state.log_history],
        "state": [state.global_step, state.epoch, state.best_metric, state.best_global_step, result.training_loss],
        "callbacks": [vars(each) for each in trainer.callback_handler.callbacks if type(each).__name__ in STATEFUL],
    }


STATEFUL = ("Events", "EarlyStoppingCallback")


def copy_up_to(step, run, folder):
    """The run as a kill after that step's save would leave it."""
    for each in Path(run).glob("checkpoint-*"):
        if int(each.name.partition("-")[2]) <= step:
            shutil.copytree(each, Path(folder) / each.name)


def assert_resumes(tmp_path, points=None, build=attached, **arguments):
    """Returns the unbroken run's outcome."""
    expected = outcome(build(tmp_path / "unbroken", **arguments))
    saved = sorted(int(each.name.partition("-")[2]) for each in (tmp_path / "unbroken").glob("checkpoint-*"))
    assert len(saved) > 1 and set(points or ()) <= set(saved)
    for step in points or saved:
        copy_up_to(step, tmp_path / "unbroken", tmp_path / str(step))
        trainer = build(tmp_path / str(step), **arguments)
        torch.manual_seed(step)
        assert_same(outcome(trainer), expected)
    return expected


def least_budget(error):
    """The smallest that would fit, from the error for one that does not."""
    return int(re.search(r"can be met is (\d+) bytes", str(error))[1])
