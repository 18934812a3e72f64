"""What a `Checkpointer` remembers of the state that it was first given, and what that adds to each checkpoint.

    @midrun/attributes    the attributes of the state's objects that have changed
    @midrun/changes       the nodes whose structure has changed
    @midrun/ddp           the order of DDP's gradients: an adapter's `ExternalState`
    @midrun/settings      the settings that the run began with
    @midrun/shardings     the shardings of JAX arrays
    @midrun/trained       the models that have been seen in training mode: see `modes.py`

A resume calls `begin` before it restores the state, and `watch` and `on_resumed` after. Each step then calls `on_step`,
and each save calls `additions` and, in the background, `check_after_save`.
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
from midrun._state.tracking.attributes import AttributeTracker, warn_unsaved
from midrun._state.tracking.rerun import RerunDetector

_CHECK_SHARE = 0.03  # of the wall time, at most, for `check_after_save`


class Tracker:
    """With `audits`, it also tracks what is not saved, so that `midrun check` can name it."""

    def __init__(self, scratch: tuple[str, ...], *, new_settings: bool, audits: bool) -> None:
        # A pattern for an attribute also covers all that is below it.
        self.is_scratch = _patterns.matcher([*scratch, *(f"{pattern}.**" for pattern in scratch)])
        self.is_unused: Callable[[str], bool] = lambda name: False  # whether `resume`'s allow_unused covers it
        self.new_settings, self._audits = new_settings, audits
        self.growth: Growth | None = None
        self.changes: list[Change] = []  # at the last save or resume
        self.attributes: AttributeTracker | None = None
        self.audit: AttributeTracker | None = None  # the same, but it tracks scratch too
        self.script: settings.Settings | None = None  # as the script built them; None if it never resumed
        self._effective_settings: Node | None = None
        self._began_on_mesh = True
        self._statics: dict[str, Any] = {}
        self._listeners: list[StepListener] = []
        self._rerun: RerunDetector | None = None
        self._loaders: list[tuple[str, Node]] = []
        self._next_check = 0.0
        self.external: list[ExternalState] = []
        self._unchecked_after: int | None = None  # the step resumed, until a later save has checked `external`

    @property
    def is_watching(self) -> bool:
        return self.attributes is not None

    def begin(self, root: Node) -> None:
        """Remember the structure and settings of the state as the script has built it. Only the first call counts."""
        if self.growth is None and not self.is_watching:
            self.growth, self.script = Growth(root), settings.collect(root)
            self._began_on_mesh = any(leaf.sharding() for _, leaf in nodes.every(root) if isinstance(leaf, Array))
            self._statics = {name: group.static for name, group in nodes.groups(root) if group.static is not None}
            self.set_effective_settings(self.script)
            self.external = _external_state(root)

    def set_effective_settings(self, effective: settings.Settings) -> None:
        self._effective_settings = Plain(None, values.encode(effective)) if effective else None

    def watch(self, root: Node, step: int, *, restored: bool = False) -> AttributeTracker:
        """Start tracking attributes. Call it once the state has the values that training starts from."""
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
        """Call it at the very end of a resume, when the global RNGs have been restored too."""
        self._rerun = None
        if self.attributes and any(node.is_in_mid_epoch for _, node in self._loaders):
            self._rerun = RerunDetector(state, dict(self._loaders), self.attributes, self.is_scratch)

    def compare_in_full(self) -> list[str]:
        """Compare all of each dataset, of which a save compares only a sample. Returns what the saves missed."""
        missed = [names.join(name, below) for name, node in self._loaders for below in node.compare_in_full()]
        missed += self.attributes.compare_in_full() if self.attributes and self._loaders else []
        return [name for name in missed if not self.is_scratch(name)]

    def check_after_save(self, step: int) -> None:
        """Run `compare_in_full` and warn of what it finds, unless it has had its share of the time."""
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
        self._rerun, self._loaders, self.external = None, [], []

    def on_step(self, step: int) -> None:
        for listener in self._listeners:
            listener(step, resumed=False)
        if self._rerun is not None and not self._rerun.on_step():
            self._rerun = None

    def additions(self, root: Node, found: Flattened, step: int) -> dict[str, Node]:
        """The nodes to save under `@midrun`. Raises `UnsupportedState` if a restart could not resume the state."""
        added = {"settings": self._effective_settings, "changes": self._changes(root, found.snapshot)}
        attributes = self.attributes or self.watch(root, step)
        # A Checkpointer that never resumes, such as one that keeps the best weights, has no use for gradients.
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
        """Warn, once for each, of pytrees whose static fields have changed."""
        changed = [name for name, initial in self._statics.items() if _differ(now.get(name, initial), initial)]
        for name in changed:
            del self._statics[name]
        if rows := [
            (name, "is a pytree whose static fields have changed") for name in changed if not self.is_scratch(name)
        ]:
            warn_unsaved(rows)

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
        # If there are settings, and so probably an optimizer, save even an empty list. It tells a resume that the
        # optimizer has gained no parameter group.
        return (
            Plain(None, [list(change) for change in sorted(changes)]) if changes or self._effective_settings else None
        )


def _external_state(root: Node) -> list[ExternalState]:
    found = (adapter.external_state(root) for adapter in adapters.in_use() if adapter.external_state)
    return [each for each in found if each is not None]


def _differ(a: Any, b: Any) -> bool:
    try:
        return bool(a != b)
    except ValueError:  # static fields that are arrays
        return True
