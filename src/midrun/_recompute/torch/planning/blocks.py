"""Finding a model's blocks: the outermost modules that are not just a stack of others."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from midrun._introspect.torch_modules import plain_names

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_blocks(model: nn.Module, unfit: set[nn.Module]) -> dict[str, nn.Module]:
    """The blocks, by name. An `unfit` module gives way to those within it. A model with no blocks is one block."""
    names = {module: name for name, module in plain_names(model)}
    root = next(iter(names))
    found = [block for block in _within(root, unfit) if block in names] or [root] * (root not in unfit)
    return {names[block]: block for block in found}


def _within(parent: nn.Module, unfit: set[nn.Module]) -> Iterator[nn.Module]:
    for child in parent.children():
        is_stack = _is_stage(child) if isinstance(parent, _LISTS) else any(map(_is_stack, child.modules()))
        if is_stack or child in unfit or type(child).forward is nn.Module.forward:
            yield from _within(child, unfit)
        elif set(dict(child.named_children())) - {"parametrizations"} or _weights(child) > 1:
            yield child


def _is_stage(member: nn.Module) -> bool:
    """A member of a list is a block, unless it is a list of blocks, or has one right within it."""
    holders = [child for child in member.children() if isinstance(child, _LISTS)]
    return (isinstance(member, _LISTS) and _is_stack(member)) or any(
        max(_large(each), default=0) > 1 for each in holders
    )


def _is_stack(module: nn.Module) -> bool:
    # Attention and an MLP are a block; more parts, or two of a kind, are several.
    counts = _large(module)
    return sum(counts) > (1 if isinstance(module, _LISTS) else 2) or max(counts, default=0) > 1


def _large(module: nn.Module) -> list[int]:
    """How many children of each type are more than a layer."""
    return list(Counter(type(child) for child in module.children() if _weights(child) > 1).values())


def _weights(module: nn.Module) -> int:
    # A layer with an adapter is still one layer.
    return sum(each.ndim > 1 and "lora_" not in name for name, each in module.named_parameters())
