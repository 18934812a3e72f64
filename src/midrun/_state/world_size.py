"""What becomes of per-process leaves when the number of processes has changed."""

from collections import defaultdict
from collections.abc import Mapping

import xxhash

from midrun._errors import warn
from midrun._io import names, tree
from midrun._io.formats.native.source import Reader
from midrun._io.tree import Branch, Saved
from midrun._state.nodes import Group, Node, Owner, Regrouping
from midrun._state.report import Report


def regroup(
    reader: Reader, target: Node | None, report: Report, rank: int, size: int, *, every_entry: bool
) -> list[str]:
    """Let the target's nodes apply their rules to the reader's tree, which is process 0's; note the rest.

    Returns what the user should be told if the load goes ahead.
    """
    outcomes: dict[str, list[str]] = defaultdict(list)
    for name in reader.per_process:
        segments = name.split("/") if name else []
        if segments[:1] == [names.OWN]:
            continue
        top_level = not every_entry and isinstance(target, Group) and isinstance(target.obj, Mapping)
        if top_level and segments and target.children and segments[0] not in target.children:  # type: ignore[union-attr]
            continue
        present = find(reader.tree, segments) is not None
        if present and (outcome := _apply(reader, target, segments, rank, size)) is not None:
            outcomes[outcome].append(name)
        elif segments and (report.may_miss(name) or report.may_skip(name)):
            parent = find(reader.tree, segments[:-1])
            assert type(parent) is Branch
            parent.items.pop(segments[-1], None)
        else:
            report.add(
                name,
                f"differs among the {reader.processes} processes that saved it, and now there are {size}",
                "Keep such a value equal on all processes; or name it in allow_missing= to leave the target's as it "
                "is; or take one process's with midrun.load(..., process=0).",
            )
    return [f"{_some(listed)} {outcome}" for outcome, listed in outcomes.items() if outcome]


def announce(reader: Reader, size: int, notes: list[str]) -> None:
    if notes:
        warn(f"{reader.folder} was saved by {reader.processes} processes, and there are {size}: {'; '.join(notes)}.")


def seed(reader: Reader, saved: Saved, name: str, rank: int, size: int) -> int:
    """A 63-bit seed that follows from a saved generator, and is another in each process."""
    leaves = [
        reader.checksum(leaf, None) if type(leaf) is int and leaf not in reader.indirect else leaf
        for _, leaf in tree.leaves(saved)
    ]
    return xxhash.xxh3_64_intdigest(repr((leaves, name, rank, size)).encode()) >> 1


def find(saved: Saved | None, segments: list[str]) -> Saved | None:
    for segment in segments:
        saved = saved.items.get(segment) if type(saved) is Branch else None
    return saved


def _apply(reader: Reader, node: Node | None, segments: list[str], rank: int, size: int) -> str | None:
    """The outermost rule on the way to the leaf."""
    depth = 0
    while node is not None:
        at = segments[:depth]

        def derive(at: list[str] = at) -> int:
            saved = find(reader.tree, at)
            assert saved is not None
            return seed(reader, saved, "/".join(at), rank, size)

        if (outcome := node.regroup(Regrouping(segments[depth:], derive))) is not None:
            return outcome
        if isinstance(node, Owner):
            node = node.inner
        else:
            node = node.children.get(segments[depth]) if isinstance(node, Group) and depth < len(segments) else None
            depth += 1
    return None


def _some(listed: list[str]) -> str:
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "") + ":"
