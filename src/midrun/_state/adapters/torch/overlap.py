"""Parameters and slots rest until the next optimizer step, so a save can copy them during forward and backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from midrun._array.views import Window
from midrun._errors import CheckpointError
from midrun._state.adapters.torch.tensor import TensorWindow


class Resting:
    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        tensors = [parameter for each in optimizers for group in each.param_groups for parameter in group["params"]]
        for slots in (slots for each in optimizers for slots in each.state.values() if type(slots) is dict):
            tensors += [slot for slot in slots.values() if isinstance(slot, torch.Tensor) and slot.ndim]
        inner = ((getattr(tensor, "_local_tensor", tensor), tensor) for tensor in tensors)
        self._by_address = {local.data_ptr(): tensor for local, tensor in inner if local.is_cpu or local.is_cuda}
        self._watched: list[tuple[torch.Tensor, int, int, Any]] = []
        self._streams: dict[torch.device, Any] = {}

    def can_wait(self, window: Window) -> bool:
        if not isinstance(window, TensorWindow) or not (address := window.tensor.data_ptr()):
            return False
        if (tensor := self._by_address.get(address)) is None or window.tensor.nbytes > tensor.nbytes:
            return False
        # Detached, so that its memory lasts even if the tensor is given other data.
        window.tensor = window.tensor.detach()
        self._watched.append((tensor, tensor._version + window.tensor._version, address, window.tensor))
        if window.tensor.is_cuda:
            window.stream = self._side_stream(window.tensor.device)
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
