"""The layout of DistributedDataParallel's gradient buckets, which decides the order of a sum over three or more ranks.

DDP starts with a guess, and after its first synchronized backward (with `static_graph`, its second) lays the buckets
out in the order in which the gradients came. So a restarted job would take one step in another layout than an unbroken
one. midrun notes that order. A resume replays it, in a backward pass of zeros that runs none of the model.
"""

import gc
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from msgspec import Struct, to_builtins
from torch.nn.parallel import DistributedDataParallel

from midrun._errors import UnsupportedState
from midrun._introspect.private import private
from midrun._introspect.walk import walk
from midrun._state import nodes
from midrun._state.adapters.torch.tensor import alias
from midrun._state.nodes import Node


class Record(Struct):
    """Of one DDP wrapper."""

    passes: list[list[str]] = []  # for its first backward passes, the parameters' names as their gradients came
    sparse: set[str] = set()
    is_accumulating: bool = False  # its last forward was under `no_sync`, so the next broadcasts no buffers


def buckets_of(root: Node) -> "Buckets | None":
    """None on fewer than three ranks, where the order of a sum does not matter."""
    dist = torch.distributed
    if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() < 3:
        return None
    tensors = (item for item in reversed(list(nodes.every(root))) if isinstance(item[1].obj, torch.Tensor))
    return Buckets({key: name for name, node in tensors for key in (id(node.obj), getattr(node, "alias", None))})


class Buckets:
    """An `ExternalState`, for the DDP wrappers of a state's parameters. They need not be in the state themselves."""

    key = "ddp"
    saved_type: Any = dict[str, Record]

    def __init__(self, names: dict[Hashable, str]) -> None:
        """`names` are those of the state's tensors, by `alias`."""
        self._names = names
        gc.collect()  # every rank must find the same wrappers, so no garbage
        self._watched = {key: _Watched(ddp, names) for key, ddp in self._wrappers().items()}

    def _wrappers(self) -> dict[str, Any]:
        """By the first of their parameters' names."""
        found: dict[str, Any] = {}
        for ddp in _instances(DistributedDataParallel):
            is_ready = "reducer" in vars(ddp) and not getattr(ddp, "_use_python_reducer", False)
            if is_ready and ddp.process_group.size() > 2 and (ddp.static_graph or not ddp.find_unused_parameters):
                known = [self._names[key] for key in map(_identity, ddp.parameters()) if key in self._names]
                found |= {min(known): ddp} if known else {}
        return dict(sorted(found.items()))

    def check_complete(self) -> None:
        if self._wrappers().keys() <= self._watched.keys():
            return
        gc.collect()
        if late := self._wrappers().keys() - self._watched.keys():
            raise UnsupportedState(
                f"{min(late)} was wrapped in DistributedDataParallel after resume, so on three or more processes a "
                "restart would add up gradients in another order; nothing was saved. Wrap the model before resume, or "
                "pass find_unused_parameters=True, which keeps one order."
            )

    def saved(self) -> dict[str, Any]:
        return {key: each.saved() for key, each in self._watched.items()}

    def restore(self, saved: dict[str, Record]) -> None:
        """On all ranks, before the state is restored: DDP's forward broadcasts buffers."""
        for key, each in self._watched.items():
            if key in saved:
                each.replay(saved[key])

    def release(self) -> None:
        for each in self._watched.values():
            each.unhook()


def _identity(parameter: Any) -> Hashable:
    """By its memory, since the state may hold a `state_dict`."""
    return id(parameter) if hasattr(type(parameter), "__tensor_flatten__") else alias(parameter)


def _instances(kind: type) -> list[Any]:
    """An instance refers to its class. The collector does not show what `gc.freeze` has set aside."""
    kinds = [each for _, each in walk([(None, kind)], lambda _, base: ((None, sub) for sub in base.__subclasses__()))]
    is_frozen = bool(gc.get_freeze_count())
    gc.unfreeze()
    found = [each for each in gc.get_referrers(*kinds) if issubclass(type(each), kind)]
    if is_frozen:
        gc.freeze()
    return found


class _Watched:
    def __init__(self, ddp: Any, names: dict[Hashable, str]) -> None:
        self._ddp, self._record, self._needed = ddp, Record(), 2 if ddp.static_graph else 1
        trained = (item for item in ddp.module.named_parameters() if item[0] not in ddp.parameters_to_ignore)
        self._parameters = {names.get(_identity(each), name): each for name, each in trained if each.requires_grad}
        self._is_new = not private("torch", ddp, "_has_rebuilt_buckets")
        self._is_pass_open = self._synchronizes = False
        self._hooks = [ddp.register_forward_pre_hook(self._on_forward)]
        self._hooks += [
            each.register_post_accumulate_grad_hook(partial(self._on_gradient, name))
            for name, each in self._parameters.items()
        ]

    def _on_forward(self, *_: Any) -> None:
        if not torch.is_grad_enabled():
            return
        self._is_pass_open, self._synchronizes = False, self._ddp.require_backward_grad_sync
        if len(self._record.passes) >= self._needed:
            self.unhook()

    def _on_gradient(self, name: str, parameter: Any) -> None:
        if not self._synchronizes:
            return
        passes = self._record.passes
        if not self._is_pass_open:
            self._is_pass_open = True
            passes.append([])
        passes[-1].append(name)
        if parameter.grad is not None and parameter.grad.is_sparse:
            self._record.sparse.add(name)

    def unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def saved(self) -> Any:
        record = self._record
        accumulating = not self._ddp.require_forward_param_sync
        return to_builtins(Record(record.passes, record.sparse, accumulating), order="deterministic")

    def replay(self, saved: Record) -> None:
        ddp, ours = self._ddp, self._parameters.keys()
        fits = all(set(each) <= ours if ddp.static_graph else sorted(each) == sorted(ours) for each in saved.passes)
        # A wrapper that has run before `resume` has its layout from that, as it had in the first start.
        if fits and self._is_new and not self._record.passes and not ddp.reducer._rebuild_buckets():
            with _unobserved(list(self._parameters.values())), torch.enable_grad():
                for order in saved.passes[: self._needed]:
                    self._run([(self._parameters[name], name in saved.sparse) for name in order])
            self._record = Record(saved.passes, saved.sparse)
        ddp.require_forward_param_sync = not saved.is_accumulating

    def _run(self, order: list[tuple[Any, bool]]) -> None:
        ddp, start = self._ddp, torch.zeros((), requires_grad=True)
        private("torch", ddp, "_pre_forward")(0)
        private("torch", ddp, "_post_forward")(_InOrder.apply(start, order)).backward()  # type: ignore[no-untyped-call]


class _InOrder(torch.autograd.Function):
    """Its backward gives each parameter a gradient of zeros."""

    @staticmethod
    def forward(ctx: Any, start: torch.Tensor, order: list[tuple[Any, bool]]) -> torch.Tensor:
        ctx.order = order
        return start.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        for parameter, is_sparse in ctx.order:
            zeros = torch.zeros_like(parameter)
            parameter.backward(zeros.to_sparse(1) if is_sparse else zeros)
        return gradient, None


@contextmanager
def _unobserved(parameters: list[Any]) -> Iterator[None]:
    """Without their gradients, and the user's hooks, which may step an optimizer."""
    tables = [
        table for each in parameters for table in (each._backward_hooks, each._post_accumulate_grad_hooks) if table
    ]
    hooks, gradients = [dict(table) for table in tables], [each.grad for each in parameters]
    try:
        for table in tables:
            table.clear()
        for each in parameters:
            each.grad = None
        yield
    finally:
        for table, then in zip(tables, hooks, strict=True):
            table.update(then)
        for each, gradient in zip(parameters, gradients, strict=True):
            each.grad = gradient
