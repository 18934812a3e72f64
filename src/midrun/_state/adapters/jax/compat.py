"""The private part of JAX that the adapter uses. If a version lacks it, that is an error that says so."""

from typing import Any

import jax

from midrun._introspect.private import private


def current_mesh() -> Any:
    """The mesh of the enclosing `jax.set_mesh`, or an empty one. `get_mesh` is public from JAX 0.8.1 on."""
    return (getattr(jax.sharding, "get_mesh", None) or private("jax", "jax._src.mesh", "get_concrete_mesh"))()
