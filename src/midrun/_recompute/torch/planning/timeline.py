"""The memory of a step over time, from the allocator's own events. Time counts those events, and marks between them."""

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
from torch._C._profiler import _ExtraFields_Allocation, _RecordFunctionFast

_MARK, _MODULE = "midrun mark ", "module "


def named(name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What the call allocates is put down to this module."""
    with _RecordFunctionFast(_MODULE + (name or "(the model)")):
        return fn(*args, **kwargs)


@dataclass(eq=False)
class Allocation:
    size: int
    start: int
    end: int
    maker: str  # the outermost module or operation


class Timeline:
    def __init__(self, device: torch.device) -> None:
        self._device, self._marks = device, itertools.count()
        self._times: dict[int, int] = {}
        self._by_address: dict[int, list[Allocation]] = defaultdict(list)
        self.level = np.zeros(1, np.int64)

    def mark(self) -> int:
        """`time` later says when this was."""
        mark = next(self._marks)
        with _RecordFunctionFast(f"{_MARK}{mark}"):
            return mark

    def time(self, mark: int | None) -> int:
        """What never happened comes last."""
        return self._times.get(-1 if mark is None else mark, len(self.level) - 1)

    def allocation(self, address: int, mark: int) -> Allocation | None:
        """What lay there at that time, if the step had made it."""
        known, time = self._by_address.get(address, []), self.time(mark)
        at = bisect.bisect(known, time, key=lambda each: each.start)
        return known[at - 1] if at and known[at - 1].end > time else None

    @contextmanager
    def recording(self, gradients: set[int]) -> Iterator[None]:
        """`gradients` has their addresses by the end. The budget leaves them out."""
        if torch._C._autograd._profiler_enabled():
            raise RuntimeError("plan_recompute() measures with torch's profiler, which is in use. Plan outside it.")
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
            yield
        self._read(profiler.kineto_results.experimental_event_tree(), gradients)

    def holders(self) -> list[tuple[str, int]]:
        """Of the peak, largest first."""
        time, sizes = int(self.level.argmax()), Counter[str]()
        for each in itertools.chain.from_iterable(self._by_address.values()):
            if each.start <= time < each.end:
                sizes[re.sub(r"(?<=[. ])\d+\b", "*", each.maker.rpartition(":")[2].strip())] += each.size
        return sizes.most_common()

    def _read(self, roots: list[Any], gradients: set[int]) -> None:
        events, todo = [], [(root, root.name) for root in reversed(roots)]
        while todo:
            event, maker = todo.pop()
            if (name := event.name).startswith(_MARK):
                events.append((event.start_time_ns, int(name.removeprefix(_MARK)), maker))
            elif name == "[memory]" and isinstance(fields := event.extra_fields, _ExtraFields_Allocation):
                events += [(event.start_time_ns, fields, maker)] * (fields.device == self._device)  # type: ignore[list-item]
            else:
                # Wrappers such as DDP's put their name around everything.
                outer = "::" in maker or maker.startswith(_MODULE)
                maker = name if name.startswith(_MODULE) else maker
                todo += [(child, maker if outer else child.name) for child in reversed(event.children)]
        events.sort(key=lambda event: event[0])
        live: dict[int, Allocation] = {}
        what: Any
        for time, (_, what, maker) in enumerate(events, 1):
            if isinstance(what, int):
                self._times[what] = time
            elif what.alloc_size > 0:
                live[what.ptr] = Allocation(what.alloc_size, time, len(events) + 1, maker)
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
