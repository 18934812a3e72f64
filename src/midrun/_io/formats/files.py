"""A file in any storage, or a range of one, and the arrays that lie in it uncompressed."""

import io
import math
import os
import struct
import threading
import zipfile
import zlib
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from midrun._array import dtypes, memory, slices
from midrun._array.info import ArrayInfo
from midrun._array.slices import Shape, Slice
from midrun._io import limits
from midrun._io.plan_read import LazyArray
from midrun._io.storage import Folder, split, stand_ins

_READ = 8 << 20
_scratch = memory.Scratch()


class Malformed(Exception):
    """What is wrong with a file."""


class File:
    def __init__(self, folder: Folder, name: str, start: int = 0, size: int | None = None) -> None:
        self._member: _Member | None = None  # of a zip archive, that this lies in
        if not name or os.path.basename(name) != name or name in (".", ".."):
            raise Malformed(f"it names the file {name!r}, which is outside its folder")
        self.folder, self.name, self._start = folder, name, start
        try:
            self.size = folder.size(name) if size is None else size
        except FileNotFoundError:
            stand_ins.check(folder, name)
            raise Malformed(f"{name} is missing") from None

    @staticmethod
    def at(path: Folder) -> "File":
        parent, name = split(path)
        return File(parent, name)

    def part(self, start: int, size: int) -> "File":
        if start < 0 or size < 0 or start + size > self.size:
            stand_ins.check(self.folder, self.name)
            raise Malformed(
                f"{self.name} is cut off: it has {self._start + self.size} of {self._start + start + size} bytes"
            )
        part = File(self.folder, self.name, self._start + start, size)
        part._member = self._member
        return part

    def member(self, entry: zipfile.ZipInfo) -> "File | None":
        """Of a zip archive; None if it is compressed."""
        if entry.compress_type != zipfile.ZIP_STORED:
            return None
        lengths = struct.unpack("<HH", self.part(entry.header_offset + 26, 4).read())
        start = entry.header_offset + 30 + sum(lengths)
        member = self.part(start, entry.file_size)
        if entry.CRC:  # torch can be told to write none
            member._member = _Member(self.part(start, entry.file_size), entry)
        return member

    def archive(self) -> zipfile.ZipFile:
        archive = zipfile.ZipFile(self.stream())
        # The other methods can expand without bound, and so can entries that overlap.
        if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in archive.infolist()):
            raise Malformed("it is compressed by a method other than deflate")
        if sum(entry.file_size for entry in archive.infolist()) > limits.EXPANSION * self.size:
            raise Malformed("its entries are larger than it can hold")
        return archive

    def head(self, size: int) -> bytes:
        return self.part(0, min(size, self.size)).read()

    def read(self) -> bytes:
        self.read_into(memoryview(data := bytearray(self.size)))
        return bytes(data)

    def read_into(self, out: memoryview) -> None:
        with closing(self.folder.reader(self.name)) as source:
            for done in range(0, self.size, _READ):
                part, start = out[done : done + _READ], self._start + done
                if source.cached:
                    source.read_into(start, part)
                else:
                    memory.copy(part, source.read(start, start + len(part), _scratch))
        if self._member is not None:
            self._member.verify(out)

    def stream(self) -> io.BufferedReader:
        return io.BufferedReader(_Stream(self), 1 << 16)

    def array(self, dtype: str, shape: Shape, origin: str, strides: Shape | None = None, offset: int = 0) -> LazyArray:
        """Strides and offset count elements."""
        if strides is None:
            strides = slices.strides(shape)
        if len(strides) != len(shape) or not all(type(n) is int and n >= 0 for n in (*shape, *strides, offset)):
            raise Malformed(f"an array has the shape {shape} and the strides {strides}")
        element = dtypes.to_numpy(dtype)

        def span(slice_: Slice) -> tuple[int, int]:
            first, last = (
                offset + sum(axis[end] * n for axis, n in zip(slice_, strides, strict=True)) for end in (0, -1)
            )
            return first * element.itemsize, (last + 1 - first) * element.itemsize

        def get(slice_: Slice) -> NDArray[Any]:
            start, size = span(slice_)
            # Of a few columns, or a transposed tensor, most of the span is not wanted.
            if size > max(_READ, 2 * math.prod(slices.extent(slice_)) * element.itemsize):
                axis = max(range(len(slice_)), key=lambda axis: (slice_[axis][-1] - slice_[axis][0]) * strides[axis])
                halves = slice_[axis][: len(slice_[axis]) // 2], slice_[axis][len(slice_[axis]) // 2 :]
                return np.concatenate([get((*slice_[:axis], half, *slice_[axis + 1 :])) for half in halves], axis)
            self.part(start, size).read_into((raw := np.empty(size, np.uint8)).data)
            steps = [axis.step * n * element.itemsize for axis, n in zip(slice_, strides, strict=True)]
            return np.ndarray(slices.extent(slice_), element, raw, 0, steps)

        if all(shape):
            self.part(*span(slices.whole(shape)))
        return LazyArray(ArrayInfo(dtype, shape, origin), get)


class _Member:
    """A zip archive has one checksum for each member, so the first read of any part of it verifies all."""

    def __init__(self, file: File, entry: zipfile.ZipInfo) -> None:
        self._file, self._entry, self._lock = file, entry, threading.Lock()
        self._checksum: int | None = None

    def verify(self, just_read: memoryview) -> None:
        with self._lock:
            if self._checksum is None:
                self._checksum = zlib.crc32(just_read) if len(just_read) == self._file.size else self._compute()
        if self._checksum != self._entry.CRC:
            raise Malformed(f"{self._entry.filename} fails its CRC-32")

    def _compute(self) -> int:
        checksum, size = 0, self._file.size
        for start in range(0, size, _READ):
            checksum = zlib.crc32(self._file.part(start, min(_READ, size - start)).read(), checksum)
        return checksum


class _Stream(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._file.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        if size := max(0, min(len(buffer), self._file.size - self._position)):
            self._file.part(self._position, size).read_into(memoryview(buffer).cast("B")[:size])
        self._position += size
        return size
