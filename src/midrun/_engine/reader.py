"""A committed checkpoint: its tree, and where each piece lies. Indexes are opened as they are needed."""

from typing import Any

from midrun._engine import commit
from midrun._errors import CheckpointError, Damaged, Vanished
from midrun._format import manifest, names, values
from midrun._format.boxes import Cuts
from midrun._format.manifest import MANIFEST, ArrayInfo, Index, Layout, Pack
from midrun._format.tree import Branch, PerProcess, Saved
from midrun._storage import Folder


class Reader:
    """Per-process nodes show the value of `process`."""

    def __init__(self, folder: Folder, process: int = 0) -> None:
        self.folder, self.process = folder, process
        try:
            self.manifest = manifest.decode_manifest(self._read(MANIFEST), str(folder))
        except ValueError as error:
            raise self.damaged(f"{MANIFEST} cannot be read: {error}") from None
        count = len(self.manifest.indexes)
        if not 0 <= process < count:
            raise ValueError(f"{folder} was saved by processes 0 to {count - 1}; got process={process}.")
        self._indexes: dict[int, Index] = {}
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

    def decode(self, encoded: Any) -> Any:
        try:
            return values.decode(encoded)
        except ValueError as error:
            raise self.damaged(f"{MANIFEST} holds a {error}") from None

    def info(self, array: int) -> ArrayInfo:
        try:
            return self.manifest.arrays[array] if array >= 0 else self.index(self.process).arrays[~array]
        except IndexError:
            raise self.damaged(f"its tree names array {array}, which is not there") from None

    def cuts(self, array: int) -> Cuts:
        return self.layout(array).cuts

    def layout(self, array: int) -> Layout:
        return self.manifest.layouts[self.info(array).layout] if array >= 0 else Layout((), (self.process,))

    def checksums(self, array: int) -> list[str]:
        found = (self.piece(array, cell, writer) for cell, writer in enumerate(self.layout(array).writers))
        return [pack.checksums[row] for pack, row in found]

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
            return pieces[array, cell]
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
            return self.folder.read(file)
        except FileNotFoundError:
            raise self.missing(file) from None

    def _resolve(self, node: Saved, name: str) -> Saved:
        if type(node) is PerProcess:
            local = self.index(self.process).local.get(name)
            if local is None:
                raise self.damaged(f"the index of process {self.process} lacks its value of {name}")
            return local
        if type(node) is Branch:
            for segment, child in node.items.items():
                if type(child) is not int:
                    node.items[segment] = self._resolve(child, names.join(name, segment))
        return node
