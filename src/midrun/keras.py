"""Keras 3: a `fit` that resumes, and loading a model by itself."""

from midrun._integrations.keras.callback import Checkpoint
from midrun._integrations.keras.fit import fit
from midrun._integrations.keras.loading import load_config, load_model

__all__ = ["Checkpoint", "fit", "load_config", "load_model"]
