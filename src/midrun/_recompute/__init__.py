"""Exact activation recompute."""
