"""Positions as files in a folder, under MaxText's names. What those cannot hold goes in `midrun_<index>.json`."""

import json
import re
from typing import Any

import msgspec

from midrun._distributed import job
from midrun._distributed.channel import poll
from midrun._errors import CheckpointError, CorruptCheckpoint, warn
from midrun._io import values
from midrun._io.storage import TIMEOUT
from midrun._state.adapters.grain.host import Host, Misfit, Position

_ELASTIC = "process_0.json"
# With a float expansion factor, MaxText writes the count as "2.0".
_STREAM = re.compile(r"process_(\d+)-of-(\d+)(?:\.0)?\.json")
_ADDED = re.compile(r"midrun_(\d+)\.json")


def texts_of(positions: list[Position]) -> dict[str, str]:
    """What this process writes, in order: an added file comes after the one that it adds to."""
    texts, leads = {}, job.current().rank == 0
    for position in positions:
        state = position.state
        text = state.decode() if isinstance(state, bytes) else json.dumps(state, indent=4)
        if position.kind == "stream":
            texts[f"process_{position.index}-of-{position.count}.json"] = text
        elif leads:
            texts[_ELASTIC] = text
        if leads or position.kind != "elastic":
            # The state again, since JSON turns its integer keys into strings, which Grain then overlooks.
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


class Folder:
    """The positions in a folder that midrun, MaxText or Grain wrote. It takes any kind of path."""

    def __init__(self, directory: Any, host: Host) -> None:
        self._directory, self._host = directory, host
        self._names = sorted(path.name for path in directory.iterdir()) if directory.exists() else []
        self._streams = {int(m[1]): (m[0], int(m[2])) for m in map(_STREAM.fullmatch, self._names) if m}
        self._added = {int(m[1]): m[0] for m in map(_ADDED.fullmatch, self._names) if m}

    def first(self) -> Position | None:
        return self.get(min(self._added or self._streams, default=0))

    def get(self, index: int) -> Position | None:
        try:
            return self._read(index)
        except (ValueError, msgspec.ValidationError) as error:
            raise CorruptCheckpoint(
                f"The position of iterator {index} in {self._directory} cannot be read: {error}. Use another step."
            ) from None

    def _read(self, index: int) -> Position | None:
        kind = self._host.kind
        if index in self._added:
            return msgspec.convert(values.decode(json.loads(self._text(self._added[index]))), Position)
        if self._added:
            return None
        if index in self._streams:
            name, count = self._streams[index]
            # Grain's own save files elastic iterators this way too.
            return Position(kind, index, 1 if kind == "elastic" else count, self._state(name))
        if _ELASTIC not in self._names or index:
            return None
        if kind == "elastic shards":
            if job.current().size > 1:
                advice = "MaxText saves only process 0's position of an ElasticIterator over an iterable dataset."
                raise Misfit([("", "the other shards' positions were not saved")], f"{advice} Start the data afresh.")
            warn(f"{self._directory} has process 0's position alone. That is right only if one process saved it.")
        return Position("elastic" if kind == "stream" else kind, 0, 1, self._state(_ELASTIC))

    def _state(self, name: str) -> Any:
        text = self._text(name)
        return text.encode() if self._host.keeps_bytes() else json.loads(text)

    def _text(self, name: str) -> str:
        return str((self._directory / name).read_text())
