"""Everything that a region can see, as it was when its forward pass began, so that the second run sees the same."""

import contextvars
import pickle
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

from midrun._errors import RecomputeMismatch
from midrun._introspect import global_rng
from midrun._introspect.contents import Contents
from midrun._introspect.global_rng import cudnn
from midrun._introspect.kinds import is_transformer_engines
from midrun._introspect.rollback import Accessor, RestorePoint
from midrun._recompute.options import Options, thread
from midrun._recompute.reachable import HUGE, Reachable
from midrun._recompute.torch.arrays import Arrays, is_capturing, quietly
from midrun._recompute.torch.settings import Settings

R = TypeVar("R")

_one_at_a_time = threading.RLock()  # backward has a thread for each device, and much of this state is global


class ForwardState:
    """It has three parts: Python objects and RNGs (a `RestorePoint`), the values of `Arrays`, and torch's `Settings`.

    Args:
        reachable: what the region can reach.
        inputs: the tensors among its arguments.
        options: the region's.
        is_new: whether this is one of the region's first calls, in which more arrays are copied.
    """

    def __init__(self, reachable: Reachable, inputs: list[torch.Tensor], options: Options, *, is_new: bool) -> None:
        self._settings, self._context = Settings(), contextvars.copy_context()
        reachable.add(self._settings.objects())
        self.modules = reachable.modules
        # Shared objects join the restore point only if the forward pass changes them.
        huge = {id(each): each for each in reachable.shared if isinstance(each, list | dict) and len(each) > HUGE}
        self._shared_lengths = [(each, len(each)) for each in huge.values()]
        self._shared = [Contents(each) for each in reachable.shared if id(each) not in huge]
        self._arrays = Arrays(
            reachable.arrays, reachable.distant_arrays, inputs, is_new=is_new, careful=options.check is not False
        )
        variables = reachable.globals + [(vars(holder), name) for holder, name in reachable.jax_holders]
        variables += [(vars(module), "training") for module in self.modules if is_transformer_engines(module)]
        rngs = [Accessor(handle.get, handle.set) for handle in reachable.rngs]
        if (get_tracker := options.engine.get("get_rng_state_tracker")) is not None:
            rngs.append(Accessor(partial(_tracker_states, get_tracker()), partial(_set_tracker_states, get_tracker())))
        self._objects = RestorePoint(
            containers=reachable.containers,
            contents=map(Contents, reachable.objects),
            variables=variables,
            accessors=rngs,
        )
        self._global_rngs = _GlobalRNGs(self.modules)
        self._objects.add_accessor(Accessor(self._global_rngs.get, global_rng.set_rng_states), self._global_rngs.then)
        self._detach_activations(self._objects.container_copies)

    def end_forward(self) -> None:
        """Keep only what the forward pass has turned out to need."""
        self._arrays.end_forward()
        self._add_changed_shared()
        self._global_rngs.keep_only_advanced()

    def uncopied(self) -> list[Any]:
        """The arrays in which a change through `.data` would leave no trace."""
        return self._arrays.uncopied

    def replay(self, work: Callable[[], R]) -> R:
        """Run `work` in this state, and then return to the present one."""
        if (tensor := self._arrays.lost()) is not None:
            raise RecomputeMismatch(
                f"{self._name(tensor)} was changed in place after its region began, so the region cannot be computed "
                "again. Change a copy of it, or change it after backward."
            )
        with (
            _one_at_a_time,
            self._objects.rolled_back(),
            self._arrays.rolled_back(),
            self._settings.rolled_back(),
            torch.enable_grad(),
        ):
            was_recomputing, thread.recomputing = thread.recomputing, True
            try:
                return self._context.copy().run(work)
            finally:
                thread.recomputing = was_recomputing

    def roll_back(self) -> None:
        """Go back to this state for good. Planning undoes its measured step with this."""
        self._add_changed_shared()
        self._objects.roll_back()
        self._arrays.roll_back()
        if (tensor := self._arrays.lost()) is not None:
            raise RecomputeMismatch(
                f"{self._name(tensor)} was changed in place by the step, and is too large to have been kept. "
                "Leave that change out of the step."
            )

    def _add_changed_shared(self) -> None:
        """Roll back what the forward pass has changed, such as a list of auxiliary losses.

        The other shared objects are left alone, since another thread may be using them.
        """
        for each in self._shared:
            if not each.is_same():
                self._objects.contents.append(each)
                self._detach_activations([each.then])
        for container, length in self._shared_lengths:
            if len(container) > length:
                self._objects.add_prefix(container, length)
        self._shared, self._shared_lengths = [], []

    def _detach_activations(self, copies: list[Any]) -> None:
        """Replace tensors that have a graph by detached views, in these copies of containers.

        A module may hold an activation of the step before. That would keep its graph alive, the graph its forward
        state, and so on back through every step.
        """
        views: dict[int, torch.Tensor] = {}
        for items in filter(None, copies):
            for key, value in items.items() if type(items) is dict else enumerate(items):
                if type(value) is torch.Tensor and value.grad_fn is not None:
                    if id(value) not in views:
                        with quietly():
                            views[id(value)] = value.detach().requires_grad_()
                        self._arrays.replace(value, views[id(value)])
                    items[key] = views[id(value)]

    def _name(self, tensor: torch.Tensor) -> str:
        for module in self.modules:
            for name, value in (*module.named_parameters(), *module.named_buffers(), *vars(module).items()):
                if value is tensor:
                    return f"{type(module).__name__}.{name}"
        return f"A tensor of shape {list(tensor.shape)}"


class _GlobalRNGs:
    """The global RNGs that are rolled back. `then` has their recorded states, by name."""

    def __init__(self, modules: list[Any]) -> None:
        self._has_cudnn = cudnn.is_used_by(each for each in modules if getattr(each, "training", False))
        if self._has_cudnn and is_capturing():
            raise RecomputeMismatch(
                "The dropout of a recurrent network cannot be drawn again within a CUDA graph. Leave that network "
                "out of the region, or do not capture the step."
            )
        try:
            self.then = self._all()
        except RuntimeError as error:
            if not is_capturing():
                raise
            raise RecomputeMismatch(
                f"torch {torch.__version__} cannot read the GPU's RNG while a CUDA graph is captured, so nothing can "
                "be recomputed there. Upgrade to torch 2.10 or later, or do not capture the step."
            ) from error

    def _all(self) -> dict[str, Any]:
        with cudnn.included(self._has_cudnn):
            return global_rng.get_rng_states()

    def get(self) -> dict[str, Any]:
        states = self._all()
        return {name: states[name] for name in self.then}

    def keep_only_advanced(self) -> None:
        """The others are left alone, since a loader's thread or another device's may be drawing from them."""
        now = self._all()
        for name in [name for name, state in self.then.items() if pickle.dumps(state) == pickle.dumps(now.get(name))]:
            del self.then[name]


def _tracker_states(tracker: Any) -> dict[str, Any]:
    """The RNG tracker of Megatron or Transformer Engine holds state tensors, or live generators."""
    states = tracker.get_states().items()
    return {name: (each, each.get_state() if isinstance(each, torch.Generator) else None) for name, each in states}


def _set_tracker_states(tracker: Any, states: dict[str, Any]) -> None:
    tracker.set_states(
        {name: each if state is None else each.set_state(state) for name, (each, state) in states.items()}
    )
