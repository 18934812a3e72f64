"""A region under torch's autograd. Its graph is built as usual, with a place-holder for each tensor that it saves.
The first that backward asks for runs the region again, which fills them all."""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.autograd.graph import saved_tensors_hooks

from midrun._errors import RecomputeMismatch
from midrun._recompute import api
from midrun._recompute.options import Options, enter_region
from midrun._recompute.torch import transformer_engine, xla
from midrun._recompute.torch.arrays import is_plain
from midrun._recompute.torch.check import Check, History, current_module, describe, mismatch
from midrun._recompute.torch.forward_state import World
from midrun._recompute.torch.reachable import Reach

# Whose backward is over. A branch that it did not reach may keep them, and each one's world the one before.
_spent: "weakref.WeakSet[_Region]" = weakref.WeakSet()


@_disable_dynamo
def run_outside_compile(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], options: Options) -> Any:
    if not callable(fn) or api.is_traced() or api.is_symbolic(args, kwargs):
        return api.run_without_autograd(fn, args, kwargs)
    if torch._C._are_functorch_transforms_active() and torch.is_grad_enabled():
        raise RecomputeMismatch(f"torch.func cannot recompute, so {describe(fn)} must be called plainly under it.")
    if not torch.is_grad_enabled() or torch._C._is_tracing():
        with options.contexts()[0]:
            return fn(*args, **kwargs)
    if torch._C._current_graph_task_id() == -1:
        while _spent:
            _spent.pop().release()
    reach = Reach(fn, *args, *kwargs.values())
    if any(map(_is_unbuilt, reach.modules)):
        return fn(*args, **kwargs)  # this call makes weights, which cannot be done twice
    inputs = list({id(each): each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)}.values())
    through_engine = transformer_engine.is_needed(fn, reach.modules)
    if not through_engine:
        # Autograd keeps and watches these, so that a region further out can drop them.
        kept = {id(each) for each in inputs if each.requires_grad}
        reach.arrays = [each for each in reach.arrays if id(each) not in kept]
    history = History(fn, reach.modules)
    world = World(reach, inputs, options, is_new=history.is_new)
    detailed = history.is_new or bool(options.check)
    # On XLA a check would cut each step's graph in two.
    if options.check is not False and (detailed or not any(each.device.type == "xla" for each in inputs)):
        check = Check(fn, reach.modules, history, detailed=detailed)
    else:
        check = None
        history.add()
    del reach
    if through_engine:
        return transformer_engine.run(fn, args, kwargs, options, world, check)
    return _Region(fn, options, world, check).forward(args, kwargs)


def _is_unbuilt(module: Any) -> bool:
    if hasattr(type(module), "has_uninitialized_params"):
        return bool(module.has_uninitialized_params())
    return "_tracker" in vars(module) and not module.built


class _Stop(Exception):
    """A backward within the region needs what has been computed so far, and the forward has gone no further."""


class _Holder:
    __slots__ = ("__weakref__", "tensor", "version")

    tensor: torch.Tensor | None
    version: int

    def __init__(self) -> None:
        self.tensor = None


class _Input(int):
    """Stands for a tensor among the arguments."""


class _Keep(torch.autograd.Function):
    """Saves tensors as an operation would, through whatever hooks are in force."""

    @staticmethod
    def forward(*tensors: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, device="cpu")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[torch.Tensor, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs)


class _Region:
    def __init__(self, fn: Callable[..., Any], options: Options, world: World, check: Check | None) -> None:
        self._fn, self._check, self._lock = fn, check, threading.RLock()
        self._world: World | None = world
        self._first_context, self._context = options.contexts()
        self._saved: list[tuple[weakref.ref[_Holder], Any, torch.dtype]] = []
        self._barrier: xla.Barrier | None = None
        self._complete = False

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # One that is given twice must come back as one: attention asks whether its query is its key.
        tensors = {
            id(each): each
            for each in (*args, *kwargs.values())
            if isinstance(each, torch.Tensor) and each.requires_grad
        }
        places = {key: _Input(number) for number, key in enumerate(tensors)}
        self._args = [places.get(id(each), each) for each in args]
        self._kwargs = {name: places.get(id(each), each) for name, each in kwargs.items()}
        self._kept = _Keep.apply(*tensors.values()) if tensors else None  # type: ignore[no-untyped-call]
        versions = [tensor._version for tensor in tensors.values()]
        with saved_tensors_hooks(self._pack, self._unpack), self._first_context:
            output = enter_region(self._fn, args, kwargs)
        if self._saved and versions != [tensor._version for tensor in tensors.values()]:
            raise RecomputeMismatch(
                f"{describe(self._fn)} changes its input in place, so it cannot be computed again. Turn off "
                "inplace=True in its first operation, or begin it with x = x.clone()."
            )
        assert self._world is not None
        self._world.end_forward()
        if self._check:
            self._check.returned(output)
        self._barrier, self._complete = xla.barrier_for(output), True
        return output

    def release(self) -> None:
        self._world = self._kept = self._check = self._barrier = None
        self._args, self._kwargs = [], {}

    @_disable_dynamo  # a compiled part of the region would have its hooks compiled too
    def _pack(self, tensor: torch.Tensor) -> _Holder:
        holder = _Holder()
        self._saved.append((weakref.ref(holder), _shape(tensor), tensor.dtype))
        if self._check:
            self._check.saved(tensor, again=False)
        return holder

    @_disable_dynamo
    def _unpack(self, holder: _Holder) -> torch.Tensor:
        in_backward = torch._C._current_graph_task_id() != -1
        again = not in_backward or torch._C._autograd._get_current_graph_task_keep_graph()
        with self._lock:
            if holder.tensor is None:
                try:
                    self._recompute()
                except BaseException:
                    self._empty()
                    raise
                if in_backward:
                    # Weakly, or the region's inputs would stay until all of backward is over.
                    after = weakref.WeakMethod(self._empty if again else self._spend)
                    torch.autograd.Variable._execution_engine.queue_callback(lambda: (call := after()) and call())
            tensor = holder.tensor
            # Otherwise the holder goes as soon as its operation is done.
            if again:
                holder.tensor = None
            if not in_backward:
                self._empty()
        assert tensor is not None
        if tensor._version != holder.version:
            # Hooks switch off autograd's own check.
            raise RecomputeMismatch(
                f"A tensor of shape {_shape(tensor)} that {describe(self._fn)} needs for its gradients has been "
                "modified by an inplace operation. The plain call would fail too. Change a copy of it."
            )
        return tensor

    def _empty(self) -> None:
        for reference, _, _ in self._saved:
            if holder := reference():
                holder.tensor = None

    def _spend(self) -> None:
        self._empty()
        if self._complete:
            _spent.add(self)

    def _recompute(self) -> None:
        if (world := self._world) is None:
            raise RecomputeMismatch(
                f"{describe(self._fn)} has had its backward, and another forward has begun since. "
                "Pass retain_graph=True to the first backward."
            )
        check = self._check if self._complete else None
        # Otherwise it runs to its end: a last operation may fill a tensor that it has saved, or a hook release a lock.
        stops, count, wanted = not self._complete, 0, len(self._saved)

        def pack(tensor: torch.Tensor) -> torch.Tensor:
            nonlocal count
            if count == wanted:
                raise _Stop if stops else mismatch(self._fn, "ran more operations")
            reference, *expected = self._saved[count]
            if expected != [_shape(tensor), tensor.dtype]:
                module = current_module()
                place = "" if module is None else f" in {type(module).__name__}"
                raise mismatch(
                    self._fn, f"saved {tensor.dtype} {_shape(tensor)}{place}, in place of {expected[1]} {expected[0]}"
                )
            if check:
                check.saved(tensor, again=True)
            count, tensor = count + 1, tensor.detach() if tensor.requires_grad else tensor
            if holder := reference():
                holder.tensor, holder.version = tensor, tensor._version
            if stops and count == wanted:
                raise _Stop
            return tensor

        def work() -> None:
            args = tuple(tensors[each] if type(each) is _Input else each for each in self._args)
            kwargs = {name: tensors[each] if type(each) is _Input else each for name, each in self._kwargs.items()}
            if self._barrier:
                args, kwargs = self._barrier.through((args, kwargs))
            if check:
                check.begin_again(world.uncopied())
            try:
                with saved_tensors_hooks(partial(_outside_compile, pack), _unchanged), self._context:
                    output = enter_region(self._fn, args, kwargs)
            except Exception:
                # TorchScript turns it into an error of its own.
                if stops and count == wanted:
                    return
                raise
            if count < wanted:
                raise mismatch(self._fn, "ran fewer operations")
            if check:
                check.compare(output)

        # Detached, or a hook that the region puts on its input would be there twice.
        tensors = list(map(_stand_in, self._inputs()))
        world.replay(work)

    def _inputs(self) -> tuple[torch.Tensor, ...]:
        try:
            return () if self._kept is None else self._kept.grad_fn.saved_tensors
        except RuntimeError as error:
            if isinstance(error, RecomputeMismatch) or "inplace" not in str(error):
                raise
            raise RecomputeMismatch(
                f"An input of {describe(self._fn)} was changed in place after the call, so the region cannot be "
                "computed again. Write x = x + y in place of x += y."
            ) from error


@_disable_dynamo
def _outside_compile(pack: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    return pack(tensor)


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    with torch.enable_grad():
        leaf = tensor.detach().requires_grad_()
        return leaf if tensor.is_leaf or not is_plain(leaf) else leaf.view_as(leaf)


def _shape(tensor: torch.Tensor) -> Any:
    return None if tensor.is_nested else list(tensor.shape)


def _unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
