"""The states that are timed: float32 arrays by name, full of noise so that nothing compresses by luck."""

import numpy as np


def gpt2_shapes():
    """GPT-2 small with two AdamW moments: 444 arrays, 1.49 GB."""
    width = 768
    shapes = {"wte.weight": (50257, width), "wpe.weight": (1024, width), "ln_f.weight": (width,), "ln_f.bias": (width,)}
    layers = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    for block in range(12):
        for layer, shape in layers.items():
            shapes |= {f"h.{block}.{layer}.weight": shape, f"h.{block}.{layer}.bias": shape[-1:]}
    return {f"{part}.{name}": shape for part in ("model", "exp_avg", "exp_avg_sq") for name, shape in shapes.items()}


SHAPES = {
    "gpt2": gpt2_shapes,
    "weights": lambda: {name: shape for name, shape in gpt2_shapes().items() if name.startswith("model.")},
    "many": lambda: {f"array.{number}": (1024,) for number in range(10_000)},
}


def tensors(workload, copies=1):
    import torch

    generator = torch.Generator().manual_seed(0)
    return {
        name + "'" * copy: torch.randn(shape, generator=generator)
        for copy in range(copies)
        for name, shape in SHAPES[workload]().items()
    }


def equal(restored, state):
    return restored.keys() == state.keys() and all(
        np.array_equal(np.asarray(restored[name]), state[name].numpy()) for name in state
    )
