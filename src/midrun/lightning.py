"""Lightning's `Trainer`, from `lightning` or `pytorch_lightning`."""

from midrun._integrations.lightning.callback import Checkpoint

__all__ = ["Checkpoint"]
