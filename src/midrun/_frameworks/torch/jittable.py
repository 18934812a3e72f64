"""torchax's `JittableModule` has two views of its weights. The forward pass reads the dicts `params` and `buffers`,
which a training step replaces; `state_dict` reads the inner module, which goes stale."""

import sys
from typing import Any


def is_torchax(obj: Any) -> bool:
    return isinstance(obj, getattr(sys.modules.get("torchax.tensor"), "Tensor", ()))


def is_jittable(module: Any) -> bool:
    # By its real type: its `__class__` is the inner module's.
    return issubclass(type(module), getattr(sys.modules.get("torchax.interop"), "JittableModule", ()))


def live_tensors(module: Any) -> dict[str, Any]:
    """What the forward pass uses, under each name that the inner module has for it."""
    live = {**module.params, **module.buffers}
    return live | {other: live[name] for name, others in module._extra_dumped_weights.items() for other in others}


def refresh_inner(module: Any) -> None:
    live = live_tensors(module)
    inner = module._model
    for name, tensor in (*inner.named_parameters(remove_duplicate=False), *inner.named_buffers(remove_duplicate=False)):
        if is_torchax(tensor) and is_torchax(live.get(name)):
            tensor._elem = live[name]._elem
