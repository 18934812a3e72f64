"""Where a run is in the stock trainer's loop, and how to make that loop go on from there.

The loop works out its first epoch and step from `global_step` alone. That is wrong for a stream that has been through
several passes, for an epoch that a callback has ended, and after a save on an epoch's last step, where it would skip
that epoch's evaluation. So for a moment it is shown another `global_step`, from which it works out the right place.
"""

import sys

from msgspec import Struct


class Position(Struct):
    """The names of the fields are stored."""

    epoch: int = 0
    steps: int = 0  # in that epoch
    has_ended: bool = False  # whether the end of the epoch has been logged and evaluated
    is_cut_short: bool = False  # whether that was because training was told to stop in its middle
    epoch_stop: bool = False  # whether a callback has asked to end the epoch
    early_stop: bool = False  # whether a callback has stopped training at a log, an evaluation or the end of an epoch
    evaluated: list[str] = []  # the keys of the evaluation loaders with persistent workers that have run
    is_whole: bool = True  # False with `save_only_model`


class Entry(Struct):
    """How the loop goes on."""

    global_step: int  # what it is shown
    is_in_epoch: bool  # whether it enters an epoch that has begun already
    only_ends_it: bool = False  # whether that epoch has no more steps


def entry(position: Position, steps_per_epoch: int, *, is_over: bool, restarts_epoch: bool) -> Entry:
    """`is_over`: the run has reached `max_steps` or stopped early. `restarts_epoch` is for `ignore_data_skip`."""
    first = position.epoch * steps_per_epoch
    if position.has_ended and is_over:
        return Entry(sys.maxsize * steps_per_epoch, is_in_epoch=False)
    if position.has_ended and not position.is_cut_short:
        return Entry(first + steps_per_epoch, is_in_epoch=False)
    only_ends_it = is_over or position.epoch_stop or position.steps >= steps_per_epoch
    if restarts_epoch and not only_ends_it:
        return Entry(first, is_in_epoch=False)
    return Entry(first + min(position.steps, steps_per_epoch - 1), is_in_epoch=True, only_ends_it=only_ends_it)
