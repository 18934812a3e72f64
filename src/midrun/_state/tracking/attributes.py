"""State that no `state_dict` holds: a counter in a module, a layer that was unfrozen, a helper object's running mean.

What has changed since `resume` is saved if it is mere data, and put back by the next `resume`. Of anything else the
user is told, once. Under `@midrun/attributes` a checkpoint has `values`, for numbers and strings; `replaced`, for
attributes that were given any other value; `contents`, for arrays, containers and generators that changed in place;
and `removed`.
"""

import operator
import re
from collections.abc import Callable
from typing import Any

from midrun._errors import table, warn
from midrun._introspect.contents import overwrite
from midrun._introspect.digests import deep_digest
from midrun._introspect.kinds import SCALARS, Kind, is_a, kind_of
from midrun._introspect.walk import assign, members, remove
from midrun._io import names, values
from midrun._state import adapters, nodes
from midrun._state.nodes import Group, Node, Plain, Stateful, StepListener
from midrun._state.tracking import libraries, modes
from midrun._state.tracking.covered import Covered
from midrun._state.tracking.tracked import Findings, Tracked
from midrun._state.tracking.watch import ABSENT, Difference, shown_name
from midrun._state.tracking.weights import Weights


class AttributeTracker:
    """Of a whole state, as they are when this is made.

    Args:
        restored: the state has been restored since `root` was made.
        modules: False leaves out torch's modules and datasets, which are large and seldom change as they are loaded.
    """

    def __init__(
        self, root: Node, scratch: Callable[[str], bool], *, restored: bool = False, modules: bool = True
    ) -> None:
        self._scratch = scratch
        found = [item for item in nodes.every(root) if modules or item[1].is_watched]
        watched = [(name, node) for name, node in found if node.is_watched]
        if not modules:
            watched = [
                (name, n) for name, n in watched if not n.holds_dataset and not is_a(n.obj, "torch.nn", "Module")
            ]
        # An object that has been restored may show other arrays than it did before.
        owners = (node.obj for _, node in watched if restored and isinstance(node, Stateful))
        anew = [adapters.walker().walk(obj, "restored") for obj in owners if not libraries.is_loader(obj)]
        covered = Covered(root, *anew)
        seen = dict(covered.objects) if watched else {}
        first = {id(node.obj): name for name, node in reversed(watched)}
        # An optimizer watches those of its weights that nothing else does.
        watched.sort(key=lambda item: isinstance(item[1], Group) and item[1].is_optimizer)
        self._tracked = {
            name: Tracked(name, node, covered, seen, scratch) if first[id(node.obj)] == name else None
            for name, node in watched
        }
        self._weights = Weights(found, scratch)
        self._steady: tuple[list[Any], list[Any]] = [], []  # dicts of values, and their items encoded
        self._left: set[str] = set()

    def _all(self) -> list[Tracked]:
        return [each for each in self._tracked.values() if each is not None]

    def step_listeners(self) -> list[StepListener]:
        return [each.mode.on_step for each in self._all() if each.mode is not None]

    def trained(self) -> list[str]:
        """The names of the models that have been seen in training mode."""
        return [name for name, each in self._tracked.items() if each and each.mode and each.mode.has_trained]

    def changes(self) -> list[Difference]:
        return [change for each in self._all() for part in each.watch.changes() for change in part]

    def compare_in_full(self) -> list[str]:
        return [name for each in self._all() for name in each.watch.compare_in_full()]

    def digests(self) -> dict[str, str]:
        """Of each value that has changed, saved or not."""
        found = {shown_name(change.name): deep_digest(change.new) for change in self.changes()}
        return found | {name: str(flag) for name, flag in self._weights.toggled().items()}

    def leave(self, listed: set[str]) -> None:
        """These are to be neither saved nor restored."""
        self._left = listed
        for each in self._all():
            each.left |= listed
            each.loaded = tuple(f"{name}." for name in listed)

    def undo(self, among: Callable[[str], bool]) -> None:
        """Before a second resume, which may be of a step from before these changes. Old contents are not known."""
        for change in self.changes():
            if change.holder is None or change.key in modes.FLAGS or not among(change.name):
                continue
            if change.old is ABSENT:
                if type(change.new) in SCALARS:
                    remove(change.holder, change.key)
            elif type(change.old) in SCALARS or kind_of(change.old) in (Kind.ARRAY, Kind.CONTAINER):
                assign(change.holder, change.key, change.old)
        self._weights.undo(among)

    def node(self, root: Node, watched: list[tuple[str, Node]], *, gradients: bool) -> Node | None:
        """What is to be saved, if anything. Warns of the rest."""
        findings, steady = Findings(), list[Any]()
        for name, node in watched:
            tracked = self._tracked.get(name)
            if name not in self._tracked or (tracked is not None and tracked.obj is not node.obj):
                covered = Covered(root)
                tracked = self._tracked[name] = Tracked(name, node, covered, dict(covered.objects), self._scratch)
            if tracked is not None:
                steady.append(tracked.collect(node, findings))
        if gradients:
            self._weights.collect_gradients(root, findings)
        if findings.unsaved:
            tell_unsaved(findings.unsaved)
        parts = {"replaced": findings.replaced, "contents": findings.contents}
        children: dict[str, Node] = {
            how: _group({names.segment(name): node for name, node in part.items()})
            for how, part in parts.items()
            if part
        }
        if pairs := self._encoded([*steady, self._weights.toggled()]) + values.encode(findings.values)["dict"]:
            # Sorted, so that the same values give the same leaf, whichever of them have been steady.
            children["values"] = Plain(None, {"dict": sorted(pairs, key=operator.itemgetter(0))})
        if findings.removed:
            children["removed"] = Plain(None, values.encode(sorted(findings.removed)))
        return _group(children) if children else None

    def _encoded(self, steady: list[dict[str, Any]]) -> list[Any]:
        if len(steady) != len(self._steady[0]) or not all(map(operator.is_, steady, self._steady[0])):
            pairs = (pair for each in steady for pair in values.encode(each)["dict"])
            self._steady = steady, sorted(pairs, key=operator.itemgetter(0))
        return self._steady[1]

    def restore(self, saved: dict[str, dict[str, Any]], trained: list[str], *, generators: bool, partial: bool) -> None:
        """With `partial`, the state is one stage of a pipeline, and has no place for the other stages' attributes."""
        places = {prefix: obj for each in self._all() for prefix, obj in each.watch.places().items()}
        left = self._left | {at[:-1] for at, obj in places.items() if not generators and kind_of(obj) is Kind.RNG}
        items = ((how, *item) for how, part in saved.items() for item in part.items() if item[0] not in left)
        lost = [shown_name(name) for how, name, value in items if not self._put(places, how, name, value)]
        if lost and not partial:
            warn(
                f"training had changed {', '.join(lost[:5])}{' and more' * (len(lost) > 5)}, and the state has no "
                "place for that now, so it is not restored. Build the state as it was, or name these in scratch=."
            )
        if saved.get("contents"):
            self.compare_in_full()  # so that the next save has them again
        for name, each in self._tracked.items():
            if each and each.mode:
                each.mode.on_restored(name in trained)

    def _put(self, places: dict[str, Any], how: str, name: str, value: Any) -> bool:
        """False if it has no place. No checkpoint may replace code."""
        if self._weights.put(name, value):
            return True
        if how == "contents":
            if f"{name}." not in places:
                return False
            overwrite(places[f"{name}."], value)
        elif (found := _holder(places, name)) is None or _is_code(*found):
            return False
        elif how != "removed":
            assign(*found, value)
        elif found[1] in members(found[0]):
            remove(*found)
        return True


def _holder(places: dict[str, Any], name: str) -> tuple[Any, str] | None:
    """The object or dict that has this attribute or key, which may have dots in it."""
    cuts = [0, *(match.end() for match in re.finditer(r"[./]", name))]
    for cut in reversed(cuts):
        holder = places.get(name[:cut])
        if isinstance(holder, dict) or (cut == cuts[-1] and kind_of(holder) in (Kind.OBJECT, Kind.FRAMEWORK)):
            return holder, name[cut:]
    return None


def _is_code(holder: Any, key: str) -> bool:
    is_method = not isinstance(holder, dict) and (key.startswith("__") or callable(getattr(type(holder), key, None)))
    return is_method or callable(members(holder).get(key))


def tell_unsaved(rows: list[tuple[str, str]]) -> None:
    patterns = sorted({re.sub(r"(?<=[./])\d+(?=\.|$)", "*", name) for name, _ in rows})
    warn(
        f"training has changed what is not being saved, so a resume may not be exact:\n{table(rows, most=10)}\n"
        "To save it, put it or its owner in the state; an object needs a state_dict or midrun.register for that. "
        "If a resume does not need it, pass "
        f"Checkpointer(..., scratch={patterns!r})."
    )


def _group(children: dict[str, Node]) -> Group:
    return Group(None, "dict", children, lambda restored, _: restored)
