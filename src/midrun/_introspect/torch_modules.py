"""The submodules of a torch module, under the names that they have without wrappers such as DDP or `torch.compile`."""

from collections.abc import Iterator

from torch.nn import Module

# By class name, since importing their homes takes seconds: the attribute that holds the real module.
_WRAPPERS = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "JittableModule": "_model",
}
# These hide that attribute from their `state_dict` themselves.
_HIDDEN = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def plain_names(module: Module) -> Iterator[tuple[str, Module]]:
    """Each module that is no wrapper, once, under its name in the plain model."""
    innermost = {plain: member for _, plain, member in members(module)}
    first = {id(member): plain for plain, member in reversed(innermost.items())}
    return ((plain.removesuffix("."), member) for plain, member in innermost.items() if first[id(member)] == plain)


def members(module: Module, prefix: str = "", plain: str = "") -> Iterator[tuple[str, str, Module]]:
    """Each module, with the prefix of its keys in the `state_dict` and that prefix without wrappers."""
    yield prefix, plain, module
    if not module._modules:
        return
    bases = (base for base in type(module).__mro__ if base.__module__.startswith(("torch.", "torchax.")))
    inner = next((_WRAPPERS[base.__name__] for base in bases if base.__name__ in _WRAPPERS), None)
    for attribute, child in module._modules.items():
        if child is not None:
            step = "" if attribute in _HIDDEN else f"{attribute}."
            yield from members(child, prefix + step, plain if attribute == inner else plain + step)
