"""A `Reader` for a tree of plain values and `Indirect` arrays."""

import math
import zipfile
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from midrun import _threads
from midrun._engine.reader import Indirect, Reader
from midrun._errors import CheckpointError, CorruptCheckpoint
from midrun._format import dtypes, manifest, names, values
from midrun._format.boxes import Box
from midrun._format.manifest import ArrayInfo, Manifest
from midrun._format.tree import Branch, Kind, Saved, Value
from midrun._interop.files import File, Malformed
from midrun._storage import Folder, split

_NODES = 5_000_000
_DEPTH = 64


@dataclass
class Contents:
    format: str
    state: Any
    metadata: dict[str, Any] = field(default_factory=dict)
    step: int | None = None
    archives: list[File] = field(default_factory=list)  # whose checksums `verify` can use


@contextmanager
def parsing(where: object) -> Iterator[None]:
    """Whatever a parser raises means that the file is not what it claims to be."""
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        finding = str(error) if isinstance(error, Malformed) else f"{type(error).__name__}: {error}"
        if isinstance(error, zipfile.BadZipFile) and "not a zip" in finding:
            finding = "it begins like a zip archive, and its end is missing"
        advice = (
            "It looks half-downloaded or half-copied. Fetch it again"
            if "cut off" in finding or "missing" in finding
            else "Use another copy"
        )
        raise CorruptCheckpoint(f"{where} cannot be read: {finding[:500]}. {advice}.") from error


class Foreign(Reader):
    def __init__(self, folder: Folder, contents: Contents) -> None:
        self.format, self.archives = contents.format, contents.archives
        self._numbers: dict[int, int] = {}
        self._nodes = 0
        head = {"token": "0" * 8, "time": 0.0, "step": contents.step, "metadata": values.encode(contents.metadata)}
        empty: Any = {"metrics": None, "block": 1, "tree": Value(None), "own": None, "arrays": [], "layouts": []}
        self._begin(folder, Manifest(**head, **empty, indexes=[""]), 0, 1, None)
        self.tree = self._saved(contents.state, 0)

    def _saved(self, obj: Any, depth: int) -> Saved:
        self._nodes += 1
        if self._nodes > _NODES or depth > _DEPTH:
            raise Malformed(f"it has more than {_NODES:,} values, or more than {_DEPTH} levels")
        obj = obj.resolved() if hasattr(type(obj), "resolved") else obj
        if isinstance(obj, Indirect):
            if id(obj) not in self._numbers:
                manifest.check_shape(obj.info.dtype, obj.info.shape)
                self._numbers[id(obj)] = self.add(replace(obj, get=self._guarded(obj.get)))
            return self._numbers[id(obj)]
        if isinstance(obj, dict):
            kind: Kind = (
                "ordered" if isinstance(obj, OrderedDict) else "counter" if isinstance(obj, Counter) else "dict"
            )
            keys = {names.segment(key): key for key in obj}
            items = {segment: self._saved(obj[key], depth + 1) for segment, key in keys.items()}
            return Branch(kind, items, {at: values.encode(key) for at, key in keys.items() if type(key) is not str})
        if isinstance(obj, list | tuple | deque):
            parts = [self._saved(item, depth + 1) for item in obj]
            kind = "tuple" if isinstance(obj, tuple) else "list"
            if any(type(part) is not Value for part in parts):
                return Branch(kind, dict(zip(map(str, range(len(parts))), parts, strict=True)))
            listed = [part.value for part in parts]  # type: ignore[union-attr]
            return Value(listed if kind == "list" else {"tuple": listed})
        return Value(values.encode(obj))

    def _stored(self, claims: list[tuple[int, Box]]) -> float:
        # Its zstd has no useful bound: fresh optimizer state shrinks 15,000 times.
        return math.inf if self.format == "Orbax" else self._bytes

    @cached_property
    def _bytes(self) -> int:
        folder, files = self.folder, self.folder.list()
        if not files:
            folder, name = split(folder)
            files = folder.list() if name.endswith(".json") else [name]  # an index stands for its shards

        def size(name: str) -> int:
            with suppress(OSError):
                return folder.size(name)
            return 0

        return sum(_threads.each(size, files, folder.requests))

    def _guarded(self, get: Callable[[Box], Any]) -> Callable[[Box], Any]:
        def guarded(box: Box) -> Any:
            with parsing(self.folder):
                return get(box)

        return guarded


def indirect(
    dtype: np.dtype[Any], shape: tuple[int, ...], origin: str, get: Callable[[Box], Any], *, coarse: bool
) -> Indirect:
    native = dtype.newbyteorder("=") if dtype.kind in "iufc" and not dtype.isnative else dtype
    if (name := dtypes.from_numpy(native)) is None:
        raise CheckpointError("The file has an array of Python objects, which needs a pickle. Save it without that.")
    return Indirect(ArrayInfo(name, shape, origin), lambda box: np.asarray(get(box), native), coarse)


def nested(leaves: list[tuple[tuple[Any, ...], Any]]) -> Any:
    """From the path of each leaf. Whole numbers are positions in a list."""
    root: dict[Any, Any] = {}
    for path, leaf in leaves:
        branch = root
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
        branch[path[-1]] = leaf

    def listed(node: Any) -> Any:
        if type(node) is not dict:
            return node
        if node and node.keys() == set(range(len(node))):
            return [listed(node[position]) for position in range(len(node))]
        return {key: listed(child) for key, child in node.items()}

    return listed(root)
