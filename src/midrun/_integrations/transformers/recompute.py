"""`gradient_checkpointing` with midrun's exact recompute, and `recompute_budget`."""

import functools
from collections.abc import Mapping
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
        self._plans: list[tuple[list[sizes.Shapes], Plan]] = []  # each with the ranks' batches that it was made for

    def begin(self) -> None:
        modules = self._trainer.model.modules()
        self._layers = [each for each in modules if compat.CHECKPOINT_FUNCTION in vars(each)]
        self.before_forward()

    def end(self) -> None:
        if self._plan is not None:
            self._plan.remove()
            self._plan = None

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
        """Apply the first plan that covers every rank's batch, or make another."""
        if self._budget is None:
            return
        shapes, accelerator = sizes.Shapes(), self._trainer.accelerator
        recursively_apply(lambda tensor: shapes.append(list(tensor.shape)), inputs)
        # Only for a batch with padding does a model build an attention mask. No tensor has this shape.
        mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
        shapes += [[0] * 9] * (isinstance(mask, torch.Tensor) and not mask.all())
        covers = [any(sizes.covers(each, shapes) for each in planned) for planned, _ in self._plans]
        on_all = accelerator.gather(torch.tensor([[*covers, True]], device=accelerator.device).int()).all(0)
        if (first := on_all.tolist().index(True)) == len(self._plans):
            self.end()
            plan = plan_recompute(model, functools.partial(self._step, model, inputs), budget=self._budget)
            self._plans.append((gather_object([shapes]), plan))
        if self._plan is not self._plans[first][1]:
            self.end()
            self._plan = self._plans[first][1].apply()

    def _step(self, model: Any, inputs: Any) -> None:
        model.train()
        with self._trainer.compute_loss_context_manager():
            loss = self._trainer.compute_loss(model, compat.on_device(self._trainer, inputs))
        loss.mean().backward()
