"""A torch module as the target of a `Plan`: applying a plan replaces the `forward` of its blocks."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from midrun._introspect.torch_modules import plain_names
from midrun._recompute.options import FIRST_CALLS, Options
from midrun._recompute.overrides import Override, RecomputedMethod
from midrun._recompute.torch import region
from midrun._recompute.torch.planning import op_replay, planner


class ModuleTarget:
    """In a block's row, "ops" names the operations that run again, or is None for the whole block."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._overrides: list[Override] = []
        self._counted: dict[str, Any] = {}  # the plan that `_calls` counts for
        self._calls: Counter[str] = Counter()  # of each block. It outlasts `remove`, so a `with` in a loop is cheap

    def plan(self, step: Callable[[], Any], budget: int) -> dict[str, Any]:
        return planner.plan(self._model, step, budget) | {"modules": len(dict(plain_names(self._model)))}

    def check(self, contents: dict[str, Any]) -> None:
        modules = dict(plain_names(self._model))
        if contents["modules"] != len(modules) or any(row["name"] not in modules for row in contents["blocks"]):
            raise ValueError("The plan is for a model with other modules than this one has. Plan again.")

    def apply(self, contents: dict[str, Any]) -> None:
        if contents is not self._counted:
            self._counted, self._calls = contents, Counter()
        modules, self._overrides = dict(plain_names(self._model)), []
        for row in contents["blocks"]:
            block = modules[row["name"]]
            if isinstance(other := vars(block).get("forward"), Override):
                other.remove()
            if row["ops"] is None:
                self._overrides.append(RecomputedMethod(block, "forward", region.run, Options()).install())
            elif row["ops"]:
                self._overrides.append(_ReplayedOps(block, row, self._calls).install())

    def remove(self) -> None:
        while self._overrides:
            self._overrides.pop().remove()


class _ReplayedOps(Override):
    def __init__(self, block: nn.Module, row: dict[str, Any], calls: Counter[str]) -> None:
        super().__init__(block, "forward")
        self._label, self._chosen, self._calls = row["name"] or "the model", frozenset(row["ops"]), calls

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._calls[self._label] += torch.is_grad_enabled()
        check = self._calls[self._label] <= FIRST_CALLS
        return op_replay.run(self.__wrapped__, args, kwargs, self._label, self._chosen, check)
