"""Detecting that a dataset lists its files in another order.

`os.listdir`, `glob` and sets may give another order on another disk or in another process. A saved position would then
point at other samples.
"""

import os
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash

from midrun._errors import POSITION_ADVICE
from midrun._introspect.kinds import Kind, is_a, is_shared, kind_of
from midrun._introspect.walk import members, sample, walk

FILE_ORDER_ADVICE = f"The dataset lists its files in another order, as os.listdir and glob may. {POSITION_ADVICE}"
_FILE = re.compile(r".*[^\s.]\.[A-Za-z]\w{0,11}|[^\s]*/[^\s]+")


def file_order(dataset: Any, length: int | None) -> str | None:
    """A digest of the order of each list of file names in a dataset, or None if it has no such list.

    Only the order counts, so the digest stays the same if the files move. A list of other strings is included if it has
    `length` items, one for each sample, as a list of ids does.
    """
    digests = set()
    for _, obj in walk([(None, dataset)], _inside):
        is_list = isinstance(obj, list | tuple) or (isinstance(obj, np.ndarray) and obj.ndim == 1)
        if not is_list or len(obj) < 2 or (first := _name(obj[0])) is None:
            continue
        is_file = len(first) < 1024 and _FILE.fullmatch(first)
        if (is_file or len(obj) == length) and None not in (listed := list(map(_name, obj))):
            order = sorted(range(len(listed)), key=listed.__getitem__)  # type: ignore[arg-type]
            digests.add(xxhash.xxh3_64_hexdigest(np.array(order, "<i8").tobytes()))
    return xxhash.xxh3_64_hexdigest(" ".join(sorted(digests)).encode()) if digests else None


def _inside(_: None, obj: Any) -> Iterable[tuple[None, Any]]:
    if kind_of(obj) is Kind.CONTAINER:
        return ((None, item) for _, item in sample(obj))
    if kind_of(obj) is not Kind.OBJECT and not is_a(obj, "torch.utils.data", "Dataset"):
        return ()
    # A tokenizer's or a logger's lists say nothing of the samples.
    is_data = (
        hasattr(type(obj), "__getitem__")
        or hasattr(type(obj), "__iter__")
        or not (callable(obj) or is_shared(members(obj).values()))
    )
    return ((None, value) for value in members(obj).values()) if is_data else ()


def _name(item: Any) -> str | None:
    """The file name in a list's item, which is a name or a record such as (file, label)."""
    parts = item.values() if type(item) is dict else item[:1] if isinstance(item, tuple | list) else [item]
    return next((str(part) for part in parts if isinstance(part, str | os.PathLike)), None)
