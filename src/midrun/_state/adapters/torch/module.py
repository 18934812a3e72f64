"""Modules as nodes.

A module's leaves are those of its `state_dict`, under the names that the plain module would have, without the prefixes
of wrappers such as DDP or `torch.compile`. A restore reads straight into the module's tensors, and calls
`load_state_dict` only if some module has hooks or loading code of its own.

Buffers that training adds, empties or resizes are restored. Parameters and submodules are not: the script must build
those before `resume`.
"""

import inspect
import itertools
import sys
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from midrun._array.info import ArrayInfo
from midrun._errors import warn
from midrun._introspect.compat import hidden_gradients
from midrun._introspect.global_rng import cudnn
from midrun._introspect.torch_modules import known_name, members, plain_names
from midrun._io import names
from midrun._io.snapshot import Export
from midrun._io.tree import Branch
from midrun._state import builtin, growth
from midrun._state.adapters.torch import compat, jittable, metrics, peft_adapters
from midrun._state.adapters.torch.composite import Composite
from midrun._state.adapters.torch.tensor import LazyParameter, blank, new
from midrun._state.match import Matcher
from midrun._state.nodes import AnyValue, Array, Build, Group, Mode, Node, PerRankLeaf
from midrun._state.walk import Unsupported, Walker


def module_node(walker: Walker, module: Module, name: str) -> "ModuleNode":
    found = list(members(module))
    if any(type(member).__name__ == "FullyShardedDataParallel" for _, _, member in found):
        # FSDP1's `state_dict` is a collective, and would hang a process that saves alone.
        raise Unsupported("is or holds a FullyShardedDataParallel; shard it with torch.distributed.fsdp.fully_shard")
    cudnn.notice(member for _, _, member in found)
    takes_keep_vars = "state_dict" not in vars(module) and type(module).state_dict is Module.state_dict
    if takes_keep_vars or _takes(module.state_dict, "keep_vars"):
        state = module.state_dict(keep_vars=True)
    else:
        state = module.state_dict()
    renamed = {prefix: plain for prefix, plain, _ in found}
    wrapped = any(prefix != plain for prefix, plain in renamed.items())
    by_segment, _ = builtin.segments([_plain_key(key, renamed) for key in state] if wrapped else state)
    keys = dict(zip(by_segment, state, strict=True))
    live = {
        names.segment(plain + key): tensor
        for _, plain, member in found
        if jittable.is_jittable(member)
        for key, tensor in jittable.live_tensors(member).items()
    }
    children = walker.children(
        module, ((segment, live.get(segment, state[key])) for segment, key in keys.items()), name
    )
    for segment, child in children.items():
        if (
            not isinstance(child, Array | Composite)
            or isinstance(child, LazyParameter)
            or segment.endswith("_extra_state")
        ):
            children[segment] = AnyValue(child)
    # Only if the module is itself a metric. Within a model, a metric's totals are left to attribute tracking, so that
    # the model's names remain those of its `state_dict`.
    for _, plain, member in found if metrics.is_metric(module) else ():
        if totals := metrics.totals_node(walker, member, names.join(name, plain + metrics.TOTALS)):
            children[plain + metrics.TOTALS] = totals
    return ModuleNode(module, children, keys, compat.state_dict_versions(state), found)


class ModuleNode(Group):
    __slots__ = ("_keys", "_members", "_name", "_versions", "exported", "notes")

    is_watched = True

    def __init__(
        self,
        module: Module,
        children: dict[str, Node],
        keys: dict[str, str],
        versions: Any,
        members: list[tuple[str, str, Module]],
    ) -> None:
        super().__init__(module, "record", children, _values, mode=Mode.LIVE)
        self._keys, self._versions, self._members = keys, versions, members
        self.exported: Mapping[str, Export] = {}
        self.notes = None

    def on_save(self, step: int | None) -> None:
        self.notes = peft_adapters.note(self._members, self._keys)
        if "torch.distributed.fsdp" in sys.modules and any(hidden_gradients(each) for _, _, each in self._members):
            if step is not None:
                raise Unsupported(
                    "has gradients that FSDP2 is accumulating out of sight; save only after a synchronized backward"
                )
            warn(
                "FSDP2 is accumulating gradients that cannot be saved, so a resume from this checkpoint will not be "
                "exact. Call save only after a synchronized backward."
            )

    def exports(self) -> Mapping[str, Export]:
        return self.exported

    def parameter_segments(self) -> list[str]:
        return [segment for segment, child in self.children.items() if isinstance(child.obj, torch.nn.Parameter)]

    def watched(self) -> list[tuple[str, Any]]:
        return list(plain_names(self.obj))

    def resize_problems(self, start: Any) -> list[tuple[str, str]]:
        """A restore can add a buffer or empty it, but cannot add or remove parameters and submodules."""
        changed = [each for each in self.children.keys() ^ set(start or ()) if self._buffer(each) is None]
        return [
            (
                segment,
                "was added to the model after resume"
                if segment in self.children
                else "has left the model since resume",
            )
            for segment in sorted(changed)
        ]

    def _buffer(self, segment: str, *, or_new: bool = False) -> tuple[Module, str] | None:
        """The module that has this buffer, and its name there. With `or_new`, also if it could be given one."""
        prefix, dot, attribute = names.string_key(segment).rpartition(".")
        member = next((member for _, plain, member in reversed(self._members) if plain == prefix + dot), None)
        fits = member is not None and (
            attribute in compat.buffers(member) or (or_new and attribute not in compat.parameters(member))
        )
        return (member, attribute) if member is not None and fits else None

    def _fit_buffers(self, matcher: Matcher, saved: Branch, name: str) -> tuple[Branch, Build]:
        """Plan for buffers that get their shape, or their first value, in forward.

        Returns what is left of `saved` to match, and a function that installs the new buffers.
        """
        items, installs = dict(saved.items), list[tuple[Module, str, Build]]()
        resized = matcher.was(growth.RESIZED, self, name)
        for segment in items.keys() ^ self.children.keys():
            if segment.endswith(metrics.TOTALS) and segment not in items:  # older checkpoints have none
                del self.children[segment]
            if (found := self._buffer(segment, or_new=resized)) is None:
                continue
            member, attribute = found
            # If the checkpoint does not record what training added, guess that a buffer of None gets its value in
            # forward. Not in torch's own layers, where None means that the layer was built without it.
            is_set_in_forward = compat.buffers(member).get(attribute, 0) is None and not _is_torch_nn(type(member))
            if segment not in items and resized:
                del self.children[segment]
                installs.append((member, attribute, lambda: None))
            elif type(items.get(segment)) is int and (resized or (is_set_in_forward and not matcher.knows_changes)):
                make_target = partial(_new_buffer, member)
                installs.append(
                    (member, attribute, matcher.as_saved(items.pop(segment), names.join(name, segment), make_target))
                )
        for segment, child in self.children.items():
            # A quantization observer starts with a scale of one element, which its own loading code would resize.
            if isinstance(child, Array) and child.shape == (1,) and type(leaf := items.get(segment)) is int:
                info = matcher.source.info(leaf)
                found = None if info.shape == (1,) else self._buffer(segment)
                if found and not _is_torch_nn(compat.load_method(type(found[0]))):
                    self.children[segment] = child.reshaped(child.dtype, info.shape) or child

        def install() -> None:
            for member, attribute, build in installs:
                compat.set_persistent_buffer(member, attribute, build())

        return Branch(saved.kind, items, saved.keys), install

    def on_world_size_change(self, leaf: PerRankLeaf) -> str | None:
        child = self.children.get(leaf.below[0]) if len(leaf.below) == 1 else None
        buffers = (buffer for _, _, member in self._members for buffer in compat.buffers(member).values())
        return "taken from process 0" if child and any(buffer is child.obj for buffer in buffers) else None

    def adopt(self, saved: Branch) -> Branch:
        """Without the prefixes of the wrappers that the module was in when its `state_dict` was taken, and with the
        adapter's name that PEFT leaves out."""
        in_adapter = peft_adapters.only_adapter(self._members, self._keys)
        renamed = {key: known_name(key, self.children) or in_adapter.get(key, key) for key in saved.items}
        is_distinct = len(set(renamed.values())) == len(renamed)
        return Branch(saved.kind, {renamed[k]: v for k, v in saved.items.items()}, saved.keys) if is_distinct else saved

    def restore(self, matcher: Matcher, saved: Branch, name: str, mode: Mode) -> Build:
        module: Module = self.obj
        listed = {id(child.obj) for child in self.children.values()}
        for _, plain, member in self._members:
            for attributes in (compat.parameters(member), compat.buffers(member), vars(member)):
                for attribute, value in attributes.items():
                    if (
                        isinstance(value, torch.Tensor)
                        and value.is_meta
                        and id(value) not in listed
                        and not jittable.is_torchax(value)
                    ):
                        matcher.report.left_abstract(names.join(name, names.segment(plain + attribute)))
        adapter = set(
            peft_adapters.only_adapter(self._members, self._keys).values() if matcher.source.is_foreign else ()
        )
        if saved.items and adapter.issuperset(saved.items):  # an adapter's file, which has no base model
            self.children = {segment: child for segment, child in self.children.items() if segment in adapter}
        saved, install = self._fit_buffers(matcher, saved, name)
        build = matcher.by_name(self, saved, name, mode)

        def finish() -> Module:
            install()
            # Keep torchax's tensors from `load_state_dict`, which would lose their sharding.
            restored = ((self._keys[segment], value) for segment, value in build().items() if segment in self._keys)
            state = OrderedDict(item for item in restored if not jittable.is_torchax(item[1]))
            for _, _, member in self._members:
                if jittable.is_jittable(member):
                    jittable.refresh_inner(member)
            # The tensors are filled already. `load_state_dict` is slow, and only hooks and extra state need it.
            if (state or not self._keys) and any(
                compat.module_has_own_loading(member) for _, _, member in self._members
            ):
                compat.set_state_dict_versions(state, self._versions)
                lenient = {"strict": False} if _takes(module.load_state_dict, "strict") else {}
                with matcher.report.calling(name):
                    module.load_state_dict(state, **lenient)
            return module

        return finish


def _values(children: dict[str, Any], in_place: bool) -> dict[str, Any]:
    return children


def _is_torch_nn(code: Any) -> bool:
    return bool(code.__module__.startswith("torch.nn."))


def _new_buffer(module: Module, name: str, saved: ArrayInfo) -> Array:
    """A target for a new buffer, on the device of its module's other tensors."""
    other = next(itertools.chain(module.parameters(), module.buffers()), None)
    if other is None or saved.origin.startswith("torch:cpu"):
        return blank(saved)
    return new(saved.dtype, saved.shape, None if other.is_meta else other.device)


def _plain_key(key: str, renamed: dict[str, str]) -> str:
    """A key of the `state_dict` without the wrappers' prefixes. `renamed` maps each prefix to the plain one."""
    if not isinstance(key, str):
        raise Unsupported(f"has the key {key!r} in its state_dict; a module's keys are strings")
    end = len(key)
    while (end := key.rfind(".", 0, end)) >= 0:
        if key[: end + 1] in renamed:
            return renamed[key[: end + 1]] + key[end + 1 :]
    return key


def _takes(function: Any, keyword: str) -> bool:
    """Whether the function accepts this keyword argument."""
    parameters = inspect.signature(function).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
