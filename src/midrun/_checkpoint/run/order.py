"""Which step may be saved next. Every rank keeps this count, and they agree."""

from dataclasses import dataclass, field

from midrun._checkpoint.run.steps import Run
from midrun._errors import CheckpointError, CheckpointExists
from midrun._io.formats.native import commit


@dataclass
class StepOrder:
    run: Run
    current: int | None = None  # the step last saved or resumed
    first: int | None = None  # the first that `save` was given since, due or not
    found: list[int] | None = None  # the steps that `resume` found; None if it was not called
    abandoned: list[int] = field(default_factory=list)  # those after the step resumed, until they are set aside
    was_chosen: bool = False  # whether the user asked for the step resumed
    _attempts: dict[int, list[str]] = field(default_factory=dict)  # by step, the tokens of saves that have failed

    def resumed(self, step: int | None, found: list[int], *, was_chosen: bool) -> None:
        self.found, self.current, self.first, self.was_chosen = found, step, None, was_chosen
        self.abandoned = [later for later in found if step is not None and later > step]

    def check_next(self, step: int, force: bool) -> None:
        if self.current is None or step > self.current or (step == self.current and force):
            return
        if step == self.current:
            raise CheckpointExists(
                f"{self.run.folder} already has step {step}. Count on from the step that resume returns, "
                "or pass force=True to replace it."
            )
        raise CheckpointExists(
            f"{self.run.folder} is at step {self.current}, so step {step} cannot be saved. "
            "To go back, call resume(state, step=...) first."
        )

    def check_continues(self) -> list[int]:
        """Raise unless this process carries on from what is in the folder now. Returns the steps there."""
        folder, steps = self.run.folder, self.run.up_to_newest()
        if self.found is not None and (new := list(filter(self.run.is_step, sorted(set(steps) - set(self.found))))):
            raise CheckpointError(
                f"Another writer added step {new[-1]} to {folder} after this run resumed; nothing was saved. "
                "Resume again, or give this run a folder of its own."
            )
        if self.found is None and steps and (self.first or 0) <= steps[-1]:
            raise CheckpointExists(
                f"{folder} already has step {steps[-1]}, and this run began at step {self.first}; nothing "
                "was saved. To continue it, first call `state, step = ckpt.resume(state)`; to start over, "
                "choose another folder."
            )
        return steps

    def draft(self, step: int) -> commit.Draft:
        """For a save of this step, which may replace only what this process has saved or resumed."""
        replaces = step == self.current or self._is_from_failed_attempt(step)
        draft = commit.Draft(self.run.at(step), replace=replaces)
        self._attempts.setdefault(step, []).append(draft.token)
        return draft

    def went_back(self) -> None:
        self.found = [step for step in self.found or () if step not in self.abandoned]
        self.abandoned = []

    def committed(self, step: int) -> None:
        self.current = step
        self._attempts.clear()

    def _is_from_failed_attempt(self, step: int) -> bool:
        """A save's manifest may have gone in just before its error."""
        head = commit.summary(self.run.at(step)) if step in self._attempts else None
        return head is not None and head.token in self._attempts[step]
