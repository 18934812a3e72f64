"""`gradient_checkpointing` with midrun's exact recompute, and `recompute_budget`."""

import functools
from typing import Any

import torch
import torch.utils.checkpoint
from accelerate.utils import gather_object, recursively_apply

from midrun._integrations.transformers import compat
from midrun._recompute import sizes
from midrun._recompute.plan import Plan, plan_recompute
from midrun._recompute.torch.checkpoint import checkpoint


class Recompute:
    """For one call of `train`. Neither kind changes any result, so nothing of it is saved."""

    def __init__(self, trainer: Any, budget: int | None) -> None:
        self._trainer, self._budget = trainer, budget
        self._layers: list[Any] = []
        self._plan: Plan | None = None
        self._planned_for: list[sizes.Shapes] = []  # each rank's batch

    def begin(self) -> None:
        modules = self._trainer.model.modules()
        self._layers = [each for each in modules if compat.CHECKPOINT_FUNCTION in vars(each)]
        self.before_forward()

    def end(self) -> None:
        if self._plan is not None:
            self._plan.remove()

    def before_forward(self) -> None:
        """Each time, since TRL turns checkpointing off and on again around generation."""
        for layer in self._layers:
            function = getattr(layer, compat.CHECKPOINT_FUNCTION)
            if self._budget is not None:
                compat.turn_off_checkpointing(layer)
            elif getattr(function, "func", function) is torch.utils.checkpoint.checkpoint:
                setattr(
                    layer,
                    compat.CHECKPOINT_FUNCTION,
                    functools.partial(checkpoint, **getattr(function, "keywords", {})),
                )

    def before_step(self, model: Any, inputs: Any) -> None:
        """Plan for the first batch, and again for any that is larger along some axis, on some rank."""
        if self._budget is None:
            return
        shapes, accelerator = sizes.Shapes(), self._trainer.accelerator
        recursively_apply(lambda tensor: shapes.append(list(tensor.shape)), inputs)
        is_larger = not any(sizes.covers(each, shapes) for each in self._planned_for)
        if accelerator.gather(torch.tensor([int(is_larger)], device=accelerator.device)).any():
            self.end()
            self._plan = plan_recompute(
                model, functools.partial(self._step, model, inputs), budget=self._budget
            ).apply()
            self._planned_for = gather_object([shapes])

    def _step(self, model: Any, inputs: Any) -> None:
        model.train()
        with self._trainer.compute_loss_context_manager():
            loss = self._trainer.compute_loss(model, compat.on_device(self._trainer, inputs))
        loss.mean().backward()
