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
    """The stale tensors are left as they are: the user may hold them, as the reference of a fine-tune."""
    live = live_tensors(module)
    for prefix, member in module._model.named_modules(remove_duplicate=False):
        for held in (member._parameters, member._buffers):
            held.update({name: live[key] for name in held if (key := f"{prefix}.{name}".lstrip(".")) in live})
