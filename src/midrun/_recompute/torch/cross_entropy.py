"""Cross entropy with torch's bits, that never holds more than a few rows of the log-softmax.

A row's log-softmax does not depend on the other rows. So `_RowTerms` takes what the loss needs of each row, one chunk
of rows at a time, and does so again in backward. Only the sum over the rows depends on how they are split, and that is
left whole to torch's own operations, on one number for each row.

Where this falls short: the gradient needs a buffer as large as the logits, unless nothing else holds the logits.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from midrun._recompute.torch import compat

_CHUNK_ELEMENTS = 1 << 19  # on a CPU, where a chunk should stay in cache
_CHUNKS = 32  # on a GPU, where each costs a few kernel launches
_ALIGNMENT = 16  # rows. A GPU's kernel splits a row by its address, so a chunk must start where the whole would
_IGNORED = -100
_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`, with the same loss and gradient, bit for bit, in a third of the memory.

    It keeps the logits for backward, in place of their log-softmax. If nothing else holds them by then, it writes their
    gradient over them. Where it could not keep the bits or save memory, it calls torch's function.

    Args:
        input: The logits. Memory is saved for the shape `(rows, classes)`.
        target: A class for each row.
        weight: As in torch.
        size_average: As in torch.
        ignore_index: As in torch.
        reduce: As in torch.
        reduction: As in torch.
        label_smoothing: As in torch.

    Returns:
        The loss.

    Example:
        >>> import midrun, torch
        >>> logits, labels = torch.randn(64, 50257), torch.randint(50257, (64,))
        >>> torch.equal(midrun.torch.cross_entropy(logits, labels), torch.nn.functional.cross_entropy(logits, labels))
        True
    """
    arguments = input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing
    loss = None if torch.compiler.is_compiling() else in_chunks(*arguments)
    return F.cross_entropy(*arguments) if loss is None else loss


def in_chunks(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    upcast: bool = False,
    even_if_few: bool = False,
    remake: Callable[[], Tensor] | None = None,
) -> Tensor | None:
    """None where torch's function must be used.

    With `upcast`, it is the loss of `input.float()`. With `remake`, the logits are not kept: backward calls that for a
    new copy, which it may overwrite. A few rows are left to torch, which is faster for them, unless `even_if_few`.
    """
    is_valid = (
        reduction in ("mean", "sum", "none") and type(label_smoothing) in (int, float) and 0 <= label_smoothing <= 1
    )
    if not is_valid or (size_average, reduce) != (None, None) or not _is_supported(input, target, weight):
        return None
    device, (count, classes) = input.device.type, input.shape
    rows = _CHUNK_ELEMENTS // classes if input.is_cpu else count // _CHUNKS
    rows = max(1, rows // _ALIGNMENT) * _ALIGNMENT
    # How a GPU sums a row depends on the number of rows.
    if count <= (1 if even_if_few else 2 * rows) or (label_smoothing and not input.is_cpu):
        return None
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    if autocast is not None and input.is_cpu and input.dtype != torch.float64:
        upcast, weight = True, None if weight is None else weight.float()
    method = _Method(device, rows, ignore_index, bool(label_smoothing), upcast, autocast)
    if not input.is_cpu and not _has_torchs_bits(input.device, input.dtype, classes, upcast, autocast):
        return None
    return _loss(input, target, weight, reduction, label_smoothing, method, remake)


def _is_supported(input: Any, target: Any, weight: Any) -> bool:
    tensors = [input, target] + [weight] * (weight is not None)
    return (
        all(type(each) in (Tensor, torch.nn.Parameter) and each.layout is torch.strided for each in tensors)
        and all(not each.is_nested and each.device == input.device for each in tensors)
        and input.device.type in ("cpu", "cuda")
        and (input.dim(), target.dtype, target.shape) == (2, torch.int64, input.shape[:1])
        and input.dtype in _FLOATS
        and input.numel() > 0
        and (weight is None or (weight.shape == input.shape[1:] and not weight.requires_grad))
        and not (compat.is_in_torch_func() or compat.is_jit_tracing())
        and torch.autograd.forward_ad.unpack_dual(input).tangent is None
    )


@dataclass(frozen=True)
class _Method:
    device: str
    rows: int  # in a chunk
    ignore_index: int
    smooths: bool
    upcast: bool
    autocast: torch.dtype | None

    def chunks(self, count: int) -> Iterator[slice]:
        """None has a single row, which threads would sum in parts."""
        starts = range(0, count - 1, self.rows)
        return map(slice, starts, [*starts[1:], count])

    def as_in_forward(self) -> AbstractContextManager[Any]:
        return compat.without_autocast() if self.autocast is None else torch.autocast(self.device, self.autocast)

    def terms(self, logits: Tensor, target: Tensor, weight: Tensor | None) -> list[Tensor]:
        """For each row: the log-probability of its target; and for label smoothing, the sum of them all."""
        logits = logits.float() if self.upcast else logits
        log_p = torch.log_softmax(logits, 1, logits.dtype)
        terms = [-F.nll_loss(log_p, target, ignore_index=self.ignore_index, reduction="none")]
        return [*terms, (log_p if weight is None else log_p * weight).sum(1)] if self.smooths else terms


def _loss(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    smoothing: float,
    method: _Method,
    remake: Callable[[], Tensor] | None,
) -> Tensor | None:
    is_ignored = target == method.ignore_index
    # torch's reduction gets a table with a column for each class that occurs, or just one if classes have no weights.
    columns, weights = torch.zeros_like(target), None
    if weight is not None:
        classes, columns = target.clamp(0, len(weight) - 1).unique(return_inverse=True)
        weights = weight[classes]
        if 2 * len(weights) > len(weight):
            return None
    _, picked, *sums = _RowTerms.apply(logits, target, weight, method, remake)  # type: ignore[no-untyped-call]
    table = picked[:, None]
    if weights is not None:
        table = picked.new_zeros(len(target), len(weights)).scatter_(1, columns[:, None], table)
    loss = F.nll_loss(table, columns.masked_fill(is_ignored, _IGNORED), weights, reduction=reduction)
    if not smoothing:
        return loss
    smooth = (-sums[0]).masked_fill(is_ignored, 0.0)
    if reduction != "none":
        smooth = smooth.sum()
    if reduction == "mean":
        smooth = smooth / (~is_ignored if weight is None else weight[target[~is_ignored]]).sum()
    return (1 - smoothing) * loss + smooth * (smoothing / logits.shape[1])  # type: ignore[no-any-return]


class _RowTerms(torch.autograd.Function):
    """Its first output is the logits again. Saved as an output, they lead back into the graph for a second derivative,
    and yet hold no reference to the caller's tensor."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, weight: Tensor | None, method: _Method, remake: Any
    ) -> tuple[Tensor, ...]:
        terms = [method.terms(logits[rows], target[rows], weight) for rows in method.chunks(len(target))]
        ctx.method, ctx.remake, ctx.has_hooks = method, remake, compat.saved_tensor_hooks() is not None
        ctx.set_materialize_grads(False)
        kept = logits.detach() if remake is None else logits.new_zeros(()).expand(logits.shape)
        ctx.save_for_backward(kept, target, weight)
        return kept, *map(torch.cat, zip(*terms, strict=True))

    @staticmethod
    def backward(ctx: Any, of_logits: Tensor | None, *of_terms: Tensor | None) -> tuple[Tensor | None, ...]:
        logits, target, weight = ctx.saved_tensors
        is_last = not compat.backward_retains_graph()
        if ctx.remake is not None:
            kept, logits = logits, ctx.remake()
            ctx.remake = None if is_last else ctx.remake
            logits = _InPlaceOf.apply(kept, logits) if torch.is_grad_enabled() else logits  # type: ignore[no-untyped-call]
            is_ours = True
        else:
            is_ours = is_last and not ctx.has_hooks and _is_held_only_for_backward(logits)
        if all(each is None for each in of_terms):
            return of_logits, None, None, None, None
        if torch.is_grad_enabled():
            gradient = _gradient(ctx.method, logits, target, weight, of_terms)
        else:
            logits = logits.detach()
            gradient = logits if is_ours and logits.is_contiguous() else logits.new_empty(logits.shape)
            for rows in ctx.method.chunks(len(target)):
                given = [None if each is None else each[rows] for each in of_terms]
                gradient[rows] = _gradient(ctx.method, logits[rows].requires_grad_(), target[rows], weight, given)
        return gradient if of_logits is None else gradient + of_logits, None, None, None, None


class _InPlaceOf(torch.autograd.Function):
    """The values of the second argument, at the place of the first in the graph."""

    @staticmethod
    def forward(ctx: Any, place: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _gradient(method: _Method, logits: Tensor, target: Tensor, weight: Tensor | None, given: Any) -> Tensor:
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad(), method.as_in_forward():
        pairs = [pair for pair in zip(method.terms(logits, target, weight), given, strict=True) if pair[1] is not None]
    terms, gradients = zip(*pairs, strict=True)
    return torch.autograd.grad(terms, logits, gradients, create_graph=creates_graph)[0]


def _is_held_only_for_backward(logits: Tensor) -> bool:
    """Whether its memory has just two users: autograd's saved copy, and this unpacked one."""
    storage, alone = logits.untyped_storage(), torch.empty(1).untyped_storage()
    probe = torch.empty(0).set_(alone)  # so that the counts need no knowledge of torch's own references
    return (
        storage.resizable()  # otherwise it is somebody else's, such as NumPy's
        and not (logits.is_cpu and storage.is_shared())
        and compat.storage_users(storage) == compat.storage_users(probe.untyped_storage()) + 1
        and sys.getrefcount(storage) == sys.getrefcount(alone)
    )


@functools.cache
def _has_torchs_bits(
    device: torch.device, dtype: torch.dtype, classes: int, upcast: bool, autocast: torch.dtype | None
) -> bool:
    """Try it on three chunks, since torch chooses a GPU's kernels by rules that it does not promise to keep."""
    method, count = _Method(device.type, _ALIGNMENT, _IGNORED, False, upcast, autocast), 2 * _ALIGNMENT + 3
    with torch.inference_mode(False), torch.enable_grad(), compat.without_dispatch_modes(), _without_hooks():
        rng = torch.Generator(device).manual_seed(0)
        logits = torch.randn(count, classes, generator=rng, device=device).to(dtype).requires_grad_()
        target = torch.randint(classes, (count,), generator=rng, device=device)
        with method.as_in_forward():
            ours = _loss(logits, target, None, "mean", 0.0, method, None)
            theirs = F.cross_entropy(logits.float() if upcast else logits, target)
        assert ours is not None
        results = [(loss, *torch.autograd.grad(loss, logits)) for loss in (ours, theirs)]
    return all(map(torch.equal, *results))


def _without_hooks() -> AbstractContextManager[Any]:
    """A region around the loss must see the same saved tensors in both of its runs."""
    return (
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        if compat.saved_tensor_hooks()
        else nullcontext()
    )
