"""Fine-tune distilbert/distilgpt2 on Python's documentation, keeping the newest step and the best one.

python examples/finetune_distilgpt2.py runs/distilgpt2

The first run downloads the model (350 MB) from Hugging Face. Each checkpoint takes 1 GB.
"""

import argparse
import hashlib
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import midrun

MODEL, CONTEXT = "distilbert/distilgpt2", 64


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
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    tokens = AutoTokenizer.from_pretrained(MODEL)(" ".join("".join(topics.values()).split()), verbose=False).input_ids
    passages = torch.tensor(tokens[: 48 * CONTEXT]).view(-1, CONTEXT)
    held_out, loader = passages[:8], midrun.resumable(DataLoader(passages[8:], batch_size=2, shuffle=True))
    opt = torch.optim.AdamW(model.parameters(), lr=1e-4)
    sched = get_cosine_schedule_with_warmup(opt, 4, args.epochs * len(loader))
    state = {"model": model, "opt": opt, "sched": sched, "data": loader}

    with midrun.Checkpointer(args.run, every="5min", keep=1, keep_best=("val_loss", "min", 1)) as ckpt:
        state, step = ckpt.resume(state)
        print(f"starting after step {step}", flush=True)
        while loader.epoch < args.epochs:
            for batch in loader:
                loss = model(batch, labels=batch).loss
                loss.backward()
                opt.step()
                opt.zero_grad()
                sched.step()
                step += 1
                # Passing the metric of keep_best makes the save due.
                metrics = {"val_loss": evaluate(model, held_out)} if step % 10 == 0 else {}
                if step % 5 == 0:
                    print(f"step {step}  epoch {loader.epoch}  loss {loss.item():.6f}  {metrics or ''}", flush=True)
                ckpt.save(step, state, metrics=metrics)
        ckpt.save(step, state, force=True)

    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    print(f"weights sha256 {digest.hexdigest()}")


if __name__ == "__main__":
    main()
