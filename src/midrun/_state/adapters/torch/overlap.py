"""`overlap=True`: copying parameters and optimizer state during the next forward and backward.

Normally only an optimizer's step changes them, so a hook makes each step wait until the copy is done. Any other change
is noticed afterwards, by the tensor's version counter or address, and fails the save. A write that bypasses the
counter, as one through `.data` does, is not noticed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from midrun._array.views import ShardView
from midrun._errors import CheckpointError
from midrun._state.adapters.torch import compat
from midrun._state.adapters.torch.tensor import is_dtensor
from midrun._state.adapters.torch.view import TensorView


def defer(optimizers: list[Any]) -> "DeferredTensorCopy":
    return DeferredTensorCopy(optimizers)


class DeferredTensorCopy:
    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        groups = [group for each in optimizers for group in each.param_groups]
        # Not frozen ones: what changes those is no step. PEFT's merging, for one, writes through `.data`.
        tensors = [parameter for group in groups for parameter in group["params"] if parameter.requires_grad]
        for state in (state for each in optimizers for state in each.state.values() if type(state) is dict):
            tensors += [value for value in state.values() if isinstance(value, torch.Tensor) and value.ndim]
        inner = ((_local(tensor), tensor) for tensor in tensors)
        self._by_address = {local.data_ptr(): tensor for local, tensor in inner if local.is_cpu or local.is_cuda}
        self._watched: list[tuple[torch.Tensor, int, int, Any]] = []
        self._streams: dict[torch.device, Any] = {}

    def can_wait(self, view: ShardView) -> bool:
        if not isinstance(view, TensorView) or not (address := view.tensor.data_ptr()):
            return False
        if (tensor := self._by_address.get(address)) is None or view.tensor.nbytes > tensor.nbytes:
            return False
        # Hold a detached tensor, so that the memory stays alive even if the parameter's `.data` is replaced.
        view.tensor = view.tensor.detach()
        self._watched.append((tensor, compat.version(tensor) + compat.version(view.tensor), address, view.tensor))
        if view.tensor.is_cuda:
            view.stream = self._side_stream(view.tensor.device)
        return True

    def watch(self) -> None:
        for tensor, version, address, held in self._watched:
            # A DTensor and its shard each have a version.
            if compat.version(tensor) + compat.version(held) != version or _local(tensor).data_ptr() != address:
                raise CheckpointError(
                    f"A parameter or slot of shape {list(tensor.shape)} changed, outside an optimizer's step, while "
                    "overlap=True was copying it; nothing was saved. Call wait() before such a change."
                )

    def _side_stream(self, device: torch.device) -> Any:
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
            self._streams[device].wait_stream(torch.cuda.current_stream(device))
        return self._streams[device]


def before_each_step(wait: Callable[[], None]) -> Callable[[], None]:
    """Hook all optimizers, since one in the state may wrap another. Returns a function that removes the hook."""
    return register_optimizer_step_pre_hook(lambda *_: wait()).remove


def _local(tensor: torch.Tensor) -> Any:
    return compat.local_shard(tensor) if is_dtensor(tensor) else tensor
