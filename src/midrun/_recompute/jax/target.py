"""A JAX step as the target of a `Plan`."""

from typing import Any

from midrun._recompute.jax import planned


class StepTarget:
    """In a region's row, "keeps" is its `planned.Choice`."""

    def __init__(self, step: Any) -> None:
        self._step = step
        self._contents: dict[str, Any] = {}
        self._choices: planned.Choices | None = None  # it outlasts `remove`, so a `with` in a loop compiles once

    def check(self, contents: dict[str, Any]) -> None:
        if "anchor" not in contents:
            raise ValueError("The plan is for a torch model, and this is a JAX step. Plan again.")

    def apply(self, contents: dict[str, Any]) -> None:
        self.remove()
        if contents is not self._contents or self._choices is None:
            self._contents, self._choices = (
                contents,
                planned.Choices(contents["anchor"], contents["blocks"], self._step),
            )
        rivals = [each for each in planned.in_force() if getattr(each, "anchor", None) == contents["anchor"]]
        if any(getattr(each, "step", None) is not self._step for each in rivals):
            raise ValueError(
                f"A plan for another step is applied to the regions within {contents['anchor']} already. Remove that "
                "one first, or call each step within `with plan:`."
            )
        planned.set_in_force((*(each for each in planned.in_force() if each not in rivals), self._choices))

    def remove(self) -> None:
        if self._choices in planned.in_force():
            planned.set_in_force(tuple(each for each in planned.in_force() if each is not self._choices))
