"""Where each piece of a committed checkpoint lies. The ranks' index files are read as they are needed."""

from collections.abc import Iterable
from contextlib import closing, suppress

import msgspec

from midrun import _threads
from midrun._array import memory
from midrun._array.info import ArrayInfo
from midrun._errors import CheckpointError, Damaged, Vanished
from midrun._io.formats.native import checksums, commit, manifest
from midrun._io.formats.native.manifest import MANIFEST, Index, Layout, Pack
from midrun._io.storage import Folder, stand_ins

_RANK_STRIDE = 1 << 32


class PackIndex:
    """Arrays of the manifest have the numbers 0, 1, ..., and those in the index of `rank` -1, -2, ...

    `array_of` gives numbers below those to the arrays in other ranks' indexes.
    """

    def __init__(self, folder: Folder, rank: int = 0, world_size: int | None = None) -> None:
        """With a `world_size` other than that of the save, the rank is 0."""
        self.folder = commit.home(folder)
        self._token: str | None = None
        try:
            self.manifest = manifest.decode_manifest(self._read(MANIFEST), str(self.folder))
        except ValueError as error:
            stand_ins.check(self.folder, MANIFEST)
            raise self.damaged(f"{MANIFEST} cannot be read: {error}") from None
        self._token, self.world_size = self.manifest.token, len(self.manifest.indexes)
        self.rank = rank if world_size in (None, self.world_size) else 0
        if not 0 <= self.rank < self.world_size:
            raise ValueError(f"{self.folder} was saved by processes 0 to {self.world_size - 1}; got process={rank}.")
        self._indexes: dict[int, Index] = {}
        self._sizes: dict[str, int] = {}  # of the packs that have been checked
        self.copies: dict[str, tuple[Folder, str]] = {}  # by pack, a nearer place to read it from
        self._pieces: dict[int, dict[tuple[int, int], tuple[Pack, int]]] = {}

    def of_rank(self, rank: int) -> Index:
        if rank not in self._indexes:
            file = manifest.index_file(self.manifest.token, rank)
            try:
                self._indexes[rank] = manifest.decode_index(self._read(file), self.manifest.indexes[rank])
            except ValueError as error:
                stand_ins.check(self.folder, file)
                raise self.damaged(f"{file} cannot be read: {error}") from None
        return self._indexes[rank]

    def prefetch(self, ranks: Iterable[int]) -> None:
        _threads.each(self.of_rank, [rank for rank in ranks if rank not in self._indexes], self.folder.requests)

    def array_of(self, rank: int, array: int) -> int:
        return array if array >= 0 or rank == self.rank else array - (rank + 1) * _RANK_STRIDE

    def info(self, array: int) -> ArrayInfo:
        try:
            if array >= 0:
                return self.manifest.arrays[array]
            rank, stored = self._home_of(array)
            return self.of_rank(rank).arrays[~stored]
        except IndexError:
            raise self.damaged(f"its tree names array {array}, which is not there") from None

    def layout(self, array: int) -> Layout:
        if array >= 0:
            return self.manifest.layouts[self.info(array).layout]
        return Layout((), (self._home_of(array)[0],))

    def piece(self, array: int, cell: int, writer: int) -> tuple[Pack, int]:
        """The pack that holds a piece, and its row there."""
        pieces = self._pieces.get(writer)
        if pieces is None:
            pieces = self._pieces[writer] = {
                key: (pack, row)
                for pack in self.of_rank(writer).packs
                for row, key in enumerate(zip(pack.arrays, pack.cells, strict=True))
            }
        try:
            return pieces[array if array >= 0 else self._home_of(array)[1], cell]
        except KeyError:
            raise self.damaged(f"the index of process {writer} lacks piece {cell} of array {array}") from None

    def piece_names(self, pack: Pack) -> list[str] | None:
        """The keys in its header, in the order of its rows. None if that is missing or damaged."""
        with suppress(EOFError, FileNotFoundError), closing(self.folder.reader(pack.file)) as reader:
            header = bytes(reader.read(0, pack.header_size, memory.Scratch()))
            if checksums.digest(header) == pack.header_checksum:
                keys = msgspec.json.decode(header[8:], type=dict[str, msgspec.Raw])
                return [name for name in keys if name != "__metadata__"]
        return None

    def place_of(self, file: str) -> tuple[Folder, str]:
        return self.copies.get(file) or (self.folder, file)

    def check_file(self, pack: Pack, holds: str) -> None:
        """Raise if it is missing or short."""
        folder, name = self.place_of(pack.file)
        try:
            size = self._sizes[pack.file] = folder.size(name)
        except FileNotFoundError:
            stand_ins.check(self.folder, pack.file)
            raise self.missing(f"{pack.file}, which holds {holds},") from None
        if size < pack.size:
            stand_ins.check(self.folder, pack.file)
            raise self.damaged(f"{pack.file} is cut off: it has {size} of {pack.size} bytes")

    def size_of_files(self, packs: Iterable[Pack]) -> int:
        """As the storage has them, not as the index claims."""
        distinct = {pack.file: pack for pack in packs}
        new = [pack for file, pack in distinct.items() if file not in self._sizes]
        _threads.each(lambda pack: self.check_file(pack, "arrays"), new, self.folder.requests)
        return sum(self._sizes[file] for file in distinct)

    def damaged(self, what: str) -> Damaged:
        return Damaged(f"{self.folder} is damaged: {what}.")

    def missing(self, what: str) -> CheckpointError:
        """A missing file is damage, unless a writer has pruned or replaced the checkpoint meanwhile."""
        if commit.is_gone(self.folder, self._token):
            return Vanished(f"{self.folder} was deleted or replaced while it was being read. Read it again.")
        return self.damaged(f"{what} is missing")

    def _home_of(self, array: int) -> tuple[int, int]:
        """For a negative number: the rank whose index has the array, and its number there."""
        above, position = divmod(-array, _RANK_STRIDE)
        return above - 1 if above else self.rank, -position

    def _read(self, file: str) -> bytes:
        try:
            return commit.read_json(self.folder, file)
        except FileNotFoundError:
            stand_ins.check(self.folder, file)
            raise self.missing(file) from None
