"""A PyTorch model that trains on JAX, through torchax and Optax. Kill it and run it again: it continues exactly.

python examples/torchax_text.py runs/torchax
"""

import argparse
import hashlib
from pydoc_data.topics import topics

import optax
import torch
import torchax
from torch import nn
from torch.utils.data import DataLoader
from torchax import interop

import midrun

CONTEXT, PASSAGES, BATCH = 16, 1600, 32


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", help="the folder for the checkpoints")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()

    torch.manual_seed(0)
    text = torch.tensor(list("".join(topics.values()).encode()[: PASSAGES * (CONTEXT + 1)]), dtype=torch.int32)
    loader = midrun.resumable(DataLoader(text.view(PASSAGES, -1), BATCH, shuffle=True))
    layers = [nn.Embedding(256, 32), nn.Flatten(), nn.Linear(32 * CONTEXT, 256), nn.ReLU(), nn.Dropout(0.1)]
    plain = nn.Sequential(*layers, nn.Linear(256, 256))

    torchax.enable_globally()
    torchax.default_env().manual_seed(0)
    model, optimizer = interop.JittableModule(plain.to("jax")), optax.adamw(1e-3)

    def loss_of(params, batch):
        logits = model.functional_call("forward", params, model.buffers, batch[:, :-1])
        return nn.functional.cross_entropy(logits, batch[:, -1])

    @interop.jax_jit
    def train_step(params, opt, batch):
        loss, grads = interop.jax_value_and_grad(loss_of)(params, batch)
        updates, opt = interop.call_jax(optimizer.update, grads, opt, params)
        return loss, interop.call_jax(optax.apply_updates, params, updates), opt

    state = {"model": model, "opt": interop.call_jax(optimizer.init, model.params), "data": loader}
    with midrun.Checkpointer(args.run, every=20, keep=3) as ckpt:
        state, step = ckpt.resume(state)
        print(f"starting after step {step}", flush=True)
        while loader.epoch < args.epochs:
            for batch in loader:
                loss, model.params, state["opt"] = train_step(model.params, state["opt"], batch.to("jax"))
                step += 1
                if step % 5 == 0:
                    print(f"step {step}  epoch {loader.epoch}  loss {loss.item():.6f}", flush=True)
                ckpt.save(step, state)
        ckpt.save(step, state, force=True)

    weights = b"".join(tensor.numpy().tobytes() for tensor in midrun.torchax.cpu_state_dict(model).values())
    print(f"weights sha256 {hashlib.sha256(weights).hexdigest()}")


if __name__ == "__main__":
    main()
