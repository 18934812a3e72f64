"""How a region is run, and whether it is being run again."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

FIRST_CALLS = 2  # how many of a region's calls are checked in detail

# Gives two context managers: one for the forward pass, and one for the second run. torch calls it `context_fn`.
Contexts = Callable[[], tuple[AbstractContextManager[Any], AbstractContextManager[Any]]]


def no_contexts() -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
    return nullcontext(), nullcontext()


@dataclass(frozen=True)
class Options:
    check: bool | None = None
    contexts: Contexts = no_contexts
    engine: dict[str, Any] = field(default_factory=dict)  # the keywords of Transformer Engine's `checkpoint`
    policy: Callable[..., Any] | None = None  # JAX's

    def __post_init__(self) -> None:
        if self.check is not None and not isinstance(self.check, bool):
            raise TypeError(f"check is True (in detail), False (not at all) or None (the default); got {self.check!r}.")
        if self.policy is not None and not callable(self.policy):
            raise TypeError(f"policy is one of jax.checkpoint_policies, such as dots_saveable; got {self.policy!r}.")


class _Thread(threading.local):
    recomputing = False
    depth = 0  # how many regions are running, one within another


thread = _Thread()


def enter_region(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    thread.depth += 1
    try:
        return fn(*args, **kwargs)
    finally:
        thread.depth -= 1
