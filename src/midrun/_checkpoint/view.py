"""The lazy, read-only view that `open` returns."""

import copy
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from midrun._arguments import as_metrics
from midrun._array import dtypes
from midrun._array.slices import Shape, Slice
from midrun._checkpoint.run.steps import Run
from midrun._errors import CheckpointError, Vanished, explained
from midrun._io import names, read, tree, unreadable
from midrun._io.formats.native import annotations, commit
from midrun._io.formats.native.source import NativeSource
from midrun._io.source import Source
from midrun._io.storage import Folder, split
from midrun._state import restore


class Checkpoint(Mapping[str, Any]):
    """What `open` and `follow` give: a read-only mapping from leaf name to leaf. It holds no file open.

    Plain values come as they are. An array leaf has `shape`, `dtype` and `nbytes`. Indexing it with integers, slices
    and `...` reads and verifies only that part, and gives a NumPy array. A function that takes a checkpoint's path
    takes this object too.

    Example:
        >>> import midrun, numpy as np
        >>> midrun.save("ckpt", {"w": np.ones((4, 2)), "epoch": 3}, metadata={"seed": 0})
        >>> checkpoint = midrun.open("ckpt")
        >>> list(checkpoint), checkpoint["w"].shape, checkpoint["epoch"], checkpoint.metadata
        (['w', 'epoch'], (4, 2), 3, {'seed': 0})
    """

    __module__ = "midrun"

    def __init__(self, source: Source) -> None:
        self._source, self._metrics = source, dict(source.metrics)
        self._leaves = dict(tree.leaves(source.tree))
        if source.internal is not None:
            self._leaves.update(tree.leaves(source.internal, names.INTERNAL))

    @property
    def path(self) -> str:
        """Its folder, file or URL. For a run, that of the one step."""
        return str(self._source.folder)

    @property
    def step(self) -> int | None:
        """Its step in its run, or None for a checkpoint that `save` wrote."""
        return self._source.step

    @property
    def metadata(self) -> dict[str, Any]:
        """What `save` was given as `metadata`, or what another tool's file has as such."""
        return copy.deepcopy(dict(self._source.metadata))

    @property
    def metrics(self) -> dict[str, float]:
        """What `Checkpointer.save` was given as `metrics`, and over those what `add_metrics` has added by now."""
        with explained(f"read {self.path}"), suppress(Vanished):
            self._metrics |= self._source.current_metrics()
        return dict(self._metrics)

    def add_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Durably record metrics that were measured after the save, for `keep_best` and `midrun ls`.

        Any number of processes may do so, beside the run's writer. Each call takes effect whole or not at all. A later
        value replaces an earlier one of the same name.

        Args:
            metrics: Maps names to single numbers.

        Raises:
            CheckpointNotFound: The checkpoint has been deleted.
            CheckpointError: It is in another tool's format, or the storage failed.
        """
        if added := as_metrics(metrics):
            self._annotate("add metrics to", lambda folder, identity: annotations.add_metrics(folder, identity, added))
            self._metrics |= added

    def pin(self) -> None:
        """Keep this step, whatever the `keep` rules and `midrun prune` say, and do not slim it.

        Raises:
            CheckpointError: As for `add_metrics`.
        """
        self._annotate("pin", annotations.pin)

    def unpin(self) -> None:
        """Undo `pin`. The next save deletes the step unless a rule keeps it.

        Raises:
            CheckpointError: As for `add_metrics`.
        """
        self._annotate("unpin", annotations.unpin)

    def _annotate(self, action: str, write: Callable[[Folder, str], None]) -> None:
        if not isinstance(source := self._source, NativeSource):
            raise CheckpointError(f"Cannot {action} {self.path}, which is not in midrun's format. Convert it first.")
        identity = source.index.manifest.identity
        with explained(f"{action} {self.path}"):
            try:
                write(source.folder, identity)
            except Vanished:
                # The run may have gone back meanwhile.
                aside = Run(split(source.folder)[0]).abandoned(self.step or 0, identity)
                if commit.summary(aside) is None:
                    raise
                write(aside, identity)

    def __fspath__(self) -> str:
        return self.path

    def __getitem__(self, name: str) -> Any:
        if name not in self._leaves:
            below = [leaf for leaf in self._leaves if leaf.startswith(f"{name}/")]
            closest = below[:1] or names.closest([str(name)], self._leaves, 1)[0]
            raise KeyError(f"{self._source.folder} has no leaf {name}" + "".join(f"; closest: {n}" for n in closest))
        node = self._leaves[name]
        if (placeholder := tree.unreadable(node)) is not None:
            raise unreadable.error_of(placeholder)
        if type(node) is int and self._source.info(node).origin != "bytes":
            return ArrayLeaf(self._source, name, node)
        return restore.read_tree(self._source, node, name)

    def __contains__(self, name: object) -> bool:
        return name in self._leaves

    def __iter__(self) -> Iterator[str]:
        return iter(self._leaves)

    def __len__(self) -> int:
        return len(self._leaves)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """No file is held open; this is for those who expect `with open(...)`."""

    def __repr__(self) -> str:
        return f"<midrun.Checkpoint {self._source.folder}: {len(self)} leaves>"


class ArrayLeaf:
    """A saved array. Indexing it with integers, slices and `...` reads and verifies just those blocks."""

    def __init__(self, source: Source, name: str, number: int) -> None:
        self._source, self._name, self._number, self._info = source, name, number, source.info(number)

    @property
    def shape(self) -> Shape:
        return self._info.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtypes.to_numpy(self._info.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, index: Any) -> Any:
        slice_, rest = _split(index if isinstance(index, tuple) else (index,), self.shape)
        with explained(f"read {self._source.folder}"):
            return read.read_array(self._source, self._name, self._number, slice_)[rest]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[...], dtype)

    def __repr__(self) -> str:
        return f"<saved array {dtypes.describe(self._info.dtype, self.shape)}>"


def _split(index: tuple[Any, ...], shape: Shape) -> tuple[Slice, tuple[Any, ...]]:
    """The elements to read, and the index that turns them into what was asked for."""
    # NumPy's own errors, for an index that is out of bounds or too long.
    if not all(part is None or part is ... or isinstance(part, slice | int | np.integer) for part in index) or any(
        isinstance(part, bool) for part in index
    ):
        raise TypeError(
            "Index a saved array with integers, slices and `...`; for more, read it first: leaf[...][index]."
        )
    np.broadcast_to(np.empty((), bool), shape)[index]
    named = sum(part is not None and part is not ... for part in index)
    slice_: list[range] = []
    rest: list[Any] = []
    for part in index:
        if part is ...:
            slice_ += map(range, shape[len(slice_) : len(slice_) + len(shape) - named])
        elif isinstance(part, slice):
            wanted = range(shape[len(slice_)])[part]
            slice_.append(wanted if wanted.step > 0 else wanted[::-1])
            part = slice(None, None, 1 if wanted.step > 0 else -1)
        elif part is not None:
            position = range(shape[len(slice_)])[operator.index(part)]
            slice_.append(range(position, position + 1))
            part = 0
        rest.append(part)
    return (*slice_, *map(range, shape[len(slice_) :])), tuple(rest)
