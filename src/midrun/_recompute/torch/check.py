"""Comparing a region's recomputed values with those of its forward, through small samples.

A region's first calls are checked in detail, so that an error can name the module at fault. Every later call is checked
by its outputs and the norm of each saved activation, since a cause may first act after a warm-up.
"""

import functools
import itertools
import math
import sys
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import Parameter
from torch.utils.weak import WeakIdKeyDictionary

from midrun._errors import RecomputeMismatch
from midrun._recompute.options import FIRST_CALLS, enter_region
from midrun._recompute.torch import compat
from midrun._recompute.torch.arrays import checksum, is_plain, quietly, with_kernels

_ELEMENTS = 512
_LAST_BITS = 2e-6  # the tolerance where kernels are deterministic
_passed_calls = WeakIdKeyDictionary()  # by region
_deferred: dict[int, list[tuple["Check", list["_Sample"], list[torch.Tensor]]]] = {}  # by backward's id

CAUSES = (
    "It depends on something that midrun cannot capture: most likely a thread-local, a closure's dict, an iterator or "
    "the clock, a large weight that was changed through .data, or an optimizer that steps in forward. Pass that in as "
    "an argument, keep it in an attribute or a buffer, or move it out of the region."
)


class _Sample(NamedTuple):
    values: torch.Tensor  # some elements, then the norm of all
    tolerance: float
    is_decisive: bool  # if not, it may be uninitialized scratch memory, and only helps to locate a fault
    module: Any


_NOTHING = _Sample(torch.empty(0, device="cpu"), 0, False, None)


class History:
    """How many calls of a region have been recomputed without a fault, in training or in evaluation."""

    def __init__(self, fn: Callable[..., Any], modules: list[Any]) -> None:
        self._counts: Counter[bool] = _passed_calls.setdefault(_identity(fn), Counter())
        self._mode = all(getattr(module, "training", True) for module in modules)
        self.is_new = self._counts[self._mode] < FIRST_CALLS

    def add(self) -> None:
        self._counts[self._mode] += 1


def forget(module: Any) -> None:
    _passed_calls.pop(module, None)


class Check:
    """Takes samples in both runs of one call, and raises `RecomputeMismatch` if they differ."""

    def __init__(self, fn: Callable[..., Any], modules: list[Any], history: History, *, detailed: bool = True) -> None:
        self._fn, self._modules, self._history, self._detailed = fn, modules, history, detailed
        self.causes, self.exact = CAUSES, False
        self._saved: list[_Sample] = []
        self._outputs: list[_Sample] = []
        self._again: list[_Sample] = []
        self._uncopied: list[tuple[Any, _Sample]] = []

    def saved(self, tensor: torch.Tensor, *, again: bool) -> None:
        samples = self._again if again else self._saved
        if self._detailed:
            samples.append(_sample(tensor, tensor.requires_grad, current_module()))
        else:
            # Only activations: a changed weight shows in them, and other tensors may be uninitialized scratch memory.
            is_activation = tensor.requires_grad and not isinstance(_unviewed(tensor), Parameter)
            samples.append(_sample(tensor, True, None, elements=False) if is_activation else _NOTHING)

    def returned(self, output: Any) -> None:
        self._outputs = _sample_output(output)

    def begin_again(self, uncopied: list[Any]) -> None:
        """If the replay changes one of the `uncopied` arrays, so did the forward, and it is now changed twice."""
        self._again, self._uncopied = [], [(array, _sample_bits(array)) for array in uncopied]

    def compare(self, output: Any) -> None:
        then = [*self._saved, *self._outputs, *(sample for _, sample in self._uncopied)]
        now = [*self._again, *_sample_output(output), *(_sample_bits(array) for array, _ in self._uncopied)]
        if len(then) != len(now):
            raise mismatch(self._fn, "returned another number of tensors")
        pairs = [pair for pair in zip(then, now, strict=True) if pair[0] is not _NOTHING and pair[1] is not _NOTHING]
        then = [sample for sample, _ in pairs]
        values = [pair[side].values for side in (0, 1) for pair in pairs]
        if not compat.is_in_backward() or all(each.is_cpu for each in values):
            self._judge(then, _fetch(values))
            return
        # Each fetch waits for the device, and on XLA compiles a program, so one serves the whole backward.
        if _deferred.keys() != {task := compat.backward_id()}:
            _deferred.clear()
            compat.after_backward(functools.partial(_judge_deferred, task))
        _deferred.setdefault(task, []).append((self, then, values))

    def _judge(self, samples: list[_Sample], fetched: Iterator[Any]) -> None:
        then, now = (list(itertools.islice(fetched, len(samples))) for _ in range(2))
        differences = [
            _difference(a, b, 0 if self.exact else sample.tolerance)
            for a, b, sample in zip(then, now, samples, strict=True)
        ]
        if worst := max(
            (difference for difference, sample in zip(differences, samples, strict=True) if sample.is_decisive),
            default=0,
        ):
            first = next(number for number, difference in enumerate(differences) if difference)
            place = self._locate(samples[first - 1].module if first else None, samples[first].module)
            where = f", first in {place}" if self._detailed else " (check=True finds the module)"
            raise mismatch(self._fn, f"gave other values, by {worst:.2g} of their size{where}", self.causes)
        self._history.add()

    def _locate(self, last_good: Any, first_bad: Any) -> str:
        """A module's fault shows in what the next one saves, so name those in between too."""
        names: dict[int, tuple[str, Any]] = {}
        for root in self._modules:
            for name, module in root.named_modules():
                names.setdefault(
                    id(module), (f"{name} ({type(module).__name__})" if name else type(module).__name__, module)
                )
        order = list(names)
        start = order.index(id(last_good)) if id(last_good) in names else 0
        stop = order.index(id(first_bad)) if id(first_bad) in names else 0
        place = names[id(first_bad)][0] if id(first_bad) in names else "its own code or its output"
        between = [
            names[key][0]
            for key in order[start : stop if stop > start else None]
            if not any(True for _ in names[key][1].children())
        ]
        between = [name for name in between if name != place]
        return place + (f", or before that in {', '.join(between[:4])}" if between else "")


def mismatch(fn: Callable[..., Any], finding: str, causes: str = CAUSES) -> RecomputeMismatch:
    return RecomputeMismatch(
        f"Run again in backward, {describe(fn)} {finding}. The gradients would be wrong.\n{causes}"
    )


def describe(fn: Any) -> str:
    module = module_of(fn)
    return str(getattr(_unwrapped(fn), "__qualname__", type(fn).__name__) if module is None else type(module).__name__)


def module_of(fn: Any) -> Any:
    """The module that `fn` is, or is a method of."""
    inner = _unwrapped(fn)
    owner = getattr(inner, "__self__", inner)
    if (
        isinstance(fn, functools.partial)
        and fn.args
        and "." in getattr(inner, "__qualname__", "").rpartition("<locals>.")[2]
    ):
        owner = owner if isinstance(owner, torch.nn.Module) else fn.args[0]
    return owner if isinstance(owner, torch.nn.Module) else None


def _unwrapped(fn: Any) -> Any:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return fn


def current_module() -> Any:
    """The innermost module of the region whose `forward` is running. Hooks would change what the modules do."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not enter_region.__code__:
        if frame.f_code.co_name == compat.MODULE_CALL:
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None


def _identity(fn: Any) -> Any:
    """The key of a region's history: its module or its code, since a closure is a new object at each call."""
    module = module_of(fn)
    return getattr(_unwrapped(fn), "__code__", type(_unwrapped(fn))) if module is None else module


def _unviewed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if (base := compat.view_base(tensor)) is None else base


def _sample_output(output: Any) -> list[_Sample]:
    return [_sample(leaf, True, None) for leaf in compat.tree_leaves(output) if isinstance(leaf, torch.Tensor)]


def _sample_bits(array: Any) -> _Sample:
    return _Sample(checksum(array), 0, True, None)


def _sample(tensor: Any, is_decisive: bool, module: Any, *, elements: bool = True) -> _Sample:
    """The tensor's norm, and some `elements`. They stay on its device."""
    inexact = tensor.is_floating_point() or tensor.is_complex()
    tolerance = 0.3 * torch.finfo(tensor.dtype).eps ** 0.5 if inexact and tensor.itemsize > 1 else 0.0
    if tensor.is_cpu or torch.are_deterministic_algorithms_enabled():
        tolerance = min(tolerance, _LAST_BITS)
    with quietly():
        tensor = (
            torch.from_numpy(np.array(tensor.jax(), np.float32))
            if hasattr(tensor, "jax")
            else compat.local(tensor).detach()
        )
        if not is_plain(tensor) or not tensor.numel() or (inexact and tensor.itemsize == 1):
            return _Sample(torch.empty(0, device="cpu"), 0, False, module)
        tensor = with_kernels(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor)
        wide = torch.float64 if tensor.dtype == torch.float64 else torch.float32
        # On a CPU the norm of a whole tensor takes one thread, and those of its rows take all.
        by_rows = inexact and tensor.is_cpu and tensor.ndim > 1 and tensor.shape[-1] >= 32
        parts = torch.linalg.vector_norm(tensor, dim=-1).to(wide) if by_rows else tensor
        norm = (torch.linalg.vector_norm(parts) if inexact else tensor.count_nonzero()).to(wide).reshape(1)
        if not elements:
            return _Sample(norm, tolerance, is_decisive, module)
        # A prime stride, so as not to keep to one column.
        positions = torch.arange(min(_ELEMENTS, tensor.numel()), device=tensor.device) * 2_147_483_647
        shape = tensor.shape or (1,)
        index = [positions // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]
        some = torch.atleast_1d(tensor)[tuple(index)]
        return _Sample(torch.cat([some.to(wide), norm]), tolerance, is_decisive, module)


def _judge_deferred(task: int) -> None:
    waiting = _deferred.pop(task, [])
    fetched = _fetch([each for _, _, values in waiting for each in values])
    for check, samples, _ in waiting:
        check._judge(samples, fetched)


def _fetch(tensors: list[torch.Tensor]) -> Iterator[Any]:
    """As NumPy arrays, with one transfer for each device."""
    groups, parts = defaultdict[Any, list[torch.Tensor]](list), {}
    for tensor in tensors:
        groups[tensor.device].append(tensor)
    with quietly():
        for device, group in groups.items():
            parts[device] = iter(np.split(torch.cat(group).cpu().numpy(), np.cumsum([len(each) for each in group])))
    return (next(parts[tensor.device]) for tensor in tensors)


def _difference(a: Any, b: Any, tolerance: float) -> float:
    """The relative difference, or 0 if it is within rounding."""
    if a.shape != b.shape or not a.size:
        return float(a.shape != b.shape)
    if a.tobytes() == b.tobytes():
        return 0.0
    x, y = (np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (a, b))
    with np.errstate(all="ignore"):
        difference = max(
            float(np.abs(x[part] - y[part]).max() / max(np.abs(x[part]).max(), np.abs(y[part]).max(), 1e-300))
            for part in (slice(-1), slice(-1, None))[len(x) == 1 :]
        )
    return difference if difference > tolerance else 0.0
