"""Everything that a region can see, as it was when the region began."""

import contextvars
import operator
import pickle
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import torch

from midrun import _frameworks
from midrun._errors import RecomputeMismatch
from midrun._recompute.arrays import Arrays, quietly
from midrun._recompute.options import Options, thread
from midrun._recompute.reach import Reach, is_engine
from midrun._recompute.settings import Settings

R = TypeVar("R")

_ABSENT = object()
_one_at_a_time = threading.RLock()  # backward has a thread for each device, and much of a world is global


class World:
    def __init__(self, reach: Reach, inputs: list[torch.Tensor], options: Options, *, is_new: bool) -> None:
        self._settings, self._context = Settings(), contextvars.copy_context()
        reach.add(self._settings.objects())
        self.modules, self._containers, self._cells = reach.modules, reach.containers, reach.cells
        self._slots = reach.globals + [(vars(holder), name) for holder, name in reach.holders]
        self._slots += [(vars(module), "training") for module in self.modules if is_engine(module)]
        self._generators: list[tuple[Any, Any]] = [(controls.get, controls.set) for controls in reach.generators]
        if (tracker := options.engine.get("get_rng_state_tracker")) is not None:
            self._generators.append((partial(_tracker_states, tracker()), partial(_set_tracker_states, tracker())))
        self._generators.append((_frameworks.get_generators, _frameworks.set_generators))
        self._arrays = Arrays(reach.arrays, inputs, is_new=is_new, careful=options.check is not False)
        self._then = self._read()
        self._unlink(self._then[0])

    def end_forward(self) -> None:
        self._arrays.end_forward()
        # The others are left alone, since a loader's thread or another device's may be drawing from them.
        then, now = self._then[3][-1], _frameworks.get_generators()
        drawn_from = [name for name in then if pickle.dumps(then[name]) != pickle.dumps(now.get(name))]
        self._then[3][-1] = {name: then[name] for name in drawn_from}
        self._generators[-1] = partial(_global_states, drawn_from), _frameworks.set_generators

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
            [(dict(each) if isinstance(each, dict) else list(each)) if each else None for each in self._containers],
            [_contents(cell) for cell in self._cells],
            [holder.get(name, _ABSENT) for holder, name in self._slots],
            [get() for get, _ in self._generators],
        )

    def _write(self, contents: list[Any], cells: list[Any], slots: list[Any], states: list[Any]) -> None:
        for container, items in zip(self._containers, contents, strict=True):
            if (items or container) and not _holds(container, items or ()):
                _refill(container, items or ())
        for cell, value in zip(self._cells, cells, strict=True):
            if value is not _ABSENT:
                cell.cell_contents = value
            else:
                with suppress(AttributeError, ValueError):
                    del cell.cell_contents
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
    states = _frameworks.get_generators()
    return {name: states[name] for name in names}


def _tracker_states(tracker: Any) -> dict[str, Any]:
    """Its states are tensors, or live generators."""
    states = tracker.get_states().items()
    return {name: (each, each.get_state() if isinstance(each, torch.Generator) else None) for name, each in states}


def _set_tracker_states(tracker: Any, states: dict[str, Any]) -> None:
    tracker.set_states(
        {name: each if state is None else each.set_state(state) for name, (each, state) in states.items()}
    )


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except (AttributeError, ValueError):
        return _ABSENT


def _holds(container: Any, items: Any) -> bool:
    if len(container) != len(items) or not all(map(operator.is_, container, items)):
        return False
    return not isinstance(container, dict) or all(map(operator.is_, container.values(), items.values()))


def _refill(container: Any, items: Any) -> None:
    """By the built-in type's own methods: those of a subclass may track or refuse changes."""
    if type(container) is dict and list(container) == list(items):
        container.update(items)  # never empty, for another thread that reads an object's attributes
        return
    base: Any = next(kind for kind in (OrderedDict, dict, list, set, deque) if isinstance(container, kind))
    base.clear(container)
    if isinstance(container, dict):
        for key in items:
            base.__setitem__(container, key, items[key])
    else:
        (base.update if base is set else base.extend)(container, items)
