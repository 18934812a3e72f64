"""Exact, verified checkpoints for PyTorch and JAX training."""

import importlib as _importlib
from typing import Any as _Any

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


def __getattr__(name: str) -> _Any:
    """The modules for one framework are imported on first use."""
    if name in ("grain", "keras", "torchax"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
