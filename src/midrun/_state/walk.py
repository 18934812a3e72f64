"""Turning a live state into nodes, by the first rule that knows each object's type."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from midrun._errors import UnsupportedState, table
from midrun._io import names, values
from midrun._state.nodes import Invariant, Node, Plain

# Makes the node for an object, given the walker and the object's name in the state.
Handler = Callable[["Walker", Any, str], Node]
# Returns the handler for an object, or None. It is asked once for each type, with the first object of it.
Rule = Callable[[Any], Handler | None]


class Unsupported(Exception):
    """Raised by a handler, with what is wrong and what to do; the walker adds the name."""


class Walker:
    """Make one with `adapters.walker()`. A handler calls `children` or `inner` for what its object holds."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._handlers: dict[type, Handler] = {}
        self._ancestors: set[int] = set()
        self._problems: list[tuple[str, str]] = []
        self._deferred: list[tuple[str, Callable[[Node], None]]] = []
        self.pytree_depth, self.action = 0, ""
        self.helpers_of: Any = None  # while in the state of this optimizer: see `recreate.is_helper`

    def walk(self, state: Any, action: str) -> Node:
        """The state's nodes, or one error that lists every leaf that has none."""
        self.action = action
        try:
            root = self.node(state, "")
            while self._deferred:
                name, finish = self._deferred.pop(0)
                try:
                    finish(root)
                except Unsupported as problem:
                    self._problems.append((name, str(problem)))
        except RecursionError:
            raise UnsupportedState(f"The state is nested too deeply to be {action}. Flatten it.") from None
        refuse(self._problems, action)
        return root

    def node(self, obj: Any, name: str) -> Node:
        handler = self._handlers.get(type(obj))
        if handler is None:
            handler = self._handlers[type(obj)] = next(filter(None, (rule(obj) for rule in self._rules)))
        try:
            return handler(self, obj, name)
        except Unsupported as problem:
            self._problems.append((name, str(problem)))
            return Plain(None, None)

    def children(self, parent: Any, items: Iterable[tuple[str, Any]], name: str) -> dict[str, Node]:
        """The nodes of `items`, which are given by segment."""
        self._enter(parent)
        try:
            prefix = names.join(name, "")
            return {segment: self.node(child, prefix + segment) for segment, child in items}
        finally:
            self._ancestors.remove(id(parent))

    def inner(self, obj: Any, state: Any, name: str) -> Node:
        """The node of the state that `obj` shows, under that object's own name."""
        self._enter(obj)
        try:
            return self.node(state, name)
        finally:
            self._ancestors.remove(id(obj))

    def refuse(self, name: str, problem: str) -> None:
        self._problems.append((name, problem))

    def defer(self, name: str, finish: Callable[[Node], None]) -> None:
        """Call `finish` with the root once everything else has its name."""
        self._deferred.append((name, finish))

    def _enter(self, obj: Any) -> None:
        if id(obj) in self._ancestors:
            raise Unsupported("refers back to something that holds it; remove the cycle")
        self._ancestors.add(id(obj))


def invariant(value: Any, advice: str, *, is_optional: bool = False) -> Invariant:
    return Invariant(value, values.encode(value), advice, is_optional=is_optional)


def refuse(problems: list[tuple[str, str]], action: str) -> None:
    if problems:
        count = "1 leaf" if len(problems) == 1 else f"{len(problems)} leaves"
        error = UnsupportedState(f"{count} of the state cannot be {action}; nothing was changed.\n{table(problems)}")
        error.leaves = problems
        raise error


def type_name(obj: Any) -> str:
    kind = type(obj)
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"
