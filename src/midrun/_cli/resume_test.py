"""The half of `midrun check` that runs inside the script: save at each step, note what was saved, and die when told.

`check.py` starts the script with the variables below in its environment. `import midrun` then calls `install`.
"""

import gc
import os
import signal
import sys
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from midrun._checkpoint import events
from midrun._checkpoint.save import SaveInfo
from midrun._io import names, tree
from midrun._io.formats.native import checksums, commit
from midrun._io.formats.native.source import open_native
from midrun._io.source import Source
from midrun._io.storage import Folder, LocalFolder, redirect
from midrun._state import adapters, nodes

FOLDER, LIMIT, KILLED_AT = "MIDRUN_CHECK_FOLDER", "MIDRUN_CHECK_STEPS", "MIDRUN_CHECK_KILLED_AT"
ATTRIBUTE = f"{names.INTERNAL}/{names.ATTRIBUTES}/"  # before the name of one that training has changed
KILLED, STARTED_OVER = "killed", "started-over"

_WRITTEN = ".midrun-check"  # after a mirrored path, the mark that the script writes there
# What people forget, though it shows only many steps later.
_SUSPECTS = [("torch.optim.lr_scheduler", "LRScheduler"), ("torch.amp", "GradScaler")]


class Note(msgspec.Struct):
    """Of one process at one step."""

    step: int
    process: int
    digests: dict[str, str]  # by leaf; those of arrays start with "["
    left_out: list[str]


def install() -> None:
    events.FOR_EVERY_RUN.append(_ResumeTest)
    redirect.REDIRECTS.append(_mirror)


def notes(root: Path) -> list[Note]:
    found = [msgspec.json.decode(file.read_bytes(), type=Note) for file in root.glob("note-*.json")]
    return sorted(found, key=lambda note: (note.step, note.process))


class _ResumeTest(events.Subscriber):
    """It tests the first Checkpointer that saves, unless another has resumed and this one has not."""

    audits = True
    _tested: "ClassVar[_ResumeTest | None]" = None
    _any_resumed: ClassVar[bool] = False

    def __init__(self) -> None:
        self._root = Path(os.environ[FOLDER])
        self._resumed: int | None = None
        self._folders: list[Folder] = []  # of the steps that it has saved, and not yet deleted

    def on_resume(self, step: int) -> None:
        self._resumed, _ResumeTest._any_resumed = step, True

    def on_step(self, step: int) -> bool:
        if self._tested is None and (self._resumed is not None or not self._any_resumed):
            _ResumeTest._tested = self
            # Otherwise a script that always starts over would agree with itself.
            killed_at = int(os.environ[KILLED_AT]) if os.environ.get(KILLED_AT) else None
            if killed_at is not None and (self._resumed != killed_at or step < killed_at):
                (self._root / STARTED_OVER).touch()
                self._die()
        return self._tested is self

    def on_commit(self, info: SaveInfo) -> None:
        self._folders = [*(each for each in self._folders if each.path != info.path), LocalFolder(info.path)]

    def on_pause(self, paused: events.Paused) -> None:
        *older, newest = self._folders
        self._folders = [newest]
        with paused.start_collective() as collective:
            for folder in older if collective.rank == 0 else ():
                commit.remove(folder)
            source = open_native(newest, collective.rank, collective.size)
            noted = collective.on_all_ranks(lambda: self._note(source, paused))
        if noted >= int(os.environ[LIMIT]):
            self._die()

    def _note(self, source: Source, paused: events.Paused) -> int:
        """Returns how many steps this rank has noted, in all starts of the script."""
        file, earlier = self._root / f"note-{paused.step}-{source.rank}.json", f"note-*-{source.rank}.json"
        if not file.exists():
            random = tree.leaves(tree.find(source.internal, "random") or 0, f"{names.INTERNAL}/random")
            digests = {name: _digest(source, leaf) for name, leaf in [*tree.leaves(source.tree), *random]}
            digests |= {ATTRIBUTE + name: digest for name, digest in paused.changed_attributes.items()}
            left_out = [] if any(self._root.glob(earlier)) else _left_out(paused.state)
            file.write_bytes(msgspec.json.encode(Note(paused.step, source.rank, digests, left_out)))
        return len(list(self._root.glob(earlier)))

    def _die(self) -> None:
        (self._root / KILLED).touch()
        os.kill(os.getpid(), signal.SIGKILL)


def _mirror(path: str, writes: bool) -> str | None:
    """The path below the scratch folder. None for reading what the script has not written, such as weights."""
    if path.startswith(root := os.environ[FOLDER]):
        return None
    parts = [part.replace(":", "") for part in path.split("/") if part not in ("", "..")]
    above = [os.path.join(root, "files", *parts[:length]) for length in range(len(parts) + 1)]
    if any(os.path.exists(each + _WRITTEN) for each in above):
        return above[-1]
    if not writes:
        return None
    os.makedirs(os.path.dirname(above[-1]), exist_ok=True)
    Path(above[-1] + _WRITTEN).touch()
    return above[-1]


def _digest(source: Source, leaf: tree.Saved) -> str:
    if type(leaf) is not int:
        return checksums.digest(repr(leaf).encode())
    info = source.info(leaf)
    return "[" + checksums.digest(repr((info.dtype, info.shape, source.checksums(leaf))).encode())


def _left_out(state: Any) -> list[str]:
    kinds = tuple(getattr(sys.modules.get(module), name, ()) for module, name in _SUSPECTS)
    root = adapters.walker().walk(state, "saved")
    held = [root.obj, *(child.obj for _, group in nodes.groups(root) for child in group.children.values())]
    # One that is saved covers those that it chains.
    unsaved = [kind for kind in kinds if not any(isinstance(obj, kind) for obj in held)]
    alive = (obj for obj in gc.get_objects() if issubclass(type(obj), tuple(unsaved)))
    return sorted({type(obj).__name__ for obj in alive if getattr(obj, "is_enabled", lambda: True)()})
