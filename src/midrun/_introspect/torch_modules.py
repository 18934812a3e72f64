"""The submodules of a torch module, under the names that they have without wrappers such as DDP or `torch.compile`."""

from collections.abc import Container, Iterator

from torch.nn import Module

from midrun._introspect.compat import ATTRIBUTES_NOT_IN_KEYS, WRAPPED_MODULE_ATTRIBUTES, submodules_of


def plain_names(module: Module) -> Iterator[tuple[str, Module]]:
    """Each module that is no wrapper, once, under its name in the plain model."""
    innermost = {plain: member for _, plain, member in members(module)}
    first = {id(member): plain for plain, member in reversed(innermost.items())}
    return ((plain.removesuffix("."), member) for plain, member in innermost.items() if first[id(member)] == plain)


def known_name(key: str, known: Container[str]) -> str | None:
    """Which of the plain names this key of a `state_dict` stands for, if the model was in wrappers."""
    wrappers = {*WRAPPED_MODULE_ATTRIBUTES.values(), *ATTRIBUTES_NOT_IN_KEYS}
    parts = key.split(".")
    while (name := ".".join(parts)) not in known:
        # Those with a private name first, since a model may have a `module` of its own.
        places = sorted((part[0] != "_", at) for at, part in enumerate(parts[:-1]) if part in wrappers)
        if not places:
            return None
        del parts[places[0][1]]
    return name


def members(module: Module, prefix: str = "", plain: str = "") -> Iterator[tuple[str, str, Module]]:
    """Each module, with the prefix of its keys in the `state_dict` and that prefix without wrappers."""
    yield prefix, plain, module
    if not (children := submodules_of(module)):
        return
    bases = (base for base in type(module).__mro__ if base.__module__.startswith(("torch.", "torchax.")))
    inner = next(
        (WRAPPED_MODULE_ATTRIBUTES[base.__name__] for base in bases if base.__name__ in WRAPPED_MODULE_ATTRIBUTES), None
    )
    for attribute, child in children.items():
        if child is not None:
            part = "" if attribute in ATTRIBUTES_NOT_IN_KEYS else f"{attribute}."
            yield from members(child, prefix + part, plain if attribute == inner else plain + part)
