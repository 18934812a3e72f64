"""Writing unchanged arrays once: they get packs of their own, which later steps link to or have the server copy."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress

from midrun._array.views import BytesView, ShardView
from midrun._errors import CheckpointError
from midrun._io.formats.native import checksums
from midrun._io.formats.native.index import PackIndex
from midrun._io.formats.native.manifest import Pack
from midrun._io.formats.native.read import verify_pack
from midrun._io.snapshot import Packer, PackPlan, Piece, checksums_of, hash_packs
from midrun._io.storage import Folder

# A shared pack is read again after this many saves or seconds.
_SAVES, _SECONDS = 10, 3600
_SMALL = 1 << 20  # such pieces are kept apart, so that a counter which moves at last does not undo a large pack
_WORTH_SAYING = 256 << 20

# Puts a pack of the step before into the new one, under the given name; False if that cannot be done.
Link = Callable[[Folder, str], bool]
# By a pack's contents and which of its pieces are scanned, the worst value in each piece.
_Scanned = dict[tuple[str, tuple[bool, ...]], list[int]]


class Sharing:
    """Of one rank, from one save to the next. Each rank shares the packs that it wrote."""

    def __init__(self, enabled: bool, notify: Callable[[str], None]) -> None:
        self._enabled, self._notify, self._saves = enabled, notify, 0
        self._due: dict[str, tuple[int, float]] = {}  # by a pack's contents, the save and time of its next check
        self._last: set[str] | None = set()  # the checksums of the last save's pieces, until the advice is given
        self._scanned: _Scanned = {}  # of the packs that the last save shared

    def arrange(self, plans: list[PackPlan], previous: Folder | None, rank: int) -> list[tuple[PackPlan, Link | None]]:
        self._saves += 1
        if not self._enabled or previous is None:
            return [(plan, None) for plan in plans]
        ours = {
            piece.key: (piece, plan.view(number), joined)
            for plan, found in zip(plans, checksums_of(plans, scan=False), strict=True)
            for number, (piece, joined) in enumerate(zip(plan.pieces, found, strict=True))
        }
        scanned, self._scanned = self._scanned, {}
        arranged, unchanged = list[tuple[PackPlan, Link | None]](), set[str]()
        for earlier, record, listed in self._earlier_packs(previous, rank):
            same = [
                name
                for name, joined in zip(listed, record.checksums, strict=True)
                if name in ours and ours[name][2] == joined
            ]
            unchanged.update(same)
            if same == listed:
                plan = PackPlan([ours[name][:2] for name in same], False)
                if checksums.digest(plan.header()) == record.header_checksum and self._is_sound(earlier, record):
                    self._scan_once(plan, record, scanned)
                    plan.checksums = record.checksums
                    arranged.append((plan, link_to(earlier.folder, record.file)))
                    for name in same:
                        del ours[name]
        return arranged + [(plan, None) for plan in _repacked(ours, unchanged)]

    def links(self, previous: Folder | None, rank: int) -> Callable[[Pack, Folder, str], bool]:
        """For packs that are on a disk already: what shares one, if the step before has the same. As a `Link`."""
        self._saves += 1
        found = self._earlier_packs(previous, rank) if self._enabled and previous is not None else ()
        same = {_contents(record): (earlier, record) for earlier, record, _ in found}

        def link(pack: Pack, target: Folder, name: str) -> bool:
            if (known := same.get(_contents(pack))) is None or not self._is_sound(*known):
                return False
            return known[0].folder.share(known[1].file, target, name)

        return link

    def _scan_once(self, plan: PackPlan, record: Pack, scanned: _Scanned) -> None:
        """For NaN and infinity. That takes as long as hashing, and the same bytes give the same answer."""
        key = _contents(record), tuple(piece.is_scanned for piece in plan.pieces)
        if key in scanned:
            for piece, worst in zip(plan.pieces, scanned[key], strict=True):
                piece.worst = worst
        elif any(key[1]):
            hash_packs([plan])
        self._scanned[key] = [piece.worst for piece in plan.pieces]

    def _earlier_packs(self, previous: Folder, rank: int) -> Iterator[tuple[PackIndex, Pack, list[str]]]:
        """With the names of their pieces. A step that cannot be read is one with nothing to share."""
        with suppress(CheckpointError, OSError, ValueError):
            earlier = PackIndex(previous, rank)
            for record in earlier.of_rank(rank).packs:
                if (listed := earlier.piece_names(record)) is not None:
                    yield earlier, record, listed
                else:
                    self._notice(f"{record.file} in {previous} is missing, or its header is damaged.")

    def _notice(self, finding: str) -> None:
        self._notify(f"a pack was written anew, so this step is whole. Earlier ones stay damaged. {finding}")

    def wrote(self, records: list[Pack]) -> None:
        """Call once they are committed."""
        if self._enabled:
            fresh = self._saves + _SAVES, time.monotonic() + _SECONDS
            self._due = {key: self._due.get(key, fresh) for key in map(_contents, records)}
        elif self._last is not None:
            sizes = [
                (joined, stop - start)
                for each in records
                for joined, start, stop in zip(
                    each.checksums, each.offsets, [*each.offsets[1:], each.size], strict=True
                )
            ]
            same, total = sum(size for joined, size in sizes if joined in self._last), sum(size for _, size in sizes)
            self._last = {joined for joined, _ in sizes}
            if same >= max(_WORTH_SAYING, total / 2):
                self._last = None
                self._notify(
                    f"{same / total:.0%} of the state did not change between two saves. With share_unchanged=True, "
                    "the Checkpointer writes that only once."
                )

    def _is_sound(self, earlier: PackIndex, record: Pack) -> bool:
        key = _contents(record)
        save, moment = self._due.get(key, (0, 0))
        try:
            if self._saves < save and time.monotonic() < moment and earlier.folder.size(record.file) == record.size:
                return True
            self._due.pop(key, None)
            verify_pack(earlier, record, earlier.rank, {})
        except (CheckpointError, OSError) as error:
            self._notice(f"{record.file} in {earlier.folder}: {type(error).__name__}.")
            return False
        return True


def _contents(record: Pack) -> str:
    return checksums.digest("".join([record.header_checksum, *record.checksums]).encode())


def link_to(source: Folder, file: str) -> Link:
    return lambda target, name: source.share(file, target, name)


def _repacked(members: dict[str, tuple[Piece, ShardView, str]], unchanged: set[str]) -> list[PackPlan]:
    plans: list[PackPlan] = []
    packers = defaultdict[tuple[bool, ...], Packer](lambda: Packer(plans))
    for name, (piece, view, _) in members.items():
        # Live pieces apart too, since training waits for their packs.
        is_large = name in unchanged and piece.size >= _SMALL
        is_one_file = piece.export and piece.export.is_one_file
        packers[() if is_one_file else (name in unchanged, is_large, type(view) is BytesView)].add(piece, view)
    for packer in packers.values():
        packer.seal()
    return plans
