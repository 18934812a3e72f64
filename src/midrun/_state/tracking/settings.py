"""Noticing settings, such as a learning rate, that were edited in the script between two starts of a run.

A resume would silently overwrite the edit with the saved value. Comparing the two does not reveal an edit, since a
scheduler changes the saved value anyway. So a checkpoint also holds the *initial* settings, as the script built them
when the run began, and a resume compares the script's with those. It then warns, or with `new_settings=True` puts the
script's values into what is loaded.

Settings are recognized by their names and their owners' types, and only numbers count.
"""

import re
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import structs

from midrun._array import dtypes
from midrun._errors import table
from midrun._introspect.kinds import is_a
from midrun._io import names, read, tree, values
from midrun._io.plan_read import LazyArray
from midrun._io.source import Source, add_lazy
from midrun._io.tree import Branch, Saved, Value
from midrun._state import nodes
from midrun._state.nodes import Array, Invariant, Node, Plain

# The names of settings. Every number in a scheduler or a config object is one too.
_NAMES = re.compile(
    r"(.*/)?(param_groups/\d+/(?!params$).*|hyperparams/.*|lr|learning_rate|weight_decay|(total|max|warmup)_steps)"
)
_PROGRESS = re.compile(r"(.*/)?(last_epoch|_step_count)")
_DERIVED = re.compile(r"(.*/)?_last_lr")
# If a checkpoint has no record of the initial settings, only these can be compared, since training never changes them.
_CONSTANT = re.compile(r".*/(initial_lr|T_max|T_0|total_steps|total_iters|step_size|gamma|base_lrs)")
_OPTIONS = re.compile(
    r".*param_groups/\d+/(weight_decay|decoupled_weight_decay|eps|dampening|nesterov|amsgrad|maximize|alpha|rho)"
)
_CYCLED = re.compile(r".*param_groups/\d+/(betas|momentum)")  # by some schedulers

Settings = dict[str, Any]


def collect(root: Node) -> Settings:
    """The settings in a state, by name."""
    found, prefixes, counter_prefix = dict[str, Any](), list[str](), ""
    for name, node in nodes.every(root):
        if type(node.obj) is Counter and name.startswith(
            tuple(prefixes)
        ):  # MultiStepLR's milestones, which are the keys
            found[name], counter_prefix = dict(node.obj), names.join(name, "")
        elif isinstance(node, Plain | Array) and not (counter_prefix and name.startswith(counter_prefix)):
            if (_NAMES.fullmatch(name) or name.startswith(tuple(prefixes))) and not _DERIVED.fullmatch(name):
                if isinstance(node, Plain) and not isinstance(node, Invariant) and _is_numeric(node.obj):
                    found[name] = values.decode(node.encoded)
                elif isinstance(node, Array) and (number := _number(node)) is not None:
                    found[name] = number
        elif _is_scheduler(node.obj) or isinstance(node.obj, Namespace) or is_a(node.obj, "omegaconf", "Container"):
            prefixes.append(names.join(name, ""))
    return found


def _is_scheduler(obj: Any) -> bool:
    return any("schedule" in base.__name__.lower() for base in type(obj).__mro__) and not hasattr(obj, "param_groups")


def _is_numeric(value: Any) -> bool:
    """Strings are left out: they are mostly names and paths, which differ from start to start."""
    return isinstance(value, int | float) or (
        isinstance(value, list | tuple) and not any(isinstance(each, str) for each in value)
    )


def _number(node: Array) -> Any:
    """The value of a scalar array, or None for any other array."""
    if (
        node.shape
        or node.abstract
        or node.replication == "sharded"
        or dtypes.category(node.dtype) not in ("int", "float")
    ):
        return None
    out = np.empty((), dtypes.to_numpy(node.dtype))
    node.sources()[0].export(node.dtype, (), 0, out.reshape(1).view(np.uint8).data)
    return out.item()


def reconcile(
    source: Source, script: Settings, initial: Settings | None, *, script_wins: bool
) -> tuple[Source, Settings, str]:
    """Compare the script's settings with those that the run began with.

    Returns the source to load, the settings to record as the initial ones from now on, and a warning for the user,
    which may be empty. If `script_wins`, that source has the script's new values in place of the saved ones.
    """
    if initial is None:
        is_scheduled = any(_PROGRESS.fullmatch(name) for name in script)
        known = [name for name in script if _CONSTANT.fullmatch(name) or (name.endswith("/lr") and not is_scheduled)]
        if source.is_foreign:
            is_cycled = any(name.endswith("/max_momentum") for name in script)
            known += [
                name for name in script if _OPTIONS.fullmatch(name) or (_CYCLED.fullmatch(name) and not is_cycled)
            ]
        initial = {name: value for name in known if (value := _saved_value(source, name)) is not None}
    changed = [name for name in script if name in initial and _differ(script[name], initial[name])]
    # If a scheduler's step count differs, the script's objects are not fresh, as when a notebook's cell is run again.
    # Their values then say nothing about the script.
    if any(_PROGRESS.fullmatch(name) for name in changed):
        return source, script | initial, ""
    rows, effective = [], script | initial
    for name in changed:
        saved = _saved_value(source, name)
        if saved is None or repr(saved) == repr(script[name]):
            effective[name] = script[name]
        elif not (name.endswith("/lr") and _initial_lr_name(name) in script):
            rows += [
                (at, f"{new!r} in the script, {old!r} in the run")
                for at, old, new in _differences(name, initial[name], script[name])
            ]
            if script_wins:
                source = _with_value(source, name, _merged(initial[name], script[name], saved))
                effective[name] = script[name]
                if name.endswith("/initial_lr") and initial[name]:  # scale the present rate, so the schedule goes on
                    rate = name.removesuffix("initial_lr") + "lr"
                    source = _with_value(source, rate, _saved_value(source, rate) * (script[name] / initial[name]))
    if script_wins or not rows:
        return source, effective, ""
    return (
        source,
        effective,
        (
            "the script's settings differ from those that this run began with, and the run's are kept:\n"
            f"{table(rows, most=8)}\nTo go on with the script's, pass Checkpointer(..., new_settings=True)."
        ),
    )


def _differ(a: Any, b: Any) -> bool:
    return bool(a != b) and repr(a) != repr(b)  # 0 and 0.0 are one setting, and so are two NaN


def _initial_lr_name(rate: str) -> str:
    return rate.removesuffix("lr") + "initial_lr"


def _common_keys(old: Any, new: Any) -> list[Any] | None:
    """The keys or indexes of two containers, if they have the same ones. Otherwise None."""
    if type(old) is type(new) is dict and old.keys() == new.keys():
        return list(old)
    return (
        list(range(len(old)))
        if isinstance(old, list | tuple) and type(old) is type(new) and len(old) == len(new)
        else None
    )


def _differences(name: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    keys = _common_keys(old, new)
    if keys is None and repr(old) != repr(new):
        yield name, old, new
    for key in keys or ():
        yield from _differences(f"{name}/{key}", old[key], new[key])


def _merged(old: Any, new: Any, saved: Any) -> Any:
    """`saved`, with the items replaced that differ between `old` and `new`.

    It goes item by item because a chained scheduler keeps its settings and its progress in one list.
    """
    keys = _common_keys(old, new)
    if keys is None or _common_keys(old, saved) is None:
        return saved if repr(old) == repr(new) else new
    parts = [_merged(old[key], new[key], saved[key]) for key in keys]
    return dict(zip(keys, parts, strict=True)) if type(old) is dict else type(old)(parts)


def _saved_value(source: Source, name: str) -> Any:
    leaf = tree.find(source.tree, name)
    if type(leaf) is int:
        return None if source.info(leaf).shape else read.read_array(source, name, leaf).item()
    if type(leaf) is Branch and leaf.kind == "counter":
        return {leaf.key(segment): _saved_value(source, names.join(name, segment)) for segment in leaf.items}
    return source.decode(leaf.value) if type(leaf) is Value else None


def _with_value(source: Source, name: str, value: Any) -> Source:
    """The source with another value for one leaf."""
    leaf, lazy = tree.descend(source.tree, name), dict(source.lazy)
    node: Saved = Value(values.encode(value))
    if type(leaf) is int:
        info = source.info(leaf)
        array = np.array(value, dtypes.to_numpy(info.dtype))
        node = add_lazy(lazy, LazyArray(structs.replace(info, layout=0), lambda _: array))
    elif type(leaf) is Branch and (counts := tree.as_branch(node)):
        node = structs.replace(counts, kind=leaf.kind)
    return source.replace(tree=tree.put(source.tree, name, node), lazy=lazy)
