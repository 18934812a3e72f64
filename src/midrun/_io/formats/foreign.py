"""Another tool's checkpoint as a `Source`. A format's reader need only return a `Parsed`."""

import math
import zipfile
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

import numpy as np

from midrun._array import dtypes
from midrun._array.info import ArrayInfo
from midrun._array.slices import Slice
from midrun._errors import CheckpointError, CorruptCheckpoint, OutsideLink
from midrun._io import limits, names, read, tree, values
from midrun._io.formats.files import File, Malformed
from midrun._io.formats.native import manifest
from midrun._io.plan_read import LazyArray, ReadPlan
from midrun._io.source import Source, Wanted, add_lazy
from midrun._io.storage import Folder, split
from midrun._io.tree import Branch, Kind, Saved, Value
from midrun._io.unreadable import Unreadable

_NODES = 5_000_000
_DEPTH = 64


@dataclass(frozen=True)
class Opaque:
    """A value that cannot be read."""

    cause: str  # what it is, such as "a pickled omegaconf.DictConfig"


@dataclass
class Parsed:
    """`state` is a tree of dicts, lists, plain values, `LazyArray`s and `Opaque`s."""

    format: str
    state: Any
    metadata: dict[str, Any] = field(default_factory=dict)
    step: int | None = None
    archives: list[File] = field(default_factory=list)  # whose checksums `verify` can use
    unreadable: list[str] = field(default_factory=list)  # items that `state` lacks
    expansion: int = limits.EXPANSION  # the most that its compression can gain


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


def open_foreign(folder: Folder, parsed: Parsed) -> "ForeignSource":
    builder = _TreeBuilder(folder)
    return ForeignSource(
        folder=folder,
        format=parsed.format,
        tree=builder.saved(parsed.state, "", 0),
        step=parsed.step,
        metadata=values.decode(values.encode(parsed.metadata)),  # which refuses what is not plain
        lazy=builder.lazy,
        unreadable=tuple(parsed.unreadable),
        archives=tuple(parsed.archives),
        allowance=_Allowance(folder, parsed.expansion),
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class ForeignSource(Source):
    """Each of its arrays is a `LazyArray`."""

    archives: tuple[File, ...]
    allowance: "_Allowance"

    def info(self, array: int) -> ArrayInfo:
        return self.lazy[array].info

    def plan_read(self) -> ReadPlan:
        return ReadPlan(self.lazy)

    def check_allocation(self, wanted: Wanted) -> None:
        sizes = (self.info(array).size_of(None if self.is_coarse(array) else slice_) for array, slice_ in wanted)
        self.allowance.check(sum(sizes))

    def verify(self, advance: Callable[[int], None]) -> bool:
        self.require_whole()
        for file in self.archives:
            with parsing(self.folder), zipfile.ZipFile(file.stream()) as archive:
                for entry in archive.infolist():
                    with archive.open(entry) as member:
                        while data := member.read(1 << 22):
                            advance(len(data))
        arrays = {leaf: name for name, leaf in tree.leaves(self.tree) if type(leaf) is int}
        for array, name in () if self.archives else arrays.items():
            for part in read.parts(self, name, array):
                advance(part.nbytes)
        return bool(self.archives)


class _Allowance:
    """How many bytes of arrays a checkpoint's files could hold, given the most that their compression can gain."""

    def __init__(self, folder: Folder, expansion: int) -> None:
        self._folder, self._expansion, self._known = folder, expansion, limits.ALLOWANCE

    def check(self, total: int) -> None:
        if total <= self._known:
            return
        stored = 0
        for size in _sizes(self._folder):
            # No further than needed: in a bucket each file costs a request.
            if total <= self._expansion * (stored := stored + size):
                self._known = self._expansion * stored
                return
        raise limits.too_large(self._folder, stored, total)


class _TreeBuilder:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._nodes = folder, 0
        self._numbers: dict[int, int] = {}  # by the id of each array
        self.lazy: dict[int, LazyArray] = {}

    def saved(self, obj: Any, name: str, depth: int) -> Saved:
        self._nodes += 1
        if self._nodes > _NODES or depth > _DEPTH:
            raise Malformed(f"it has more than {_NODES:,} values, or more than {_DEPTH} levels")
        if isinstance(obj, type | FunctionType):
            return self._unreadable(name, f"a reference to {getattr(obj, 'named', 'code')}")
        obj = obj.resolved() if hasattr(type(obj), "resolved") else obj
        if isinstance(obj, Opaque):
            return self._unreadable(name, obj.cause)
        if isinstance(obj, LazyArray):
            if id(obj) not in self._numbers:
                manifest.check_shape(obj.info.dtype, obj.info.shape)
                self._numbers[id(obj)] = add_lazy(self.lazy, replace(obj, get=self._guarded(name, obj.get)))
            return self._numbers[id(obj)]
        if isinstance(obj, dict):
            kind: Kind = (
                "ordered" if isinstance(obj, OrderedDict) else "counter" if isinstance(obj, Counter) else "dict"
            )
            items, keys = dict[str, Saved](), dict[str, Any]()
            for number, (key, item) in enumerate(obj.items()):
                if type(key) is not str and not values.is_plain(key):  # such as the class of a Lightning callback
                    key = getattr(key, "named", "object") + f" {number}" * (not isinstance(key, type))
                segment = names.segment(key)
                items[segment] = self.saved(item, names.join(name, segment), depth + 1)
                keys |= {} if type(key) is str else {segment: values.encode(key)}
            return Branch(kind, items, keys)
        if isinstance(obj, list | tuple | deque):
            parts = [self.saved(item, names.join(name, str(at)), depth + 1) for at, item in enumerate(obj)]
            kind = "tuple" if isinstance(obj, tuple) else "list"
            if any(type(part) is not Value or tree.unreadable(part) is not None for part in parts):
                return Branch(kind, dict(zip(map(str, range(len(parts))), parts, strict=True)))
            listed = [part.value for part in parts]  # type: ignore[union-attr]
            return Value(listed if kind == "list" else {"tuple": listed})
        try:
            return Value(values.encode(obj))
        except values.NotPlain:
            return self._unreadable(name, f"a {type(obj).__name__} of Python objects")

    def _unreadable(self, name: str, cause: str) -> Value:
        return Value(Unreadable(str(self._folder), name, cause))

    def _guarded(self, name: str, get: Callable[[Slice], Any]) -> Callable[[Slice], Any]:
        def guarded(slice_: Slice) -> Any:
            with parsing(f"{name} in {self._folder}" if name else self._folder):
                return get(slice_)

        return guarded


def _sizes(path: Folder) -> Iterator[int]:
    """Of the files of a checkpoint."""
    if path.is_file():
        parent, name = split(path)
        yield from _sizes(parent) if name.endswith(".json") else [parent.size(name)]  # an index stands for its shards
        return
    folders = [path]
    for folder in folders:
        for name in folder.list():
            try:
                yield folder.size(name)
            except (OSError, OutsideLink):
                folders += [] if folder.child(name).is_link() else [folder.child(name)]


def check_chunks(name: str, itemsize: int, shape: tuple[int, ...], chunk: tuple[int, ...]) -> None:
    """A library that stores arrays in chunks allocates a whole one, however little of it is read."""
    if (size := itemsize * math.prod(chunk)) > max(limits.ALLOWANCE, itemsize * math.prod(shape)):
        raise Malformed(f"{name} has the shape {shape}, and chunks of {size:,} bytes")


def lazy_array(
    dtype: np.dtype[Any], shape: tuple[int, ...], origin: str, get: Callable[[Slice], Any], *, coarse: bool
) -> LazyArray | Opaque:
    native = dtype.newbyteorder("=") if dtype.kind in "iufc" and not dtype.isnative else dtype
    if (name := dtypes.from_numpy(native)) is None:
        return Opaque("an array of Python objects" if dtype.hasobject else f"an array of the dtype {dtype}")
    return LazyArray(ArrayInfo(name, shape, origin), lambda slice_: np.asarray(get(slice_), native), coarse)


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
