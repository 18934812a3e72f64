"""Names for Keras's variables that follow from a model's structure alone.

Keras's own paths contain process-wide counters (`dense_17`), so they change when a model is built again, and they may
repeat. Here a layer is named after the attribute that holds it. In a `Sequential` or functional model it keeps a name
that the user gave, and automatic names are counted from zero within that model. These names are part of the format.

Where this falls short: a layer that the user names `dense_3` is taken for an automatically named one, and a variable
with neither a name nor an attribute can only be named by its position, as `at0`.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras

from midrun._introspect.kinds import SCALARS
from midrun._introspect.walk import walk_tree
from midrun._io import names
from midrun._state.adapters.keras import compat

NamePath = tuple[str, ...]  # the segments of a saved name


def layers(layer: Any, path: NamePath = (), ancestors: tuple[int, ...] = ()) -> Iterator[tuple[NamePath, Any]]:
    """Yield the layer and all below it, with their names. A shared layer is yielded under each of its names."""
    yield path, layer
    ancestors = (*ancestors, id(layer))
    children = {id(child): child for child in compat.sublayers(layer) if id(child) not in ancestors}
    if not children:
        return
    in_graph = isinstance(layer, keras.Sequential | keras.Function)
    paths_by_id = {} if in_graph else _attribute_paths(layer)
    # A child that is in no attribute gets Keras's name for it, with the counters restarted within this layer.
    taken, counts = {at[0] for key, at in paths_by_id.items() if key in children}, Counter[str]()
    # Number a functional model's layers in the order of their creation, since the graph's order depends on the outputs.
    ranked = sorted(children.values(), key=_creation_number) if isinstance(layer, keras.Function) else children.values()
    for child in ranked:
        if id(child) not in paths_by_id:
            base = compat.to_snake_case(type(child).__name__)
            base = base if _is_automatic(child.name, base) else str(child.name)
            name = next(option for _ in itertools.count() if (option := numbered(base, counts)) not in taken)
            taken.add(name)
            paths_by_id[id(child)] = (names.segment(name),)
    for key, child in children.items():
        yield from layers(child, path + paths_by_id[key], ancestors)


def weights(layer: Any) -> Iterator[tuple[NamePath, Any]]:
    """Yield every variable, RNG state included. A wrapped torch module comes whole, since Keras misses its buffers."""
    for path, member in layers(layer):
        if isinstance(member, keras.layers.TorchModuleWrapper):
            yield (*path, "module"), member.module
        else:
            own = compat.layer_variables(member)
            yield from ((path + name, variable) for name, variable in _name_variables(member, own))
            direct = compat.torch_tensors(member)
            yield from (((*path, names.segment(name)), tensor) for name, tensor in direct.items() if tensor is not None)


def metric_variables(metrics: Iterable[Any]) -> Iterator[tuple[NamePath, Any]]:
    """Yield the variables of these metrics, each below its metric's name."""
    counts = Counter[str]()
    for metric in metrics:
        # `compile` wraps the user's metrics in this one, which adds nothing to their names.
        if type(metric).__name__ == "CompileMetrics":
            yield from metric_variables(metric.metrics)
            continue
        base = compat.to_snake_case(type(metric).__name__)
        name = names.segment(numbered(base if _is_automatic(metric.name, base) else metric.name, counts))
        yield from (((name, *path), variable) for path, variable in metric_parts(metric))


def metric_parts(metric: Any) -> Iterator[tuple[NamePath, Any]]:
    """Yield the variables of one metric, and of those that it holds."""
    yield from _name_variables(metric, compat.own_variables(metric))
    yield from metric_variables(compat.submetrics(metric))


def held_by(holder: Any) -> dict[str, Any]:
    """The Keras objects in an object's attributes, by dotted path."""
    return {".".join(path): value for path, value in _keras_attributes(holder)}


def optimizer_variables(optimizer: Any, known: Mapping[int, NamePath]) -> Iterator[tuple[NamePath, Any]]:
    """Yield an optimizer's variables, and those of any optimizer within it.

    State that belongs to one weight, such as its momentum, is named `slots/<weight's name>/<name>`. `known` has the
    weights' names by `identity`. A weight that it lacks is named by its position.
    """
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        # A wrapper adds nothing to the names.
        yield from (
            (("loss_scale", *path), variable)
            for path, variable in _name_variables(optimizer, compat.own_variables(optimizer))
        )
        optimizer = optimizer.inner_optimizer
    trained = trained_names(optimizer, known)
    per_weight = _per_weight_state(optimizer)
    for variable in compat.own_variables(optimizer):
        if id(variable) in per_weight:
            position, name = per_weight[id(variable)]
            yield ("slots", *trained[position], names.segment(name)), variable
    yield from _name_variables(
        optimizer, [variable for variable in compat.own_variables(optimizer) if id(variable) not in per_weight]
    )
    for at, inner in optimizers(optimizer):
        yield from (((*at, *path), variable) for path, variable in optimizer_variables(inner, known))


def trained_names(optimizer: Any, known: Mapping[int, NamePath]) -> list[NamePath]:
    """The names of the weights that the optimizer was built on, in its order."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)  # Keras 3.10's `LossScaleOptimizer` lists no weights
    variables = enumerate(compat.trained_variables(optimizer) or compat.trained_variables(inner))
    return [known.get(identity(variable), (f"at{position}",)) for position, variable in variables]


def identity(variable: Any) -> int:
    """An id that a variable has in common with the torch parameter inside it, which is what a torch module shows."""
    return id(
        compat.value_of(variable)
        if isinstance(variable, keras.Variable) and keras.backend.backend() == "torch"
        else variable
    )


def optimizers(holder: Any) -> list[tuple[NamePath, Any]]:
    """The optimizers in an object's attributes, with their names."""
    paths, found = _attribute_paths(holder), {id(value): value for _, value in _keras_attributes(holder)}
    return [(paths[key], value) for key, value in found.items() if isinstance(value, keras.Optimizer)]


def numbered(base: str, counts: Counter[str]) -> str:
    """Return `base`, then `base_1`, `base_2` and so on, as `counts` records the calls."""
    counts[base] += 1
    return base if counts[base] == 1 else f"{base}_{counts[base] - 1}"


def _name_variables(holder: Any, variables: Iterable[Any]) -> Iterator[tuple[NamePath, Any]]:
    """Name each variable by its own name, if the user gave a unique one; else by attribute; else by position."""
    unique = {id(item): item for item in variables}
    if not unique:
        return
    uses, paths = Counter(item.name for item in unique.values()), _attribute_paths(holder)
    taken: set[NamePath] = {paths[id(child)][:1] for child in compat.sublayers(holder) if id(child) in paths}
    for position, (key, item) in enumerate(unique.items()):
        is_seed = isinstance(item, keras.random.SeedGenerator)
        named = not is_seed and uses[item.name] == 1 and not _is_automatic(item.name, "variable")
        options = [(names.segment(item.name),)] * named + [paths.get(key), (f"at{position}",)]
        path = next(option for option in options if option and option not in taken)
        taken.add(path)
        yield path, item.state if is_seed else item


def _per_weight_state(optimizer: Any) -> dict[int, tuple[int, str]]:
    """By the id of each variable that belongs to a weight: that weight's position, and its own name."""
    trained, per_weight = compat.trained_variables(optimizer), {}
    positions, seen = defaultdict[str, list[int]](list), Counter[str]()
    for position, variable in enumerate(trained):
        positions[variable.path.replace("/", "_")].append(position)
    # Keras names such a variable "<weight's path>_<name>". Those of weights with one path are in the same order.
    for variable in compat.own_variables(optimizer):
        cuts = (match.start() for match in reversed(list(re.finditer("_", variable.name))))
        if (cut := next((cut for cut in cuts if variable.name[:cut] in positions), None)) is not None:
            candidates = positions[variable.name[:cut]]
            turn, index = divmod(seen[variable.name], len(candidates))
            seen[variable.name] += 1
            per_weight[id(variable)] = candidates[index], variable.name[cut + 1 :] + (f"_{turn}" if turn else "")
    # Variables with other names are found in lists that run parallel to the weights. Such a list may mix both sorts,
    # and then all of its variables are named after the list.
    ours = set(map(id, compat.own_variables(optimizer)))
    for attribute, value in sorted(vars(optimizer).items()):
        parallel = isinstance(value, list) and len(value) == len(trained) and attribute not in compat.BOOKKEEPING
        if parallel and any(id(item) in ours and id(item) not in per_weight for item in value):
            per_weight |= {id(item): (n, attribute.lstrip("_")) for n, item in enumerate(value) if id(item) in ours}
    return per_weight


def _creation_number(layer: Any) -> int:
    return int(found[1]) if (found := re.search(r"_(\d+)$", layer.name)) else 0


def _is_automatic(name: str, base: str) -> bool:
    """Whether the name looks like one that Keras generates: `base`, perhaps with a number."""
    return re.fullmatch(rf"{re.escape(base)}(_\d+)?", name) is not None


def _attribute_paths(holder: Any) -> dict[int, NamePath]:
    """The first path to each object, with no leading underscores."""
    return {id(value): path for path, value in reversed(list(_keras_attributes(holder)))}


def _keras_attributes(holder: Any) -> Iterator[tuple[NamePath, Any]]:
    """Yield the Keras objects in the attributes, also within lists and dicts, sorted by attribute."""
    attributes = compat.attributes(holder)
    for name in sorted(attributes.keys() - compat.BOOKKEEPING):
        bare = name.lstrip("_")
        if type(attributes[name]) not in SCALARS:
            yield from _keras_objects_in(
                attributes[name], (names.segment(name if bare in attributes or not bare else bare),)
            )


def _keras_objects_in(value: Any, path: NamePath) -> Iterator[tuple[NamePath, Any]]:
    def inside(path: NamePath, obj: Any) -> Iterable[tuple[NamePath, Any]]:
        items = obj.items() if isinstance(obj, Mapping) else enumerate(obj) if isinstance(obj, list | tuple) else ()
        return [((*path, names.segment(str(key))), item) for key, item in items if type(item) not in SCALARS]

    kinds = keras.Layer | keras.Variable | keras.random.SeedGenerator | keras.Optimizer | keras.Metric
    return ((at, obj) for at, obj in walk_tree(path, value, inside) if isinstance(obj, kinds))
