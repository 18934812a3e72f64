"""The running totals of torchmetrics' metrics, which their `state_dict` leaves out."""

from typing import Any

from midrun._introspect.kinds import is_a
from midrun._state.adapters.torch import compat
from midrun._state.nodes import Mode, Node, PerRankLeaf, Stateful
from midrun._state.walk import Walker

TOTALS = "_totals"  # the stored name


def is_metric(module: Any) -> bool:
    return any(base.__module__.startswith("torchmetrics.") for base in type(module).__mro__)


class _Totals(Stateful):
    __slots__ = ()

    def on_world_size_change(self, leaf: PerRankLeaf) -> str:
        return "taken from process 0"


def totals_node(walker: Walker, metric: Any, name: str) -> Node | None:
    if not is_a(metric, "torchmetrics", "Metric"):
        return None

    def accept(totals: dict[str, Any]) -> None:
        for key, value in totals.items():
            setattr(metric, key, value)
        compat.forget_computed(metric)

    totals = compat.metric_totals(metric)
    return _Totals(object(), walker.node(totals, name), accept, Mode.OPAQUE)
