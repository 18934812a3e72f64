"""`attach`."""

import sys
from typing import Any, TypeVar

import transformers

from midrun._arguments import as_bytes
from midrun._errors import UnsupportedState
from midrun._integrations.transformers import compat, hooks
from midrun._integrations.transformers.output_dir import OutputDir
from midrun._integrations.transformers.training import Settings

T = TypeVar("T")


def attach(trainer: T, *, recompute_budget: int | str | None = None, **options: Any) -> T:
    """Take over a `Trainer`'s saving and resuming. Call it before `train`.

    From then on, `trainer.train()` resumes exactly if `output_dir` holds a run. It saves in the background, when the
    training arguments say so, and on SIGTERM, after which it raises `Preempted`.

    Args:
        trainer: A `transformers.Trainer`, or a subclass such as `Seq2SeqTrainer` or TRL's. Only this instance changes.
        recompute_budget: Choose what to recompute so that a step adds at most this much memory, in bytes or as "6GiB".
            It takes the place of `gradient_checkpointing`.
        **options: Keywords of `midrun.Checkpointer`, but for `slim` and `local`. `preemption` is True by default.
            `every` adds saves to those of `save_strategy`, and the `keep` rules take the place of `save_total_limit`.

    Returns:
        The trainer.

    Raises:
        UnsupportedState: The trainer uses something that midrun cannot resume, such as DeepSpeed or FSDP1.
        CheckpointError: This version of transformers lacks a method that midrun needs.

    Example:
        >>> import midrun, torch, transformers
        >>> def train(steps):
        ...     config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=50257)
        ...     args = transformers.TrainingArguments("run", max_steps=steps, use_cpu=True, disable_tqdm=True)
        ...     data = [{"input_ids": [n, n + 1], "labels": [n, n + 1]} for n in range(32)]
        ...     trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), args, train_dataset=data)
        ...     trainer.remove_callback(transformers.PrinterCallback)
        ...     return midrun.transformers.attach(trainer).train().global_step
        >>> train(2), train(3)  # the second trains for one step
        (2, 3)
        >>> midrun.open("run").path
        '/.../run/checkpoint-3'
    """
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"attach() takes a transformers.Trainer; got {type(trainer).__name__}.")
    stock: Any = trainer
    compat.require_hooks()
    if found := compat.unsupported(stock):
        raise UnsupportedState(f"midrun cannot take over a Trainer that uses {found[0]}. {found[1]}")
    if options.get("slim") is not None:
        raise ValueError("slim does not apply to a Trainer's folders. To keep only weights, use save_only_model=True.")
    if options.get("local") is not None:
        raise ValueError("local does not apply to a Trainer, which reads its steps from output_dir. Leave it out.")
    if stock.args.save_total_limit and any(options.get(rule) for rule in ("keep", "keep_every", "keep_best")):
        raise ValueError("Pass either save_total_limit or midrun's keep rules, which would take its place.")
    options = {"every": sys.maxsize, "preemption": not stock.args.save_only_model} | options
    OutputDir(stock.args.output_dir, None, **options).close()  # so that bad options fail before any training
    budget = None if recompute_budget is None else as_bytes(recompute_budget, "recompute_budget")
    hooks.install(stock, Settings(options, budget))
    return trainer
