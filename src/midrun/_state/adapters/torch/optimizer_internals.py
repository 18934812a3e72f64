"""How torch's optimizers, and those that are built on them, keep and load their groups and state."""

import itertools
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from midrun._introspect.walk import members
from midrun._io import names
from midrun._state.adapters.torch import compat


def is_standard(optimizer: Optimizer, state: Any) -> bool:
    """Whether `state`, the optimizer's `state_dict`, is laid out like torch's."""
    try:
        sizes = [len(group["params"]) for group in state["param_groups"]]
        return isinstance(state["state"], dict) and sizes == [len(g["params"]) for g in optimizer.param_groups]
    except (TypeError, LookupError, AttributeError):
        return False


def inner_optimizers(optimizer: Optimizer, outer: tuple[Optimizer, ...]) -> Iterator[tuple[str, Optimizer]]:
    """The optimizers in its attributes that have a state of their own, by name."""
    for attribute, value in vars(optimizer).items():
        is_listed = type(value) in (list, tuple, dict) and attribute not in ("param_groups", "state", "defaults")
        for key, each in members(value).items() if is_listed else [(None, value)]:
            if isinstance(each, Optimizer) and all(each.state is not other.state for other in (optimizer, *outer)):
                yield (
                    names.segment(
                        attribute if key is None else f"{attribute}.{key if type(key) in (int, str) else ''}"
                    ),
                    each,
                )


@contextmanager
def keeping_groups_shared(optimizer: Optimizer) -> Iterator[None]:
    """Around `load_state_dict`: keep the objects of the groups and the state, which a wrapped optimizer shares.

    `load_state_dict` makes new ones. Their contents are moved into the old ones, and those are put back.
    """
    inner = [each for each in vars(optimizer).values() if isinstance(each, Optimizer)]
    before = [(each, each.param_groups, list(each.param_groups), each.state) for each in (optimizer, *inner)]
    yield
    for each, listed, groups, state in before if inner else ():
        if len(each.param_groups) != len(groups):
            continue
        for old, new in zip(groups, each.param_groups, strict=True):
            if new is not old:
                old.update(new)
        listed[:] = groups
        if "param_groups" in vars(each):
            each.param_groups = listed
        if "state" in vars(each) and each.state is not state:
            state.clear()
            state.update(each.state)
            each.state = state


def has_own_loading(optimizer: Optimizer) -> bool:
    """Whether its `load_state_dict` does more than torch's, and so must be called."""
    kind = type(optimizer)
    return bool(
        kind.load_state_dict is not Optimizer.load_state_dict
        or not kind.__setstate__.__module__.startswith("torch.optim.")
        or compat.optimizer_has_load_hooks(optimizer)
    )


def undo_casts(installed: Any, reported: Any, loaded: Any, dtype: torch.dtype) -> None:
    """Put back the values of one parameter's state that `load_state_dict` has cast to `dtype`, or mangled.

    `installed` is the state that the optimizer now has, and `reported` is that in its `state_dict`. An optimizer that
    converts its state on purpose, as Transformer Engine's do, reports it in the dtype that was `loaded`, and is left
    alone.
    """
    if isinstance(installed, dict) and isinstance(loaded, dict):
        for key, value in loaded.items():
            now = installed.get(key)
            cast = torch.is_tensor(now) and torch.is_tensor(value) and now.dtype == dtype != value.dtype
            as_loaded = cast and isinstance(reported, dict) and getattr(reported.get(key), "dtype", None) == value.dtype
            if (cast and not as_loaded) or (isinstance(value, str) and key in installed):
                installed[key] = value


def add_parameters(optimizer: Optimizer, new: list[tuple[int, str, torch.Tensor]], new_groups: list[int]) -> None:
    """Add parameters, each given as (group, name, tensor), but for any that a wrapping optimizer has added already."""
    present = {id(value) for group in optimizer.param_groups for value in group["params"]}
    is_named = "param_names" in optimizer.param_groups[0]
    for index, joining in itertools.groupby(
        (each for each in new if id(each[2]) not in present), operator.itemgetter(0)
    ):
        named = [(name, value) for _, name, value in joining]
        if index in new_groups:
            optimizer.add_param_group({"params": named if is_named else [value for _, value in named]})
        else:
            optimizer.param_groups[index]["params"] += [value for _, value in named]
            optimizer.param_groups[index].get("param_names", []).extend(name for name, _ in named)
