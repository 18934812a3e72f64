"""Restoring pipeline stages, split as they were saved or another way. `_engine/stages.py` says what counts as one."""

from midrun._distributed.collective import Meeting
from midrun._errors import StateMismatch, table
from midrun._io import tree
from midrun._io.formats.native.source import Reader
from midrun._state import nodes
from midrun._state.nodes import Group, Node
from midrun._state.report import Report


def fit(reader: Reader, target: Node, report: Report, size: int) -> None:
    """Before matching. A stage gets the layers that it asks for, and leaves the others."""
    stages = reader.stages
    if reader.processes == 1 or reader.process_was_chosen:
        return
    if size > 1:
        report.is_of_a_stage = stages.has
    if not stages.added and not stages.lacks_layers():
        return
    found = dict(nodes.every(target))
    if reader.processes == size and _asks_for_more(reader, found):
        stages.merge(found.__contains__)
    elif size == 1 and not stages.added & found.keys():  # the first stage by itself
        report.is_of_a_stage = stages.added.__contains__


def _asks_for_more(reader: Reader, found: dict[str, Node]) -> bool:
    """So that a resume on the same split reads no other process's index."""
    for name in reader.per_process:
        if (node := found.get(name)) is not None:
            saved = tree.find(reader.tree, name)
            if saved is None or (isinstance(node, Group) and node.children.keys() - getattr(saved, "items", {}).keys()):
                return True
    return False


def check_all_taken(meeting: Meeting, reader: Reader, report: Report) -> bool:
    """After matching, in a resume: no leaf may be left by every stage. Returns whether the split is another."""

    def taken() -> list[str]:
        return sorted({name for name, _ in tree.leaves(reader.tree)} & left - report.left_to_others)

    def judge(lists: list[list[str]]) -> None:
        if lost := left.difference(*lists):
            rows = table([(name, "is in no process's state") for name in sorted(lost)], most=10)
            raise StateMismatch(
                f"{reader.folder} does not fit the given state; nothing was changed.\n{rows}\n"
                "Give each layer to some stage, or pass allow_unused= to leave a saved leaf out."
            )

    def gather(reports: list[tuple[set[str], bool]]) -> tuple[set[str], bool]:
        return set[str]().union(*(each for each, _ in reports)), any(gained for _, gained in reports)

    if reader.processes == 1:
        return False
    kind = tuple[set[str], bool]
    left, gained = meeting.ask(lambda: (report.left_to_others, bool(reader.stages.added)), gather, (kind, kind))
    if left:
        meeting.ask(taken, judge, (list[str], None))
    return gained or bool(left)
