"""The metrics of a run's steps, for `keep_best`, without reading every manifest at each start.

A file in the run remembers them. It is only a hint: a step is deleted, or counted among the best, by its own files.
"""

from contextlib import suppress
from functools import cached_property

import msgspec

from midrun._checkpoint.run.steps import Run
from midrun._errors import CheckpointError
from midrun._io.formats.native import annotations, commit

_FILE = ".metrics.json"

Metrics = dict[str, float]


class MetricsCache:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._read: dict[int, Metrics] = {}  # from the steps' own files, or from this process's saves
        self._annotations: dict[int, list[str]] = {}  # that each of those steps had then

    def note(self, step: int, metrics: Metrics) -> None:
        self._read[step], self._annotations[step] = dict(metrics), []

    def forget(self, step: int) -> None:
        self._read.pop(step, None)
        self._annotations.pop(step, None)
        vars(self).get("_hints", {}).pop(step, None)

    def of(self, step: int) -> Metrics | None:
        """By the step's own files; None if those cannot be read."""
        if step not in self._read:
            try:
                head, names = commit.summary(folder := commit.home(self._run.at(step))), folder.list()
                self._read[step] = annotations.metrics(folder, head, names) if head else {}
            except CheckpointError:
                return None
            self._annotations[step] = annotations.among(names)
        return self._read[step]

    def hinted(self, step: int) -> Metrics | None:
        """Like `of`, but by the file where it can."""
        return self._hints[step] if step in self._hints and step not in self._read else self.of(step)

    def confirm(self, step: int, names: list[str]) -> None:
        """Given the annotations that the step has now: from here on its metrics are not a hint, nor out of date."""
        if self._annotations.get(step) != names:
            self._hints.pop(step, None)
            self.forget(step)

    def write_hints(self, steps: list[int]) -> None:
        known = self._hints | self._read
        with suppress(OSError):
            self._run.folder.write(_FILE, msgspec.json.encode({step: known[step] for step in steps if step in known}))

    @cached_property
    def _hints(self) -> dict[int, Metrics]:
        with suppress(OSError, CheckpointError, msgspec.DecodeError):
            found = msgspec.json.decode(
                commit.read_json(self._run.folder, _FILE), type=dict[int, dict[str, float | None]]
            )
            return {step: {name: x for name, x in each.items() if x is not None} for step, each in found.items()}
        return {}
