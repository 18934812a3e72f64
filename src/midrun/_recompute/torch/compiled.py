"""A region within a function that `torch.compile` is tracing.

The compiler turns the region into a graph with no side effects, and torch's own `checkpoint` only marks its operations
as ones to run again. So nothing has to be restored or compared, and changes to Python objects happen once.

One thing is left. If the graph changes a buffer, backward gets that buffer with its new values. So an operation that
reads such a buffer must not run again, and `_Reads` takes its mark off.
"""

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from midrun._recompute.options import Contexts, Options, no_contexts
from midrun._recompute.torch import compat, region
from midrun._version import __version__


class _NotTraced(Exception):
    """The region has a graph break, so the compiler has left it to torch's eager checkpoint, which is not exact."""


def run(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], options: Options) -> Any:
    """Call `fn` as a region, compiled or not."""
    # torch would apply a function mode to a compiled region twice.
    if torch.compiler.is_dynamo_compiling() and options.policy is None and not compat.has_users_function_mode():

        def traced(*args: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling():
                raise _NotTraced
            return compat.allowing_side_effects(lambda: fn(*args, **kwargs))

        contexts = _contexts if options.contexts is no_contexts else partial(_contexts, options.contexts)
        try:
            return checkpoint(traced, *args, use_reentrant=False, context_fn=contexts)
        except _NotTraced:
            pass
    return region.run(fn, args, kwargs, options)


def _contexts(given: Contexts | None = None) -> tuple[Any, Any]:
    if (graph := compat.graph_being_traced()) is None:
        # As with backend="eager". torch would run the graph twice, with other random numbers, so hide what it saves.
        return _Around(saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)), _Around(nullcontext())
    forward, again = given() if given else create_selective_checkpoint_contexts(_again)
    return _Reads(forward, graph), again


# Without one, torch caches no graph that has a region.
_contexts.cache_hash = f"midrun {__version__}"  # type: ignore[attr-defined]


def _again(*_: Any, **__: Any) -> CheckpointPolicy:
    return CheckpointPolicy.PREFER_RECOMPUTE


class _Around(compat.TorchDispatchMode):  # type: ignore[misc]
    """Any context manager as a dispatch mode, which a compiled `checkpoint` requires."""

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self._inner = inner

    def __enter__(self) -> Any:
        return self._inner.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._inner.__exit__(*error)


class _Reads(compat.TorchDispatchMode):  # type: ignore[misc]
    """On top of the mode that marks the nodes. It notes which of them read tensors from outside the region."""

    def __init__(self, marker: Any, graph: Any) -> None:
        super().__init__()
        self._marker, self._graph = marker, graph
        self._own: dict[int, torch.Tensor] = {}  # the tensors that the region has made, by id
        self._reads: list[tuple[Any, list[torch.Tensor], list[Any]]] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> Any:
        compat.pass_on_region_number(self, self._marker)
        self._marker.__enter__()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._marker.__exit__(*error)
        # Only when backward is traced are all of the forward's changes known.
        for node in {tensor.grad_fn for tensor in self._own.values()} - {None}:
            node.register_prehook(self._keep_readers_of_changes)  # type: ignore[union-attr]
        self._own.clear()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        count, result = len(self._graph.nodes), op(*args, **kwargs or {})
        outside = [each for each in _tensors((args, kwargs)) if id(each) not in self._own]
        if not (_is_view(op) and outside):
            self._own |= {id(each): each for each in _tensors(result) if all(each is not other for other in outside)}
            newest = itertools.islice(reversed(self._graph.nodes), len(self._graph.nodes) - count)
            self._reads.append((op, outside, [node for node in newest if not _is_view(node.target)]))
        return result

    def _keep_readers_of_changes(self, _: Any) -> None:
        while self._reads:
            op, tensors, nodes = self._reads.pop()
            for node in nodes if any(map(_is_changed_state, tensors)) else ():
                # A batch norm's result does not depend on what it changes, so the compiler may do as without a region.
                node.meta["recompute"] = None if "batch_norm" in str(op) else CheckpointPolicy.MUST_SAVE


def _is_view(op: Any) -> bool:
    return bool(getattr(op, "is_view", False))


def _is_changed_state(tensor: torch.Tensor) -> bool:
    """An activation that was changed in place is no input of the graph, and so does no harm."""
    base = compat.view_base(tensor)
    return (tensor if base is None else base).is_leaf and compat.is_changed_by_graph(tensor)


def _tensors(values: Any) -> list[torch.Tensor]:
    return [each for each in compat.tree_leaves(values) if isinstance(each, torch.Tensor)]
