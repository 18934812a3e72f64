"""Replacing a method of one object, such as a module's `forward`, without changing the object's type or names."""

import functools
from collections.abc import Callable
from typing import Any, Self

from midrun._recompute.options import Options
from midrun._recompute.without_autograd import is_symbolic

Runner = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any], Options], Any]


class Override:
    """A callable in an object's `__dict__` that hides one of its methods. `__wrapped__` is the hidden method.

    Unlike a closure, it follows the object through a deep copy. It takes the place of an earlier override.
    """

    def __init__(self, owner: Any, name: str) -> None:
        previous = vars(owner).get(name)
        self.owner, self.name = owner, name
        self.previous: Any = previous.previous if isinstance(previous, Override) else previous
        # Not the bound method, which pickle and torch.compile would look up by name, and so find this.
        self.__wrapped__ = self.previous or functools.partial(getattr(type(owner), name), owner)

    def install(self) -> Self:
        vars(self.owner)[self.name] = self
        return self

    def remove(self) -> None:
        attributes = vars(self.owner)
        if attributes.get(self.name) is self:
            del attributes[self.name]
            if self.previous is not None:
                attributes[self.name] = self.previous


class RecomputedMethod(Override):
    """Runs the method as a region."""

    def __init__(self, owner: Any, name: str, run: Runner, options: Options) -> None:
        super().__init__(owner, name)
        self._run, self._options = run, options

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_symbolic(args, kwargs):
            return self.__wrapped__(*args, **kwargs)
        return self._run(self.__wrapped__, args, kwargs, self._options)
