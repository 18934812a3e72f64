"""An unpickler whose time and memory follow the size of its input.

It is the one in Python, since the one in C allocates whatever a length or a memo index says. A few bytes can also name
a large object again, or double one. So whatever is hashed, passed to a function or returned is first counted, unfolded.
"""

import pickle
from collections import deque
from collections.abc import Callable
from types import FunctionType
from typing import IO, Any

from midrun._io.formats.files import Malformed

_DEPTH = 200  # hashing a tuple recurses in C, with no guard
_ALLOWANCE = 300_000
_ATOMS = frozenset([type(None), bool, float, complex])
_CONTAINERS = (list, tuple, set, frozenset, deque)
# The part of the stack that each of these uses.
_USES = {
    **dict.fromkeys(["REDUCE", "NEWOBJ", "BINPERSID", "BUILD", "STOP"], slice(-1, None)),
    **dict.fromkeys(["ADDITEMS", "FROZENSET", "INST", "OBJ"], slice(None)),
    **dict.fromkeys(["SETITEMS", "DICT"], slice(None, None, 2)),
    "SETITEM": slice(-2, -1),
    "NEWOBJ_EX": slice(-2, None),
}


class _Input:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, start = stream, stream.tell()
        self.end, self.readline = stream.seek(0, 2), stream.readline
        stream.seek(start)

    def read(self, size: int) -> bytes:
        if size > self.end or len(data := self._stream.read(size)) < size:
            raise EOFError
        return data


class Bounded(pickle._Unpickler):
    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(
            source := _Input(stream), encoding="utf-8", errors="surrogateescape"
        )  # Python 2 had bytes as str
        self._left = _ALLOWANCE + 8 * source.end

    def count(self, level: list[Any]) -> None:
        for _ in range(_DEPTH):
            below: list[Any] = []
            for each in level:
                if type(each) in _ATOMS or isinstance(each, type | FunctionType):
                    continue
                known = len(below)
                if type(each) is int:
                    self._left -= each.bit_length() // 64
                elif isinstance(each, str | bytes | bytearray):
                    self._left -= len(each) // 8
                elif isinstance(each, dict):
                    below += (*each, *each.values())
                else:
                    below += each if isinstance(each, _CONTAINERS) else getattr(each, "__dict__", {}).values()
                self._left -= len(below) - known
                if self._left < 0:
                    raise Malformed("its pickle unfolds to far more values than it has bytes")
            if not (level := below):
                return
        raise Malformed(f"its pickle has more than {_DEPTH} levels")

    def _load_bytearray(self) -> None:
        self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))


def _counting(load: Callable[[Any], None], used: slice) -> Callable[[Any], None]:
    def counted(self: Bounded) -> None:
        self.count(self.stack[used])
        load(self)

    return counted


Bounded.dispatch = Bounded.dispatch | {pickle.BYTEARRAY8[0]: Bounded._load_bytearray}  # type: ignore[assignment]
for _name, _used in _USES.items():
    Bounded.dispatch[getattr(pickle, _name)[0]] = _counting(Bounded.dispatch[getattr(pickle, _name)[0]], _used)
