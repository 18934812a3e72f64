"""Keras's layers, models, optimizers and metrics as nodes. `naming.py` says how their variables are named.

    model/weights/dense/kernel
    model/optimizer/iteration
    model/optimizer/slots/dense/kernel/momentum     optimizer state, under its weight's name
    model/optimizer/trains                          the names of the weights that the optimizer trains
    model/config                                    JSON, for `load_model`; a restore does not compare it

Variables are filled in place. A model must be built before it is saved or restored, but an optimizer need not be: a
restore builds it.
"""

import json
import re
import warnings
from collections.abc import Iterable
from typing import Any

import keras

from midrun._io import names, values
from midrun._io.tree import Branch, Value
from midrun._state import nodes
from midrun._state.adapters.keras import compat, file_layout, naming
from midrun._state.adapters.keras.naming import NamePath
from midrun._state.match import Matcher
from midrun._state.nodes import Build, Group, Mode, Node, PerRankLeaf, Plain
from midrun._state.walk import Unsupported, Walker

CONFIG, WEIGHTS = "config", "weights"
_TRAINS = "trains"  # the leaf that lists the weights that an optimizer trains
_COMPILED_STEPS = {"train_function", "test_function", "predict_function"}


def variable_node(walker: Walker, variable: Any, name: str) -> Node:
    backend = keras.backend.backend()
    if backend not in ("jax", "torch"):
        raise Unsupported(f"is on Keras's {backend} backend; set KERAS_BACKEND to jax or torch")
    if compat.value_of(variable) is None:
        raise Unsupported("has no value, as within fit on jax; put its whole model in the state, ahead of it")
    if backend == "jax":
        from midrun._state.adapters.jax.wrapped import WrappedArray

        return WrappedArray(variable, compat.VALUE)
    import torch

    # RNG state is stored as uint32, as on jax, so that a checkpoint loads on either backend.
    is_seed = variable.name == "seed_generator_state"
    return walker.node(
        compat.value_of(variable).detach().view(torch.uint32) if is_seed else compat.value_of(variable), name
    )


def layer_node(walker: Walker, layer: Any, name: str, *, with_optimizers: bool = True) -> Node:
    members = list(naming.layers(layer))
    unbuilt = ["/".join(path) or member.name for path, member in members if _is_unbuilt(member)]
    if unbuilt:
        raise Unsupported(f"has layers that are not built: {', '.join(unbuilt)}; call the model on a batch first")
    for path, member in members:
        if hasattr(type(member), "save_assets"):
            raise Unsupported(
                f"has the layer {'/'.join(path)}, whose vocabulary is no variable; keep it in the data pipeline"
            )
    if isinstance(layer, keras.Model) and keras.backend.backend() == "jax":
        compat.sync_from_fit(layer)
    weights = dict(naming.weights(layer))
    children: dict[str, Node] = {WEIGHTS: _tree(walker, weights.items(), names.join(name, WEIGHTS))}
    found = [(at + path, each) for at, member in members for path, each in naming.optimizers(member) if with_optimizers]
    for path, optimizer in {id(each): (path, each) for path, each in reversed(found)}.values():
        node = children[".".join(path)] = _KerasOptimizerNode(optimizer, walker)
        compiled = optimizer is getattr(layer, "optimizer", None)
        node.expand(names.join(name, ".".join(path)), weights, layer.trainable_variables if compiled else None)
    return _LayerNode(layer, children, weights)


def optimizer_node(walker: Walker, optimizer: Any, name: str) -> Node:
    """For an optimizer outside any model. Its weights are named once the whole state has been walked."""

    def expand(root: Node) -> None:
        weights: dict[NamePath, Any] = {}
        for at, group in nodes.groups(root):
            prefix = tuple(filter(None, at.split("/")))
            if isinstance(group, _LayerNode):
                weights |= {(*prefix, WEIGHTS, *path): weight for path, weight in group.weights.items()}
            bare = (item for item in group.children.items() if isinstance(item[1], nodes.Stateful))
            weights |= {
                (*prefix, segment): child.obj for segment, child in bare if isinstance(child.obj, keras.Variable)
            }
        node.expand(name, weights, None)

    node = _KerasOptimizerNode(optimizer, walker)
    walker.defer(name, expand)
    return node


def metric_node(walker: Walker, metric: Any, name: str) -> Node:
    return Group(metric, "record", _tree(walker, naming.metric_parts(metric), name).children, lambda *_: metric)


def finalize(layer: Any) -> None:
    """Call it once the variables are restored."""
    for _, member in naming.layers(layer):
        # A layer such as Normalization derives constants from its variables. Derive them again, and drop the compiled
        # steps, which have the old ones built in.
        if hasattr(member, "finalize_state"):
            member.finalize_state()
            vars(layer).update(dict.fromkeys(vars(layer).keys() & _COMPILED_STEPS))


def _is_unbuilt(layer: Any) -> bool:
    # A layer with no `build` method has made its variables already, if it has any.
    return not layer.built and (not compat.is_default(layer.build) or isinstance(layer, keras.Sequential))


class _LayerNode(Group):
    __slots__ = ("notes", "weights")

    is_watched = adapts = True

    def __init__(self, layer: Any, children: dict[str, Node], weights: dict[NamePath, Any]) -> None:
        super().__init__(layer, "record", children, _filled_in_place, mode=Mode.LIVE)
        self.weights, self.notes = weights, None

    def on_save(self, step: int | None) -> None:
        if isinstance(self.obj, keras.Model):
            text = _config(self.obj)
            self.children[CONFIG] = Plain(text, values.encode(text))
            variables = {(WEIGHTS, *path): weight for path, weight in self.weights.items()}
            for segment, child in self.children.items():
                if isinstance(child, _KerasOptimizerNode):
                    variables |= {(segment, *path): variable for path, variable in child.variables.items()}
            self.notes = file_layout.note(self.obj, variables)

    def on_world_size_change(self, leaf: PerRankLeaf) -> str | None:
        weight = self.weights.get(tuple(leaf.below[1:]))
        if leaf.below == [CONFIG]:
            return ""
        return None if getattr(weight, "trainable", True) else "taken from process 0"

    def restore(self, matcher: Matcher, saved: Branch, name: str, mode: Mode) -> Build:
        for segment in saved.items.keys() - self.children.keys() - {CONFIG}:
            advice = "Compile the model first. For its weights alone, use midrun.keras.load_model(path, model=model)."
            matcher.report.hint(names.join(name, segment), advice)
        build = matcher.by_name(self, _without(saved, CONFIG), name, mode)

        def finish() -> Any:
            build()
            with matcher.report.calling(name):
                finalize(self.obj)
            return self.obj

        return finish


class _KerasOptimizerNode(Group):
    __slots__ = ("_build_on", "_trainable", "_walker", "_weight_names", "variables")

    adapts = True

    def __init__(self, optimizer: Any, walker: Walker) -> None:
        super().__init__(optimizer, "record", {}, lambda *_: optimizer, mode=Mode.LIVE)
        self._walker = walker

    def expand(self, name: str, weights: dict[NamePath, Any], build_on: list[Any] | None) -> None:
        """Make the children. If a restore finds the optimizer unbuilt, it builds it on the weights `build_on`."""
        self._weight_names, self._build_on = dict[int, NamePath](), build_on
        self._trainable = dict[str, Any]()
        for path, weight in weights.items():
            parts = _parameters(weight) if hasattr(weight, "named_parameters") else [((), weight)]
            for below, variable in parts:
                self._weight_names.setdefault(naming.identity(variable), path + below)
                if isinstance(variable, keras.Variable):
                    self._trainable["/".join(path)] = variable
        self._walk(name)

    def _walk(self, name: str) -> None:
        listed = list(naming.optimizer_variables(self.obj, self._weight_names))
        self.children, self.variables = _tree(self._walker, listed, name).children, dict(listed)

    def on_save(self, step: int | None) -> None:
        trains = ["/".join(path) for path in naming.trained_names(self.obj, self._weight_names)]
        self.children[_TRAINS] = Plain(trains, values.encode(trains))

    def restore(self, matcher: Matcher, saved: Branch, name: str, mode: Mode) -> Build:
        listed = saved.items.get(_TRAINS)
        trains = matcher.source.decode(listed.value) if type(listed) is Value else []
        if trains and not self.obj.built:
            if not matcher.report.clean:
                return lambda: None
            if self._build_on is None and not self._trainable.keys() >= set(trains):
                advice = "Put its model in the state, or call optimizer.build(model.trainable_variables)."
                matcher.report.add(name, "is not built, and the state lacks the weights that it trains", advice)
                return lambda: None
            self.obj.build(self._build_on or [self._trainable[each] for each in trains])
            self._walk(name)
        return matcher.by_name(self, _without(saved, _TRAINS), name, mode)


def _parameters(module: Any) -> list[tuple[NamePath, Any]]:
    return [((names.segment(name),), parameter) for name, parameter in module.named_parameters()]


def _tree(walker: Walker, items: Iterable[tuple[NamePath, Any]], name: str) -> Group:
    """Nest the items by the segments of their names."""
    root = Group(None, "dict", {}, _filled_in_place, mode=Mode.PURE)
    for path, item in items:
        group: Any = root
        for segment in path[:-1]:
            group = group.children.setdefault(segment, Group(None, "dict", {}, _filled_in_place))
            if not isinstance(group, Group):
                break
        if not isinstance(group, Group) or path[-1] in group.children:
            raise Unsupported(f"has two parts that are both named {'/'.join(path)}; rename one")
        full = names.join(name, "/".join(path))
        group.children[path[-1]] = (
            variable_node(walker, item, full) if isinstance(item, keras.Variable) else walker.node(item, full)
        )
    return root


def _config(model: Any) -> str | None:
    """The model's config as JSON. None if it has none, or if it would hold a pickle or bytecode."""
    if any(isinstance(layer, keras.layers.TorchModuleWrapper) for layer in compat.all_layers(model)):
        return None
    try:
        with warnings.catch_warnings(action="ignore"), compat.ObjectSharingScope():
            text = json.dumps(keras.saving.serialize_keras_object(model))
    except Exception:  # any user's `get_config`
        return None
    if '"class_name": "__lambda__"' in text:
        return None
    # These ids are memory addresses, which would differ between processes. Number them from 1.
    numbers: dict[str, int] = {}
    return re.sub(
        r'(?<="shared_object_id": )\d+', lambda found: str(numbers.setdefault(found[0], len(numbers) + 1)), text
    )


def _without(saved: Branch, segment: str) -> Branch:
    return Branch(saved.kind, {key: item for key, item in saved.items.items() if key != segment}, saved.keys)


def _filled_in_place(children: dict[str, Any], in_place: bool) -> None:
    """The `rebuild` of a group whose variables are filled in place, so that there is nothing to do."""
