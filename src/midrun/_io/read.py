"""Reading arrays into windows of any shape: only the blocks that they need, each one verified."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from midrun import _threads
from midrun._array import dtypes, memory, slices
from midrun._array.slices import Box
from midrun._array.views import HostWindow, Window, part
from midrun._io import tree
from midrun._io.formats.native import checksums
from midrun._io.formats.native.checksums import DIGITS
from midrun._io.formats.native.manifest import Index, Pack
from midrun._io.formats.native.source import Indirect, Reader
from midrun._io.storage.files import OPEN_FILES
from midrun._io.storage.folder import Source

_THREADS = 16
_PART = 2 << 20  # elements


class _Scatter:
    """Hands the blocks of one piece to the windows that overlap it."""

    def __init__(self, cell: Box, saved: str, wanted: str) -> None:
        self.cell, self.saved, self.wanted = cell, dtypes.to_numpy(saved), dtypes.to_numpy(wanted)
        self.windows: list[tuple[Box, Window]] = []

    def blocks(self, size: int) -> Iterator[int]:
        """The numbers of those of this size that a window needs. By halving, so a slice costs by the slice."""
        total = math.prod(slices.extent(self.cell)) * self.saved.itemsize
        if any(slices.contains(box, self.cell) for box, _ in self.windows):
            yield from range(-(-total // size))
            return
        todo = [(0, -(-total // size))]
        while todo:
            first, end = todo.pop()
            if self._needs(first * size, min(end * size, total) - first * size):
                if end - first == 1:
                    yield first
                else:
                    todo += [((first + end) // 2, end), (first, (first + end) // 2)]

    def _needs(self, start: int, size: int) -> bool:
        return any(slices.overlap(held, box) for held in self._cover(start, size) for box, _ in self.windows)

    def deliver(self, start: int, data: memoryview) -> None:
        flat, position = np.frombuffer(data, self.saved), 0
        for held in self._cover(start, len(data)):
            shape = slices.extent(held)
            block = flat[position : position + math.prod(shape)].reshape(shape)
            position += block.size
            for box, window in self.windows:
                if shared := slices.overlap(held, box):
                    window.put(shared[1], convert(part(block, shared[0]), self.wanted))

    def _cover(self, start: int, size: int) -> Iterator[Box]:
        return slices.cover(self.cell, start // self.saved.itemsize, (start + size) // self.saved.itemsize)


class _Span(Struct, gc=False):
    """A piece, or one block of it."""

    offset: int
    size: int
    checksums: str
    name: str
    target: memoryview | _Scatter | None  # None to verify only
    itemsize: int = 1
    start: int = 0  # within the piece


def convert(values: NDArray[Any], dtype: dtypes.DType) -> NDArray[Any]:
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        if np.can_cast(values.dtype, dtype, "unsafe"):
            return values.astype(dtype)
        # Some pairs of small types have no cast of their own.
        return values.astype(np.float64).astype(dtype)


class ReadPlan:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._packs: dict[str, tuple[Pack, list[_Span]]] = {}
        self._wanted: list[tuple[str, int, int, int, int, str, Any]] = []
        self._indirect: list[Callable[[], None]] = []
        self._scratch = memory.Scratch()

    def add(self, name: str, array: int, windows: Sequence[Window], dtype: str) -> None:
        """Plan to read an array into windows whose elements are `dtype`."""
        if array in self._reader.indirect:
            self._indirect.append(partial(_transfer, self._reader.indirect[array], windows, dtype))
            return
        info, layout = self._reader.info(array), self._reader.layout(array)
        if len(windows) == 1 and not layout.cuts and dtype == info.dtype:
            window = windows[0]
            if window.box is None and window.raw is not None:
                self._wanted.append((name, array, 0, layout.writers[0], len(window.raw), dtype, window.raw))
                return
        everything, itemsize = slices.whole(info.shape), dtypes.itemsize(info.dtype)
        scatters: dict[int, _Scatter] = {}
        for window in windows:
            box = everything if window.box is None else window.box
            for cell, cell_box in slices.cells(info.shape, layout.cuts, box):
                scatters.setdefault(cell, _Scatter(cell_box, info.dtype, dtype)).windows.append((box, window))
        for cell, scatter in scatters.items():
            target: memoryview | _Scatter = scatter
            if len(scatter.windows) == 1 and dtype == info.dtype:
                box, window = scatter.windows[0]
                if box == scatter.cell and window.raw is not None:
                    target = window.raw
            size = math.prod(slices.extent(scatter.cell)) * itemsize
            self._wanted.append((name, array, cell, layout.writers[cell], size, info.dtype, target))

    def add_pack(self, pack: Pack, index: Index, names: Mapping[int, str]) -> None:
        """Plan to verify it, header and all."""
        spans = [_Span(0, pack.header_size, pack.header_checksum, "the header", None, pack.header_size)]
        for array, start, stop, joined in zip(
            pack.arrays, pack.offsets, [*pack.offsets[1:], pack.size], pack.checksums, strict=False
        ):
            info = self._reader.info(array) if array >= 0 else index.arrays[~array]
            if stop > start:
                spans.append(
                    _Span(start, stop - start, joined, names.get(array, ""), None, dtypes.itemsize(info.dtype))
                )
        self._packs[pack.file] = pack, spans

    def check_files(self) -> None:
        """Find missing and short packs before anything is read."""
        self._locate()
        packs, reader = list(self._packs.values()), self._reader
        _threads.each(lambda entry: reader.check_file(entry[0], entry[1][-1].name), packs, reader.folder.requests)

    def run(self) -> None:
        self._locate()
        for transfer in self._indirect:
            transfer()
        files = list(self._packs)
        for first in range(0, len(files), OPEN_FILES):
            with ExitStack() as stack:
                self._run({file: stack.enter_context(closing(self._open(file))) for file in files[first:][:OPEN_FILES]})

    def _run(self, sources: dict[str, Source]) -> None:
        spans = [span for file in sources for span in self._packs[file][1]]
        folder, total = self._reader.folder, sum(span.size for span in spans)
        # From the cache, reading is all computation; from a disk, half the threads are waiting.
        count = _threads.cores() * (1 if all(source.cached for source in sources.values()) else 2)
        # Small arrays are handled under the GIL, where more threads would only fight for it.
        large = total // memory.SMALL >= len(spans)
        count = min(count, _THREADS, 1 + total // folder.batch) if large else 1
        _threads.run(self._jobs(sources), max(count, min(folder.requests, len(sources) + total // folder.batch)))

    def _open(self, file: str) -> Source:
        try:
            return self._reader.folder.reader(file)
        except FileNotFoundError:
            raise self._reader.missing(f"{file}, which holds {self._packs[file][1][-1].name},") from None

    def _locate(self) -> None:
        self._reader.prefetch({wanted[3] for wanted in self._wanted if wanted[4]})
        for wanted in self._wanted:
            self._add(*wanted)
        self._wanted = []

    def _add(self, name: str, array: int, cell: int, writer: int, size: int, dtype: str, target: Any) -> None:
        if not size:
            return
        pack, row = self._reader.piece(array, cell, writer)
        offset = pack.offsets[row]
        if offset + size > pack.size:
            raise self._reader.damaged(f"its index puts {name} beyond the end of {pack.file}")
        if pack.file not in self._packs:
            self._packs[pack.file] = (pack, [])
        spans = self._packs[pack.file][1]
        if offset == pack.header_size:
            # midrun has no use for the header, but other readers do: check it when it is on the way.
            spans.append(_Span(0, offset, pack.header_checksum, "the header", None, offset))
        spans.append(_Span(offset, size, pack.checksums[row], name, target, dtypes.itemsize(dtype)))

    def _jobs(self, sources: dict[str, Source]) -> Iterator[_threads.Job]:
        gap, most = self._reader.folder.gap, self._reader.folder.batch
        for file, source in sources.items():
            spans = self._packs[file][1]
            spans.sort(key=attrgetter("offset"))
            batch: list[_Span] = []
            start = stop = 0
            for block in self._blocks(spans):
                end = block.offset + block.size
                if batch and (block.offset > stop + gap or end - start > most):
                    yield partial(self._read, source, file, start, stop, batch)
                    batch = []
                if not batch:
                    start = stop = block.offset
                batch.append(block)
                stop = max(stop, end)
            if batch:
                yield partial(self._read, source, file, start, stop, batch)

    def _blocks(self, spans: list[_Span]) -> Iterator[_Span]:
        limit = self._reader.manifest.block
        for span in spans:
            if span.size <= limit and type(span.target) is not _Scatter:
                yield span
                continue
            step = checksums.block_size(limit, span.itemsize)
            count = -(-span.size // step)
            for number in span.target.blocks(step) if type(span.target) is _Scatter else range(count):
                start = number * step
                size, target = min(step, span.size - start), span.target
                if isinstance(target, memoryview):
                    target = target[start : start + size]
                checksum = span.checksums[number * DIGITS : (number + 1) * DIGITS]
                yield _Span(span.offset + start, size, checksum, span.name, target, span.itemsize, start)

    def _read(self, source: Source, file: str, start: int, stop: int, blocks: list[_Span]) -> None:
        direct = source.cached and (stop - start) // memory.SMALL >= len(blocks)
        try:
            if direct and all(isinstance(block.target, memoryview) for block in blocks):
                for block in blocks:
                    assert isinstance(block.target, memoryview)
                    source.read_into(block.offset, block.target)
                    self._verify(file, block, block.target)
                return
            data = source.read(start, stop, self._scratch)
        except FileNotFoundError:
            raise self._reader.missing(f"{file}, which holds {blocks[-1].name},") from None
        except EOFError:
            raise self._reader.damaged(f"{file}, which holds {blocks[-1].name}, is cut off") from None
        for block in blocks:
            self._deliver(file, block, data[block.offset - start : block.offset - start + block.size])

    def _deliver(self, file: str, block: _Span, data: memoryview) -> None:
        self._verify(file, block, data)
        if isinstance(block.target, memoryview):
            memory.copy(block.target, data)
        elif block.target is not None:
            block.target.deliver(block.start, data)

    def _verify(self, file: str, block: _Span, data: memoryview) -> None:
        if checksums.digest(data) != block.checksums:
            raise self._reader.damaged(
                f"{block.name or 'the array'} fails its checksum in {file}, "
                f"bytes {block.offset} to {block.offset + block.size}"
            )


def _transfer(array: Indirect, windows: Sequence[Window], dtype: str) -> None:
    everything = slices.whole(array.info.shape)
    held = [(window, everything if window.box is None else window.box) for window in windows]
    # For several shards, once.
    whole = array.get(everything) if array.coarse and len(held) > 1 and all(everything) else None
    for window, box in held:
        count, inner = math.prod(slices.extent(box)), slices.whole(slices.extent(box))
        step = count if array.coarse else _PART
        for start in range(0, count, step or 1):
            for some in slices.cover(inner, start, min(count, start + step)):
                wanted = tuple(axis[at.start : at.stop] for axis, at in zip(box, some, strict=True))
                values = array.get(wanted) if whole is None else whole[slices.strided(wanted)]
                window.put(slices.index(some), convert(values, dtypes.to_numpy(dtype)))


def parts(reader: Reader, name: str, array: int) -> Iterator[NDArray[Any]]:
    """Its elements in row-major order, in flat parts whose lengths depend on the shape alone."""
    everything = slices.whole(reader.info(array).shape)
    count = math.prod(slices.extent(everything))
    if reader.is_coarse(array):
        reader.check_claims([(array, None)])
    whole = reader.indirect[array].get(everything) if count and reader.is_coarse(array) else None
    for start in range(0, count, _PART):
        for box in slices.cover(everything, start, min(count, start + _PART)):
            yield np.ravel(read_array(reader, name, array, box) if whole is None else whole[slices.strided(box)])


def verify(reader: Reader, advance: Callable[[int], None]) -> None:
    """Every byte that any process wrote."""
    common = {leaf: name for name, leaf in tree.leaves(reader.tree) if type(leaf) is int}
    for process in range(reader.processes):
        index = reader.index(process)
        own = {
            leaf: name for at, node in index.local.items() for name, leaf in tree.leaves(node, at) if type(leaf) is int
        }
        for pack in index.packs:
            verify_pack(reader, pack, index, ChainMap(own, common))
            advance(pack.size)


def verify_pack(reader: Reader, pack: Pack, index: Index, names: Mapping[int, str]) -> None:
    reader.check_file(pack, "arrays")
    plan = ReadPlan(reader)
    plan.add_pack(pack, index, names)
    plan.run()


def check_files(reader: Reader) -> None:
    """Raise if a pack of the reader's own process is missing or short."""
    for pack in reader.index(reader.process).packs:
        reader.check_file(pack, "arrays")


def read_into(reader: Reader, name: str, array: int, window: Window) -> None:
    plan = ReadPlan(reader)
    plan.add(name, array, [window], reader.info(array).dtype)
    plan.run()


def read_array(reader: Reader, name: str, array: int, box: Box | None = None) -> NDArray[Any]:
    info = reader.info(array)
    reader.check_claims([(array, box)])
    out = np.empty(info.shape if box is None else slices.extent(box), dtypes.to_numpy(info.dtype))
    read_into(reader, name, array, HostWindow(out, box))
    return out


class Inspector(Window):
    """Tests what is read, and keeps none of it."""

    def __init__(self, test: Callable[[NDArray[Any]], bool] = lambda _: True, box: Box | None = None) -> None:
        self.box, self.raw, self.test, self.passed = box, None, test, True

    def put(self, index: slices.Index, values: NDArray[Any]) -> None:
        if self.passed and not self.test(values):
            self.passed = False


def holds_everywhere(reader: Reader, name: str, array: int, test: Callable[[NDArray[Any]], bool]) -> bool:
    """Apply `test` to a saved array one block at a time."""
    inspector = Inspector(test)
    read_into(reader, name, array, inspector)
    return inspector.passed
