"""Fine-tune distilbert/distilgpt2 with TRL's SFTTrainer and LoRA, on Python's documentation. One line is midrun's.

python examples/trl_sft.py runs/sft
python examples/kill_and_resume.py examples/trl_sft.py --kill-at 5 9 13

The first run downloads the model (350 MB) from Hugging Face.
"""

import argparse
import hashlib
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback, set_seed
from trl import SFTConfig, SFTTrainer

import midrun


class Progress(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        print(f"starting after step {state.global_step}", flush=True)

    def on_step_end(self, args, state, control, **_):
        print(f"step {state.global_step}  epoch {state.epoch:.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", help="the folder for the checkpoints")
    folder = parser.parse_args().run

    set_seed(0)
    lines = [line.strip() for line in "".join(topics.values()).splitlines() if len(line) > 60]
    args = SFTConfig(
        folder,
        num_train_epochs=2,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        logging_steps=4,
        save_steps=2,
        save_total_limit=2,
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
        disable_tqdm=True,
        report_to="none",
    )
    trainer = SFTTrainer(
        "distilbert/distilgpt2",
        args,
        train_dataset=Dataset.from_dict({"text": lines[:14]}),
        peft_config=LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True),
        callbacks=[Progress()],
    )
    trainer.remove_callback(PrinterCallback)

    midrun.transformers.attach(trainer)
    trainer.train()

    digest = hashlib.sha256()
    for tensor in trainer.model.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    log = [(each["loss"], each["mean_token_accuracy"]) for each in trainer.state.log_history if "loss" in each]
    print(f"loss and accuracy {log}  weights sha256 {digest.hexdigest()}")


if __name__ == "__main__":
    main()
