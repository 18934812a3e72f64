"""Telling whether two batches are the same, without keeping one. Fingerprints are saved, so this is format."""

import math
import sys
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

_DEPTH = 12

Fingerprint = tuple[str, float]


def is_a(obj: Any, module: str, name: str) -> bool:
    """Keras's data may come with no torch."""
    return isinstance(obj, getattr(sys.modules.get(module), name, ()))


def fingerprint(batch: Any) -> Fingerprint:
    """A digest of all but the floats, and a weighted sum of those: another machine may round them otherwise."""
    digest, sums = xxhash.xxh3_64(), list[float]()

    def visit(item: Any, depth: int) -> None:
        if is_a(item, "torch", "Tensor"):
            if str(item.layout) != "torch.strided" or item.is_nested or item.is_quantized:
                return
            item = (item.float() if item.is_floating_point() and item.itemsize < 4 else item).numpy(force=True)
        if isinstance(item, str | bytes | int | None):
            digest.update(ascii(item).encode())
        elif isinstance(item, float | np.ndarray | np.generic) or hasattr(type(item), "__array_interface__"):
            array = np.asarray(item)
            digest.update(repr(array.shape).encode())
            if array.dtype.kind in "fc":
                values = np.nan_to_num(np.abs(array.reshape(-1)).astype(np.float64), posinf=0.0)
                sums.append(float((values * np.linspace(1, 2, values.size)).sum()))
            elif array.dtype.hasobject:
                visit(array.tolist(), depth)
            else:
                digest.update(array.tobytes())
        elif depth:
            listed = isinstance(item, list | tuple | deque)
            parts = item if listed else item.items() if isinstance(item, Mapping) else _attributes(item)
            for part in parts:
                visit(part, depth - 1)

    visit(batch, _DEPTH)
    return digest.hexdigest(), sum(value * (1 + number / len(sums)) for number, value in enumerate(sums, 1))


def alike(a: Fingerprint, b: Fingerprint) -> bool:
    return a[0] == b[0] and math.isclose(a[1], b[1], rel_tol=1e-5)


def _attributes(item: Any) -> Any:
    return () if callable(item) else getattr(item, "__dict__", {}).items()
