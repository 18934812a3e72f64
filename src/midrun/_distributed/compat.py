"""The private names of torch.distributed and jax.distributed. Call these only if the library has been imported."""

from typing import Any

from midrun._introspect.private import private


def torch_store() -> Any:
    return private("torch", "torch.distributed.distributed_c10d", "_get_default_store")()


def clone(store: Any) -> Any:
    """Another connection to one of torch's stores."""
    return private("torch", store, "clone")()


def jax_job() -> Any:
    """It has `num_processes`, and a `client` of the key-value store, which is None outside a job."""
    return private("jax", "jax._src.distributed", "global_state")


def has_jax_started() -> bool:
    return bool(private("jax", "jax._src.xla_bridge", "backends_are_initialized")())
