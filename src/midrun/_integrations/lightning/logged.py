"""The running values of `self.log`. Lightning keeps a metric for each name, which a restart has yet to create."""

import builtins
from functools import reduce
from typing import Any

from midrun._errors import UnsupportedState
from midrun._integrations.lightning import compat

_ARGUMENTS = "fx name prog_bar logger on_step on_epoch enable_graph add_dataloader_idx dataloader_idx metric_attribute"
_RUNNING = ("has_reset", "_update_count", "_forward_cache", "_computed")
_TOTALS = ("value", "cumulated_batch_size")  # of a tensor. A torchmetrics metric is saved with the model


class StepMetrics:
    """What `self.log` has given since the last step. Lightning keeps old values for good, so new ones are known by id.

    Attributes:
        values: The present step's.
    """

    def __init__(self, trainer: Any, ranked: str | None) -> None:
        self._trainer, self._ranked = trainer, ranked
        self._step, self._seen = 0, dict[str, Any]()
        self.values: dict[str, Any] = {}

    def start_with(self, values: dict[str, Any]) -> None:
        self._step, self._seen = compat.batches_done(self._trainer), compat.callback_metrics(self._trainer)
        self.values = values

    def update(self, *, may_rank: bool) -> None:
        """The metric of `keep_best` makes a save due, so all processes take process 0's, and only if `may_rank`."""
        step, now = compat.batches_done(self._trainer), compat.callback_metrics(self._trainer)
        new = {name: value for name, value in now.items() if value is not self._seen.get(name)}
        if self._ranked is not None:
            score = new.pop(self._ranked, None)
            if not may_rank:
                now[self._ranked] = self._seen.get(self._ranked)
            elif (score := self._trainer.strategy.broadcast(None if score is None else float(score))) is not None:
                new[self._ranked] = score
        self.values = (self.values if step == self._step else {}) | new
        self._step, self._seen = step, now


def state(trainer: Any) -> dict[str, Any]:
    return {key: _saved(metric, trainer.lightning_module) for key, metric in compat.results(trainer).items()}


def restore(trainer: Any, saved: dict[str, Any]) -> None:
    result, results = compat.module(trainer, ".trainer.connectors.logger_connector.result"), compat.results(trainer)
    results.clear()
    for key, each in saved.items():
        meta = result._Metadata(**each["arguments"])
        if each["is_builtin"]:  # Lightning takes `sum` too, and compares it with each later call's
            meta.reduce_fx = getattr(builtins, meta.reduce_fx.__name__)
        meta.sync = result._Sync(fn=trainer.strategy.reduce, **each["sync"])
        results[key] = metric = result._ResultMetric(meta, each["is_tensor"])
        vars(metric).update(each["running"])
        if not metric.is_tensor:
            metric.value = _at(meta.metric_attribute, trainer.lightning_module)


def _at(path: str, model: Any) -> Any:
    return reduce(lambda owner, name: getattr(owner, name, None), path.split("."), model)


def _saved(metric: Any, model: Any) -> dict[str, Any]:
    meta, names = metric.meta, _RUNNING + _TOTALS * metric.is_tensor
    if meta.sync.group is not None:
        raise UnsupportedState(f"self.log({meta.name!r}, sync_dist_group=...) cannot be saved. Reduce it yourself.")
    if not metric.is_tensor and _at(meta.metric_attribute, model) is not metric.value:
        raise UnsupportedState(
            f"The metric of self.log({meta.name!r}, ...) is not the model's {meta.metric_attribute!r}, so its running "
            "values cannot be saved. Make it an attribute of the model."
        )
    return {
        "arguments": {name: getattr(meta, name) for name in _ARGUMENTS.split()}
        | {"reduce_fx": meta.reduce_fx.__name__},
        "is_builtin": meta.reduce_fx.__module__ == "builtins",
        "sync": {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only},
        "is_tensor": metric.is_tensor,
        "running": {name: vars(metric)[name] for name in names if name in vars(metric)},
    }
