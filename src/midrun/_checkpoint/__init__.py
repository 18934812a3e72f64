"""Saving and resuming: `save`, `load`, `open`, `convert` and the `Checkpointer`. `save.py` is the place to start."""
