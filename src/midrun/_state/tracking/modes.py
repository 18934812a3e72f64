"""Whether a whole model's mode of training or evaluation is state.

Mostly it is not. A save may follow an evaluation, before the loop calls `train()` again, and its resume must go on
training. And a script that calls `train()` after `resume` must not put another script's model into training mode. So
the mode is saved only if the model was seen in the one that it was built in, at some step, and has been switched since;
to evaluation, for more than one step.
"""

import math
from typing import Any

# Attributes that `train()` and `eval()` set in torch and Flax NNX, with their value in evaluation.
FLAGS = {"training": False, "deterministic": True, "use_running_average": True}


class Mode:
    """Follows the first flag of a model, which stands for the whole."""

    def __init__(self, holder: Any, flag: str) -> None:
        self._holder, self._flag = holder, flag
        self._built_to_evaluate = self._is_evaluating()
        self._seen: set[bool] = set()  # whether it was evaluating, at each step
        self._since, self._step = math.inf, -1  # the first step of the present evaluation, and the latest step

    @property
    def has_trained(self) -> bool:
        return False in self._seen

    def _is_evaluating(self) -> bool:
        return getattr(self._holder, self._flag, None) is FLAGS[self._flag]

    def on_restored(self, has_trained: bool) -> None:
        self._seen |= {False} if has_trained else set()
        if self._is_evaluating() != self._built_to_evaluate:  # the switch was saved
            self._seen, self._since = {False, True}, -math.inf

    def on_step(self, step: int, *, resumed: bool) -> None:
        if not resumed:
            is_evaluating, self._step = self._is_evaluating(), step
            self._since = min(step, self._since) if is_evaluating else math.inf
            if is_evaluating and self._built_to_evaluate and self.has_trained:
                return  # an evaluation within a run that trains from its start
            self._seen.add(is_evaluating)

    def passing(self) -> bool | None:
        """If the model's mode is not state, whether that is evaluation. Flags that were set so are not saved."""
        if self._is_evaluating():
            return None if self.has_trained and self._since < self._step else True
        return False if self._built_to_evaluate and True not in self._seen else None
