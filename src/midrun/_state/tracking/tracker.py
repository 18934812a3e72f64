"""What one `Checkpointer` remembers of the state that it was first given, and what it adds to each checkpoint by that.

@midrun/attributes    what has changed in the attributes of the state's objects
@midrun/changes       the nodes whose structure has changed
@midrun/ddp           the order of DDP's gradients: an adapter's `ExternalState`
@midrun/settings      the settings that the run began with
@midrun/shardings     those of JAX's arrays
@midrun/trained       the models that have been seen in training mode: see `modes`
"""

import time
from collections.abc import Callable
from typing import Any

from midrun import _patterns
from midrun._errors import UnsupportedState, table, warn
from midrun._io import names, values
from midrun._io.snapshot import Snapshot
from midrun._state import adapters, nodes
from midrun._state.adapters.adapter import ExternalState
from midrun._state.flatten import Flattened
from midrun._state.growth import Change, Growth
from midrun._state.nodes import Array, Node, Plain, StepListener
from midrun._state.tracking import settings
from midrun._state.tracking.attributes import AttributeTracker, tell_unsaved
from midrun._state.tracking.reentry import Reentry

_CHECK_SHARE = 0.03


class Tracker:
    """With `audits`, it also follows what is not saved, for `midrun check` to name."""

    def __init__(self, scratch: tuple[str, ...], *, new_settings: bool, audits: bool) -> None:
        # A pattern for an attribute also covers that attribute's own.
        self.is_scratch = _patterns.matcher([*scratch, *(f"{pattern}.**" for pattern in scratch)])
        self.is_unused: Callable[[str], bool] = lambda name: False  # by `resume`'s allow_unused
        self.new_settings, self._audits = new_settings, audits
        self.growth: Growth | None = None
        self.changes: list[Change] = []  # at the last save or resume
        self.attributes: AttributeTracker | None = None
        self.audit: AttributeTracker | None = None
        self.script: settings.Settings | None = None  # None if the state was first seen in a save
        self._in_force: Node | None = None
        self._began_on_mesh = True
        self._statics: dict[str, Any] = {}
        self._listeners: list[StepListener] = []
        self._reentry: Reentry | None = None
        self._loaders: list[tuple[str, Node]] = []
        self._next_check = 0.0
        self.external: list[ExternalState] = []
        self._unchecked_after: int | None = None  # the step resumed, until a later save has checked `external`

    @property
    def is_watching(self) -> bool:
        return self.attributes is not None

    def begin(self, root: Node) -> None:
        """With the state as the script has built it, at the first resume."""
        if self.growth is None and not self.is_watching:
            self.growth, self.script = Growth(root), settings.collect(root)
            self._began_on_mesh = any(leaf.sharding() for _, leaf in nodes.every(root) if isinstance(leaf, Array))
            self._statics = {name: group.static for name, group in nodes.groups(root) if group.static is not None}
            self.set_in_force(self.script)
            self.external = _external_state(root)

    def set_in_force(self, in_force: settings.Settings) -> None:
        self._in_force = Plain(None, values.encode(in_force)) if in_force else None

    def watch(self, root: Node, step: int, *, restored: bool = False) -> AttributeTracker:
        """Call it once the state has the values that training starts from."""
        if self.attributes is None:
            self._unchecked_after = step if self.external else None
            self.external = self.external or _external_state(root)
            self.attributes = AttributeTracker(root, self.is_scratch, restored=restored)
            self.audit = AttributeTracker(root, lambda name: False, restored=restored) if self._audits else None
        self._loaders = [item for item in nodes.every(root) if item[1].holds_dataset]
        watched = (item for item in nodes.every(root) if item[1].is_watched)
        listeners = (
            node.step_listener() for name, node in watched if not self.is_scratch(names.join(name, "lookahead"))
        )
        self._listeners = [*filter(None, listeners), *self.attributes.step_listeners()]
        for listener in self._listeners:
            listener(step, resumed=True)
        return self.attributes

    def on_resumed(self, state: Any) -> None:
        """Last of all, once the global generators are restored too."""
        self._reentry = None
        if self.attributes and any(node.is_in_mid_epoch for _, node in self._loaders):
            self._reentry = Reentry(state, dict(self._loaders), self.attributes, self.is_scratch)

    def compare_in_full(self) -> list[str]:
        """A stall has the time for only a sample of a large dataset. Returns what the saves so far have missed."""
        missed = [names.join(name, below) for name, node in self._loaders for below in node.compare_in_full()]
        missed += self.attributes.compare_in_full() if self.attributes and self._loaders else []
        return [name for name in missed if not self.is_scratch(name)]

    def check_after_save(self, step: int) -> None:
        """In the background, for a bounded share of the time."""
        if (start := time.monotonic()) < self._next_check:
            return
        missed = self.compare_in_full()
        self._next_check = start + (time.monotonic() - start) / _CHECK_SHARE
        if missed:
            warn(
                f"training has changed {', '.join(missed)}, which is too large to be compared within each save, so "
                f"step {step} and those just before it may lack that change. Later ones save it, or say why not. "
                "To save it from the start, put it in the state."
            )

    def release(self) -> None:
        """Let go of the state's objects."""
        self.attributes, self.audit, self._listeners, self.is_unused = None, None, [], lambda name: False
        for external in self.external:
            external.release()
        self._reentry, self._loaders, self.external = None, [], []

    def on_step(self, step: int) -> None:
        for listener in self._listeners:
            listener(step, resumed=False)
        if self._reentry is not None and not self._reentry.on_step():
            self._reentry = None

    def additions(self, root: Node, found: Flattened, step: int) -> dict[str, Node]:
        """Raises `UnsupportedState` if a restart could not take the state."""
        added = {"settings": self._in_force, "changes": self._changes(root, found.snapshot)}
        attributes = self.attributes or self.watch(root, step)
        # A run that never resumes, as one of the best weights, has no use for gradients.
        added[names.ATTRIBUTES] = attributes.node(root, found.watched, gradients=self.growth is not None)
        added["trained"] = Plain(None, trained) if (trained := attributes.trained()) else None
        self._compare_statics(found.statics)
        for external in self.external:
            if self._unchecked_after is not None:
                external.check_complete()
            added[external.key] = Plain(None, values.encode(saved)) if (saved := external.saved()) else None
        if self._unchecked_after is not None:
            self._unchecked_after = None if step > self._unchecked_after else step
        if found.shardings and (shardings := adapters.shardings()):
            described = shardings.describe(found.shardings, began_on_mesh=self._began_on_mesh)
            added["shardings"] = Plain(None, values.encode(described))
        return {key: node for key, node in added.items() if node is not None}

    def _compare_statics(self, now: dict[str, Any]) -> None:
        changed = [name for name, then in self._statics.items() if _differ(now.get(name, then), then)]
        for name in changed:
            del self._statics[name]
        if told := [
            (name, "is a pytree whose static fields have changed") for name in changed if not self.is_scratch(name)
        ]:
            tell_unsaved(told)

    def _changes(self, root: Node, snapshot: Snapshot) -> Node | None:
        if self.growth is None:
            return None
        changes, problems = self.growth.changes(root, snapshot.tree, snapshot.arrays)
        if problems := [row for row in problems if not self.is_scratch(row[0]) and not self.is_unused(row[0])]:
            raise UnsupportedState(
                f"A restart could not resume this state, so nothing was saved.\n{table(problems, most=10)}\n"
                "Build such a part before resume, with a dummy step if it is lazy, or call midrun.register for its "
                "type. Only if a restart of your script has built it by the time of resume, name it in "
                "Checkpointer(..., scratch=)."
            )
        self.changes = changes
        # With an optimizer, an empty list too: that it has gained no group is worth knowing.
        return Plain(None, [list(change) for change in sorted(changes)]) if changes or self._in_force else None


def _external_state(root: Node) -> list[ExternalState]:
    found = (adapter.external_state(root) for adapter in adapters.in_use() if adapter.external_state)
    return [each for each in found if each is not None]


def _differ(a: Any, b: Any) -> bool:
    try:
        return bool(a != b)
    except ValueError:  # static fields that are arrays
        return True
