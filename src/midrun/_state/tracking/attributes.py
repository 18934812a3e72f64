"""The attributes that training has changed in a whole state: saving them, and putting them back.

An attribute that has changed since `resume` is saved if it is plain data. Of any other, the user is warned once. Under
`@midrun/attributes` a checkpoint has four sections, each by the attribute's dotted name:

    values      numbers, strings and flags
    replaced    attributes that were assigned any other kind of value
    contents    arrays, containers and RNGs that changed in place
    removed     attributes that were deleted
"""

import operator
import re
from collections.abc import Callable
from typing import Any

from midrun._errors import table, warn
from midrun._introspect.contents import overwrite
from midrun._introspect.digests import deep_digest
from midrun._introspect.kinds import SCALARS, Kind, kind_of
from midrun._introspect.walk import assign, members, remove
from midrun._io import names, values
from midrun._state import adapters, nodes
from midrun._state.nodes import Group, Node, Plain, Stateful, StepListener
from midrun._state.tracking import compat, modes
from midrun._state.tracking.detector import ABSENT, Difference, display_name
from midrun._state.tracking.gradients import gradient_trackers
from midrun._state.tracking.saved_objects import SavedObjects
from midrun._state.tracking.tracked_object import Findings, TrackedObject


class AttributeTracker:
    """Tracks a whole state, from the values that its attributes have when this is made.

    Args:
        root: the state's nodes.
        scratch: a test for the names that the user does not want tracked.
        restored: whether the state has been restored since `root` was made.
        modules: False leaves out torch's modules and datasets. They are large, and loading seldom changes attributes.
    """

    def __init__(
        self, root: Node, scratch: Callable[[str], bool], *, restored: bool = False, modules: bool = True
    ) -> None:
        self._scratch = scratch
        found = [item for item in nodes.every(root) if modules or item[1].is_watched]
        watched = [(name, node) for name, node in found if node.is_watched]
        if not modules:
            watched = [(name, n) for name, n in watched if not n.holds_dataset and not compat.is_torch_module(n.obj)]
        # After a restore, an object's `state_dict` may hold other arrays than `root` has, so walk those objects again.
        owners = (node.obj for _, node in watched if restored and isinstance(node, Stateful))
        rewalked = [adapters.walker().walk(obj, "restored") for obj in owners if not compat.is_loader(obj)]
        saved_objects = SavedObjects(root, *rewalked)
        seen = dict(saved_objects.objects) if watched else {}
        first = {id(node.obj): name for name, node in reversed(watched)}
        # Optimizers go last, so that each tracks only those of its parameters that no other object does.
        watched.sort(key=lambda item: isinstance(item[1], Group) and item[1].is_optimizer)
        self._tracked = {
            name: TrackedObject(name, node, saved_objects, seen, scratch) if first[id(node.obj)] == name else None
            for name, node in watched
        }
        self._gradients = gradient_trackers(found, scratch)
        self._stable_values: tuple[list[Any], list[Any]] = [], []  # the last input and result of `_encoded`
        self._excluded: set[str] = set()

    def _all(self) -> list[TrackedObject]:
        return [each for each in self._tracked.values() if each is not None]

    def step_listeners(self) -> list[StepListener]:
        return [each.mode.on_step for each in self._all() if each.mode is not None]

    def trained(self) -> list[str]:
        """The names of the models that have been seen in training mode."""
        return [name for name, each in self._tracked.items() if each and each.mode and each.mode.has_trained]

    def changes(self) -> list[Difference]:
        return [change for each in self._all() for part in each.detector.changes() for change in part]

    def compare_in_full(self) -> list[str]:
        return [name for each in self._all() for name in each.detector.compare_in_full()]

    def digests(self) -> dict[str, str]:
        """A digest of each value that has changed, whether or not it is saved."""
        found = {display_name(change.name): deep_digest(change.new) for change in self.changes()}
        return found | {name: str(flag) for each in self._gradients for name, flag in each.toggled().items()}

    def exclude(self, listed: set[str]) -> None:
        """Neither save nor restore these attributes, which an object's own loading code sets."""
        self._excluded = listed
        for each in self._all():
            each.excluded |= listed
            each.set_by_loading = tuple(f"{name}." for name in listed)

    def undo(self, among: Callable[[str], bool]) -> None:
        """Undo the changes so far, before a second resume, which may go back to a step from before them.

        Changes in place cannot be undone, since only a digest of the old contents is kept.
        """
        for change in self.changes():
            if change.holder is None or change.key in modes.FLAGS or not among(change.name):
                continue
            if change.old is ABSENT:
                if type(change.new) in SCALARS:
                    remove(change.holder, change.key)
            elif type(change.old) in SCALARS or kind_of(change.old) in (Kind.ARRAY, Kind.CONTAINER):
                assign(change.holder, change.key, change.old)
        for each in self._gradients:
            each.undo(among)

    def node(self, root: Node, watched: list[tuple[str, Node]], *, gradients: bool) -> Node | None:
        """The node to save as `@midrun/attributes`, or None if it would be empty. Warns of what cannot be saved."""
        findings, stable_values = Findings(), list[Any]()
        for name, node in watched:
            tracked = self._tracked.get(name)
            if name not in self._tracked or (tracked is not None and tracked.obj is not node.obj):
                saved_objects = SavedObjects(root)
                tracked = self._tracked[name] = TrackedObject(
                    name, node, saved_objects, dict(saved_objects.objects), self._scratch
                )
            if tracked is not None:
                stable_values.append(tracked.collect(node, findings))
        for each in self._gradients if gradients else ():
            each.collect_gradients(root, findings)
        if findings.unsaved:
            warn_unsaved(findings.unsaved)
        parts = {"replaced": findings.replaced, "contents": findings.contents}
        children: dict[str, Node] = {
            section: _group({names.segment(name): node for name, node in part.items()})
            for section, part in parts.items()
            if part
        }
        stable_values += [each.toggled() for each in self._gradients]
        if pairs := self._encoded(stable_values) + values.encode(findings.values)["dict"]:
            # Sorted, so that the same values give the same leaf, whichever of them count as stable.
            children["values"] = Plain(None, {"dict": sorted(pairs, key=operator.itemgetter(0))})
        if findings.removed:
            children["removed"] = Plain(None, values.encode(sorted(findings.removed)))
        return _group(children) if children else None

    def _encoded(self, stable_values: list[dict[str, Any]]) -> list[Any]:
        """The items of these dicts, encoded. The result is cached for as long as they are the same objects."""
        if len(stable_values) != len(self._stable_values[0]) or not all(
            map(operator.is_, stable_values, self._stable_values[0])
        ):
            pairs = (pair for each in stable_values for pair in values.encode(each)["dict"])
            self._stable_values = stable_values, sorted(pairs, key=operator.itemgetter(0))
        return self._stable_values[1]

    def restore(
        self, saved: dict[str, dict[str, Any]], trained: list[str], *, restore_rngs: bool, partial: bool
    ) -> None:
        """Put saved attributes back, and warn of those that have nowhere to go.

        With `partial` there is no warning: the state is one stage of a pipeline, and lacks the other stages' objects.
        """
        objects_by_prefix = {
            prefix: obj for each in self._all() for prefix, obj in each.detector.objects_by_prefix().items()
        }
        excluded = self._excluded | {
            at[:-1] for at, obj in objects_by_prefix.items() if not restore_rngs and kind_of(obj) is Kind.RNG
        }
        items = (
            (section, *item) for section, part in saved.items() for item in part.items() if item[0] not in excluded
        )
        lost = [
            display_name(name)
            for section, name, value in items
            if not self._put(objects_by_prefix, section, name, value)
        ]
        if lost and not partial:
            warn(
                f"training had changed {', '.join(lost[:5])}{' and more' * (len(lost) > 5)}, and the state has no "
                "place for that now, so it is not restored. Build the state as it was, or name these in scratch=."
            )
        if saved.get("contents"):
            self.compare_in_full()  # so that the next save notices the restored contents, and saves them again
        for name, each in self._tracked.items():
            if each and each.mode:
                each.mode.on_restored(name in trained)

    def _put(self, objects_by_prefix: dict[str, Any], section: str, name: str, value: Any) -> bool:
        """Restore one attribute. Returns False if its object is gone, or if it would replace a function or method."""
        if any(each.put(name, value) for each in self._gradients):
            return True
        if section == "contents":
            if f"{name}." not in objects_by_prefix:
                return False
            overwrite(objects_by_prefix[f"{name}."], value)
        elif (found := _find_holder(objects_by_prefix, name)) is None or _is_code(*found):
            return False
        elif section != "removed":
            assign(*found, value)
        elif found[1] in members(found[0]):
            remove(*found)
        return True


def _find_holder(objects_by_prefix: dict[str, Any], name: str) -> tuple[Any, str] | None:
    """Split a name into the object or dict that has it, and its key there. A dict's key may itself contain dots."""
    cuts = [0, *(match.end() for match in re.finditer(r"[./]", name))]
    for cut in reversed(cuts):
        holder = objects_by_prefix.get(name[:cut])
        if isinstance(holder, dict) or (cut == cuts[-1] and kind_of(holder) in (Kind.OBJECT, Kind.FRAMEWORK)):
            return holder, name[cut:]
    return None


def _is_code(holder: Any, key: str) -> bool:
    is_method = not isinstance(holder, dict) and (key.startswith("__") or callable(getattr(type(holder), key, None)))
    return is_method or callable(members(holder).get(key))


def warn_unsaved(rows: list[tuple[str, str]]) -> None:
    patterns = sorted({re.sub(r"(?<=[./])\d+(?=\.|$)", "*", name) for name, _ in rows})
    warn(
        f"training has changed what is not being saved, so a resume may not be exact:\n{table(rows, most=10)}\n"
        "To save it, put it or its owner in the state; an object needs a state_dict or midrun.register for that. "
        "If a resume does not need it, pass "
        f"Checkpointer(..., scratch={patterns!r})."
        + " Leave out any name that a resume does need, and midrun saves that if it can."
        * (len(patterns) > 1)
    )


def _group(children: dict[str, Node]) -> Group:
    return Group(None, "dict", children, lambda restored, _: restored)
