"""Exact activation recompute. The code that is recomputed is called a *region*.

`api.py` and `plan.py` have the public names. They hand a region to `torch/`, or to `jax/` within a JAX transformation.
"""
