"""The iterator of a resumable loader.

A resumable loader continues its epoch from one iterator to the next, so it has to notice when the caller means the
epoch to end. This module finds out whether an iterator belongs to a `for` loop, a `zip` or an `itertools.cycle`. It
does so from the caller's frame and the garbage collector, so a hand-written equivalent of those goes unnoticed.
"""

import dis
import gc
import itertools
import sys
import weakref
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

if TYPE_CHECKING:
    from midrun._data.loader import ResumableLoader

T = TypeVar("T")


class LoaderIterator(Generic[T]):
    """The position is kept in the loader, so an iterator that was made before a load continues from the loaded one."""

    _newest: "weakref.ref[LoaderIterator[Any]] | None" = None

    def __init__(self, loader: "ResumableLoader[T]") -> None:
        self._loader = loader
        self.taken_at: int | None = None  # the loader's count of batches when this last took one
        self.failed = self.done = False
        # Iterators that one call makes together, as `zip(a, b)` does, are siblings. The caller's bytecode also shows
        # whether a `for` loop is making this one.
        caller = sys._getframe(2)
        self._call = id(caller), caller.f_lasti
        self.is_for_loop = dis.opname[caller.f_code.co_code[caller.f_lasti]].startswith("GET_")
        newest = None if LoaderIterator._newest is None else LoaderIterator._newest()
        self._siblings: weakref.WeakSet[LoaderIterator[Any]] = weakref.WeakSet()
        if newest is not None and newest._call == self._call and newest.taken_at is None:
            self._siblings = newest._siblings
        self._siblings.add(self)
        LoaderIterator._newest = weakref.ref(self)

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader._loader)

    def __next__(self) -> T:
        if self.done:
            raise StopIteration
        try:
            return self._loader._next(self)
        except StopIteration:
            self.done = True
            for other in self._zipped():
                other.done = True
                other._loader._abandon_epoch()
            raise

    def is_cycled(self) -> bool:
        """Whether an `itertools.cycle` holds this iterator. Slow: it scans all objects."""
        return any(type(holder) is itertools.cycle for holder in gc.get_referrers(self))

    def _zipped(self) -> "list[LoaderIterator[Any]]":
        """The other iterators in the same `zip`. Their epochs end with this one's, as those of bare loaders would."""
        others = [other for other in self._siblings if not other.done]
        if others:
            for inputs in (obj.__reduce__()[1] for obj in gc.get_objects() if type(obj) is zip):
                if any(each is self for each in inputs):
                    return [other for other in others if any(each is other for each in inputs)]
        return []
