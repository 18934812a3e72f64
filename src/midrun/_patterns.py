"""The one pattern language, for the names of leaves and of modules.

    *        any text within one segment of the name
    **       any text; `**/` is any number of whole segments, or none
    {field}  like `*`, but not empty, and the same text wherever the field stands

Leaf names have "/" between their segments, and module names have ".".
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property


class Pattern:
    """Its `holes` are its wildcards, which are known by their order, and its fields, which are known by name."""

    def __init__(self, text: str, separator: str = "/") -> None:
        self.text, self._separator = text, separator
        self._parts = re.split(rf"(\*\*{re.escape(separator)}|\*\*|\*|\{{\w+\}})", text)
        stars = itertools.count()
        self.holes = [hole if hole[0] == "{" else f"*{next(stars)}" for hole in self._parts[1::2]]
        self.prefix = self._parts[0]  # what every match starts with

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        return re.compile(f"{self._expression()}({re.escape(self._separator)}.*)?", re.DOTALL)

    def match(self, name: str) -> tuple[dict[str, str], str] | None:
        """What each hole stands for, and the rest of a name that lies below the pattern."""
        if not self.holes:  # the empty pattern stands for the root, which everything lies below
            rest = name.removeprefix(self.text)
            fits = not self.text or (name.startswith(self.text) and rest[:1] in ("", self._separator))
            return ({}, rest.lstrip(self._separator)) if fits else None
        if (found := self._regex.fullmatch(name)) is None:
            return None
        *texts, rest = found.groups()
        return dict(zip(dict.fromkeys(self.holes), texts, strict=True)), (rest or "").lstrip(self._separator)

    def matches_whole(self, name: str) -> bool:
        return re.fullmatch(self._expression(), name, re.DOTALL) is not None

    def fill(self, bound: dict[str, str]) -> str:
        holes = iter(self.holes)
        return "".join(bound[next(holes)] if number % 2 else part for number, part in enumerate(self._parts))

    def _expression(self) -> str:
        """As a regular expression, with one group for each hole."""
        separator = re.escape(self._separator)
        wildcards = {f"**{self._separator}": f"(?:.*{separator})?", "**": ".*", "*": f"[^{separator}]*?"}
        pieces = [re.escape(part) for part in self._parts]
        for number, (hole, spelled) in enumerate(zip(self.holes, self._parts[1::2], strict=True)):
            first = self.holes.index(hole)
            body = wildcards.get(spelled, f"[^{separator}]+?")
            pieces[2 * number + 1] = f"(?P<g{first}>{body})" if first == number else f"(?P=g{first})"
        return "".join(pieces)


class Patterns:
    """Many patterns. A name is tried only on those whose prefix it has, so listing every leaf takes linear time."""

    def __init__(self, patterns: Iterable[Pattern], *, empty_is_all: bool = False) -> None:
        """Unless `empty_is_all`, the empty pattern matches only the root: it is a common default for "none"."""
        self._empty_is_all = empty_is_all
        self._by_prefix: dict[str, list[tuple[int, Pattern]]] = {}
        for number, pattern in enumerate(patterns):
            self._by_prefix.setdefault(pattern.prefix, []).append((number, pattern))
        self._lengths = {len(prefix) for prefix in self._by_prefix}

    def matches(self, name: str) -> Iterator[tuple[int, dict[str, str], str]]:
        """In the patterns' order: the number of each that matches, and what its `match` gives."""
        prefixes = (name[:length] for length in self._lengths if length <= len(name))
        for number, pattern in sorted(each for prefix in prefixes for each in self._by_prefix.get(prefix, ())):
            if (pattern.text or not name or self._empty_is_all) and (found := pattern.match(name)):
                yield number, *found


def as_patterns(given: str | Iterable[str], argument: str) -> tuple[str, ...]:
    listed = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(pattern, str) for pattern in listed):
        raise TypeError(f"{argument} takes patterns, such as ['model/head.*'] or '**'; got {given!r}.")
    return listed


def matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """A test for the leaf names that match one of the patterns, or lie below a name that does."""
    if not (listed := [Pattern(text) for text in patterns]):
        return lambda name: False
    indexed = Patterns(listed)
    return lambda name: any(indexed.matches(name))
