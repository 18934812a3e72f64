"""Train a small GPT on Python's own documentation. Kill it at any moment and run it again: it continues exactly.

python examples/torch_gpt.py runs/torch-gpt
"""

import argparse
import hashlib
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import midrun

CONTEXT, WIDTH = 64, 64


class Passages(Dataset):
    """Passages of text as bytes, each shifted by a random amount."""

    def __init__(self, count):
        self.text = torch.tensor(list("".join(topics.values()).encode()))
        self.count, self.stride = count, (len(self.text) - 2 * CONTEXT) // count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        start = index * self.stride + int(torch.randint(CONTEXT, ()))
        return self.text[start : start + CONTEXT + 1]


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.1, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)
        self.head.weight = self.tokens.weight
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(self.norm(x))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", help="the folder for the checkpoints")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()

    # On a GPU, two runs give the same bits only with deterministic kernels.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.use_deterministic_algorithms(device == "cuda")
    torch.manual_seed(0)
    model = GPT().to(device)
    loader = midrun.resumable(DataLoader(Passages(800), batch_size=16, shuffle=True, num_workers=1))
    opt = torch.optim.AdamW(model.parameters())
    sched = torch.optim.lr_scheduler.OneCycleLR(opt, 5e-3, total_steps=args.epochs * len(loader))
    state = {"model": model, "opt": opt, "sched": sched, "data": loader}

    with midrun.Checkpointer(args.run, every=20, keep=3) as ckpt:
        state, step = ckpt.resume(state)
        print(f"starting after step {step} on {device}", flush=True)
        while loader.epoch < args.epochs:
            for batch in loader:
                batch = batch.to(device)
                loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
                loss.backward()
                opt.step()
                opt.zero_grad()
                sched.step()
                step += 1
                if step % 5 == 0:
                    print(f"step {step}  epoch {loader.epoch}  loss {loss.item():.6f}", flush=True)
                ckpt.save(step, state)
        ckpt.save(step, state, force=True)

    weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
    print(f"weights sha256 {hashlib.sha256(weights).hexdigest()}")


if __name__ == "__main__":
    main()
