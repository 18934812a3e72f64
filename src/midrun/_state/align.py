"""Bringing another tool's tree into line with a target, where the tool writes the same thing in another way.

Each rule applies only where the saved tree does not fit as it is:

- Orbax and DCP turn integer keys into strings, and DCP leaves out empty containers.
- Orbax keeps a Flax NNX variable as `{"value": array}`.
- safetensors files leave out all but one of the tensors that are tied.
- A node may have a rule of its own, in `Node.adopt`.
"""

from collections.abc import Hashable

from msgspec import structs

from midrun._io import tree
from midrun._io.tree import Branch, Saved
from midrun._state.nodes import Array, Group, Node, Stateful


def align(target: Node, saved: Saved) -> Saved:
    is_variable = isinstance(target, Stateful)
    while isinstance(target, Stateful):
        target = target.inner
    if type(saved) is not Branch:
        return saved
    if not isinstance(target, Group):
        return saved.items["value"] if is_variable and saved.items.keys() == {"value"} else saved
    saved = target.adopt(saved)
    items, keys = dict[str, Saved](), dict(saved.keys)
    has_number_keys = not target.children.keys() & saved.items.keys() and any(
        type(k) is int for k in target.keys.values()
    )
    for segment, child in saved.items.items():
        is_renamed = f"#{segment}" in target.children or (has_number_keys and segment.isdecimal())
        if is_renamed and segment not in target.children and f"#{segment}" not in saved.items:
            keys[f"#{segment}"] = target.keys[f"#{segment}"] if f"#{segment}" in target.keys else int(segment)
            segment = f"#{segment}"
        items[segment] = align(target.children[segment], child) if segment in target.children else child
    lacking = {segment: child for segment, child in target.children.items() if segment not in items}
    present = {_memory(target.children.get(segment)): leaf for segment, leaf in items.items() if lacking}
    for segment, node in lacking.items():
        if (memory := _memory(node)) is not None and memory in present:
            items[segment] = present[memory]
        elif isinstance(node, Group) and type(node.obj) is dict and not node.children:
            items[segment] = Branch("dict", {})
    is_mapping = saved.kind in tree.SEQUENCES and keys != saved.keys
    return structs.replace(saved, kind="dict" if is_mapping else saved.kind, items=items, keys=keys)


def _memory(node: Node | None) -> Hashable:
    return node.alias if isinstance(node, Array) and node.in_place else None
