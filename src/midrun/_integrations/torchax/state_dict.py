"""State dicts for torchax, of the weights that the forward pass really uses."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch
import torchax
import torchax.interop
from jax.experimental import multihost_utils
from torch.nn.modules.module import _IncompatibleKeys
from torch.utils._mode_utils import no_dispatch

from midrun._array import dtypes
from midrun._introspect.torch_modules import members
from midrun._state.adapters.torch import jittable
from midrun._state.adapters.torch.tensor import DTYPES

_INNER = "_model."


def cpu_state_dict(module: torch.nn.Module) -> dict[str, Any]:
    """A copy of the weights as plain CPU tensors, under the unwrapped model's keys.

    Where they are sharded over several processes, each must call this.
    """
    return {key: _on_cpu(value) if torch.is_tensor(value) else value for key, value in _state(module).items()}


def load_state_dict(
    module: torch.nn.Module, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
) -> _IncompatibleKeys:
    """Load into each tensor's present sharding. Keys may start with `_model.`. After an error nothing has changed.

    With `assign`, tensors take the given dtypes, and those on `meta` become torchax tensors.
    """
    state, wrappers = _state(module), _wrappers(module)
    spelled = {_plain(key, wrappers): key for key in state_dict}
    prefix = _INNER if "" in wrappers and any(key != plain for plain, key in spelled.items()) else ""
    keys = _IncompatibleKeys(
        [prefix + key for key in state if key not in spelled],
        [key for plain, key in spelled.items() if plain not in state],
    )
    given = {plain: state_dict[key] for plain, key in spelled.items() if plain in state}
    tensors = {key: value for key, value in given.items() if not key.endswith("_extra_state")}
    problems = [f"{key}: {why}" for key, value in tensors.items() if (why := _objection(state[key], value, assign))]
    first: dict[int, str] = {}
    for key, value in () if problems else tensors.items():
        tied = first.setdefault(id(state[key]), key)
        if value is not tensors[tied] and _to_numpy(value).tobytes() != _to_numpy(tensors[tied]).tobytes():
            problems.append(f"{key}: is tied to {tied} in the module, and the given values differ")
    if strict:
        problems += [
            f"{kind} keys: {', '.join(found)}"
            for kind, found in zip(("Missing", "Unexpected"), keys, strict=True)
            if found
        ]
    if problems:
        raise RuntimeError("\n  ".join(["The state dict does not fit the module; nothing was changed.", *problems]))
    placed: dict[int, Any] = {}
    for key, value in tensors.items():
        if id(state[key]) not in placed:
            placed[id(state[key])] = _load(state[key], value, assign)
        if placed[id(state[key])] is not state[key]:
            _replace(module, key, placed[id(state[key])])
    for key in given.keys() - tensors.keys():
        _inner(module).get_submodule(key.rpartition(".")[0]).set_extra_state(given[key])
    for wrapper in wrappers.values():
        jittable.refresh_inner(wrapper)
    return keys


class JittableModule(torchax.interop.JittableModule):  # type: ignore[misc]
    """torchax's, with state dicts that hold the weights in use, under the unwrapped model's keys."""

    def state_dict(self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        destination = OrderedDict() if destination is None else destination
        for key, value in _state(self).items():
            detach = jittable.is_torchax(value) and not keep_vars
            destination[prefix + key] = torchax.interop.torch_view(value.jax()) if detach else value
        return destination

    def cpu_state_dict(self) -> dict[str, Any]:
        return cpu_state_dict(self)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        return load_state_dict(self, state_dict, strict, assign)

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: Any,
        unexpected: Any,
        errors: Any,
    ) -> None:
        """As a part of another module."""
        ours = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}
        keys = load_state_dict(self, ours, False, metadata.get("assign_to_params_buffers", False))
        missing += [prefix + key for key in keys.missing_keys]
        unexpected += [prefix + key for key in keys.unexpected_keys]
        # torch goes on to the inner module, which gets what it has already.
        state.update(self._model.state_dict(prefix=prefix + _INNER, keep_vars=True))


def _inner(module: Any) -> Any:
    return module._model if jittable.is_jittable(module) else module


def _wrappers(module: torch.nn.Module) -> dict[str, Any]:
    """By the prefix of their keys in the plain model."""
    return {plain: member for _, plain, member in members(module) if jittable.is_jittable(member)}


def _plain(key: str, wrappers: dict[str, Any]) -> str:
    return next((at + key.removeprefix(at + _INNER) for at in wrappers if key.startswith(at + _INNER)), key)


def _state(module: torch.nn.Module) -> dict[str, Any]:
    """The inner module's keys say what is persistent."""
    wrappers = _wrappers(module)
    live = {at + key: tensor for at, each in wrappers.items() for key, tensor in jittable.live_tensors(each).items()}
    state = {_plain(key, wrappers): value for key, value in _inner(module).state_dict(keep_vars=True).items()}
    return {key: live.get(key, value) for key, value in state.items()}


def _to_numpy(tensor: Any) -> Any:
    """A copy."""
    if hasattr(tensor, "jax"):
        array = tensor.jax()
        return np.array(array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True))
    with no_dispatch(), torch._C.DisableTorchFunction():
        raw = tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
        return raw.view(dtypes.to_numpy(str(tensor.dtype).removeprefix("torch."))).reshape(tensor.shape)


def _on_cpu(tensor: Any) -> torch.Tensor:
    array = _to_numpy(tensor)
    with no_dispatch(), torch._C.DisableTorchFunction():
        copy = torch.empty(array.shape, dtype=DTYPES[array.dtype.name], device="cpu")
        copy.reshape(-1).view(torch.uint8).numpy()[:] = array.reshape(-1).view(np.uint8)
        return copy


def _objection(target: Any, value: Any, assign: bool) -> str | None:
    if not torch.is_tensor(value):
        return f"given a {type(value).__name__}, not a tensor"
    if value.shape != target.shape:
        return f"given the shape {tuple(value.shape)}, the module has {tuple(target.shape)}"
    if value.is_meta and not hasattr(value, "jax"):
        return "given a meta tensor, which has no values"
    if target.is_meta and not jittable.is_torchax(target) and not assign:
        return "the module's is on meta; pass assign=True"
    narrowed = value.dtype == torch.int64 and not jax.config.jax_enable_x64 and target.is_meta
    if narrowed and not np.array_equal(values := _to_numpy(value), values.astype(np.int32)):
        return "given int64 values that do not fit int32; turn on jax_enable_x64"
    return None


def _load(target: Any, value: Any, assign: bool) -> Any:
    """The tensor that holds the value: `target`, unless that was on meta."""
    if not target.is_meta:  # which torchax's all claim to be
        with torch.no_grad():
            return target.copy_(_on_cpu(value))
    source = value.jax() if hasattr(value, "jax") else _to_numpy(value)
    old = target.jax() if jittable.is_torchax(target) else None
    source = source if assign or old is None else source.astype(old.dtype)
    # A buffer of its own, since a training step may donate it.
    array = jax.device_put(source, old.sharding if old is not None and old.committed else None, may_alias=False)
    if old is not None and array.dtype == old.dtype:
        return target.apply_jax_(lambda _: array)
    tensor = torchax.interop.torch_view(array)
    return torch.nn.Parameter(tensor, target.requires_grad) if isinstance(target, torch.nn.Parameter) else tensor


def _replace(module: Any, key: str, tensor: Any) -> None:
    path, _, name = key.rpartition(".")
    owner = _inner(_inner(module).get_submodule(path))
    (owner._parameters if name in owner._parameters else owner._buffers)[name] = tensor
    for at, wrapper in _wrappers(module).items():
        for view in (wrapper.params, wrapper.buffers):
            if key.startswith(at) and key.removeprefix(at) in view:
                view[key.removeprefix(at)] = tensor
