"""Trainers and Accelerate on one rank or two, each start in new processes. They are forked, to import only once.

python trainer_job.py FOLDER SCENARIO,LAYOUT...
"""

import os
import signal
import sys
from pathlib import Path
from pydoc_data.topics import topics

import accelerate
import datasets
import peft
import torch
import trainers
import transformers
from accelerate.state import AcceleratorState, PartialState
from accelerated import train_by_hand
from forking import start
from support import assert_same

import midrun

LAYOUTS = {
    "one": {},
    "ddp": {"ddp_backend": "gloo", "ddp_find_unused_parameters": False},
    "fsdp2": {"ddp_backend": "gloo", "fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}},
}
TEXTS = [line.strip() for line in "".join(topics.values()).splitlines() if len(line) > 60][:20]
SETTINGS = {"max_steps": 9, "save_steps": 2, "save_total_limit": 2, "logging_steps": 3, "learning_rate": 1e-4}
SETTINGS |= {"per_device_train_batch_size": 2, "use_cpu": True, "report_to": "none", "disable_tqdm": True}


def shard_on_the_cpu():
    """Accelerate turns FSDP on only for an accelerator, although FSDP2 itself runs on a CPU."""
    stock = AcceleratorState.__init__

    def init(self, *args, fsdp_plugin=None, **kwargs):
        stock(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.fsdp_plugin = fsdp_plugin
            self.distributed_type = PartialState._shared_state["distributed_type"] = accelerate.DistributedType.FSDP

    AcceleratorState.__init__ = init


def masked(folder, arguments):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    # Accelerate would put the head's tied bias in two FSDP groups, which torch refuses.
    model = transformers.AutoModelForMaskedLM.from_pretrained(name, tie_word_embeddings="fsdp" not in arguments)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5)
    if "fsdp" in arguments:  # by default, Accelerate would shard the embedding twice
        arguments["fsdp_config"]["transformer_layer_cls_to_wrap"] = ["BertLayer"]
    args = transformers.TrainingArguments(folder, **SETTINGS, **arguments)
    return transformers.Trainer(model, args, collator, [tokenizer(text) for text in TEXTS])


def sft(folder, arguments):
    import trl

    return trl.SFTTrainer(
        "distilbert/distilgpt2",
        trl.SFTConfig(folder, bf16=False, **SETTINGS, **arguments),
        train_dataset=datasets.Dataset.from_dict({"text": TEXTS}),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True),
    )


def tiny(folder, arguments):
    more = {
        "gradient_accumulation_steps": 2,
        "max_steps": 9,
        "save_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 2,
    }
    best = {"load_best_model_at_end": True, "gradient_checkpointing": True}
    return trainers.make(folder, data=lambda: trainers.rows(30), **more, **best, **arguments)


def stream(folder, arguments):
    """Rank 0 reads it for both, and an epoch's last batch is filled up."""
    return trainers.make(folder, data=lambda: trainers.stream(29), max_steps=9, save_steps=2, **arguments)


def train(rank, build, layout, folder, kill_at=None, attach=True):
    class Kill(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == kill_at and rank == args.world_size - 1:
                os.kill(os.getpid(), signal.SIGKILL)

        def on_train_begin(self, args, state, control, **_):
            (folder.parent / f"{folder.name}-from-{state.global_step}").touch()

    if layout == "fsdp2":
        shard_on_the_cpu()
    transformers.set_seed(0)
    trainer = build(str(folder), LAYOUTS[layout])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(Kill)
    outcome = trainers.outcome(midrun.transformers.attach(trainer) if attach else trainer)
    assert any(hasattr(each, "placements") for each in trainer.model.parameters()) == (layout == "fsdp2")
    assert trainer.args.world_size == (1 if layout == "one" else 2)
    if build is sft:
        outcome["weights"] = {name: each for name, each in outcome["weights"].items() if "lora" in name}
    torch.save(outcome, f"{folder}-{rank}.pt")


def killed_three_times(folder, build, layout):
    size = 1 if layout == "one" else 2
    assert start(size, train, build, layout, folder / "unbroken") == {0}
    for step in (5, 7, 9):  # a save has begun one step before, and the one before that is complete
        assert -signal.SIGKILL in start(size, train, build, layout, folder / "killed", step)
    assert start(size, train, build, layout, folder / "killed") == {0}
    assert len(list(folder.glob("killed-from-*"))) >= 3
    runs = ["killed"]
    if build in (tiny, stream):
        assert start(size, train, build, layout, folder / "stock", None, False) == {0}
        runs.append("stock")
    for rank in range(size):
        for run in runs:
            assert_same(*(torch.load(folder / f"{each}-{rank}.pt") for each in ("unbroken", run)))
    assert start(1, loads, build, folder) == {0}


def loads(rank, build, folder):
    expected = torch.load(folder / "unbroken-0.pt")
    step = folder / f"killed/checkpoint-{expected['state'][3] or 9}"
    kind = transformers.AutoModelForMaskedLM if build is masked else transformers.AutoModelForCausalLM
    loaded = (peft.AutoPeftModelForCausalLM if build is sft else kind).from_pretrained(step).state_dict()
    assert_same({name: loaded[name] for name in expected["weights"]}, expected["weights"])


def by_hand(rank, folder):
    for name, options in {"plain": {}, "stream": {"is_stream": True}, "split": {"split_batches": True}}.items():
        expected = train_by_hand(None, **options)
        assert_same(train_by_hand(folder / name / "unbroken", **options), expected)
        for step in range(1, len(expected["batches"]) + 1):
            train_by_hand(folder / name / "broken", until=step, **options)
        assert_same(train_by_hand(folder / name / "broken", **options), expected)
        seen = [set(each["batches"][0]) for each in accelerate.utils.gather_object([expected])]
        assert seen[0].isdisjoint(seen[1])


if __name__ == "__main__":
    for scenario in sys.argv[2:]:
        (own := Path(sys.argv[1], scenario)).mkdir(parents=True)
        name, _, layout = scenario.partition(",")
        if name == "by_hand":
            assert start(2, by_hand, own) == {0}
        else:
            killed_three_times(own, globals()[name], layout)
        print(f"passed {scenario}", flush=True)
