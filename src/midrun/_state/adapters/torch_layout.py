"""How a torch optimizer looks in a saved tree. This is used without torch, so it does not import it.

optimizer/param_groups/0/params     the names of the group's parameters, as the keys of a dict
optimizer/state/<parameter's name>  its optimizer state
optimizer/grads/<parameter's name>  its gradient, in mid-accumulation
"""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from msgspec import structs

from midrun._errors import UnsupportedState
from midrun._io import names, tree, values
from midrun._io.source import Source
from midrun._io.tree import Branch, Saved, Value
from midrun._state.adapters.adapter import Adapter


class _Optimizers:
    def follow_renames(
        self,
        source: Source,
        leaves: dict[str, Saved],
        moves: dict[str, str | None],
        rename: Callable[[str], str | None],
    ) -> None:
        for name, leaf in leaves.items():
            found = re.fullmatch(r"(.*?)param_groups/\d+/params", name)
            listing = source.decode(leaf.value) if found and type(leaf) is Value else None
            if not found or type(listing) is not dict or not (moved := moves.get(name)):
                continue
            old_home, new_home = found[1], moved.removesuffix(name.removeprefix(found[1]))
            new = {old: (old in leaves and rename(old)) or old for old in listing}
            leaves[name] = Value(values.encode({new[old]: text for old, text in listing.items()}))
            for state in moves:
                if state.startswith((f"{old_home}state/", f"{old_home}grads/")):
                    part, _, rest = state.removeprefix(old_home).partition("/")
                    if parameter := next((each for each in _prefixes(rest) if new.get(each, each) != each), None):
                        moves[state] = f"{new_home}{part}/{new[parameter]}{rest.removeprefix(parameter)}"

    def follows_layers(self, root: Saved, name: str, modules: Collection[str]) -> bool:
        """True for an optimizer's list of parameters, and for its state and gradients of those modules."""
        segments = name.split("/")
        for depth, segment in enumerate(segments):
            if tree.descend(root, "/".join([*segments[:depth], "param_groups"])) is None:
                continue
            below = "/".join([*segments[depth + 1 :], ""])
            if segment == "param_groups" and segments[depth + 2 :] == ["params"]:
                return True
            if segment in ("state", "grads"):
                prefixes = (names.join(module, "") for module in modules)
                return any(below.startswith(each) or each.startswith(below) for each in prefixes)
        return False

    def for_export(self, source: Source, format: str) -> Source:
        return source.replace(tree=_by_position(source, source.tree)) if format in ("torch", "lightning") else source


def _prefixes(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition("/")[0]


def _by_position(source: Source, node: Any) -> Any:
    """With each optimizer as its `state_dict()`. `load_state_dict` would take midrun's layout, and drop its state."""
    if type(node) is not Branch:
        return node
    if node.kind != "record" or not {"param_groups", "state", "grads"} <= node.items.keys():
        return structs.replace(node, items={key: _by_position(source, child) for key, child in node.items.items()})
    if source.merged:
        raise UnsupportedState(
            f"{source.folder} has the optimizers of pipeline stages. torch matches an optimizer's state to parameters "
            "by position, and the stages do not show the order in the whole model; nothing was written. Select the "
            "model alone; or load the checkpoint into the whole model and its optimizer, and save those."
        )
    parts: Any = node.items
    groups, states, count = dict[str, Saved](), dict[int, Saved](), 0
    for key, group in parts["param_groups"].items.items():
        listed = dict(enumerate(source.decode(group.items["params"].value), count))
        states |= {n: found for n, name in listed.items() if (found := tree.descend(parts["state"], name)) is not None}
        groups[key], count = (
            structs.replace(group, items=group.items | {"params": Value([*listed])}),
            count + len(listed),
        )
    state = Branch("dict", {f"#{n}": found for n, found in states.items()}, {f"#{n}": n for n in states})
    return Branch(
        "dict", getattr(parts.get("extra"), "items", {}) | {"state": state, "param_groups": Branch("list", groups)}
    )


ADAPTER = Adapter(saved_layout=_Optimizers())
