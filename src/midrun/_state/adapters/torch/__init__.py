"""PyTorch: tensors, modules, optimizers, schedulers and RNGs. `rule` says which file handles which."""

from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from midrun._introspect import rng
from midrun._introspect.kinds import is_a
from midrun._state import builtin, recreate
from midrun._state.adapters.adapter import Adapter
from midrun._state.adapters.torch import autograd, compat, composite, cuda, ddp, overlap
from midrun._state.adapters.torch.module import module_node
from midrun._state.adapters.torch.optimizer import optimizer_node
from midrun._state.adapters.torch.tensor import DTYPES, blank, is_dtensor
from midrun._state.nodes import RNG, Mode, Node
from midrun._state.walk import Handler, Unsupported, Walker

# Values that are saved as plain ones. By type: its stored label, and the conversions there and back.
_VALUES: dict[type, tuple[str, Any, recreate.Make]] = {
    torch.dtype: ("torch.dtype", str, lambda name: DTYPES[name.removeprefix("torch.")]),
    torch.device: ("torch.device", str, torch.device),
    torch.Size: ("torch.Size", list, torch.Size),
}


def rule(obj: Any) -> Handler | None:
    if is_dtensor(obj):
        from midrun._state.adapters.torch.distributed import shard_node

        return shard_node
    if isinstance(obj, torch.Tensor):
        return composite.handler(obj)
    if isinstance(obj, torch.nn.Module):
        return module_node
    if isinstance(obj, torch.optim.Optimizer):
        return optimizer_node
    if isinstance(obj, torch.Generator):
        return _rng
    if type(obj).__module__.startswith(("torch.optim.", "torch.amp.", "torch.cuda.amp.")) and builtin.stateful(obj):
        # A scheduler or scaler silently accepts any state, even another class's, so midrun checks the keys.
        return partial(builtin.state_dict_node, closed=True)
    if isinstance(obj, DataLoader) and type(obj).__module__.startswith("torchdata."):
        # A StatefulDataLoader's state leaves out the RNGs that its samples draw from, and loading it advances torch's.
        return _bare_loader
    return partial(_value, *_VALUES[type(obj)]) if type(obj) in _VALUES else None


def last_rule(obj: Any) -> Handler | None:
    if is_a(obj, *compat.PIPELINE_STAGE):
        return _pipeline_stage
    return _bare_loader if isinstance(obj, DataLoader | compat.DataLoaderIterator) else None


def _value(of: str, to_state: Any, make: recreate.Make, walker: Walker, obj: Any, name: str) -> Node:
    return builtin.converted(walker, obj, to_state(obj), make, of, name)


def _pipeline_stage(walker: Walker, obj: Any, name: str) -> Node:
    raise Unsupported("is a pipeline stage; put its module, stage.submod, in the state")


def _bare_loader(walker: Walker, obj: Any, name: str) -> Node:
    raise Unsupported(
        "is a bare DataLoader or its iterator, which cannot be resumed exactly; "
        "wrap it, loader = midrun.resumable(loader), then iterate over and save the wrapper"
    )


def _rng(walker: Walker, obj: torch.Generator, name: str) -> Node:
    return RNG(obj, walker.inner(obj, obj.get_state(), name), rng.handle_of(obj), Mode.PURE)


_FAMILIES: dict[str, recreate.Family] = {of: lambda *_, make=make: make for of, _, make in _VALUES.values()}

ADAPTER = Adapter(
    rule=rule,
    last_rule=last_rule,
    blank=blank,
    families=_FAMILIES | composite.FAMILIES,
    external_state=ddp.buckets_of,
    synchronize=cuda.synchronize,
    overlap=overlap,
    autograd=autograd,
)
