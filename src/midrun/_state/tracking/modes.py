"""Deciding whether a model's `train()` or `eval()` mode is state.

Usually it is not. A save may come right after an evaluation, before the loop has called `train()` again, and a resume
from it must go on training. And if one script calls `train()` after `resume`, another that loads its checkpoint must
not find its model in training mode.

So the mode is saved only if the model was seen, at some step, in the mode that it was built in, and has been switched
since. A switch to evaluation must also have lasted for more than one step.
"""

import math
from typing import Any

# Attributes that `train()` and `eval()` set in torch and Flax NNX, with their value in evaluation.
FLAGS = {"training": False, "deterministic": True, "use_running_average": True}


class TrainEvalMode:
    """Follows the flag of a model's outermost layer, which stands for the whole model."""

    def __init__(self, holder: Any, flag: str) -> None:
        self._holder, self._flag = holder, flag
        self._built_to_evaluate = self._is_evaluating()
        self._modes_seen: set[bool] = set()  # those that it has had at some step: True for evaluation
        self._evaluating_since, self._step = (
            math.inf,
            -1,
        )  # the first step of the present evaluation, and the latest step

    @property
    def has_trained(self) -> bool:
        return False in self._modes_seen

    def _is_evaluating(self) -> bool:
        return getattr(self._holder, self._flag, None) is FLAGS[self._flag]

    def on_restored(self, has_trained: bool) -> None:
        self._modes_seen |= {False} if has_trained else set()
        if self._is_evaluating() != self._built_to_evaluate:  # the switch was saved
            self._modes_seen, self._evaluating_since = {False, True}, -math.inf

    def on_step(self, step: int, *, resumed: bool) -> None:
        if not resumed:
            is_evaluating, self._step = self._is_evaluating(), step
            self._evaluating_since = min(step, self._evaluating_since) if is_evaluating else math.inf
            if is_evaluating and self._built_to_evaluate and self.has_trained:
                return  # an evaluation within a run that trains from its start
            self._modes_seen.add(is_evaluating)

    def temporary_mode(self) -> bool | None:
        """None if the model's present mode is state. Otherwise that mode: True for evaluation, False for training.

        Flags that have changed to a temporary mode are not saved.
        """
        if self._is_evaluating():
            return None if self.has_trained and self._evaluating_since < self._step else True
        return False if self._built_to_evaluate and True not in self._modes_seen else None
