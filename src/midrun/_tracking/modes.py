"""Whether a model is in evaluation mode for a moment or for good.

A save may follow an evaluation, before the loop calls `train()` again, and its resume must go on training. So a whole
model's evaluation mode is saved only once it has followed training and lasted for more than one step.
"""

import math
from typing import Any

# Attributes that `train()` and `eval()` set in torch and Flax NNX, with their value in evaluation.
FLAGS = {"training": False, "deterministic": True, "use_running_average": True}


class Mode:
    """Follows the first flag of a model, which stands for the whole."""

    def __init__(self, holder: Any, flag: str) -> None:
        self._holder, self._flag = holder, flag
        self._was_built_to_train = not self._is_evaluating()
        self.has_trained, self._since, self._step = False, math.inf, -1

    def _is_evaluating(self) -> bool:
        return getattr(self._holder, self._flag, None) is FLAGS[self._flag]

    def on_restored(self, has_trained: bool) -> None:
        self.has_trained = has_trained
        if self._was_built_to_train and self._is_evaluating():
            self.has_trained, self._since = True, -math.inf

    def on_step(self, step: int, *, resumed: bool) -> None:
        if resumed:
            return
        self._step = step
        if self._is_evaluating():
            self._since = min(step, self._since)
        else:
            self.has_trained, self._since = True, math.inf

    def is_passing_evaluation(self) -> bool:
        return self._is_evaluating() and not (self.has_trained and self._since < self._step)
