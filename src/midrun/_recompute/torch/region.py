"""A region under torch's autograd.

The forward pass builds its graph as usual, but a hook replaces each tensor that autograd would save with an empty
placeholder. When backward first asks for one, the region runs again in its recorded `ForwardState`, and the tensors
that it saves then fill all the placeholders, in order. A `Check` compares the two runs.
"""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from midrun._errors import RecomputeMismatch
from midrun._recompute import without_autograd
from midrun._recompute.compat import is_in_jax_transformation, is_unbuilt_keras_layer
from midrun._recompute.options import Options, enter_region
from midrun._recompute.reachable import Reachable
from midrun._recompute.torch import compat, transformer_engine, xla
from midrun._recompute.torch.arrays import is_capturing, is_plain
from midrun._recompute.torch.check import Check, History, current_module, describe, mismatch
from midrun._recompute.torch.forward_state import ForwardState

# Regions whose backward is over, which the next forward pass releases. Otherwise a branch that backward did not reach
# could keep one alive, and through its forward state the region of the step before, and so on.
_finished: "weakref.WeakSet[_Region]" = weakref.WeakSet()


@compat.without_dynamo
def run(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], options: Options) -> Any:
    """Call `fn` as a region, or plainly where there is nothing to recompute."""
    if not callable(fn) or is_in_jax_transformation() or without_autograd.is_symbolic(args, kwargs):
        return without_autograd.run(fn, args, kwargs, options)
    if compat.is_in_torch_func() and torch.is_grad_enabled():
        raise RecomputeMismatch(f"torch.func cannot recompute, so {describe(fn)} must be called plainly under it.")
    if not torch.is_grad_enabled() or compat.is_jit_tracing():
        with options.contexts()[0]:
            return fn(*args, **kwargs)
    if not compat.is_in_backward():
        while _finished:
            _finished.pop().release()
    reachable = Reachable(fn, *args, *kwargs.values())
    if any(map(_is_unbuilt, reachable.modules)):
        return fn(*args, **kwargs)  # this call makes weights, which cannot be done twice
    inputs = list({id(each): each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)}.values())
    needs_engine = transformer_engine.is_needed(fn, reachable.modules)
    if not needs_engine:
        # Autograd saves these and checks their versions, so that a region further out can drop them in its turn.
        kept = {id(each) for each in inputs if each.requires_grad}
        reachable.arrays = [each for each in reachable.arrays if id(each) not in kept]
    if options.policy is not None and (inputs or any(map(torch.is_tensor, reachable.arrays))):
        raise TypeError("policy= is for JAX. For torch, use plan_recompute, or midrun.torch.checkpoint's context_fn.")
    history = History(fn, reachable.modules)
    state = ForwardState(reachable, inputs, options, is_new=history.is_new)
    detailed = history.is_new or bool(options.check)
    # On XLA a check would cut each step's graph in two.
    is_due = detailed or not any(each.device.type == "xla" for each in inputs)
    if options.check is not False and is_due and not is_capturing():
        check = Check(fn, reachable.modules, history, detailed=detailed)
    else:
        check = None
        history.add()
    del reachable
    if needs_engine:
        return transformer_engine.run(fn, args, kwargs, options, state, check)
    return _Region(fn, options, state, check).forward(args, kwargs)


def _is_unbuilt(module: Any) -> bool:
    if hasattr(type(module), "has_uninitialized_params"):
        return bool(module.has_uninitialized_params())
    return is_unbuilt_keras_layer(module)


class _StopEarly(Exception):
    """Ends a second run that a backward within the region has asked for, at the point that the forward has reached."""


class _Placeholder:
    __slots__ = ("__weakref__", "tensor", "version")

    tensor: torch.Tensor | None
    version: int

    def __init__(self) -> None:
        self.tensor = None


class _InputIndex(int):
    """Stands among the arguments for the input tensor with this index."""


class _SaveInputs(torch.autograd.Function):
    """Saves tensors as an operation would, through whatever hooks are in force."""

    @staticmethod
    def forward(*tensors: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, device="cpu")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[torch.Tensor, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs)


class _Region:
    """One call of a region, from its forward pass to the end of its backward."""

    def __init__(self, fn: Callable[..., Any], options: Options, state: ForwardState, check: Check | None) -> None:
        self._fn, self._check, self._lock = fn, check, threading.RLock()
        self._state: ForwardState | None = state
        self._forward_context, self._recompute_context = options.contexts()
        self._saved: list[tuple[weakref.ref[_Placeholder], Any, torch.dtype]] = []
        self._barrier: xla.Barrier | None = None
        self._forward_done = False

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A tensor that is passed twice must be one object in the second run too: attention tests `query is key`.
        tensors = {
            id(each): each
            for each in (*args, *kwargs.values())
            if isinstance(each, torch.Tensor) and each.requires_grad
        }
        indices = {key: _InputIndex(number) for number, key in enumerate(tensors)}
        self._args = [indices.get(id(each), each) for each in args]
        self._kwargs = {name: indices.get(id(each), each) for name, each in kwargs.items()}
        self._saved_inputs = _SaveInputs.apply(*tensors.values()) if tensors else None  # type: ignore[no-untyped-call]
        versions = [compat.version(tensor) for tensor in tensors.values()]
        with saved_tensors_hooks(self._pack, self._unpack), self._forward_context:
            output = enter_region(self._fn, args, kwargs)
        if self._saved and versions != [compat.version(tensor) for tensor in tensors.values()]:
            raise RecomputeMismatch(
                f"{describe(self._fn)} changes its input in place, so it cannot be computed again. Turn off "
                "inplace=True in its first operation, or begin it with x = x.clone()."
            )
        assert self._state is not None
        self._state.end_forward()
        if self._check:
            self._check.returned(output)
        self._barrier, self._forward_done = xla.barrier_for(output), True
        return output

    def release(self) -> None:
        self._state = self._saved_inputs = self._check = self._barrier = None
        self._args, self._kwargs = [], {}

    @compat.without_dynamo  # a compiled part of the region would have its hooks compiled too
    def _pack(self, tensor: torch.Tensor) -> _Placeholder:
        placeholder = _Placeholder()
        self._saved.append((weakref.ref(placeholder), _shape(tensor), tensor.dtype))
        if self._check:
            self._check.saved(tensor, again=False)
        return placeholder

    @compat.without_dynamo
    def _unpack(self, placeholder: _Placeholder) -> torch.Tensor:
        in_backward = compat.is_in_backward()
        may_run_again = not in_backward or compat.backward_retains_graph()
        with self._lock:
            if placeholder.tensor is None:
                try:
                    self._recompute()
                except BaseException:
                    self._clear_placeholders()
                    raise
                if in_backward:
                    # Weakly, or the region's inputs would stay until all of backward is over.
                    after = weakref.WeakMethod(self._clear_placeholders if may_run_again else self._finish)
                    compat.after_backward(lambda: (call := after()) and call())
            tensor = placeholder.tensor
            # Without `retain_graph`, autograd frees the placeholder itself, as soon as its operation is done.
            if may_run_again:
                placeholder.tensor = None
            if not in_backward:
                self._clear_placeholders()
        assert tensor is not None
        if compat.version(tensor) != placeholder.version:
            # Autograd skips its own version check for a tensor that went through hooks.
            raise RecomputeMismatch(
                f"A tensor of shape {_shape(tensor)} that {describe(self._fn)} needs for its gradients has been "
                "modified by an inplace operation. The plain call would fail too. Change a copy of it."
            )
        return tensor

    def _clear_placeholders(self) -> None:
        for reference, _, _ in self._saved:
            if placeholder := reference():
                placeholder.tensor = None

    def _finish(self) -> None:
        self._clear_placeholders()
        if self._forward_done:
            _finished.add(self)

    def _recompute(self) -> None:
        if (state := self._state) is None:
            raise RecomputeMismatch(
                f"{describe(self._fn)} has had its backward, and another forward has begun since. "
                "Pass retain_graph=True to the first backward."
            )
        check = self._check if self._forward_done else None
        # A finished region runs to its end, and not just to its last saved tensor: a later operation may write to that
        # tensor, or a hook may release a lock.
        stops_early, count, wanted = not self._forward_done, 0, len(self._saved)

        def pack(tensor: torch.Tensor) -> torch.Tensor:
            nonlocal count
            if count == wanted:
                raise _StopEarly if stops_early else mismatch(self._fn, "ran more operations")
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
            if placeholder := reference():
                placeholder.tensor, placeholder.version = tensor, compat.version(tensor)
            if stops_early and count == wanted:
                raise _StopEarly
            return tensor

        def work() -> None:
            args = tuple(tensors[each] if type(each) is _InputIndex else each for each in self._args)
            kwargs = {name: tensors[each] if type(each) is _InputIndex else each for name, each in self._kwargs.items()}
            if self._barrier:
                args, kwargs = self._barrier.through((args, kwargs))
            if check:
                check.begin_again(state.uncopied())
            try:
                with saved_tensors_hooks(partial(_outside_compile, pack), _unchanged), self._recompute_context:
                    output = enter_region(self._fn, args, kwargs)
            except Exception:
                # Not only `_StopEarly`, since TorchScript turns that into an error of its own.
                if stops_early and count == wanted:
                    return
                raise
            if count < wanted:
                raise mismatch(self._fn, "ran fewer operations")
            if check:
                check.compare(output)

        # Detached, or a hook that the region puts on its input would be there twice.
        tensors = list(map(_detached, self._inputs()))
        state.replay(work)

    def _inputs(self) -> tuple[torch.Tensor, ...]:
        try:
            return () if self._saved_inputs is None else self._saved_inputs.grad_fn.saved_tensors
        except RuntimeError as error:
            if isinstance(error, RecomputeMismatch) or "inplace" not in str(error):
                raise
            raise RecomputeMismatch(
                f"An input of {describe(self._fn)} was changed in place after the call, so the region cannot be "
                "computed again. Write x = x + y in place of x += y."
            ) from error


@compat.without_dynamo
def _outside_compile(pack: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    return pack(tensor)


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    with torch.enable_grad():
        leaf = tensor.detach().requires_grad_()
        return leaf if tensor.is_leaf or not is_plain(leaf) else leaf.view_as(leaf)


def _shape(tensor: torch.Tensor) -> Any:
    return None if tensor.is_nested else list(tensor.shape)


def _unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
