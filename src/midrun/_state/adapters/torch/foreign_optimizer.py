"""An optimizer's `state_dict` in another tool's file, laid out as midrun would have saved it (see `optimizer.py`).

Parameters are matched by name where the file has names: DCP's, or torch's `param_names`. Otherwise they are matched by
position, as torch does, but only if the shapes fit, and if the file's model lists them in the target's order.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, Protocol

from midrun._array import dtypes
from midrun._introspect.torch_modules import known_name
from midrun._io import names, tree, values
from midrun._io.source import Source
from midrun._io.tree import Branch, Saved, Value

_LIKE_PARAMETERS = ("exp_avg", "momentum_buffer")
ADVICE = "Build the optimizer as the run that saved it did: the same groups, with their parameters in the same order."


class Parameter(Protocol):
    name: str
    known_as: list[str]
    group: int
    shape: tuple[int, ...] | None
    description: str


class Unfit(Exception):
    """Its arguments are pairs of a name below the optimizer's, and what is wrong."""


def is_state_dict(saved: Branch) -> bool:
    listing = tree.find(saved, "param_groups/0/params")
    return type(listing) is Value and type(listing.value) is list


def unflatten(saved: Branch, parameters: Sequence[Parameter]) -> Branch:
    """Undo DCP's `flatten_optimizer_state_dict`, which has "state.<name>.<slot>" and "param_groups.<name>.<option>"."""
    tables: dict[str, dict[str, dict[str, Saved]]] = {"state": {}, "param_groups": {}}
    for key, node in saved.items.items():
        table, _, rest = key.partition(".")
        if table not in tables or "." not in rest:
            return saved
        name, _, part = rest.rpartition(".")
        tables[table].setdefault(name, {})[part] = node
    known, groups = _by_spelling(parameters), defaultdict[tuple[int, str], list[str]](list)
    for name, options in tables["param_groups"].items():
        found = known.get(known_name(name, known) or name)
        # Parameters that had other options stay in other groups, which then do not fit.
        groups[found[0].group if found else 0, repr(sorted(options.items()))].append(name)
    listed = (
        Branch("dict", tables["param_groups"][members[0]] | {"params": Value(members)})
        for _, members in sorted(groups.items())
    )
    state: dict[str, Saved] = {name: Branch("dict", slots) for name, slots in tables["state"].items()}
    param_groups = Branch("list", {str(index): group for index, group in enumerate(listed)})
    return Branch("dict", {"state": Branch("dict", state), "param_groups": param_groups})


def convert(
    source: Source, saved: Branch, parameters: Sequence[Parameter], count: int, in_state: Collection[str]
) -> Branch:
    """`count` is that of the target's groups, and `in_state` are the names of the state's tensors, in order."""
    groups = _items(saved.items["param_groups"])
    if len(groups) != count:
        raise Unfit(("param_groups", f"saved {len(groups)} parameter groups, target {count}"))
    slots, matched, is_by_position = _items(saved.items.get("state")), dict[Parameter, Saved | None](), False
    converted: dict[str, Saved] = {}
    for index, group in groups.items():
        settings = _items(group)
        keys, ours = _plain(source, settings["params"]), [each for each in parameters if each.group == int(index)]
        given = _plain(source, settings.pop("param_names", settings["params"]))
        if is_named := all(type(each) is str for each in given):
            ours = _by_name(index, given, ours)
        elif len(keys) != len(ours):
            raise Unfit((f"param_groups/{index}", f"saved {len(keys)} parameters, target {len(ours)}"))
        is_by_position |= not is_named
        for key, parameter in zip(keys, ours, strict=True):
            matched[parameter] = slots.pop(names.segment(key), slots.pop(names.segment(str(key)), None))
        listing = Value(values.encode({each.name: each.description for each in ours}))
        converted[index] = Branch("dict", settings | {"params": listing})
    _check_shapes(source, matched)
    if is_by_position:
        _check_order(source, parameters, in_state)
    state = Branch("dict", {})
    for parameter, node in matched.items():
        if node is not None:
            _insert(state, parameter.name, node)
    items: dict[str, Saved] = {"param_groups": Branch("list", converted), "state": state}
    extra = {key: node for key, node in saved.items.items() if key not in items}
    if slots:  # such as a step count that belongs to no parameter
        extra["state"] = Branch("dict", slots, getattr(saved.items["state"], "keys", {}))
    return Branch("record", items | ({"extra": Branch("dict", extra)} if extra else {}))


def _items(node: Saved | None) -> dict[str, Saved]:
    branch = None if node is None else tree.as_branch(node)
    return dict(branch.items) if branch else {}


def _plain(source: Source, node: Saved) -> Any:
    return source.decode(node.value) if type(node) is Value else ()


def _by_name(group: str, given: list[str], ours: list[Parameter]) -> list[Parameter]:
    """The parameter of each saved name, which is relative to its module, or to a dict of modules."""
    known = _by_spelling(ours)
    candidates = [known.get(known_name(name, known) or name, []) for name in given]
    if rows := [
        (f"state/{name}", f"{'more than one' if found else 'no'} parameter in the target's group {group} has this name")
        for name, found in zip(given, candidates, strict=True)
        if len(found) != 1
    ]:
        raise Unfit(*rows)
    taken = dict.fromkeys(found[0] for found in candidates)
    if len(taken) < len(given):
        raise Unfit((f"param_groups/{group}", "the saved group names a parameter twice"))
    if rows := [(f"state/{each.name}", f"is not in the saved group {group}") for each in ours if each not in taken]:
        raise Unfit(*rows)
    return list(taken)


def _by_spelling(parameters: Sequence[Parameter]) -> dict[str, list[Parameter]]:
    """Here "models/g/fc.weight" is also "g.fc.weight" and "fc.weight"."""
    known: dict[str, list[Parameter]] = {}
    for each in parameters:
        paths = ([names.string_key(segment) for segment in name.split("/")] for name in each.known_as)
        for spelling in {".".join(path[first:]) for path in paths for first in range(len(path))}:
            known.setdefault(spelling, []).append(each)
    return known


def _check_shapes(source: Source, matched: dict[Parameter, Saved | None]) -> None:
    """Some slots have other shapes than their parameters by design, as in Adafactor. The file shows which."""
    by_slot: dict[str, list[tuple[Parameter, tuple[int, ...], str]]] = defaultdict(list)
    for parameter, node in matched.items():
        for slot, leaf in tree.leaves(node) if node is not None and parameter.shape is not None else ():
            if type(leaf) is int and (info := source.info(leaf)).shape:
                by_slot[slot].append((parameter, info.shape, dtypes.describe(info.dtype, info.shape)))
    rows = []
    for slot, found in by_slot.items():
        unfit = [(parameter, text) for parameter, shape, text in found if shape != parameter.shape]
        is_permuted = sorted(shape for _, shape, _ in found) == sorted(each.shape or () for each, _, _ in found)
        if is_permuted or 2 * len(unfit) <= len(found) or (len(unfit) == len(found) and slot in _LIKE_PARAMETERS):
            rows += [(f"state/{p.name}/{slot}", f"saved {text}, for a parameter {p.description}") for p, text in unfit]
    if rows:
        raise Unfit(*rows)


def _check_order(source: Source, parameters: Sequence[Parameter], in_state: Collection[str]) -> None:
    """Two layers of one shape that have changed places would silently swap their optimizer states."""
    if source.format != "torch.save":  # which keeps the order of a `state_dict`, and numbers arrays in that order
        return
    group_of = {parameter.name: parameter.group for parameter in parameters}
    last: dict[tuple[str, int], tuple[int, str]] = {}  # by module and group
    for name in in_state:
        if name in group_of and type(number := tree.descend(source.tree, name)) is int:
            before = last.get(key := (name.rpartition("/")[0], group_of[name]), (number, ""))
            if number < before[0]:
                problem = f"the file has no names for its optimizer's parameters, and had this one before {before[1]}"
                raise Unfit((f"state/{name}", problem))
            last[key] = number, name


def _insert(root: Branch, name: str, node: Saved) -> None:
    *parents, last = name.split("/")
    for segment in parents:
        root = root.items.setdefault(segment, Branch("dict", {}))  # type: ignore[assignment]
    root.items[last] = node
