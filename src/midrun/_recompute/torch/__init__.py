"""Recompute under torch's autograd."""
