"""Choosing a policy for each region of a JAX step, so that its compiled temporary memory fits a budget.

One trace finds the regions, and `costs.py` estimates their options. These are put in one order, from no recompute to
the most, in which each plan gives up the memory that is cheapest per byte. A binary search then compiles a few of them.
So estimates decide only the order: the memory of the plan that is returned has been measured by the compiler.
"""

import bisect
import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import jax

from midrun._introspect.kinds import is_a
from midrun._recompute import sizes
from midrun._recompute.jax import costs, planned
from midrun._recompute.plan_text import too_small


def _jitted(step: Any, args: tuple[Any, ...]) -> Any:
    if hasattr(step, "trace") and hasattr(step, "lower"):
        return step
    # Under `jax.jit`, changes to NNX objects would be dropped, and the work for them too.
    if any(is_a(each, "flax.nnx", "Pytree") for each in args):
        from flax import nnx

        return nnx.jit(step)
    return jax.jit(step)


@dataclass(eq=False)
class _Region:
    name: str
    shapes: sizes.Shapes
    options: list[costs.Option] = field(default_factory=list)
    runs: int = 0  # in one backward pass: more than once under `scan`

    def __call__(self, *_: Any, **__: Any) -> bool:
        """As the policy that keeps nothing, by which the region is found again in the step's program."""
        return False


class _Survey:
    """Finds the regions, in one trace."""

    def __init__(self) -> None:
        self.regions: list[_Region] = []
        self.common: list[FrameType] | None = None
        self._counts: Counter[str] = Counter()
        self._options: dict[str, list[costs.Option]] = {}  # by program, since most layers are alike

    def decide(self, label: str, shapes: sizes.Shapes, stack: list[FrameType]) -> planned.Decision:
        self.common = [frame for frame in self.common or stack if frame in stack]
        self.regions.append(region := _Region(f"{label}#{self._counts[label]}", shapes))
        self._counts[label] += 1
        return planned.Decision(region, on_traced=functools.partial(self._estimate, region))

    def _estimate(self, region: _Region, program: Any) -> None:
        if (key := str(program.jaxpr)) not in self._options:
            self._options[key] = costs.options(program)
        region.options = self._options[key]


@contextmanager
def _in_force(decider: planned.Decider) -> Iterator[None]:
    before = planned.in_force()
    planned.set_in_force((decider,))
    try:
        yield
    finally:
        planned.set_in_force(before)


def plan(step: Any, args: tuple[Any, ...], budget: int) -> dict[str, Any]:
    step = _jitted(step, args)
    with _in_force(survey := _Survey()):
        traced = step.trace(*args)
    jaxpr = getattr(traced, "traced", traced).jaxpr.jaxpr  # NNX wraps JAX's
    for equation, times in costs.equations(jaxpr):
        if isinstance(region := equation.params.get("policy"), _Region) and equation.params.get("differentiated"):
            region.runs += times
    regions = survey.regions
    if not survey.common or not any(region.runs for region in regions):
        raise ValueError(
            "The step takes no gradient through a region. Call each layer as midrun.recompute(layer, x), with no "
            "policy of its own, and pass a step that includes jax.grad."
        )
    anchor, survey.common = planned.anchor_name(survey.common[-1]), None
    plain_flops = costs.flops(jaxpr) - sum(region.runs * region.options[-1].flops for region in regions)
    plans = list(_in_order(regions))

    def rows(index: int) -> list[dict[str, Any]]:
        return [_row(region, pick, plain_flops) for region, pick in zip(regions, plans[index], strict=True)]

    @functools.cache
    def peak(index: int) -> int:
        with _in_force(planned.Choices(anchor, rows(index))):
            analysis = step.lower(*args).compile().memory_analysis()
        if analysis is None:
            raise ValueError(f"The {jax.default_backend()} compiler does not report memory. Choose a policy= by hand.")
        return int(analysis.temp_size_in_bytes)

    # The last region's values are needed at once, so recomputing it may even cost memory.
    last_kept = max(index for index, picks in enumerate(plans) if not picks[-1])
    ends = list(dict.fromkeys([0, last_kept, len(plans) - 1]))
    if (fitting := next((index for index in ends if peak(index) <= budget), None)) is None:
        raise ValueError(too_small(budget, min(map(peak, ends))) + " Mark more regions, or use a smaller batch.")
    first = last_kept if fitting > last_kept else 0
    index = bisect.bisect_left(range(fitting), True, first, key=lambda index: peak(index) <= budget)
    return {"budget": budget, "peak": peak(index), "plain": peak(0), "blocks": rows(index), "anchor": anchor}


def _in_order(regions: list[_Region]) -> Iterator[list[int]]:
    """Plans, as the index of each region's option. Of equal moves the first region's wins: it holds memory longest."""
    picks = [0] * len(regions)

    def price(at: int) -> tuple[bool, float]:
        now, then = regions[at].options[picks[at] : picks[at] + 2]
        is_last = at == len(regions) - 1 and regions[at].runs == 1
        return is_last, (then.flops - now.flops) / (now.held - then.held)

    while True:
        yield list(picks)
        if not (movable := [at for at, each in enumerate(regions) if each.runs and picks[at] + 1 < len(each.options)]):
            return
        picks[min(movable, key=price)] += 1


def _row(region: _Region, pick: int, plain_flops: int) -> dict[str, Any]:
    option = region.options[pick]
    names = {0: "keep", 1: "cheap ops"}
    return {
        "name": region.name,
        "choice": "whole block" if option.choice == planned.WHOLE else names.get(pick, "some products too"),
        "keeps": option.choice,
        "shapes": [region.shapes],
        "held": region.runs * option.held,
        "flops": region.runs * option.flops,
        "moved": region.runs * (region.options[0].held - option.held),
        "time": region.runs * option.flops / max(1, plain_flops),
    }
