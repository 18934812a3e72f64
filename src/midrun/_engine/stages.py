"""One model from the stages of a pipeline, each of which has saved only its own layers.

A name that only some processes have, and that holds arrays, is a *part*. Parts are stored like any per-process node, so
putting them together is the reader's work: it grafts other processes' parts onto the tree that one process sees.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import structs

from midrun._format import names, tree, values
from midrun._format.tree import Branch, Saved, Value

if TYPE_CHECKING:
    from midrun._engine.reader import Reader


def may_have_parts(reader: "Reader") -> bool:
    """Without reading any other process's index."""
    found = (_find(reader.tree, name) for name in reader.per_process if not name.startswith(names.OWN))
    return any(node is None or (type(node) is Branch and node.kind == "ordered") for node in found)


def is_part(reader: "Reader", name: str) -> bool:
    """Whether a leaf lies in a part."""
    above = (at for at in reader.per_process if f"{name}/".startswith(names.join(at, "")))
    if (at := next(above, None)) is None:
        return any(f"{name}/".startswith(f"{each}/") for each in reader.parts)
    below = name[len(at) :].lstrip("/").partition("/")[0]
    held = _holders(reader, at)
    if len(held) < reader.processes:
        return any(_has_arrays(node) for _, node in held)
    return any(type(node) is Branch and node.kind == "ordered" and below not in node.items for _, node in held)


def merge(reader: "Reader", wanted: Callable[[str], bool] = lambda name: True) -> None:
    """Add the `wanted` parts of other processes to the reader's tree. Its own process's go first."""
    listed = [name for name in reader.per_process if not name.startswith(names.OWN)]
    settled = {name for name in listed if _merge(reader, name, wanted)}
    if reader.grafted:
        settled |= {name for name in listed if name.endswith("/params") and _merge_listing(reader, name)}
        _merge_attributes(reader)
    reader.per_process = [name for name in reader.per_process if name not in settled]


def _merge(reader: "Reader", name: str, wanted: Callable[[str], bool]) -> bool:
    """Whether nothing per-process is left of the node."""
    held = _holders(reader, name)
    above, _, segment = name.rpartition("/")
    if len(held) < reader.processes:
        return type(parent := _find(reader.tree, above)) is Branch and _graft(
            reader, parent, above, segment, held, wanted
        )
    # The order of an `OrderedDict`, such as a `state_dict`, makes all of it one per-process node.
    ordered = [(process, node) for process, node in held if type(node) is Branch and node.kind == "ordered"]
    segments = dict.fromkeys(segment for _, node in sorted(ordered, key=lambda each: each[0]) for segment in node.items)
    if len(ordered) < len(held) or all(len(node.items) == len(segments) for _, node in ordered):
        return False
    own = ordered[0][1]
    own = reader.replace(name, structs.replace(own, items=dict(own.items), keys=dict(own.keys)))
    results = []
    for segment in segments:
        holders = [(process, node.items[segment]) for process, node in ordered if segment in node.items]
        results.append(_graft(reader, own, name, segment, holders, wanted))
    own.items = {segment: own.items[segment] for segment in segments if segment in own.items}
    own.keys |= {segment: key for _, node in ordered for segment, key in node.keys.items() if segment in own.items}
    return all(results)


def _graft(
    reader: "Reader",
    parent: Branch,
    above: str,
    segment: str,
    held: list[tuple[int, Saved]],
    wanted: Callable[[str], bool],
) -> bool:
    if not held or not _has_arrays(held[0][1]):
        return False
    name, (process, first) = names.join(above, segment), held[0]
    reader.parts.add(name)
    if segment not in parent.items and wanted(name):
        parent.items[segment] = _adopted(reader, first, process)
        reader.grafted.add(name)
    # Replicas that are equal share an array of the manifest.
    return len(held) == 1 or all(node == first and not _has_arrays(node, own=True) for _, node in held)


def _merge_listing(reader: "Reader", name: str) -> bool:
    """A dict of plain values that each process has its own entries of, as an optimizer lists its parameters."""
    above, _, segment = name.rpartition("/")
    parent = _find(reader.tree, above)
    found = [reader.decode(node.value) if type(node) is Value else None for _, node in _holders(reader, name)]
    if type(parent) is not Branch or not all(type(each) is dict for each in found):
        return False
    parent.items[segment] = Value(
        values.encode({key: value for each in reversed(found) for key, value in each.items()})
    )
    return True


def _merge_attributes(reader: "Reader") -> None:
    """What training has changed in a layer goes with that layer."""
    prefix = f"{names.OWN}/{names.ATTRIBUTES}"
    if type(reader.own) is not Branch or not (listed := [n for n in reader.per_process if n.startswith(prefix)]):
        return
    attributes = reader.own.items.setdefault(names.ATTRIBUTES, Branch("dict", {}))
    for name in listed:
        for process, node in _holders(reader, name):
            for segment in reversed(name.removeprefix(prefix).split("/")[1:]):
                node = Branch("dict", {segment: node})
            if process != reader.process:
                _add_missing(reader, attributes, _adopted(reader, node, process), 2)


def _add_missing(reader: "Reader", ours: Saved, theirs: Saved, levels: int) -> None:
    if type(ours) is not Branch or type(theirs) is not Branch or not levels:
        return
    for segment, node in theirs.items.items():
        own = ours.items.setdefault(segment, node)
        if segment == "values" and levels == 2 and type(own) is Value and type(node) is Value:
            ours.items[segment] = Value(values.encode(reader.decode(node.value) | reader.decode(own.value)))
        elif own is not node:
            _add_missing(reader, own, node, levels - 1)


def _holders(reader: "Reader", name: str) -> list[tuple[int, Saved]]:
    if reader.holders is None:
        reader.prefetch(range(reader.processes))
        reader.holders = {}
        for process in sorted(range(reader.processes), key=lambda each: each != reader.process):
            for at, node in reader.index(process).local.items():
                reader.holders.setdefault(at, []).append((process, node))
    return reader.holders.get(name, [])


def _adopted(reader: "Reader", node: Saved, process: int) -> Saved:
    if type(node) is Branch:
        return structs.replace(node, items={s: _adopted(reader, child, process) for s, child in node.items.items()})
    return reader.adopt(process, node) if type(node) is int and node < 0 else node


def _has_arrays(node: Saved, *, own: bool = False) -> bool:
    """`own` counts only those of a process's own index."""
    return any(type(leaf) is int and (leaf < 0 or not own) for _, leaf in tree.leaves(node))


def _find(node: Saved | None, name: str) -> Saved | None:
    for segment in name.split("/") if name else ():
        node = node.items.get(segment) if type(node) is Branch else None
    return node
