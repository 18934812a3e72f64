"""An unpickler whose time and memory follow the size of its input.

It is the one in Python, since the one in C allocates whatever a length or a memo index says.
"""

import pickle
from collections import deque
from collections.abc import Callable
from typing import IO, Any

from midrun._interop.files import Malformed

_DEPTH = 64  # hashing a tuple recurses in C, with no guard
_COPIES = (list, dict, set, frozenset, deque, tuple, bytes, bytearray, str)


class _Input:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, start = stream, stream.tell()
        self.end, self.readline = stream.seek(0, 2), stream.readline
        stream.seek(start)

    def read(self, size: int) -> bytes:
        if size > self.end or len(data := self._stream.read(size)) < size:
            raise EOFError
        return data


def _weighing(load: Callable[[Any], None]) -> Callable[[Any], None]:
    def weighed(self: "Bounded") -> None:
        load(self)
        self.weigh(self.stack[-1])

    return weighed


class Bounded(pickle._Unpickler):
    stack: list[Any]
    read: Callable[[int], bytes]
    dispatch = dict(pickle._Unpickler.dispatch)  # noqa: RUF012

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(source := _Input(stream), encoding="utf-8")
        self._most, self._made = 100_000 + 8 * source.end, 0
        self._tuples: dict[int, tuple[Any, int, int]] = {}  # each with its depth, and its size were it unfolded

    def weigh(self, made: Any) -> None:
        """A few bytes can copy a long list, or double a tuple."""
        self._made += len(made) if isinstance(made, _COPIES) else 0
        if type(made) in (tuple, frozenset):
            inner = [self._tuples[id(each)] for each in made if id(each) in self._tuples]
            depth, size = 1 + max((each[1] for each in inner), default=0), len(made) + sum(each[2] for each in inner)
            self._tuples[id(made)] = made, depth, size
            self._made += size
            if depth > _DEPTH:
                raise Malformed(f"its pickle has more than {_DEPTH} levels")
        if self._made > self._most:
            raise Malformed("its pickle has more values than bytes")

    def _load_bytearray(self) -> None:
        self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    dispatch[pickle.BYTEARRAY8[0]] = _load_bytearray  # type: ignore[assignment]


for _name in (
    "TUPLE",
    "TUPLE1",
    "TUPLE2",
    "TUPLE3",
    "FROZENSET",
    "REDUCE",
    "NEWOBJ",
    "NEWOBJ_EX",
    "INST",
    "OBJ",
    "BUILD",
):
    Bounded.dispatch[getattr(pickle, _name)[0]] = _weighing(Bounded.dispatch[getattr(pickle, _name)[0]])
