"""One model from the stages of a pipeline, each of which has saved only its own layers.

Those are stored like any per-process node, so putting them together is the reader's work. A module or `state_dict`
counts as *staged* if only some processes have some of its dotted names, and no name has two values in two stages.
Processes with the same names are replicas of a stage, whose buffers may differ. Nothing else is ever merged.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeGuard

from msgspec import structs

from midrun._io import names, tree, values
from midrun._io.tree import Branch, Saved, Value

if TYPE_CHECKING:
    from midrun._io.formats.native.source import Reader

Copies = dict[int, Saved]  # by process, the reader's own first

_ATTRIBUTES = f"{names.OWN}/{names.ATTRIBUTES}"


class Stages:
    def __init__(self, reader: "Reader") -> None:
        self._reader: Reader = weakref.proxy(reader)
        self.added: set[str] = set()  # the other processes' leaves that are in the reader's tree

    def lacks_layers(self) -> bool:
        """Whether this process's view may, judged without reading any other's index."""

        def may_lack(name: str) -> bool:
            node = _find(self._reader.tree, name)
            return "." in name.rpartition("/")[2] if node is None else _is_module(node) and "." in "".join(node.items)

        return any(may_lack(name) for name in self._reader.per_process if not name.startswith(names.OWN))

    def has(self, name: str) -> bool:
        """Whether it is a leaf of only some stages."""
        above, _, segment = name.rpartition("/")
        is_candidate = bool(self.added) or not {name, above}.isdisjoint(self._reader.per_process)
        return is_candidate and len(self._modules.get(above, {}).get(segment, ())) not in (0, self._reader.processes)

    def merge(self, wanted: Callable[[str], bool] = lambda name: True) -> None:
        """Add the `wanted` leaves of other stages to the reader's tree, and the optimizers' state for them."""
        reader, settled = self._reader, set[str]()
        for above, held in self._modules.items():
            found = _find(reader.tree, above)
            assert type(found) is Branch
            module = self._put(above, structs.replace(found, items=dict(found.items)))
            for segment, copies in held.items():
                if segment not in module.items and wanted(name := names.join(above, segment)):
                    module.items[segment] = self._union(copies)
                    self.added.add(name)
            if module.kind == "ordered":
                module.items = {segment: module.items[segment] for segment in held if segment in module.items}
            agreed = {names.join(above, segment) for segment, copies in held.items() if _agree(copies)}
            settled |= agreed | ({above} if len(agreed) == len(held) else set())
        for name, copies in self._copies.items() if self.added else ():
            if self._is_optimizers(name):
                self._put(name, self._union(copies))
                settled.add(name)
        if self.added:
            self._merge_attributes()
        reader.per_process = [name for name in reader.per_process if name not in settled or not self.added]

    @cached_property
    def _copies(self) -> dict[str, Copies]:
        """Of each per-process node."""
        reader, found = self._reader, defaultdict[str, Copies](dict)
        reader.prefetch(range(reader.processes))
        for process in sorted(range(reader.processes), key=lambda each: each != reader.process):
            for name, node in reader.index(process).local.items():
                found[name][process] = node
        return found

    @cached_property
    def _modules(self) -> dict[str, dict[str, Copies]]:
        """The staged ones, with their per-process items. An `OrderedDict` is one per-process node as a whole."""
        found = defaultdict[str, dict[str, Copies]](dict)
        for name, copies in self._copies.items():
            above, _, segment = name.rpartition("/")
            if len(copies) == self._reader.processes and all(map(_is_module, copies.values())):
                for process, module in sorted(copies.items()):
                    for segment, node in getattr(module, "items", {}).items():
                        found[name].setdefault(segment, {})[process] = node
            elif name and _is_module(_find(self._reader.tree, above)):
                found[above][segment] = copies
        is_in_tree = {name: type(_find(self._reader.tree, name)) is Branch for name in found}
        return {name: held for name, held in found.items() if is_in_tree[name] and self._is_staged(held)}

    def _is_staged(self, held: dict[str, Copies]) -> bool:
        stages = defaultdict[int, set[str]](set)
        for segment, copies in held.items():
            for process in copies:
                stages[process].add(segment)
        numbers: dict[frozenset[str], int] = {}
        stage_of = {process: numbers.setdefault(frozenset(own), len(numbers)) for process, own in stages.items()}
        has_layers = any("." in segment and len(copies) < self._reader.processes for segment, copies in held.items())
        return has_layers and all(
            _agree(copies) or len(set(map(stage_of.get, copies))) == 1 for copies in held.values()
        )

    def _is_optimizers(self, name: str) -> bool:
        """Whether it is an optimizer's list of parameters, or holds slots or gradients of a staged module."""
        segments = name.split("/")
        for depth, segment in enumerate(segments):
            if _find(self._reader.tree, "/".join([*segments[:depth], "param_groups"])) is None:
                continue
            below = "/".join([*segments[depth + 1 :], ""])
            if segment == "param_groups" and segments[depth + 2 :] == ["params"]:
                return True
            if segment in ("state", "grads"):
                prefixes = (names.join(module, "") for module in self._modules)
                return any(below.startswith(each) or each.startswith(below) for each in prefixes)
        return False

    def _merge_attributes(self) -> None:
        """What training has changed in a layer goes with that layer."""
        own, prefixes = self._reader.own, tuple(names.join(module, "") for module in self._modules)
        if type(own) is not Branch:
            return
        for name, copies in self._copies.items():
            for process, node in copies.items() if f"{name}/".startswith(f"{_ATTRIBUTES}/") else ():
                for segment in reversed(name.split("/")[2:]):
                    node = Branch("dict", {segment: node})
                theirs = getattr(node, "items", {}) if process != self._reader.process else {}
                for how, changed in theirs.items():
                    ours = own.items.setdefault(names.ATTRIBUTES, Branch("dict", {}))
                    if type(ours) is Branch and (layers := self._within(changed, prefixes)) is not None:
                        known = {self._reader.process: ours.items[how]} if how in ours.items else {}
                        ours.items[how] = self._union(known | {process: layers})

    def _within(self, changed: Saved, prefixes: tuple[str, ...]) -> Saved | None:
        """The attributes of submodules of these modules."""

        def is_layers(name: Any) -> bool:
            return str(name).startswith(prefixes) and "." in str(name)

        if type(changed) is Branch:
            return Branch("dict", {s: node for s, node in changed.items.items() if is_layers(names.string_key(s))})
        plain = self._reader.decode(changed.value) if type(changed) is Value else None
        kept = {name: value for name, value in plain.items() if is_layers(name)} if type(plain) is dict else None
        return None if kept is None else Value(values.encode(kept))

    def _union(self, copies: Copies) -> Saved:
        """Of mappings, every key; of anything else, the first."""
        (process, first), *_ = copies.items()
        if type(first) is int:
            return self._reader.adopt(process, first)
        if type(first) is Branch:
            alike = {p: node for p, node in copies.items() if type(node) is Branch and node.kind == first.kind}
            alike = {process: first} if first.kind in tree.SEQUENCES else alike
            items = defaultdict[str, Copies](dict)
            for holder, branch in alike.items():
                for segment, node in branch.items.items():
                    items[segment][holder] = node
            keys = {segment: key for branch in alike.values() for segment, key in branch.keys.items()}
            return structs.replace(first, items={s: self._union(each) for s, each in items.items()}, keys=keys)
        plain = [self._reader.decode(node.value) if type(node) is Value else None for node in copies.values()]
        if len(plain) > 1 and all(type(each) is dict for each in plain):
            return Value(values.encode({key: value for each in reversed(plain) for key, value in each.items()}))
        return first

    def _put(self, name: str, node: Any) -> Any:
        above, _, segment = name.rpartition("/")
        if not name:
            self._reader.tree = node
        elif type(parent := _find(self._reader.tree, above)) is Branch:
            parent.items[segment] = node
        return node


def _is_module(node: Saved | None) -> TypeGuard[Branch]:
    return type(node) is Branch and node.kind in ("record", "ordered")


def _agree(copies: Copies) -> bool:
    """Equal arrays share a number of the manifest's; a negative one is a process's own."""
    first, *others = copies.values()
    is_own = any(type(leaf) is int and leaf < 0 for _, leaf in tree.leaves(first))
    return not others or (not is_own and all(other == first for other in others))


def _find(node: Saved | None, name: str) -> Saved | None:
    for segment in name.split("/") if name else ():
        node = node.items.get(segment) if type(node) is Branch else None
    return node
