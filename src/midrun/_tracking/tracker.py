"""What one `Checkpointer` remembers of the state that it was first given, and what it adds to each checkpoint by that.

@midrun/attributes    what has changed in the attributes of the state's objects
@midrun/changes       the nodes whose structure has changed
@midrun/settings      the settings that the run began with
@midrun/shardings     those of JAX's arrays
@midrun/trained       the models that have been seen in training mode: see `modes`
"""

from collections.abc import Callable
from typing import Any

from midrun import _frameworks
from midrun._engine.snapshot import Snapshot
from midrun._errors import UnsupportedState, table, warn
from midrun._format import names, values
from midrun._tracking import settings
from midrun._tracking.attributes import AttributeTracker, tell_unsaved
from midrun._tracking.reentry import Reentry
from midrun._tree import nodes
from midrun._tree.growth import Change, Growth
from midrun._tree.nodes import Array, Node, Plain, StepListener


class Tracker:
    """With `audits`, it also follows what is not saved, for `midrun check` to name."""

    def __init__(self, scratch: tuple[str, ...], *, new_settings: bool, audits: bool) -> None:
        # A pattern for an attribute also covers that attribute's own.
        self.is_scratch = names.matcher([*scratch, *(f"{pattern}.**" for pattern in scratch)])
        self.is_unused: Callable[[str], bool] = lambda name: False  # by `resume`'s allow_unused
        self.new_settings, self._audits = new_settings, audits
        self.growth: Growth | None = None
        self.changes: list[Change] = []  # at the last save or resume
        self.attributes: AttributeTracker | None = None
        self.audit: AttributeTracker | None = None
        self.script: settings.Settings | None = None  # None if the state was first seen in a save
        self._in_force: Node | None = None
        self._began_on_mesh, self._in_mid_epoch = True, False
        self._statics: dict[str, Any] = {}
        self._listeners: list[StepListener] = []
        self._reentry: Reentry | None = None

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

    def set_in_force(self, in_force: settings.Settings) -> None:
        self._in_force = Plain(None, values.encode(in_force)) if in_force else None

    def watch(self, root: Node, step: int, *, restored: bool = False) -> AttributeTracker:
        """Call it once the state has the values that training starts from."""
        if self.attributes is None:
            self.attributes = AttributeTracker(root, self.is_scratch, restored=restored)
            self.audit = AttributeTracker(root, lambda name: False, restored=restored) if self._audits else None
        self._in_mid_epoch = any(node.is_in_mid_epoch for _, node in nodes.every(root) if node.holds_dataset)
        listeners = (node.step_listener() for _, node in nodes.every(root) if node.is_watched)
        self._listeners = [*filter(None, listeners), *self.attributes.step_listeners()]
        for listener in self._listeners:
            listener(step, resumed=True)
        return self.attributes

    def on_resumed(self, state: Any) -> None:
        """Last of all, once the global generators are restored too."""
        root = _frameworks.walker().walk(state, "restored") if self._in_mid_epoch else None
        loaders = {name: node for name, node in (nodes.every(root) if root else ()) if node.holds_dataset}
        self._reentry = Reentry(state, loaders, self.attributes, self.is_scratch) if root and self.attributes else None

    def slow_check(self, watched: list[tuple[str, Node]], step: int) -> Callable[[], None]:
        """For the background: a stall has the time to compare only a sample of a large dataset."""
        attributes, loaders = self.attributes, [item for item in watched if item[1].holds_dataset]

        def check() -> None:
            missed = [names.join(name, below) for name, node in loaders for below in node.compare_whole()]
            missed += attributes.compare_whole() if attributes and loaders else []
            if missed := [name for name in missed if not self.is_scratch(name)]:
                warn(
                    f"{', '.join(missed)} changed outside the part that a save compares at once, so step {step} may "
                    "lack that change. From the next save on it is treated like any other. If the loop changes a "
                    "large dataset, put what it changes in the state."
                )

        return check

    def release(self) -> None:
        """Let go of the state's objects."""
        self.attributes, self.audit, self._listeners, self.is_unused = None, None, [], lambda name: False
        self._reentry = None

    def on_step(self, step: int) -> None:
        for listener in self._listeners:
            listener(step, resumed=False)
        if self._reentry is not None and not self._reentry.on_step():
            self._reentry = None

    def additions(self, root: Node, snapshot: Snapshot, step: int) -> dict[str, Node]:
        """Raises `UnsupportedState` if a restart could not take the state."""
        added = {"settings": self._in_force, "changes": self._changes(root, snapshot)}
        attributes = self.attributes or self.watch(root, step)
        # A run that never resumes, as one of the best weights, has no use for gradients.
        added[names.ATTRIBUTES] = attributes.node(root, snapshot.watched, gradients=self.growth is not None)
        added["trained"] = Plain(None, trained) if (trained := attributes.trained()) else None
        self._compare_statics(snapshot.statics)
        if snapshot.shardings:
            from midrun._frameworks.jax import shardings

            described = shardings.describe(snapshot.shardings, began_on_mesh=self._began_on_mesh)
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


def _differ(a: Any, b: Any) -> bool:
    try:
        return bool(a != b)
    except ValueError:  # static fields that are arrays
        return True
