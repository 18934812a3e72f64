"""Plain Python values as JSON, with nothing lost. Encoding also copies, so it serves as the snapshot."""

import base64
import math
import struct
from collections import deque
from typing import Any

from midrun._errors import CorruptCheckpoint

_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset}


class NotPlain(Exception):
    """The value is, or holds, something other than plain data."""


class MalformedValue(CorruptCheckpoint, ValueError):
    """Values are decoded only when they are needed, which is in many places."""

    def __init__(self, finding: str) -> None:
        super().__init__(f"The checkpoint holds a value that midrun cannot have written ({finding}). Use another copy.")


def encode(value: Any) -> Any:
    kind = type(value)
    if kind is int:
        return value if -(2**63) <= value < 2**63 else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
    if kind is str:
        return value if is_utf8(value) else {"str": _base64(value.encode(errors="surrogatepass"))}
    if value is None or kind is bool:
        return value
    if kind is list:
        return [encode(item) for item in value]
    if kind is tuple:
        return {"tuple": [encode(item) for item in value]}
    if kind is dict:
        return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
    if kind is set or kind is frozenset:
        # Sorted, because a set's own order changes from one process to the next.
        return {kind.__name__: sorted(map(encode, value), key=repr)}
    if kind is bytes or kind is bytearray:
        return {kind.__name__: _base64(value)}
    if kind is complex:
        return {"complex": [encode(value.real), encode(value.imag)]}
    if kind is deque:
        return {"deque": [value.maxlen, [encode(item) for item in value]]}
    raise NotPlain(kind)


def decode(data: Any) -> Any:
    """The inverse of `encode`. Raises `MalformedValue` for anything that it could not have written."""
    if type(data) is list:
        return [decode(item) for item in data]
    if type(data) is not dict:
        return data
    try:
        [(tag, body)] = data.items()
        match tag:
            case "tuple" | "set" | "frozenset":
                return _SEQUENCES[tag](map(decode, body))
            case "dict":
                return {decode(key): decode(item) for key, item in body}
            case "int":
                return int(body, 16)
            case "float":
                return struct.unpack(">d", bytes.fromhex(body))[0]
            case "str":
                return base64.b64decode(body).decode(errors="surrogatepass")
            case "bytes":
                return base64.b64decode(body)
            case "bytearray":
                return bytearray(base64.b64decode(body))
            case "complex":
                return complex(*map(decode, body))
            case "deque":
                return deque(map(decode, body[1]), body[0])
    except MalformedValue:
        raise
    except (TypeError, ValueError, LookupError, OverflowError, struct.error) as error:
        raise MalformedValue(str(error)[:200]) from error
    raise MalformedValue(f"of the kind {tag[:200]!r}")


def is_plain(value: Any) -> bool:
    try:
        encode(value)
    except NotPlain:
        return False
    return True


def is_utf8(text: str) -> bool:
    """False for a string with lone surrogates, such as an undecodable file name."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()
