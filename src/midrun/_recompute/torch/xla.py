"""PyTorch/XLA's compiler would merge a recompute with its forward, and save nothing, but for a barrier."""

import sys
from typing import Any

import torch

from midrun._introspect.global_rng.xla import model
from midrun._recompute.torch import compat


class Barrier:
    """Ties the inputs of a recompute to the gradient that asks for it."""

    def __init__(self, outputs: list[torch.Tensor]) -> None:
        self._gradients: list[torch.Tensor] = []
        for output in outputs:
            output.register_hook(self._gradients.append)

    def through(self, arguments: Any) -> Any:
        # Clones, since the barrier works in place.
        clones = {id(leaf): leaf.detach().clone() for leaf in compat.tree_leaves(arguments) if _on_xla(leaf)}
        gradients, self._gradients[:] = [each for each in self._gradients if each is not None], []
        if clones:
            with torch.no_grad():
                model().optimization_barrier_([*clones.values(), *gradients])
        return compat.tree_map(
            lambda leaf: clones[id(leaf)].requires_grad_(leaf.requires_grad) if _on_xla(leaf) else leaf, arguments
        )


def barrier_for(output: Any) -> Barrier | None:
    if "torch_xla" not in sys.modules:
        return None
    outputs = [leaf for leaf in compat.tree_leaves(output) if _on_xla(leaf) and leaf.grad_fn is not None]
    return Barrier(outputs) if outputs else None


def _on_xla(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.device.type == "xla"
