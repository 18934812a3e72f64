"""A whole state, to a snapshot and back from a checkpoint."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from midrun._distributed.collective import Meeting
from midrun._errors import Damaged, explained, warn
from midrun._io import names, tree
from midrun._io.formats.native import checksums
from midrun._io.formats.native.source import Reader
from midrun._io.snapshot import Snapshot
from midrun._io.tree import Saved
from midrun._state import adapters, nodes, numpy_arrays, pipeline, recreate, world_size
from midrun._state.fill import Fills
from midrun._state.flatten import flatten
from midrun._state.match import Matcher
from midrun._state.nodes import Build, Node
from midrun._state.report import Report
from midrun._state.surgery import Surgery
from midrun._state.tracking.resumption import Resumption

# What midrun adds to a state, from that state's nodes and its snapshot.
Own = Callable[[Node, Snapshot], Node]


@dataclass
class Matching:
    """The keywords that `load` and `resume` share."""

    allow_missing: str | Iterable[str] = ()
    allow_unused: str | Iterable[str] = ()
    cast: bool = False
    device: Any = None
    surgery: Surgery = field(default_factory=Surgery)

    def __post_init__(self) -> None:
        self.allow_missing = names.patterns(self.allow_missing, "allow_missing")
        self.allow_unused = names.patterns(self.allow_unused, "allow_unused")
        if not isinstance(self.cast, bool):
            raise TypeError(f"cast is True or False; got {self.cast!r}.")


class Place(NamedTuple):
    """Where the loading process stands in its job."""

    rank: int
    size: int


@contextmanager
def collector_paused() -> Iterator[None]:
    """Our many short-lived objects would set off a full collection, which with torch loaded takes 0.1 s."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def capture(state: Any, own: Own | None = None, *, alone: bool, step: int | None = None) -> Snapshot:
    root = adapters.walker().walk(state, "saved")
    return flatten(root, own and partial(own, root), alone=alone, step=step)


def generator_digests(state: Any) -> dict[str, str]:
    """For each random generator in the state, and each global one."""
    walker, everywhere = adapters.walker(), adapters.get_generators().items()
    found = [*nodes.generators(walker.walk(state, "restored"))]
    found += [(f"{names.OWN}/random/{name}", walker.walk(value, "saved")) for name, value in everywhere]
    digests = {}
    for name, node in found:
        snapshot = flatten(node, None, alone=True)
        leaves = [snapshot.checksums(leaf) if type(leaf) is int else leaf for _, leaf in tree.leaves(snapshot.tree)]
        digests[name] = checksums.digest(repr(leaves).encode())
    return digests


def rehearse(state: Any) -> Node:
    """Raise now for what a save would refuse."""
    root = adapters.walker().walk(state, "saved")
    _warn_of_copies(state)
    return root


def _warn_of_copies(state: Any) -> None:
    for key, entry in state.items() if isinstance(state, dict) else ():
        if type(entry) is dict and entry.keys() == {"state", "param_groups"}:
            warn(
                f"{key} looks like optimizer.state_dict(), a copy that does not follow the optimizer or restore it. "
                "Put the optimizer itself in the state."
            )


def read_tree(reader: Reader, saved: Saved, name: str = "", place: Place | None = None) -> Any:
    """A saved tree with no target: arrays as NumPy, records as dicts."""
    with explained(f"read {reader.folder}"):
        report = Report(str(reader.folder), (), ())
        if place is not None and place.size != reader.processes:
            world_size.regroup(reader, None, report, *place, every_entry=True)
            report.check(tree.leaves(saved))
        fills = Fills(reader, report, cast=False)
        build = Matcher(reader, report, fills, numpy_arrays.blank, recreate.UNTARGETED).as_saved(
            saved, name, records=True
        )
        fills.prepare(None, verify_first=False)
        fills.read()
        fills.close()
        return build()


def restore(
    reader: Reader,
    into: Any,
    matching: Matching,
    place: Place | None,
    resuming: Meeting | None = None,
    tracking: Resumption | None = None,
) -> Any:
    """Check everything, then read everything, and only then run the owners' own code.

    When resuming, no process takes the next of these steps unless all have passed the one before. With no
    `place`, per-process leaves are taken as the reader shows them.
    """
    report = Report(str(reader.folder), matching.allow_missing, matching.allow_unused)
    fills, notes = Fills(reader, report, matching.cast), list[str]()
    meeting, every_entry = resuming or Meeting(""), resuming is not None

    size, targets = 1 if place is None else place.size, list[Node]()

    def check() -> Build:
        targets.append(target := adapters.walker().walk(into, "restored"))
        _warn_of_copies(into)
        with explained(f"read {reader.folder}", "Nothing was changed."):
            fills.shardings = tracking.shardings(target) if tracking and matching.device is None else {}
            pipeline.fit(reader, target, report, size)
            outcome = matching.surgery.apply(reader)
            report.allow(outcome.may_miss)
            if place is not None and place.size != reader.processes:
                notes.extend(world_size.regroup(reader, target, report, *place, every_entry=every_entry))
            changes = tracking.changes(target) if tracking else None
            matcher = Matcher(reader, report, fills, adapters.blank, adapters.families(), changes)
            build = matcher.root(target, reader.tree, outcome.asked, every_entry=every_entry)
            if tracking:
                tracking.plan(target, matcher)
            if not report.clean:
                reader.require_whole()  # the likely cause
            report.check(nodes.leaves(target))
            fills.check_values()
            report.check(nodes.leaves(target))
            # A fallback overwrites all that a damaged step wrote, except the leaves that it is allowed to lack.
            fills.prepare(
                matching.device,
                verify_first=every_entry and bool(matching.allow_missing or not matching.surgery.is_empty),
            )
        return build

    def read() -> None:
        with explained(f"read {reader.folder}", "The target is partly restored." if fills.changes_target() else ""):
            fills.read()

    def finish() -> Any:
        if resuming:
            adapters.make_room(fills.replaced(targets.pop()))
        fills.close()
        restored = build()
        if tracking:
            tracking.finish()
        return restored

    build = meeting.together(check)
    is_split_anew = resuming is not None and pipeline.check_all_taken(meeting, reader, report)
    if tracking:
        meeting.together(partial(tracking.prepare, is_split_anew=is_split_anew))
    try:
        meeting.together(read)
    except Damaged as damage:
        raise Damaged(damage.finding, fills.changes_target()) from None
    restored = meeting.together(finish)
    if place is not None:
        world_size.announce(reader, place.size, notes)
    return restored
