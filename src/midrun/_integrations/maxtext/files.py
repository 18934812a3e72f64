"""Iterator positions as files in a folder, under MaxText's names, so that either can read what the other wrote.

process_<index>-of-<count>.json    an ordinary iterator's state
process_0.json                     an elastic iterator's state on process 0
midrun_<index>.json                the whole `Position`, which MaxText ignores and midrun prefers
"""

import json
import re
from typing import Any

import msgspec

from midrun._distributed import job
from midrun._distributed.channel import poll
from midrun._errors import CheckpointError, CorruptCheckpoint, warn
from midrun._io import values
from midrun._io.storage import TIMEOUT
from midrun._state.adapters.grain.iterators import HostIterators
from midrun._state.adapters.grain.position import IncompatiblePosition, Position

_ELASTIC_FILE = "process_0.json"
# With a float expansion factor, MaxText writes the count as "2.0".
_MAXTEXT_FILE = re.compile(r"process_(\d+)-of-(\d+)(?:\.0)?\.json")
_MIDRUN_FILE = re.compile(r"midrun_(\d+)\.json")


def file_contents(positions: list[Position]) -> dict[str, str]:
    """The files that this process writes, by name, in order. midrun's comes last, and so marks the pair complete."""
    texts, is_rank_0 = {}, job.current().rank == 0
    for position in positions:
        state = position.state
        text = state.decode() if isinstance(state, bytes) else json.dumps(state, indent=4)
        if position.kind == "stream":
            texts[f"process_{position.index}-of-{position.count}.json"] = text
        elif is_rank_0:
            texts[_ELASTIC_FILE] = text
        if is_rank_0 or position.kind != "elastic":
            # This repeats the state, because plain JSON turns integer keys into strings, which Grain then ignores.
            texts[f"midrun_{position.index}.json"] = json.dumps(values.encode(msgspec.structs.asdict(position)))
    return texts


def await_others(directory: Any, count: int) -> None:
    """Orbax commits once process 0 has written, whatever the others are doing. So process 0 waits for their files."""
    waiting = set(range(count))

    def complete() -> bool:
        for index in sorted(waiting):
            try:
                json.loads((directory / f"midrun_{index}.json").read_text())
            except (OSError, ValueError):
                return False
            waiting.remove(index)
        return True

    if not poll(complete, TIMEOUT):
        raise CheckpointError(
            f"The position of iterator {min(waiting)} of {count} did not reach {directory} within {TIMEOUT} s; nothing "
            "was committed. Save on every process that loads data, to storage that all share."
        )


class PositionFiles:
    """The `SavedPositions` in a folder that midrun, MaxText or Grain wrote. `directory` is any `Path`-like object."""

    def __init__(self, directory: Any, iterators: HostIterators) -> None:
        self._directory, self._iterators = directory, iterators
        self._names = sorted(path.name for path in directory.iterdir()) if directory.exists() else []
        self._maxtext_files = {int(m[1]): (m[0], int(m[2])) for m in map(_MAXTEXT_FILE.fullmatch, self._names) if m}
        self._midrun_files = {int(m[1]): m[0] for m in map(_MIDRUN_FILE.fullmatch, self._names) if m}

    def first(self) -> Position | None:
        return self.get(min(self._midrun_files or self._maxtext_files, default=0))

    def get(self, index: int) -> Position | None:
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
        if _ELASTIC_FILE not in self._names or index:
            return None
        if kind == "elastic shards":
            if job.current().size > 1:
                advice = "MaxText saves only process 0's position of an ElasticIterator over an iterable dataset."
                raise IncompatiblePosition(
                    [("", "the other shards' positions were not saved")], f"{advice} Start the data afresh."
                )
            warn(f"{self._directory} has process 0's position alone. That is right only if one process saved it.")
        return Position("elastic" if kind == "stream" else kind, 0, 1, self._state(_ELASTIC_FILE))

    def _state(self, name: str) -> Any:
        text = self._text(name)
        return text.encode() if self._iterators.has_bytes_state() else json.loads(text)

    def _text(self, name: str) -> str:
        return str((self._directory / name).read_text())
