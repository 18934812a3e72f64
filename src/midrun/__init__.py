"""Exact, verified checkpoints and exact activation recompute, for PyTorch, JAX and Keras training."""

import importlib as _importlib
from typing import Any as _Any

from midrun._api.checkpoint import Checkpoint
from midrun._api.convert import convert
from midrun._api.functions import load, open, resumable, save
from midrun._errors import (
    CheckpointError,
    CheckpointNotFound,
    CorruptCheckpoint,
    Preempted,
    RecomputeMismatch,
    StateMismatch,
    UnsupportedState,
)
from midrun._recompute.api import is_recomputing, recompute, recomputed
from midrun._recompute.planning.plan import Plan, plan_recompute
from midrun._run.checkpointer import Checkpointer
from midrun._tree.registry import register

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "CheckpointNotFound",
    "Checkpointer",
    "CorruptCheckpoint",
    "Plan",
    "Preempted",
    "RecomputeMismatch",
    "StateMismatch",
    "UnsupportedState",
    "convert",
    "is_recomputing",
    "load",
    "open",
    "plan_recompute",
    "recompute",
    "recomputed",
    "register",
    "resumable",
    "save",
]


def __getattr__(name: str) -> _Any:
    """The modules for one framework are imported on first use."""
    if name in ("grain", "keras", "torch", "torchax"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
