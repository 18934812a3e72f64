"""Leaf names: one segment for each step of the path, joined by "/", so that no two paths share a name."""

import difflib
import heapq
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, unquote

INTERNAL = "@midrun"
ATTRIBUTES = "attributes"  # below that
CUDNN = "cudnn"  # within it too: says that a GPU's RNG state has cuDNN's at its end

_SPECIAL = re.compile("^[#@]|[%/\ud800-\udfff]")
_WORD = re.compile(r"[^\W_]+")


def segment(key: Any) -> str:
    """The segment for a plain dict key."""
    if type(key) is not str:
        return "#" + _escape(_spell(key))
    return _escape(key) if key else "%"


def are_segments(keys: list[Any]) -> bool:
    """A quick test of many at once. False leaves it open."""
    if set(map(type, keys)) != {str} or "" in keys:
        return False
    text = "".join(keys)
    return text.isascii() and not any(special in text for special in "#@%/")


def string_key(segment: str) -> str:
    """The inverse of `segment`, for one that does not start with "#"."""
    return "" if segment == "%" else unquote(segment, errors="surrogatepass")


def join(name: str, segment: str) -> str:
    return f"{name}/{segment}" if name else segment


def closest(wanted: list[str], among: Iterable[str], count: int, cutoff: float = 0.6) -> list[list[str]]:
    """For each wanted name, the most similar ones. `difflib` is slow, so it sees only those with words in common."""
    words = {name: set(_WORD.findall(name)) for name in among}
    found = []
    for name in wanted:
        own = set(_WORD.findall(name))
        near = heapq.nlargest(200, words, key=lambda other: len(own & words[other]))
        found.append(difflib.get_close_matches(name, near, count, cutoff))
    return found


def _escape(text: str) -> str:
    if _SPECIAL.search(text) is None:
        return text
    return _SPECIAL.sub(lambda match: quote(match[0], safe="", errors="surrogatepass"), text)


def _spell(key: Any) -> str:
    """Like `repr`, but the same in every process and Python version."""
    if type(key) is tuple:
        return f"({','.join(map(_spell, key))})"
    if type(key) is frozenset:
        return f"{{{','.join(sorted(map(_spell, key)))}}}"
    if type(key) is int and key.bit_length() > 1024:
        return hex(key)
    return ascii(key)
