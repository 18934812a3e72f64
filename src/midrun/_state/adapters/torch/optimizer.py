"""Optimizers as nodes: hyperparameters, optimizer state and gradients, each under the name of its parameter.

    opt/param_groups/0/lr
    opt/param_groups/0/params         {"model/fc.weight": "float32[8, 4]", ...}
    opt/state/model/fc.weight/exp_avg
    opt/grads/model/fc.weight
    opt/inner/base/...                an optimizer in its attribute `base`

torch's `state_dict` numbers the parameters, so a reordered model would silently get the wrong state. Here each
parameter is looked up, by its memory, among the tensors of the whole state, and takes its name from there. That is why
`expand` runs only after the whole state has been walked.

A new optimizer has no state to fill, so a restore makes each tensor on the device, and with the sharding, of its
parameter.

Where this falls short: a parameter that is nowhere else in the state is named by `param_names` or by its position, and
an optimizer whose `state_dict` is not laid out like torch's is saved as any other object with a `state_dict`.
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
from midrun._state.adapters.torch import compat, foreign_optimizer, optimizer_internals, tensor
from midrun._state.adapters.torch.composite import Composite
from midrun._state.adapters.torch.jittable import is_torchax
from midrun._state.match import Matcher
from midrun._state.nodes import Array, Build, Group, Mode, Node, Plain
from midrun._state.walk import Unsupported, Walker

_LARGE_GRADIENT_BYTES = 64 << 20
# Keys of a parameter group that list its parameters, and keys that schedulers add to it.
_PARAMETER_KEYS = ("params", "param_names")
_SCHEDULER_KEYS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}
_MODULE_ADVICE = "Optimizer slots go by their parameter's name in the state, so list the module there as it was listed."


def optimizer_node(walker: Walker, optimizer: Optimizer, name: str) -> Node:
    if type(optimizer).__name__ == "ZeroRedundancyOptimizer":
        raise Unsupported("is a ZeroRedundancyOptimizer, which shows its state only by gathering it; use fully_shard")
    state = optimizer.state_dict()
    if not optimizer_internals.is_standard(optimizer, state):
        return builtin.state_dict_node(walker, optimizer, name)
    node = _TorchOptimizerNode(optimizer, state)
    walker.defer(name, partial(node.expand, walker, name))
    return node


class _Parameter:
    """One of an optimizer's parameters.

    `number` is its key in the `state_dict`, or None if the optimizer does not have it yet. `known_as` has its names in
    the state, and last the name that it gets if it has none.
    """

    def __init__(self, value: torch.Tensor, number: Hashable, group: int, known_as: list[str]) -> None:
        self.value, self.number, self.group, self.known_as = value, number, group, known_as
        self.name = known_as[0]
        self.dtype = str(value.dtype).removeprefix("torch.")
        lazy = torch.nn.parameter.is_lazy(value)
        self.shape = None if lazy else tuple(value.shape)
        self.description = dtypes.describe(self.dtype, self.shape or ())


class _TorchOptimizerNode(Group):
    __slots__ = ("_is_inner", "_parameters", "_state_dict", "_tensors_by_name")

    is_watched = adapts = True
    warned = False  # of large gradients, once in a process

    def __init__(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        super().__init__(optimizer, "record", {}, _unused, mode=Mode.LIVE, of=recreate.label("class", type(optimizer)))
        self._state_dict = state
        self._parameters: list[_Parameter] = []

    def expand(self, walker: Walker, name: str, root: Node, outer: tuple[Optimizer, ...] = ()) -> None:
        """Make the children. `root` is the whole state, and `outer` the optimizers that wrap this one."""
        known: dict[Hashable, list[str]] = defaultdict(list)
        self._is_inner = bool(outer)
        self._tensors_by_name: dict[str, torch.Tensor] = {}  # the state's tensors, by name
        for leaf_name, leaf in _tensors(root, ""):
            known[leaf.alias if isinstance(leaf, tensor.TensorNode) else id(leaf.obj)].append(leaf_name)
            self._tensors_by_name[leaf_name] = leaf.obj
        groups: dict[str, Node] = {}
        for index, (live, packed) in enumerate(
            zip(self.obj.param_groups, self._state_dict["param_groups"], strict=True)
        ):
            listed = []
            for position, (value, number) in enumerate(zip(live["params"], packed["params"], strict=True)):
                given = live["param_names"][position].replace("_orig_mod.", "") if "param_names" in live else None
                fallback = names.segment(len(self._parameters) + position if given is None else given)
                listed.append(_Parameter(value, number, index, [*known.get(_identity(value), ()), fallback]))
            self._parameters += listed
            hyperparameters = {key: value for key, value in packed.items() if key not in _PARAMETER_KEYS}
            group = groups[str(index)] = walker.node(hyperparameters, names.join(name, f"param_groups/{index}"))
            if isinstance(group, Group):
                listing = {member.name: member.description for member in listed}
                group.children["params"] = Plain(listing, values.encode(listing))
        per_parameter, grads = _branch(), _branch()
        others = dict(self._state_dict["state"])
        for parameter in self._parameters:
            if parameter.number in others:
                node = self._state_node(
                    walker, others.pop(parameter.number), names.join(name, f"state/{parameter.name}")
                )
                _insert(per_parameter, parameter.name, node)
            if not outer and (grad := _gradient(parameter.value)) is not None:
                _insert(grads, parameter.name, walker.node(grad, names.join(name, f"grads/{parameter.name}")))
        self.children = {"param_groups": Group(None, "list", groups, _unused), "state": per_parameter, "grads": grads}
        extra = {key: value for key, value in self._state_dict.items() if key not in ("state", "param_groups")}
        if others:
            extra["state"] = others
        if extra:
            self.children["extra"] = walker.node(extra, names.join(name, "extra"))
        inner = _branch()
        for attribute, optimizer in optimizer_internals.inner_optimizers(self.obj, outer):
            if optimizer_internals.is_standard(optimizer, state := optimizer.state_dict()):
                inner.children[attribute] = node = _TorchOptimizerNode(optimizer, state)
                node.expand(walker, names.join(name, f"inner/{attribute}"), root, (*outer, self.obj))
        if inner.children:
            self.children["inner"] = inner

    def overflowing_segments(self) -> list[str]:
        return ["grads"]  # under a `GradScaler`

    def _state_node(self, walker: Walker, per_parameter: Any, name: str) -> Node:
        """The node of one parameter's state. A restore must build it from nothing, so refuse what cannot be built."""
        walker.helpers_of = self.obj
        try:
            node = walker.node(per_parameter, name)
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
        if size > _LARGE_GRADIENT_BYTES and not _TorchOptimizerNode.warned:
            _TorchOptimizerNode.warned = True
            warn(
                f"saving {size >> 20} MiB of gradients with the optimizer. Unless they are still being "
                "accumulated, call zero_grad() before the save to avoid that cost."
            )

    def adopt(self, saved: Branch) -> Branch:
        return foreign_optimizer.unflatten(saved, self._parameters)

    def restore(self, matcher: Matcher, saved: Branch, name: str, mode: Mode) -> Build:
        if foreign_optimizer.is_state_dict(saved):
            if not matcher.source.is_foreign:
                advice = "Convert it to a .pt file and load that; in future, put the optimizer itself in the state."
                matcher.report.add(name, "saved from optimizer.state_dict(), whose slots have no names", advice)
                return lambda: None
            try:
                saved = foreign_optimizer.convert(
                    matcher.source, saved, self._parameters, len(self.obj.param_groups), self._tensors_by_name
                )
            except foreign_optimizer.Unfit as unfit:
                for below, problem in unfit.args:
                    matcher.report.add(names.join(name, below), problem, foreign_optimizer.ADVICE)
                return lambda: None
        saved_groups = tree.find(saved, "param_groups")
        if type(saved_groups) is not Branch or len(saved_groups.items) != len(self.obj.param_groups) + len(
            added := self._added_groups(matcher, saved, name)
        ):
            count = len(saved_groups.items) if type(saved_groups) is Branch else "no"
            problem = f"saved {count} parameter groups, target {len(self.obj.param_groups)}"
            matcher.report.add(names.join(name, "param_groups"), problem)
            return lambda: None
        matcher.new_scope()
        hyperparameters = [
            self._hyperparameters(matcher, saved, name, index) for index in range(len(saved_groups.items))
        ]
        families, matcher.families = matcher.families, matcher.families | {"helper": recreate.helper_family(self.obj)}
        existing = {
            leaf_name: leaf for leaf_name, leaf in nodes.leaves(self, name) if isinstance(leaf, tensor.TensorNode)
        }
        per_parameter: dict[_Parameter, Build] = {}
        grads: dict[_Parameter, Build] = {}
        matched = self._match_parameters(matcher, saved, name)
        for parameter, (saved_name, saved_dtype) in matched.items():
            make_target = partial(self._target_for, existing, parameter, saved_dtype, matcher.fills.cast)
            for part, builds in (("state", per_parameter), ("grads", grads)):
                if (node := tree.find(saved, f"{part}/{saved_name}")) is not None:
                    builds[parameter] = matcher.as_saved(
                        node, names.join(name, f"{part}/{parameter.name}"), make_target
                    )
        extra: Build = dict
        if (node := tree.find(saved, "extra")) is not None:
            template = self.children.get("extra", Plain(None, None))
            extra = matcher.match(template, node, names.join(name, "extra"), Mode.OPAQUE)
        matcher.new_scope()
        matcher.families = families
        # Older checkpoints have no inner optimizers.
        inner = [
            child.restore(matcher, found, names.join(name, f"inner/{attribute}"), mode)
            for attribute, child in getattr(self.children.get("inner"), "children", {}).items()
            if type(found := tree.find(saved, f"inner/{attribute}")) is Branch
        ]

        def finish() -> Optimizer:
            restored = {parameter: build() for parameter, build in per_parameter.items()}
            # A parameter that the checkpoint is allowed to lack keeps its present state.
            state = self._state_dict["state"]
            restored |= {p: state[p.number] for p in self._parameters if p not in matched and p.number in state}
            arguments = restored, [build() for build in hyperparameters], extra()
            with matcher.report.calling(name):
                self._add_parameters(added)
                self._install(*arguments)
                if matcher.source.is_foreign and not optimizer_internals.has_own_loading(self.obj):
                    self.obj.__setstate__({})  # as torch does, to bring an older version's state up to date
                for build in inner:
                    build()
                for parameter in () if self._is_inner else matched:
                    if parameter.value.is_leaf:
                        parameter.value.grad = grads[parameter]() if parameter in grads else None
            return self.obj  # type: ignore[no-any-return]

        return finish

    def _added_groups(self, matcher: Matcher, saved: Branch, name: str) -> list[int]:
        """The indexes of the groups that training has added.

        Their parameters, and any that training has added to other groups, are appended to `_parameters`.
        """
        if matcher.knows_changes and not self._is_inner and not matcher.was(growth.RESIZED, self, name):
            return []
        count, ours = len(self.obj.param_groups), {id(parameter.value) for parameter in self._parameters}
        taken = {known for parameter in self._parameters for known in parameter.known_as}
        added = []
        for index in itertools.count(0 if matcher.knows_changes else count):
            if type(node := tree.find(saved, f"param_groups/{index}/params")) is not Value:
                break
            listed = [key for key in matcher.source.decode(node.value) if key not in taken]
            if all(key in self._tensors_by_name and id(self._tensors_by_name[key]) not in ours for key in listed) and (
                listed or index < count
            ):
                self._parameters += [_Parameter(self._tensors_by_name[key], None, index, [key, key]) for key in listed]
                added += [index] * (index >= count)
        return added

    def _add_parameters(self, added: list[int]) -> None:
        """Give the optimizer the parameters and groups that `_added_groups` has found."""
        if new := [(p.group, p.name.rpartition("/")[2], p.value) for p in self._parameters if p.number is None]:
            optimizer_internals.add_parameters(self.obj, new, added)
            self._state_dict = self.obj.state_dict()
            groups = zip(self.obj.param_groups, self._state_dict["param_groups"], strict=True)
            pairs = (pair for live, packed in groups for pair in zip(live["params"], packed["params"], strict=True))
            numbers = {id(value): number for value, number in pairs}
            for parameter in self._parameters:
                parameter.number = numbers[id(parameter.value)]

    def _hyperparameters(self, matcher: Matcher, saved: Branch, name: str, index: int) -> Build:
        """One group's hyperparameters. Schedulers add some, so the checkpoint may have more than the target."""
        path = f"param_groups/{index}"
        group, target = tree.find(saved, path), self.children["param_groups"].children.get(str(index), _branch())  # type: ignore[attr-defined]
        if type(group) is not Branch:
            matcher.missing(target, names.join(name, path))
            return dict
        # An option that a newer version of the same optimizer has added keeps the script's value.
        unknown = group.items.keys() - target.children.keys() - _SCHEDULER_KEYS
        is_same = saved.of.rpartition(":")[2] == type(self.obj).__qualname__ if saved.of else not unknown
        builds = {}
        for segment in (group.items | target.children).keys() - {"params"}:
            leaf_name = names.join(name, f"{path}/{segment}")
            if segment not in group.items:
                if not is_same or segment in _SCHEDULER_KEYS:
                    matcher.missing(target.children[segment], leaf_name)
            elif segment in target.children:
                builds[segment] = matcher.match(target.children[segment], group.items[segment], leaf_name, Mode.PURE)
            else:
                builds[segment] = matcher.as_saved(group.items[segment], leaf_name)
        return lambda: {group.key(segment): builds[segment]() for segment in group.items if segment in builds}

    def _match_parameters(self, matcher: Matcher, saved: Branch, name: str) -> dict[_Parameter, tuple[str, str]]:
        """The saved name and dtype of each parameter that the checkpoint has."""
        report, matched = matcher.report, {}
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
                    report.add(leaf_name, "the saved optimizer has no such parameter", _MODULE_ADVICE)
                continue
            unclaimed.pop(saved_name, None)
            group, description = listed[saved_name]
            dtype = description.partition("[")[0]
            in_state = len(parameter.known_as) > 1  # if so, the parameter's own leaf reports a wrong shape or dtype
            wanted = dtypes.describe(dtype if matcher.fills.cast else parameter.dtype, parameter.shape or ())
            if group != parameter.group:
                report.add(leaf_name, f"saved in parameter group {group}, now in group {parameter.group}")
            elif not in_state and description != wanted:
                report.add(leaf_name, f"saved for a parameter {description}, target {parameter.description}")
            elif not in_state and parameter.value.is_meta and not is_torchax(parameter.value):
                report.left_abstract(leaf_name)
            matched[parameter] = saved_name, dtype
        for saved_name in unclaimed:
            leaf_name = names.join(name, f"state/{saved_name}")
            has_moved = saved_name not in self._tensors_by_name and report.is_of_a_stage(saved_name)
            if not (report.may_skip(leaf_name) or report.may_skip(saved_name) or has_moved):
                report.add(leaf_name, "the target optimizer has no such parameter", _MODULE_ADVICE)
        return matched

    def _target_for(
        self,
        existing: dict[str, tensor.TensorNode],
        parameter: _Parameter,
        saved_dtype: str,
        cast: bool,
        name: str,
        info: ArrayInfo,
    ) -> Array:
        """The target for a state tensor or gradient: the existing one if it fits, or a new one like the parameter."""
        if not info.origin.startswith("torch"):
            return numpy_arrays.blank(info)
        value, group = parameter.value, self.obj.param_groups[min(parameter.group, len(self.obj.param_groups) - 1)]
        # Step counts and the like stay on the host, unless the whole step runs on the device.
        counter = not info.shape and (parameter.shape != () or name.endswith("/step"))
        dtype = parameter.dtype if cast and info.dtype == saved_dtype and not counter else info.dtype
        old = existing.get(name)
        has_saved_strides = old is not None and (len(info.shape) != 2 or old.order == tensor.saved_order(info))
        if old is not None and has_saved_strides and (old.dtype, old.shape) == (dtype, info.shape) and not old.abstract:
            return old
        if is_torchax(value) and (info.origin == "torchax" or not counter):
            from midrun._state.adapters.torchax.tensor import JaxTensor

            return JaxTensor(value).like(dtype, info.shape)
        if tensor.is_dtensor(value) and not counter:
            from midrun._state.adapters.torch.distributed import new_like

            return new_like(value, dtype, info.shape)  # type: ignore[arg-type]
        on_host = (
            counter and info.origin in ("torch:cpu", "torchax") and not (group.get("capturable") or group.get("fused"))
        )
        device = "cpu" if on_host else None if value.is_meta else value.device
        return tensor.new(dtype, info.shape, device, value if info.shape == parameter.shape else None)

    def _install(
        self, per_parameter: dict[_Parameter, Any], hyperparameters: list[dict[str, Any]], extra: dict[str, Any]
    ) -> None:
        """Put the restored values in the optimizer."""
        optimizer: Optimizer = self.obj
        others = extra.pop("state", {})
        if optimizer_internals.has_own_loading(optimizer):
            groups = [old | new for old, new in zip(self._state_dict["param_groups"], hyperparameters, strict=True)]
            state = {parameter.number: value for parameter, value in per_parameter.items()} | others
            with optimizer_internals.keeping_groups_shared(optimizer):
                optimizer.load_state_dict({"state": state, "param_groups": groups, **extra})
            # Undo the casts that `load_state_dict` has made, but not those that the optimizer makes on purpose.
            reported = optimizer.state_dict()["state"]
            for parameter, loaded in per_parameter.items():
                installed = optimizer.state.get(parameter.value)
                optimizer_internals.undo_casts(installed, reported.get(parameter.number), loaded, parameter.value.dtype)
        else:
            # `load_state_dict` would cast every tensor to its parameter's dtype, and mangle strings.
            optimizer.state.clear()
            optimizer.state.update({parameter.value: value for parameter, value in per_parameter.items()} | others)
            for group, new in zip(optimizer.param_groups, hyperparameters, strict=True):
                group.update(new)
        compat.mark_as_stepped(optimizer)


def _tensors(node: Node, name: str) -> list[tuple[str, Node]]:
    """The tensors of a state, with their names. Those in modules and containers come before those in a `Stateful`."""
    direct: list[tuple[str, Node]] = []
    in_stateful: list[tuple[str, Node]] = []
    stack = [(node, name, direct)]
    while stack:
        node, name, found = stack.pop()
        if isinstance(node, Array | Composite) and isinstance(node.obj, torch.Tensor):
            found.append((name, node))
        elif isinstance(node, nodes.Stateful):
            stack.append((node.inner, name, in_stateful))
        elif isinstance(node, Group) and not isinstance(node, _TorchOptimizerNode):
            stack += [(child, names.join(name, segment), found) for segment, child in reversed(node.children.items())]
    return direct + in_stateful


def _identity(value: torch.Tensor) -> Hashable:
    """Equal for tensors over the same memory, where that can be told."""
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
