"""What a `Checkpointer` tells code that follows its run, such as the resume test of `midrun check`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from midrun._checkpoint.save import SaveInfo
from midrun._distributed.collective import Collective


@dataclass(frozen=True)
class Paused:
    """The training loop, held inside `save` after a step that a subscriber asked for is durable."""

    step: int
    state: Any
    changed_attributes: dict[str, str]  # with `audits`: a digest of each that training has changed, saved or not
    start_collective: Callable[[], Collective]


class Subscriber:
    """Follows one Checkpointer, on every rank."""

    audits = False  # whether it wants `Paused.changed_attributes`, which costs time

    def on_resume(self, step: int) -> None:
        """`resume` is about to return this step."""

    def on_step(self, step: int) -> bool:
        """At each call of `save`. Returning True forces the save, and `on_pause` follows."""
        return False

    def on_commit(self, info: SaveInfo) -> None:
        """In the background, when a step is durable and before retention can delete it."""

    def on_pause(self, paused: Paused) -> None:
        """Not after a save that went aside because the loop was interrupted."""


# Each makes a subscriber for every Checkpointer that this process creates from now on.
FOR_EVERY_RUN: list[Callable[[], Subscriber]] = []
