"""Fine-tune distilbert/distilgpt2 with LoRA on Python's documentation, keeping the newest step and the best one.

python examples/finetune_distilgpt2.py runs/distilgpt2

The first run downloads the model (350 MB) from Hugging Face.
"""

import argparse
import hashlib
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import midrun

MODEL, CONTEXT = "distilbert/distilgpt2", 32


def random_crops(passages):
    start = int(torch.randint(CONTEXT, ()))
    return torch.stack(passages)[:, start : start + CONTEXT]


@torch.no_grad()
def evaluate(model, passages):
    model.eval()
    loss = model(passages, labels=passages).loss.item()
    model.train()
    return loss


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", help="the folder for the checkpoints")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()

    torch.manual_seed(0)
    lora = LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), lora).train()
    tokens = AutoTokenizer.from_pretrained(MODEL)(" ".join("".join(topics.values()).split()), verbose=False).input_ids
    passages = torch.tensor(tokens[: 44 * 2 * CONTEXT]).view(-1, 2 * CONTEXT)
    held_out = passages[:4]
    loader = midrun.resumable(DataLoader(passages[4:], 2, shuffle=True, num_workers=2, collate_fn=random_crops))
    opt = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    sched = get_cosine_schedule_with_warmup(opt, 4, args.epochs * len(loader))
    mean_loss = MeanMetric()
    state = {"model": model, "opt": opt, "sched": sched, "data": loader, "mean_loss": mean_loss}

    # The frozen weights are written once, and shared between the steps.
    with midrun.Checkpointer(args.run, every=5, keep=1, keep_best=("val_loss", "min", 1), share_unchanged=True) as ckpt:
        state, step = ckpt.resume(state)
        print(f"starting after step {step}", flush=True)
        while loader.epoch < args.epochs:
            for batch in loader:
                loss = model(batch, labels=batch).loss
                loss.backward()
                opt.step()
                opt.zero_grad()
                sched.step()
                mean_loss.update(loss.detach())
                step += 1
                # Passing the metric of keep_best makes the save due.
                metrics = {"val_loss": evaluate(model, held_out)} if step % 10 == 0 else {}
                print(f"step {step}  epoch {loader.epoch}  loss {loss.item():.6f}  {metrics or ''}", flush=True)
                ckpt.save(step, state, metrics=metrics)
        ckpt.save(step, state, force=True)

    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    print(f"mean loss {mean_loss.compute().item()!r}  weights sha256 {digest.hexdigest()}")


if __name__ == "__main__":
    main()
