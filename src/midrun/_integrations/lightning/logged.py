"""The running values of `self.log`. Lightning keeps a metric for each name, which a restart has yet to create."""

from functools import reduce
from typing import Any

from midrun._errors import UnsupportedState
from midrun._integrations.lightning import compat

_ARGUMENTS = "fx name prog_bar logger on_step on_epoch enable_graph add_dataloader_idx dataloader_idx metric_attribute"
_RUNNING = ("has_reset", "_update_count", "_forward_cache", "_computed")
_TOTALS = ("value", "cumulated_batch_size")  # of a tensor. A torchmetrics metric is saved with the model


def state(trainer: Any) -> dict[str, Any]:
    return {key: _saved(metric) for key, metric in compat.results(trainer).items()}


def restore(trainer: Any, saved: dict[str, Any]) -> None:
    result, results = compat.module(trainer, ".trainer.connectors.logger_connector.result"), compat.results(trainer)
    results.clear()
    for key, each in saved.items():
        meta = result._Metadata(**each["arguments"])
        meta.sync = result._Sync(fn=trainer.strategy.reduce, **each["sync"])
        results[key] = metric = result._ResultMetric(meta, each["is_tensor"])
        vars(metric).update(each["running"])
        if not metric.is_tensor:
            metric.value = reduce(getattr, meta.metric_attribute.split("."), trainer.lightning_module)


def _saved(metric: Any) -> dict[str, Any]:
    meta, names = metric.meta, _RUNNING + _TOTALS * metric.is_tensor
    if meta.sync.group is not None:
        raise UnsupportedState(f"self.log({meta.name!r}, sync_dist_group=...) cannot be saved. Reduce it yourself.")
    return {
        "arguments": {name: getattr(meta, name) for name in _ARGUMENTS.split()}
        | {"reduce_fx": meta.reduce_fx.__name__},
        "sync": {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only},
        "is_tensor": metric.is_tensor,
        "running": {name: vars(metric)[name] for name in names if name in vars(metric)},
    }
