"""A block whose chosen operations are run again in backward, one by one, from the tensors that it keeps.

No Python of the block's runs twice, so there is no state to replay. Results are followed by storage, so views are free.
Any choice gives the same gradients; only memory and time depend on it.
"""

import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import saved_tensors_hooks

from midrun._errors import RecomputeMismatch
from midrun._recompute.torch import compat
from midrun._recompute.torch.planning import ops
from midrun._recompute.torch.settings import Settings

_order = itertools.count()


class _Layout(NamedTuple):
    dtype: torch.dtype
    offset: Any
    shape: Any
    strides: Any

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Layout":
        return cls(tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self[1:])


class _Value:
    """What a storage held at one time. It lasts while a saved tensor or a step needs it."""

    __slots__ = ("__weakref__", "digest", "readers", "size", "step", "storage", "version")

    def __init__(self, step: "_Step | None", storage: torch.UntypedStorage | None = None) -> None:
        self.step, self.storage, self.version, self.readers = step, storage, 0, 0
        self.digest: torch.Tensor | None = None
        self.size = 0  # in bytes. A mask that is made from bits may be a few elements longer


class _Dropped(NamedTuple):
    """An argument that is itself made again."""

    value: _Value
    layout: _Layout


class _Kept:
    """An argument that stays in memory."""

    __slots__ = ("__weakref__", "layout", "storage", "version", "version_probe")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.storage, self.layout, self.version = tensor.untyped_storage(), _Layout.of(tensor), compat.version(tensor)
        self.version_probe: torch.Tensor | None = tensor  # shows in-place changes. None once the storage is a copy


class _Step:
    """One recorded operation. Its tensor arguments are `_Dropped` or `_Kept`."""

    __slots__ = ("args", "function", "in_place", "kwargs", "order", "outputs")

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], in_place: bool) -> None:
        self.function, self.args, self.kwargs, self.in_place = function, args, kwargs, in_place
        self.order = next(_order)
        self.outputs: list[tuple[int, weakref.ref[_Value]]] = []

    def needs(self) -> list["_Step"]:
        given = [item for each in (*self.args, *self.kwargs.values()) for item in _items(each)]
        return [each.value.step for each in given if type(each) is _Dropped and each.value.step]


class _Saved(NamedTuple):
    tensor: torch.Tensor  # or, if it was dropped, an empty tensor that shares its version
    version: int
    latest: list[_Value] | None = None  # a list, since a change through `.data` shows in the plain run too
    layout: _Layout | None = None


@compat.without_dynamo
def run(fn: Callable[..., Any], args: Any, kwargs: Any, name: str, chosen: frozenset[str], check: bool) -> Any:
    if not torch.is_grad_enabled() or compat.is_in_torch_func() or compat.is_jit_tracing():
        return fn(*args, **kwargs)
    recorder, replayer = _Recorder(chosen, check), _Replayer(name)
    try:
        with saved_tensors_hooks(recorder.pack, replayer.unpack), recorder:
            return fn(*args, **kwargs)
    finally:
        recorder.finish()


class _Recorder(ops.Mode):
    """In the forward pass: records the chosen operations, and drops their results where autograd would save them."""

    def __init__(self, chosen: frozenset[str], check: bool) -> None:
        super().__init__()
        self._chosen, self._check, self._names = chosen, check, ops.Numbering()
        self._dropped: weakref.WeakKeyDictionary[Any, list[_Value]] = weakref.WeakKeyDictionary()
        self._held: weakref.WeakKeyDictionary[Any, list[weakref.ref[_Kept]]] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = ops.kind_of(op), kwargs or {}
        if not kind.repeatable and not kind.writes:
            return op(*args, **kwargs)
        chosen = self._names.next(kind) in self._chosen and ops.can_replay(kind, args, kwargs)
        if chosen and kind.writes and kind.name != ops.MASK:
            chosen = self._latest(args[0]) is not None
        targets = [each.untyped_storage() for each in ops.written(kind, args, kwargs) if ops.has_storage(each)]
        for storage in targets:
            self._copy_before_write(storage)
        result = op(*args, **kwargs)
        if chosen:
            self._record(op, kind, args, kwargs, ops.tensors_in(result))
        for storage in targets[chosen and bool(kind.writes) :]:
            if latest := self._dropped.pop(storage, None):
                latest[0] = _Value(None, storage)
        return result

    def _record(self, op: Any, kind: ops.Kind, args: Any, kwargs: Any, outputs: list[torch.Tensor]) -> None:
        if kind.name == ops.MASK:
            with ops.unobserved():
                step = _Step(ops.from_bits, (ops.to_bits(args[0]), args[0].dtype), {}, False)
        else:
            named = {name: self._argument(each) for name, each in kwargs.items()}
            step = _Step(op, self._argument(ops.for_replay(kind, args)), named, bool(kind.writes))
        for at in ops.worth_dropping(outputs):
            value, storage = _Value(step), outputs[at].untyped_storage()
            value.version = compat.version(outputs[at]) + bool(kind.writes)  # autograd has yet to count this one
            value.size = storage.nbytes()
            value.digest = ops.digest(storage) if self._check else None
            step.outputs.append((at, weakref.ref(value)))
            self._dropped.setdefault(storage, [value])[0] = value

    def _argument(self, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [self._argument(each) for each in given]
        if not isinstance(given, torch.Tensor):
            return given
        if latest := self._latest(given):
            latest[0].readers += 1
            return _Dropped(latest[0], _Layout.of(given))
        held = _Kept(given)
        self._held.setdefault(held.storage, []).append(weakref.ref(held))
        if ops.is_copied(given):
            self._copy_before_write(held.storage)
        return held

    def _latest(self, tensor: torch.Tensor) -> list[_Value] | None:
        latest = self._dropped.get(storage := tensor.untyped_storage())
        if latest and compat.version(tensor) > latest[0].version:  # changed by a kernel that bypasses the dispatcher
            self._dropped.pop(storage)[0] = _Value(None, storage)
            return None
        return latest

    def _copy_before_write(self, storage: torch.UntypedStorage) -> None:
        if holders := [held for each in self._held.pop(storage, ()) if (held := each())]:
            with ops.unobserved():
                copy = storage.clone()
            for held in holders:
                held.storage, held.version_probe = copy, None

    @compat.without_dynamo
    def pack(self, tensor: torch.Tensor) -> _Saved:
        if not ops.is_simple(tensor):
            return _Saved(tensor.detach(), compat.version(tensor))
        if (latest := self._latest(tensor)) is None:
            with compat.without_torch_dispatch():
                return _Saved(tensor.detach(), compat.version(tensor))
        if self._check:  # again, since a kernel that torch did not dispatch may have changed it
            latest[0].digest = ops.digest(tensor.untyped_storage(), latest[0].size)
        return _Saved(ops.version_probe(tensor), compat.version(tensor), latest, _Layout.of(tensor))

    def finish(self) -> None:
        for held in filter(None, [each() for holders in self._held.values() for each in holders]):
            # Holding the tensor itself could make a cycle through its graph. This must happen outside the dispatch
            # mode, or the new tensor would not share the version.
            held.version_probe = None if held.version_probe is None else ops.version_probe(held.version_probe)
        self._dropped.clear()
        self._held.clear()


class _Replayer:
    """In backward: makes a dropped value again when autograd first asks for it."""

    def __init__(self, name: str) -> None:
        self._name, self._settings, self._lock = name, Settings(), threading.RLock()

    @compat.without_dynamo
    def unpack(self, saved: _Saved) -> torch.Tensor:
        if compat.version(saved.tensor) != saved.version:  # autograd skips its own check after hooks
            raise RecomputeMismatch(
                f"A tensor that {self._name} needs for its gradients has been modified by an inplace operation. "
                "The plain call would fail too. Change a copy of it."
            )
        if saved.latest is None or saved.layout is None:
            return saved.tensor
        value = saved.latest[0]
        with self._lock:
            if value.step:
                self._replay(value.step)
        assert value.storage is not None
        with ops.unobserved():
            return saved.layout.over(value.storage)

    def _replay(self, last: _Step) -> None:
        steps, todo = {last}, [last]
        while todo:
            new = set(todo.pop().needs()) - steps
            steps |= new
            todo += new
        with (
            self._settings.rolled_back(runs_user_code=False),
            torch.no_grad(),
            compat.without_autocast(),
            compat.without_torch_function(),
        ):
            for step in sorted(steps, key=lambda step: step.order):
                self._run(step)

    def _run(self, step: _Step) -> None:
        with ops.unobserved():
            args, kwargs = self._resolve(step.args), {name: self._resolve(each) for name, each in step.kwargs.items()}
            if step.in_place and (type(target := step.args[0]) is not _Dropped or target.value.readers > 1):
                args[0] = _Layout.of(args[0]).over(args[0].untyped_storage().clone())
        outputs = ops.tensors_in(step.function(*args, **kwargs))
        for at, reference in step.outputs:
            if value := reference():
                storage = outputs[at].untyped_storage()
                if value.digest is not None and ops.differ(value.digest, ops.digest(storage, value.size)):
                    raise self._mismatch(f"{step.function.__name__} gave other values when it was run again")
                value.step, value.storage = None, storage
        step.args, step.kwargs = (), {}

    def _resolve(self, given: Any) -> Any:
        if isinstance(given, list | tuple) and type(given) is not _Dropped:
            return [self._resolve(each) for each in given]
        if type(given) is _Dropped:
            assert given.value.storage is not None
            return given.layout.over(given.value.storage)
        if type(given) is not _Kept:
            return given
        freed = all(given.layout.shape) and not given.storage.nbytes()
        if freed or (given.version_probe is not None and compat.version(given.version_probe) != given.version):
            raise self._mismatch(f"a tensor of shape {list(given.layout.shape)} was changed or freed before backward")
        return given.layout.over(given.storage)

    def _mismatch(self, finding: str) -> RecomputeMismatch:
        return RecomputeMismatch(
            f"In {self._name}, {finding}, so the gradients would be wrong. Change a copy of that tensor, or plan again "
            "with this model and step."
        )


def _items(given: Any) -> list[Any]:
    return given if type(given) is list else [given]
