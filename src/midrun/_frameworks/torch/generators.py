"""torch's random generators, on the CPU and on the accelerator."""

from typing import Any

import torch

from midrun._errors import warn
from midrun._tree.nodes import Controls, Generator, Mode, Node
from midrun._tree.walk import Walker


def generator_node(walker: Walker, obj: torch.Generator, name: str) -> Node:
    return Generator(obj, walker.inner(obj, obj.get_state(), name), _controls(obj), Mode.PURE)


def controls(obj: Any) -> Controls | None:
    return _controls(obj) if isinstance(obj, torch.Generator) else None


def _controls(generator: torch.Generator) -> Controls:
    return Controls(generator.get_state, generator.set_state, generator.manual_seed)


def get_generators() -> dict[str, Any]:
    states = {"torch": torch.get_rng_state().numpy()}
    kind, backend = _accelerator()
    # Asking a backend that is not in use for its state would start it.
    if backend is not None and getattr(backend, "is_initialized", backend.is_available)():
        for index in range(backend.device_count()):
            states[f"torch.{kind}:{index}"] = backend.get_rng_state(torch.device(kind, index)).numpy()
    return states


def set_generators(states: dict[str, Any]) -> None:
    if "torch" in states:
        torch.set_rng_state(torch.from_numpy(states["torch"]))
    kind, backend = _accelerator()
    absent = []
    for name, state in states.items():
        if not name.startswith("torch."):
            continue
        device, _, index = name.removeprefix("torch.").partition(":")
        if device != kind or not backend.is_available() or int(index) >= backend.device_count():
            absent.append(f"{device}:{index}")
            continue
        # On a backend that has not started, an earlier manual_seed would be replayed over this state.
        getattr(backend, "init", lambda: None)()
        backend.set_rng_state(torch.from_numpy(state), torch.device(kind, int(index)))
    if absent:
        warn(f"this machine lacks {', '.join(absent)}, whose generators were saved; random numbers may differ.")


def seed_generators(seeds: dict[str, int]) -> None:
    if "torch" in seeds:
        torch.default_generator.manual_seed(seeds["torch"])
    kind, backend = _accelerator()
    # A process uses one device, and which one may have changed.
    if on_devices := [seed for name, seed in sorted(seeds.items()) if name.startswith(f"torch.{kind}:")]:
        getattr(backend, "manual_seed_all", backend.manual_seed)(on_devices[0])


def _accelerator() -> tuple[str, Any]:
    device = torch.accelerator.current_accelerator()
    # torchax poses as one, and has its own adapter.
    return ("", None) if device is None or device.type == "jax" else (device.type, torch.get_device_module(device.type))
