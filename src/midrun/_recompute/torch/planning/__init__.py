"""Choosing what to recompute, so that a step fits a budget."""
