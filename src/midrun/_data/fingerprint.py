"""Telling whether two batches are the same, without keeping either. Fingerprints are saved, so do not change them."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xxhash

from midrun._introspect.kinds import is_a
from midrun._introspect.walk import walk_tree

_FORMAT_1_LEVELS = 12  # the first release looked no deeper, and its fingerprints must still match
_BRIEF_ITEMS, _BRIEF_ELEMENTS = 16, 256

Fingerprint = tuple[str, float]


def fingerprint(batch: Any, *, exact: bool = False, levels: float = math.inf, brief: bool = False) -> Fingerprint:
    """A hash of everything except the floats, and a weighted sum of the floats.

    The floats are summed so that they can be compared with a tolerance: another machine may round differently.

    Args:
        batch: any nest of containers, arrays and objects.
        exact: hash the floats too.
        levels: how deep to look.
        brief: use only some elements of each array or list, which is cheap enough to do for every batch.
    """
    digest, sums = xxhash.xxh3_64(), list[float]()

    def inside(level: int, item: Any) -> Iterable[tuple[int, Any]]:
        if level >= levels or is_a(item, "torch", "Tensor"):
            return ()
        if _is_numeric(item):
            array = np.asarray(item)
            return [(level, array.tolist())] if array.dtype.hasobject else ()
        listed = isinstance(item, list | tuple | deque)
        if brief and isinstance(item, list | tuple):
            item = item[:: 1 + len(item) // _BRIEF_ITEMS]
        parts = item if listed else item.items() if isinstance(item, Mapping) else _attributes(item)
        return ((level + 1, part) for part in parts)

    for _, item in walk_tree(0, batch, inside, cuts_cycles=levels == math.inf):
        if is_a(item, "torch", "Tensor"):
            if str(item.layout) != "torch.strided" or item.is_nested or item.is_quantized:
                continue
            item = _some_elements(item) if brief else item
            item = (item.float() if item.is_floating_point() and item.itemsize < 4 else item).numpy(force=True)
        if isinstance(item, str | bytes | int | None):
            digest.update(ascii(item).encode())
        elif exact and isinstance(item, set | frozenset):
            digest.update(ascii(sorted(map(repr, item))).encode())
        elif _is_numeric(item):
            array = _some_elements(np.asarray(item)) if brief else np.asarray(item)
            digest.update(repr(array.shape).encode())
            if array.dtype.kind in "fc" and brief:
                total = float(np.abs(array).sum(dtype=np.float64))
                sums.append(total if math.isfinite(total) else 0.0)
            elif array.dtype.kind in "fc" and not exact:
                values = np.nan_to_num(np.abs(array.reshape(-1)).astype(np.float64), posinf=0.0)
                sums.append(float((values * np.linspace(1, 2, values.size)).sum()))
            elif not array.dtype.hasobject:
                digest.update(array.tobytes())
    return digest.hexdigest(), sum(value * (1 + number / len(sums)) for number, value in enumerate(sums, 1))


def matches(batch: Any, saved: Fingerprint) -> bool:
    """Whether a batch has the saved fingerprint, which the first release may have made."""
    return any(is_close(fingerprint(batch, levels=levels), saved) for levels in (math.inf, _FORMAT_1_LEVELS))


def is_close(a: Fingerprint, b: Fingerprint) -> bool:
    return a[0] == b[0] and math.isclose(a[1], b[1], rel_tol=1e-5)


def _some_elements(array: Any) -> Any:
    """Evenly spaced elements. The stride is odd, so that they do not all come from one column."""
    flat = array.reshape(-1)
    return flat[:: len(flat) // _BRIEF_ELEMENTS | 1]


def _is_numeric(item: Any) -> bool:
    return isinstance(item, float | np.ndarray | np.generic) or hasattr(type(item), "__array_interface__")


def _attributes(item: Any) -> Any:
    return () if callable(item) or isinstance(item, str | bytes | int) else getattr(item, "__dict__", {}).items()
