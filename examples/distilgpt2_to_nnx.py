"""Load the published weights of distilbert/distilgpt2 into a Flax NNX GPT-2, and compare its logits with PyTorch's.

python examples/distilgpt2_to_nnx.py

The first run downloads the model (350 MB) from Hugging Face.
"""

import argparse
import json
import sys
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from flax import nnx

import midrun


class Block(nnx.Module):
    def __init__(self, width, heads, rngs):
        self.norm1, self.norm2 = (nnx.LayerNorm(width, epsilon=1e-5, use_fast_variance=False, rngs=rngs) for _ in "12")
        self.attention = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(width, 4 * width, rngs=rngs), nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.norm1(x), mask=jnp.tri(x.shape[-2], dtype=bool))
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class GPT2(nnx.Module):
    def __init__(self, config, rngs):
        width = config["n_embd"]
        self.tokens = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.positions = nnx.Embed(config["n_positions"], width, rngs=rngs)
        self.blocks = nnx.List(Block(width, config["n_head"], rngs) for _ in range(config["n_layer"]))
        self.norm = nnx.LayerNorm(width, epsilon=1e-5, use_fast_variance=False, rngs=rngs)

    def __call__(self, tokens):
        x = self.tokens(tokens) + self.positions(jnp.arange(tokens.shape[-1]))
        for block in self.blocks:
            x = block(x)
        return self.tokens.attend(self.norm(x))


def load(folder):
    config = json.loads((Path(folder) / "config.json").read_text())
    heads, saved, ours = config["n_head"], "transformer.h.*", "blocks/#*"
    rename = {
        "transformer.wte.weight": "tokens/embedding",
        "transformer.wpe.weight": "positions/embedding",
        "transformer.ln_f.weight": "norm/scale",
        "transformer.ln_f.bias": "norm/bias",
        f"{saved}.ln_{{n}}.weight": f"{ours}/norm{{n}}/scale",
        f"{saved}.ln_{{n}}.bias": f"{ours}/norm{{n}}/bias",
        f"{saved}.mlp.c_fc.weight": f"{ours}/up/kernel",
        f"{saved}.mlp.c_fc.bias": f"{ours}/up/bias",
        f"{saved}.mlp.c_proj.weight": f"{ours}/down/kernel",
        f"{saved}.mlp.c_proj.bias": f"{ours}/down/bias",
        f"{saved}.attn.c_proj.bias": f"{ours}/attention/out/bias",
    }
    # Flax has an axis for the heads, and keeps query, key and value apart.
    derive = {f"{ours}/attention/out/kernel": (lambda w: w.reshape(heads, -1, len(w)), f"{saved}.attn.c_proj.weight")}
    for third, part in enumerate(["query", "key", "value"]):

        def split(fused, third=third):
            return fused.reshape(*fused.shape[:-1], 3, heads, -1)[..., third, :, :]

        derive[f"{ours}/attention/{part}/kernel"] = (split, f"{saved}.attn.c_attn.weight")
        derive[f"{ours}/attention/{part}/bias"] = (split, f"{saved}.attn.c_attn.bias")
    shapes = nnx.eval_shape(lambda: GPT2(config, nnx.Rngs(0)))
    # The published file also has each layer's causal mask.
    return midrun.load(folder, shapes, rename=rename, derive=derive, allow_unused=f"{saved}.attn.bias")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2", help="a name on Hugging Face")
    name = parser.parse_args().model

    folder = Path(
        [huggingface_hub.hf_hub_download(name, file) for file in ("config.json", "model.safetensors")][-1]
    ).parent
    tokens = np.array([[464, 3139, 286, 4881, 318, 257, 1748, 326]])
    ours, theirs = load(folder), transformers.GPT2LMHeadModel.from_pretrained(folder).requires_grad_(False)
    # The logits are near -90, so float32's rounding alone comes close to 1e-4. float64 shows the rest.
    for dtype in ("float32", "float64"):
        with jax.enable_x64(dtype == "float64"):
            logits = np.asarray(jax.tree.map(lambda weight, dtype=dtype: weight.astype(dtype), ours)(tokens))
        gap = np.abs(logits - theirs.to(getattr(torch, dtype))(torch.tensor(tokens)).logits.numpy()).max()
        print(f"In {dtype}, the logits differ by at most {gap:.1e}.")
    sys.exit(not gap <= 1e-4)


if __name__ == "__main__":
    main()
