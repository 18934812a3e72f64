"""Matching a target's nodes to a saved tree, by name. Nothing is read from the packs, or changed, here.

The `Matcher` goes down both trees together. It adds whatever does not fit to the `Mismatches`, and each array that is
to be read to the `Fills`. For each node it returns a *build*: a function that gives the restored value, and that is
called only after every array has been read and verified.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, partial
from typing import Any

from msgspec import structs

from midrun._array import dtypes
from midrun._array.info import ArrayInfo
from midrun._io import names, tree
from midrun._io.source import Source
from midrun._io.tree import Branch, Saved, Value
from midrun._io.unreadable import Unreadable, cause_of
from midrun._state import compare, growth, nodes, recreate
from midrun._state.builtin import refill
from midrun._state.fill import Fills
from midrun._state.nodes import Array, Build, Code, Group, Invariant, Mode, Node, Plain, Stateful
from midrun._state.report import Mismatches

MakeTarget = Callable[[str, ArrayInfo], Array]

_OPEN = (Mode.OWNED, Mode.OPAQUE)
_FAMILIES = [
    (bool, int, float, complex),
    (str,),
    (bytes, bytearray),
    (list, tuple, deque),
    (set, frozenset),
    (dict,),
]


class Matcher:
    """Each method notes what does not fit, and returns what will build the restored value once all is read."""

    def __init__(
        self,
        source: Source,
        report: Mismatches,
        fills: Fills,
        blank: Callable[[ArrayInfo], Array],
        families: dict[str, recreate.Family],
        changes: Iterable[growth.Change] | None = None,
    ) -> None:
        """`changes` are those that training made to the structure of the state, if they are known."""
        self.source, self.report, self.fills, self.blank, self.families = source, report, fills, blank, families
        self.knows_changes = changes is not None
        self._changes: dict[str, set[tuple[str, str]]] = {}
        for name, signature, how in changes or ():
            self._changes.setdefault(name, set()).add((signature, how))
        self._makers: dict[tuple[Any, ...], recreate.Make | None] = {}
        self._is_owned = False  # within an object that is handed its state, and so shares no memory with others
        self._statefuls: dict[int, tuple[str, Saved, Build]] = {}
        self._filled: dict[int, Any] = {}
        self._made: dict[int, Build] = {}  # the arrays made so far for the current `Stateful`

    def root(self, target: Node, saved: Saved, wanted: Collection[str], *, every_entry: bool) -> Build:
        if not every_entry and isinstance(target, Group) and isinstance(target.obj, Mapping) and type(saved) is Branch:
            asked = {
                segment: node
                for segment, node in saved.items.items()
                if segment in target.children or segment in wanted
            }
            self.report.also_saved = (
                [name for name, _ in tree.leaves(saved)] if len(asked) < len(target.children) else []
            )
            if target.children:
                saved = Branch(saved.kind, asked, saved.keys)
        return self.match(target, saved, "", Mode.LIVE)

    def was(self, how: str, target: Node, name: str) -> bool:
        """Whether the run began with a node like this one, and training changed it so."""
        return name in self._changes and (growth.signature(target), how) in self._changes[name]

    def _is_replaced(self, target: Node, saved: Saved, name: str) -> bool:
        if self.was(growth.REVERSED, target, name):
            return type(saved) is not (int if isinstance(target, Array) else Branch) or isinstance(target, Plain)
        return self.was(growth.REPLACED, target, name)

    def match(self, target: Node, saved: Saved, name: str, mode: Mode) -> Build:
        if type(saved) is Value and type(saved.value) is Unreadable and not isinstance(target, Code):
            self._refuse_unreadable(saved.value, name)
            return partial(_constant, target.obj)
        if self._changes and self._is_replaced(target, saved, name):
            branch = tree.as_branch(saved)
            if isinstance(target.obj, list | deque) and branch is not None and branch.kind in tree.SEQUENCES:
                return self._replace_contents(target.obj, saved, name, mode)
            return self.as_saved(saved, name)
        if isinstance(target, Array):
            return self._array(target, saved, name, mode)
        if isinstance(target, Invariant):
            value = self.source.decode(saved.value) if type(saved) is Value else self.describe(saved)
            if None not in (value, target.obj) and value != target.obj:
                self.report.add(name, f"saved {value!r}, now {target.obj!r}", target.advice)
            return partial(_constant, target.obj)
        if isinstance(target, Code):
            if saved != Value(None):
                return self._differs(name, saved, "a function")
            return partial(_constant, target.obj)
        if mode in _OPEN and (isinstance(target, Plain) or saved == Value(None)):
            return self.as_saved(saved, name)
        if isinstance(target, Plain):
            return self._plain(target, saved, name, mode)
        if isinstance(target, Stateful):
            return self._stateful(target, saved, name)
        assert isinstance(target, Group)
        return self._group(target, saved, name, mode)

    def _refuse_unreadable(self, value: Unreadable, name: str) -> None:
        if not self.report.may_miss(name):
            advice = "midrun never imports or runs what a file names. To do without such a leaf, pass allow_missing=."
            self.report.add(name, f"is {cause_of(value)}, which midrun cannot read", advice)

    def by_name(self, target: Group, saved: Branch, name: str, mode: Mode) -> Build:
        prefix, items = names.join(name, ""), saved.items
        builds = {
            segment: self.match(child, items[segment], prefix + segment, mode)
            if segment in items
            else self.missing(child, prefix + segment)
            for segment, child in target.children.items()
        }
        if items.keys() != builds.keys():
            for segment in items:
                if segment not in builds:
                    self.unused(items[segment], prefix + segment)
        elif target.kind == saved.kind == "ordered":
            builds = {segment: builds[segment] for segment in items}
        return lambda: self._fill(target.obj, _run(builds), target.rebuild, mode)

    def missing(self, target: Node, name: str) -> Build:
        for leaf_name, leaf in (
            () if isinstance(target, Invariant) and target.is_optional else nodes.leaves(target, name)
        ):
            self.report.missing(leaf_name, abstract=isinstance(leaf, Array) and leaf.abstract)
        return partial(_constant, target.obj)

    def unused(self, saved: Saved, name: str) -> None:
        for leaf_name, _ in tree.leaves(saved, name):
            self.report.unused(leaf_name)

    def as_saved(
        self, saved: Saved, name: str, make_target: MakeTarget | None = None, *, records: bool = False
    ) -> Build:
        """Build a subtree that has no target. Arrays go where `make_target` says, or to their own framework."""
        if type(saved) is int:
            if saved in self._made:
                return self._made[saved]
            info = self.source.info(saved)
            build = self.fills.add(name, make_target(name, info) if make_target else self.blank(info), saved, info)
            if not self._is_owned:
                build = partial(self.fills.in_place_or, saved, build)
            # What was one mutable array stays one; JAX's each get their own.
            if info.was_mutable:
                self._made[saved] = build
            return build
        if not isinstance(saved, Value | Branch):
            raise self.source.damaged(f"{name} is a per-process leaf within another")
        if not records and (placeholder := tree.unreadable(saved)) is not None:
            self._refuse_unreadable(placeholder, name)
        from_object = saved.converted or (type(saved) is Branch and saved.kind == "record")
        make = self._maker(saved)
        if from_object and make is None and not records:
            what = "an object" if saved.of is None else f"an object ({saved.of.rpartition(':')[2]})"
            problem = f"saved from {what}, and the target has none there to give its type"
            self.report.add(
                name, problem, "Put an object of that type in the target, or define its class before the load."
            )
        if isinstance(saved, Value):
            build = partial(_constant, self.source.decode(saved.value))
        else:
            builds = {
                segment: self.as_saved(
                    child, names.join(name, segment), make_target, records=records or (from_object and make is None)
                )
                for segment, child in saved.items.items()
            }
            build = lambda: saved.container(_run(builds))  # noqa: E731
        return build if make is None else partial(self._made_by, make, build, name)

    def _maker(self, saved: Value | Branch) -> recreate.Make | None:
        if saved.of is None:
            return None
        family, _, rest = saved.of.partition(":")
        fields = list(saved.items) if family == "namedtuple" and type(saved) is Branch else []
        find = self.families.get(family)
        if (key := (find, rest, *fields)) not in self._makers:
            self._makers[key] = None if find is None else find(rest, fields)
        return self._makers[key]

    def _made_by(self, make: recreate.Make, build: Build, name: str) -> Any:
        state = build()
        with self.report.calling(name):
            return make(state)

    def new_scope(self) -> None:
        """Arrays that are made from here on share no memory with earlier ones."""
        self._made = {}

    def describe(self, saved: Saved) -> str:
        if type(saved) is int:
            info = self.source.info(saved)
            return dtypes.describe(info.dtype, info.shape)
        if type(saved) is Branch:
            return f"a {'dict' if saved.kind == 'ordered' else saved.kind} of {len(saved.items)}"
        return _short(self.source.decode(saved.value)) if type(saved) is Value else "a value for each process"

    def _differs(self, name: str, saved: Saved, target: str, advice: str = "") -> Build:
        self.report.add(name, f"saved {self.describe(saved)}, target {target}", advice)
        return partial(_constant, None)

    def _array(self, target: Array, saved: Saved, name: str, mode: Mode) -> Build:
        if mode in _OPEN:
            if type(saved) is not int:
                return self.as_saved(saved, name)
            info = self.source.info(saved)
            # An empty array is how objects commonly say "nothing yet".
            if mode is Mode.OPAQUE or 0 in target.shape or 0 in info.shape or self.was(growth.RESIZED, target, name):
                return self.as_saved(saved, name, lambda _, info: target.like(info.dtype, info.shape))
            target = target.like(target.dtype, target.shape)
        if type(saved) is int:
            info = self.source.info(saved)
            is_empty = info.shape != target.shape and 0 in target.shape and target.is_ordinary
            if is_empty or (self._changes and self.was(growth.RESIZED, target, name)):
                target = target.reshaped(info.dtype, info.shape) or target
            return self.fills.add(name, target, saved, info)
        if type(saved) is Value and not target.shape:
            number = compare.as_array(self.source.decode(saved.value), target.dtype, rounded=self.fills.cast)
            if number is not None:
                return self.fills.add(name, target, number, ArrayInfo(target.dtype, (), "number"))
        return self._differs(name, saved, dtypes.describe(target.dtype, target.shape))

    def _plain(self, target: Plain, saved: Saved, name: str, mode: Mode) -> Build:
        obj = target.obj
        if not self._is_data(saved):
            if obj is None and self.report.may_skip(name):
                return partial(_constant, None)
            # None within a pytree says that the model has no such part.
            if obj is None and mode is Mode.LIVE:
                return self.as_saved(saved, name)
            is_sequence = (
                type(saved) is Branch and saved.kind in tree.SEQUENCES and isinstance(obj, list | tuple | deque)
            )
            if is_sequence and (not obj or isinstance(obj, deque)):
                return self._replace_contents(obj, saved, name, mode)
            return self._differs(name, saved, _short(obj))
        if type(saved) is int:
            info = self.source.info(saved)
            category = dtypes.category(info.dtype)
            sample: Any = b"" if info.origin == "bytes" else 0 if category else ""
            # Other arrays stay arrays, since arithmetic on them rounds differently.
            like_python = info.origin in ("numpy", "scalar", "jax:weak")
            if isinstance(obj, int | float) and category in ("int", "bool") and like_python:
                scalar = self.fills.add(name, self.blank(ArrayInfo(info.dtype, (), "scalar")), saved, info)
                return lambda: scalar().item()
        elif type(saved) is Branch:
            sample = [] if saved.kind in tree.SEQUENCES else {}
        else:
            sample = self.source.decode(saved.value) if type(saved) is Value else None
        if obj is None or sample is None:
            return self.as_saved(saved, name)
        stands_for_object = type(saved) is Value and saved.converted and saved.of != "plain"
        if stands_for_object or not any(isinstance(obj, family) and isinstance(sample, family) for family in _FAMILIES):
            return self._differs(name, saved, _short(obj))
        if isinstance(obj, int | float | complex | str):
            return self.as_saved(saved, name)
        return self._replace_contents(obj, saved, name, mode)

    def _replace_contents(self, obj: Any, saved: Saved, name: str, mode: Mode) -> Build:
        build = self.as_saved(saved, name)
        branch = tree.as_branch(saved) if getattr(obj, "maxlen", None) is not None else None
        if branch and len(branch.items) > obj.maxlen:
            return self._differs(name, saved, f"a deque of at most {obj.maxlen}")
        return lambda: self._refill(obj, build(), mode)

    def _refill(self, obj: Any, contents: Any, mode: Mode) -> Any:
        """Containers within are filled in place too, where each has its counterpart."""
        if mode is Mode.LIVE and len(obj) == len(contents):
            if isinstance(obj, list | tuple) and isinstance(contents, list | tuple):
                contents = [self._inner(old, new) for old, new in zip(obj, contents, strict=True)]
            elif isinstance(obj, dict) and obj.keys() == contents.keys():
                contents = {key: self._inner(obj[key], new) for key, new in contents.items()}
        return self._fill(obj, contents, partial(refill, obj), mode)

    def _inner(self, old: Any, new: Any) -> Any:
        alike = type(old) is type(new) and type(old) in (dict, list, tuple, set)
        return self._refill(old, new, Mode.LIVE) if alike else new

    def _is_data(self, saved: Saved) -> bool:
        """Whether it holds only plain values and single numbers, like a log, and so needs no target."""
        if type(saved) is int:
            info = self.source.info(saved)
            return not info.shape or info.origin == "bytes"
        return type(saved) is not Branch or (saved.kind != "record" and all(map(self._is_data, saved.items.values())))

    def _group(self, target: Group, saved: Saved, name: str, mode: Mode) -> Build:
        branch = tree.as_branch(saved)
        if mode in _OPEN and target.kind != "record":
            return self._open_group(target, branch, name, mode) if branch else self.as_saved(saved, name)
        if saved == Value(None) and target.kind == "record" and not target.children:
            return partial(_constant, target.obj)  # as Orbax saves Optax's empty states
        if branch is None:
            return self._differs(name, saved, f"a {type(target.obj).__name__}")
        if target.children.keys() != branch.items.keys() and _is_log(target, branch) and self._is_data(saved):
            return self._replace_contents(target.obj, saved, name, mode)
        if target.children.keys() != branch.items.keys() and target.resize_problems(None) is None:
            is_empty = (
                not target.children and target.kind != "record" and branch.kind not in (*tree.SEQUENCES, "record")
            )
            if is_empty or self.was(growth.RESIZED, target, name):
                return self._resized(target, branch, name, mode)
            if isinstance(target.obj, deque) and branch.kind in tree.SEQUENCES:
                return self._replace_contents(target.obj, saved, name, mode)
        if target.mode is not None and not (target.mode is Mode.PURE and mode in _OPEN):
            mode = target.mode
        return target.restore(self, branch, name, mode)

    def _resized(self, target: Group, saved: Branch, name: str, mode: Mode) -> Build:
        """The container gets the saved keys. What it has under those is filled as ever."""
        builds = {
            segment: self.match(target.children[segment], child, names.join(name, segment), mode)
            if segment in target.children
            else self.as_saved(child, names.join(name, segment))
            for segment, child in saved.items.items()
            if segment in target.children or not self.report.may_skip(names.join(name, segment))
        }
        obj = target.obj
        if target.kind == "record":
            return lambda: self._fill(obj, _run(builds), target.rebuild, mode)
        if not isinstance(obj, Mapping):
            return lambda: self._fill(obj, list(_run(builds).values()), partial(refill, obj), mode)
        keys = dict(zip(target.children, obj, strict=True))
        return lambda: self._fill(obj, _by_key(_run(builds), keys, saved), partial(refill, obj), mode)

    def _open_group(self, target: Group, saved: Branch, name: str, mode: Mode, kept: tuple[str, ...] = ()) -> Build:
        builds = {
            segment: self.match(target.children[segment], child, names.join(name, segment), mode)
            if segment in target.children
            else self.as_saved(child, names.join(name, segment))
            for segment, child in saved.items.items()
        }
        if not isinstance(target.obj, Mapping) or saved.kind in tree.SEQUENCES:
            if isinstance(target.obj, Mapping) or saved.kind not in tree.SEQUENCES:
                return lambda: saved.container(_run(builds))
            return lambda: refill(target.obj, _run(builds).values(), False)
        # The target's own key objects, such as enums, and its own kind of mapping.
        keys = dict(zip(target.children, target.obj, strict=True))
        builds |= {segment: partial(_constant, target.children[segment].obj) for segment in kept}
        return lambda: refill(target.obj, _by_key(_run(builds), keys, saved), False)

    def _stateful(self, target: Stateful, saved: Saved, name: str) -> Build:
        if target.in_place and id(target.obj) in self._statefuls:
            first_name, first, build = self._statefuls[id(target.obj)]
            self.fills.require_equal(first_name, first, name, saved)
            return build
        outer, self._made = (self._made, self._is_owned), {}
        self._is_owned = self._is_owned or target.mode in _OPEN
        of = saved.of if isinstance(saved, Value | Branch) else None
        if isinstance(saved, Value | Branch) and not target.is_placeholder and (saved.converted or (of and target.of)):
            saved = structs.replace(saved, converted=False, of=None)
        inner = self._stateful_contents(target, saved, name, of)
        self._made, self._is_owned = outer

        @cache
        def restore() -> Any:
            state = inner()
            with self.report.calling(name):
                result = target.accept(state)
            return target.obj if target.in_place else result

        if target.in_place:
            self._statefuls[id(target.obj)] = (name, saved, restore)
        return restore

    def _stateful_contents(self, stateful: Stateful, saved: Saved, name: str, of: str | None) -> Build:
        target, branch = stateful.inner, tree.as_branch(saved)
        if stateful.mode is not Mode.OWNED or not isinstance(target, Group) or not isinstance(target.obj, Mapping):
            return self.match(target, saved, name, stateful.mode)
        if branch is None or branch.kind in tree.SEQUENCES:
            return self._differs(name, saved, f"a {type(stateful.obj).__name__}")
        # An object may make entries as it goes, but those that it has must be restored.
        kept = tuple(segment for segment in target.children if segment not in branch.items)
        # But another version of a scheduler may have more entries or fewer.
        same_class = stateful.closed and of is not None and of == stateful.of and bool(target.children and branch.items)
        if self.was(growth.RESIZED, target, name):
            return self._open_group(target, branch, name, Mode.OWNED)
        for segment in kept:
            if not same_class and not (stateful.closed and of is None and branch.items and segment.startswith("_")):
                self.missing(target.children[segment], names.join(name, segment))
        if stateful.closed:
            for segment, child in branch.items.items():
                if segment not in target.children and not same_class:
                    self.unused(child, names.join(name, segment))
            if not same_class:
                branch = Branch(
                    branch.kind, {s: n for s, n in branch.items.items() if s in target.children}, branch.keys
                )
        return self._open_group(target, branch, name, Mode.OWNED, kept)

    def _fill(self, obj: Any, contents: Any, rebuild: Callable[[Any, bool], Any], mode: Mode) -> Any:
        """Fill a container in place, unless it stands twice in the target and is owed other contents here."""
        if mode is not Mode.LIVE:
            return rebuild(contents, False)
        first = self._filled.setdefault(id(obj), contents)
        return rebuild(contents, first is contents or _identical(first, contents))


def _constant(value: Any) -> Any:
    return value


def _run(builds: dict[str, Build]) -> dict[str, Any]:
    return {segment: build() for segment, build in builds.items()}


def _by_key(restored: dict[str, Any], keys: dict[str, Any], saved: Branch) -> dict[Any, Any]:
    return {keys[segment] if segment in keys else saved.key(segment): value for segment, value in restored.items()}


def _short(value: Any) -> str:
    text = repr(value) if not isinstance(value, int) or value.bit_length() < 200 else "an int"
    return text if len(text) <= 40 else f"a {type(value).__name__}"


def _is_log(target: Group, saved: Branch) -> bool:
    """Whether the container is of a kind that grows, and holds no array that should be filled."""
    grows = defaultdict | Counter if saved.kind in tree.MAPPINGS else list | deque
    return isinstance(target.obj, grows) and all(
        not isinstance(leaf, Array) or leaf.origin == "scalar" for _, leaf in nodes.leaves(target)
    )


def _identical(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is dict:
        return a.keys() == b.keys() and all(_identical(a[key], b[key]) for key in a)
    if type(a) in (list, tuple):
        return len(a) == len(b) and all(map(_identical, a, b))
    return type(a) in (int, float, str, bytes, set) and bool(a == b)
