"""Recompute plans for JAX."""

from midrun._recompute.jax_plan import plan_recompute

__all__ = ["plan_recompute"]
