"""Modules: their `state_dict`, under the names of the plain module, read straight into its tensors."""

import inspect
import itertools
import sys
from collections import OrderedDict
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from midrun._array.info import ArrayInfo
from midrun._errors import warn
from midrun._introspect.compat import hidden_gradients
from midrun._introspect.torch_modules import members, plain_names
from midrun._io import names
from midrun._io.tree import Branch
from midrun._state import builtin, growth
from midrun._state.adapters.torch import jittable, metrics
from midrun._state.adapters.torch.composite import Composite
from midrun._state.adapters.torch.tensor import Lazy, blank, new
from midrun._state.match import Matcher
from midrun._state.nodes import AnyValue, Array, Build, Group, Mode, Node, PerRankLeaf
from midrun._state.walk import Unsupported, Walker


def module_node(walker: Walker, module: Module, name: str) -> Node:
    found = list(members(module))
    if any(type(member).__name__ == "FullyShardedDataParallel" for _, _, member in found):
        # Its `state_dict` gathers, and would hang a process that saves alone.
        raise Unsupported("is or holds a FullyShardedDataParallel; shard it with torch.distributed.fsdp.fully_shard")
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
        if not isinstance(child, Array | Composite) or isinstance(child, Lazy) or segment.endswith("_extra_state"):
            children[segment] = AnyValue(child)
    # Within a model they are left to the tracker of attributes, or its weights could not be loaded by themselves.
    for _, plain, member in found if metrics.is_metric(module) else ():
        if totals := metrics.totals_node(walker, member, names.join(name, plain + metrics.TOTALS)):
            children[plain + metrics.TOTALS] = totals
    return _ModuleNode(module, children, keys, getattr(state, "_metadata", None), found)


class _ModuleNode(Group):
    __slots__ = ("_keys", "_members", "_metadata", "_name")

    is_watched = True

    def __init__(
        self,
        module: Module,
        children: dict[str, Node],
        keys: dict[str, str],
        metadata: Any,
        members: list[tuple[str, str, Module]],
    ) -> None:
        super().__init__(module, "record", children, _values, mode=Mode.LIVE)
        self._keys, self._metadata, self._members = keys, metadata, members

    def on_save(self, step: int | None) -> None:
        if "torch.distributed.fsdp" in sys.modules and any(hidden_gradients(each) for _, _, each in self._members):
            if step is not None:
                raise Unsupported(
                    "has gradients that FSDP2 is accumulating out of sight; save only after a synchronized backward"
                )
            warn(
                "FSDP2 is accumulating gradients that cannot be saved, so a resume from this checkpoint will not be "
                "exact. Call save only after a synchronized backward."
            )

    def watched(self) -> list[tuple[str, Any]]:
        return list(plain_names(self.obj))

    def resize_problems(self, start: Any) -> list[tuple[str, str]]:
        """A buffer can be added to a module, or emptied. Parameters and submodules come from its code."""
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
        """The module that has this buffer, and its name there."""
        prefix, dot, attribute = names.string_key(segment).rpartition(".")
        member = next((member for _, plain, member in reversed(self._members) if plain == prefix + dot), None)
        fits = member is not None and (attribute in member._buffers or (or_new and attribute not in member._parameters))
        return (member, attribute) if member is not None and fits else None

    def _fit_buffers(self, matcher: Matcher, saved: Branch, name: str) -> tuple[Branch, Build]:
        """For buffers that get their shape, or their first value, in forward. Returns what is left to match."""
        items, installs = dict(saved.items), list[tuple[Module, str, Build]]()
        resized = matcher.was(growth.RESIZED, self, name)
        for segment in items.keys() ^ self.children.keys():
            if segment.endswith(metrics.TOTALS) and segment not in items:  # format 1 has none
                del self.children[segment]
            if (found := self._buffer(segment, or_new=resized)) is None:
                continue
            member, attribute = found
            # Without a history: torch's own layers hold None for what they were built without.
            awaited = member._buffers.get(attribute, 0) is None and not _is_torch_nn(type(member))
            if segment not in items and resized:
                del self.children[segment]
                installs.append((member, attribute, lambda: None))
            elif type(items.get(segment)) is int and (resized or (awaited and not matcher.knows_changes)):
                place = partial(_beside, member)
                installs.append(
                    (member, attribute, matcher.as_saved(items.pop(segment), names.join(name, segment), place))
                )
        for segment, child in self.children.items():
            # An observer starts with one scale, and its own loading code gives that the saved shape.
            if isinstance(child, Array) and child.shape == (1,) and type(leaf := items.get(segment)) is int:
                info = matcher.source.info(leaf)
                found = None if info.shape == (1,) else self._buffer(segment)
                if found and not _is_torch_nn(type(found[0])._load_from_state_dict):
                    self.children[segment] = child.reshaped(child.dtype, info.shape) or child

        def install() -> None:
            for member, attribute, build in installs:
                vars(member).pop(attribute, None)
                member._buffers[attribute] = build()
                member._non_persistent_buffers_set.discard(attribute)

        return Branch(saved.kind, items, saved.keys), install

    def on_world_size_change(self, leaf: PerRankLeaf) -> str | None:
        child = self.children.get(leaf.below[0]) if len(leaf.below) == 1 else None
        buffers = (buffer for _, _, member in self._members for buffer in member._buffers.values())
        return "taken from process 0" if child and any(buffer is child.obj for buffer in buffers) else None

    def restore(self, matcher: Matcher, saved: Branch, name: str, mode: Mode) -> Build:
        module: Module = self.obj
        listed = {id(child.obj) for child in self.children.values()}
        for _, plain, member in self._members:
            for attributes in (member._parameters, member._buffers, vars(member)):
                for attribute, value in attributes.items():
                    if (
                        isinstance(value, torch.Tensor)
                        and value.is_meta
                        and id(value) not in listed
                        and not jittable.is_torchax(value)
                    ):
                        matcher.report.left_abstract(names.join(name, names.segment(plain + attribute)))
        saved, install = self._fit_buffers(matcher, saved, name)
        build = matcher.by_name(self, saved, name, mode)

        def finish() -> Module:
            install()
            # torch's loading would take torchax's tensors off their sharding.
            restored = ((self._keys[segment], value) for segment, value in build().items() if segment in self._keys)
            state = OrderedDict(item for item in restored if not jittable.is_torchax(item[1]))
            for _, _, member in self._members:
                if jittable.is_jittable(member):
                    jittable.refresh_inner(member)
            # The tensors are filled; `load_state_dict` is slow, and only hooks and extra state need it.
            if (state or not self._keys) and any(_has_own_loading(member) for _, _, member in self._members):
                state._metadata = self._metadata  # type: ignore[attr-defined]
                lenient = {"strict": False} if _takes(module.load_state_dict, "strict") else {}
                with matcher.report.calling(name):
                    module.load_state_dict(state, **lenient)
            return module

        return finish


def _values(children: dict[str, Any], in_place: bool) -> dict[str, Any]:
    return children


def _is_torch_nn(code: Any) -> bool:
    return bool(code.__module__.startswith("torch.nn."))


def _beside(module: Module, name: str, saved: ArrayInfo) -> Array:
    """A new buffer goes to the device of its module's other tensors."""
    other = next(itertools.chain(module.parameters(), module.buffers()), None)
    if other is None or saved.origin.startswith("torch:cpu"):
        return blank(saved)
    return new(saved.dtype, saved.shape, None if other.is_meta else other.device)


def _plain_key(key: str, renamed: dict[str, str]) -> str:
    if not isinstance(key, str):
        raise Unsupported(f"has the key {key!r} in its state_dict; a module's keys are strings")
    end = len(key)
    while (end := key.rfind(".", 0, end)) >= 0:
        if key[: end + 1] in renamed:
            return renamed[key[: end + 1]] + key[end + 1 :]
    return key


def _has_own_loading(module: Module) -> bool:
    kind = type(module)
    return bool(
        module._load_state_dict_pre_hooks
        or module._load_state_dict_post_hooks
        or kind._load_from_state_dict is not Module._load_from_state_dict
        or kind.load_state_dict is not Module.load_state_dict
        or kind.set_extra_state is not Module.set_extra_state
        or "load_state_dict" in vars(module)
        # These may show copies, which were filled in place of the module's own tensors.
        or module._state_dict_hooks
        or kind._save_to_state_dict is not Module._save_to_state_dict
        or kind.state_dict is not Module.state_dict
        or "state_dict" in vars(module)
    )


def _takes(function: Any, keyword: str) -> bool:
    parameters = inspect.signature(function).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
