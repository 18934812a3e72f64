"""`midrun.transformers.attach`, in one process. test_apart.py runs this with transformers 5 and 4."""

import json
import os
import signal
from functools import partial

import pytest
import torch
import trainers
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerated import train_by_hand
from safetensors.torch import load_file
from support import assert_same, cli, damage, packs
from trainers import assert_resumes, attached, collate_randomly, copy_up_to, make, outcome, rows, stream, weights
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback

import midrun


@pytest.fixture(autouse=True)
def fresh_accelerator(monkeypatch):
    AcceleratorState._reset_state(True)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # transformers 4 leaves its mixed precision there


def on(event, step, action):
    """A callback that calls `action` with the control at that step."""

    def hook(self, args, state, control, **_):
        if state.global_step == step:
            action(control)

    return type("At", (TrainerCallback,), {event: hook})()


def steps_in(folder):
    return sorted(int(each.name.partition("-")[2]) for each in folder.glob("checkpoint-*"))


BY_LENGTH = (
    {"train_sampling_strategy": "group_by_length"} if transformers.__version__ >= "5" else {"group_by_length": True}
)
EVALUATING = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
WORKERS = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
# For each, whether the stock trainer's bits follow too. A random collator draws other numbers under midrun.
CASES = {
    "plain": (True, {}),
    "accumulation": (True, {"gradient_accumulation_steps": 3, "num_train_epochs": 3, "logging_steps": 4}),
    "a step is an epoch": (True, {"gradient_accumulation_steps": 4, "num_train_epochs": 3}),
    "by epoch": (
        True,
        {"eval_strategy": "epoch", "logging_strategy": "epoch", "eval_on_start": True, "points": [3, 4, 8]},
    ),
    "saved by epoch": (True, {"save_strategy": "epoch", "eval_strategy": "epoch", "num_train_epochs": 2.5}),
    "by length": (True, BY_LENGTH | {"points": [2, 4, 5]}),
    "stream": (True, {"data": stream, "max_steps": 10, "points": [2, 4, 5, 9]}),
    "stream, accumulation": (True, {"data": stream, "max_steps": 5, "gradient_accumulation_steps": 2}),
    "lora": (True, {"model": trainers.with_lora, "points": [2, 5]}),
    "bf16": (True, {"bf16": True, "points": [2, 5]}),
    "plateau": (
        True,
        EVALUATING
        | {
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "metric_for_best_model": "loss",
            "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5},
            "points": [2, 8],
        },
    ),
    "early stopping": (True, EVALUATING | {"callbacks": lambda: [transformers.EarlyStoppingCallback(4, 9.0)]}),
    "an epoch is ended": (
        True,
        {"callbacks": lambda: [on("on_step_end", 2, lambda c: setattr(c, "should_epoch_stop", True))]},
    ),
    "neftune": (True, {"neftune_noise_alpha": 5, "points": [2]}),
    "random collator": (False, {"collator": collate_randomly, "points": [2, 4, 5]}),
    "persistent workers": (
        False,
        WORKERS | {"collator": collate_randomly, "eval_strategy": "steps", "eval_steps": 2, "points": [3, 5]},
    ),
    "stream, workers": (
        False,
        WORKERS | {"collator": collate_randomly, "data": stream, "max_steps": 7, "points": [2, 5]},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_equals_an_unbroken_one_and_that_equals_the_stock_trainers(tmp_path, case):
    is_as_stock, arguments = CASES[case]
    expected = assert_resumes(tmp_path, **arguments)
    if is_as_stock:
        assert_same(
            outcome(make(tmp_path / "stock", **{k: v for k, v in arguments.items() if k != "points"})), expected
        )


@pytest.mark.parametrize(
    "arguments", [{}, WORKERS, {"data": stream, "max_steps": 7}], ids=["plain", "workers", "stream"]
)
def test_with_a_random_collator_the_samples_are_still_the_stock_trainers(tmp_path, arguments):
    class Noting(Trainer):
        def compute_loss(self, model, inputs, **options):
            seen.append(inputs["input_ids"][:, 0].tolist())
            return super().compute_loss(model, inputs, **options)

    seen = []
    for build in (make, attached):
        build(
            tmp_path / build.__name__, kind=Noting, collator=collate_randomly, save_strategy="no", **arguments
        ).train()
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :] and len(seen) >= 14


def test_a_stream_is_not_read_again_from_its_start(tmp_path):
    read = []

    def data():
        return stream(400).map(lambda row: read.append(row["input_ids"][0]) or {"input_ids": [1] * 6})

    attached(tmp_path, data=data, max_steps=50, save_steps=50).train()
    read.clear()
    attached(tmp_path, data=data, max_steps=51).train()
    assert 196 <= min(read) <= 200 < max(read) < 220


def test_seq2seq(tmp_path):
    def build(folder):
        transformers.set_seed(0)
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1, "vocab_size": 32}
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0, **sizes))
        args = transformers.Seq2SeqTrainingArguments(
            str(folder), use_cpu=True, report_to="none", save_steps=2, eval_strategy="epoch", predict_with_generate=True
        )
        trainer = transformers.Seq2SeqTrainer(model, args, trainers.collate, rows(20), rows(4))
        return midrun.transformers.attach(trainer)

    expected = assert_resumes(tmp_path, [4], build)
    assert_same(
        weights(transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "4/checkpoint-9")), expected["weights"]
    )


@pytest.mark.newest
@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_trl(tmp_path, kind):
    import datasets
    import tokenizers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(32)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    texts = [[" ".join(map(str, row["input_ids"][at : at + 2])) + " " for at in (0, 2, 4)] for row in rows(12)]
    columns = ["prompt", "chosen", "rejected"] if kind == "DPO" else ["prompt", "completion"]
    data = datasets.Dataset.from_list([dict(zip(columns, each, strict=False)) for each in texts])

    def build(folder):
        transformers.set_seed(0)
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="0")
        settings, options = {
            "SFT": ({}, {}),
            "DPO": ({"sync_ref_model": True, "ref_model_sync_steps": 3}, {"ref_model": trainers.gpt2()}),
            # Step 4 is in the middle of the three that train on one generation.
            "GRPO": (
                {"num_generations": 2, "max_completion_length": 3, "num_iterations": 3, "max_steps": 9},
                {"reward_funcs": lambda completions, **_: [float(len(each)) for each in completions]},
            ),
        }[kind]
        common = {"per_device_train_batch_size": 4, "save_steps": 2, "logging_steps": 3, "learning_rate": 1e-2}
        args = getattr(trl, f"{kind}Config")(str(folder), use_cpu=True, report_to="none", **common, **settings)
        trainer = getattr(trl, f"{kind}Trainer")(
            trainers.gpt2(), args=args, train_dataset=data, processing_class=tokenizer, **options
        )
        return midrun.transformers.attach(trainer)

    assert "entropy" in assert_resumes(tmp_path, [4], build)["log"][0]
    assert (tmp_path / "4/README.md").exists() and transformers.AutoTokenizer.from_pretrained(
        tmp_path / "4/checkpoint-9"
    )


def mixtral():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_local_experts": 2, "vocab_size": 32}
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(num_attention_heads=1, num_key_value_heads=1, **sizes)
    )


@pytest.mark.parametrize("model", [trainers.gpt2, mixtral])
@pytest.mark.parametrize("options", [{}, {"share_unchanged": True}, {"staging_limit": 0}], ids=str)
def test_from_pretrained_reads_the_only_copy_of_the_weights(tmp_path, model, options):
    expected = outcome(attached(tmp_path, options, model=model, save_steps=3))["weights"]
    loaded, info = AutoModelForCausalLM.from_pretrained(step := tmp_path / "checkpoint-8", output_loading_info=True)
    assert_same(weights(loaded), expected)
    assert not any(info.values())
    keys = [key for pack in packs(step) for key in load_file(pack)]
    assert len(keys) == len(set(keys)) and not [key for key in keys if key.startswith("model/")]
    assert json.loads((step / "trainer_state.json").read_text())["global_step"] == 8
    assert torch.load(step / "training_args.bin", weights_only=False).save_steps == 3


@pytest.mark.parametrize("kind", ["lora", "lora and a head", "prompt"])
def test_a_peft_folder_holds_the_adapter_alone(tmp_path, kind):
    import peft

    def model():
        if kind == "prompt":
            return peft.get_peft_model(
                trainers.gpt2(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
            )
        return trainers.with_lora(modules_to_save=["ln_f"] if "head" in kind else None)

    expected = assert_resumes(tmp_path, [4], model=model, save_steps=4)["weights"]
    transformers.set_seed(0)
    loaded = weights(peft.PeftModel.from_pretrained(trainers.gpt2(), step := tmp_path / "4/checkpoint-8"))
    assert_same(loaded, expected)
    assert not [name for name in midrun.open(step) if "wte" in name or "base_layer" in name]
    assert (step / "adapter_model.safetensors").stat().st_nlink == (1 if kind == "prompt" else 2)


def test_a_subclass_that_saves_in_its_own_way(tmp_path):
    class Own(Trainer):
        def _save(self, output_dir, state_dict=None):
            self.model.save_pretrained(f"{output_dir}/nested/model")

        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            (tmp_path / self.args.output_dir / f"checkpoint-{self.state.global_step}/mine.txt").write_text("mine")

    expected = outcome(attached(tmp_path, kind=Own, save_steps=2, save_total_limit=1))["weights"]
    assert_same(weights(AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-8/nested/model")), expected)
    assert sorted(each.name for each in tmp_path.iterdir()) == [".lock", "checkpoint-8"]
    assert (tmp_path / "checkpoint-8/mine.txt").exists() and cli("verify", tmp_path).endswith("ok\n")


@pytest.mark.parametrize("limit", [1, 2, 3])
@pytest.mark.parametrize("best", [False, True])
def test_the_same_folders_are_left_as_by_the_stock_trainer(tmp_path, limit, best):
    # The best is an early step.
    arguments = {"save_total_limit": limit} | (EVALUATING | {"greater_is_better": True} if best else {})
    ours, theirs = (outcome(build(tmp_path / build.__name__, **arguments)) for build in (attached, make))
    assert_same(ours, theirs)
    assert steps_in(tmp_path / "attached") == steps_in(tmp_path / "make")
    assert not best or ours["state"][3] < 6


@pytest.mark.parametrize("case", ["plain", "accumulation", "lora", "stream"])
def test_a_run_that_the_stock_trainer_began_goes_on(tmp_path, case):
    arguments = {k: v for k, v in CASES[case][1].items() if k != "points"} | {"logging_steps": 1}
    expected = outcome(make(tmp_path / "stock", **arguments))
    copy_up_to(3 if case == "accumulation" else 2, tmp_path / "stock", run := tmp_path / "run")
    (run / "checkpoint-4").mkdir()
    (run / "checkpoint-4/model.safetensors").write_text("torn")
    assert_same(outcome(attached(run, **arguments))["weights"], expected["weights"])
    assert not (run / "checkpoint-4/model.safetensors").exists()
    copy_up_to(5, run, again := tmp_path / "again")
    assert_same(outcome(attached(again, save_total_limit=2, **arguments))["weights"], expected["weights"])
    assert steps_in(again) == steps_in(tmp_path / "stock")[-2:]


def test_sigterm_saves_and_stops(tmp_path):
    expected = outcome(attached(tmp_path / "unbroken", save_steps=100))
    kill = on("on_step_begin", 4, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(midrun.Preempted):
        attached(tmp_path, save_steps=100, callbacks=lambda: [kill]).train()
    assert steps_in(tmp_path) == [5]
    assert_same(outcome(attached(tmp_path, save_steps=100)), expected)


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_a_run_that_a_callback_or_max_steps_has_stopped_goes_on(tmp_path, strategy):
    arguments = {"save_strategy": strategy, "lr_scheduler_type": "constant"}
    expected = outcome(attached(tmp_path / "unbroken", **arguments))["weights"]
    stop = on("on_step_end", 2, lambda control: setattr(control, "should_training_stop", True))
    assert attached(tmp_path, callbacks=lambda: [stop], **arguments).train().global_step == 2
    assert attached(tmp_path, max_steps=5, **arguments).train().global_step == 5
    assert_same(outcome(attached(tmp_path, **arguments))["weights"], expected)


def test_resume_from_checkpoint(tmp_path):
    expected = outcome(attached(run := tmp_path / "run", save_steps=2))
    assert_same(outcome(attached(tmp_path / "fork"), resume_from_checkpoint=run / "checkpoint-2"), expected)
    assert steps_in(tmp_path / "fork") == [3, 4, 5, 6, 7, 8]
    assert_same(outcome(attached(run, save_steps=3), resume_from_checkpoint=str(run / "checkpoint-4")), expected)
    assert steps_in(run) == [2, 4, 6, 8] and (next(run.glob("abandoned-step-00000006-*")) / "config.json").exists()
    with pytest.warns(UserWarning, match="goes on from step 8"):
        assert_same(outcome(attached(run), resume_from_checkpoint=str(run / "checkpoint-4")), expected)
    assert_same(outcome(attached(run), resume_from_checkpoint=True), expected)
    with pytest.raises(midrun.CheckpointError, match="holds a run"):
        attached(run).train(resume_from_checkpoint=False)
    with pytest.raises(ValueError, match="No valid checkpoint"):
        attached(tmp_path / "new").train(resume_from_checkpoint=True)


def test_a_damaged_step_is_passed_over(tmp_path):
    expected = outcome(attached(tmp_path / "unbroken"))
    copy_up_to(5, tmp_path / "unbroken", tmp_path / "run")
    damage(tmp_path / "run/checkpoint-5", "transformer.wte.weight")
    with pytest.warns(UserWarning, match="passing over a damaged step"):
        assert_same(outcome(attached(tmp_path / "run")), expected)


def test_save_only_model(tmp_path):
    expected = outcome(attached(tmp_path, save_only_model=True, save_steps=4))["weights"]
    assert {name.partition("/")[0] for name in midrun.open(tmp_path)} == {"model", "progress", "@midrun"}
    assert_same(weights(AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-8")), expected)
    with pytest.raises(midrun.CheckpointError, match="save_only_model"):
        attached(tmp_path, save_only_model=True).train()
    assert attached(tmp_path, save_only_model=True, max_steps=10).train(resume_from_checkpoint=True).global_step == 10


def test_on_save_finds_the_folder_complete(tmp_path):
    found = []
    look = on(
        "on_save", 2, lambda _: found.append(weights(AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")))
    )
    attached(tmp_path, callbacks=lambda: [look], max_steps=2).train()
    assert len(found) == 1


def test_every_command_works_on_the_output_folder(tmp_path):
    trainer = attached(run := tmp_path / "run", save_steps=2, logging_steps=2)
    trainer.train()
    trainer.save_model()
    assert [(each["step"], "loss" in each["metrics"]) for each in cli("ls", run, "--json")] == [
        (n, 1) for n in (2, 4, 6, 8)
    ]
    assert cli("verify", run).count(": ok") == 4 and "model/transformer.wte.weight" in cli("show", run)
    cli("diff", run, run / "checkpoint-8")
    cli("convert", run, tmp_path / "hf", "--to", "huggingface", "--select", "model")
    assert_same(weights(AutoModelForCausalLM.from_pretrained(tmp_path / "hf")), weights(trainer.model))
    cli("average", run / "checkpoint-6", run / "checkpoint-8", tmp_path / "mean", "--select", "model")
    assert [each.step for each in midrun.follow(run, timeout=0)] == [2, 4, 6, 8]
    cli("rollback", run, 6), cli("pin", run, 2), cli("prune", run, "--keep", 1, "--abandoned")
    assert steps_in(run) == [2, 6] and not list(run.glob("abandoned-*"))
    (run / "checkpoint-2/config.json").write_text("{}")
    assert "config.json, which only other tools read" in cli("verify", run, status=1)


def test_gradient_checkpointing_and_a_budget_change_no_bit(tmp_path):
    def model():
        made = trainers.gpt2()
        made.transformer.h[0].mlp.register_forward_hook(lambda *_: recomputing.append(midrun.is_recomputing()))
        return made

    recomputing = []
    build = partial(attached, model=model, save_steps=4)
    expected = outcome(build(tmp_path / "plain"))
    assert not any(recomputing)
    assert_same(assert_resumes(tmp_path, [4], build, gradient_checkpointing=True), expected)
    assert any(recomputing)
    with pytest.raises(ValueError, match=r"(\d+)") as raised:
        build(tmp_path / "none", {"recompute_budget": 100}).train()
    least = trainers.least_budget(raised.value)
    recomputing.clear()
    planned = partial(build, options={"recompute_budget": least}, gradient_checkpointing=True)
    assert_same(assert_resumes(tmp_path / "planned", [4], planned), expected)


def test_what_is_refused_at_attach(tmp_path, monkeypatch):
    trainer = make(tmp_path)
    trainer.is_deepspeed_enabled = True
    with pytest.raises(midrun.UnsupportedState, match="uses DeepSpeed"):
        midrun.transformers.attach(trainer)
    with pytest.raises(midrun.UnsupportedState, match="auto_find_batch_size"):
        attached(tmp_path, auto_find_batch_size=True)
    with pytest.raises(ValueError, match="either save_total_limit or"):
        attached(tmp_path, {"keep": 2}, save_total_limit=2)
    with pytest.raises(TypeError, match="takes a transformers.Trainer"):
        midrun.transformers.attach(trainer.model)
    monkeypatch.delattr(Trainer, "_load_scaler")
    with pytest.raises(midrun.CheckpointError, match="needs Trainer._load_scaler, which transformers"):
        attached(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_stream": True},
        {"is_stream": True, "dispatch_batches": False},
        {"dispatch_batches": True},
        {"use_seedable_sampler": True},
        {"use_stateful_dataloader": True},
        {"mixed_precision": "bf16"},
    ],
    ids=str,
)
def test_a_loop_with_accelerate_that_is_stopped_after_every_micro_batch_equals_one_without_midrun(tmp_path, options):
    # A stateful loader makes its first iterator in `prepare`, so under midrun later random numbers differ.
    expected = train_by_hand(tmp_path / "unbroken" if "use_stateful_dataloader" in options else None, **options)
    assert len(expected["batches"]) == 12
    for step in range(1, 13):
        assert train_by_hand(tmp_path / "run", until=step, **options) is None
    assert_same(train_by_hand(tmp_path / "run", **options), expected)


def test_a_loader_is_prepared_first_and_then_wrapped(tmp_path):
    accelerator, loader = Accelerator(cpu=True), torch.utils.data.DataLoader(range(4))
    line = r"midrun.resumable\(accelerator.prepare\(loader\)\)"
    with pytest.raises(midrun.UnsupportedState, match=line):
        accelerator.prepare(midrun.resumable(loader))
    with pytest.raises(midrun.UnsupportedState, match=line):
        midrun.save(tmp_path / "step", {"data": accelerator.prepare(loader)})
    wrapped = midrun.resumable(accelerator.prepare(loader))
    assert accelerator.prepare(wrapped) is wrapped


def test_going_back_to_a_step_of_the_stock_trainers_loses_nothing(tmp_path):
    expected = outcome(make(tmp_path, logging_steps=1))["weights"]
    build = partial(attached, tmp_path, save_total_limit=2, logging_steps=1)
    stop = on("on_step_end", 5, lambda control: setattr(control, "should_training_stop", True))
    build(callbacks=lambda: [stop]).train(str(tmp_path / "checkpoint-4"))
    assert steps_in(tmp_path) == [4, 5] and len(list(tmp_path.glob("abandoned-checkpoint-[5-8]-*"))) == 4
    assert_same(outcome(build())["weights"], expected)


def test_a_pinned_step_outlives_the_end_of_training(tmp_path):
    pin = on("on_save", 7, lambda _: midrun.open(tmp_path, step=7).pin())
    arguments = EVALUATING | {"greater_is_better": True, "save_total_limit": 1, "callbacks": lambda: [pin]}
    (trainer := attached(tmp_path, **arguments)).train()
    assert steps_in(tmp_path) == [trainer.state.best_global_step, 7] and trainer.args.save_total_limit == 1


@pytest.mark.parametrize(("event", "step", "strategy"), [("on_epoch_end", 4, "epoch"), ("on_save", 2, "steps")])
def test_a_run_that_a_callback_has_finished_stays_finished(tmp_path, event, step, strategy):
    stop = on(event, step, lambda control: setattr(control, "should_training_stop", True))
    first, again = (outcome(attached(tmp_path, callbacks=lambda: [stop], save_strategy=strategy)) for _ in range(2))
    assert first["state"][0] == step
    assert_same(again, first)


def test_changes_to_the_arguments_and_the_loss_function_are_resumed(tmp_path):
    class Loss:
        calls = 0

        def __call__(self, outputs, labels, **_):
            self.calls += 1
            return outputs.logits.sub(self.calls).square().mean()

    def build(folder):
        clip = on("on_step_end", 2, lambda _: setattr(trainer.args, "max_grad_norm", 1e-9))
        trainer = attached(folder, callbacks=lambda: [clip])
        trainer.compute_loss_func = Loss()
        return trainer

    assert_resumes(tmp_path, [3], build)


def test_a_subclass_has_its_own_files_in_every_save(tmp_path):
    class Own(Trainer):
        def _save_optimizer_and_scheduler(self, output_dir):
            super()._save_optimizer_and_scheduler(output_dir)
            torch.save(self.state.global_step, f"{output_dir}/mine.bin")

        def _load_optimizer_and_scheduler(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
            loaded.extend([torch.load(f"{checkpoint}/mine.bin")] if checkpoint else [])

    loaded = []
    assert_resumes(tmp_path, [3], partial(attached, options={"every": 3}), kind=Own, save_steps=100)
    assert loaded == [3] and not list(tmp_path.glob("*/.midrun-*")) + list(tmp_path.glob("*/*/optimizer.pt"))


def test_an_adapter_is_refused_on_another_base_model_and_verified(tmp_path):
    attached(tmp_path, model=trainers.with_lora, max_steps=1).train()
    with pytest.raises(midrun.StateMismatch, match="same base model"):
        attached(tmp_path, model=lambda: (torch.rand(1), trainers.with_lora())[1]).train()
    (file := tmp_path / "checkpoint-1/adapter_model.safetensors").unlink()
    file.write_text("another")
    assert "adapter_model.safetensors" in cli("verify", tmp_path, status=1)


def test_a_trainer_that_goes_back_by_itself_warns(tmp_path):
    (trainer := attached(tmp_path, max_steps=3)).train()
    with pytest.warns(UserWarning, match="build the model and the trainer again"):
        trainer.train(str(tmp_path / "checkpoint-2"))


def test_an_evaluation_under_the_prefix_train_is_logged_as_by_the_stock_trainer(tmp_path):
    def run(build):
        evaluate = on("on_step_end", 2, lambda _: trainer.evaluate(rows(4), metric_key_prefix="train"))
        trainer = build(tmp_path / build.__name__, callbacks=lambda: [evaluate])
        return outcome(trainer)["log"]

    assert run(attached) == run(make)


def test_a_finished_run_says_so_and_another_seed_is_refused(tmp_path, caplog):
    attached(tmp_path, max_steps=2).train()
    assert "nothing is trained" not in caplog.text
    attached(tmp_path, max_steps=2).train()
    assert "finished at step 2, so nothing is trained" in caplog.text
    with pytest.raises(midrun.StateMismatch, match="each seed its own output_dir"):
        attached(tmp_path, max_steps=2, seed=1).train()


def test_a_stock_trainers_step_starts_a_loop_of_ones_own(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16, bos_token_id=0, eos_token_id=0)
    args = transformers.TrainingArguments(tmp_path / "old", max_steps=4, save_steps=2, use_cpu=True, report_to=[])
    data = [{"input_ids": [n, n + 1], "labels": [n, n + 1]} for n in range(15)]
    (trainer := transformers.Trainer(transformers.GPT2LMHeadModel(config), args, train_dataset=data)).train()
    model = transformers.GPT2LMHeadModel(config)
    groups = [{"params": [each for each in model.parameters() if each.dim() == dim]} for dim in (2, 1)]
    opt = torch.optim.AdamW(groups, lr=args.learning_rate, weight_decay=0.0, fused=True)
    state = {"model": model, "opt": opt, "sched": transformers.get_linear_schedule_with_warmup(opt, 0, 4)}
    with midrun.Checkpointer(tmp_path / "run") as ckpt:
        assert ckpt.resume(state, start_from=tmp_path / "old/checkpoint-4")[1] == state["sched"].last_epoch == 4
    assert_same(model.state_dict(), trainer.model.state_dict())
    assert_same(opt.state_dict()["state"], trainer.optimizer.state_dict()["state"])
