"""Data loaders whose position can be saved.

Start at `loader.py`, which counts epochs and batches. It gets its batches from `map_style.py` or `iterable.py`, and
both of those run their tasks through `workers.py`.
"""
