"""The metrics of a run's steps, for `keep_best`, without reading every manifest at each start.

A file in the run remembers them. It is only a hint: a step is deleted, or counted among the best, by its own manifest.
"""

from contextlib import suppress

import msgspec

from midrun._checkpoint.run.retention import Retention
from midrun._checkpoint.run.steps import Run
from midrun._errors import CheckpointError
from midrun._io import commit, values

_FILE = ".metrics.json"

Metrics = dict[str, float]


class Scores:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._read: dict[int, Metrics] = {}
        self._hints: dict[int, Metrics] | None = None

    def note(self, step: int, metrics: Metrics) -> None:
        self._read[step] = dict(metrics)

    def forget(self, step: int) -> None:
        self._read.pop(step, None)
        (self._hints or {}).pop(step, None)

    def of(self, step: int) -> Metrics | None:
        """None for a step that cannot be read."""
        if step not in self._read:
            try:
                head = commit.summary(self._run.at(step))
            except CheckpointError:
                return None
            self._read[step] = (head and values.decode(head.metrics)) or {}
        return self._read[step]

    def to_delete(self, steps: list[int], retention: Retention) -> list[int]:
        if retention.metric is None:
            return retention.doomed(steps, self.of)
        if self._hints is None:
            self._hints = self._load()
        hints = self._hints
        while old := retention.doomed(steps, self._hinted):
            deciding = {*old, *retention.best(steps, self._hinted)}
            if not (unconfirmed := (deciding & hints.keys()) - self._read.keys()):
                break
            for step in unconfirmed:
                del hints[step]
        known = hints | self._read
        with suppress(OSError):
            kept = {step: known[step] for step in steps if step in known and step not in old}
            self._run.folder.write(_FILE, msgspec.json.encode(kept))
        return old

    def best(self, steps: list[int], retention: Retention) -> list[int]:
        """After `to_delete` has found some."""
        return [] if retention.metric is None else retention.best(steps, self._hinted)

    def _hinted(self, step: int) -> Metrics | None:
        hints = self._hints or {}
        return hints[step] if step in hints and step not in self._read else self.of(step)

    def _load(self) -> dict[int, Metrics]:
        with suppress(OSError, CheckpointError, msgspec.DecodeError):
            found = msgspec.json.decode(
                commit.read_json(self._run.folder, _FILE), type=dict[int, dict[str, float | None]]
            )
            return {step: {name: x for name, x in each.items() if x is not None} for step, each in found.items()}
        return {}
