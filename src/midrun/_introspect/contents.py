"""A record of what one object holds. It can tell whether that has changed since, and put it back in place.

`rollback.RestorePoint` combines many such records.
"""

import operator
from collections import deque
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xxhash

from midrun._introspect import rng
from midrun._introspect.digests import HASHED_BYTES, digest, is_large, rng_digest, stream_position
from midrun._introspect.kinds import SCALARS, Kind, is_buffer, kind_of
from midrun._introspect.walk import assign, members, remove, sample, set_items


class Contents:
    """What an object holds, one level deep.

    For a container or an ordinary object, that is which objects its members are; for an array, its values; and for an
    RNG, its state. An iterator's position can be compared, but not put back.

    Args:
        obj: the object to record.
        copies: if False, an array is only hashed, so it can be compared but not put back.
        sampled: compare only some rows of an array, or a `sample` of a container's items.

    Attributes:
        then: the recorded members, values or state. None if they cannot be put back.
    """

    __slots__ = ("_digest", "_sampled", "kind", "obj", "then")

    def __init__(self, obj: Any, *, copies: bool = True, sampled: bool = False) -> None:
        self.obj, self.kind, self._sampled = obj, kind_of(obj), sampled
        self.then: Any = None
        self._digest = self._digest_now()
        if self.kind is Kind.RNG:
            self.then = rng.handle_of(obj).get()
        elif self.kind is Kind.ARRAY:
            if copies and self._digest is not None:
                self.then = obj.copy() if isinstance(obj, np.ndarray) else obj.detach().clone()
        elif is_buffer(obj):
            self.then = obj[:] if copies else None
        elif self.kind is not Kind.STREAM and not sampled:
            self.then = list(obj) if isinstance(obj, list | tuple | set | deque) else dict(members(obj))

    @property
    def is_partial(self) -> bool:
        """Whether this is a writable array of which some rows are not compared."""
        return self._sampled and self._digest is not None and is_large(self.obj, HASHED_BYTES - 1)

    def is_same(self) -> bool:
        if self._sampled or self.kind in (Kind.ARRAY, Kind.RNG, Kind.STREAM) or is_buffer(self.obj):
            return self._digest_now() == self._digest
        return holds(self.obj if type(self.then) is list else members(self.obj), self.then)

    def put_back(self) -> None:
        if self.then is None or self.is_same():
            return
        if self.kind is Kind.RNG:
            rng.handle_of(self.obj).set(self.then)
        elif self.kind in (Kind.ARRAY, Kind.CONTAINER) or is_buffer(self.obj):
            overwrite(self.obj, self.then)
        else:
            now = dict(members(self.obj))
            for key in now.keys() - self.then.keys():
                remove(self.obj, key)
            for key, value in self.then.items():
                if key not in now or now[key] is not value:
                    assign(self.obj, key, value)

    def _digest_now(self) -> Hashable:
        if self.kind is Kind.RNG:
            return rng_digest(self.obj)
        if self.kind is Kind.ARRAY:
            return digest(_some_rows(self.obj) if self._sampled else self.obj)
        if is_buffer(self.obj):
            return xxhash.xxh3_64_intdigest(self.obj)
        if self._sampled:
            return len(self.obj), *(each if type(each) in SCALARS else id(each) for _, each in sample(self.obj))
        return stream_position(self.obj) if self.kind is Kind.STREAM else None


def holds(container: Any, items: Any) -> bool:
    """Whether a container has these very items, in this order. Equal numbers and strings count as the same."""
    if len(container) != len(items) or not _all_same(container, items):
        return False
    return not isinstance(items, Mapping) or _all_same(container.values(), items.values())


def _all_same(now: Any, then: Any) -> bool:
    return all(map(operator.is_, now, then)) or all(map(is_same_value, now, then))


def is_same_value(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in SCALARS and bool(a == b))


def overwrite(obj: Any, contents: Any) -> None:
    """Give an array, container or RNG other contents, in place."""
    if handle := rng.handle(obj):
        handle.set(contents)
    elif isinstance(obj, np.ndarray):
        obj[...] = contents
    elif is_buffer(obj):
        obj[:] = contents if type(obj) is bytearray else type(obj)(obj.typecode, contents)
    elif kind_of(obj) is not Kind.ARRAY:
        set_items(obj, contents)
    elif (obj.shape, obj.dtype) == (contents.shape, contents.dtype):
        obj.data.copy_(contents)
    else:
        obj.data = contents.to(obj.device, copy=True)


def _some_rows(array: Any) -> Any:
    return array[:: 1 + array.nbytes // HASHED_BYTES] if array.ndim else array
