"""One model from the stages of a pipeline, each of which has saved only its own layers.

Those are stored like any per-rank node, so putting them together is done at the load. A module or `state_dict`
counts as *staged* if only some processes have some of its dotted names, and no name has two values in two stages.
Processes with the same names are replicas of a stage, whose buffers may differ. Nothing else is ever merged.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeGuard

from msgspec import structs

from midrun._io import names, tree, values
from midrun._io.source import Source
from midrun._io.tree import Branch, Saved, Value
from midrun._state import adapters

Copies = dict[int, Saved]  # by rank, the source's own first
_ATTRIBUTES = f"{names.INTERNAL}/{names.ATTRIBUTES}"


def for_world_size(source: Source, world_size: int) -> Source:
    """With every stage's layers, if the job is of another size than the one that saved."""
    if source.rank_was_chosen or source.world_size == world_size:
        return source
    stages = Stages(source)
    return stages.merge() if stages.lacks_layers() else source


class Stages:
    def __init__(self, source: Source) -> None:
        self._source = source.unmerged or source

    def lacks_layers(self) -> bool:
        """Whether this process's view may, judged without reading any other's index."""

        def may_lack(name: str) -> bool:
            node = tree.descend(self._source.tree, name)
            return "." in name.rpartition("/")[2] if node is None else _is_module(node) and "." in "".join(node.items)

        return any(may_lack(name) for name in self._source.per_rank if not name.startswith(names.INTERNAL))

    def has(self, name: str) -> bool:
        """Whether it is a leaf of only some stages."""
        above, _, segment = name.rpartition("/")
        if {name, above}.isdisjoint(self._source.per_rank):
            return False
        return len(self._modules.get(above, {}).get(segment, ())) not in (0, self._source.world_size)

    def merge(self, wanted: Callable[[str], bool] = lambda name: True) -> Source:
        """The source with the `wanted` leaves of other stages, and the optimizers' state for them."""
        source, added, settled = self._source, set[str](), set[str]()
        root = source.tree
        for above, held in self._modules.items():
            module = tree.descend(root, above)
            assert type(module) is Branch
            items = dict(module.items)
            for segment, copies in held.items():
                if segment not in items and wanted(name := names.join(above, segment)):
                    items[segment] = self._union(copies)
                    added.add(name)
            if module.kind == "ordered":
                items = {segment: items[segment] for segment in held if segment in items}
            root = tree.put(root, above, structs.replace(module, items=items))
            agreed = {names.join(above, segment) for segment, copies in held.items() if _agree(copies)}
            settled |= agreed | ({above} if len(agreed) == len(held) else set())
        if not added:
            return source
        layouts = adapters.saved_layouts()
        for name, copies in self._copies.items():
            if any(layout.follows_layers(root, name, self._modules) for layout in layouts):
                root = tree.put(root, name, self._union(copies))
                settled.add(name)
        per_rank = tuple(name for name in source.per_rank if name not in settled)
        internal = self._merged_attributes()
        return source.replace(tree=root, internal=internal, per_rank=per_rank, merged=frozenset(added), unmerged=source)

    @cached_property
    def _copies(self) -> dict[str, Copies]:
        """Of each per-rank node."""
        source, found = self._source, defaultdict[str, Copies](dict)
        ranks = sorted(range(source.world_size), key=lambda each: each != source.rank)
        for rank, nodes in zip(ranks, source.nodes_of(ranks), strict=True):
            for name, node in nodes.items():
                found[name][rank] = node
        return found

    @cached_property
    def _modules(self) -> dict[str, dict[str, Copies]]:
        """The staged ones, with their per-rank items. An `OrderedDict` is one per-rank node as a whole."""
        found = defaultdict[str, dict[str, Copies]](dict)
        for name, copies in self._copies.items():
            above, _, segment = name.rpartition("/")
            if len(copies) == self._source.world_size and all(map(_is_module, copies.values())):
                for rank, module in sorted(copies.items()):
                    for segment, node in getattr(module, "items", {}).items():
                        found[name].setdefault(segment, {})[rank] = node
            elif name and _is_module(tree.descend(self._source.tree, above)):
                found[above][segment] = copies
        is_in_tree = {name: type(tree.descend(self._source.tree, name)) is Branch for name in found}
        return {name: held for name, held in found.items() if is_in_tree[name] and self._is_staged(held)}

    def _is_staged(self, held: dict[str, Copies]) -> bool:
        stages = defaultdict[int, set[str]](set)
        for segment, copies in held.items():
            for rank in copies:
                stages[rank].add(segment)
        numbers: dict[frozenset[str], int] = {}
        stage_of = {rank: numbers.setdefault(frozenset(own), len(numbers)) for rank, own in stages.items()}
        has_layers = any("." in segment and len(copies) < self._source.world_size for segment, copies in held.items())
        return has_layers and all(
            _agree(copies) or len(set(map(stage_of.get, copies))) == 1 for copies in held.values()
        )

    def _merged_attributes(self) -> Saved | None:
        """The source's internal state, in which what training has changed in a layer goes with that layer."""
        source, prefixes = self._source, tuple(names.join(module, "") for module in self._modules)
        if type(source.internal) is not Branch:
            return source.internal
        ours = source.internal.items.get(names.ATTRIBUTES, Branch("dict", {}))
        if type(ours) is not Branch:
            return source.internal
        items = dict(ours.items)
        for name, copies in self._copies.items():
            for rank, node in copies.items() if f"{name}/".startswith(f"{_ATTRIBUTES}/") else ():
                for segment in reversed(name.split("/")[2:]):
                    node = Branch("dict", {segment: node})
                theirs = getattr(node, "items", {}) if rank != source.rank else {}
                for how, changed in theirs.items():
                    if (layers := self._within(changed, prefixes)) is not None:
                        known = {source.rank: items[how]} if how in items else {}
                        items[how] = self._union(known | {rank: layers})
        return tree.put(source.internal, names.ATTRIBUTES, structs.replace(ours, items=items) if items else None)

    def _within(self, changed: Saved, prefixes: tuple[str, ...]) -> Saved | None:
        """The attributes of submodules of these modules."""

        def is_layers(name: Any) -> bool:
            return str(name).startswith(prefixes) and "." in str(name)

        if type(changed) is Branch:
            return Branch("dict", {s: node for s, node in changed.items.items() if is_layers(names.string_key(s))})
        plain = self._source.decode(changed.value) if type(changed) is Value else None
        kept = {name: value for name, value in plain.items() if is_layers(name)} if type(plain) is dict else None
        return None if kept is None else Value(values.encode(kept))

    def _union(self, copies: Copies) -> Saved:
        """Of mappings, every key; of anything else, the first."""
        (rank, first), *_ = copies.items()
        if type(first) is int:
            return self._source.array_of(rank, first)
        if type(first) is Branch:
            alike = {p: node for p, node in copies.items() if type(node) is Branch and node.kind == first.kind}
            alike = {rank: first} if first.kind in tree.SEQUENCES else alike
            items = defaultdict[str, Copies](dict)
            for holder, branch in alike.items():
                for segment, node in branch.items.items():
                    items[segment][holder] = node
            keys = {segment: key for branch in alike.values() for segment, key in branch.keys.items()}
            return structs.replace(first, items={s: self._union(each) for s, each in items.items()}, keys=keys)
        plain: list[Any] = [
            self._source.decode(node.value) if type(node) is Value else None for node in copies.values()
        ]
        if len(plain) > 1 and all(type(each) is dict for each in plain):
            # The keys in the order of the stages, each with the first copy's value.
            keys = dict.fromkeys(key for _, each in sorted(zip(copies, plain, strict=True)) for key in each)
            return Value(values.encode({key: next(each[key] for each in plain if key in each) for key in keys}))
        return first


def _is_module(node: Saved | None) -> TypeGuard[Branch]:
    return type(node) is Branch and node.kind in ("record", "ordered")


def _agree(copies: Copies) -> bool:
    """Equal arrays share a number of the manifest's; a negative one is a process's own."""
    first, *others = copies.values()
    is_own = any(type(leaf) is int and leaf < 0 for _, leaf in tree.leaves(first))
    return not others or (not is_own and all(other == first for other in others))
