"""The one pattern language, for the names of leaves and of modules.

    *        any text within one segment of the name
    **       any text; `**/` is any number of whole segments, or none
    {field}  like `*`, but not empty, and the same text wherever the field stands

Leaf names have "/" between their segments, and module names have ".".
"""

import itertools
import re
from collections.abc import Callable, Iterable


class Pattern:
    """Its `holes` are its wildcards, which are known by their order, and its fields, which are known by name."""

    def __init__(self, text: str, separator: str = "/") -> None:
        self.text, self._separator = text, separator
        self._parts = re.split(rf"(\*\*{re.escape(separator)}|\*\*|\*|\{{\w+\}})", text)
        stars = itertools.count()
        self.holes = [hole if hole[0] == "{" else f"*{next(stars)}" for hole in self._parts[1::2]]
        # The empty pattern stands for the root, which everything lies below.
        below = f"({re.escape(separator)}.*)?" if text else "(.*)"
        self._regex = re.compile(self.expression("g") + below, re.DOTALL)

    def match(self, name: str) -> tuple[dict[str, str], str] | None:
        """What each hole stands for, and the rest of a name that lies below the pattern."""
        if (found := self._regex.fullmatch(name)) is None:
            return None
        *texts, rest = found.groups()
        return dict(zip(dict.fromkeys(self.holes), texts, strict=True)), (rest or "").lstrip(self._separator)

    def matches_whole(self, name: str) -> bool:
        return re.fullmatch(self.expression("g"), name, re.DOTALL) is not None

    def fill(self, bound: dict[str, str]) -> str:
        holes = iter(self.holes)
        return "".join(bound[next(holes)] if number % 2 else part for number, part in enumerate(self._parts))

    def expression(self, prefix: str) -> str:
        """As a regular expression, with one group for each hole. The groups' names start with `prefix`."""
        separator = re.escape(self._separator)
        wildcards = {f"**{self._separator}": f"(?:.*{separator})?", "**": ".*", "*": f"[^{separator}]*?"}
        pieces = [re.escape(part) for part in self._parts]
        for number, (hole, spelled) in enumerate(zip(self.holes, self._parts[1::2], strict=True)):
            first = self.holes.index(hole)
            body = wildcards.get(spelled, f"[^{separator}]+?")
            pieces[2 * number + 1] = f"(?P<{prefix}_{first}>{body})" if first == number else f"(?P={prefix}_{first})"
        return "".join(pieces)


def as_patterns(given: str | Iterable[str], argument: str) -> tuple[str, ...]:
    listed = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(pattern, str) for pattern in listed):
        raise TypeError(f"{argument} takes patterns, such as ['model/head.*'] or '**'; got {given!r}.")
    return listed


def matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """A test for the leaf names that match one of the patterns, or lie below a name that does."""
    options = [Pattern(text).expression(f"g{number}") for number, text in enumerate(patterns)]
    if not options:
        return lambda name: False
    regex = re.compile(f"(?:{'|'.join(options)})(?:/.*)?", re.DOTALL)
    return lambda name: regex.fullmatch(name) is not None
