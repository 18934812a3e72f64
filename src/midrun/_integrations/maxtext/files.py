"""Writing and opening the files that `position_files.py` of the Grain adapter describes."""

import json
from contextlib import suppress
from typing import Any

import msgspec

from midrun._distributed import job
from midrun._distributed.channel import poll
from midrun._errors import CheckpointError
from midrun._io import values
from midrun._io.storage import TIMEOUT
from midrun._state.adapters.grain.iterators import HostIterators
from midrun._state.adapters.grain.position import Position
from midrun._state.adapters.grain.position_files import ELASTIC_FILE, MIDRUN_FILE, PositionFiles


def file_contents(positions: list[Position]) -> dict[str, str]:
    """The files that this process writes, by name, in order. midrun's comes last, and so marks the pair complete."""
    texts, is_rank_0 = {}, job.current().rank == 0
    for position in positions:
        state = position.state
        text = state.decode() if isinstance(state, bytes) else json.dumps(state, indent=4)
        if position.kind == "stream":
            texts[f"process_{position.index}-of-{position.count}.json"] = text
        elif is_rank_0:
            texts[ELASTIC_FILE] = text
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
            seen.update(path.name for path in directory.iterdir() if MIDRUN_FILE.fullmatch(path.name))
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


def saved_in(directory: Any, iterators: HostIterators) -> PositionFiles:
    """`directory` is any `Path`-like object."""
    names = [path.name for path in directory.iterdir()] if directory.exists() else []
    return PositionFiles(directory, names, lambda name: str((directory / name).read_text()), iterators)
