"""The saved position of a Grain iterator."""

from typing import Any, Literal, Protocol

from msgspec import Struct

from midrun._errors import POSITION_ADVICE

# An ordinary iterator; an `ElasticIterator` over a map dataset; and one over an iterable dataset.
IteratorKind = Literal["stream", "elastic", "elastic shards"]


class Position(Struct, omit_defaults=True):
    """One iterator's position, as plain values. The names of the fields are stored."""

    kind: IteratorKind
    index: int  # among the iterators of all hosts
    count: int  # of those
    state: Any  # from its `get_state`
    facts: dict[str, Any] = {}  # its pipeline's invariants: see `compat.py`
    turn: tuple[int, int] | None = None  # in a round robin: which iterator was next, and of how many
    shards: Any = None  # the state of each file, for an elastic iterator over an iterable dataset


class SavedPositions(Protocol):
    """The positions of all hosts' iterators in one checkpoint."""

    def first(self) -> Position | None:
        """Any one of them, or None if there is none."""

    def get(self, index: int) -> Position | None: ...


class IncompatiblePosition(Exception):
    """A saved position does not fit the iterator. `rows` are pairs of what differs, and how."""

    def __init__(self, rows: list[tuple[str, str]], advice: str = POSITION_ADVICE) -> None:
        self.rows, self.advice = rows, advice
