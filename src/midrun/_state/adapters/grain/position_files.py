"""Iterator positions as files in a folder, under MaxText's names, so that either can read what the other wrote.

process_<index>-of-<count>.json    an ordinary iterator's state
process_0.json                     an elastic iterator's state on process 0
midrun_<index>.json                the whole `Position`, which MaxText ignores and midrun prefers
"""

import json
import re
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from midrun._distributed import job
from midrun._errors import CorruptCheckpoint, warn
from midrun._io import values
from midrun._state.adapters.grain.iterators import HostIterators
from midrun._state.adapters.grain.position import IncompatiblePosition, Position

ELASTIC_FILE = "process_0.json"
# With a float expansion factor, MaxText writes the count as "2.0".
_MAXTEXT_FILE = re.compile(r"process_(\d+)-of-(\d+)(?:\.0)?\.json")
MIDRUN_FILE = re.compile(r"midrun_(\d+)\.json")


class PositionFiles:
    """The `SavedPositions` in a folder that midrun, MaxText or Grain wrote."""

    def __init__(
        self, directory: object, names: Iterable[str], read: Callable[[str], str], iterators: HostIterators
    ) -> None:
        self._directory, self._iterators = directory, iterators
        self._names, self._text = sorted(names), read
        self._maxtext_files = {int(m[1]): (m[0], int(m[2])) for m in map(_MAXTEXT_FILE.fullmatch, self._names) if m}
        self._midrun_files = {int(m[1]): m[0] for m in map(MIDRUN_FILE.fullmatch, self._names) if m}
        self._indices = sorted(self._midrun_files or self._maxtext_files)
        self._counts = sorted({int(m[2]) for m in map(_MAXTEXT_FILE.fullmatch, self._names) if m})

    def first(self) -> Position | None:
        if len(self._counts) > 1:
            raise IncompatiblePosition(
                [("iterators", f"the files are from several saves, with the counts {self._counts}")],
                "Move the files of the earlier saves out of the folder.",
            )
        if self._counts and len(self._indices) > self._counts[0]:
            raise IncompatiblePosition(
                [("iterators", f"{len(self._indices)} were saved, each as one of {self._counts[0]}")],
                "More hosts loaded data than expansion_factor_real_data allowed. Start the data afresh.",
            )
        return self.get(min(self._indices, default=0))

    def get(self, index: int) -> Position | None:
        # With as many files as the count, none is lost: the caller numbers the iterators in another way.
        if self._counts == [len(self._indices)] and index not in self._indices:
            shown = textwrap.shorten(str(self._indices)[1:-1], 80, placeholder=" ...")
            raise IncompatiblePosition(
                [("index", f"saved {shown}; now {index}")],
                "Load data on the ranks that saved, or pass the saved index of each iterator's shard to "
                "GrainCheckpointable as restore_process_index, with restore_process_count.",
            )
        try:
            return self._read(index)
        except (ValueError, msgspec.ValidationError) as error:
            raise CorruptCheckpoint(
                f"The position of iterator {index} in {self._directory} cannot be read: {error}. Use another step."
            ) from None

    def _read(self, index: int) -> Position | None:
        kind = self._iterators.kind
        if index in self._midrun_files:
            return msgspec.convert(values.decode(json.loads(self._text(self._midrun_files[index]))), Position)
        if self._midrun_files:
            return None
        if index in self._maxtext_files:
            name, count = self._maxtext_files[index]
            # Grain's own checkpointing uses these names for elastic iterators too.
            return Position(kind, index, 1 if kind == "elastic" else count, self._state(name))
        if ELASTIC_FILE not in self._names or index:
            return None
        if kind == "elastic shards":
            if job.current().size > 1:
                advice = "MaxText saves only process 0's position of an ElasticIterator over an iterable dataset."
                raise IncompatiblePosition(
                    [("", "the other shards' positions were not saved")], f"{advice} Start the data afresh."
                )
            warn(f"{self._directory} has process 0's position alone. That is right only if one process saved it.")
        return Position("elastic" if kind == "stream" else kind, 0, 1, self._state(ELASTIC_FILE))

    def _state(self, name: str) -> Any:
        text = self._text(name)
        return text.encode() if self._iterators.has_bytes_state() else json.loads(text)
