"""Moves arrays between memory and storage, in midrun's format and other tools'. Knows no framework's objects."""
