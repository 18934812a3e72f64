"""Restoring what the tracker added to a checkpoint. `tracker.py` lists that."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from midrun._errors import warn
from midrun._io import names, tree
from midrun._io.source import Source
from midrun._io.tree import Branch, Saved, Value
from midrun._state import adapters, growth, nodes
from midrun._state.growth import Change
from midrun._state.match import Matcher
from midrun._state.nodes import Array, Build, Node
from midrun._state.tracking import settings
from midrun._state.tracking.attributes import AttributeTracker
from midrun._state.tracking.detector import display_name
from midrun._state.tracking.tracker import Tracker

_ATTRIBUTES = f"{names.INTERNAL}/{names.ATTRIBUTES}"


class Resumption:
    """The tracker's part in one restore. `Restore` calls the public methods in the order in which they stand here."""

    def __init__(self, tracker: Tracker, source: Source, step: Callable[[], int], processes: int) -> None:
        self._tracker, self._source, self._step = tracker, source, step
        self._notice, self._effective_settings = "", tracker.script
        self._changes: list[Change] | None = None
        self._builds: dict[str, dict[str, Build]] = {}
        differs = any(name.startswith(_ATTRIBUTES) for name in source.per_rank)
        self._world_size_changed = differs and processes != source.world_size

    def shardings(self, source: Source, target: Node) -> dict[int, Any]:
        """The shardings to restore, by the number of the saved array."""
        saved, shardings = self._internal("shardings", dict[str, Any]), adapters.shardings()
        if saved is None or shardings is None:
            return {}
        present = {leaf.sharding() for _, leaf in nodes.every(target) if isinstance(leaf, Array)} - {None}
        try:
            by_name = shardings.recover(saved, present)
        except (TypeError, ValueError, LookupError):
            raise self._source.damaged(f"its {names.INTERNAL}/shardings is malformed") from None
        leaves = tree.leaves(source.tree)
        return {leaf: by_name[name] for name, leaf in leaves if name in by_name and type(leaf) is int}

    def reconcile(self, source: Source, target: Node) -> tuple[Source, list[Change] | None]:
        """Returns the source with the settings that apply, and the changes of structure to make in the target."""
        self._source = source
        tracker = self._tracker
        tracker.begin(target)
        if tracker.script is not None:
            initial = self._internal("settings", dict[str, Any])
            source, self._effective_settings, notice = settings.reconcile(
                source, tracker.script, initial, script_wins=tracker.new_settings
            )
            self._notice = "" if tracker.is_watching else notice
        saved: list[Change] | None = self._internal("changes", list[Change])
        self._changes = saved
        # At a second resume the target has been trained, and must go back to the structure that the step had.
        if tracker.is_watching and (changed := [*tracker.changes, *(self._changes or ())]):
            return source, growth.reversal(target, {change.name for change in changed})
        return source, saved

    def plan(self, target: Node, matcher: Matcher) -> None:
        """Match the saved attributes, so that their arrays are read along with the state's."""
        tracker = self._tracker
        self._target, self._report = target, matcher.report
        tracker.is_unused = matcher.report.may_skip
        self._before = None if tracker.is_watching else AttributeTracker(target, tracker.is_scratch, modules=False)
        for how in ("replaced", "contents"):
            part = tree.find(self._source.internal, f"{names.ATTRIBUTES}/{how}")
            self._builds[how] = {
                name: self._build(matcher, f"{_ATTRIBUTES}/{how}/{segment}", node, in_place=how == "contents")
                for segment, node in (part.items.items() if type(part) is Branch else ())
                if self._is_wanted(name := names.string_key(segment))
            }
        self._trained = self._internal("trained", list[str]) or []
        values = self._internal(f"{names.ATTRIBUTES}/values", dict[str, Any]) or {}
        removed = dict.fromkeys(self._internal(f"{names.ATTRIBUTES}/removed", list[str]) or ())
        self._plain = {
            how: {name: value for name, value in part.items() if self._is_wanted(name)}
            for how, part in (("values", values), ("removed", removed))
        }

    def prepare(self, *, is_split_anew: bool) -> None:
        """Restore the adapters' external state. Every rank has found that the checkpoint fits; none has read yet."""
        self._is_split_anew = is_split_anew
        for external in () if is_split_anew else self._tracker.external:
            if (saved := self._internal(external.key, external.saved_type)) is not None:
                external.restore(saved)

    def finish(self) -> None:
        """Once the state is restored: start tracking it, put its attributes back, and give the warnings."""
        tracker = self._tracker
        if tracker.attributes is not None:
            tracker.attributes.undo(self._is_wanted)
        attributes = tracker.watch(self._target, self._step(), restored=True)
        if self._before is not None:  # leave alone what an object's own loading code has just set
            attributes.exclude({change.name for change in self._before.changes()})
        built = {how: {name: build() for name, build in part.items()} for how, part in self._builds.items()}
        attributes.restore(
            built | self._plain,
            self._trained,
            restore_rngs=not self._world_size_changed,
            partial=self._is_split_anew,
        )
        tracker.changes = self._changes or []
        tracker.set_effective_settings(self._effective_settings or {})
        if self._world_size_changed:
            warn(
                "attributes that differed between the saving processes are taken from process 0, "
                "but for random generators, which stay as the script has seeded them."
            )
        if self._notice:
            warn(self._notice)

    def _internal(self, name: str, kind: Any) -> Any:
        """The value of `@midrun/<name>` as the type `kind`, or None if there is none."""
        leaf = tree.find(self._source.internal, name)
        try:
            return msgspec.convert(self._source.decode(leaf.value), kind) if type(leaf) is Value else None
        except msgspec.ValidationError:
            raise self._source.damaged(f"its {names.INTERNAL}/{name} is malformed") from None

    def _is_wanted(self, attribute: str) -> bool:
        """False if the attribute is scratch, or lies in a part of the state that this resume leaves out."""
        name = display_name(attribute)
        above = (name[: match.start()] for match in re.finditer(r"\.|$", name))
        is_left_out = any(self._report.may_miss(each) or self._report.may_skip(each) for each in above)
        return not is_left_out and not self._tracker.is_scratch(name)

    @staticmethod
    def _build(matcher: Matcher, name: str, saved: Saved, *, in_place: bool) -> Build:
        if in_place and isinstance(saved, Value | Branch):  # build only the contents, not a new container or RNG
            return matcher.as_saved(msgspec.structs.replace(saved, of=None), name, records=saved.of == "rng")
        return matcher.as_saved(saved, name)
