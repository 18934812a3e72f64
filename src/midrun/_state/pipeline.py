"""Restoring pipeline stages, split as they were saved or another way. `stages.py` says what counts as one."""

from midrun._distributed.collective import Collective
from midrun._errors import StateMismatch, table
from midrun._io import tree
from midrun._io.source import Source
from midrun._state import nodes
from midrun._state.nodes import Group, Node
from midrun._state.report import Mismatches
from midrun._state.stages import Stages


def fit(source: Source, target: Node, report: Mismatches, world_size: int) -> Source:
    """Before matching. A stage gets the layers that it asks for, and leaves the others."""
    if source.world_size == 1 or source.rank_was_chosen:
        return source
    stages = Stages(source)
    if world_size > 1:
        report.is_of_a_stage = stages.has
    if not source.merged and not stages.lacks_layers():
        return source
    found = dict(nodes.every(target))
    if source.world_size == world_size and _asks_for_more(source, found):
        return stages.merge(found.__contains__)
    if world_size == 1 and not source.merged & found.keys():  # the first stage by itself
        report.is_of_a_stage = source.merged.__contains__
    return source


def _asks_for_more(source: Source, found: dict[str, Node]) -> bool:
    """So that a resume on the same split reads no other process's index."""
    for name in source.per_rank:
        if (node := found.get(name)) is not None:
            saved = tree.find(source.tree, name)
            if saved is None or (isinstance(node, Group) and node.children.keys() - getattr(saved, "items", {}).keys()):
                return True
    return False


def check_all_taken(collective: Collective, source: Source, report: Mismatches) -> bool:
    """After matching, in a resume: no leaf may be left by every stage. Returns whether the split is another."""

    def taken() -> list[str]:
        return sorted({name for name, _ in tree.leaves(source.tree)} & left - report.left_to_others)

    def judge(lists: list[list[str]]) -> None:
        if lost := left.difference(*lists):
            rows = table([(name, "is in no process's state") for name in sorted(lost)], most=10)
            raise StateMismatch(
                f"{source.folder} does not fit the given state; nothing was changed.\n{rows}\n"
                "Give each layer to some stage, or pass allow_unused= to leave a saved leaf out."
            )

    def gather(reports: list[tuple[set[str], bool]]) -> tuple[set[str], bool]:
        return set[str]().union(*(each for each, _ in reports)), any(gained for _, gained in reports)

    if source.world_size == 1:
        return False
    kind = tuple[set[str], bool]
    left, gained = collective.gather_broadcast(
        lambda: (report.left_to_others, bool(source.merged)), gather, (kind, kind)
    )
    if left:
        collective.gather_broadcast(taken, judge, (list[str], None))
    return gained or bool(left)
