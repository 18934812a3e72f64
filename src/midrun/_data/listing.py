"""The order of a dataset's files. `os.listdir`, `glob` and sets give another on another disk or in another process."""

import os
import re
from typing import Any

import numpy as np
import xxhash

from midrun._data.attributes import reachable

_FILE = re.compile(r".*[^\s.]\.[A-Za-z]\w{0,11}|[^\s]*/[^\s]+")


def file_order(dataset: Any, length: int | None) -> str | None:
    """A digest of how each list of file names is ordered, which stays the same if the files move. None with no list.

    A list of other strings counts if it has one for each sample, as a list of ids does.
    """
    digests = set()
    for obj in reachable(dataset).values():
        is_list = isinstance(obj, list | tuple) or (isinstance(obj, np.ndarray) and obj.ndim == 1)
        if not is_list or len(obj) < 2 or (first := _name(obj[0])) is None:
            continue
        is_file = len(first) < 1024 and _FILE.fullmatch(first)
        if (is_file or len(obj) == length) and None not in (listed := list(map(_name, obj))):
            order = sorted(range(len(listed)), key=listed.__getitem__)  # type: ignore[arg-type]
            digests.add(xxhash.xxh3_64_hexdigest(np.array(order, "<i8").tobytes()))
    return xxhash.xxh3_64_hexdigest(" ".join(sorted(digests)).encode()) if digests else None


def _name(item: Any) -> str | None:
    """Of a file, or of a record such as (file, label)."""
    parts = item.values() if type(item) is dict else item[:1] if isinstance(item, tuple | list) else [item]
    return next((str(part) for part in parts if isinstance(part, str | os.PathLike)), None)
