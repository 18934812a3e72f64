"""Recompute and a low-memory loss for PyTorch, under the names that other tools use."""

from midrun._introspect.global_rng.torch import get_device_states, set_device_states
from midrun._recompute.torch.checkpoint import checkpoint
from midrun._recompute.torch.cross_entropy import cross_entropy
from midrun._recompute.torch.modules import recompute_modules

__all__ = ["checkpoint", "cross_entropy", "get_device_states", "recompute_modules", "set_device_states"]
