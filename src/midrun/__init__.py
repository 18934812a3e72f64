"""Exact, verified checkpoints for PyTorch and JAX training."""

from midrun._api.checkpoint import Checkpoint
from midrun._api.functions import load, open, resumable, save
from midrun._errors import (
    CheckpointError,
    CheckpointNotFound,
    CorruptCheckpoint,
    Preempted,
    StateMismatch,
    UnsupportedState,
)
from midrun._run.checkpointer import Checkpointer
from midrun._tree.registry import register

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "CheckpointNotFound",
    "Checkpointer",
    "CorruptCheckpoint",
    "Preempted",
    "StateMismatch",
    "UnsupportedState",
    "load",
    "open",
    "register",
    "resumable",
    "save",
]
