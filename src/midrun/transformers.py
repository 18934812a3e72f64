"""Hugging Face's `Trainer` and its subclasses, such as TRL's."""

from midrun._integrations.transformers.attach import attach

__all__ = ["attach"]
