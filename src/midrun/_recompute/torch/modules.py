"""Recompute for whole torch modules."""

import difflib
from collections.abc import Iterable, Iterator
from typing import Any, Self

from torch import nn

from midrun._introspect.torch_modules import plain_names
from midrun._patterns import Pattern
from midrun._recompute.options import Options
from midrun._recompute.overrides import RecomputedMethod
from midrun._recompute.torch import compat, compiled

Which = type[nn.Module] | str | Iterable[type[nn.Module] | str]


class Recomputed(compat.activation_wrapper()):  # type: ignore[misc]
    """What `recomputed` returns for a module. Its base class shows the inner module's `state_dict` and attributes."""

    def __init__(self, module: nn.Module, options: Options) -> None:
        super().__init__(module)
        self._options, self.training = options, module.training

    def __setattr__(self, name: str, value: Any) -> None:
        inner = getattr(self, compat.WRAPPED_MODULE) if "_options" in vars(self) else None
        if inner is not None and name[0] != "_" and not hasattr(type(self), name) and name != "training":
            setattr(inner, name, value)
        else:
            super().__setattr__(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return compiled.run(getattr(self, compat.WRAPPED_MODULE), args, kwargs, self._options)


class Handle:
    """`names` are those of the modules that are recomputed. Leaving a `with` block calls `remove`."""

    def __init__(self, modules: dict[str, nn.Module], options: Options) -> None:
        self.names = list(modules)
        self._methods = [
            RecomputedMethod(each, "forward", compiled.run, options).install() for each in modules.values()
        ]

    def remove(self) -> None:
        """Run the modules plainly again."""
        for method in self._methods:
            method.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def recompute_modules(model: nn.Module, which: Which, *, check: bool | None = None) -> Handle:
    """Recompute the `forward` of chosen submodules. Names, `state_dict` and types stay as they are.

    Args:
        model: The model, which may be wrapped in DDP or sharded with FSDP2.
        which: A class, a pattern for module names such as `"transformer.h.*"`, or a list of those. `*` stops at a dot,
            and `**` does not. Where one chosen module contains another, only the outer one is recomputed.
        check: As for `midrun.recomputed`.

    Returns:
        A handle. Its `names` are the chosen modules, and its `remove()` undoes this call, as does leaving `with`.

    Raises:
        ValueError: A class or pattern matches no module.

    Example:
        >>> import midrun, torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU(), torch.nn.Linear(2, 2))
        >>> midrun.torch.recompute_modules(model, torch.nn.Linear).names
        ['0', '2']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"recompute_modules() takes a torch module; got a {type(model).__name__}.")
    options, named = Options(check), dict(plain_names(model))
    rules: list[Any] = list(which) if isinstance(which, Iterable) and not isinstance(which, str) else [which]
    chosen: set[str] = set()
    for rule in rules or [which]:
        if not (found := set(_matching(named, rule))):
            close = difflib.get_close_matches(rule, named, 3, 0.3) if isinstance(rule, str) else []
            close = [f"{name}.*" if name == rule else name for name in close]  # a container of blocks
            has = close or sorted({type(module).__name__ for module in named.values()})[:20]
            raise ValueError(f"{rule!r} matches no module that has a forward. The model has {', '.join(has)}.")
        chosen |= found
    return Handle(
        {name: named[name] for name in named if name in chosen and chosen.isdisjoint(_parents(name))}, options
    )


def _matching(named: dict[str, nn.Module], rule: Any) -> Iterator[str]:
    if not isinstance(rule, str) and not (isinstance(rule, type) and issubclass(rule, nn.Module)):
        raise TypeError(f"which is a module class, a name pattern, or a list of those; got {rule!r}.")
    for name, module in named.items():
        fits = _fits(name, rule) if isinstance(rule, str) else isinstance(module, rule)
        if fits and (type(module).forward is not nn.Module.forward or "forward" in vars(module)):
            yield name


def _fits(name: str, text: str) -> bool:
    """`block.**` takes the block itself too. The model has the empty name, which a lone `*` does not stand for."""
    spellings = (text, text.removesuffix(".**"))
    return any(Pattern(each, ".").matches_whole(name) for each in spellings) and (bool(name) or text in ("", "**"))


def _parents(name: str) -> Iterator[str]:
    while name:
        name = name.rpartition(".")[0]
        yield name
