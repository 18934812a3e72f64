"""The cheapest choice for each block that keeps every phase of the step within the budget."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_STATES = 400


class Problem(NamedTuple):
    base: NDArray[np.int64]  # by phase
    usage: list[NDArray[np.int64]]  # for each block, by choice and phase
    costs: list[NDArray[np.float64]]  # for each block, by choice

    def peak(self, picks: list[int]) -> int:
        return int((self.base + sum(usage[pick] for usage, pick in zip(self.usage, picks, strict=True))).max())

    def together_with(self, other: "Problem") -> "Problem":
        usage = [np.hstack(pair) for pair in zip(self.usage, other.usage, strict=True)]
        return Problem(np.hstack([self.base, other.base]), usage, self.costs)


def solve(problem: Problem, budget: int) -> list[int]:
    """The index of each block's choice. If nothing fits the budget, those that need the least memory."""
    if (picks := _within(problem, budget)) is not None:
        return picks
    best = [len(costs) - 1 for costs in problem.costs]
    too_small = budget
    while (peak := problem.peak(best)) - too_small > 1 + peak // 1000:
        if (picks := _within(problem, middle := (too_small + peak) // 2)) is None:
            too_small = middle
        else:
            best = picks
    return best


def _within(problem: Problem, budget: int) -> list[int] | None:
    """Block by block, keeping the partial plans that no other beats in both cost and memory."""
    floors = [usage.min(0) for usage in problem.usage]
    # The blocks to come count with their least.
    levels, spent, picks = (problem.base + sum(floors))[None], np.zeros(1), np.zeros((1, 0), int)
    extras = [usage - floor for usage, floor in zip(problem.usage, floors, strict=True)]
    to_come = np.sum([extra.any(0) for extra in extras], 0)
    for extra, costs in zip(extras, problem.costs, strict=True):
        to_come -= extra.any(0)
        states, choices = np.nonzero(np.stack([(levels + each).max(1) <= budget for each in extra], 1))
        if not len(states):
            return None
        # Only phases that a later block can add to still matter.
        memory = levels[:, to_come > 0].sum(1)[states] + extra[:, to_come > 0].sum(1)[choices]
        spent = spent[states] + costs[choices]
        order = np.lexsort((spent, memory))
        front = order[spent[order] < np.minimum.accumulate(np.append(np.inf, spent[order][:-1]))]
        front = front[np.unique(np.linspace(0, len(front) - 1, _STATES).round().astype(int))]
        levels, spent = levels[states[front]] + extra[choices[front]], spent[front]
        picks = np.column_stack([picks[states[front]], choices[front]])
    return [int(pick) for pick in picks[-1]]
