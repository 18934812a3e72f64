"""Everything that does not fit, gathered into one error."""

import heapq
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager

from midrun import _patterns
from midrun._errors import CheckpointError, StateMismatch, table
from midrun._io import names

_MISSING = "not in the checkpoint"
_SHOWN = 16  # rows in the message


class Mismatches:
    def __init__(self, where: str, allow_missing: Iterable[str], allow_unused: Iterable[str]) -> None:
        self.where = where
        self.may_miss = _patterns.matcher(allow_missing)
        self.may_skip = _patterns.matcher(allow_unused)
        self.also_saved: list[str] = []  # further names to suggest
        self.is_of_a_stage: Callable[[str], bool] = lambda name: False  # so that another process may take it
        self.left_to_others: set[str] = set()
        self.last_advice = ""
        self._unused: list[str] = []
        self._rows: list[tuple[str, str]] = []
        self._hints: list[tuple[str, str]] = []
        self._advice: dict[str, None] = {}

    def allow(self, missing: Callable[[str], bool]) -> None:
        may_miss = self.may_miss
        self.may_miss = lambda name: may_miss(name) or missing(name)

    def allow_unused(self, parts: Collection[str]) -> None:
        may_skip, is_within = self.may_skip, _patterns.matcher(parts)
        self.may_skip = lambda name: may_skip(name) or is_within(name)

    @property
    def clean(self) -> bool:
        return not self._rows

    def add(self, name: str, problem: str, advice: str = "") -> None:
        self._rows.append((name, problem))
        self._advice[advice or "Build the target as it was built when it was saved."] = None

    def hint(self, name: str, advice: str) -> None:
        """Advice that is given only if something below `name` does not fit."""
        self._hints.append((names.join(name, ""), advice))

    def missing(self, name: str, *, abstract: bool = False) -> None:
        if not self.may_miss(name):
            self.add(name, _MISSING, "Pass allow_missing= to keep a leaf of the target as it is.")
        elif abstract:
            self.left_abstract(name)

    def left_abstract(self, name: str) -> None:
        self.add(
            name,
            "has no values (it is on meta, or shapes-only), and the checkpoint does not fill it",
            "Give such a leaf real values before the load.",
        )

    def leaves_to_others(self, name: str) -> bool:
        if is_of_a_stage := self.is_of_a_stage(name):
            self.left_to_others.add(name)
        return is_of_a_stage

    def unused(self, name: str) -> None:
        if not self.may_skip(name) and not self.leaves_to_others(name):
            self._unused.append(name)
            self.add(name, "not in the target", "Pass allow_unused= to leave a saved leaf out.")

    def check(self, leaves: Iterable[object]) -> None:
        """Raise if anything was noted. `leaves` are the target's, and are counted only then."""
        if not self._rows:
            return
        rows, shown = self._rows, _varied(self._rows)
        missing = [name for name, problem in shown if problem == _MISSING]
        closest = dict(zip(missing, names.closest(missing, self._unused + self.also_saved, 1), strict=True))
        shown = [
            (name, f"{problem}; closest saved name: {closest[name][0]}" if closest.get(name) else problem)
            for name, problem in shown
        ]
        self._advice |= {advice: None for at, advice in self._hints if any(name.startswith(at) for name, _ in rows)}
        if missing and self._unused:
            self._advice = {"If they only have other names, pass rename=.": None} | self._advice
        total = max(len(rows), sum(1 for _ in leaves) + len(self._unused))
        more = [f"  and {len(rows) - len(shown):,} more; the error's `leaves` lists them all"] * (
            len(rows) > len(shown)
        )
        error = StateMismatch(
            f"{self.where} does not fit the given state ({len(rows)} of {total} leaves); nothing was changed.\n"
            + "\n".join([table(shown), *more, *list(self._advice)[:_SHOWN], self.last_advice]).rstrip()
        )
        error.leaves = rows
        raise error

    @contextmanager
    def calling(self, name: str) -> Iterator[None]:
        """Around code of the user's, which runs when parts of the target have changed."""
        try:
            yield
        except Exception as error:
            raise CheckpointError(
                f"Restoring {name or 'the state'} from {self.where} raised {type(error).__name__}: {error}\n"
                "The target is partly restored. Fix the cause and load again."
            ) from error


def _varied(rows: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """The rows to show, in their order. Each kind of problem gets one before any gets two, and so does each entry."""
    kinds, places, ranks = Counter[str](), Counter[tuple[str, str]](), []
    for name, problem in rows:
        place = (kind := re.sub(r"\[.*?\]|\d+", "", problem), name.partition("/")[0])
        ranks.append((places[place], kinds[kind]))
        kinds[kind] += 1
        places[place] += 1
    return [rows[number] for number in sorted(heapq.nsmallest(_SHOWN, range(len(rows)), key=ranks.__getitem__))]
