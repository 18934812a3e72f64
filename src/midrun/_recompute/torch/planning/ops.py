"""What is known of single operations: which can be run again, what they write to, and what they cost."""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils import flop_counter

from midrun._recompute.torch import compat
from midrun._recompute.torch.arrays import is_plain

MASK = "bernoulli_"  # dropout's mask cannot be drawn again, but can be stored as bits
MODE_SECONDS = 2e-5  # the seconds that a mode and hooks add to an operation
SMALL = 4 << 10
MODE_SENSITIVE = frozenset(["_linalg_svd", "_linalg_eigh"])  # under any mode, they give other bits
SCORES = frozenset(["bmm", "baddbmm"])
PRODUCTS = frozenset(["mm", "addmm", "convolution"])
_BATCH_NORMS = frozenset(["native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"])
# These and the pointwise operations give the same bits each time. Any other may be random, or sum in any order.
_REPEATABLE = {
    *("_to_copy", "cat", "stack", "clone", "repeat", "tril", "triu", "constant_pad_nd", "mean", "sum", "amax"),
    *("glu", "gelu_", "silu_", "hardswish", "hardswish_", "hardtanh_", "masked_fill_"),
    *("_softmax", "_safe_softmax", "_log_softmax", "native_layer_norm", "native_group_norm", "_fused_rms_norm"),
    *("avg_pool2d", "max_pool2d_with_indices", "upsample_nearest2d"),
    *(*SCORES, *PRODUCTS, *_BATCH_NORMS, MASK),
}


class Kind(NamedTuple):
    name: str
    repeatable: bool
    writes: tuple[tuple[int, str], ...]  # the position and name of each argument that it writes to


@functools.cache
def kind_of(op: Any) -> Kind:
    name, arguments = op.overloadpacket.__name__, compat.arguments_of(op)
    writes = tuple((at, each.name) for at, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write)
    pointwise = torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    known = op.namespace == "aten" and (pointwise or name in _REPEATABLE)
    return Kind(name, known and not op.is_view and all(at == 0 for at, _ in writes), writes)


class Mode(compat.TorchDispatchMode):  # type: ignore[misc]
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise a compiled function would run eagerly, from then on."""
        return True

    @classmethod
    def is_infra_mode(cls) -> bool:
        """The same, up to torch 2.8."""
        return not hasattr(compat.TorchDispatchMode, "ignore_compile_internals")

    def __enter__(self) -> Any:
        self._compiled = compat.compiled_frames()
        return super().__enter__()

    def __exit__(self, kind: Any, *error: Any) -> None:
        super().__exit__(kind, *error)
        if kind is None and compat.compiled_frames() != self._compiled and not _compiled_code_survives_a_mode():
            raise ValueError(
                f"A block calls a compiled function, which torch {torch.__version__} would run eagerly under a plan. "
                "Upgrade torch (2.13 works), or use recompute_modules."
            )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **kwargs or {})


@functools.cache
def _compiled_code_survives_a_mode() -> bool:
    """torch 2.8 and 2.9 compile a function anew at each call under a mode, and soon give up on it."""
    graphs = []

    def backend(graph: Any, inputs: Any) -> Any:
        graphs.append(graph)
        return graph

    probe, x = torch.compile(lambda x: x + 1, backend=backend), torch.zeros(1)
    compat.TorchDispatchMode.__enter__(mode := Mode())
    try:
        probe(x), probe(x)
    finally:
        compat.TorchDispatchMode.__exit__(mode, None, None, None)
    return len(graphs) == 1


class Numbering:
    """Names such as "tanh#0". Counted by kind, so that most hold when a call skips a cast or a mask."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def next(self, kind: Kind) -> str:
        self._counts[kind.name] += 1
        return f"{kind.name}#{self._counts[kind.name] - 1}"


def tensors_in(values: Any) -> list[torch.Tensor]:
    if isinstance(values, torch.Tensor):
        return [values]
    return [tensor for each in values for tensor in tensors_in(each)] if isinstance(values, list | tuple) else []


def shapes_of(args: Any, kwargs: dict[str, Any]) -> list[list[int]]:
    return [list(each.shape) for each in tensors_in((*args, *kwargs.values())) if each.ndim and not each.is_nested]


def written(kind: Kind, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if _updates_statistics(kind, args):
        return tensors_in(args[3:5])
    return tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in kind.writes])


def for_replay(kind: Kind, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*args[:3], None, None, *args[5:]) if _updates_statistics(kind, args) else args


def _updates_statistics(kind: Kind, args: tuple[Any, ...]) -> bool:
    """Batch norm writes to its running statistics, though its schema does not say so."""
    return kind.name in _BATCH_NORMS and bool(args[5])


def has_storage(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and tensor.device.type not in ("xla", "lazy") and compat.has_storage(tensor)


def is_simple(tensor: torch.Tensor) -> bool:
    """Whether it can be rebuilt from its storage, dtype and strides."""
    return has_storage(tensor) and not (tensor.is_conj() or tensor.is_neg() or tensor.is_inference())


def can_replay(kind: Kind, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not kind.repeatable or not all(map(is_simple, tensors_in((*args, *kwargs.values())))):
        return False
    if kind.name == "convolution" and args[0].is_cuda and torch.backends.cudnn.benchmark:
        return False  # backward's thread may pick another algorithm
    return kind.name != MASK or 0 < args[0].nbytes == args[0].untyped_storage().nbytes()


def is_copied(tensor: torch.Tensor) -> bool:
    """Whether a replay reads a copy of it. Small buffers are copied, since the next call may change them."""
    return tensor.untyped_storage().nbytes() <= SMALL and not tensor.requires_grad


def worth_dropping(outputs: list[torch.Tensor]) -> list[int]:
    """A norm's statistics are tiny, and keeping them lets its backward run without a replay."""
    largest = max((each.nbytes for each in outputs), default=0)
    return [at for at, each in enumerate(outputs) if each.nbytes * 8 > largest]


def flops(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    if "_scaled_dot_product" in op.__name__:
        return int(4 * args[0].numel() * args[1].shape[-2])
    count = flop_counter.flop_registry.get(op.overloadpacket)
    return int(count(*args, **kwargs, out_val=result)) if count and kind_of(op).repeatable else 0


def seconds(kind: Kind, tensor: torch.Tensor, flops: int, moved: int) -> float:
    """An estimate for a typical CPU or GPU. Only ratios matter, and real timings would give another plan each time."""
    if not tensor.is_cpu:
        return 5e-6 + moved / 1.5e12 + flops / (2e14 if tensor.itemsize < 4 else 3e13)
    return 2e-5 + moved / (1.5e9 if "pool" in kind.name else 1.5e10) + flops / 1e11


def seconds_to_draw(op: Any, tensor: torch.Tensor) -> float:
    return 8e-9 * tensor.numel() * (tensor.is_cpu and torch.Tag.nondeterministic_seeded in op.tags)


@contextmanager
def unobserved() -> Iterator[None]:
    """Like `quietly`, but fast enough for each saved tensor, and without a change of grad mode."""
    with compat.without_torch_dispatch(), compat.without_torch_function(), compat.without_autocast():
        yield


def version_probe(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor that shares this one's version counter, and so shows a change without keeping its memory."""
    with unobserved():
        empty = tensor.detach()
        empty.data = empty.new_empty(0)
        return empty


def flat(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def digest(storage: torch.UntypedStorage, size: int | None = None) -> torch.Tensor:
    """A wrapping sum of its words, and a sample of them, since a sum misses reordering. It makes no copy."""
    size = size or storage.nbytes()
    dtype = torch.uint8 if size % 4 else torch.int32
    with unobserved():
        words = flat(storage, dtype)[: size // dtype.itemsize]
        return torch.cat([words.sum(0, True, dtype=dtype), words[:: len(words) // 100 + 1 | 1]])


def differ(a: torch.Tensor, b: torch.Tensor) -> bool:
    with unobserved():
        return not torch.equal(a, b)


def to_bits(mask: torch.Tensor) -> torch.Tensor:
    flags = mask.new_empty(-(-mask.numel() // 8) * 8, dtype=torch.bool)
    flags[mask.numel() :] = False
    flags[: mask.numel()] = flat(mask.untyped_storage(), mask.dtype)
    # The product gathers the low bit of each of eight bytes in its top byte.
    return flags.view(torch.int64).mul_(0x0102040810204080).bitwise_right_shift_(56).to(torch.uint8)


def from_bits(bits: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # Not cached: it would then be memory that no plan had counted.
    rows = torch.arange(256, device=bits.device)[:, None] >> torch.arange(8, device=bits.device) & 1
    return rows.to(dtype).index_select(0, bits.int())
