"""A live state as a tree of nodes. The same tree is what a save reads and what a load fills.

    Plain      a number, a string or the like; an `Invariant` is one that is compared, and never restored
    Array      an array of any library, which a subclass shows as `ShardView`s of its memory
    Group      named children, such as a dict or a module
    Stateful   an object that shows its state as another tree, and takes it back, as with `state_dict`

An adapter's handlers make these. The methods with a default are for features that few nodes need.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from enum import Enum
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from midrun._array.info import ArrayInfo
from midrun._array.slices import Shape, Slice
from midrun._array.views import ShardView
from midrun._introspect.rng import RNGHandle
from midrun._io import names
from midrun._io.snapshot import Export, Replication
from midrun._io.tree import SEQUENCES, Branch, Kind

if TYPE_CHECKING:
    from midrun._state.match import Matcher

Build = Callable[[], Any]


class StepListener(Protocol):
    def __call__(self, step: int, *, resumed: bool) -> None: ...


class Mode(Enum):
    """How the nodes below some point are restored."""

    LIVE = "names must match, and everything mutable is filled in place"
    PURE = "the same, but containers are made anew: they are inside an immutable value"
    OWNED = "the saved tree is made anew and handed to its object; the target gives only types, and shapes to check"
    OPAQUE = "the same, with nothing checked"


class PerRankLeaf(NamedTuple):
    below: list[str]  # the segments from this node down to the per-rank leaf
    seed: Callable[[], int]  # follows from this node's saved value, and is another in each process


AFRESH = "derived afresh"


class Node:
    __slots__ = ("obj",)

    obj: Any
    is_watched: ClassVar[bool] = False  # for changes to its object's attributes
    holds_dataset: ClassVar[bool] = False

    @property
    def is_rng(self) -> bool:
        """Whether it is an RNG that is not sharded."""
        return False

    def on_world_size_change(self, leaf: PerRankLeaf) -> str | None:
        """The world size has changed, and a leaf here or below was per-rank. The saved tree has rank 0's value.

        A node with a rule for that gets ready to apply it, and returns what to tell the user, if anything.
        """
        return None

    def watched(self) -> Sequence[tuple[str, Any]]:
        """If `is_watched`: the objects whose attributes may hold more than this node shows, by their names below it."""
        return [("", self.obj)]

    def unnamed_weights(self) -> Sequence[tuple[str, Any]]:
        """If `is_watched`: tensors that it trains, and that no node of the state shows."""
        return ()

    def around_first_batch(self, context: Callable[[], AbstractContextManager[None]]) -> None:
        """If it `holds_dataset`: load the next batch within this."""

    @property
    def is_in_mid_epoch(self) -> bool:
        """If it `holds_dataset`."""
        return False

    def compare_in_full(self) -> list[str]:
        """If it `holds_dataset`: the names below it of changes that a save has missed. Called in the background."""
        return []

    def step_listener(self) -> StepListener | None:
        """If `is_watched`: what to call at each step, whether it is saved or not."""
        return None

    def adopt(self, saved: Branch) -> Branch:
        """Its counterpart in another tool's file, under the names that midrun would have given. See `align.py`."""
        return saved

    def as_list(self, obj: Any, nodes: "list[Node]") -> "Node | None":
        """One node for a whole list, if its items, of which this is the first, mean something together."""
        return None


class Plain(Node):
    """A number, string or the like, or a list, tuple or set of nothing else."""

    __slots__ = ("encoded",)

    def __init__(self, obj: Any, encoded: Any) -> None:
        self.obj, self.encoded = obj, encoded


class Invariant(Plain):
    """A fact that the rest of the state depends on. It is compared, never restored; None means unknown."""

    __slots__ = ("advice", "is_optional")

    def __init__(self, obj: Any, encoded: Any, advice: str, *, is_optional: bool = False) -> None:
        super().__init__(obj, encoded)
        self.advice, self.is_optional = advice, is_optional  # whether a checkpoint may lack it


class Code(Node):
    """A function that a pytree carries as a leaf. It is saved as None, and the target keeps its own."""

    __slots__ = ()

    def __init__(self, obj: Any) -> None:
        self.obj = obj


class Array(Node):
    """A subclass sets `obj`, `dtype`, `shape` and `alias`.

    It implements `origin`, `sources`, `like`, `open` and `close`. It adds `in_place` if the array is mutable,
    `reshaped` if it may be empty or change its shape, and `wanted` if it `swaps`.

    A save calls `sources`. A load calls `open`, reads into those views, and takes the result from `close`.
    """

    __slots__ = ("alias", "dtype", "shape")

    dtype: str  # its stored name: see `dtypes.from_numpy`
    shape: Shape
    alias: Hashable | None  # equal for arrays that are the same memory, and so are stored once; or None

    @property
    def origin(self) -> str:
        """The name of its adapter, and any details after a colon. It is stored: see `ArrayInfo`."""
        raise NotImplementedError

    @property
    def abstract(self) -> bool:
        """Whether it has a shape but no values."""
        return False

    @property
    def in_place(self) -> bool:
        """Whether loading changes this object. Only then does `alias` tie it to others."""
        return False

    @property
    def swaps(self) -> bool:
        """Whether `close` puts new memory in the place of old. Such arrays are restored a few at a time."""
        return False

    @property
    def repeats(self) -> tuple[int, ...]:
        """The axes along which every position is the same memory."""
        return ()

    @property
    def replication(self) -> Replication:
        """Whether other ranks have parts or copies of it."""
        return "local"

    @property
    def order(self) -> tuple[int, ...]:
        """Its axes from the slowest in memory to the fastest; empty for the usual order."""
        return ()

    @property
    def is_ordinary(self) -> bool:
        """Whether its dtype, shape and origin are enough to make it again."""
        return True

    def reshaped(self, dtype: str, shape: Shape) -> "Array | None":
        """This target, for a saved array of another dtype or shape. None if it cannot take one."""
        return None

    def sharding(self) -> Hashable | None:
        """How JAX lays it out on a mesh, which a resume on that mesh brings back. See `adapter.Shardings`."""
        return None

    def take_sharding(self, saved: Any) -> None:
        """As a target, on a resume."""

    def sources(self) -> Sequence[ShardView]:
        """Views that tile what this process has of the array, for saving. Raises `Unsupported`."""
        raise NotImplementedError

    def gathered(self, *, is_ours: bool) -> Sequence[ShardView]:
        """For a sharded array that must be stored whole. All ranks call this together, and one gets a view."""
        raise NotImplementedError

    def objection(self, saved: ArrayInfo) -> str | None:
        """What keeps a saved array of the right shape and dtype from fitting."""
        return None

    def narrows(self, dtype: str) -> bool:
        """Whether the framework cannot hold `dtype`, and this array's is its stand-in."""
        return False

    def widens(self, saved: ArrayInfo) -> bool:
        """Whether the saved dtype was a stand-in for this array's."""
        return False

    def like(self, dtype: str, shape: Shape) -> "Array":
        """A target for a new array in the same library and on the same device. Its `obj` is None."""
        raise NotImplementedError

    def open(self, saved: ArrayInfo, device: Any) -> Sequence[ShardView]:
        """The views to read into. Changes nothing."""
        raise NotImplementedError

    def wanted(self, device: Any) -> Sequence[Slice | None]:
        """The slices that `open` would give, of an array that `swaps`."""
        raise NotImplementedError

    def close(self, filled: "Array") -> Any:
        """The restored value, once `filled` (this array, or one tied to it) has been read."""
        raise NotImplementedError


class Group(Node):
    """Named children. `rebuild` takes their restored values by segment, and whether it may change `obj`."""

    __slots__ = ("children", "keys", "kind", "mode", "of", "rebuild")

    static: Any = None  # a pytree's static fields, which are not saved
    notes: dict[str, str] | None = None  # for exports, which `on_save` may set
    adapts: ClassVar[bool] = False  # it has its own way to restore what has grown below it

    def __init__(
        self,
        obj: Any,
        kind: Kind,
        children: dict[str, Node],
        rebuild: Callable[[dict[str, Any], bool], Any],
        keys: dict[str, Any] | None = None,
        mode: Mode | None = None,
        *,
        of: str | None = None,
    ) -> None:
        self.of = of  # its label: see `recreate`
        self.obj, self.kind, self.children, self.rebuild, self.mode = obj, kind, children, rebuild, mode
        self.keys = keys or {}  # the encoded keys of the segments that start with "#"

    def structure(self) -> Hashable:
        """What a target must have in common with it."""
        return None if self.adapts else len(self.children) if self.kind in SEQUENCES else tuple(sorted(self.children))

    def resize_problems(self, start: Any) -> list[tuple[str, str]] | None:
        """Why a target of that `structure` could not take this one, by segment. None for an ordinary container."""
        is_ordinary = self.mode is None and not hasattr(self.obj, "_fields")
        return None if is_ordinary else [("", "has other keys than it had at resume")]

    def on_save(self, step: int | None) -> Callable[[], object] | None:
        """Called when the group is the source of a save. It may raise `Unsupported`, or return a further task for
        the saving call, which is run only if the save goes ahead."""
        return None

    @property
    def is_optimizer(self) -> bool:
        """Whether its object is an optimizer, which `adapter.Overlap` is given."""
        return False

    def parameter_segments(self) -> Iterable[str]:
        """If `is_watched`: the segments of the children that are known to be a model's parameters."""
        return ()

    def exports(self) -> Mapping[str, Export]:
        """If `is_watched`: by segment, the children that another tool will read."""
        return {}

    def overflowing_segments(self) -> Iterable[str]:
        """If `is_watched`: the segments of the children in which NaN and infinity are part of healthy training."""
        return ()

    def restore(self, matcher: "Matcher", saved: Branch, name: str, mode: Mode) -> Build:
        """Subclasses with rules of their own override this."""
        return matcher.by_name(self, saved, name, mode)


class Stateful(Node):
    """An object that shows its state as another tree, and takes it back through `accept`. Adds no name."""

    __slots__ = ("accept", "closed", "in_place", "inner", "mode", "of")

    is_placeholder: ClassVar[bool] = False  # it takes whatever was saved

    def __init__(
        self,
        obj: Any,
        inner: Node,
        accept: Callable[[Any], Any],
        mode: Mode,
        *,
        in_place: bool = True,
        closed: bool = False,
        of: str | None = None,
    ) -> None:
        self.of = of  # its label: see `recreate`
        self.obj, self.inner, self.accept, self.mode = obj, inner, accept, mode
        self.in_place = in_place  # otherwise `accept` returns a replacement
        self.closed = closed  # it makes no entries lazily, so one that only the checkpoint has is a mismatch


class WatchedStateful(Stateful):
    """An object that may keep more than it shows."""

    __slots__ = ()

    is_watched = True


class AnyValue(Stateful):
    """Takes whatever was saved in its place. The node within only lends its types and devices."""

    __slots__ = ()

    is_placeholder = True

    def __init__(self, inner: Node) -> None:
        super().__init__(inner.obj, inner, lambda value: value, Mode.OPAQUE, in_place=False)


class RNG(Stateful):
    """A random number generator."""

    __slots__ = ("_reseed",)

    def __init__(self, obj: Any, inner: Node, handle: RNGHandle, mode: Mode) -> None:
        super().__init__(obj, inner, handle.set, mode, closed=True, of="rng")
        self._reseed = handle.seed

    @property
    def is_rng(self) -> bool:
        return True

    def on_world_size_change(self, leaf: PerRankLeaf) -> str | None:
        seed = leaf.seed()
        self.accept = lambda _: self._reseed(seed)
        return AFRESH


def groups(node: Node, name: str = "") -> Iterator[tuple[str, Group]]:
    while isinstance(node, Stateful):
        node = node.inner
    if isinstance(node, Group):
        yield name, node
        for segment, child in node.children.items():
            yield from groups(child, names.join(name, segment))


def rngs(node: Node, name: str = "") -> Iterator[tuple[str, Node]]:
    if node.is_rng:
        yield name, node
    elif isinstance(node, Stateful):
        yield from rngs(node.inner, name)
    elif isinstance(node, Group):
        for segment, child in node.children.items():
            yield from rngs(child, names.join(name, segment))


def every(node: Node, name: str = "") -> Iterator[tuple[str, Node]]:
    """This node and all below it, in order."""
    stack = [(name, node)]
    while stack:
        yield (found := stack.pop())
        name, node = found
        if isinstance(node, Stateful):
            stack.append((name, node.inner))
        elif isinstance(node, Group):
            prefix = names.join(name, "")
            stack += [(prefix + segment, child) for segment, child in reversed(node.children.items())]


def leaves(node: Node, name: str = "") -> Iterator[tuple[str, Node]]:
    while isinstance(node, Stateful):
        node = node.inner
    if isinstance(node, Group) and node.children:
        for segment, child in node.children.items():
            yield from leaves(child, names.join(name, segment))
    else:
        yield name, node
