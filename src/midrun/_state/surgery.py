"""`select`, `rename` and `derive`: changing a saved tree before it is matched to a target. Nothing is read here."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from midrun import _patterns
from midrun._array import dtypes, slices
from midrun._array.info import ArrayInfo
from midrun._array.slices import Slice
from midrun._errors import StateMismatch
from midrun._io import names, read, tree
from midrun._io.plan_read import LazyArray
from midrun._io.source import Source, add_lazy
from midrun._io.tree import Branch, Saved
from midrun._patterns import Pattern, Patterns
from midrun._state import adapters

Select = str | Iterable[str] | None
Rename = Mapping[str, str | None] | Callable[[str], str | None] | None
Derive = Mapping[str, Sequence[Any]] | None


@dataclass
class Outcome:
    source: Source
    may_miss: Callable[[str], bool] = lambda name: False  # a leaf of the target that was not asked for
    asked: Collection[str] = ()  # top-level entries that the target must have


class Surgery:
    def __init__(self, select: Select = None, rename: Rename = None, derive: Derive = None) -> None:
        self._select = None if select is None else _patterns.as_patterns(select, "select")
        if self._select == ():
            raise ValueError("select is empty, so nothing would be read. Pass a pattern, or None for everything.")
        self._function = rename if callable(rename) else None
        self._renames = [] if rename is None or callable(rename) else list(_renames(rename))
        self._old_names = Patterns((pattern for pattern, _ in self._renames), empty_is_all=True)
        self._derivations = list(_derivations(derive or {}))
        self.gives_names = bool(self._function or self._renames or self._derivations)
        self.selects = bool(self._select)
        self.is_empty = not (self._select or self.gives_names)

    def apply_to_all(self, source: Source, *, placeholders: bool = False) -> Source:
        """With no target to say what is wanted. With `placeholders`, unreadable leaves stay unless selected."""
        if not self._select:
            source.require_whole()
        source = self.apply(source).source
        if self._select or not placeholders:
            source.require_readable()
        return source

    def apply(self, source: Source) -> Outcome:
        if self.is_empty:
            return Outcome(source)
        everything = dict(tree.leaves(source.tree))
        selects = Patterns(map(Pattern, self._select or ["**"]))
        hits = {name: [found[0] for found in selects.matches(name)] for name in everything}
        matched = {number for numbers in hits.values() for number in numbers}
        for number, text in enumerate(self._select or ()):
            _require(source, "select", text, everything, number in matched)
        saved = {name: leaf for name, leaf in everything.items() if hits[name]}
        matched = {found[0] for name in saved if (found := next(self._old_names.matches(name), None))}
        for number, (pattern, _) in enumerate(self._renames):
            _require(source, "rename", pattern.text, saved, number in matched)
        lazy = dict(source.lazy)
        derived, used = self._derive(source, saved, lazy)
        moves = {name: self._renamed(name) for name in saved if name not in used}
        for layout in adapters.saved_layouts():
            layout.follow_renames(source, saved, moves, self._renamed)
        leaves: dict[str, tuple[str | None, Saved]] = {}
        for old, new in moves.items():
            if new in derived or new in leaves:
                other = "a derived leaf" if new in derived else leaves[new][0]
                raise StateMismatch(f"{old} and {other} would both be named {new!r}; nothing was changed. Drop one.")
            if new is not None:
                leaves[new] = old, saved[old]
        root = _rebuild(source.tree, leaves | {name: (None, leaf) for name, leaf in derived.items()})
        per_rank = tuple(new for name in source.per_rank for new in self._per_rank(name, saved))
        edited = source.replace(tree=root, per_rank=per_rank, lazy=lazy)
        asked = {name.partition("/")[0] for name in (*derived, *(leaves if self._select else ()))}
        if not self.gives_names:
            return Outcome(edited, lambda name: not any(selects.matches(name)), asked)
        # The patterns say nothing of the target's names, so only what they have passed over is excused.
        passed_over = {name if self._function else self._renamed(name) for name in everything.keys() - saved.keys()}
        return Outcome(edited, passed_over.__contains__, asked)

    def _per_rank(self, name: str, saved: dict[str, Saved]) -> list[str]:
        if name.startswith(names.INTERNAL):
            return [name]
        is_read = not self._select or name in saved or any(leaf.startswith(f"{name}/") for leaf in saved)
        return [new] if is_read and (new := self._renamed(name)) is not None else []

    def _renamed(self, name: str) -> str | None:
        if self._function is not None:
            if not isinstance(new := self._function(name), str | None):
                raise TypeError(f"rename gave a {type(new).__name__} for {name}. Return a name, or None to drop it.")
            return new
        for number, bound, rest in self._old_names.matches(name):
            target = self._renames[number][1]
            return None if target is None else "/".join(filter(None, (target.fill(bound).rstrip("/"), rest)))
        return name

    def _derive(
        self, source: Source, saved: dict[str, Saved], lazy: dict[int, LazyArray]
    ) -> tuple[dict[str, Saved], set[str]]:
        derived, used = dict[str, Saved](), set[str]()
        if not self._derivations:
            return derived, used
        arrays = sorted((name for name, leaf in saved.items() if type(leaf) is int), key=_in_number_order)
        listed = [(target, pattern) for target, _, inputs in self._derivations for pattern in inputs]
        patterns, sources = Patterns(pattern for _, pattern in listed), [dict[str, list[str]]() for _ in listed]
        for name in arrays:
            for number, bound, rest in patterns.matches(name):
                if not rest:
                    sources[number].setdefault(listed[number][0].fill(bound), []).append(name)
        remaining = iter(sources)
        for target, function, inputs in self._derivations:
            found = [next(remaining) for _ in inputs]
            for name in {name: None for by_target in found for name in by_target} or [target.text]:
                arguments: list[Any] = []
                for pattern, by_target in zip(inputs, found, strict=True):
                    _require(source, f"derive, for {name}", pattern.text, saved, name in by_target)
                    # With holes that the target lacks, a source stands for a list.
                    arguments.append(by_target[name] if set(pattern.holes) - set(target.holes) else by_target[name][0])
                    used.update(by_target[name])
                if name in derived:
                    raise StateMismatch(f"derive gives {name} twice; nothing was changed. Narrow one of its patterns.")
                derived[name] = add_lazy(lazy, _derived(source, saved, name, function, arguments))
        return derived, used


def _renames(rename: Any) -> Iterator[tuple[Pattern, Pattern | None]]:
    if not isinstance(rename, Mapping) or not all(
        type(old) is str and isinstance(new, str | None) for old, new in rename.items()
    ):
        raise TypeError(
            f"rename is a function, or maps patterns, as in {{'model/old.*': 'model/new.*'}}; got {rename!r}."
        )
    for old, new in rename.items():
        pattern, target = Pattern(old), None if new is None else Pattern(new)
        if target:
            _require_filled(target, pattern, "rename")
        yield pattern, target


def _derivations(derive: Any) -> Iterator[tuple[Pattern, Callable[..., Any], list[Pattern]]]:
    for name, recipe in derive.items() if isinstance(derive, Mapping) else [(None, derive)]:
        match name, recipe:
            case str(), (function, str(), *_) if callable(function) and all(type(each) is str for each in recipe[1:]):
                target, inputs = Pattern(name), list(map(Pattern, recipe[1:]))
            case _:
                raise TypeError(
                    "derive maps a new name to a function and its sources, as in {'kernel': (np.transpose, 'weight')}; "
                    f"got {recipe!r}."
                )
        for pattern in inputs:
            _require_filled(target, pattern, "derive")
        yield target, function, inputs


def _require_filled(target: Pattern, pattern: Pattern, argument: str) -> None:
    if not set(target.holes) <= set(pattern.holes):
        raise ValueError(f"In {argument}, {target.text!r} has a wildcard or field that {pattern.text!r} does not fill.")


def _require(source: Source, argument: str, pattern: str, leaves: Iterable[str], found: bool) -> None:
    if not found:
        closest = names.closest([pattern], leaves, 3, 0.3)[0]
        raise StateMismatch(
            f"In {argument}, {pattern!r} matches nothing in {source.folder}; nothing was changed. "
            + (f"The closest names are {', '.join(closest)}." if closest else "`midrun show` lists its names.")
        )


def _in_number_order(name: str) -> list[Any]:
    return [(len(part), part) if number % 2 else part for number, part in enumerate(re.split(r"(\d+)", name))]


def _derived(
    source: Source, saved: dict[str, Any], name: str, function: Callable[..., Any], inputs: list[Any]
) -> LazyArray:
    def compute(get: Callable[[str], NDArray[Any]], outcome: str) -> NDArray[Any]:
        arguments = [list(map(get, argument)) if type(argument) is list else get(argument) for argument in inputs]
        try:
            return np.asarray(function(*arguments))
        except Exception as error:
            raise StateMismatch(f"Deriving {name} raised {type(error).__name__}: {error}\n{outcome}") from error

    def zeros(argument: str) -> NDArray[Any]:
        info = source.info(saved[argument])
        return np.zeros(info.shape, dtypes.to_numpy(info.dtype))

    def get(slice_: Slice) -> NDArray[Any]:
        partly = "The target may be partly restored."
        result = compute(lambda argument: read.read_array(source, argument, saved[argument]), partly)
        if (dtypes.from_numpy(result.dtype), result.shape) != (dtype, shape):
            raise StateMismatch(f"The shape or dtype of the derived {name} depends on the values. {partly}")
        return np.asarray(result[slices.strided(slice_)])

    # So that the shape can be checked before anything changes.
    with np.errstate(all="ignore"):
        trial = compute(zeros, "It was being tried on zeros, for its shape. Nothing was changed.")
    dtype, shape = dtypes.from_numpy(trial.dtype), trial.shape
    del trial
    if dtype is None:
        raise TypeError(f"The function that derives {name} must return an array.")
    first = inputs[0][0] if type(inputs[0]) is list else inputs[0]
    if 0 in shape and 0 not in source.info(saved[first]).shape:
        raise StateMismatch(f"Tried on zeros, the derived {name} is empty, as if its shape depends on the values.")
    origin = source.info(saved[first]).origin
    return LazyArray(ArrayInfo(dtype, shape, "jax" if origin.startswith("jax") else origin), get, coarse=True)


def _rebuild(original: Saved, leaves: dict[str, tuple[str | None, Saved]]) -> Saved:
    """`leaves` has the old name and the node of each. A branch that has moved keeps its kind."""
    if leaves.keys() == {""}:
        return leaves[""][1]
    before, keys = dict(_branches(original, "")), dict[str, Any]()
    for branch in before.values():
        keys |= branch.keys
    branches: dict[str, Branch] = {}

    def branch_at(name: str, old: str | None) -> Branch:
        if name not in branches:
            model = before.get(old, Branch("dict", {})) if old is not None else Branch("dict", {})
            branches[name] = Branch(model.kind, {}, {}, model.converted, model.of)
            if name:
                insert(name, old, branches[name])
        return branches[name]

    def insert(name: str, old: str | None, node: Saved) -> None:
        parent, _, segment = name.rpartition("/")
        follows = old and (old.rpartition("/")[2] == segment or old.rpartition("/")[0] == parent)
        branch = branch_at(parent, old.rpartition("/")[0] if old and follows else None)
        if not segment:
            raise StateMismatch(f"{old or 'A leaf'} would have no name; nothing was changed. Give it one, or drop it.")
        if segment in branch.items:
            raise StateMismatch(f"{name!r} would be both a leaf and the parent of others; nothing was changed.")
        branch.items[segment] = node
        if segment[0] == "#":
            branch.keys[segment] = keys.get(segment, int(segment[1:]) if segment[1:].isdecimal() else segment)

    for name, (old, node) in leaves.items():
        insert(name, old, node)
    return _gaps_as_dicts(branch_at("", ""))


def _gaps_as_dicts(node: Saved) -> Saved:
    """A sequence that has lost items, or gained named ones, becomes a dict."""
    if type(node) is not Branch:
        return node
    has_gaps = node.kind in tree.SEQUENCES and list(node.items) != list(map(str, range(len(node.items))))
    items = {segment: _gaps_as_dicts(child) for segment, child in node.items.items()}
    return structs.replace(node, kind="dict" if has_gaps else node.kind, items=items)


def _branches(node: Saved, name: str) -> Iterator[tuple[str, Branch]]:
    if type(node) is Branch:
        yield name, node
        for segment, child in node.items.items():
            yield from _branches(child, names.join(name, segment))
