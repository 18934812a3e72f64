"""Reading arrays from packs into shard views of any shape: only the blocks that they need, each one verified."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from msgspec import Struct

from midrun import _threads
from midrun._array import dtypes, memory, slices
from midrun._array.slices import Slice
from midrun._array.views import ShardView, part
from midrun._io.formats.native import checksums
from midrun._io.formats.native.checksums import DIGITS
from midrun._io.formats.native.index import PackIndex
from midrun._io.formats.native.manifest import Pack
from midrun._io.plan_read import Advance, LazyArray, ReadPlan, convert
from midrun._io.storage.files import OPEN_FILES
from midrun._io.storage.folder import RangeReader

_THREADS = 16


class _Scatter:
    """Hands the blocks of one piece to the views that overlap it."""

    def __init__(self, cell: Slice, saved: str, wanted: str) -> None:
        self.cell, self.saved, self.wanted = cell, dtypes.to_numpy(saved), dtypes.to_numpy(wanted)
        self.views: list[tuple[Slice, ShardView]] = []

    def blocks(self, size: int) -> Iterator[int]:
        """The numbers of those of this size that a view needs. By halving, so a slice costs by the slice."""
        total = math.prod(slices.extent(self.cell)) * self.saved.itemsize
        if any(slices.contains(slice_, self.cell) for slice_, _ in self.views):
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
        return any(slices.overlap(held, slice_) for held in self._cover(start, size) for slice_, _ in self.views)

    def deliver(self, start: int, data: memoryview) -> None:
        flat, position = np.frombuffer(data, self.saved), 0
        for held in self._cover(start, len(data)):
            shape = slices.extent(held)
            block = flat[position : position + math.prod(shape)].reshape(shape)
            position += block.size
            for slice_, view in self.views:
                if shared := slices.overlap(held, slice_):
                    view.put(shared[1], convert(part(block, shared[0]), self.wanted))

    def _cover(self, start: int, size: int) -> Iterator[Slice]:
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


class PackReadPlan(ReadPlan):
    def __init__(self, index: PackIndex, lazy: Mapping[int, LazyArray]) -> None:
        super().__init__(lazy)
        self._index = index
        self._spans: dict[str, tuple[Pack, list[_Span]]] = {}
        self._wanted: list[tuple[str, int, int, int, int, str, Any]] = []
        self._scratch = memory.Scratch()
        self._advance: Advance = lambda count: None

    def add(self, name: str, array: int, views: Sequence[ShardView], dtype: str) -> None:
        if array in self._lazy:
            super().add(name, array, views, dtype)
            return
        info, layout = self._index.info(array), self._index.layout(array)
        if len(views) == 1 and not layout.cuts and dtype == info.dtype:
            view = views[0]
            if view.slice is None and view.raw is not None:
                self._wanted.append((name, array, 0, layout.writers[0], len(view.raw), dtype, view.raw))
                return
        everything, itemsize = slices.whole(info.shape), dtypes.itemsize(info.dtype)
        scatters: dict[int, _Scatter] = {}
        for view in views:
            slice_ = everything if view.slice is None else view.slice
            for cell, cell_slice in slices.cells(info.shape, layout.cuts, slice_):
                scatters.setdefault(cell, _Scatter(cell_slice, info.dtype, dtype)).views.append((slice_, view))
        for cell, scatter in scatters.items():
            target: memoryview | _Scatter = scatter
            if len(scatter.views) == 1 and dtype == info.dtype:
                slice_, view = scatter.views[0]
                if slice_ == scatter.cell and view.raw is not None:
                    target = view.raw
            size = math.prod(slices.extent(scatter.cell)) * itemsize
            self._wanted.append((name, array, cell, layout.writers[cell], size, info.dtype, target))

    def add_pack(self, pack: Pack, rank: int, names: Mapping[int, str]) -> None:
        """Plan to verify it, header and all."""
        spans = [_Span(0, pack.header_size, pack.header_checksum, "the header", None, pack.header_size)]
        for array, start, stop, joined in zip(
            pack.arrays, pack.offsets, [*pack.offsets[1:], pack.size], pack.checksums, strict=False
        ):
            info = self._index.info(array) if array >= 0 else self._index.of_rank(rank).arrays[~array]
            if stop > start:
                spans.append(
                    _Span(start, stop - start, joined, names.get(array, ""), None, dtypes.itemsize(info.dtype))
                )
        self._spans[pack.file] = pack, spans

    def check_files(self) -> None:
        self._locate()
        packs, index = list(self._spans.values()), self._index
        _threads.each(lambda entry: index.check_file(entry[0], entry[1][-1].name), packs, index.folder.requests)

    def run(self, advance: Advance = lambda count: None) -> None:
        self._locate()
        super().run(advance)
        self._advance = advance
        files = list(self._spans)
        for first in range(0, len(files), OPEN_FILES):
            with ExitStack() as stack:
                self._run({file: stack.enter_context(closing(self._open(file))) for file in files[first:][:OPEN_FILES]})

    def _run(self, readers: dict[str, RangeReader]) -> None:
        spans = [span for file in readers for span in self._spans[file][1]]
        folder, total = self._index.folder, sum(span.size for span in spans)
        # From the cache, reading is all computation; from a disk, half the threads are waiting.
        count = _threads.cores() * (1 if all(reader.cached for reader in readers.values()) else 2)
        # Small arrays are handled under the GIL, where more threads would only fight for it.
        large = total // memory.SMALL >= len(spans)
        count = min(count, _THREADS, 1 + total // folder.batch) if large else 1
        _threads.run(self._jobs(readers), max(count, min(folder.requests, len(readers) + total // folder.batch)))

    def _open(self, file: str) -> RangeReader:
        folder, name = self._index.place_of(file)
        try:
            return folder.reader(name)
        except FileNotFoundError:
            raise self._index.missing(f"{file}, which holds {self._spans[file][1][-1].name},") from None

    def _locate(self) -> None:
        self._index.prefetch({wanted[3] for wanted in self._wanted if wanted[4]})
        for wanted in self._wanted:
            self._add(*wanted)
        self._wanted = []

    def _add(self, name: str, array: int, cell: int, writer: int, size: int, dtype: str, target: Any) -> None:
        if not size:
            return
        pack, row = self._index.piece(array, cell, writer)
        offset = pack.offsets[row]
        if offset + size > pack.size:
            raise self._index.damaged(f"its index puts {name} beyond the end of {pack.file}")
        if pack.file not in self._spans:
            self._spans[pack.file] = (pack, [])
        spans = self._spans[pack.file][1]
        if offset == pack.header_size:
            # midrun has no use for the header, but other readers do: check it when it is on the way.
            spans.append(_Span(0, offset, pack.header_checksum, "the header", None, offset))
        spans.append(_Span(offset, size, pack.checksums[row], name, target, dtypes.itemsize(dtype)))

    def _jobs(self, readers: dict[str, RangeReader]) -> Iterator[_threads.Job]:
        gap, most = self._index.folder.gap, self._index.folder.batch
        for file, reader in readers.items():
            spans = self._spans[file][1]
            spans.sort(key=attrgetter("offset"))
            batch: list[_Span] = []
            start = stop = 0
            for block in self._blocks(spans):
                end = block.offset + block.size
                if batch and (block.offset > stop + gap or end - start > most):
                    yield partial(self._read, reader, file, start, stop, batch)
                    batch = []
                if not batch:
                    start = stop = block.offset
                batch.append(block)
                stop = max(stop, end)
            if batch:
                yield partial(self._read, reader, file, start, stop, batch)

    def _blocks(self, spans: list[_Span]) -> Iterator[_Span]:
        limit = self._index.manifest.block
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

    def _read(self, reader: RangeReader, file: str, start: int, stop: int, blocks: list[_Span]) -> None:
        self._advance(stop - start)
        direct = reader.cached and (stop - start) // memory.SMALL >= len(blocks)
        try:
            if direct and all(isinstance(block.target, memoryview) for block in blocks):
                for block in blocks:
                    assert isinstance(block.target, memoryview)
                    reader.read_into(block.offset, block.target)
                    self._verify(file, block, block.target)
                return
            data = reader.read(start, stop, self._scratch)
        except FileNotFoundError:
            raise self._index.missing(f"{file}, which holds {blocks[-1].name},") from None
        except EOFError:
            raise self._index.damaged(f"{file}, which holds {blocks[-1].name}, is cut off") from None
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
            raise self._index.damaged(
                f"{block.name or 'the array'} fails its checksum in {file}, "
                f"bytes {block.offset} to {block.offset + block.size}"
            )


def verify_pack(
    index: PackIndex, pack: Pack, rank: int, names: Mapping[int, str], advance: Advance = lambda count: None
) -> None:
    """Read all of a pack that this rank wrote. `names` are those of its arrays, for errors."""
    index.check_file(pack, "arrays")
    plan = PackReadPlan(index, {})
    plan.add_pack(pack, rank, names)
    plan.run(advance)
