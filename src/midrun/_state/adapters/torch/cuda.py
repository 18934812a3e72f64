"""Copying to and from a GPU on midrun's own threads."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from midrun._array.views import Pinner
from midrun._errors import warn


@contextmanager
def on_stream(stream: Any) -> Iterator[None]:
    """A new thread starts on device 0. Leaving a stream's context would set that, and so make a CUDA context there."""
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


class CudaPinner(Pinner):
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
        """On a thread of its own: a failure stays as its thread's last error, which the next kernel launch raises."""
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
