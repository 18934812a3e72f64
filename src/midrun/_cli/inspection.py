"""`show`, `verify` and `diff`: what they find, as plain values. Arrays are read a part at a time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from midrun._array import dtypes
from midrun._errors import explained
from midrun._io import read, tree
from midrun._io.plan_read import Advance
from midrun._io.source import Source
from midrun._io.tree import Branch, Saved, Value


def leaves(source: Source) -> dict[str, Saved]:
    return dict(tree.leaves(source.tree))


def describe(source: Source, leaf: Saved) -> dict[str, Any]:
    if type(leaf) is int:
        info = source.info(leaf)
        return {"dtype": info.dtype, "shape": list(info.shape), "bytes": source.size_of(leaf)}
    return {
        "value": source.decode(leaf.value)
        if type(leaf) is Value
        else leaf.container({})
        if type(leaf) is Branch
        else None
    }


def statistics(source: Source, name: str, array: int, advance: Advance) -> dict[str, Any]:
    """The range is that of the finite values; of complex ones, of their size."""
    low, high, nan, infinite = math.inf, -math.inf, 0, 0
    for part in _parts(source, name, array, advance) if dtypes.category(source.info(array).dtype) else ():
        part = np.abs(part) if part.dtype.kind == "c" else part if part.dtype.kind in "iub" else part.astype(np.float64)
        finite = part[np.isfinite(part)]
        nan, infinite = nan + int(np.isnan(part).sum()), infinite + int(np.isinf(part).sum())
        if finite.size:
            low, high = min(low, finite.min().item()), max(high, finite.max().item())
    return {"min": low if low <= high else None, "max": high if low <= high else None, "nan": nan, "inf": infinite}


def verify(source: Source, advance: Advance) -> bool:
    with explained(f"read {source.folder}"):
        return source.verify(advance)


def differences(a: Source, b: Source, advance: Advance) -> Iterator[dict[str, Any]]:
    left, right = leaves(a), leaves(b)
    for name in left | right:
        if name not in left or name not in right:
            yield {"name": name, "kind": "only in the first" if name in left else "only in the second"}
            continue
        x, y = left[name], right[name]
        one, other = describe(a, x), describe(b, y)
        found = {"name": name, "first": one, "second": other}
        if type(x) is not int or type(y) is not int:
            # By repr, since 1 == 1.0 and nan != nan.
            if repr(one) != repr(other):
                yield found | {"kind": "value"}
        elif one["shape"] != other["shape"]:
            yield found | {"kind": "shape"}
        else:
            gap = _gap(_parts(a, name, x, advance), _parts(b, name, y, lambda _: None), one["dtype"], other["dtype"])
            if gap["elements"] or one["dtype"] != other["dtype"]:
                yield found | {"kind": "elements" if one["dtype"] == other["dtype"] else "dtype"} | gap


def _gap(left: Iterator[NDArray[Any]], right: Iterator[NDArray[Any]], one: str, other: str) -> dict[str, Any]:
    """How many elements differ, by how much at most, and the norm of the difference over that of the first."""
    numeric = dtypes.category(one) and dtypes.category(other)
    count, largest, squares, scale = 0, 0.0, 0.0, 0.0
    for x, y in zip(left, right, strict=True) if numeric or one == other else ():
        unequal = None
        if one == other:
            # By bits, so that NaN equals itself.
            carrier = f"u{x.itemsize}" if x.itemsize in (1, 2, 4, 8) else f"V{x.itemsize}"
            unequal = x.view(carrier) != y.view(carrier)
        with np.errstate(all="ignore"):
            if numeric:
                wide = np.complex128 if "c" in (x.dtype.kind, y.dtype.kind) else np.float64
                x = x.astype(wide)
                scale += float(np.vdot(finite := x[np.isfinite(x)], finite).real)
                if unequal is None or unequal.any():
                    y = y.astype(wide)
                    unequal = (x != y) & ((x == x) | (y == y)) if unequal is None else unequal
                    gap = np.abs(x[unequal] - y[unequal])
                    if dtypes.category(one) == dtypes.category(other) == "int":
                        gap = np.maximum(gap, 1)  # beyond what a float tells apart
                    largest, squares = float(np.max(gap, initial=largest)), squares + float(gap @ gap)
        count += 0 if unequal is None else int(unequal.sum())
    return {"elements": count, "largest": largest, "relative": math.sqrt(squares / scale) if scale else None}


def _parts(source: Source, name: str, array: int, advance: Advance) -> Iterator[NDArray[Any]]:
    with explained(f"read {source.folder}"):
        for part in read.parts(source, name, array):
            advance(part.nbytes)
            yield part
