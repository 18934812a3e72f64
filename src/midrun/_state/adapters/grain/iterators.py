"""One host's Grain iterators: taking their positions, and checking and restoring saved ones.

An ordinary iterator reads one fixed shard of the data, and its position has the kind "stream". With `L` iterators on
each of `H` hosts that load data, iterator `i` of the `h`-th such host is number `h + i * H` of `H * L`. A restart may
spread the iterators over the hosts differently, but needs the same number of them. An `ElasticIterator` has no such
limit, since it splits the data again by itself.

Where the positions are stored is up to the caller: `node.py` puts them in a midrun checkpoint, and the MaxText
integration in files.
"""

import copy
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from midrun._distributed import job
from midrun._io import values
from midrun._state.adapters.grain import compat
from midrun._state.adapters.grain.compat import is_grain
from midrun._state.adapters.grain.position import IncompatiblePosition, IteratorKind, Position, SavedPositions
from midrun._state.walk import Unsupported, type_name


def is_remote(obj: Any) -> bool:
    """Whether it wraps an iterator that runs elsewhere, and stores its position by itself."""
    return callable(getattr(obj, "save_state", None)) and callable(getattr(obj, "restore_state", None))


def is_round_robin(obj: Any) -> bool:
    """Whether it takes batches from a list of iterators in turn, as MaxText's `DataLoader` does."""
    return hasattr(obj, "data_iterator_list") and hasattr(obj, "data_iterator_index")


def unwrapped(obj: Any) -> Any:
    return getattr(obj, "local_iterator", obj)


def wait_for_remote(result: Any) -> None:
    """Wait for whatever a remote call has returned: a future, or JAX arrays."""
    if callable(getattr(result, "result", None)):
        result = result.result()
    if result is not None and "jax" in sys.modules:
        sys.modules["jax"].block_until_ready(result)


def loading_hosts(factor: float, given: Iterable[int] | None) -> list[int]:
    """The ranks that load data, in the order of their shards: one in `factor`, and by default the first ones."""
    size = job.current().size
    if isinstance(factor, bool) or not isinstance(factor, int | float | np.number):
        raise TypeError(f"expansion_factor_real_data is a number; got {factor!r}.")
    # Not `//`: in floating point, 11 // 1.1 is 9.
    count = int(size / factor + 1e-9) if factor > 1 else size
    hosts = list(range(count)) if given is None else [int(host) for host in given]
    if not count:
        raise ValueError(f"With expansion_factor_real_data={factor}, none of the {size} processes would load data.")
    if not hosts or len(set(hosts) & set(range(size))) != len(hosts) or (factor > 1 and len(hosts) != count):
        raise ValueError(f"loading_hosts lists {count} different processes out of 0 to {size - 1}; got {hosts}.")
    return hosts


class HostIterators:
    """An iterator, a list of them, or a wrapper of either, in one form. `hosts` are the ranks that load data.

    If it is a remote wrapper, `remote` is set, and there are no positions here.
    """

    def __init__(self, item: Any, hosts: Sequence[int] | None = None) -> None:
        this = job.current()
        hosts = range(this.size) if hosts is None else hosts
        self._round_robin = item if is_round_robin(item) else None
        item = item.data_iterator_list if self._round_robin is not None else getattr(item, "data_iterator", item)
        self.remote = item if is_remote(item) else None
        self._iterators = (
            [] if self.remote else [unwrapped(each) for each in (item if isinstance(item, list) else [item])]
        )
        is_iterator = [hasattr(each, "get_state") and hasattr(each, "set_state") for each in self._iterators]
        self._host_count = len(hosts)
        self.kind: IteratorKind = _kind(self._iterators[0]) if self._iterators else "stream"
        if self.remote is not None or self.kind != "stream":
            if len(self._iterators) > 1:
                raise Unsupported("is a list with an ElasticIterator, which needs none; pass it alone")
        elif this.rank not in hosts:
            if any(is_iterator):
                raise Unsupported(
                    f"is a real iterator on process {this.rank}, and those that load data are {list(hosts)}; "
                    "name them in loading_hosts="
                )
            self._iterators = []  # this host loads nothing, and was given a placeholder
        elif not is_iterator or not all(is_iterator):
            culprit = self._iterators[is_iterator.index(False)] if is_iterator else item
            advice = (
                "pass iter(it)"
                if is_grain(culprit, "MapDataset", "IterDataset", "DataLoader")
                else "use a Grain iterator"
            )
            raise Unsupported(f"is or holds a {type_name(culprit)}, which has no get_state() and set_state(); {advice}")
        elif any(_kind(each) != "stream" for each in self._iterators):
            raise Unsupported("is a list with an ElasticIterator, which needs none; pass it alone")
        else:
            self._host_index = hosts.index(this.rank)

    def positions(self) -> list[Position]:
        turn = None if self._round_robin is None else (int(self._round_robin.data_iterator_index), len(self._iterators))
        positions = []
        for iterator, index, count in self._numbered():
            state = _plain(iterator.get_state())
            shards = _file_states(iterator, state) if self.kind == "elastic shards" else None
            positions.append(Position(self.kind, index, count, state, _invariants(iterator, state), turn, shards))
        return positions

    def has_bytes_state(self) -> bool:
        """Whether the iterators' states are bytes, as a `DataLoader`'s are."""
        return isinstance(self._iterators[0].get_state(), bytes)

    def plan_restore(self, saved: SavedPositions, *, any_index: bool = False) -> Callable[[], None]:
        """Check that the saved positions fit, and return a function that restores them. Changes nothing.

        With `any_index`, a single iterator takes the first saved position, whichever shard that was for.
        """
        if not self._iterators:
            return lambda: None
        if (first := saved.first()) is None:
            raise IncompatiblePosition([("", "no iterator's position was saved here")])
        if first.kind != self.kind:
            raise IncompatiblePosition([("kind", f"saved {first.kind!r}, now {self.kind!r}")])
        numbered = list(self._numbered())
        if any_index and len(numbered) == 1:
            numbered = [(numbered[0][0], first.index, first.count)]
        if first.count != numbered[0][2]:
            if self.kind == "stream":
                raise self._count_mismatch(first.count)
            return _reshard(*numbered[0], [_require(saved, index, first.count) for index in range(first.count)])
        chosen = [(iterator, _require(saved, index, count)) for iterator, index, count in numbered]
        for iterator, position in chosen:
            _compare(position.facts, _invariants(iterator, iterator.get_state()))
        return partial(self._restore, chosen)

    def _numbered(self) -> Iterator[tuple[Any, int, int]]:
        """Yield each iterator, with its index among those of all hosts, and their count."""
        for number, iterator in enumerate(self._iterators):
            if self.kind == "stream":
                yield iterator, self._host_index + number * self._host_count, self._host_count * len(self._iterators)
            elif self.kind == "elastic":
                yield iterator, 0, 1
            else:
                yield iterator, iterator.shard_options.shard_index, iterator.shard_options.shard_count

    def _restore(self, chosen: list[tuple[Any, Position]]) -> None:
        for iterator, position in chosen:
            iterator.set_state(copy.deepcopy(position.state))
        if (round_robin := self._round_robin) is not None:
            # If the list has another length now, start at its first iterator. Each has its own position either way.
            turn, length = chosen[0][1].turn or (0, 0)
            round_robin.data_iterator_index = turn if length == len(chosen) else 0
            if hasattr(round_robin, "data_iterator"):
                round_robin.data_iterator = round_robin.data_iterator_list[round_robin.data_iterator_index]

    def _count_mismatch(self, saved: int) -> IncompatiblePosition:
        size, each = job.current().size, len(self._iterators)
        if saved >= size and saved % size == 0:
            advice = f"Give each process {f'a list of {saved // size} iterators' if saved > size else 'one iterator'}"
        elif saved < size:
            advice = f"Let {saved} processes load, with expansion_factor_real_data={size / saved:g}"
        else:
            advice = f"Run on a number of processes that divides {saved}"
        problem = f"saved {saved}, now {self._host_count * each}: {each} on each of {self._host_count} processes"
        return IncompatiblePosition(
            [("iterators", problem)],
            f"Each saved iterator needs one over the same shard. {advice}; or use an ElasticIterator.",
        )


def _kind(iterator: Any) -> IteratorKind:
    if not is_grain(iterator, "DatasetIterator") or not hasattr(iterator, "shard_options"):
        return "stream"
    return "elastic" if compat.is_over_map_dataset(iterator) else "elastic shards"


def _invariants(iterator: Any, state: Any) -> dict[str, Any]:
    if is_grain(iterator, "DatasetIterator"):
        return compat.pipeline_invariants(iterator)
    return _loader_invariants(state) if is_grain(iterator, "DataLoaderIterator") else {}


def _compare(saved: dict[str, Any], now: dict[str, Any]) -> None:
    changed = [key for key, value in now.items() if None not in (value, saved.get(key)) and value != saved[key]]
    if changed:
        raise IncompatiblePosition([(key, f"saved {saved[key]!r}, now {now[key]!r}") for key in changed])


def _require(saved: SavedPositions, index: int, count: int) -> Position:
    if (position := saved.get(index)) is None:
        advice = "Save on every process that loads data, in one collective save."
        raise IncompatiblePosition([("", f"the position of iterator {index} of {count} was not saved")], advice)
    return position


def _plain(state: Any) -> Any:
    """A copy of an iterator's state, in plain Python values."""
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


def _file_states(iterator: Any, state: Any) -> Any:
    """The state of each file that an elastic iterator reads.

    None if a later stage keeps state of its own, such as a shuffle buffer, which those would leave out.
    """
    files = compat.file_stage(iterator)
    return _plain(iterator.get_shard_states()) if _plain(files.get_state()) == state else None


def _reshard(iterator: Any, index: int, count: int, saved: list[Position]) -> Callable[[], None]:
    """Plan the restore of an elastic iterator on another number of shards, by handing out the files' states."""
    counts = ("shard_count", f"saved {len(saved)}, now {count}")
    if any(position.shards is None for position in saved):
        advice = "A stage after the interleave holds elements that another split would lose. Keep the shard count."
        raise IncompatiblePosition([counts], advice)
    # A shard's invariants cover only its own files, so compare with those of all saved shards together.
    for key, invariant in compat.pipeline_invariants(iterator).items():
        known = {value for position in saved for value in position.facts.get(key) or ()}
        if known and not key.startswith(("slice_", "file_")) and not known.issuperset(invariant or ()):
            raise IncompatiblePosition([(key, f"saved {sorted(known)}, now {invariant}")])
    ours = {key: state for position in saved for key, state in position.shards.items() if key % count == index}
    if ours.keys() != (now := iterator.get_shard_states()).keys():
        advice = "Only an InterleaveIterDataset over the same files can be split anew. Keep the shard count."
        raise IncompatiblePosition(
            [counts, ("files", f"saved {sorted(ours)} for this shard, now {sorted(now)}")], advice
        )
    return partial(iterator.set_shard_states, copy.deepcopy(ours))


def _loader_invariants(state: bytes) -> dict[str, Any]:
    """A `DataLoader` lists its own invariants in its state."""
    fields = json.loads(state)
    invariants = {key: fields.get(key) for key in ("worker_count", "sampler", "data_source")}
    for key, text in invariants.items():
        if re.search(r" at 0x[0-9a-f]+>", str(text)):
            raise Unsupported(
                f"has a {key} whose repr, {text}, changes at each start, so Grain would refuse the position; "
                "give its class a __repr__"
            )
    return invariants
