"""Recompute within JAX's transformations."""
