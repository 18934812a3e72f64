"""A torch module as the target of a `Plan`: applying a plan replaces the `forward` of its blocks."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import nn

from midrun._introspect.torch_modules import plain_names
from midrun._recompute import sizes
from midrun._recompute.options import FIRST_CALLS, Options
from midrun._recompute.overrides import Override
from midrun._recompute.torch import compat, region
from midrun._recompute.torch.arrays import is_capturing
from midrun._recompute.torch.planning import loss, loss_choices, op_replay, ops

_WHOLE = Options()


class ModuleTarget:
    """In a block's row, "ops" names the operations that run again, or is None for the whole block.

    "shapes" has those of its inputs, for each call that was measured. The row of the loss has the head's name.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._overrides: list[Override] = []
        self._counted: dict[str, Any] = {}  # the plan that the next two are for
        self._calls: Counter[str] = Counter()  # of each block. It outlasts `remove`, so a `with` in a loop is cheap
        self._watch = sizes.Watch()

    def check(self, contents: dict[str, Any]) -> None:
        modules = dict(plain_names(self._model))
        if contents.get("modules") != len(modules) or any(row["name"] not in modules for row in contents["blocks"]):
            raise ValueError("The plan is for a model with other modules than this one has. Plan again.")

    def apply(self, contents: dict[str, Any]) -> None:
        if any(map(compat.is_compiled, self._model.modules())):
            _refuse_compiling()
        if contents is not self._counted:
            self._counted, self._calls, self._watch = contents, Counter(), sizes.Watch()
        modules, self._overrides = dict(plain_names(self._model)), []
        if isinstance(other := vars(modules[""]).get("forward"), loss.LossInChunks):
            other.remove()
        for row in contents["blocks"]:
            block = modules[row["name"]]
            if "is_loss" not in row:
                self._overrides.append(_Planned(block, row, self._calls, self._watch).install())
            else:
                remakes, observer = row["choice"] == loss_choices.REMAKE, partial(_planned_loss, row, self._watch)
                self._overrides.append(
                    loss.LossInChunks(modules[""], block, remakes=remakes, observer=observer).install()
                )

    def remove(self) -> None:
        while self._overrides:
            self._overrides.pop().remove()


class _Planned(Override):
    def __init__(self, block: nn.Module, row: dict[str, Any], calls: Counter[str], watch: sizes.Watch) -> None:
        super().__init__(block, "forward")
        self._label, self._shapes, self._calls, self._watch = (
            row["name"] or "the model",
            row.get("shapes"),
            calls,
            watch,
        )
        self._chosen = None if row["ops"] is None else frozenset(row["ops"])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            _refuse_compiling()
        if self._shapes:
            self._watch.see(self._label, self._shapes, ops.shapes_of(args, kwargs))
        if self._chosen is None:
            return region.run(self.__wrapped__, args, kwargs, _WHOLE)
        if not self._chosen:
            return self.__wrapped__(*args, **kwargs)
        self._calls[self._label] += 1
        check = self._calls[self._label] <= FIRST_CALLS and not is_capturing()
        return op_replay.run(self.__wrapped__, args, kwargs, self._label, self._chosen, check)


def _planned_loss(row: dict[str, Any], watch: sizes.Watch, logits: torch.Tensor, _: bool, __: int, call: Any) -> Any:
    if logits.requires_grad:
        watch.see("the loss", row["shapes"], [list(logits.shape)])
    # If the measured batch was in chunks, a smaller one must be too.
    return None if row["choice"] == loss_choices.PLAIN else call(even_if_few=True)


@compat.without_dynamo
def _refuse_compiling() -> None:
    raise ValueError("The model is compiled, and a plan is for eager code. Remove the plan, and use recompute_modules.")
