"""One host's data iterators, and every case of saving and restoring them. Where positions are kept is not its job.

A *stream* is one iterator's share of the data. With `L` iterators on each of `H` hosts that load, iterator `i` of
the `h`-th such host is stream `h + i * H` of `H * L`. Streams move whole between hosts, so their number is fixed.
An `ElasticIterator` splits the data anew by itself.
"""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, Protocol

import numpy as np
from msgspec import Struct

from midrun._distributed import job
from midrun._errors import POSITION_ADVICE
from midrun._io import values
from midrun._state.adapters.grain import facts
from midrun._state.adapters.grain.facts import is_a
from midrun._state.walk import Unsupported, type_name

Kind = Literal["stream", "elastic", "elastic shards"]


class Position(Struct, omit_defaults=True):
    """Of one iterator, as plain values."""

    kind: Kind
    index: int
    count: int
    state: Any
    facts: dict[str, Any] = {}
    turn: tuple[int, int] | None = None  # which iterator of its list was next, and of how many
    shards: Any = None  # the state of each file, for an elastic iterator over an iterable dataset


class Positions(Protocol):
    """Those that were saved."""

    def first(self) -> Position | None:
        """Any one."""

    def get(self, index: int) -> Position | None: ...


class Misfit(Exception):
    """Rows of (what, how it differs), and advice."""

    def __init__(self, rows: list[tuple[str, str]], advice: str = POSITION_ADVICE) -> None:
        self.rows, self.advice = rows, advice


def is_remote(obj: Any) -> bool:
    return callable(getattr(obj, "save_state", None)) and callable(getattr(obj, "restore_state", None))


def takes_turns(obj: Any) -> bool:
    """Like MaxText's `DataLoader`."""
    return hasattr(obj, "data_iterator_list") and hasattr(obj, "data_iterator_index")


def unwrapped(obj: Any) -> Any:
    return getattr(obj, "local_iterator", obj)


def finished(result: Any) -> None:
    """Wait for whatever a remote call has returned: a future, or JAX arrays."""
    if callable(getattr(result, "result", None)):
        result = result.result()
    if result is not None and "jax" in sys.modules:
        sys.modules["jax"].block_until_ready(result)


def loading_hosts(factor: float, given: Iterable[int] | None) -> list[int]:
    size = job.current().size
    if isinstance(factor, bool) or not isinstance(factor, int | float | np.number):
        raise TypeError(f"expansion_factor_real_data is a number; got {factor!r}.")
    # Not `//`, by which 11 // 1.1 is 9.
    count = int(size / factor + 1e-9) if factor > 1 else size
    hosts = list(range(count)) if given is None else [int(host) for host in given]
    if not count:
        raise ValueError(f"With expansion_factor_real_data={factor}, none of the {size} processes would load data.")
    if not hosts or len(set(hosts) & set(range(size))) != len(hosts) or (factor > 1 and len(hosts) != count):
        raise ValueError(f"loading_hosts lists {count} different processes out of 0 to {size - 1}; got {hosts}.")
    return hosts


class Host:
    def __init__(self, item: Any, hosts: Sequence[int] | None = None) -> None:
        ours = job.current()
        hosts = range(ours.size) if hosts is None else hosts
        self._owner = item if takes_turns(item) else None
        item = item.data_iterator_list if self._owner is not None else getattr(item, "data_iterator", item)
        self.remote = item if is_remote(item) else None
        self._iterators = (
            [] if self.remote else [unwrapped(each) for each in (item if isinstance(item, list) else [item])]
        )
        real = [hasattr(each, "get_state") and hasattr(each, "set_state") for each in self._iterators]
        self._hosts, self.kind = len(hosts), _kind(self._iterators[0]) if self._iterators else "stream"
        if self.remote is not None or self.kind != "stream":
            if len(self._iterators) > 1:
                raise Unsupported("is a list with an ElasticIterator, which needs none; pass it alone")
        elif ours.rank not in hosts:
            if any(real):
                raise Unsupported(
                    f"is a real iterator on process {ours.rank}, and those that load data are {list(hosts)}; "
                    "name them in loading_hosts="
                )
            self._iterators = []  # a placeholder
        elif not real or not all(real):
            odd = self._iterators[real.index(False)] if real else item
            advice = "pass iter(it)" if is_a(odd, "MapDataset", "IterDataset", "DataLoader") else "use a Grain iterator"
            raise Unsupported(f"is or holds a {type_name(odd)}, which has no get_state() and set_state(); {advice}")
        elif any(_kind(each) != "stream" for each in self._iterators):
            raise Unsupported("is a list with an ElasticIterator, which needs none; pass it alone")
        else:
            self._place = hosts.index(ours.rank)

    def capture(self) -> list[Position]:
        turn = None if self._owner is None else (int(self._owner.data_iterator_index), len(self._iterators))
        positions = []
        for iterator, index, count in self._streams():
            state = _plain(iterator.get_state())
            shards = _shards(iterator, state) if self.kind == "elastic shards" else None
            positions.append(Position(self.kind, index, count, state, _facts(iterator, state), turn, shards))
        return positions

    def keeps_bytes(self) -> bool:
        """Whether the states are bytes, as a `DataLoader`'s are."""
        return isinstance(self._iterators[0].get_state(), bytes)

    def plan(self, saved: Positions, *, whichever: bool = False) -> Callable[[], None]:
        """Check, and return what restores. With `whichever`, a lone iterator takes the first position as it is."""
        if not self._iterators:
            return lambda: None
        if (first := saved.first()) is None:
            raise Misfit([("", "no iterator's position was saved here")])
        if first.kind != self.kind:
            raise Misfit([("kind", f"saved {first.kind!r}, now {self.kind!r}")])
        streams = list(self._streams())
        if whichever and len(streams) == 1:
            streams = [(streams[0][0], first.index, first.count)]
        if first.count != streams[0][2]:
            if self.kind == "stream":
                raise self._miscount(first.count)
            return _reshard(*streams[0], [_require(saved, index, first.count) for index in range(first.count)])
        chosen = [(iterator, _require(saved, index, count)) for iterator, index, count in streams]
        for iterator, position in chosen:
            _compare(position.facts, _facts(iterator, iterator.get_state()))
        return partial(self._restore, chosen)

    def _streams(self) -> Iterator[tuple[Any, int, int]]:
        for number, iterator in enumerate(self._iterators):
            if self.kind == "stream":
                yield iterator, self._place + number * self._hosts, self._hosts * len(self._iterators)
            elif self.kind == "elastic":
                yield iterator, 0, 1
            else:
                yield iterator, iterator.shard_options.shard_index, iterator.shard_options.shard_count

    def _restore(self, chosen: list[tuple[Any, Position]]) -> None:
        for iterator, position in chosen:
            iterator.set_state(copy.deepcopy(position.state))
        if (owner := self._owner) is not None:
            # In a list of another length the turn means nothing. Each stream goes on from its own place regardless.
            turn, length = chosen[0][1].turn or (0, 0)
            owner.data_iterator_index = turn if length == len(chosen) else 0
            if hasattr(owner, "data_iterator"):
                owner.data_iterator = owner.data_iterator_list[owner.data_iterator_index]

    def _miscount(self, saved: int) -> Misfit:
        size, each = job.current().size, len(self._iterators)
        if saved >= size and saved % size == 0:
            advice = f"Give each process {f'a list of {saved // size} iterators' if saved > size else 'one iterator'}"
        elif saved < size:
            advice = f"Let {saved} processes load, with expansion_factor_real_data={size / saved:g}"
        else:
            advice = f"Run on a number of processes that divides {saved}"
        problem = f"saved {saved}, now {self._hosts * each}: {each} on each of {self._hosts} processes"
        return Misfit(
            [("iterators", problem)],
            f"Each saved iterator needs one over the same shard. {advice}; or use an ElasticIterator.",
        )


def _kind(iterator: Any) -> Kind:
    if not is_a(iterator, "DatasetIterator") or not hasattr(iterator, "shard_options"):
        return "stream"
    return "elastic" if is_a(iterator._ds, "MapDataset") else "elastic shards"


def _facts(iterator: Any, state: Any) -> dict[str, Any]:
    if is_a(iterator, "DatasetIterator"):
        return facts.of_pipeline(iterator)
    return facts.of_loader(state) if is_a(iterator, "DataLoaderIterator") else {}


def _compare(saved: dict[str, Any], now: dict[str, Any]) -> None:
    changed = [key for key, value in now.items() if None not in (value, saved.get(key)) and value != saved[key]]
    if changed:
        raise Misfit([(key, f"saved {saved[key]!r}, now {now[key]!r}") for key in changed])


def _require(saved: Positions, index: int, count: int) -> Position:
    if (position := saved.get(index)) is None:
        advice = "Save on every process that loads data, in one collective save."
        raise Misfit([("", f"the position of iterator {index} of {count} was not saved")], advice)
    return position


def _plain(state: Any) -> Any:
    """A copy in plain values."""
    if isinstance(state, dict):
        return {_plain(key): _plain(value) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return (list if isinstance(state, list) else tuple)(map(_plain, state))
    state = state.item() if isinstance(state, np.generic) else state
    try:
        values.encode(state)
    except values.NotPlain:
        raise Unsupported(f"has a {type_name(state)} in its get_state(); Grain's states are plain values") from None
    return state


def _shards(iterator: Any, state: Any) -> Any:
    """None if a later stage keeps a state of its own, such as a buffer, that the files' states would lose."""
    files = iterator.base_iterator._sliceable_iterator
    return _plain(iterator.get_shard_states()) if _plain(files.get_state()) == state else None


def _reshard(iterator: Any, index: int, count: int, saved: list[Position]) -> Callable[[], None]:
    counts = ("shard_count", f"saved {len(saved)}, now {count}")
    if any(position.shards is None for position in saved):
        advice = "A stage after the interleave holds elements that another split would lose. Keep the shard count."
        raise Misfit([counts], advice)
    # Each shard shows the facts of its own files alone.
    for key, fact in facts.of_pipeline(iterator).items():
        known = {value for position in saved for value in position.facts.get(key) or ()}
        if known and not key.startswith(("slice_", "file_")) and not known.issuperset(fact or ()):
            raise Misfit([(key, f"saved {sorted(known)}, now {fact}")])
    ours = {key: state for position in saved for key, state in position.shards.items() if key % count == index}
    if ours.keys() != (now := iterator.get_shard_states()).keys():
        advice = "Only an InterleaveIterDataset over the same files can be split anew. Keep the shard count."
        raise Misfit([counts, ("files", f"saved {sorted(ours)} for this shard, now {sorted(now)}")], advice)
    return partial(iterator.set_shard_states, copy.deepcopy(ours))
