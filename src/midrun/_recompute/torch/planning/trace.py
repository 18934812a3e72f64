"""Tracing one call of a block: its operations, what they read, and when backward takes and frees what they save."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from midrun._recompute.torch import compat
from midrun._recompute.torch.planning import ops
from midrun._recompute.torch.planning.timeline import Timeline, named


@dataclass(eq=False)
class Value:
    """What a storage held at one time."""

    address: int
    size: int
    seen: int  # a mark on the timeline, as are all other times in this file
    producer: "Op | None" = None  # None unless running that operation again gives this value
    overwritten: int | None = None
    readers: "list[Op]" = field(default_factory=list)
    digest: torch.Tensor | None = None


@dataclass(eq=False)
class Op:
    name: str
    kind: ops.Kind
    replayable: bool
    inputs: list[Value]
    start: int
    end: int = 0
    outputs: list[Value] = field(default_factory=list)
    flops: int = 0
    moved: int = 0
    seconds: float = 0
    drawing: float = 0
    elements: int = 0


@dataclass(eq=False)
class Saved:
    latest: list[Value]  # or empty, if it has no storage to follow
    packed: int
    unpacked: int | None = None
    released: int | None = None


class _Packed:
    def __init__(self, inner: Any, saved: Saved, timeline: Timeline) -> None:
        self.inner, self.saved, self._timeline = inner, saved, timeline

    def __del__(self) -> None:
        self.inner = None
        self.saved.released = self._timeline.mark()


class _PassThrough(ops.Mode):
    """Some operations take another path under a mode, so the second run needs one too."""

    entries = 0

    def __enter__(self) -> Any:
        self.entries += 1
        return super().__enter__()


class Call(ops.Mode):
    """The trace of one call. The block is recomputed whole while it is traced, which takes the least memory."""

    def __init__(self, name: str, timeline: Timeline, shapes: list[list[int]]) -> None:
        super().__init__()
        self.shapes = shapes  # of its inputs
        self._name, self.timeline, self._names = name, timeline, ops.Numbering()
        self.start = self.entered = self.left = self.end = timeline.mark()
        self.recompute: list[tuple[int, int]] = []
        self.ops: list[Op] = []
        self.saved: list[Saved] = []
        self._latest: weakref.WeakKeyDictionary[Any, list[Value]] = weakref.WeakKeyDictionary()
        self._outside: list[tuple[Value, torch.Tensor]] = []  # made outside the block
        self._versions: list[tuple[Value, torch.Tensor, int]] = []
        self._pass_through = _PassThrough()

    def contexts(self) -> tuple[Any, Any]:
        return self._forward(), self._pass_through

    @contextmanager
    def _forward(self) -> Iterator[None]:
        self.entered = self.timeline.mark()
        pack, unpack = compat.saved_tensor_hooks()
        with saved_tensors_hooks(partial(self._pack, pack), partial(self._unpack, unpack)), self:
            yield
        self.left = self.timeline.mark()
        for value, tensor in self._outside:
            if value.overwritten:  # as the next call will do again
                _forbid_replay(value)
            elif not tensor.is_inference():
                self._versions.append((value, ops.version_probe(tensor), compat.version(tensor)))
        for storage, (value,) in self._latest.items():
            if not storage.nbytes():  # FSDP2 frees the weights of a part
                _forbid_replay(value)
        is_mode_sensitive = any(op.kind.name in ops.MODE_SENSITIVE for op in self.ops)
        for op in self.ops:
            op.replayable &= not is_mode_sensitive
            for value in op.outputs:
                value.digest = None
        self._latest.clear()
        self._outside.clear()

    @compat.without_dynamo
    def _pack(self, pack: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> _Packed:
        inner = compat.local(tensor)
        self.saved.append(Saved(self._read(inner) if ops.has_storage(inner) else [], self.timeline.mark()))
        return _Packed(pack(tensor), self.saved[-1], self.timeline)

    def _unpack(self, unpack: Callable[[Any], Any], packed: _Packed) -> Any:
        before, entries = self.timeline.mark(), self._pass_through.entries
        tensor, after = named(self._name, unpack, packed.inner), self.timeline.mark()
        if self._pass_through.entries > entries:
            self.recompute.append((before, after))
            for value, version_probe, version in self._versions:
                if compat.version(version_probe) != version:
                    _forbid_replay(value)
        if packed.saved.unpacked is None:
            packed.saved.unpacked = after
        return tensor

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = ops.kind_of(op), kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        given = _with_storage(ops.tensors_in((*ops.for_replay(kind, args), *kwargs.values())))
        inputs = [self._read(each)[0] for each in given]
        replayable = ops.can_replay(kind, args, kwargs)
        record = Op(self._names.next(kind), kind, replayable, inputs * (kind.name != ops.MASK), self.timeline.mark())
        result = op(*args, **kwargs)
        record.end, outputs = self.timeline.mark(), _with_storage(ops.tensors_in(result))
        for value in record.inputs:
            value.readers.append(record)
        for tensor in _with_storage(ops.written(kind, args, kwargs)):
            latest = self._latest.get(storage := tensor.untyped_storage()) or self._read(tensor)
            latest[0].overwritten = record.start
            latest[0] = self._value(storage)
        dropped = ops.worth_dropping(outputs) if replayable else []
        for at, tensor in enumerate(outputs):
            (value,) = self._latest.setdefault(storage := tensor.untyped_storage(), [self._value(storage)])
            if at in dropped:
                value.producer, value.digest = record, ops.digest(storage)
                record.outputs.append(value)
        if any(value.seen > record.end for each in outputs for value in self._latest[each.untyped_storage()]):
            record.moved = sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in given + outputs)
            record.flops, record.elements = ops.flops(op, args, kwargs, result), outputs[0].numel()
            record.seconds = ops.seconds(kind, outputs[0], record.flops, record.moved)
            record.drawing = ops.seconds_to_draw(op, outputs[0])
        self.ops.append(record)
        return result

    def _value(self, storage: torch.UntypedStorage) -> Value:
        return Value(storage.data_ptr(), storage.nbytes(), self.timeline.mark())

    def _read(self, tensor: torch.Tensor) -> list[Value]:
        if (latest := self._latest.get(storage := tensor.untyped_storage())) is None:
            latest = self._latest[storage] = [self._value(storage)]
            self._outside += [(latest[0], tensor)] * (not ops.is_copied(tensor))
        elif (then := latest[0].digest) is not None and ops.differ(then, ops.digest(storage)):
            _forbid_replay(latest[0])  # changed by a kernel that torch did not dispatch
        return latest


def _forbid_replay(value: Value) -> None:
    for op in filter(None, [value.producer, *value.readers]):
        op.replayable = False


def _with_storage(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [each for each in map(compat.local, tensors) if ops.has_storage(each)]
