"""`plan_recompute` and `Plan`. What is particular to a framework is behind `Target`."""

import json
import sys
from collections.abc import Callable
from typing import Any, Protocol, Self

from midrun._arguments import as_bytes
from midrun._introspect.kinds import is_a
from midrun._recompute import plan_text

# A plan as it is saved: "budget", "peak" and "plain" in bytes, and "blocks", a row for each block. The rest, and the
# keys of a row that are not printed, belong to the target. An empty dict is an empty plan.
PlanData = dict[str, Any]


class Target(Protocol):
    """What a plan is made for and applied to."""

    def check(self, contents: PlanData) -> None:
        """Raise a ValueError if the plan was made for something else."""

    def apply(self, contents: PlanData) -> None: ...

    def remove(self) -> None: ...


def plan_recompute(model: Any, step: Callable[[], Any], *, budget: int | str) -> "Plan":
    """Choose what a torch model recomputes, so that a step fits in memory and takes the least time.

    Args:
        model: An eager torch module, which may be wrapped in DDP or sharded with FSDP2. Every rank must call this.
        step: Runs one forward and backward pass, on the largest batch. midrun calls it, and undoes its effects.
        budget: The most that the step may add to weights, gradients and optimizer state: bytes, or as `"6GiB"`.

    Returns:
        A plan, which takes effect when you call its `apply`.

    Raises:
        ValueError: No plan fits, and the message has the smallest budget that would. Or the model is compiled or
            recomputed already, or `step` runs an optimizer or no backward.

    Example:
        >>> import midrun, torch
        >>> model = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(64, 4, 256) for _ in range(4)))
        >>> x = torch.randn(128, 8, 64)
        >>> plan = midrun.plan_recompute(model, lambda: model(x).square().mean().backward(), budget="32MiB").apply()
        >>> print(str(plan).splitlines()[-1])
        Peak ... MiB, within 32.0 MiB. With no recompute, ... MiB.
    """
    if not is_a(model, "torch.nn", "Module"):
        raise TypeError(
            f"This plans for a torch module; got a {type(model).__name__}. For JAX, use midrun.jax.plan_recompute."
        )
    from midrun._recompute.torch.planning import planner

    limit = as_bytes(budget, "budget")
    if not callable(step) or step is model:
        raise TypeError("step is a function with no arguments that runs one forward and backward. Do not call it.")
    return filled(model, planner.plan(model, step, limit))


def filled(model: Any, contents: PlanData) -> "Plan":
    plan = Plan(model)
    plan._contents = contents
    return plan


class Plan:
    """What each block of a model recomputes. Print it to see the choices, or put it in a state to save it.

    `plan_recompute` makes one. `Plan(model)` is empty and falsy, and is there to restore a saved plan into. As a
    context manager, a plan is applied for the length of the block.

    Args:
        model: The torch module, or the JAX step, that the plan is for.

    Raises:
        TypeError: `model` is neither.

    Example:
        >>> import midrun, torch
        >>> model = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(8, 2, 16) for _ in range(2)))
        >>> x = torch.randn(4, 2, 8)
        >>> midrun.save("plan", midrun.plan_recompute(model, lambda: model(x).sum().backward(), budget="1GiB"))
        >>> plan = midrun.Plan(model)
        >>> bool(plan), bool(midrun.load("plan", plan))
        (False, True)
    """

    def __init__(self, model: Any) -> None:
        if is_a(model, "torch.nn", "Module"):
            from midrun._recompute.torch.planning.target import ModuleTarget

            self._target: Target = ModuleTarget(model)
        elif callable(model) and "jax" in sys.modules:
            from midrun._recompute.jax.target import StepTarget

            self._target = StepTarget(model)
        else:
            raise TypeError(f"A plan is for a torch module or a JAX step; got a {type(model).__name__}.")
        self._contents: PlanData = {}
        self._is_applied = False

    def __bool__(self) -> bool:
        return bool(self._contents)

    def apply(self) -> Self:
        """Make the model follow this plan, in place of any other. Its names and `state_dict` do not change.

        Returns:
            This plan.

        Raises:
            ValueError: The plan is empty, or the model's modules have changed since it was made.
        """
        if not self:
            raise ValueError("This plan is empty. Restore a saved one into it, or call plan_recompute().")
        self._target.check(self._contents)
        self._target.apply(self._contents)
        self._is_applied = True
        return self

    def remove(self) -> None:
        """Run the model as it is written again."""
        self._target.remove()
        self._is_applied = False

    def __enter__(self) -> Self:
        return self.apply()

    def __exit__(self, *_: object) -> None:
        self.remove()

    def state_dict(self) -> dict[str, str]:
        return {"json": json.dumps(self._contents)}

    def load_state_dict(self, state: dict[str, str]) -> None:
        if contents := json.loads(state["json"]):
            self._target.check(contents)
        was_applied = self._is_applied
        self.remove()
        self._contents = contents
        if was_applied and self:
            self.apply()

    def __repr__(self) -> str:
        if not self:
            return "An empty plan"
        return plan_text.table(self._contents)
