"""torch's global RNGs, on the CPU and on the accelerator."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from midrun._errors import warn
from midrun._introspect.compat import tree_leaves, without_dispatch_modes
from midrun._introspect.global_rng import CUDA_BYTES, GlobalRNGs, cudnn, xla


def get_device_states(*args: Any) -> tuple[list[torch.device], list[Any]]:
    """Get the RNG state of each device on which one of the given tensors lies.

    This is the function of that name in `torch_xla.utils.checkpoint`, for any mix of device types. The CPU and the meta
    device are left out; use `torch.get_rng_state()` for the CPU.

    Args:
        *args: tensors, which may be nested in lists, tuples and dicts. Other values are ignored.

    Returns:
        A list of the devices, and a list of their RNG states. A state is a tensor, or for XLA an int.

    Example:
        >>> import midrun, torch
        >>> midrun.torch.get_device_states(torch.ones(2), {"mask": torch.ones(2)})  # both are on the CPU
        ([], [])
    """
    tensors = (leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
    devices = [device for device in dict.fromkeys(t.device for t in tensors) if device.type not in ("cpu", "meta")]
    return devices, [_backend(device).get_rng_state(device) for device in devices]


def set_device_states(devices: Sequence[torch.device | str | int], states: Sequence[Any]) -> None:
    """Set the RNG states that `get_device_states` returned.

    Args:
        devices: the devices. A bare index means that device of the accelerator.
        states: one state for each device.

    Raises:
        ValueError: if the two lists differ in length.
        TypeError: if a state is of the wrong type for its device. No state is set then.

    Example:
        >>> import midrun, torch
        >>> x = torch.ones(4, device="cuda" if torch.cuda.is_available() else "cpu")
        >>> cpu_state, (devices, states) = torch.get_rng_state(), midrun.torch.get_device_states(x)
        >>> first = torch.rand_like(x)
        >>> torch.set_rng_state(cpu_state)
        >>> midrun.torch.set_device_states(devices, states)
        >>> torch.equal(torch.rand_like(x), first)
        True
    """
    if len(devices) != len(states):
        raise ValueError(
            f"There are {len(devices)} devices and {len(states)} states. Pass what get_device_states gave."
        )
    pairs = [(torch.device(device), state) for device, state in zip(devices, states, strict=True)]
    for device, state in pairs:
        if not isinstance(state, int if device.type == "xla" else torch.Tensor):
            raise TypeError(
                f"The state for {device} is a {type(state).__name__}. XLA's is an int, and others are tensors."
            )
    for device, state in pairs:
        backend = _backend(device)
        # On a backend that has not started, an earlier manual_seed would be replayed over this state.
        getattr(backend, "init", lambda: None)()
        backend.set_rng_state(state, device)


def get_rng_states() -> dict[str, Any]:
    states: dict[str, Any] = {"torch": _as_numpy(torch.get_rng_state())}
    kind, backend = _accelerator()
    # Asking a backend that is not in use for its state would start it.
    if backend is not None and getattr(backend, "is_initialized", backend.is_available)():
        for index in range(backend.device_count()):
            states[f"torch.{kind}:{index}"] = _get_state(torch.device(kind, index))
    for device in xla.devices_in_use():
        states["torch.xla"] = xla.get_state(device)
    return states


def set_rng_states(states: dict[str, Any]) -> None:
    if "torch" in states:
        torch.set_rng_state(torch.from_numpy(states["torch"]))
    kind, backend = _accelerator()
    absent = []
    for name, state in states.items():
        device, _, index = name.removeprefix("torch.").partition(":")
        if name == "torch.xla" and "torch_xla" in sys.modules:
            xla.set_state(sys.modules["torch_xla"].device(), state)
        elif device == kind and backend.is_available() and int(index) < backend.device_count():
            _set_state(torch.device(kind, int(index)), state)
        elif name.startswith("torch."):
            absent.append(name.removeprefix("torch."))
    if absent:
        warn(f"this machine lacks {', '.join(absent)}, whose generators were saved; random numbers may differ.")


def devices_in_use() -> list[str]:
    """The RNG names of the devices that hold tensors. A script need not make its device the current one."""
    kind, backend = _accelerator()
    if backend is None or not hasattr(backend, "memory_allocated") or not backend.is_available():
        return []
    if not backend.is_initialized():
        return []
    used = [index for index in range(backend.device_count()) if backend.memory_allocated(index)]
    return [f"torch.{kind}:{index}" for index in used or [backend.current_device()]]


def move_rng_states(states: dict[str, Any], used_at_save: list[str] | None) -> dict[str, Any]:
    """Rename the saved states to the devices in use now, since a restart may see its GPU under another index.

    The states of devices that were idle, and that this machine lacks, are dropped.
    """
    now = devices_in_use()
    saved = [name for name in states if now and name.startswith(now[0].partition(":")[0] + ":")]
    if used_at_save is None:  # format 1 does not say, but a CUDA RNG's state ends with a count of the numbers drawn
        used_at_save = [name for name in saved if states[name][-8:].any()] or saved
    if not saved or not used_at_save or not set(used_at_save) <= set(saved):
        return states
    # Restoring cuDNN's state on a GPU would put that GPU in use.
    idle = {name: states[name][:CUDA_BYTES] for name in saved if name.startswith("torch.cuda:") and name not in now}
    if len(used_at_save) != len(now):
        if not set(now) <= set(used_at_save):
            warn(f"the run used {', '.join(used_at_save)}, and now uses {', '.join(now)}; random numbers may differ.")
        return states | idle
    count = _accelerator()[1].device_count()
    present = {
        name: state
        for name, state in (states | idle).items()
        if name not in saved or int(name.partition(":")[2]) < count
    }
    return present | {new: states[old] for old, new in zip(used_at_save, now, strict=True)}


def seed_rngs(seeds: dict[str, int]) -> None:
    if "torch" in seeds:
        torch.default_generator.manual_seed(seeds["torch"])
    for device in xla.devices_in_use() if "torch.xla" in seeds else ():
        xla.set_state(device, [seeds["torch.xla"]] * 2)
    kind, backend = _accelerator()
    # Seed all devices alike: a process uses one, and its index may have changed.
    if on_devices := [seed for name, seed in sorted(seeds.items()) if name.startswith(f"torch.{kind}:")]:
        getattr(backend, "manual_seed_all", backend.manual_seed)(on_devices[0])


def _get_state(device: torch.device) -> Any:
    state = _as_numpy(_backend(device).get_rng_state(device))
    return np.concatenate([state, cudnn.get_state(device.index)]) if _backend(device) is torch.cuda else state


def _set_state(device: torch.device, state: Any) -> None:
    if _backend(device) is not torch.cuda:
        set_device_states([device], [torch.from_numpy(state)])
        return
    torch.cuda.init()  # or an earlier manual_seed would be replayed over this state
    cudnn.quiet_generator(device.index).set_state(torch.from_numpy(state[:CUDA_BYTES]))
    cudnn.set_state(device.index, state[CUDA_BYTES:])


def _as_numpy(state: torch.Tensor) -> Any:
    with without_dispatch_modes():  # a mode of the user's would see a detach
        return state.numpy()


def _backend(device: torch.device) -> Any:
    return xla.model() if device.type == "xla" else torch.get_device_module(device.type)


def _accelerator() -> tuple[str, Any]:
    device = torch.accelerator.current_accelerator()
    # torchax poses as one, and has its own adapter.
    return ("", None) if device is None or device.type == "jax" else (device.type, torch.get_device_module(device.type))


RNGS = GlobalRNGs(get_rng_states, set_rng_states, seed_rngs, devices_in_use, move_rng_states)
