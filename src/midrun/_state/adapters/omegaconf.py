"""OmegaConf's configs, as Hydra makes them. Interpolations are saved as they are written."""

from typing import Any

from omegaconf import Container, DictConfig, OmegaConf, flag_override

from midrun._state.adapters.adapter import Adapter
from midrun._state.nodes import Mode, Node, Stateful
from midrun._state.walk import Handler, Walker


def rule(obj: Any) -> Handler | None:
    return _config if isinstance(obj, Container) else None


def _config(walker: Walker, config: Any, name: str) -> Node:
    inner = walker.inner(config, OmegaConf.to_container(config), name)
    return Stateful(config, inner, lambda state: _fill(config, state), Mode.OPAQUE, of="omegaconf")


def _fill(config: Any, state: Any) -> None:
    """In place, so that it keeps its schema, its flags and its parent."""
    with flag_override(config, ["readonly", "struct"], [False, False]):
        if not isinstance(config, DictConfig):
            config[:] = state
            return
        present: Any = OmegaConf.to_container(config)
        for key in present.keys() - state.keys():
            del config[key]
        for key, value in state.items():
            if isinstance(value, dict) and isinstance(present.get(key), dict):
                _fill(config[key], value)
            elif key not in present or repr(present[key]) != repr(value):
                config[key] = value


ADAPTER = Adapter(rule=rule, families={"omegaconf": lambda *_: OmegaConf.create})
