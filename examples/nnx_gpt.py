"""The same small GPT in Flax NNX, with Optax and Grain. Kill it and run it again: it continues exactly.

python examples/nnx_gpt.py runs/nnx-gpt
"""

import argparse
import hashlib
from pydoc_data.topics import topics

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import midrun

CONTEXT, WIDTH, PASSAGES, BATCH = 64, 64, 800, 16


def batches(epochs):
    """Passages of text as bytes, each shifted by a random amount."""
    text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)
    stride = (len(text) - 2 * CONTEXT) // PASSAGES

    def passage(index, rng):
        start = index * stride + rng.integers(CONTEXT)
        return text[start : start + CONTEXT + 1]

    return grain.MapDataset.range(PASSAGES).seed(0).shuffle().repeat(epochs).random_map(passage).batch(BATCH)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm1, self.norm2 = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs), nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        x += self.dropout(self.attention(self.norm1(x), mask=jnp.tri(CONTEXT, dtype=bool)))
        return x + self.dropout(self.down(nnx.relu(self.up(self.norm2(x)))))


class GPT(nnx.Module):
    def __init__(self, rngs):
        self.tokens, self.positions = nnx.Embed(256, WIDTH, rngs=rngs), nnx.Embed(CONTEXT, WIDTH, rngs=rngs)
        self.blocks = nnx.Sequential(Block(rngs), Block(rngs))
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)

    def __call__(self, tokens):
        x = self.tokens(tokens) + self.positions(jnp.arange(CONTEXT))
        return self.tokens.attend(self.norm(self.blocks(x)))


@nnx.jit
def train_step(model, opt, batch):
    def loss_of(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(batch[:, :-1]), batch[:, 1:]).mean()

    loss, grads = nnx.value_and_grad(loss_of)(model)
    opt.update(model, grads)
    return loss


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", help="the folder for the checkpoints")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()

    model = GPT(nnx.Rngs(0))
    dataset = batches(args.epochs)
    opt = nnx.Optimizer(model, optax.adamw(optax.cosine_onecycle_schedule(len(dataset), 5e-3)), wrt=nnx.Param)
    data = iter(dataset.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)))
    state = {"model": model, "opt": opt, "data": data}

    with midrun.Checkpointer(args.run, every=20, keep=3) as ckpt:
        state, step = ckpt.resume(state)
        print(f"starting after step {step}", flush=True)
        for batch in data:
            loss = train_step(model, opt, batch)
            step += 1
            if step % 5 == 0:
                print(f"step {step}  epoch {(step - 1) * BATCH // PASSAGES}  loss {loss:.6f}", flush=True)
            ckpt.save(step, state)
        ckpt.save(step, state, force=True)

    weights = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)))
    print(f"weights sha256 {hashlib.sha256(weights).hexdigest()}")


if __name__ == "__main__":
    main()
