"""`select`, `rename` and `derive`: changing a saved tree before it is matched to a target. Nothing is read here."""

import difflib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from midrun._array import dtypes, slices
from midrun._array.info import ArrayInfo
from midrun._array.slices import Box
from midrun._errors import StateMismatch
from midrun._io import names, read, tree, values
from midrun._io.formats.native.source import Indirect, Reader
from midrun._io.tree import Branch, Saved, Value

Select = str | Iterable[str] | None
Rename = Mapping[str, str | None] | Callable[[str], str | None] | None
Derive = Mapping[str, Sequence[Any]] | None

_HOLE = re.compile(r"(\*\*/|\*\*|\*|\{\w+\})")
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*?"}


class _Pattern:
    """Its wildcards are known by their order, and its `{fields}` by name."""

    def __init__(self, text: str) -> None:
        self.text, self._parts = text, _HOLE.split(text)
        stars = iter(range(len(text)))
        self.holes = [hole if hole[0] == "{" else f"*{next(stars)}" for hole in self._parts[1::2]]
        pieces = (
            f"({_WILDCARDS.get(part, '[^/]+?')})" if n % 2 else re.escape(part) for n, part in enumerate(self._parts)
        )
        self._regex = re.compile("".join(pieces) + ("(/.*)?" if text else "(.*)"), re.DOTALL)

    def match(self, name: str) -> tuple[dict[str, str], str] | None:
        """What the holes stand for, and the rest of a name that lies below the pattern."""
        found = self._regex.fullmatch(name)
        if found is None:
            return None
        *texts, rest = found.groups()
        bound = dict(zip(self.holes, texts, strict=True))
        return (bound, (rest or "").lstrip("/")) if [bound[hole] for hole in self.holes] == texts else None

    def fill(self, bound: dict[str, str]) -> str:
        holes = iter(self.holes)
        return "".join(bound[next(holes)] if number % 2 else part for number, part in enumerate(self._parts))

    def require_within(self, other: "_Pattern", argument: str) -> None:
        if not set(self.holes) <= set(other.holes):
            raise ValueError(f"In {argument}, {self.text!r} has a wildcard or field that {other.text!r} does not fill.")


@dataclass
class Outcome:
    may_miss: Callable[[str], bool] = lambda name: False  # a leaf of the target that was not asked for
    asked: Collection[str] = ()  # top-level entries that the target must have


class Surgery:
    def __init__(self, select: Select = None, rename: Rename = None, derive: Derive = None) -> None:
        self._select = None if select is None else names.patterns(select, "select")
        if self._select == ():
            raise ValueError("select is empty, so nothing would be read. Pass a pattern, or None for everything.")
        self._function = rename if callable(rename) else None
        self._renames = [] if rename is None or callable(rename) else list(_renames(rename))
        self._derivations = list(_derivations(derive or {}))
        self.gives_names = bool(self._function or self._renames or self._derivations)
        self.is_empty = not (self._select or self.gives_names)

    def apply_to_all(self, reader: Reader) -> None:
        """With no target to say what is wanted."""
        if not self._select:
            reader.require_whole()
        self.apply(reader)

    def apply(self, reader: Reader) -> Outcome:
        if self.is_empty:
            return Outcome()
        everything = dict(tree.leaves(reader.tree))
        for pattern in self._select or ():
            _require(reader, "select", pattern, everything, any(map(names.matcher([pattern]), everything)))
        selected = names.matcher(self._select or ["**"])
        saved = {name: leaf for name, leaf in everything.items() if selected(name)}
        left = list(saved)
        for source, _ in self._renames:
            _require(reader, "rename", source.text, left, any(map(source.match, left)))
            left = [name for name in left if not source.match(name)]
        derived, used = self._derive(reader, saved)
        moves = {name: self._renamed(name) for name in saved if name not in used}
        _follow_parameters(reader, saved, moves, self._renamed)
        leaves: dict[str, tuple[str | None, Saved]] = {}
        for old, new in moves.items():
            if new in derived or new in leaves:
                other = "a derived leaf" if new in derived else leaves[new][0]
                raise StateMismatch(f"{old} and {other} would both be named {new!r}; nothing was changed. Drop one.")
            if new is not None:
                leaves[new] = old, saved[old]
        reader.tree = _rebuild(reader.tree, leaves | {name: (None, leaf) for name, leaf in derived.items()})
        reader.per_process = [new for name in reader.per_process for new in self._per_process(name, saved)]
        asked = {name.partition("/")[0] for name in (*derived, *(leaves if self._select else ()))}
        if not self.gives_names:
            return Outcome(lambda name: not selected(name), asked)
        # The patterns say nothing of the target's names, so only what they have passed over is excused.
        passed_over = {name if self._function else self._renamed(name) for name in everything.keys() - saved.keys()}
        return Outcome(passed_over.__contains__, asked)

    def _per_process(self, name: str, saved: dict[str, Saved]) -> list[str]:
        if name.startswith(names.OWN):
            return [name]
        is_read = not self._select or name in saved or any(leaf.startswith(f"{name}/") for leaf in saved)
        return [new] if is_read and (new := self._renamed(name)) is not None else []

    def _renamed(self, name: str) -> str | None:
        if self._function is not None:
            if not isinstance(new := self._function(name), str | None):
                raise TypeError(f"rename gave a {type(new).__name__} for {name}. Return a name, or None to drop it.")
            return new
        for source, target in self._renames:
            if found := source.match(name):
                return None if target is None else "/".join(filter(None, (target.fill(found[0]).rstrip("/"), found[1])))
        return name

    def _derive(self, reader: Reader, saved: dict[str, Saved]) -> tuple[dict[str, Saved], set[str]]:
        derived, used = dict[str, Saved](), set[str]()
        arrays = sorted((name for name, leaf in saved.items() if type(leaf) is int), key=_in_number_order)
        for target, function, sources in self._derivations:
            found: list[dict[str, list[str]]] = [{} for _ in sources]
            for source, by_target in zip(sources, found, strict=True):
                for name in arrays:
                    if (match := source.match(name)) and not match[1]:
                        by_target.setdefault(target.fill(match[0]), []).append(name)
            for name in {name: None for by_target in found for name in by_target} or [target.text]:
                arguments: list[Any] = []
                for source, by_target in zip(sources, found, strict=True):
                    _require(reader, f"derive, for {name}", source.text, saved, name in by_target)
                    # With holes that the target lacks, a source stands for a list.
                    arguments.append(by_target[name] if set(source.holes) - set(target.holes) else by_target[name][0])
                    used.update(by_target[name])
                if name in derived:
                    raise StateMismatch(f"derive gives {name} twice; nothing was changed. Narrow one of its patterns.")
                derived[name] = _derived(reader, saved, name, function, arguments)
        return derived, used


def _renames(rename: Any) -> Iterator[tuple[_Pattern, _Pattern | None]]:
    if not isinstance(rename, Mapping) or not all(
        type(old) is str and isinstance(new, str | None) for old, new in rename.items()
    ):
        raise TypeError(
            f"rename is a function, or maps patterns, as in {{'model/old.*': 'model/new.*'}}; got {rename!r}."
        )
    for old, new in rename.items():
        source, target = _Pattern(old), None if new is None else _Pattern(new)
        if target:
            target.require_within(source, "rename")
        yield source, target


def _derivations(derive: Any) -> Iterator[tuple[_Pattern, Callable[..., Any], list[_Pattern]]]:
    for name, recipe in derive.items() if isinstance(derive, Mapping) else [(None, derive)]:
        match name, recipe:
            case str(), (function, str(), *_) if callable(function) and all(type(each) is str for each in recipe[1:]):
                target, sources = _Pattern(name), list(map(_Pattern, recipe[1:]))
            case _:
                raise TypeError(
                    "derive maps a new name to a function and its sources, as in {'kernel': (np.transpose, 'weight')}; "
                    f"got {recipe!r}."
                )
        for source in sources:
            target.require_within(source, "derive")
        yield target, function, sources


def _require(reader: Reader, argument: str, pattern: str, leaves: Iterable[str], found: bool) -> None:
    if not found:
        closest = difflib.get_close_matches(pattern, list(leaves)[:5000], 3, 0.3)
        raise StateMismatch(
            f"In {argument}, {pattern!r} matches nothing in {reader.folder}; nothing was changed. "
            + (f"The closest names are {', '.join(closest)}." if closest else "`midrun show` lists its names.")
        )


def _in_number_order(name: str) -> list[Any]:
    return [(len(part), part) if number % 2 else part for number, part in enumerate(re.split(r"(\d+)", name))]


def _derived(reader: Reader, saved: dict[str, Any], name: str, function: Callable[..., Any], sources: list[Any]) -> int:
    def compute(get: Callable[[str], NDArray[Any]], outcome: str) -> NDArray[Any]:
        arguments = [list(map(get, source)) if type(source) is list else get(source) for source in sources]
        try:
            return np.asarray(function(*arguments))
        except Exception as error:
            raise StateMismatch(f"Deriving {name} raised {type(error).__name__}: {error}\n{outcome}") from error

    def zeros(source: str) -> NDArray[Any]:
        info = reader.info(saved[source])
        return np.zeros(info.shape, dtypes.to_numpy(info.dtype))

    def get(box: Box) -> NDArray[Any]:
        partly = "The target may be partly restored."
        result = compute(lambda source: read.read_array(reader, source, saved[source]), partly)
        if (dtypes.from_numpy(result.dtype), result.shape) != (dtype, shape):
            raise StateMismatch(f"The shape or dtype of the derived {name} depends on the values. {partly}")
        return np.asarray(result[slices.strided(box)])

    # So that the shape can be checked before anything changes.
    with np.errstate(all="ignore"):
        trial = compute(zeros, "It was being tried on zeros, for its shape. Nothing was changed.")
    dtype, shape = dtypes.from_numpy(trial.dtype), trial.shape
    del trial
    if dtype is None:
        raise TypeError(f"The function that derives {name} must return an array.")
    first = sources[0][0] if type(sources[0]) is list else sources[0]
    if 0 in shape and 0 not in reader.info(saved[first]).shape:
        raise StateMismatch(f"Tried on zeros, the derived {name} is empty, as if its shape depends on the values.")
    origin = reader.info(saved[first]).origin
    return reader.add(
        Indirect(ArrayInfo(dtype, shape, "jax" if origin.startswith("jax") else origin), get, coarse=True)
    )


def _follow_parameters(
    reader: Reader, saved: dict[str, Saved], moves: dict[str, str | None], renamed: Callable[[str], str | None]
) -> None:
    """A torch optimizer's slots are named after their parameters, and are renamed along with those."""
    for name, leaf in saved.items():
        found = re.fullmatch(r"(.*?)param_groups/\d+/params", name)
        listing = reader.decode(leaf.value) if found and type(leaf) is Value else None
        if not found or type(listing) is not dict or not (moved := moves.get(name)):
            continue
        home = moved.removesuffix(name.removeprefix(found[1]))
        new = {old: (old in saved and renamed(old)) or old for old in listing}
        saved[name] = Value(values.encode({new[old]: text for old, text in listing.items()}))
        for slot in moves:
            if slot.startswith((f"{found[1]}state/", f"{found[1]}grads/")):
                part, _, rest = slot.removeprefix(found[1]).partition("/")
                if parameter := next((each for each in _prefixes(rest) if new.get(each, each) != each), None):
                    moves[slot] = f"{home}{part}/{new[parameter]}{rest.removeprefix(parameter)}"


def _prefixes(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition("/")[0]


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
    for branch in branches.values():
        if branch.kind in tree.SEQUENCES and list(branch.items) != list(map(str, range(len(branch.items)))):
            branch.kind = "dict"
    return branch_at("", "")


def _branches(node: Saved, name: str) -> Iterator[tuple[str, Branch]]:
    if type(node) is Branch:
        yield name, node
        for segment, child in node.items.items():
            yield from _branches(child, names.join(name, segment))
