"""Comparing the whole of a dataset's long container, large array or DataFrame.

The walkers follow only a sample of such an object, so that a save stays quick. A `FullDigest` notices changes outside
that sample. It can only tell that something has changed, and cannot put it back.
"""

import pickle
import sys
from collections.abc import Collection, Hashable
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash

from midrun._introspect import compat
from midrun._introspect.digests import digest, is_large, rng_digest
from midrun._introspect.kinds import Kind, is_shared, is_table, kind_of
from midrun._introspect.walk import members

# The cost of hashing is estimated in one unit: the bytes of an array that could be hashed in the same time.
_QUICK, _PER_PICKLED_BYTE, _PER_OBJECT, _PER_CELL = 16 << 20, 16, 32 << 10, 1000


class FullDigest:
    """A digest of everything that `obj` holds, without looking inside the objects whose ids are in `stop`.

    If hashing takes only a millisecond or two, `is_same` hashes again at each call. Otherwise `is_same` just reports
    what `compare` has found, and a save calls `compare` in the background.
    """

    def __init__(self, obj: Any, stop: Collection[int] = ()) -> None:
        self._obj, self._stop, self.has_changed = obj, stop, False
        self._digest, work = _Hasher(stop).run(obj)
        self._is_quick = work <= _QUICK

    def is_same(self) -> bool:
        return self._matches() if self._is_quick else not self.has_changed

    def compare(self) -> bool:
        """Do the slow comparison. True if it finds a change that `is_same` did not know of yet."""
        if self._is_quick or self.has_changed:
            return False
        self.has_changed = not self._matches()
        return self.has_changed

    def _matches(self) -> bool:
        try:
            return _Hasher(self._stop).run(self._obj)[0] == self._digest
        except RuntimeError:  # a container changed its size as it was read
            return False


class _Hasher(pickle.Pickler):
    """Hashes by pickling, because the pickler goes through built-in containers at C speed. Nothing is unpickled."""

    def __init__(self, stop: Collection[int]) -> None:
        super().__init__(self)
        self._hash, self._work, self._stop, self._queue = xxhash.xxh3_64(), 0, stop, list[Any]()

    def run(self, root: Any) -> tuple[int, int]:
        self._queue.append(root)
        while self._queue:
            self.dump(self._queue.pop())
        return self._hash.intdigest(), self._work

    def write(self, data: Any) -> None:
        self._hash.update(data)
        self._work += len(data) * _PER_PICKLED_BYTE

    def reducer_override(self, obj: Any) -> Any:
        if obj is int:
            return NotImplemented
        self._work += _PER_OBJECT
        return int, (hash(self._summary(obj)),)

    def _summary(self, obj: Any) -> Hashable:
        if is_table(obj):
            self._work += obj.size * _PER_CELL
            return digest(_row_hashes(obj)), tuple(map(repr, getattr(obj, "columns", ())))
        match kind_of(obj):
            case Kind.ARRAY if is_large(obj) and not _is_in_memory(obj):
                return None if isinstance(obj, np.ndarray) else compat.tensor_version(obj)
            case Kind.ARRAY:
                self._work += obj.nbytes if is_large(obj, 0) else 0
                return digest(obj)
            case Kind.RNG:
                return rng_digest(obj)
            case Kind.CONTAINER | Kind.OBJECT if id(obj) not in self._stop and not is_shared(members(obj).values()):
                self._queue.append(dict(members(obj)))
            case Kind.OPAQUE if isinstance(obj, np.generic):
                return obj.tobytes()
            case Kind.OPAQUE if isinstance(obj, Hashable):  # such as a path or a date
                with suppress(TypeError):
                    return hash(obj)
        return id(obj)


def _row_hashes(table: Any) -> Any:
    hashes = sys.modules["pandas"].util.hash_pandas_object
    try:
        return hashes(table).to_numpy(copy=True)
    except TypeError:  # its cells are lists
        return hashes(table.astype(str)).to_numpy(copy=True)


def _is_in_memory(array: Any) -> bool:
    """Whether it is a NumPy array that owns its memory, and so is safe to read in full.

    Any other array may be a huge mapped file, or overlapping windows onto a smaller one. A tensor does not tell, so its
    version counter is used instead.
    """
    if not isinstance(array, np.ndarray):
        return False
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    return bool(owner.flags.owndata and owner.nbytes >= array.nbytes)
