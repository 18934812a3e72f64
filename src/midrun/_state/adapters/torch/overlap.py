"""Only an optimizer's step changes parameters and its state, so a save can copy them during forward and backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from midrun._array.views import ShardView
from midrun._errors import CheckpointError
from midrun._state.adapters.torch.tensor import TensorView


def defer(optimizers: list[Any]) -> "DeferredCopy":
    return DeferredCopy(optimizers)


class DeferredCopy:
    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        tensors = [parameter for each in optimizers for group in each.param_groups for parameter in group["params"]]
        for slots in (slots for each in optimizers for slots in each.state.values() if type(slots) is dict):
            tensors += [slot for slot in slots.values() if isinstance(slot, torch.Tensor) and slot.ndim]
        inner = ((getattr(tensor, "_local_tensor", tensor), tensor) for tensor in tensors)
        self._by_address = {local.data_ptr(): tensor for local, tensor in inner if local.is_cpu or local.is_cuda}
        self._watched: list[tuple[torch.Tensor, int, int, Any]] = []
        self._streams: dict[torch.device, Any] = {}

    def can_wait(self, view: ShardView) -> bool:
        if not isinstance(view, TensorView) or not (address := view.tensor.data_ptr()):
            return False
        if (tensor := self._by_address.get(address)) is None or view.tensor.nbytes > tensor.nbytes:
            return False
        # Detached, so that its memory lasts even if the tensor is given other data.
        view.tensor = view.tensor.detach()
        self._watched.append((tensor, tensor._version + view.tensor._version, address, view.tensor))
        if view.tensor.is_cuda:
            view.stream = self._side_stream(view.tensor.device)
        return True

    def watch(self) -> None:
        for tensor, version, address, held in self._watched:
            # A DTensor and its shard each have a version.
            if (
                tensor._version + held._version != version
                or getattr(tensor, "_local_tensor", tensor).data_ptr() != address
            ):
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
    """Of any optimizer, since one in the state may wrap another. Returns what ends that."""
    return register_optimizer_step_pre_hook(lambda *_: wait()).remove
