"""A checkpoint that is open for reading, in any format."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from midrun._array.info import ArrayInfo
from midrun._array.slices import Slice
from midrun._errors import CheckpointError, Damaged, table
from midrun._io import tree, values
from midrun._io.plan_read import LazyArray, ReadPlan
from midrun._io.storage import Folder
from midrun._io.tree import Saved, leaves
from midrun._io.unreadable import cause_of

# Arrays by number, each with the slice that is wanted, or None for all of it.
Wanted = list[tuple[int, Slice | None]]
_FIRST_LAZY = 1 << 40  # above the number of any stored array


@dataclass(frozen=True, kw_only=True, eq=False)
class Source(ABC):
    """A saved tree, and the arrays that it refers to by number.

    It never changes. Whatever edits a tree before a load, such as `rename`, returns a new source by `replace`.
    A format implements the abstract methods: see `native/source.py` and `foreign.py` in `formats/`.
    """

    folder: Folder
    format: str  # its name, for people
    tree: Saved
    internal: Saved | None = None  # what midrun has added by itself, named "@midrun/..."
    step: int | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    has_late_metrics: bool = False  # whether its folder may have more, for `current_metrics`
    lazy: Mapping[int, LazyArray] = field(default_factory=dict)
    unreadable: tuple[str, ...] = ()  # items of another tool's checkpoint that the tree lacks

    world_size: int = 1  # of the job that saved it
    per_rank: tuple[str, ...] = ()  # the names of the nodes that differed between its ranks
    rank: int = 0  # whose values of those nodes the tree has
    rank_was_chosen: bool = False  # by the user's `process=`
    # If the layers of other pipeline stages have been added to the tree: their names, and the source without them.
    merged: frozenset[str] = frozenset()
    unmerged: "Source | None" = None

    @abstractmethod
    def info(self, array: int) -> ArrayInfo: ...

    @abstractmethod
    def plan_read(self) -> ReadPlan:
        """A new, empty plan."""

    @abstractmethod
    def check_allocation(self, wanted: Wanted) -> None:
        """Raise if the files are too small to hold this much. Call it before allocating memory with no target."""

    @abstractmethod
    def verify(self, advance: Callable[[int], None]) -> bool:
        """Read every byte, telling `advance` how many, and raise for damage. Returns whether there were checksums."""

    def current_metrics(self) -> dict[str, float]:
        """The `metrics` that it was saved with, and any that have been added since."""
        return dict(self.metrics)

    def checksums(self, array: int) -> Mapping[Slice | None, str | None]:
        """Of each piece that the array is stored in, by its slice; the whole array's key is None."""
        return {None: None}

    def checksum(self, array: int, slice_: Slice | None) -> str | None:
        """None if no piece is exactly this slice, or if it has no checksum of midrun's."""
        return None

    def nodes_of(self, ranks: Iterable[int]) -> list[Mapping[str, Saved]]:
        """For each of these ranks, its values of the per-rank nodes, by name."""
        return [{} for _ in ranks]

    def array_of(self, rank: int, array: int) -> int:
        """The number by which to read an array that stands in one of `nodes_of` that rank."""
        return array

    @property
    def is_foreign(self) -> bool:
        return self.format != "midrun"

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def size_of(self, array: int) -> int:
        return self.info(array).size_of(None)

    def total_size(self) -> int:
        """Of the tree's arrays."""
        return sum(map(self.size_of, {leaf for _, leaf in leaves(self.tree) if type(leaf) is int}))

    def is_coarse(self, array: int) -> bool:
        return array in self.lazy and self.lazy[array].coarse

    def decode(self, encoded: Any) -> Any:
        """A plain value of the tree."""
        try:
            return values.decode(encoded)
        except values.MalformedValue:
            raise self.damaged("it holds a malformed value") from None

    def damaged(self, what: str) -> Damaged:
        return Damaged(f"{self.folder} is damaged: {what}.")

    def require_whole(self) -> None:
        """For a read that is meant to cover everything."""
        if self.unreadable:
            raise CheckpointError(
                f"{self.folder} has items that are damaged, or of a kind that midrun cannot read: "
                f"{', '.join(self.unreadable)}. Use another copy, or name the leaves that you want in select=."
            )

    def require_readable(self) -> None:
        """For a read of every leaf of the tree."""
        found = ((name, tree.unreadable(leaf)) for name, leaf in leaves(self.tree))
        if rows := [(name, f"is {cause_of(value)}") for name, value in found if value is not None]:
            raise CheckpointError(
                f"{self.folder} has leaves that midrun cannot read, since it never imports or runs what a file names."
                f"\n{table(rows, 8)}\nName the leaves that you want in select=, or rename= these to None."
            )


def add_lazy(lazy: dict[int, LazyArray], array: LazyArray) -> int:
    """Add to what will be the `lazy` of a new source, and return the array's number."""
    lazy[number := _FIRST_LAZY + len(lazy)] = array
    return number
