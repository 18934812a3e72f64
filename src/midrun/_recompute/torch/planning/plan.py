"""`plan_recompute` and `Plan`."""

import json
from collections import Counter
from collections.abc import Callable
from typing import Any, Self

from midrun._arguments import as_bytes
from midrun._introspect.kinds import is_a
from midrun._recompute.api import Method
from midrun._recompute.options import FIRST_CALLS, Options


def plan_recompute(model: Any, step: Callable[[], Any], *, budget: int | str) -> "Plan":
    """Choose what a torch model recomputes, so that a step fits in memory and takes the least time.

    Args:
        step: runs one forward and backward, on the largest batch. It is called once, and its effects are undone.
        budget: the most that the step may add to weights, gradients and optimizer state: bytes, or as "6GiB".
    """
    plan, limit = Plan(model), as_bytes(budget, "budget")
    if not callable(step) or step is model:
        raise TypeError("step is a function with no arguments that runs one forward and backward. Do not call it.")
    from midrun._recompute.torch.planning import planner

    plan._contents = planner.plan(model, step, limit) | {"modules": len(plan._modules())}
    return plan


class Plan:
    """What each block of a model recomputes. `Plan(model)` is empty, and is there to restore a saved plan into."""

    def __init__(self, model: Any) -> None:
        if not is_a(model, "torch.nn", "Module"):
            raise TypeError(f"A plan is for a torch module; got a {type(model).__name__}.")
        self._model, self._contents = model, dict[str, Any]()
        self._applied: list[Method] | None = None
        self._calls: Counter[str] = Counter()  # of each block

    def __bool__(self) -> bool:
        return bool(self._contents)

    def apply(self) -> Self:
        """Install it, in place of any other. Leaving a `with` block calls `remove`."""
        if not self:
            raise ValueError("This plan is empty. Restore a saved one into it, or call plan_recompute().")
        blocks, self._applied = self._blocks(self._contents), []
        for block, row in zip(blocks, self._contents["blocks"], strict=True):
            if isinstance(other := vars(block).get("forward"), Method):
                other.remove()
            if row["ops"] != []:
                method = Method(block, "forward", Options()) if row["ops"] is None else _Partly(block, row, self._calls)
                vars(block)["forward"] = method
                self._applied.append(method)
        return self

    def remove(self) -> None:
        """Run the model plainly again."""
        for method in self._applied or ():
            method.remove()
        self._applied = None

    def __enter__(self) -> Self:
        return self.apply()

    def __exit__(self, *_: object) -> None:
        self.remove()

    def state_dict(self) -> dict[str, str]:
        return {"json": json.dumps(self._contents)}

    def load_state_dict(self, state: dict[str, str]) -> None:
        """If this plan is applied, the loaded one takes its place."""
        contents, was_applied = json.loads(state["json"]), self._applied is not None
        self._blocks(contents)
        self.remove()
        self._contents, self._calls = contents, Counter()
        if was_applied and self:
            self.apply()

    def _modules(self) -> dict[str, Any]:
        from midrun._introspect.torch_modules import plain_names

        return dict(plain_names(self._model))

    def _blocks(self, contents: dict[str, Any]) -> list[Any]:
        named, names = self._modules(), [row["name"] for row in contents.get("blocks", ())]
        if contents and (contents["modules"] != len(named) or not named.keys() >= set(names)):
            raise ValueError("The plan is for a model with other modules than this one has. Plan again.")
        return [named[name] for name in names]

    def __repr__(self) -> str:
        if not self:
            return "An empty plan"
        blocks = self._contents["blocks"]
        sums: dict[str, Any] = {key: sum(row[key] for row in blocks) for key in ("held", "flops", "moved", "time")}
        lines = [["block", "recomputes", "holds MiB", "+GFLOP", "+MiB moved", "+time"]]
        for row in (*blocks, {"name": "all", "choice": "", **sums}):
            numbers = _mib(row["held"]), f"{row['flops'] / 1e9:,.2f}", _mib(row["moved"]), f"{row['time']:.1%}"
            lines.append([row["name"] or "(model)", row["choice"], *numbers])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = ["  ".join(f"{cell:{'<>'[at > 1]}{widths[at]}}" for at, cell in enumerate(line)) for line in lines]
        peak, budget, plain = (_mib(self._contents[key]) for key in ("peak", "budget", "plain"))
        return "\n".join([*table, f"Peak {peak} MiB, within {budget} MiB. With no recompute, {plain} MiB."])


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f}"


class _Partly(Method):
    def __init__(self, block: Any, row: dict[str, Any], calls: Counter[str]) -> None:
        super().__init__(block, "forward", Options())
        self._label, self._chosen, self._calls = row["name"] or "the model", frozenset(row["ops"]), calls

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        import torch

        from midrun._recompute.torch.planning import op_replay

        self._calls[self._label] += torch.is_grad_enabled()
        check = self._calls[self._label] <= FIRST_CALLS
        return op_replay.run(self.__wrapped__, args, kwargs, self._label, self._chosen, check)
