"""A committed checkpoint: its tree, and where each piece lies. Indexes are opened as they are needed."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import structs
from numpy.typing import NDArray

from midrun import _threads
from midrun._array import dtypes, slices
from midrun._array.info import ArrayInfo
from midrun._array.slices import Box, Cuts
from midrun._errors import CheckpointError, Damaged, Vanished
from midrun._io import commit, limits, names, values
from midrun._io.formats.native import manifest
from midrun._io.formats.native.manifest import MANIFEST, Index, Layout, Manifest, Pack
from midrun._io.storage import Folder
from midrun._io.tree import Branch, PerProcess, Saved
from midrun._state.stages import Stages

_INDIRECT = 1 << 40  # the number of the first


@dataclass(frozen=True)
class Indirect:
    """An array that is not in the packs: another tool's, or one that is computed. `get` is given no empty box."""

    info: ArrayInfo
    get: Callable[[Box], NDArray[Any]]
    coarse: bool = False  # a part may cost as much as the whole


class Reader:
    """Per-process nodes show the value of `process`; else of `rank`, if `size` processes saved; else process 0's, with
    the layers of a pipeline's other `Stages`."""

    format = "midrun"
    unreadable: Sequence[str] = ()  # items of another tool's that its tree lacks

    def __init__(self, folder: Folder, rank: int = 0, size: int = 1, process: int | None = None) -> None:
        self.folder = folder = commit.home(folder)
        try:
            decoded = manifest.decode_manifest(self._read(MANIFEST), str(folder))
        except ValueError as error:
            raise self.damaged(f"{MANIFEST} cannot be read: {error}") from None
        self._begin(folder, decoded, rank, size, process)
        if process is None and self.processes != size and self.stages.lacks_layers():
            self.stages.merge()

    def _begin(self, folder: Folder, decoded: Manifest, rank: int, size: int, process: int | None) -> None:
        self.folder, self.manifest, self.process_was_chosen = folder, decoded, process is not None
        self.indirect: dict[int, Indirect] = {}
        count = self.processes = len(self.manifest.indexes)
        if process is None:
            process = rank if count == size else 0
        self.process = process
        self.per_process: list[str] = []  # the names of such nodes
        self.stages = Stages(self)
        self._adopted: dict[tuple[int, int], int] = {}
        self._stored_as: dict[int, int] = {}
        if not 0 <= process < count:
            raise ValueError(f"{folder} was saved by processes 0 to {count - 1}; got process={process}.")
        self._indexes: dict[int, Index] = {}
        self._sizes: dict[str, int] = {}  # of packs
        self._pieces: dict[int, dict[tuple[int, int], tuple[Pack, int]]] = {}
        self.tree = self._resolve(self.manifest.tree, "")
        self.own = None if self.manifest.own is None else self._resolve(self.manifest.own, names.OWN)

    def damaged(self, what: str) -> Damaged:
        return Damaged(f"{self.folder} is damaged: {what}.")

    def missing(self, what: str) -> CheckpointError:
        """A missing file is damage, unless a writer has pruned or replaced the checkpoint meanwhile."""
        token = self.manifest.token if hasattr(self, "manifest") else None
        if commit.is_gone(self.folder, token):
            return Vanished(f"{self.folder} was deleted or replaced while it was being read. Read it again.")
        return self.damaged(f"{what} is missing")

    def require_whole(self) -> None:
        """For a read that is meant to cover everything."""
        if self.unreadable:
            raise CheckpointError(
                f"{self.folder} has items that are damaged, or of a kind that midrun cannot read: "
                f"{', '.join(self.unreadable)}. Use another copy, or name the leaves that you want in select=."
            )

    def decode(self, encoded: Any) -> Any:
        try:
            return values.decode(encoded)
        except values.Malformed:
            raise self.damaged(f"{MANIFEST} holds a malformed value") from None

    def add(self, array: Indirect) -> int:
        self.indirect[number := _INDIRECT + len(self.indirect)] = array
        return number

    def adopt(self, process: int, array: int) -> int:
        """A number by which an array of another process's own index can be read."""
        if array >= 0 or process == self.process:
            return array
        if (process, array) not in self._adopted:
            try:
                info = self.index(process).arrays[~array]
            except IndexError:
                raise self.damaged(f"the index of process {process} names array {array}, which is not there") from None
            number = self._adopted[process, array] = len(self.manifest.arrays)
            self._stored_as[number] = array
            self.manifest.arrays.append(structs.replace(info, layout=len(self.manifest.layouts)))
            self.manifest.layouts.append(Layout((), (process,)))
        return self._adopted[process, array]

    def is_coarse(self, array: int) -> bool:
        return array in self.indirect and self.indirect[array].coarse

    def info(self, array: int) -> ArrayInfo:
        if array in self.indirect:
            return self.indirect[array].info
        try:
            return self.manifest.arrays[array] if array >= 0 else self.index(self.process).arrays[~array]
        except IndexError:
            raise self.damaged(f"its tree names array {array}, which is not there") from None

    def cuts(self, array: int) -> Cuts:
        return self.layout(array).cuts

    def layout(self, array: int) -> Layout:
        return self.manifest.layouts[self.info(array).layout] if array >= 0 else Layout((), (self.process,))

    def checksums(self, array: int) -> dict[Box | None, str | None]:
        shape, cuts = self.info(array).shape, self.cuts(array)
        held = [box for _, box in slices.cells(shape, cuts, slices.whole(shape))] if cuts else [None]
        return {box: self.checksum(array, box) for box in held}

    def checksum(self, array: int, box: Box | None) -> str | None:
        """That of the piece which is exactly this box, or the whole array; None if there is no such piece."""
        layout, cell = self.layout(array), 0
        if (box is None) != (not layout.cuts):
            return None
        if box is not None:
            cell, found = next(slices.cells(self.info(array).shape, layout.cuts, box))
            if found != box:
                return None
        pack, row = self.piece(array, cell, layout.writers[cell])
        return pack.checksums[row]

    def check_claims(self, wanted: list[tuple[int, Box | None]]) -> None:
        """Call before allocating these parts of arrays on the checkpoint's word alone."""
        packed = [each for each in wanted if each[0] not in self.indirect]
        sizes = [(array, self._size(array, box)) for array, box in packed]
        if (total := sum(size for _, size in sizes)) <= limits.ALLOWANCE:
            return
        stored = self._stored([(array, box or slices.whole(self.info(array).shape)) for array, box in packed])
        if sum(dict(sizes).values()) > stored:
            raise self.damaged(f"its arrays need more than the {stored:,} bytes of its packs")
        if total > limits.EXPANSION * stored:
            raise self._too_large(stored, total)

    def _too_large(self, stored: int, total: int) -> CheckpointError:
        return CheckpointError(
            f"{self.folder} has {stored:,} bytes, and would load as {total:,}. If you trust it, give load a target."
        )

    def _size(self, array: int, box: Box | None) -> int:
        info = self.info(array)
        return math.prod(info.shape if box is None else slices.extent(box)) * dtypes.itemsize(info.dtype)

    def _stored(self, claims: list[tuple[int, Box]]) -> int:
        """The bytes of the files that hold them."""
        cells = [
            (array, cell, self.layout(array).writers[cell])
            for array, box in claims
            if all(box)
            for cell, _ in slices.cells(self.info(array).shape, self.cuts(array), box)
        ]
        self.prefetch({writer for _, _, writer in cells})
        packs = {pack.file: pack for pack, _ in itertools.starmap(self.piece, cells)}
        new = [pack for file, pack in packs.items() if file not in self._sizes]
        _threads.each(lambda pack: self.check_file(pack, "arrays"), new, self.folder.requests)
        return sum(self._sizes[file] for file in packs)

    def check_file(self, pack: Pack, holds: str) -> None:
        try:
            size = self._sizes[pack.file] = self.folder.size(pack.file)
        except FileNotFoundError:
            raise self.missing(f"{pack.file}, which holds {holds},") from None
        if size < pack.size:
            raise self.damaged(f"{pack.file} is cut off: it has {size} of {pack.size} bytes")

    def prefetch(self, processes: Iterable[int]) -> None:
        _threads.each(self.index, [p for p in processes if p not in self._indexes], self.folder.requests)

    def piece(self, array: int, cell: int, writer: int) -> tuple[Pack, int]:
        """The pack that holds a piece, and its row there."""
        pieces = self._pieces.get(writer)
        if pieces is None:
            pieces = self._pieces[writer] = {
                key: (pack, row)
                for pack in self.index(writer).packs
                for row, key in enumerate(zip(pack.arrays, pack.cells, strict=True))
            }
        try:
            return pieces[self._stored_as.get(array, array), cell]
        except KeyError:
            raise self.damaged(f"the index of process {writer} lacks piece {cell} of array {array}") from None

    def index(self, process: int) -> Index:
        if process not in self._indexes:
            file = manifest.index_file(self.manifest.token, process)
            try:
                self._indexes[process] = manifest.decode_index(self._read(file), self.manifest.indexes[process])
            except ValueError as error:
                raise self.damaged(f"{file} cannot be read: {error}") from None
        return self._indexes[process]

    def _read(self, file: str) -> bytes:
        try:
            return commit.read_json(self.folder, file)
        except FileNotFoundError:
            raise self.missing(file) from None

    def _resolve(self, node: Saved, name: str) -> Saved:
        if type(node) is PerProcess:
            local = self.index(self.process).local.get(name)
            if local is None:
                raise self.damaged(f"the index of process {self.process} lacks its value of {name}")
            self.per_process.append(name)
            return local
        if type(node) is Branch:
            for segment, child in list(node.items.items()):
                if type(child) is int:
                    continue
                below = names.join(name, segment)
                if type(child) is PerProcess and below not in self.index(self.process).local:
                    # Only other processes had this key.
                    self.per_process.append(below)
                    del node.items[segment]
                else:
                    node.items[segment] = self._resolve(child, below)
        return node
