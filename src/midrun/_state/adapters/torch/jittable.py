"""torchax's `JittableModule`, which has two sets of weights. torchax itself is not imported.

The forward pass reads the dicts `params` and `buffers`, which a training step replaces. `state_dict` reads the inner
module, which goes stale. midrun saves the first set, and restores both.
"""

import sys
from typing import Any

from midrun._state.adapters.torch import compat


def is_torchax(obj: Any) -> bool:
    return isinstance(obj, getattr(sys.modules.get("torchax.tensor"), "Tensor", ()))


def is_jittable(module: Any) -> bool:
    # Not `isinstance`, since its `__class__` pretends to be the inner module's.
    return issubclass(type(module), getattr(sys.modules.get("torchax.interop"), "JittableModule", ()))


def live_tensors(module: Any) -> dict[str, Any]:
    """The tensors that the forward pass uses, under every name that the inner module has for them."""
    live = {**module.params, **module.buffers}
    return live | {other: live[name] for name, others in compat.tied_names(module).items() for other in others}


def refresh_inner(module: Any) -> None:
    """Put the live tensors in the inner module.

    The stale ones are replaced, not overwritten: the user may still hold them, as the reference model of a fine-tune.
    """
    live = live_tensors(module)
    for prefix, member in compat.inner_module(module).named_modules(remove_duplicate=False):
        for held in (compat.parameters(member), compat.buffers(member)):
            held.update({name: live[key] for name in held if (key := f"{prefix}.{name}".lstrip(".")) in live})
