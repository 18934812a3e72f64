"""Recompute for whole torch modules."""

import difflib
from collections.abc import Iterable, Iterator
from typing import Any, Self

from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper

from midrun._introspect.torch_modules import plain_names
from midrun._patterns import Pattern
from midrun._recompute.api import Method, run
from midrun._recompute.options import Options

Which = type[nn.Module] | str | Iterable[type[nn.Module] | str]


class Recomputed(ActivationWrapper):
    """Its base gives it the `state_dict` and the attributes of the module within."""

    def __init__(self, module: nn.Module, options: Options) -> None:
        super().__init__(module)  # type: ignore[no-untyped-call]
        self._options, self.training = options, module.training

    def __setattr__(self, name: str, value: Any) -> None:
        inner = vars(self).get("_modules", {}).get("_checkpoint_wrapped_module")
        if inner is not None and name[0] != "_" and not hasattr(type(self), name) and name != "training":
            setattr(inner, name, value)
        else:
            super().__setattr__(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return run(self._checkpoint_wrapped_module, args, kwargs, self._options)


class Handle:
    """`names` are those of the modules that are recomputed. Leaving a `with` block calls `remove`."""

    def __init__(self, modules: dict[str, nn.Module], options: Options) -> None:
        self.names = list(modules)
        self._methods = [Method(module, "forward", options) for module in modules.values()]
        for method in self._methods:
            vars(method.owner)["forward"] = method

    def remove(self) -> None:
        """Run the modules plainly again."""
        for method in self._methods:
            method.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def recompute_modules(model: nn.Module, which: Which, *, check: bool | None = None) -> Handle:
    """Recompute the `forward` of chosen modules. Names, `state_dict` and types stay as they are.

    Args:
        which: a class, a pattern for names such as "transformer.h.*", or several. `*` stops at a dot, and `**` does
            not. A module within another that is chosen is left to that one.
        check: as for `recomputed`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"recompute_modules() takes a torch module; got a {type(model).__name__}.")
    options, named = Options(check), dict(plain_names(model))
    rules: list[Any] = list(which) if isinstance(which, Iterable) and not isinstance(which, str) else [which]
    chosen: set[str] = set()
    for rule in rules or [which]:
        if not (found := set(_matching(named, rule))):
            close = difflib.get_close_matches(rule, named, 3, 0.3) if isinstance(rule, str) else []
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
