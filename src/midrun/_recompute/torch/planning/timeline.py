"""The memory of a step over time, from the allocator's events in torch's profiler.

"Time" is the index of an event: an allocation, a free, or a mark that midrun has set to find a moment again.
"""

import bisect
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from midrun._recompute.torch import compat

_MARK, _MODULE = "midrun mark ", "module "


def named(name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn`, and attribute what it allocates to the module of this name."""
    with compat.record_function(_MODULE + (name or "(the model)")):
        return fn(*args, **kwargs)


@dataclass(eq=False)
class Allocation:
    size: int
    start: int
    end: int
    owner: str  # the outermost module or operation


class Timeline:
    def __init__(self, device: torch.device) -> None:
        self._device, self._marks = device, itertools.count()
        self._times: dict[int, int] = {}
        self._by_address: dict[int, list[Allocation]] = defaultdict(list)
        self.level = np.zeros(1, np.int64)

    def mark(self) -> int:
        """Mark this moment. After the recording, `time` says when it was."""
        mark = next(self._marks)
        with compat.record_function(f"{_MARK}{mark}"):
            return mark

    def time(self, mark: int | None) -> int:
        """The time of a mark. None, for what never happened, gives the end."""
        return self._times.get(-1 if mark is None else mark, len(self.level) - 1)

    def allocation(self, address: int, mark: int) -> Allocation | None:
        """The allocation at this address at that moment, unless it is older than the step."""
        known, time = self._by_address.get(address, []), self.time(mark)
        at = bisect.bisect(known, time, key=lambda each: each.start)
        return known[at - 1] if at and known[at - 1].end > time else None

    @contextmanager
    def recording(self, gradients: set[int]) -> Iterator[None]:
        """By the end of the block, `gradients` must hold their addresses. They do not count towards the budget."""
        if compat.is_profiling():
            raise RuntimeError("plan_recompute() measures with torch's profiler, which is in use. Plan outside it.")
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
            yield
        self._read(profiler.kineto_results.experimental_event_tree(), gradients)

    def peak_owners(self) -> list[tuple[str, int]]:
        """How many bytes each module or operation holds at the peak, largest first."""
        time, sizes = int(self.level.argmax()), Counter[str]()
        for each in itertools.chain.from_iterable(self._by_address.values()):
            if each.start <= time < each.end:
                sizes[re.sub(r"(?<=[. ])\d+\b", "*", each.owner.rpartition(":")[2].strip())] += each.size
        return sizes.most_common()

    def _read(self, roots: list[Any], gradients: set[int]) -> None:
        events, todo = [], [(root, root.name) for root in reversed(roots)]
        while todo:
            event, owner = todo.pop()
            if (name := event.name).startswith(_MARK):
                events.append((event.start_time_ns, int(name.removeprefix(_MARK)), owner))
            elif name == "[memory]" and isinstance(fields := event.extra_fields, compat.AllocationFields):
                events += [(event.start_time_ns, fields, owner)] * (fields.device == self._device)
            else:
                # Wrappers such as DDP's put their name around everything.
                outer = "::" in owner or owner.startswith(_MODULE)
                owner = name if name.startswith(_MODULE) else owner
                todo += [(child, owner if outer else child.name) for child in reversed(event.children)]
        events.sort(key=lambda event: event[0])
        live: dict[int, Allocation] = {}
        what: Any
        for time, (_, what, owner) in enumerate(events, 1):
            if isinstance(what, int):
                self._times[what] = time
            elif what.alloc_size > 0:
                live[what.ptr] = Allocation(what.alloc_size, time, len(events) + 1, owner)
                self._by_address[what.ptr].append(live[what.ptr])
            elif what.ptr in live:
                live.pop(what.ptr).end = time
        # Where gradients are there already, a new one is added to them and freed.
        for address in gradients & live.keys():
            live[address].end = live[address].start + 1
        changes = np.zeros(len(events) + 2, np.int64)
        for each in itertools.chain.from_iterable(self._by_address.values()):
            changes[each.start] += each.size
            changes[each.end] -= each.size
        self.level = changes.cumsum()
