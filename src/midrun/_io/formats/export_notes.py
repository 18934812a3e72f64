"""What a save records about a model so that it can be exported later, without the model or its library.

Keras and PEFT name the arrays in their files by rules that only the live model can answer. So its adapter asks the
library at the save, and leaves the answer as a *note* on the model's branch of the saved tree. A note is no leaf, and
a restore never sees it: it is JSON text in the branch's `notes`. It refers to leaves by their names below that branch.
"""

from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

import msgspec
from msgspec import Struct, structs

from midrun._errors import UnsupportedState
from midrun._io import names
from midrun._io.source import Source
from midrun._io.tree import Branch, Saved


class Note(Struct, omit_defaults=True):
    key: ClassVar[str]

    def encoded(self) -> dict[str, str]:
        """For the `notes` of the model's node."""
        return {self.key: msgspec.json.encode(self).decode()}


class KerasNote(Note):
    key = "keras"

    version: str  # of Keras
    groups: dict[str, dict[str, str]] = {}  # by the path of each layer or optimizer in the file: its leaves, by key
    problem: str = ""  # why the model cannot be exported


class PeftAdapter(Struct, omit_defaults=True):
    name: str
    config: dict[str, Any] = {}  # its adapter_config.json
    leaves: dict[str, str] = {}  # by their keys in its file
    problem: str = ""  # why it cannot be exported


class PeftNote(Note):
    key = "peft"

    models: dict[str, list[PeftAdapter]]  # by the prefix of each PEFT model's keys within the module


N = TypeVar("N", bound=Note)


def find(source: Source, kind: type[N], what: str) -> tuple[Branch, N] | None:
    """The one model that has such a note, if there is any."""
    found = dict(_noted(source.tree, "", kind.key))
    if len(found) > 1:
        raise UnsupportedState(
            f"{source.folder} holds {len(found)} {what}s; nothing was written. Select one of "
            f"{', '.join(map(repr, found))}."
        )
    for branch in found.values():
        try:
            return branch, msgspec.json.decode(branch.notes[kind.key], type=kind)
        except (msgspec.DecodeError, TypeError):
            raise source.damaged(f"its note on the {what} is malformed") from None
    return None


def carry(old: Saved | None, new: Saved) -> Saved:
    """`new`, which is a selection from `old`, with the notes that its branches had there."""
    if type(old) is not Branch or type(new) is not Branch:
        return new
    items = {segment: carry(old.items.get(segment), child) for segment, child in new.items.items()}
    return structs.replace(new, items=items, notes=old.notes)


def _noted(node: Saved, name: str, key: str) -> Iterator[tuple[str, Branch]]:
    if type(node) is Branch and key in node.notes:
        yield name, node
    elif type(node) is Branch:
        for segment, child in node.items.items():
            yield from _noted(child, names.join(name, segment), key)
