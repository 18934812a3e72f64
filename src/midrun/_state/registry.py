"""The user's own types."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from midrun._state import builtin, recreate
from midrun._state.nodes import Mode, Node, Stateful
from midrun._state.walk import Handler, Unsupported, Walker

T = TypeVar("T")

_registered: dict[type, Handler] = {}
_from_state: dict[type, recreate.Make] = {}


def register(type: type[T], *, to_state: Callable[[T], Any], from_state: Callable[[Any], T]) -> None:
    """Teach midrun to save a type of your own, and its subclasses. Registering a type again replaces its functions.

    Args:
        type: The class.
        to_state: Given an object, returns anything that midrun can save.
        from_state: Given that back, returns the object that replaces the target's.

    Raises:
        ValueError: The type is one of Python's own, such as `dict`.

    Example:
        >>> import midrun
        >>> class Vocabulary:
        ...     def __init__(self, words):
        ...         self.words = words
        >>> midrun.register(Vocabulary, to_state=lambda each: each.words, from_state=Vocabulary)
        >>> midrun.save("ckpt", Vocabulary(["a", "b"]))
        >>> midrun.load("ckpt", Vocabulary([])).words
        ['a', 'b']
    """
    if not inspect.isclass(type):
        raise TypeError(f"register takes a class; got {type!r}.")
    if not callable(to_state) or not callable(from_state):
        raise TypeError("to_state and from_state must be functions of one argument.")
    if type is object or type in builtin.EXACT:
        raise ValueError(f"The way {type.__name__} is saved cannot be changed. Register a subclass of it.")

    def handler(walker: Walker, obj: Any, name: str) -> Node:
        state = to_state(obj)
        if isinstance(state, type):
            raise Unsupported(f"to_state returned another {type.__name__}; return plain values or arrays")
        return Stateful(obj, walker.inner(obj, state, name), from_state, Mode.OWNED, in_place=False, of=of)

    of = recreate.label("registered", type)
    _registered[type], _from_state[type] = handler, from_state


def rule(obj: Any) -> Handler | None:
    return next((_registered[base] for base in type(obj).__mro__ if base in _registered), None)


def family(name: str, _: list[str]) -> recreate.Make | None:
    return _from_state.get(recreate.find_class(object, name, _from_state.__contains__))
