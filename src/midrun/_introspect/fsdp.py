"""FSDP2's private attributes."""

from typing import Any

from midrun._introspect.kinds import is_a
from midrun._introspect.private import private


def hidden_gradients(module: Any) -> list[tuple[Any, str]]:
    """Where it holds gradients under `set_requires_gradient_sync(False)`, which are not in `.grad`."""
    if not is_a(module, "torch.distributed.fsdp", "FSDPModule"):
        return []
    # Up to torch 2.11 a module has one group, or None.
    found = private("torch", private("torch", module, "_get_fsdp_state")(), "_fsdp_param_groups", "_fsdp_param_group")
    places = []
    for group in found if isinstance(found, list) else filter(None, [found]):
        places.append((group, "_partial_reduce_output"))
        for parameter in group.fsdp_params:
            places.append((parameter, "unsharded_accumulated_grad"))
            if (unsharded := getattr(parameter, "_unsharded_param", None)) is not None:  # made by the first forward
                places.append((unsharded, "grad"))
    return [(holder, name) for holder, name in places if private("torch", holder, name) is not None]
