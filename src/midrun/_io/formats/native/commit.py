"""The life of a checkpoint's files: drafted, committed by the manifest, and swept away.

A save's files always have the manifest or a marker beside them: `<token>.pending` while they are written,
`<token>.trash` while they are deleted. So the leftovers of a kill can be told from a checkpoint that lost its
manifest. A commit needs its pending file, so a save that was swept can no longer commit.
"""

import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Literal

from midrun._errors import CheckpointError, CheckpointExists, Damaged, OutsideLink
from midrun._io import limits
from midrun._io.formats.native import extras, manifest
from midrun._io.formats.native.manifest import ANNOTATION, DATA_FILE, MANIFEST, Summary
from midrun._io.storage import Folder, LocalFolder, split

_MARKER = re.compile(r"([0-9a-f]{8})\.(?:pending|trash)")
_SETTLE_SECONDS = 5

# "no manifest": a checkpoint whose manifest is gone, which is damage.
Status = Literal["committed", "no manifest", "unfinished", "none"]


def is_ours(name: str) -> bool:
    return bool(DATA_FILE.fullmatch(name) or _MARKER.fullmatch(name) or ANNOTATION.fullmatch(name))


def status(names: Sequence[str]) -> Status:
    """What a folder with these files holds."""
    if MANIFEST in names:
        return "committed"
    marked = _tokens(names, _MARKER)
    return "no manifest" if _tokens(names, DATA_FILE) - marked else "unfinished" if marked else "none"


def settled_tokens(names: list[str]) -> set[str]:
    """The saves that have files here and are neither being written nor deleted."""
    return _tokens(names, DATA_FILE) - _tokens(names, _MARKER)


def home(folder: Folder) -> Folder:
    """Where a checkpoint's files are. One made of links to another's, as by `cp -rs`, is that other."""
    if not (link := folder.child(MANIFEST)).is_link():
        return folder
    parent, name = split(link.followed())
    # A stranger could guess the path of a manifest, but not the token in the name of a file beside it.
    return parent if name == MANIFEST and any(map(parent.has, filter(DATA_FILE.fullmatch, folder.list()))) else folder


def read_json(folder: Folder, name: str) -> bytes:
    if isinstance(folder, LocalFolder):  # in a bucket, asking first would double the requests
        folder.await_listed(name)
        limits.check_size(folder.size(name), f"{name} in {folder}")
    return folder.read(name)


def summary(folder: Folder) -> Summary | None:
    """The head of the folder's manifest; None if it has none."""
    try:
        return manifest.decode_summary(read_json(home(folder), MANIFEST), str(folder))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        raise Damaged(f"{folder} is damaged: {MANIFEST} cannot be read: {error}.") from None


def is_gone(folder: Folder, token: str | None) -> bool:
    """Whether the checkpoint, or the one with this token, was removed on purpose."""
    if status(folder.list()) in ("unfinished", "none"):
        return not folder.is_link()
    try:
        head = summary(folder)
    except (Damaged, OutsideLink):
        return False
    return head is not None and head.token != token


def settled_summary(folder: Folder) -> Summary | None:
    """The `summary`, once a deletion or replacement that is under way has ended. One that takes long is not waited for.

    Whoever deletes or slims a step first writes a marker, and then looks for a reason not to: a follower, a pin or a
    new metric. Whoever gives such a reason writes it first, and then calls this. So one of the two sees the other.
    """
    deadline = time.monotonic() + _SETTLE_SECONDS
    while _tokens(names := folder.list(), _MARKER) and MANIFEST in names and time.monotonic() < deadline:
        time.sleep(0.02)
    return summary(folder)


def is_pending(folder: Folder, token: str) -> bool:
    return folder.await_shared(f"{token}.pending")


class Draft:
    """A save in progress."""

    def __init__(self, folder: Folder, *, replace: bool) -> None:
        self.folder, self._replace = folder, replace
        # Not from a generator that training may have seeded, or that a draw would advance.
        self.token = os.urandom(4).hex()
        self._begun = self._made_folder = self._published = False

    def begin(self) -> None:
        # Before the marker: whoever sees that, and then commits, has changed the version.
        self._replaces = self.folder.version(MANIFEST) if self._replace else None
        self._made_folder, self._begun = self.folder.create(), True
        self.folder.write(f"{self.token}.pending", b"")
        self.folder.sync()

    def commit(self, data: bytes, is_being_read: Callable[[], bool] = lambda: False) -> None:
        """The files of what it replaces are deleted, unless that `is_being_read`."""
        self.folder.sync()
        others = [name for name in self.folder.list() if is_ours(name) and not name.startswith(self.token)]
        self._published = True
        try:
            self.folder.publish(f"{self.token}.pending", MANIFEST, data, self._replaces)
        except (FileExistsError, FileNotFoundError):
            raise CheckpointExists(
                f"Another writer saved to {self.folder}, or removed it, during this save, so this one was "
                "dropped. Give each writer a path of its own; in a job, save on one process or pass collective=True."
            ) from None
        # The checkpoint stands; what cannot be deleted now goes with the next sweep.
        if others:
            with suppress(OSError, CheckpointError):
                if not is_being_read():
                    _sweep(self.folder, others)

    def discard(self, *, others_may_write: bool) -> None:
        """Remove what the save wrote. While more of its files may come, a marker stays to account for them."""
        if not self._begun:
            return
        with suppress(OSError):
            if self._published:
                # The error may have come just after the manifest went in.
                with suppress(CheckpointError):
                    if (head := summary(self.folder)) and head.token == self.token:
                        return
            _delete(self.folder, self.token, self.folder.list(), markers=not others_may_write)
            if self._made_folder:
                self.folder.remove()


def retire(folder: Folder) -> None:
    """Stop every save in progress from committing; in a bucket, but for one whose request is on its way."""
    _retire(folder, folder.list())


def sweep(folder: Folder) -> None:
    """Delete the files of every save but the committed one, unless one is in progress."""
    names = folder.list()
    if any(name.endswith(".pending") for name in names if is_ours(name)):
        return
    if has_leftovers(names):
        _sweep(folder, names)


def has_leftovers(names: Sequence[str]) -> bool:
    saves = _tokens(names, DATA_FILE)
    return bool(_tokens(names, _MARKER)) or len(saves) > 1 or (not saves and bool(_tokens(names, ANNOTATION)))


def _retire(folder: Folder, names: list[str]) -> None:
    for name in names:
        if name.endswith(".pending") and is_ours(name):
            with suppress(FileNotFoundError):
                folder.rename(name, name.replace(".pending", ".trash"))


def _sweep(folder: Folder, names: list[str]) -> None:
    marked = _tokens(names, _MARKER)
    tokens = _tokens(names, DATA_FILE) | marked
    _retire(folder, names)
    # From here on none of these tokens can commit, so the manifest has the last word.
    head = summary(folder)
    folder.sync()  # its writer may have failed or died just before that
    if head or tokens <= marked:
        _delete_annotations(folder, names, but=head.identity if head else None)
    for token in tokens if head else marked:
        _delete(folder, token, [] if head and token == head.token else names)


def remove(folder: Folder, unless: Callable[[], bool] = lambda: False) -> bool:
    """Delete a checkpoint, and its folder unless somebody else's files are in it. Returns whether it did.

    `unless` is asked at the last moment: see `settled_summary`.
    """
    if folder.is_link():
        # The files are another run's.
        folder.remove()
        return True
    names = folder.list()
    tokens = _tokens(names, DATA_FILE) | _tokens(names, _MARKER)
    if not tokens and MANIFEST not in names:
        return False
    for token in tokens:
        folder.write(f"{token}.trash", b"")
    folder.sync()
    if unless():
        folder.delete(*(f"{token}.trash" for token in tokens))
        return False
    # A save may be slimming it. Once that is stopped, look again for what it has written.
    _retire(folder, names)
    while more := _tokens(names := folder.list(), DATA_FILE).union(_tokens(names, _MARKER)) - tokens:
        for token in more:
            folder.write(f"{token}.trash", b"")
        _retire(folder, names)
        folder.sync()
        tokens |= more
    folder.delete(MANIFEST)
    folder.sync()
    _delete_annotations(folder, names)
    for token in tokens:
        _delete(folder, token, names)
    folder.remove()
    return True


def _delete_annotations(folder: Folder, names: list[str], but: str | None = None) -> None:
    if files := [match[0] for match in map(ANNOTATION.fullmatch, names) if match and match[1] != but]:
        folder.delete(*files)


def _delete(folder: Folder, token: str, names: list[str], *, markers: bool = True) -> None:
    if files := [name for name in names if name.startswith(token) and DATA_FILE.fullmatch(name)]:
        if any(name.endswith(".files.json") for name in files):
            head = summary(folder)  # of the save that has replaced this one, or that this one has failed to replace
            extras.delete(folder, token, names, but=(head and head.files) or ())
        folder.delete(*files)
        folder.sync()
    if markers:
        folder.delete(f"{token}.pending", f"{token}.trash")


def _tokens(names: Iterable[str], pattern: re.Pattern[str]) -> set[str]:
    return {match[1] for name in names if (match := pattern.fullmatch(name))}
