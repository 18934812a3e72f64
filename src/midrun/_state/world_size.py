"""What becomes of per-rank leaves when the world size has changed."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import xxhash

from midrun._errors import warn
from midrun._io import names, tree
from midrun._io.source import Source
from midrun._io.tree import Saved
from midrun._state.nodes import Group, Node, PerRankLeaf, Stateful
from midrun._state.report import Mismatches


class RankInfo(NamedTuple):
    """Of the process that loads."""

    rank: int
    world_size: int


def adapt(
    source: Source, target: Node | None, report: Mismatches, ranks: RankInfo, *, every_entry: bool
) -> tuple[Source, list[str]]:
    """Let the target's nodes apply their rules to the saved tree, which is rank 0's, and report the other leaves.

    Returns the source without the leaves that may be left out, and what to tell the user if the load goes ahead.
    """
    rank, size = ranks
    outcomes: dict[str, list[str]] = defaultdict(list)
    for name in source.per_rank:
        segments = name.split("/") if name else []
        if segments[:1] == [names.INTERNAL]:
            continue
        top_level = not every_entry and isinstance(target, Group) and isinstance(target.obj, Mapping)
        if top_level and segments and target.children and segments[0] not in target.children:  # type: ignore[union-attr]
            continue
        present = tree.descend(source.tree, name) is not None
        if present and (outcome := _apply(source, target, segments, rank, size)) is not None:
            outcomes[outcome].append(name)
        elif segments and (report.may_miss(name) or report.may_skip(name)):
            source = source.replace(tree=tree.put(source.tree, name, None))
        else:
            report.add(
                name,
                f"differs among the {source.world_size} processes that saved it, and now there are {size}",
                "Keep such a value equal on all processes; or name it in allow_missing= to leave the target's as it "
                "is; or take one process's with midrun.load(..., process=0).",
            )
    return source, [f"{_some(listed)} {outcome}" for outcome, listed in outcomes.items() if outcome]


def announce(source: Source, size: int, notes: list[str]) -> None:
    if notes:
        warn(f"{source.folder} was saved by {source.world_size} processes, and there are {size}: {'; '.join(notes)}.")


def seed(source: Source, saved: Saved, name: str, rank: int, size: int) -> int:
    """A 63-bit seed that follows from a saved RNG, and is another on each rank. How it is derived is format."""
    leaves = [
        source.checksum(leaf, None) if type(leaf) is int and leaf not in source.lazy else leaf
        for _, leaf in tree.leaves(saved)
    ]
    return xxhash.xxh3_64_intdigest(repr((leaves, name, rank, size)).encode()) >> 1


def _apply(source: Source, node: Node | None, segments: list[str], rank: int, size: int) -> str | None:
    """The outermost rule on the way to the leaf."""
    depth = 0
    while node is not None:
        at = segments[:depth]

        def derive(at: list[str] = at) -> int:
            saved = tree.descend(source.tree, "/".join(at))
            assert saved is not None
            return seed(source, saved, "/".join(at), rank, size)

        if (outcome := node.on_world_size_change(PerRankLeaf(segments[depth:], derive))) is not None:
            return outcome
        if isinstance(node, Stateful):
            node = node.inner
        else:
            node = node.children.get(segments[depth]) if isinstance(node, Group) and depth < len(segments) else None
            depth += 1
    return None


def _some(listed: list[str]) -> str:
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "") + ":"
