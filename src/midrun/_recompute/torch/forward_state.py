"""Everything that a region can see, as it was when the region began."""

import contextvars
import itertools
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch

from midrun._errors import RecomputeMismatch
from midrun._introspect import global_rng
from midrun._introspect.contents import Contents, holds
from midrun._introspect.kinds import is_transformer_engines
from midrun._introspect.walk import set_items
from midrun._recompute.options import Options, thread
from midrun._recompute.torch.arrays import Arrays, quietly
from midrun._recompute.torch.reachable import HUGE, Reach
from midrun._recompute.torch.settings import Settings

R = TypeVar("R")

_ABSENT = object()
_one_at_a_time = threading.RLock()  # backward has a thread for each device, and much of a world is global


class World:
    def __init__(self, reach: Reach, inputs: list[torch.Tensor], options: Options, *, is_new: bool) -> None:
        self._settings, self._context = Settings(), contextvars.copy_context()
        reach.add(self._settings.objects())
        self.modules, self._containers, self._objects = reach.modules, reach.containers, reach.objects
        huge = {id(each): each for each in reach.shared if isinstance(each, list | dict) and len(each) > HUGE}
        self._lengths = [(each, len(each)) for each in huge.values()]
        self._shared = [Contents(each) for each in reach.shared if id(each) not in huge]
        self._slots = reach.globals + [(vars(holder), name) for holder, name in reach.holders]
        self._slots += [(vars(module), "training") for module in self.modules if is_transformer_engines(module)]
        self._generators: list[tuple[Any, Any]] = [(handle.get, handle.set) for handle in reach.generators]
        if (tracker := options.engine.get("get_rng_state_tracker")) is not None:
            self._generators.append((partial(_tracker_states, tracker()), partial(_set_tracker_states, tracker())))
        self._generators.append((global_rng.get_rng_states, global_rng.set_rng_states))
        self._arrays = Arrays(
            reach.arrays, reach.distant_arrays, inputs, is_new=is_new, careful=options.check is not False
        )
        self._then = self._read()
        self._unlink(self._then[0])

    def end_forward(self) -> None:
        self._arrays.end_forward()
        self._adopt_shared()
        # The others are left alone, since a loader's thread or another device's may be drawing from them.
        then, now = self._then[3][-1], global_rng.get_rng_states()
        drawn_from = [name for name in then if pickle.dumps(then[name]) != pickle.dumps(now.get(name))]
        self._then[3][-1] = {name: then[name] for name in drawn_from}
        self._generators[-1] = partial(_global_states, drawn_from), global_rng.set_rng_states

    def _adopt_shared(self) -> None:
        """Replay what the forward has changed, such as a list of auxiliary losses. The rest may be another thread's."""
        for each in self._shared:
            if not each.is_same():
                self._objects.append(each.obj)
                self._then[1].append(each)
                self._unlink([each.then])
        for container, length in self._lengths:
            if len(container) > length:
                self._containers.append(container)
                self._then[0].append(_start_of(container, length))
        self._shared, self._lengths = [], []

    def uncopied(self) -> list[Any]:
        """The arrays that a change through `.data` would leave without a trace."""
        return self._arrays.uncopied

    def replay(self, work: Callable[[], R]) -> R:
        """Run `work` in this world, and leave the present one as it is."""
        if (tensor := self._arrays.lost()) is not None:
            raise RecomputeMismatch(
                f"{self._name(tensor)} was changed in place after its region began, so the region cannot be computed "
                "again. Change a copy of it, or change it after backward."
            )
        with (
            _one_at_a_time,
            self._as_it_was(),
            self._arrays.as_they_were(),
            self._settings.as_they_were(),
            torch.enable_grad(),
        ):
            return self._context.copy().run(work)

    def restore(self) -> None:
        """Go back to this world, for good."""
        self._adopt_shared()
        self._write(*self._then)
        self._arrays.restore()
        if (tensor := self._arrays.lost()) is not None:
            raise RecomputeMismatch(
                f"{self._name(tensor)} was changed in place by the step, and is too large to have been kept. "
                "Leave that change out of the step."
            )

    @contextmanager
    def _as_it_was(self) -> Iterator[None]:
        now, recomputing = self._read(), thread.recomputing
        try:
            self._write(*self._then)
            thread.recomputing = True
            yield
        finally:
            thread.recomputing = recomputing
            self._write(*now)

    def _read(self) -> tuple[list[Any], list[Any], list[Any], list[Any]]:
        return (
            list(map(_copy, self._containers)),
            list(map(Contents, self._objects)),
            [holder.get(name, _ABSENT) for holder, name in self._slots],
            [get() for get, _ in self._generators],
        )

    def _write(self, contents: list[Any], objects: list[Contents], slots: list[Any], states: list[Any]) -> None:
        for container, items in zip(self._containers, contents, strict=True):
            if (items or container) and not holds(container, items or ()):
                set_items(container, items or ())
        for each in objects:
            each.put_back()
        for (holder, name), value in zip(self._slots, slots, strict=True):
            if value is not _ABSENT:
                holder[name] = value
            else:
                holder.pop(name, None)
        for (_, put), state in zip(self._generators, states, strict=True):
            put(state)

    def _unlink(self, contents: list[Any]) -> None:
        """An activation that a module has kept would keep its graph, that graph its world, and so on back."""
        views: dict[int, torch.Tensor] = {}
        for items in filter(None, contents):
            for key, value in items.items() if type(items) is dict else enumerate(items):
                if type(value) is torch.Tensor and value.grad_fn is not None:
                    if id(value) not in views:
                        with quietly():
                            views[id(value)] = value.detach().requires_grad_()
                        self._arrays.replace(value, views[id(value)])
                    items[key] = views[id(value)]

    def _name(self, tensor: torch.Tensor) -> str:
        for module in self.modules:
            for name, value in (*module.named_parameters(), *module.named_buffers(), *vars(module).items()):
                if value is tensor:
                    return f"{type(module).__name__}.{name}"
        return f"A tensor of shape {list(tensor.shape)}"


def _global_states(names: list[str]) -> dict[str, Any]:
    states = global_rng.get_rng_states()
    return {name: states[name] for name in names}


def _tracker_states(tracker: Any) -> dict[str, Any]:
    """Its states are tensors, or live generators."""
    states = tracker.get_states().items()
    return {name: (each, each.get_state() if isinstance(each, torch.Generator) else None) for name, each in states}


def _set_tracker_states(tracker: Any, states: dict[str, Any]) -> None:
    tracker.set_states(
        {name: each if state is None else each.set_state(state) for name, (each, state) in states.items()}
    )


def _copy(container: Any) -> Any:
    return (dict(container) if isinstance(container, dict) else list(container)) if container else None


def _start_of(container: Any, length: int) -> Any:
    if isinstance(container, dict):
        return dict(itertools.islice(container.items(), length))
    return list(itertools.islice(container, length))
