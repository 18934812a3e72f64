"""Checkpoint formats. Each is read as a `Source`; `recognize.py` and `exporters.py` are the tables of other tools'."""
