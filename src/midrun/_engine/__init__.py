"""Moves arrays between memory and a checkpoint. Knows no framework."""
