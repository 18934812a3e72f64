"""Exact, verified checkpoints and exact activation recompute, for PyTorch, JAX and Keras training."""

import importlib as _importlib
import os as _os
import sys as _sys
from typing import Any as _Any

if _sys.platform == "win32":
    raise ImportError("midrun supports Linux and macOS, and not Windows. On Windows, run it in WSL.")

from midrun._checkpoint.api import load, open, save
from midrun._checkpoint.average import average
from midrun._checkpoint.checkpointer import Checkpointer
from midrun._checkpoint.convert import convert
from midrun._checkpoint.follow import follow
from midrun._checkpoint.save import SaveInfo
from midrun._checkpoint.view import Checkpoint
from midrun._data.api import resumable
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
from midrun._recompute.plan import Plan, plan_recompute
from midrun._state.registry import register
from midrun._version import __version__ as __version__

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "CheckpointNotFound",
    "Checkpointer",
    "CorruptCheckpoint",
    "Plan",
    "Preempted",
    "RecomputeMismatch",
    "SaveInfo",
    "StateMismatch",
    "UnsupportedState",
    "average",
    "convert",
    "follow",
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

if "MIDRUN_CHECK_FOLDER" in _os.environ:  # this is a script that `midrun check` has started
    _importlib.import_module("midrun._cli.resume_test").install()


def __getattr__(name: str) -> _Any:
    """The modules for one framework are imported on first use."""
    if name in ("grain", "jax", "keras", "lightning", "torch", "torchax", "transformers"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
