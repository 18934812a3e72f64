"""Accelerate: the `Accelerator`, and the wrappers that its `prepare` returns, which add nothing to a name."""

from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderAdapter
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler

from midrun._state import builtin
from midrun._state.adapters.adapter import Adapter
from midrun._state.nodes import Group, Mode, Node
from midrun._state.walk import Handler, Unsupported, Walker


def rule(obj: Any) -> Handler | None:
    if isinstance(obj, AcceleratedOptimizer | AcceleratedScheduler):
        return _wrapper
    return _accelerator if isinstance(obj, Accelerator) else _loader if isinstance(obj, DataLoaderAdapter) else None


def _wrapper(walker: Walker, wrapper: Any, name: str) -> Node:
    wrapped = wrapper.optimizer if isinstance(wrapper, AcceleratedOptimizer) else wrapper.scheduler
    return builtin.wrapping(walker, wrapper, wrapped, name)


def _accelerator(walker: Walker, accelerator: Any, name: str) -> Node:
    """`step` counts the micro-batches of gradient accumulation."""
    parts = {"step": accelerator.step, "sync_gradients": accelerator.sync_gradients}
    parts |= {} if accelerator.scaler is None else {"scaler": accelerator.scaler}

    def rebuild(restored: dict[str, Any], in_place: bool) -> Any:
        accelerator.step, accelerator.sync_gradients = restored["step"], restored["sync_gradients"]
        return accelerator

    return Group(accelerator, "record", walker.children(accelerator, parts.items(), name), rebuild, mode=Mode.LIVE)


def _loader(walker: Walker, loader: Any, name: str) -> Node:
    raise Unsupported(
        "is a prepared DataLoader, which cannot be resumed exactly; wrap it, "
        "loader = midrun.resumable(accelerator.prepare(loader)), then iterate over and save the wrapper"
    )


ADAPTER = Adapter(rule=rule)
