"""Noticing that a planned block gets larger inputs than it was planned for."""

from midrun._errors import warn

# The shape of each array among the arguments of one call.
Shapes = list[list[int]]


def covers(planned: Shapes, given: Shapes) -> bool:
    """By each axis, since the same number of tokens in longer sequences needs more memory."""
    remaining = iter(planned)
    return all(
        any(len(each) == len(shape) and all(map(int.__ge__, each, shape)) for each in remaining) for shape in given
    )


class Watch:
    """For one plan. It warns once for each new largest batch, and not for each block that sees it."""

    def __init__(self) -> None:
        self._seen: dict[str, list[Shapes]] = {}  # by block, the larger inputs that it has got
        self._warnings = 0

    def see(self, block: str, planned: list[Shapes], given: Shapes) -> None:
        if any(covers(each, given) for each in (*planned, *self._seen.get(block, ()))):
            return
        (seen := self._seen.setdefault(block, [])).append(given)
        if len(seen) > self._warnings:
            self._warnings += 1
            warn(
                f"{block} got inputs of the shapes {_short(given)}, and its plan is for {_short(planned[0])}, so the "
                "step may exceed its budget. Plan again with the largest batch, padded if batches can be."
            )


def _short(shapes: Shapes) -> str:
    return str(shapes[:6])[1:-1] + ", ..." * (len(shapes) > 6)
