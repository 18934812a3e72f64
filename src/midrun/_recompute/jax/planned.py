"""Telling each region its policy, while a step is traced under a plan.

A region is known by its function's name and its turn, as in "Block#3". Turns are counted within one call of the plan's
*anchor*: the innermost function of the user's that encloses all its regions. So it does not matter how the step is
wrapped or compiled. The plans in force are part of the key of JAX's caches, so a change of plan traces the step again.
"""

import functools
import math
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, Protocol

import jax

from midrun._errors import warn
from midrun._recompute import sizes

# What a region keeps: one of these, or the products that sum at least so many terms. It is stored, as "keeps".
KEEP, WHOLE = "everything", "nothing"
Choice = int | str

_COUNTS = "__midrun_regions__"
_LIBRARIES = ("jax", "flax", "midrun", "torch", "functools", "contextlib")


@dataclass(frozen=True)
class Decision:
    policy: Any = None
    keeps: bool = False  # so that the region is a plain call
    on_traced: Callable[[Any], None] = lambda program: None


class Decider(Protocol):
    def decide(self, label: str, shapes: sizes.Shapes, stack: list[FrameType]) -> Decision | None:
        """`stack` has the frames of the user's code, outermost first."""


@functools.cache
def _context() -> Any:
    return jax.make_user_context(())


def in_force() -> tuple[Decider, ...]:
    return _context().value if _context.cache_info().currsize else ()


def set_in_force(deciders: tuple[Decider, ...]) -> None:
    """For this thread."""
    _context()(deciders).__enter__()


def decide(fn: Any, arguments: Any) -> Decision:
    if not (deciders := in_force()):
        return Decision()
    shapes = [list(leaf.shape) for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array)]
    stack, frame = list[FrameType](), sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            stack.insert(0, frame)
    decisions = (decider.decide(_label(fn), shapes, stack) for decider in reversed(deciders))
    if (decision := next(filter(None, decisions), None)) is None:
        for plan in (each for each in deciders if isinstance(each, Choices) and each.knows(_label(fn))):
            plan.missed(f"a call of {_label(fn)} from elsewhere")
    return decision or Decision()


def _label(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    if getattr(fn, "__name__", "__call__") in ("__call__", "call"):
        return type(getattr(fn, "__self__", fn)).__name__
    return str(fn.__name__)


def anchor_name(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"


class Choices:
    """A plan in force."""

    def __init__(self, anchor: str, rows: list[dict[str, Any]], step: Any = None) -> None:
        self.anchor, self.step, self._rows = anchor, step, {row["name"]: row for row in rows}
        self._watch, self._has_warned = sizes.Watch(), False

    def missed(self, region: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"the plan for the regions within {self.anchor} does not cover {region}, which is recomputed whole. "
                "If the step has changed, it may exceed its budget: plan again."
            )

    def knows(self, label: str) -> bool:
        return f"{label}#0" in self._rows

    def decide(self, label: str, shapes: sizes.Shapes, stack: list[FrameType]) -> Decision | None:
        if (frame := next((each for each in stack if anchor_name(each) == self.anchor), None)) is None:
            return None
        counts = frame.f_locals.setdefault(_COUNTS, Counter())  # where it lasts just as long as the call
        name = f"{label}#{counts[self, label]}"
        counts[self, label] += 1
        if (row := self._rows.get(name)) is None:
            self.missed(name)
            return Decision()
        self._watch.see(name, row["shapes"], shapes)
        return Decision(keeps=True) if row["keeps"] == KEEP else Decision(policy_of(row["keeps"]))


def policy_of(choice: Choice) -> Any:
    return None if isinstance(choice, str) else keeping_products(choice)


@functools.cache
def keeping_products(least: int) -> Callable[..., bool]:
    """A policy that keeps the products whose elements sum at least so many terms: the dearest for their size."""
    return lambda primitive, *operands, **params: terms(primitive.name, operands, params) >= max(least, 1)


def terms(primitive: str, operands: Any, params: dict[str, Any]) -> int:
    """How many products are summed for one element of the result. 0 for what is no matrix product or convolution."""
    if primitive == "dot_general":
        return math.prod(operands[0].shape[axis] for axis in params["dimension_numbers"][0][0])
    if primitive == "conv_general_dilated":
        kernel = operands[1].shape
        return int(math.prod(kernel) // max(1, kernel[params["dimension_numbers"].rhs_spec[0]]))
    return 0
