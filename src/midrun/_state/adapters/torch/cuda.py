"""Copying to and from a GPU on midrun's own threads."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from midrun._array.views import Pinner
from midrun._errors import warn


def synchronize(leaves: Iterable[Any]) -> None:
    """Wait for every stream of the GPUs in use, if there is a tensor among the leaves.

    Waiting for a tensor's current stream is not enough. Another stream may be writing to it, as where an average of the
    weights is updated on the side, and a pinned tensor in host memory may be the target of a queued copy.
    """
    if torch.cuda.is_initialized() and any(isinstance(each, torch.Tensor) for each in leaves):
        for index in filter(torch.cuda.memory_reserved, range(torch.cuda.device_count())):
            torch.cuda.synchronize(index)


@contextmanager
def on_stream(stream: Any) -> Iterator[None]:
    """Run on this stream, and on its device.

    A new thread starts on device 0. Leaving the stream's context alone would switch back to that, and so create a CUDA
    context there.
    """
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


class CudaPinner(Pinner):
    """Pins staging memory, so that the GPU can copy to it directly."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_pinned = device, False

    def pin(self, address: int, size: int) -> None:
        portable = 1  # pinned for every device
        status = self._call(lambda runtime: runtime.cudaHostRegister(address, size, portable))
        self._is_pinned = status == 0
        if not self._is_pinned:
            warn(
                f"could not pin {size >> 20} MiB of staging memory (CUDA error {status}); saves will stall for longer."
            )

    def unpin(self, address: int) -> None:
        if self._is_pinned:
            self._call(lambda runtime: runtime.cudaHostUnregister(address))

    def _call(self, function: Callable[[Any], Any]) -> int | None:
        """Call the CUDA runtime on a short-lived thread, and return the status.

        CUDA keeps a failure as the thread's last error, which that thread's next kernel launch would raise.
        """
        statuses = []

        def work() -> None:
            with torch.cuda.device(self._device):
                statuses.append(int(function(torch.cuda.cudart())))

        thread = threading.Thread(target=work, name="midrun-pin")
        try:
            thread.start()
        except RuntimeError:  # during exit, when no kernel follows
            work()
        else:
            thread.join()
        return next(iter(statuses), None)
