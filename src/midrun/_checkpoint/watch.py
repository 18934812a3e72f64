"""Which arrays of a save are scanned for NaN and infinity, and which of what is found could mean a diverged model.

Infinity counts only in weights, since masks, observers' ranges and best scores hold it by design. Where no library
says which arrays are weights, as in a JAX pytree, any may be. NaN counts in other arrays too, such as a norm's
statistics and an optimizer's moments, but not in a lone number, such as the loss of a step that overflowed.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from midrun._array.slices import Shape
from midrun._io import names, nonfinite
from midrun._io.snapshot import Piece, Snapshot


class Finding(NamedTuple):
    name: str
    shape: Shape
    has_nan: bool  # otherwise only infinity
    is_weight: bool  # for certain
    cannot_be_by_design: bool  # it has NaN, and is a weight; or no weights are known, and most of the state has NaN


class Watch:
    """The names are those of `Flattened`. This runs in the background."""

    def __init__(self, weights: Sequence[str] = (), may_overflow: Sequence[str] = ()) -> None:
        self._weights, self._may_overflow = weights, may_overflow

    def mark(self, snapshot: Snapshot) -> None:
        """Before its packs are hashed."""
        ignored = tuple(f"{name}/" for name in [names.INTERNAL, *self._may_overflow])
        for pack in snapshot.packs:
            pack.checksums = None  # of a comparison with the step that this one replaces
            for piece in pack.pieces:
                piece.is_scanned = not piece.name.startswith(ignored)

    def findings(self, snapshot: Snapshot, pieces: Iterable[Piece]) -> list[Finding]:
        """Among the pieces that this rank has stored. Weights come first, and then the order is that of the state."""
        worst: dict[str, int] = {}
        for piece in pieces:
            if piece.worst:
                worst[piece.name] = max(piece.worst, worst.get(piece.name, 0))
        if not worst:
            return []
        weights, found = set(self._weights), []
        arrays = list(zip(snapshot.names, snapshot.arrays, strict=True))
        sizes = {
            name: math.prod(info.shape)
            for name, info in arrays
            if info.dtype in nonfinite.LAYOUTS and not name.startswith(names.INTERNAL)
        }
        has_only_numbers = max(sizes.values()) == 1
        with_nan = sum(size for name, size in sizes.items() if worst.get(name) == nonfinite.NAN)
        is_mostly_nan = not weights and 2 * with_nan > sum(sizes.values())
        for name, info in arrays:
            if name not in worst:
                continue
            # A quantized parameter is a branch of arrays.
            is_weight, has_nan = name in weights or name.rpartition("/")[0] in weights, worst[name] == nonfinite.NAN
            is_number = math.prod(info.shape) == 1
            may_be_weight = not weights and not is_number
            if is_weight or may_be_weight or (has_nan and (has_only_numbers or not is_number)):
                found.append(Finding(name, info.shape, has_nan, is_weight, has_nan and (is_weight or is_mostly_nan)))
        return sorted(found, key=lambda each: not each.is_weight)
