"""Restoring pipeline stages, split as they were saved or another way. `_engine/stages.py` says what a part is."""

from functools import partial

from midrun._cluster.meeting import Meeting
from midrun._engine import stages
from midrun._engine.reader import Reader
from midrun._errors import StateMismatch, table
from midrun._format import tree
from midrun._tree import nodes
from midrun._tree.nodes import Group, Node
from midrun._tree.report import Report


def fit(reader: Reader, target: Node, report: Report, size: int) -> None:
    """Before matching. A stage gets the parts that it asks for, and leaves the others."""
    if reader.processes == 1 or reader.process_was_chosen or not (reader.parts or reader.per_process):
        return
    if reader.processes == size and not stages.may_have_parts(reader):
        report.is_part = partial(stages.is_part, reader)
        return
    found = dict(nodes.every(target))
    if reader.processes == size and _asks_for_more(reader, found):
        optimizers = tuple(f"{name}/" for name, node in found.items() if isinstance(node, Group) and node.is_optimizer)
        stages.merge(reader, lambda name: name in found or name.startswith(optimizers))
    if size > 1:
        report.is_part = partial(stages.is_part, reader)
    elif not reader.grafted & found.keys():  # the first stage by itself
        report.is_part = lambda name: any(f"{name}/".startswith(f"{each}/") for each in reader.grafted)


def _asks_for_more(reader: Reader, found: dict[str, Node]) -> bool:
    for name in reader.per_process:
        if (node := found.get(name)) is not None:
            saved = tree.find(reader.tree, name)
            if saved is None or (
                isinstance(node, Group) and node.children.keys() - getattr(saved, "items", node.children).keys()
            ):
                return True
    return False


def check_all_taken(meeting: Meeting, reader: Reader, report: Report) -> None:
    """After matching, in a resume: no part may be left by every stage."""

    def taken() -> list[str]:
        return sorted({name for name, _ in tree.leaves(reader.tree)} & left - report.left_to_others)

    def judge(lists: list[list[str]]) -> None:
        if lost := left.difference(*lists):
            rows = table([(name, "is in no process's state") for name in sorted(lost)], most=10)
            raise StateMismatch(
                f"{reader.folder} does not fit the given state; nothing was changed.\n{rows}\n"
                "Give each layer to some stage, or pass allow_unused= to leave a saved leaf out."
            )

    if reader.processes > 1:
        left = meeting.ask(lambda: report.left_to_others, lambda sets: set[str]().union(*sets), (set[str], set[str]))
        if left:
            meeting.ask(taken, judge, (list[str], None))
