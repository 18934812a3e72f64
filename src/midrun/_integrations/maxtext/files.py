"""Iterator positions as files in a folder, under MaxText's names, so that either can read what the other wrote.

process_<index>-of-<count>.json    an ordinary iterator's state
process_0.json                     an elastic iterator's state on process 0
midrun_<index>.json                the whole `Position`, which MaxText ignores and midrun prefers
"""

import json
import re
import textwrap
from contextlib import suppress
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
    seen: set[str] = set()
    written: set[str] = set()

    def complete() -> bool:
        with suppress(OSError, ValueError):  # a file that is still being written
            # Listed, since files that are numbered by rank need not go from 0 to `count - 1`.
            seen.update(path.name for path in directory.iterdir() if _MIDRUN_FILE.fullmatch(path.name))
            for name in seen - written:
                json.loads((directory / name).read_text())
                written.add(name)
        return len(written) >= count

    if not poll(complete, TIMEOUT):
        raise CheckpointError(
            f"The positions of only {len(written)} of {count} iterators reached {directory} within {TIMEOUT} s; "
            "nothing was committed. Save on every process that loads data, each iterator under its own index, to "
            "storage that all share."
        )
    if len(seen) > count:
        raise CheckpointError(
            f"{len(seen)} iterators saved to {directory}, which is for {count}; nothing was committed. Make "
            "expansion_factor_real_data, or the triples' count, fit the number of hosts that load data."
        )


class PositionFiles:
    """The `SavedPositions` in a folder that midrun, MaxText or Grain wrote. `directory` is any `Path`-like object."""

    def __init__(self, directory: Any, iterators: HostIterators) -> None:
        self._directory, self._iterators = directory, iterators
        self._names = sorted(path.name for path in directory.iterdir()) if directory.exists() else []
        self._maxtext_files = {int(m[1]): (m[0], int(m[2])) for m in map(_MAXTEXT_FILE.fullmatch, self._names) if m}
        self._midrun_files = {int(m[1]): m[0] for m in map(_MIDRUN_FILE.fullmatch, self._names) if m}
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
