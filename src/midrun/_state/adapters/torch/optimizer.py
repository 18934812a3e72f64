"""Optimizers: hyperparameters, slots and gradients, each under the name of its parameter.

opt/param_groups/0/lr
opt/param_groups/0/params         {"model/fc.weight": "float32[8, 4]", ...}
opt/state/model/fc.weight/exp_avg
opt/grads/model/fc.weight
opt/inner/base/...                an optimizer in its attribute `base`
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from midrun._array import dtypes
from midrun._array.info import ArrayInfo
from midrun._errors import warn
from midrun._io import names, tree, values
from midrun._io.tree import Branch, Value
from midrun._state import builtin, growth, nodes, numpy_arrays, recreate
from midrun._state.adapters.torch import optimizer_internals, tensor
from midrun._state.adapters.torch.composite import Composite
from midrun._state.adapters.torch.jittable import is_torchax
from midrun._state.match import Matcher
from midrun._state.nodes import Array, Build, Group, Mode, Node, Plain
from midrun._state.walk import Unsupported, Walker

_LARGE_GRADIENTS = 64 << 20
_POSITIONAL = ("params", "param_names")
_BY_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}
_PUT_MODULE = "Optimizer slots go by their parameter's name in the state, so list the module there as it was listed."


def optimizer_node(walker: Walker, optimizer: Optimizer, name: str) -> Node:
    if type(optimizer).__name__ == "ZeroRedundancyOptimizer":
        raise Unsupported("is a ZeroRedundancyOptimizer, which shows its state only by gathering it; use fully_shard")
    state = optimizer.state_dict()
    if not optimizer_internals.is_standard(optimizer, state):
        return builtin.state_dict_node(walker, optimizer, name)
    node = _OptimizerNode(optimizer, state)
    walker.defer(name, partial(node.expand, walker, name))
    return node


class _Parameter:
    def __init__(self, value: torch.Tensor, number: Hashable, group: int, known_as: list[str]) -> None:
        self.value, self.number, self.group, self.known_as = value, number, group, known_as
        self.name = known_as[0]
        self.dtype = str(value.dtype).removeprefix("torch.")
        lazy = torch.nn.parameter.is_lazy(value)
        self.shape = None if lazy else tuple(value.shape)
        self.description = dtypes.describe(self.dtype, self.shape or ())


class _OptimizerNode(Group):
    __slots__ = ("_is_inner", "_known", "_parameters", "_state")

    is_watched = adapts = True
    warned = False

    def __init__(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        super().__init__(optimizer, "record", {}, _unused, mode=Mode.LIVE, of=recreate.label("class", type(optimizer)))
        self._state = state
        self._parameters: list[_Parameter] = []

    def expand(self, walker: Walker, name: str, root: Node, outer: tuple[Optimizer, ...] = ()) -> None:
        known: dict[Hashable, list[str]] = defaultdict(list)
        self._is_inner = bool(outer)
        self._known: dict[str, torch.Tensor] = {}  # the state's tensors, by name
        for leaf_name, leaf in _tensors(root, ""):
            known[leaf.alias if isinstance(leaf, tensor.Tensor) else id(leaf.obj)].append(leaf_name)
            self._known[leaf_name] = leaf.obj
        groups: dict[str, Node] = {}
        for index, (live, packed) in enumerate(zip(self.obj.param_groups, self._state["param_groups"], strict=True)):
            listed = []
            for position, (value, number) in enumerate(zip(live["params"], packed["params"], strict=True)):
                given = live["param_names"][position].replace("_orig_mod.", "") if "param_names" in live else None
                fallback = names.segment(len(self._parameters) + position if given is None else given)
                listed.append(_Parameter(value, number, index, [*known.get(_identity(value), ()), fallback]))
            self._parameters += listed
            settings = {key: value for key, value in packed.items() if key not in _POSITIONAL}
            group = groups[str(index)] = walker.node(settings, names.join(name, f"param_groups/{index}"))
            if isinstance(group, Group):
                listing = {member.name: member.description for member in listed}
                group.children["params"] = Plain(listing, values.encode(listing))
        slots, grads = _branch(), _branch()
        others = dict(self._state["state"])
        for parameter in self._parameters:
            if parameter.number in others:
                node = self._slots(walker, others.pop(parameter.number), names.join(name, f"state/{parameter.name}"))
                _insert(slots, parameter.name, node)
            if not outer and (grad := _gradient(parameter.value)) is not None:
                _insert(grads, parameter.name, walker.node(grad, names.join(name, f"grads/{parameter.name}")))
        self.children = {"param_groups": Group(None, "list", groups, _unused), "state": slots, "grads": grads}
        extra = {key: value for key, value in self._state.items() if key not in ("state", "param_groups")}
        if others:
            extra["state"] = others
        if extra:
            self.children["extra"] = walker.node(extra, names.join(name, "extra"))
        inner = _branch()
        for attribute, optimizer in optimizer_internals.inner_optimizers(self.obj, outer):
            if optimizer_internals.is_standard(optimizer, state := optimizer.state_dict()):
                inner.children[attribute] = node = _OptimizerNode(optimizer, state)
                node.expand(walker, names.join(name, f"inner/{attribute}"), root, (*outer, self.obj))
        if inner.children:
            self.children["inner"] = inner

    def _slots(self, walker: Walker, slots: Any, name: str) -> Node:
        """A new optimizer has no slots to lend their types, so each must be one that can be made."""
        walker.helpers_of = self.obj
        try:
            node = walker.node(slots, name)
        finally:
            walker.helpers_of = None
        parts = node.children.values() if isinstance(node, Group) else [node]
        if not all(isinstance(part, Array | Plain) for part in parts):
            for at, obstacle in recreate.obstacles(node, name):
                if not isinstance(obstacle, Array) and not isinstance(obstacle.obj, dict):
                    walker.refuse(at, recreate.lacking(obstacle.obj))
        return node

    def unnamed_weights(self) -> list[tuple[str, Any]]:
        unnamed = (each for each in self._parameters if len(each.known_as) == 1)
        return [(f"params.{each.name}", each.value) for each in unnamed]

    def structure(self) -> Hashable:
        return tuple(sorted(map(str, getattr(self.obj, "defaults", ())))), tuple(
            len(group["params"]) for group in self.obj.param_groups
        )

    def resize_problems(self, start: Any) -> list[tuple[str, str]]:
        if start is None or len(start) != 2 or not set(start[0]) <= set(self.structure()[0]):  # type: ignore[index]
            return [("", "is another kind of optimizer than at resume")]
        sizes = [len(group["params"]) for group in self.obj.param_groups]
        if len(sizes) < len(start[1]) or any(map(operator.lt, sizes, start[1])):
            return [("", "has fewer parameters than at resume")]
        if sizes != list(start[1]) and self.unnamed_weights():
            return [("", "has gained parameters since resume, and has some that are in no module of the state")]
        return []

    @property
    def is_optimizer(self) -> bool:
        return True

    def on_save(self, step: int | None) -> None:
        size = sum(leaf.obj.nbytes for _, leaf in nodes.leaves(self.children["grads"]) if isinstance(leaf, Array))
        if size > _LARGE_GRADIENTS and not _OptimizerNode.warned:
            _OptimizerNode.warned = True
            warn(
                f"saving {size >> 20} MiB of gradients with the optimizer. Unless they are still being "
                "accumulated, call zero_grad() before the save to avoid that cost."
            )

    def restore(self, matcher: Matcher, saved: Branch, name: str, mode: Mode) -> Build:
        saved_groups = tree.find(saved, "param_groups")
        listing = tree.find(saved, "param_groups/0/params")
        if type(saved_groups) is Value or (type(listing) is Value and type(listing.value) is list):
            advice = "Load that with torch and opt.load_state_dict; in future, put the optimizer itself in the state."
            matcher.report.add(name, "saved from optimizer.state_dict(), whose slots have no names", advice)
            return lambda: None
        if type(saved_groups) is not Branch or len(saved_groups.items) != len(self.obj.param_groups) + len(
            added := self._added_groups(matcher, saved, name)
        ):
            count = len(saved_groups.items) if type(saved_groups) is Branch else "no"
            problem = f"saved {count} parameter groups, target {len(self.obj.param_groups)}"
            matcher.report.add(names.join(name, "param_groups"), problem)
            return lambda: None
        matcher.new_scope()
        settings = [self._settings(matcher, saved, name, index) for index in range(len(saved_groups.items))]
        families, matcher.families = matcher.families, matcher.families | {"helper": recreate.helper_family(self.obj)}
        existing = {leaf_name: leaf for leaf_name, leaf in nodes.leaves(self, name) if isinstance(leaf, tensor.Tensor)}
        slots: dict[_Parameter, Build] = {}
        grads: dict[_Parameter, Build] = {}
        pairs = self._pair(matcher, saved, name)
        for parameter, (saved_name, saved_dtype) in pairs.items():
            place = partial(self._place, existing, parameter, saved_dtype, matcher.fills.cast)
            for part, builds in (("state", slots), ("grads", grads)):
                if (node := tree.find(saved, f"{part}/{saved_name}")) is not None:
                    builds[parameter] = matcher.as_saved(node, names.join(name, f"{part}/{parameter.name}"), place)
        extra: Build = dict
        if (node := tree.find(saved, "extra")) is not None:
            template = self.children.get("extra", Plain(None, None))
            extra = matcher.match(template, node, names.join(name, "extra"), Mode.OPAQUE)
        matcher.new_scope()
        matcher.families = families
        # A checkpoint of format 1 has none.
        inner = [
            child.restore(matcher, found, names.join(name, f"inner/{attribute}"), mode)
            for attribute, child in getattr(self.children.get("inner"), "children", {}).items()
            if type(found := tree.find(saved, f"inner/{attribute}")) is Branch
        ]

        def finish() -> Optimizer:
            restored = {parameter: build() for parameter, build in slots.items()}
            # Parameters that the checkpoint is allowed to lack keep what they have.
            state = self._state["state"]
            restored |= {p: state[p.number] for p in self._parameters if p not in pairs and p.number in state}
            arguments = restored, [build() for build in settings], extra()
            with matcher.report.calling(name):
                self._grow(added)
                self._install(*arguments)
                for build in inner:
                    build()
                for parameter in () if self._is_inner else pairs:
                    if parameter.value.is_leaf:
                        parameter.value.grad = grads[parameter]() if parameter in grads else None
            return self.obj  # type: ignore[no-any-return]

        return finish

    def _added_groups(self, matcher: Matcher, saved: Branch, name: str) -> list[int]:
        """The groups that training added. Their parameters, and any that it added to others, join `_parameters`."""
        if matcher.knows_changes and not self._is_inner and not matcher.was(growth.RESIZED, self, name):
            return []
        count, ours = len(self.obj.param_groups), {id(parameter.value) for parameter in self._parameters}
        taken = {known for parameter in self._parameters for known in parameter.known_as}
        added = []
        for index in itertools.count(0 if matcher.knows_changes else count):
            if type(node := tree.find(saved, f"param_groups/{index}/params")) is not Value:
                break
            listed = [key for key in matcher.source.decode(node.value) if key not in taken]
            if all(key in self._known and id(self._known[key]) not in ours for key in listed) and (
                listed or index < count
            ):
                self._parameters += [_Parameter(self._known[key], None, index, [key, key]) for key in listed]
                added += [index] * (index >= count)
        return added

    def _grow(self, added: list[int]) -> None:
        if new := [(p.group, p.name.rpartition("/")[2], p.value) for p in self._parameters if p.number is None]:
            optimizer_internals.add_parameters(self.obj, new, added)
            self._state = self.obj.state_dict()
            groups = zip(self.obj.param_groups, self._state["param_groups"], strict=True)
            pairs = (pair for live, packed in groups for pair in zip(live["params"], packed["params"], strict=True))
            numbers = {id(value): number for value, number in pairs}
            for parameter in self._parameters:
                parameter.number = numbers[id(parameter.value)]

    def _settings(self, matcher: Matcher, saved: Branch, name: str, index: int) -> Build:
        """One group's hyperparameters. Schedulers add some, so the checkpoint may have more than the target."""
        path = f"param_groups/{index}"
        group, target = tree.find(saved, path), self.children["param_groups"].children.get(str(index), _branch())  # type: ignore[attr-defined]
        if type(group) is not Branch:
            matcher.missing(target, names.join(name, path))
            return dict
        # An option that a newer version of the same optimizer has added keeps the script's value.
        unknown = group.items.keys() - target.children.keys() - _BY_SCHEDULERS
        is_same = saved.of.rpartition(":")[2] == type(self.obj).__qualname__ if saved.of else not unknown
        builds = {}
        for segment in (group.items | target.children).keys() - {"params"}:
            leaf_name = names.join(name, f"{path}/{segment}")
            if segment not in group.items:
                if not is_same or segment in _BY_SCHEDULERS:
                    matcher.missing(target.children[segment], leaf_name)
            elif segment in target.children:
                builds[segment] = matcher.match(target.children[segment], group.items[segment], leaf_name, Mode.PURE)
            else:
                builds[segment] = matcher.as_saved(group.items[segment], leaf_name)
        return lambda: {group.key(segment): builds[segment]() for segment in group.items if segment in builds}

    def _pair(self, matcher: Matcher, saved: Branch, name: str) -> dict[_Parameter, tuple[str, str]]:
        """The saved name and dtype of each parameter that the checkpoint has."""
        report, pairs = matcher.report, {}
        listed: dict[str, tuple[int, str]] = {}
        for index in range(1 + max((parameter.group for parameter in self._parameters), default=-1)):
            if type(node := tree.find(saved, f"param_groups/{index}/params")) is Value:
                listed |= {key: (index, text) for key, text in matcher.source.decode(node.value).items()}
        unclaimed = dict.fromkeys(listed)
        for parameter in self._parameters:
            leaf_name = names.join(name, f"state/{parameter.name}")
            saved_name = next((known for known in parameter.known_as if known in listed), None)
            if saved_name is None:
                if not report.may_miss(leaf_name) and not report.may_miss(parameter.name):
                    report.add(leaf_name, "the saved optimizer has no such parameter", _PUT_MODULE)
                continue
            unclaimed.pop(saved_name, None)
            group, description = listed[saved_name]
            dtype = description.partition("[")[0]
            in_state = len(parameter.known_as) > 1  # then its own leaf reports a wrong shape or dtype
            wanted = dtypes.describe(dtype if matcher.fills.cast else parameter.dtype, parameter.shape or ())
            if group != parameter.group:
                report.add(leaf_name, f"saved in parameter group {group}, now in group {parameter.group}")
            elif not in_state and description != wanted:
                report.add(leaf_name, f"saved for a parameter {description}, target {parameter.description}")
            elif not in_state and parameter.value.is_meta and not is_torchax(parameter.value):
                report.left_abstract(leaf_name)
            pairs[parameter] = saved_name, dtype
        for saved_name in unclaimed:
            leaf_name = names.join(name, f"state/{saved_name}")
            has_moved = saved_name not in self._known and report.is_of_a_stage(saved_name)
            if not (report.may_skip(leaf_name) or report.may_skip(saved_name) or has_moved):
                report.add(leaf_name, "the target optimizer has no such parameter", _PUT_MODULE)
        return pairs

    def _place(
        self,
        existing: dict[str, tensor.Tensor],
        parameter: _Parameter,
        saved_dtype: str,
        cast: bool,
        name: str,
        info: ArrayInfo,
    ) -> Array:
        """Where a slot or gradient goes: into the one that is there, or beside its parameter."""
        if not info.origin.startswith("torch"):
            return numpy_arrays.blank(info)
        value, group = parameter.value, self.obj.param_groups[min(parameter.group, len(self.obj.param_groups) - 1)]
        # Step counts and the like stay on the host, unless the whole step runs on the device.
        counter = not info.shape and (parameter.shape != () or name.endswith("/step"))
        dtype = parameter.dtype if cast and info.dtype == saved_dtype and not counter else info.dtype
        old = existing.get(name)
        is_laid_out = old is not None and (len(info.shape) != 2 or old.order == tensor.saved_order(info))
        if old is not None and is_laid_out and (old.dtype, old.shape) == (dtype, info.shape) and not old.abstract:
            return old
        if is_torchax(value) and (info.origin == "torchax" or not counter):
            from midrun._state.adapters.torchax.tensor import JaxTensor

            return JaxTensor(value).like(dtype, info.shape)
        if tensor.is_dtensor(value) and not counter:
            from midrun._state.adapters.torch.distributed import beside

            return beside(value, dtype, info.shape)  # type: ignore[arg-type]
        on_host = (
            counter and info.origin in ("torch:cpu", "torchax") and not (group.get("capturable") or group.get("fused"))
        )
        device = "cpu" if on_host else None if value.is_meta else value.device
        return tensor.new(dtype, info.shape, device, value if info.shape == parameter.shape else None)

    def _install(self, slots: dict[_Parameter, Any], settings: list[dict[str, Any]], extra: dict[str, Any]) -> None:
        optimizer: Optimizer = self.obj
        others = extra.pop("state", {})
        if optimizer_internals.has_own_loading(optimizer):
            groups = [old | new for old, new in zip(self._state["param_groups"], settings, strict=True)]
            state = {parameter.number: value for parameter, value in slots.items()} | others
            with optimizer_internals.still_shared(optimizer):
                optimizer.load_state_dict({"state": state, "param_groups": groups, **extra})
            # One that converts its slots on purpose, as Transformer Engine's do, shows them as they were loaded.
            shown = optimizer.state_dict()["state"]
            for parameter, loaded in slots.items():
                installed = optimizer.state.get(parameter.value)
                optimizer_internals.undo_casts(installed, shown.get(parameter.number), loaded, parameter.value.dtype)
        else:
            # `load_state_dict` would cast every slot to its parameter's dtype, and mangle strings.
            optimizer.state.clear()
            optimizer.state.update({parameter.value: value for parameter, value in slots.items()} | others)
            for group, new in zip(optimizer.param_groups, settings, strict=True):
                group.update(new)
        # Or a scheduler that steps first after a resume would warn that the optimizer never has.
        optimizer._opt_called = True  # type: ignore[attr-defined]


def _tensors(node: Node, name: str) -> list[tuple[str, Node]]:
    """Tensors by name: first those in modules and containers, then those that other objects show."""
    direct: list[tuple[str, Node]] = []
    owned: list[tuple[str, Node]] = []
    stack = [(node, name, direct)]
    while stack:
        node, name, found = stack.pop()
        if isinstance(node, Array | Composite) and isinstance(node.obj, torch.Tensor):
            found.append((name, node))
        elif isinstance(node, nodes.Stateful):
            stack.append((node.inner, name, owned))
        elif isinstance(node, Group) and not isinstance(node, _OptimizerNode):
            stack += [(child, names.join(name, segment), found) for segment, child in reversed(node.children.items())]
    return direct + owned


def _identity(value: torch.Tensor) -> Hashable:
    is_composite = value.layout is not torch.strided or hasattr(type(value), "__tensor_flatten__")
    if is_torchax(value) or (is_composite and not tensor.is_dtensor(value)):
        return id(value)
    try:
        return tensor.alias(value)
    except (RuntimeError, ValueError):
        return id(value)


def _gradient(value: torch.Tensor) -> torch.Tensor | None:
    return value.grad if value.is_leaf or value.retains_grad else None


def _unused(children: dict[str, Any], in_place: bool) -> None:
    raise AssertionError("the optimizer restores its own parts")


def _branch() -> Group:
    return Group(None, "dict", {}, _unused)


def _insert(group: Group, path: str, node: Node) -> None:
    *parents, last = path.split("/")
    for segment in parents:
        if segment not in group.children:
            group.children[segment] = _branch()
        group = group.children[segment]  # type: ignore[assignment]
    group.children[last] = node
