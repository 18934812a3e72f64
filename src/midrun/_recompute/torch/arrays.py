"""The values of the tensors and NumPy arrays that a region can reach, as they were when its forward pass began.

Version counters miss BatchNorm's statistics and any change through `.data`, and a copy of everything would cost the
memory that recompute saves. So only small frozen arrays are always copied. Others get a *tentative* copy, which is
compared after the forward pass and kept only if the array has changed:

- at every call, float buffers and frozen arrays of moderate size;
- in a region's first calls, all the rest. An array that changed then is always copied from then on.

Any other change cannot be rolled back. `lost` or the `Check` finds it, and it is an error.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from midrun._introspect.digests import digest
from midrun._recompute.torch import compat

_SMALL = 64 << 10
_FEW = 64  # more distant arrays than this are a log of outputs, and are copied only in the first calls
_MODERATE = 1 << 20
_TENTATIVE_BYTES = 256 << 20  # for each call
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WELL_SUPPORTED = {*_INTEGERS.values(), torch.int8, torch.bool, torch.half, torch.bfloat16, torch.float, torch.double}
_WELL_SUPPORTED |= {torch.complex64, torch.complex128}
_changed_by_regions = WeakIdKeyDictionary()


@contextmanager
def quietly() -> Iterator[None]:
    """For midrun's own operations, which no mode or graph of the user's should see."""
    with compat.without_dispatch_modes(), compat.without_torch_function(), torch.no_grad():
        yield


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded. No kernel runs then, so no value can be looked at."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is a dense tensor with real memory and no dispatch of its own."""
    ordinary = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and tensor.layout is torch.strided
    return ordinary and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


class Arrays:
    """Copies and versions of arrays.

    Args:
        arrays: those that the region may read.
        distant: those that lie deep in shared objects. They matter only if the region itself changes them.
        inputs: the tensors among its arguments. They are new at each call, so earlier calls say nothing about them.
        is_new: whether this is one of the region's first calls.
        careful: whether to make tentative copies after those.
    """

    def __init__(
        self, arrays: list[Any], distant: list[Any], inputs: list[torch.Tensor], *, is_new: bool, careful: bool
    ) -> None:
        self.uncopied: list[Any] = []
        self._copies: list[tuple[Any, Any]] = []
        self._tentative: list[tuple[Any, Any]] = []
        self._inputs, budget = set(map(id, inputs)), _TENTATIVE_BYTES
        self._distant = {id(each) for each in distant if each not in _changed_by_regions}
        with quietly():
            self._versions = {id(each): (each, compat.version(each)) for each in arrays + distant if _has_version(each)}
            arrays = arrays + [
                each for each in distant if is_new or len(distant) <= _FEW or id(each) not in self._distant
            ]
            self._trainable = [(each, each.requires_grad) for each, _ in self._versions.values() if each.is_leaf]
            for array in sorted(arrays, key=lambda each: isinstance(each, torch.nn.Parameter)):
                frozen, changes = not getattr(array, "requires_grad", False), array in _changed_by_regions
                if not (frozen or changes or is_new) or not _can_write(array):
                    continue
                # XLA's copies cost nothing, and comparing them would run its graph.
                lazy = getattr(array, "is_xla", False)
                if changes or (frozen and (array.nbytes <= _SMALL or lazy) and id(array) not in self._distant):
                    self._copies.append((array, _copy(array)))
                    continue
                if lazy or id(array) in self._inputs:
                    continue
                is_due = is_new or (careful and (_is_float_buffer(array) or array.nbytes <= _MODERATE))
                if is_due and array.nbytes <= budget:
                    budget -= array.nbytes
                    self._tentative.append((array, _copy(array)))
                elif frozen:
                    self.uncopied.append(array)

    def end_forward(self) -> None:
        with quietly():
            if self._tentative and is_capturing():
                changed = self._tentative
            else:
                changed = [pair for pair in self._tentative if self._has_new_version(pair[0]) or not _same(*pair)]
                _changed_by_regions.update((array, True) for array, _ in changed)
            self._copies = changed + [
                pair for pair in self._copies if id(pair[0]) not in self._inputs or self._has_new_version(pair[0])
            ]
            self._tentative = []
            copied = {id(array) for array, _ in changed}
            for key in (self._distant - copied) & self._versions.keys():
                if not self._has_new_version(self._versions[key][0]):
                    del self._versions[key]
            self._trainable = [pair for pair in self._trainable if id(pair[0]) not in self._distant]

    def lost(self) -> Any:
        """A tensor that has changed and has no copy, if there is one."""
        copied = {id(array) for array, _ in self._copies + self._tentative}
        with quietly():
            return next(
                (
                    tensor
                    for key, (tensor, _) in self._versions.items()
                    if key not in copied and self._has_new_version(tensor)
                ),
                None,
            )

    def replace(self, tensor: torch.Tensor, view: torch.Tensor) -> None:
        """Watch a detached view in its place."""
        if id(tensor) in self._versions:
            self._versions[id(view)] = view, self._versions.pop(id(tensor))[1]

    @contextmanager
    def rolled_back(self) -> Iterator[None]:
        """Give the arrays their recorded values for the length of a `with` block.

        They are written in place, so views follow. Their versions go back too, for autograd's own checks.
        """
        then = self._recorded()
        with quietly():
            now = [
                (array, _copy(array), None if version is None else compat.version(array)) for array, _, version in then
            ]
        toggled = [(tensor, flag) for tensor, flag in self._trainable if tensor.requires_grad != flag]
        hooks = [(tensor, set(compat.backward_hooks(tensor) or ())) for tensor, _ in self._versions.values()]
        _write(then)
        try:
            for tensor, flag in toggled:
                tensor.requires_grad_(flag)
            yield
        finally:
            for tensor, flag in toggled:
                tensor.requires_grad_(not flag)
            # Remove the hooks that the second run has registered. Those of the forward pass are still there.
            for tensor, known in hooks:
                for key in set(compat.backward_hooks(tensor) or ()) - known:
                    del compat.backward_hooks(tensor)[key]
            _write(now)

    def roll_back(self) -> None:
        _write(self._recorded())

    def _recorded(self) -> list[tuple[Any, Any, int | None]]:
        pairs = self._copies + self._tentative
        return [(array, copy, self._versions.get(id(array), (0, None))[1]) for array, copy in pairs]

    def _has_new_version(self, array: Any) -> bool:
        return id(array) in self._versions and bool(compat.version(array) != self._versions[id(array)][1])


def _is_float_buffer(array: Any) -> bool:
    return type(array) is torch.Tensor and array.is_floating_point()


def _has_version(array: Any) -> bool:
    return isinstance(array, torch.Tensor) and not array.is_inference()


def _can_write(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return bool(array.flags.writeable) and not array.dtype.hasobject and not isinstance(array, np.memmap)
    if array.grad_fn is not None or array.is_inference() or not is_plain(array):
        return False
    if array.is_xla:
        return True
    expanded = any(stride == 0 and size > 1 for stride, size in zip(array.stride(), array.shape, strict=True))
    return not expanded and (array.untyped_storage().nbytes() > 0 or not array.numel())


def _copy(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array.copy()
    return array.clone() if array.dtype in _WELL_SUPPORTED else with_kernels(array).clone().view(array.dtype)


def _same(array: Any, copy: Any) -> bool:
    if isinstance(array, np.ndarray):
        return bool(array.tobytes() == copy.tobytes())
    # Memory that is freed by now was gathered for this forward alone.
    return not _can_write(array) or torch.equal(*(_bits(each) for each in (array, copy)))


def checksum(array: Any) -> torch.Tensor:
    """A checksum of an array's bits, as two floats on its device."""
    with quietly():
        if isinstance(array, np.ndarray):
            total = torch.tensor(hash(digest(array)) & 0xFFFFFFFF, device="cpu")
        elif _can_write(array) and not array.is_complex():
            words = _bits(array.detach())
            total = words.sum(dtype=words.dtype).long()  # it may wrap; a wider type would take a copy
        else:
            total = torch.tensor(0, device="cpu")
        return torch.stack([total & 0xFFFF, total >> 16 & 0xFFFF]).float()


def with_kernels(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, viewed as integers if its dtype has few kernels, like the uint64 of flash attention's seed."""
    return tensor if tensor.dtype in _WELL_SUPPORTED else tensor.view(_INTEGERS[tensor.itemsize])


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    is_float = tensor.is_floating_point() and not tensor.is_neg()
    return tensor.view(_INTEGERS[tensor.itemsize]) if is_float else with_kernels(tensor)


def _write(values: list[tuple[Any, Any, int | None]]) -> None:
    with quietly():
        for array, copy, _ in values:
            if isinstance(array, np.ndarray):
                np.copyto(array, copy)
            elif (array.shape, array.dtype, array.device) != (copy.shape, copy.dtype, copy.device):
                array.data = _copy(copy)  # as observers resize theirs
            # Memory that is mapped from a file may be read-only.
            elif _can_write(array) and not (array.is_cpu and _same(array, copy)):
                with_kernels(array).copy_(with_kernels(copy))
        versioned = [(array, version) for array, _, version in values if version is not None]
        if versioned:
            compat.set_versions(*zip(*versioned, strict=True))
