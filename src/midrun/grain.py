"""Grain iterators for Orbax, in MaxText's files. Neither Orbax nor Grain is imported."""

from midrun._integrations.maxtext.checkpointable import GrainCheckpointable, RoundRobin, for_restore, for_save

__all__ = ["GrainCheckpointable", "RoundRobin", "for_restore", "for_save"]
