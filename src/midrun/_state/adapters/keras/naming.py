"""Names for Keras's variables that follow from a model's structure alone.

Keras's own paths hold process-wide counters, so they change when a model is built again, and they may repeat.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
from keras.src.utils.naming import to_snake_case

from midrun._introspect.kinds import SCALARS
from midrun._introspect.walk import walk_tree
from midrun._io import names

Path = tuple[str, ...]

_BOOKKEEPING = {
    *("_layers", "_metrics", "_seed_generators", "_trainable_variables", "_non_trainable_variables", "_variables"),
    *("_modules", "_parameters", "_torch_params", "_inbound_nodes", "_outbound_nodes"),
}


def layers(layer: Any, path: Path = (), above: tuple[int, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """The layer and all below it. One that is shared comes under each of its names."""
    yield path, layer
    above = (*above, id(layer))
    children = {id(child): child for child in layer._layers if id(child) not in above}
    if not children:
        return
    in_graph = isinstance(layer, keras.Sequential | keras.Function)
    held = {} if in_graph else _attribute_paths(layer)
    # Keras's names for the others, with its counters started anew.
    taken, counts = {at[0] for key, at in held.items() if key in children}, Counter[str]()
    # A graph's order changes with that of its outputs, and the order in which its layers were made does not.
    ranked = sorted(children.values(), key=_suffix) if isinstance(layer, keras.Function) else children.values()
    for child in ranked:
        if id(child) not in held:
            base = to_snake_case(type(child).__name__)
            base = base if _is_automatic(child.name, base) else str(child.name)
            name = next(option for _ in itertools.count() if (option := numbered(base, counts)) not in taken)
            taken.add(name)
            held[id(child)] = (names.segment(name),)
    for key, child in children.items():
        yield from layers(child, path + held[key], above)


def weights(layer: Any) -> Iterator[tuple[Path, Any]]:
    """Every variable, seed state included; and torch modules whole, since Keras does not see their buffers."""
    for path, member in layers(layer):
        if isinstance(member, keras.layers.TorchModuleWrapper):
            yield (*path, "module"), member.module
        else:
            own = [*member._trainable_variables, *member._non_trainable_variables, *member._seed_generators]
            yield from ((path + name, variable) for name, variable in _own(member, own))
            direct = vars(member).get("_parameters", {}) | vars(member).get("_buffers", {})
            yield from (((*path, names.segment(name)), tensor) for name, tensor in direct.items() if tensor is not None)


def metric_variables(metrics: Iterable[Any]) -> Iterator[tuple[Path, Any]]:
    counts = Counter[str]()
    for metric in metrics:
        # `compile` wraps the user's.
        if type(metric).__name__ == "CompileMetrics":
            yield from metric_variables(metric.metrics)
            continue
        base = to_snake_case(type(metric).__name__)
        name = names.segment(numbered(base if _is_automatic(metric.name, base) else metric.name, counts))
        yield from (((name, *path), variable) for path, variable in metric_parts(metric))


def metric_parts(metric: Any) -> Iterator[tuple[Path, Any]]:
    yield from _own(metric, metric._variables)
    yield from metric_variables(metric._metrics)


def held_by(holder: Any) -> dict[str, Any]:
    """The Keras objects in its attributes, by their paths."""
    return {".".join(path): value for path, value in _attributes(holder)}


def optimizer_variables(optimizer: Any, known: Mapping[int, Path]) -> Iterator[tuple[Path, Any]]:
    """Each slot goes under the name of its weight, which `known` has by `identity`; else under its position."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        # A wrapper adds nothing to the names.
        yield from ((("loss_scale", *path), variable) for path, variable in _own(optimizer, optimizer._variables))
        optimizer = optimizer.inner_optimizer
    trained = trained_names(optimizer, known)
    slots = _slots(optimizer)
    for variable in optimizer._variables:
        if id(variable) in slots:
            position, name = slots[id(variable)]
            yield ("slots", *trained[position], names.segment(name)), variable
    yield from _own(optimizer, [variable for variable in optimizer._variables if id(variable) not in slots])
    for at, inner in optimizers(optimizer):
        yield from (((*at, *path), variable) for path, variable in optimizer_variables(inner, known))


def trained_names(optimizer: Any, known: Mapping[int, Path]) -> list[Path]:
    inner = getattr(optimizer, "inner_optimizer", optimizer)  # in Keras 3.10, `LossScaleOptimizer` lists none itself
    variables = enumerate(optimizer._trainable_variables or inner._trainable_variables)
    return [known.get(identity(variable), (f"at{position}",)) for position, variable in variables]


def identity(variable: Any) -> int:
    """A wrapped torch module shows its parameters, and not the variables around them."""
    return id(
        variable._value if isinstance(variable, keras.Variable) and keras.backend.backend() == "torch" else variable
    )


def optimizers(holder: Any) -> list[tuple[Path, Any]]:
    paths, found = _attribute_paths(holder), {id(value): value for _, value in _attributes(holder)}
    return [(paths[key], value) for key, value in found.items() if isinstance(value, keras.Optimizer)]


def numbered(base: str, counts: Counter[str]) -> str:
    counts[base] += 1
    return base if counts[base] == 1 else f"{base}_{counts[base] - 1}"


def _own(holder: Any, held: Iterable[Any]) -> Iterator[tuple[Path, Any]]:
    """A variable goes by its name if it was given one of its own; else by its attribute; else by its position."""
    unique = {id(item): item for item in held}
    if not unique:
        return
    uses, paths = Counter(item.name for item in unique.values()), _attribute_paths(holder)
    taken: set[Path] = {paths[id(child)][:1] for child in getattr(holder, "_layers", ()) if id(child) in paths}
    for position, (key, item) in enumerate(unique.items()):
        is_seed = isinstance(item, keras.random.SeedGenerator)
        named = not is_seed and uses[item.name] == 1 and not _is_automatic(item.name, "variable")
        options = [(names.segment(item.name),)] * named + [paths.get(key), (f"at{position}",)]
        path = next(option for option in options if option and option not in taken)
        taken.add(path)
        yield path, item.state if is_seed else item


def _slots(optimizer: Any) -> dict[int, tuple[int, str]]:
    """By the id of each slot: the position of its weight, and its own name."""
    trained, slots = optimizer._trainable_variables, {}
    positions, seen = defaultdict[str, list[int]](list), Counter[str]()
    for position, variable in enumerate(trained):
        positions[variable.path.replace("/", "_")].append(position)
    # Keras names a slot "<path>_<slot>". Weights with the same path get theirs in order.
    for variable in optimizer._variables:
        cuts = (match.start() for match in reversed(list(re.finditer("_", variable.name))))
        if (cut := next((cut for cut in cuts if variable.name[:cut] in positions), None)) is not None:
            candidates = positions[variable.name[:cut]]
            turn, index = divmod(seen[variable.name], len(candidates))
            seen[variable.name] += 1
            slots[id(variable)] = candidates[index], variable.name[cut + 1 :] + (f"_{turn}" if turn else "")
    # Others are in lists that run parallel to the weights, and may hold both kinds.
    ours = set(map(id, optimizer._variables))
    for attribute, value in sorted(vars(optimizer).items()):
        parallel = isinstance(value, list) and len(value) == len(trained) and attribute not in _BOOKKEEPING
        if parallel and any(id(item) in ours and id(item) not in slots for item in value):
            slots |= {id(item): (n, attribute.lstrip("_")) for n, item in enumerate(value) if id(item) in ours}
    return slots


def _suffix(layer: Any) -> int:
    return int(found[1]) if (found := re.search(r"_(\d+)$", layer.name)) else 0


def _is_automatic(name: str, base: str) -> bool:
    return re.fullmatch(rf"{re.escape(base)}(_\d+)?", name) is not None


def _attribute_paths(holder: Any) -> dict[int, Path]:
    """The first path to each object, with no leading underscores."""
    return {id(value): path for path, value in reversed(list(_attributes(holder)))}


def _attributes(holder: Any) -> Iterator[tuple[Path, Any]]:
    # On torch, layers are kept apart from the other attributes.
    attributes = vars(holder) | vars(holder).get("_modules", {})
    for name in sorted(attributes.keys() - _BOOKKEEPING):
        bare = name.lstrip("_")
        if type(attributes[name]) not in SCALARS:
            yield from _within(attributes[name], (names.segment(name if bare in attributes or not bare else bare),))


def _within(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    def inside(path: Path, obj: Any) -> Iterable[tuple[Path, Any]]:
        items = obj.items() if isinstance(obj, Mapping) else enumerate(obj) if isinstance(obj, list | tuple) else ()
        return [((*path, names.segment(str(key))), item) for key, item in items if type(item) not in SCALARS]

    kinds = keras.Layer | keras.Variable | keras.random.SeedGenerator | keras.Optimizer | keras.Metric
    return ((at, obj) for at, obj in walk_tree(path, value, inside) if isinstance(obj, kinds))
