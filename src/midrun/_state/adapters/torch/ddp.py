"""The layout of DistributedDataParallel's gradient buckets, which decides the order of a sum over three or more ranks.

DDP starts with a guessed layout. After its first synchronized backward (with `static_graph`, its second) it lays the
buckets out in the order in which the gradients arrived. So a restarted job would take one step with another layout than
an unbroken one, and round differently. midrun records that order with hooks. A resume replays it, in a backward pass of
zeros that runs none of the model.

On any number of ranks, a forward without gradients or under `no_sync` keeps the next from broadcasting the buffers.
That flag is saved too.

The wrappers are found through the garbage collector, since the state may hold only the inner module. A model that is
wrapped after `resume` is too late for the replay, and its first save is refused.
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
from midrun._introspect.walk import walk
from midrun._state import nodes
from midrun._state.adapters.torch import compat
from midrun._state.adapters.torch.tensor import alias
from midrun._state.nodes import Node


class GradientOrder(Struct):
    """What is saved for one DDP wrapper. The names of the fields are stored."""

    passes: list[list[str]] = []  # for each of its first backward passes: the parameters, as their gradients arrived
    sparse: set[str] = set()  # the parameters with sparse gradients
    is_accumulating: bool = False  # its next forward broadcasts no buffers


def buckets_of(root: Node) -> "DDPBuckets | None":
    dist = torch.distributed
    if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() < 2:
        return None
    tensors = (item for item in reversed(list(nodes.every(root))) if isinstance(item[1].obj, torch.Tensor))
    return DDPBuckets({key: name for name, node in tensors for key in (id(node.obj), getattr(node, "alias", None))})


class DDPBuckets:
    """An `ExternalState`, for the DDP wrappers of a state's parameters. They need not be in the state themselves."""

    key = "ddp"
    saved_type: Any = dict[str, GradientOrder]

    def __init__(self, names: dict[Hashable, str]) -> None:
        """`names` are those of the state's tensors, by `alias`."""
        self._names = names
        gc.collect()  # every rank must find the same wrappers, so none may find garbage
        self._recorders = {key: _OrderRecorder(ddp, names) for key, ddp in self._wrappers().items()}

    def _wrappers(self) -> dict[str, Any]:
        """The wrappers that have state, each under the first of its parameters' names."""
        found: dict[str, Any] = {}
        for ddp in _instances(DistributedDataParallel):
            if compat.has_native_reducer(ddp) and (_layout_matters(ddp) or ddp.modules_buffers):
                known = [self._names[key] for key in map(_identity, ddp.parameters()) if key in self._names]
                found |= {min(known): ddp} if known else {}
        return dict(sorted(found.items()))

    def check_complete(self) -> None:
        if not self._late_wrappers():
            return
        gc.collect()
        if late := self._late_wrappers():
            raise UnsupportedState(
                f"{min(late)} was wrapped in DistributedDataParallel after resume, so on three or more processes a "
                "restart would add up gradients in another order; nothing was saved. Wrap the model before resume, or "
                "pass find_unused_parameters=True, which keeps one order."
            )

    def _late_wrappers(self) -> list[str]:
        return [key for key, ddp in self._wrappers().items() if key not in self._recorders and _layout_matters(ddp)]

    def saved(self) -> dict[str, Any]:
        return {key: each.saved() for key, each in self._recorders.items()}

    def restore(self, saved: dict[str, GradientOrder]) -> None:
        """On all ranks, before the state is restored: DDP's forward broadcasts buffers."""
        for key, each in self._recorders.items():
            if key in saved:
                each.replay(saved[key])

    def release(self) -> None:
        for each in self._recorders.values():
            each.unhook()


def _layout_matters(ddp: Any) -> bool:
    """On two ranks the order of a sum does not, and `find_unused_parameters` keeps the first layout."""
    return bool(ddp.process_group.size() > 2 and (ddp.static_graph or not ddp.find_unused_parameters))


def _identity(parameter: Any) -> Hashable:
    """Identifies a parameter by its memory, since the state may hold a `state_dict` of detached tensors instead."""
    return id(parameter) if hasattr(type(parameter), "__tensor_flatten__") else alias(parameter)


def _instances(kind: type) -> list[Any]:
    """All live instances of a class and its subclasses, found among the objects that refer to those classes.

    The collector does not list what `gc.freeze` has set aside, so that is undone for a moment.
    """
    kinds = [each for _, each in walk([(None, kind)], lambda _, base: ((None, sub) for sub in base.__subclasses__()))]
    is_frozen = bool(gc.get_freeze_count())
    gc.unfreeze()
    found = [each for each in gc.get_referrers(*kinds) if issubclass(type(each), kind)]
    if is_frozen:
        gc.freeze()
    return found


class _OrderRecorder:
    """Records one wrapper's `GradientOrder`, and replays a saved one."""

    def __init__(self, ddp: Any, names: dict[Hashable, str]) -> None:
        self._ddp, self._record, self._passes_needed = ddp, GradientOrder(), 2 if ddp.static_graph else 1
        trained = (item for item in ddp.module.named_parameters() if item[0] not in ddp.parameters_to_ignore)
        self._parameters = {names.get(_identity(each), name): each for name, each in trained if each.requires_grad}
        self._is_new = _layout_matters(ddp) and not compat.has_rebuilt_buckets(ddp)
        self._in_backward = self._synchronizes = False
        self._hooks = [ddp.register_forward_pre_hook(self._on_forward)]
        self._hooks += [
            each.register_post_accumulate_grad_hook(partial(self._on_gradient, name))
            for name, each in self._parameters.items()
        ]
        if not _layout_matters(ddp):
            self.unhook()

    def _on_forward(self, *_: Any) -> None:
        if not torch.is_grad_enabled():
            return
        self._in_backward, self._synchronizes = False, self._ddp.require_backward_grad_sync
        if len(self._record.passes) >= self._passes_needed:
            self.unhook()

    def _on_gradient(self, name: str, parameter: Any) -> None:
        if not self._synchronizes:
            return
        passes = self._record.passes
        if not self._in_backward:
            self._in_backward = True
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
        return to_builtins(GradientOrder(record.passes, record.sparse, accumulating), order="deterministic")

    def replay(self, saved: GradientOrder) -> None:
        ddp, trained = self._ddp, self._parameters.keys()
        fits = all(
            set(each) <= trained if ddp.static_graph else sorted(each) == sorted(trained) for each in saved.passes
        )
        # A wrapper that ran before `resume` got its layout from that run, just as when the job first started.
        if fits and self._is_new and not self._record.passes and not compat.rebuild_buckets(ddp):
            with _without_hooks_and_gradients(list(self._parameters.values())), torch.enable_grad():
                for order in saved.passes[: self._passes_needed]:
                    self._backward_in_order([(self._parameters[name], name in saved.sparse) for name in order])
            self._record = GradientOrder(saved.passes, saved.sparse)
        ddp.require_forward_param_sync = not saved.is_accumulating

    def _backward_in_order(self, order: list[tuple[Any, bool]]) -> None:
        start = torch.zeros((), requires_grad=True)
        compat.as_ddp_forward(self._ddp, partial(_ZeroGradients.apply, start, order)).backward()


class _ZeroGradients(torch.autograd.Function):
    """Its backward gives each parameter a gradient of zeros, in the given order."""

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
def _without_hooks_and_gradients(parameters: list[Any]) -> Iterator[None]:
    """Set aside the parameters' gradients, and the user's hooks on them, which might step an optimizer."""
    tables = [table for each in parameters for table in compat.gradient_hooks(each)]
    hooks, gradients = [dict(table) for table in tables], [each.grad for each in parameters]
    try:
        for table in tables:
            table.clear()
        for each in parameters:
            each.grad = None
        yield
    finally:
        for table, saved_hooks in zip(tables, hooks, strict=True):
            table.update(saved_hooks)
        for each, gradient in zip(parameters, gradients, strict=True):
            each.grad = gradient
