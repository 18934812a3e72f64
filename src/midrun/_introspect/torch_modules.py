"""The submodules of a torch module, under the names that they have without wrappers such as DDP or `torch.compile`."""

from collections.abc import Iterator

from torch.nn import Module

from midrun._introspect.compat import ATTRIBUTES_NOT_IN_KEYS, WRAPPED_MODULE_ATTRIBUTES, submodules_of


def plain_names(module: Module) -> Iterator[tuple[str, Module]]:
    """Each module that is no wrapper, once, under its name in the plain model."""
    innermost = {plain: member for _, plain, member in members(module)}
    first = {id(member): plain for plain, member in reversed(innermost.items())}
    return ((plain.removesuffix("."), member) for plain, member in innermost.items() if first[id(member)] == plain)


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
