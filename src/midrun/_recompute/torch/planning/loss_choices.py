"""The loss's choices, and what each would do to the measured step, which took the one with the least memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from midrun._recompute.torch import compat
from midrun._recompute.torch.planning import ops
from midrun._recompute.torch.planning.choices import Cost
from midrun._recompute.torch.planning.timeline import Timeline, named

PLAIN, CHUNKS, REMAKE = CHOICES = ("keep", "loss in chunks", "logits too")


class LogitsChanged(Exception):
    """The step changes the logits in place before backward, which only torch's own loss allows."""


class LossCall:
    """One call of the loss. All times are marks on the timeline."""

    def __init__(self, timeline: Timeline, logits: Tensor, upcast: bool, flops: int) -> None:
        self._timeline, self._flops = timeline, flops
        self._address, self._size = logits.untyped_storage().data_ptr(), logits.nbytes
        self.shapes = [list(logits.shape)]
        self._storage_size = logits.untyped_storage().nbytes()
        device = logits.device.type
        is_widened = upcast or (torch.is_autocast_enabled(device) and logits.itemsize < 4)
        self._wide = logits.numel() * 4 if is_widened else logits.nbytes  # of each of the plain loss's tensors
        self._sample = logits.new_empty(0)
        self._start = self._end = timeline.mark()
        self._backward: list[int] = []
        self._retains = False
        self._version_probe, self._version = ops.version_probe(logits), compat.version(logits)

    def run(self, logits: Tensor, call: Callable[[], Tensor | None]) -> Tensor | None:
        loss: Tensor | None = named("the loss", call)
        self._end = self._timeline.mark()
        if loss is not None and loss.requires_grad:
            loss.register_hook(self._on_backward)
            logits.register_hook(self._on_backward)
        return loss

    def _on_backward(self, _: Any) -> None:
        if not self._backward and compat.version(self._version_probe) != self._version:
            raise LogitsChanged
        self._backward.append(self._timeline.mark())
        self._retains |= compat.backward_retains_graph()

    def _times(self) -> tuple[int, int, int, int, int]:
        """When its forward began and ended, when the logits were freed, and when its backward began and ended."""
        time, made = self._timeline.time, self._timeline.allocation(self._address, self._start)
        first, last = (self._backward[0], self._backward[-1]) if self._backward else (None, None)
        return time(self._start), time(self._end), made.end if made else time(None), time(first), time(last)

    def spans(self) -> list[tuple[int, int]]:
        start, end, freed, first, last = self._times()
        return [(start, max(end, freed) if freed <= first else end), (first, last)]

    def difference(self, choice: str) -> NDArray[np.int64]:
        """How much more memory than the measured step this choice would use, at each time."""
        more, (start, end, freed, first, last) = np.zeros(len(self._timeline.level), np.int64), self._times()
        released = self._timeline.time(None) if self._retains else first
        if choice == PLAIN:
            more[start:end] += self._wide * (1 + (self._wide != self._size))  # an upcast copy, and the log-softmax
            more[end:released] += self._wide
            more[first:last] += 3 * self._wide - self._size  # the log-softmax and two gradients
        elif choice == CHUNKS and self._flops:
            # Logits that were gone by backward become the gradient, as those that were made again did.
            more[freed : max(released, last if freed > first else 0)] += self._storage_size
        return more

    def cost(self, choice: str) -> Cost:
        flops, moved = (
            self._flops * (choice == REMAKE),
            (choice != PLAIN) * self._wide + (choice == REMAKE) * self._size,
        )
        return Cost(ops.seconds(ops.Kind("", False, ()), self._sample, flops, moved) * (choice != PLAIN), flops, moved)
