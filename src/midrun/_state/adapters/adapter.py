"""What midrun needs to know of a library in order to save and restore its objects.

Most libraries need only a `rule`, which says what node (see `_state/nodes.py`) each of their objects is.
`nnx.py` is a short example for objects that hold arrays. For an array type, subclass `nodes.Array` and set `blank`,
as `python.py` does for the standard library's `array.array`.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from midrun._array.info import ArrayInfo
from midrun._array.views import ShardView
from midrun._io.source import Source
from midrun._io.tree import Saved
from midrun._state.nodes import Array, Node
from midrun._state.recreate import Family
from midrun._state.walk import Rule


class Shardings(Protocol):
    """Stores the values of `Array.sharding()`, for a library that chooses shardings as the program runs."""

    def describe(self, shardings: dict[Any, list[str]], *, began_on_mesh: bool) -> dict[str, Any]:
        """As plain values, from the names of the arrays that have each sharding."""

    def recover(self, saved: dict[str, Any], present: Iterable[Any]) -> dict[str, Any]:
        """By array name, the saved shardings that fit a target which has the `present` ones."""


class ExternalState(Protocol):
    """What a library keeps outside the state's objects, and an exact resume needs. It lives as long as the run."""

    key: str  # it is saved as @midrun/<key>
    saved_type: Any  # `restore` is given the saved value as this type, converted by msgspec

    def check_complete(self) -> None:
        """Raise if the program has since made more of it, which a restart would not find at `resume`."""

    def saved(self) -> Any:
        """As plain values."""

    def restore(self, saved: Any) -> None:
        """On all ranks, before any array is read."""

    def release(self) -> None: ...


class DeferredCopy(Protocol):
    def can_wait(self, view: ShardView) -> bool:
        """Whether nothing writes to this memory before the next optimizer step."""

    def watch(self) -> None:
        """Raise if something has nonetheless."""


class Overlap(Protocol):
    """For `overlap=True`, which copies weights and optimizer state during the next forward and backward."""

    def defer(self, optimizers: list[Any]) -> DeferredCopy:
        """Given the objects of the nodes that are `is_optimizer`."""

    def before_each_step(self, wait: Callable[[], None]) -> Callable[[], None]:
        """Have every optimizer call `wait` before it steps. Returns what ends that."""


class Autograd(Protocol):
    """For a library whose parameters carry a gradient and a flag for being trained, which no `state_dict` holds."""

    def is_parameter(self, obj: Any) -> bool: ...

    def parameters_of(self, optimizer: Any) -> Iterable[Any]:
        """Given the object of a node that `is_optimizer`."""

    def keeps_gradient(self, parameter: Any) -> bool:
        """Whether a backward pass leaves a gradient on it."""

    def trainable(self, parameters: Iterable[Any]) -> list[bool]: ...

    def set_trainable(self, parameter: Any, flag: bool) -> None: ...

    def gradients(self, parameters: Iterable[Any]) -> Iterable[Any]:
        """Each one's gradient, or None."""

    def set_gradient(self, parameter: Any, gradient: Any) -> None: ...


class SavedLayout(Protocol):
    """Knows how the library's objects look in a saved tree, where some names refer to others.

    It is used without the library, as by `midrun convert`, so its adapter must not import that.
    """

    def follow_renames(
        self,
        source: Source,
        leaves: dict[str, Saved],
        moves: dict[str, str | None],
        rename: Callable[[str], str | None],
    ) -> None:
        """Update `leaves`, and the new names in `moves`, so that what refers to a renamed leaf still does."""

    def follows_layers(self, root: Saved, name: str, modules: Collection[str]) -> bool:
        """Whether the node `name` belongs with the layers of these modules, when pipeline stages are merged."""

    def for_export(self, source: Source, format: str) -> Source:
        """The source as the library's own loading code expects it in that format."""


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """Every field is optional."""

    # Given an object, returns its handler, `(walker, obj, name) -> Node`, or None if the object is not this library's.
    # It is asked once for each type.
    rule: Rule | None = None
    # The same, for objects that no `rule` has taken and that have no `state_dict`.
    last_rule: Rule | None = None
    # For a saved array with no target, such as an item of a list that has grown: makes a target for it.
    # It gets the arrays whose `origin`, up to any colon, is the name of the adapter's module.
    blank: Callable[[ArrayInfo], Array] | None = None
    # The same for other objects, by their labels: see `_state/recreate.py`.
    families: Mapping[str, Family] = field(default_factory=dict)
    # Given immutable arrays that a resume is about to replace, frees their device memory if that is short.
    make_room: Callable[[list[Any]], None] | None = None
    # Given the leaves that are about to be read or filled, waits for queued work on devices that may touch them.
    synchronize: Callable[[Iterable[Any]], None] | None = None
    # The parts of an object that none of its attributes leads to, by name, so that changes in them are noticed.
    hidden_parts: Callable[[Any], list[tuple[str, Any]]] | None = None
    # Given the state's nodes at `resume`.
    external_state: Callable[[Node], ExternalState | None] | None = None
    autograd: Autograd | None = None
    overlap: Overlap | None = None
    shardings: Shardings | None = None
    saved_layout: SavedLayout | None = None
