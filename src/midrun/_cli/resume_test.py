"""The side of `midrun check` that is within the script: save at each step, note what was saved, and die when told."""

import gc
import os
import signal
import sys
from pathlib import Path
from typing import Any

import msgspec

from midrun._io import names, tree
from midrun._io.formats.native import checksums
from midrun._io.formats.native.source import Reader
from midrun._io.storage.redirect import VARIABLE
from midrun._state import adapters, nodes

LIMIT, KILLED_AT = "MIDRUN_CHECK_STEPS", "MIDRUN_CHECK_KILLED_AT"
ATTRIBUTE = f"{names.OWN}/{names.ATTRIBUTES}/"  # before the name of one that training has changed
KILLED, STARTED_OVER = "killed", "started-over"

# What people forget, though it shows only many steps later.
_SUSPECTS = [("torch.optim.lr_scheduler", "LRScheduler"), ("torch.amp", "GradScaler")]


class Note(msgspec.Struct):
    """Of one process at one step."""

    step: int
    process: int
    digests: dict[str, str]  # by leaf; those of arrays start with "["
    left_out: list[str]


def is_checking() -> bool:
    return VARIABLE in os.environ


def notes(root: Path) -> list[Note]:
    found = [msgspec.json.decode(file.read_bytes(), type=Note) for file in root.glob("note-*.json")]
    return sorted(found, key=lambda note: (note.step, note.process))


class Probe:
    """For the first Checkpointer that saves, unless another has resumed and this one has not."""

    taken = any_resumed = False

    def __init__(self, resumed: int | None, step: int) -> None:
        self._root, self._limit = Path(os.environ[VARIABLE]), int(os.environ[LIMIT])
        Probe.taken = True
        # Otherwise a script that always starts over would agree with itself.
        killed_at = int(os.environ[KILLED_AT]) if os.environ.get(KILLED_AT) else None
        if killed_at is not None and (resumed != killed_at or step < killed_at):
            (self._root / STARTED_OVER).touch()
            self.die()

    @staticmethod
    def is_wanted(resumed: int | None) -> bool:
        return not Probe.taken and (resumed is not None or not Probe.any_resumed) and is_checking()

    def note(self, reader: Reader, step: int, state: Any, attributes: dict[str, str]) -> bool:
        """Returns whether it is time to die."""
        file = self._root / f"note-{step}-{reader.process}.json"
        if not file.exists():
            leaves = [
                *tree.leaves(reader.tree),
                *tree.leaves(tree.find(reader.own, "random") or 0, f"{names.OWN}/random"),
            ]
            digests = {name: _digest(reader, leaf) for name, leaf in leaves}
            digests |= {ATTRIBUTE + name: digest for name, digest in attributes.items()}
            first = not any(self._root.glob(f"note-*-{reader.process}.json"))
            file.write_bytes(
                msgspec.json.encode(Note(step, reader.process, digests, _left_out(state) if first else []))
            )
        return len(list(self._root.glob(f"note-*-{reader.process}.json"))) >= self._limit

    def die(self) -> None:
        (self._root / KILLED).touch()
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


def _digest(reader: Reader, leaf: tree.Saved) -> str:
    if type(leaf) is not int:
        return checksums.digest(repr(leaf).encode())
    info = reader.info(leaf)
    return "[" + checksums.digest(repr((info.dtype, info.shape, reader.checksums(leaf))).encode())


def _left_out(state: Any) -> list[str]:
    kinds = tuple(getattr(sys.modules.get(module), name, ()) for module, name in _SUSPECTS)
    root = adapters.walker().walk(state, "saved")
    held = [root.obj, *(child.obj for _, group in nodes.groups(root) for child in group.children.values())]
    # One that is saved covers those that it chains.
    unsaved = [kind for kind in kinds if not any(isinstance(obj, kind) for obj in held)]
    alive = (obj for obj in gc.get_objects() if issubclass(type(obj), tuple(unsaved)))
    return sorted({type(obj).__name__ for obj in alive if getattr(obj, "_enabled", True)})
