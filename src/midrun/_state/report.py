"""Everything that does not fit, gathered into one error."""

import difflib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from midrun import _patterns
from midrun._errors import CheckpointError, StateMismatch, table
from midrun._io import names

_MISSING = "not in the checkpoint"
_SUGGESTIONS = 20  # finding the closest name is quadratic


class Mismatches:
    def __init__(self, where: str, allow_missing: Iterable[str], allow_unused: Iterable[str]) -> None:
        self.where = where
        self.may_miss = _patterns.matcher(allow_missing)
        self.may_skip = _patterns.matcher(allow_unused)
        self.also_saved: list[str] = []  # further names to suggest
        self.is_of_a_stage: Callable[[str], bool] = lambda name: False  # so that another process may take it
        self.left_to_others: set[str] = set()
        self._unused: list[str] = []
        self._rows: list[tuple[str, str]] = []
        self._hints: list[tuple[str, str]] = []
        self._advice: dict[str, None] = {}

    def allow(self, missing: Callable[[str], bool]) -> None:
        may_miss = self.may_miss
        self.may_miss = lambda name: may_miss(name) or missing(name)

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
        rows, candidates = list(self._rows), self._unused + self.also_saved
        missing = [number for number, (_, problem) in enumerate(rows) if problem == _MISSING]
        for number in missing[:_SUGGESTIONS]:
            name = rows[number][0]
            for closest in difflib.get_close_matches(name, candidates, 1):
                rows[number] = (name, f"{_MISSING}; closest saved name: {closest}")
        self._advice |= {advice: None for at, advice in self._hints if any(name.startswith(at) for name, _ in rows)}
        if missing and self._unused:
            self._advice = {"If they only have other names, pass rename=.": None} | self._advice
        total = max(len(rows), sum(1 for _ in leaves) + len(self._unused))
        raise StateMismatch(
            f"{self.where} does not fit the given state ({len(rows)} of {total} leaves); nothing was changed.\n"
            + "\n".join([table(rows), *self._advice])
        )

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
