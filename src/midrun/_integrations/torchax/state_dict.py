"""State dicts for torchax, of the weights that the forward pass really uses.

torchax's own `state_dict` reads a `JittableModule`'s inner module, which goes stale as soon as training replaces
`params`. See `_state/adapters/torch/jittable.py`.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch
import torchax
import torchax.interop
from jax.experimental import multihost_utils

from midrun._array import dtypes
from midrun._integrations.torchax.compat import IncompatibleKeys, plain_torch
from midrun._introspect.torch_modules import members
from midrun._state.adapters.torch import jittable
from midrun._state.adapters.torch.compat import buffers, inner_module, parameters
from midrun._state.adapters.torch.tensor import DTYPES

_INNER_PREFIX = "_model."  # what torchax's own `state_dict` puts before the keys


def cpu_state_dict(module: torch.nn.Module) -> dict[str, Any]:
    """Copy the weights in use to plain CPU tensors, which `torch.save` and safetensors accept.

    If the weights are sharded over several processes, every process must call this.

    Args:
        module: A `JittableModule`, a module that holds some, or an unwrapped module on `"jax"`.

    Returns:
        A state dict under the unwrapped model's keys, which that model can load.

    Example:
        >>> import midrun.torchax, torch, torchax
        >>> with torchax.default_env():
        ...     model = torchax.interop.JittableModule(torch.nn.Linear(2, 1).to("jax"))
        >>> {key: (tensor.device.type, *tensor.shape) for key, tensor in midrun.torchax.cpu_state_dict(model).items()}
        {'weight': ('cpu', 1, 2), 'bias': ('cpu', 1)}
    """
    return {key: _on_cpu(value) if torch.is_tensor(value) else value for key, value in _live_state(module).items()}


def load_state_dict(
    module: torch.nn.Module, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
) -> Any:
    """Load a state dict into the weights in use. Each tensor keeps its sharding.

    Args:
        module: A `JittableModule`, a module that holds some, or an unwrapped module on `"jax"`.
        state_dict: CPU or torchax tensors, under the unwrapped model's keys, with or without `_model.` before them.
        strict: Whether a missing or unexpected key is an error.
        assign: Take the given dtypes too, and fill a module that was built on `meta`.

    Returns:
        torch's named tuple of `missing_keys` and `unexpected_keys`. Missing keys are spelled like the given ones.

    Raises:
        RuntimeError: The state dict does not fit. The error lists every mismatch, and the module is unchanged.

    Example:
        >>> import midrun.torchax, torch, torchax
        >>> with torchax.default_env():
        ...     model = torchax.interop.JittableModule(torch.nn.Linear(2, 1).to("jax"))
        >>> midrun.torchax.load_state_dict(model, {"weight": torch.ones(1, 2), "bias": torch.zeros(1)})
        <All keys matched successfully>
        >>> model.params["weight"].jax().tolist()
        [[1.0, 1.0]]
    """
    state, wrappers = _live_state(module), _wrappers(module)
    given_keys = {_plain_key(key, wrappers): key for key in state_dict}
    prefix = _INNER_PREFIX if "" in wrappers and any(key != plain for plain, key in given_keys.items()) else ""
    keys = IncompatibleKeys(
        [prefix + key for key in state if key not in given_keys],
        [key for plain, key in given_keys.items() if plain not in state],
    )
    given = {plain: state_dict[key] for plain, key in given_keys.items() if plain in state}
    tensors = {key: value for key, value in given.items() if not key.endswith("_extra_state")}
    problems = [f"{key}: {why}" for key, value in tensors.items() if (why := _mismatch(state[key], value, assign))]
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
    loaded: dict[int, Any] = {}
    for key, value in tensors.items():
        if id(state[key]) not in loaded:
            loaded[id(state[key])] = _load(state[key], value, assign)
        if loaded[id(state[key])] is not state[key]:
            _replace(module, key, loaded[id(state[key])])
    for key in given.keys() - tensors.keys():
        _inner(module).get_submodule(key.rpartition(".")[0]).set_extra_state(given[key])
    for wrapper in wrappers.values():
        jittable.refresh_inner(wrapper)
    return keys


class JittableModule(torchax.interop.JittableModule):  # type: ignore[misc]
    """torchax's `JittableModule`, with state dicts of the weights in use, under the unwrapped model's keys.

    It is for code that knows only torch, and calls `state_dict` and `load_state_dict`. midrun's own saving works with
    torchax's class too.

    Args:
        m: The module to wrap.
        extra_jit_args: Keyword arguments for `jax.jit`.
        dedup_parameters: Whether a parameter that has several names is kept in `params` only once.

    Example:
        >>> import midrun.torchax, torch, torchax
        >>> with torchax.default_env():
        ...     model = midrun.torchax.JittableModule(torch.nn.Linear(2, 1).to("jax"))
        >>> list(model.state_dict())
        ['weight', 'bias']
        >>> model.load_state_dict({"weight": torch.ones(1, 2), "bias": torch.zeros(1)})
        <All keys matched successfully>
        >>> model.cpu_state_dict()["weight"]
        tensor([[1., 1.]])
    """

    def state_dict(self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        """Return the weights in use, as torchax tensors, without copying them.

        Args:
            destination: A dict to add them to. By default, a new one.
            prefix: What to put before each key.
            keep_vars: Return the module's own tensor objects, and not detached ones over the same arrays.

        Returns:
            `destination`, with the weights under the unwrapped model's keys.
        """
        destination = OrderedDict() if destination is None else destination
        for key, value in _live_state(self).items():
            detach = jittable.is_torchax(value) and not keep_vars
            destination[prefix + key] = torchax.interop.torch_view(value.jax()) if detach else value
        return destination

    def cpu_state_dict(self) -> dict[str, Any]:
        """Copy the weights in use to the CPU, as `midrun.torchax.cpu_state_dict` does.

        Returns:
            Plain CPU tensors, under the unwrapped model's keys.
        """
        return cpu_state_dict(self)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load a state dict into the weights in use, as `midrun.torchax.load_state_dict` does.

        Args:
            state_dict: CPU or torchax tensors, under the unwrapped model's keys, with or without `_model.` before them.
            strict: Whether a missing or unexpected key is an error.
            assign: Take the given dtypes too, and fill a module that was built on `meta`.

        Returns:
            torch's named tuple of `missing_keys` and `unexpected_keys`. Missing keys are spelled like the given ones.

        Raises:
            RuntimeError: The state dict does not fit. The error lists every mismatch, and the module is unchanged.
        """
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
        """torch calls this when a module that holds this one is loaded."""
        ours = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}
        keys = load_state_dict(self, ours, False, metadata.get("assign_to_params_buffers", False))
        missing += [prefix + key for key in keys.missing_keys]
        unexpected += [prefix + key for key in keys.unexpected_keys]
        # torch loads the inner module next. Give it the tensors that it has already, so that nothing is missing.
        state.update(inner_module(self).state_dict(prefix=prefix + _INNER_PREFIX, keep_vars=True))


def _inner(module: Any) -> Any:
    return inner_module(module) if jittable.is_jittable(module) else module


def _wrappers(module: torch.nn.Module) -> dict[str, Any]:
    """The `JittableModule`s in a module, by the prefix of their keys in the unwrapped model."""
    return {plain: member for _, plain, member in members(module) if jittable.is_jittable(member)}


def _plain_key(key: str, wrappers: dict[str, Any]) -> str:
    return next(
        (at + key.removeprefix(at + _INNER_PREFIX) for at in wrappers if key.startswith(at + _INNER_PREFIX)), key
    )


def _live_state(module: torch.nn.Module) -> dict[str, Any]:
    """The tensors in use. The keys come from the inner module's `state_dict`, which knows what is persistent."""
    wrappers = _wrappers(module)
    live = {at + key: tensor for at, each in wrappers.items() for key, tensor in jittable.live_tensors(each).items()}
    state = {_plain_key(key, wrappers): value for key, value in _inner(module).state_dict(keep_vars=True).items()}
    return {key: live.get(key, value) for key, value in state.items()}


def _to_numpy(tensor: Any) -> Any:
    """A copy of the whole tensor, gathered from all processes if need be."""
    if hasattr(tensor, "jax"):
        array = tensor.jax()
        return np.array(array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True))
    with plain_torch():
        raw = tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
        return raw.view(dtypes.to_numpy(str(tensor.dtype).removeprefix("torch."))).reshape(tensor.shape)


def _on_cpu(tensor: Any) -> torch.Tensor:
    array = _to_numpy(tensor)
    with plain_torch():
        copy = torch.empty(array.shape, dtype=DTYPES[array.dtype.name], device="cpu")
        copy.reshape(-1).view(torch.uint8).numpy()[:] = array.reshape(-1).view(np.uint8)
        return copy


def _mismatch(target: Any, value: Any, assign: bool) -> str | None:
    """Why `value` cannot be loaded into `target`, or None."""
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
    """Load one value, and return the tensor that holds it: `target`, or a new one that must replace it."""
    if not target.is_meta:  # a plain torch tensor: torchax's all claim to be on meta
        with torch.no_grad():
            return target.copy_(_on_cpu(value))
    source = value.jax() if hasattr(value, "jax") else _to_numpy(value)
    old = target.jax() if jittable.is_torchax(target) else None
    source = source if assign or old is None else source.astype(old.dtype)
    # Never share the given array's buffer, since a training step may donate it.
    array = jax.device_put(source, old.sharding if old is not None and old.committed else None, may_alias=False)
    if old is not None and array.dtype == old.dtype:
        return target.apply_jax_(lambda _: array)
    tensor = torchax.interop.torch_view(array)
    return torch.nn.Parameter(tensor, target.requires_grad) if isinstance(target, torch.nn.Parameter) else tensor


def _replace(module: Any, key: str, tensor: Any) -> None:
    path, _, name = key.rpartition(".")
    owner = _inner(_inner(module).get_submodule(path))
    (parameters(owner) if name in parameters(owner) else buffers(owner))[name] = tensor
    for at, wrapper in _wrappers(module).items():
        for view in (wrapper.params, wrapper.buffers):
            if key.startswith(at) and key.removeprefix(at) in view:
                view[key.removeprefix(at)] = tensor
