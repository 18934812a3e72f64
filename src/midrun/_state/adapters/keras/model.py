"""Layers, models and optimizers as nodes.

model/weights/dense/kernel
model/optimizer/iteration
model/optimizer/slots/dense/kernel/momentum
model/config
"""

import json
import re
import warnings
from collections.abc import Iterable
from typing import Any

import keras
from keras.src.saving.serialization_lib import ObjectSharingScope
from keras.src.utils.python_utils import is_default

from midrun._introspect.private import private
from midrun._io import names, values
from midrun._io.tree import Branch, Value
from midrun._state import nodes
from midrun._state.adapters.keras import naming
from midrun._state.adapters.keras.naming import Path
from midrun._state.match import Matcher
from midrun._state.nodes import Build, Group, Mode, Node, PerRankLeaf, Plain
from midrun._state.walk import Unsupported, Walker

CONFIG, WEIGHTS = "config", "weights"
_TRAINS = "trains"
_COMPILED = {"train_function", "test_function", "predict_function"}


def variable_node(walker: Walker, variable: Any, name: str) -> Node:
    backend = keras.backend.backend()
    if backend not in ("jax", "torch"):
        raise Unsupported(f"is on Keras's {backend} backend; set KERAS_BACKEND to jax or torch")
    if variable._value is None:
        raise Unsupported("has no value, as within fit on jax; put its whole model in the state, ahead of it")
    if backend == "jax":
        from midrun._state.adapters.jax.wrapped import WrappedArray

        return WrappedArray(variable, "_value")
    import torch

    # Seed state is stored as on jax, so that the backend can change.
    is_seed = variable.name == "seed_generator_state"
    return walker.node(variable._value.detach().view(torch.uint32) if is_seed else variable._value, name)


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
        # Within `fit` the variables are empty until this is called.
        private("keras", layer, "state_sync", "jax_state_sync")()
    weights = dict(naming.weights(layer))
    children: dict[str, Node] = {WEIGHTS: _tree(walker, weights.items(), names.join(name, WEIGHTS))}
    found = [(at + path, each) for at, member in members for path, each in naming.optimizers(member) if with_optimizers]
    for path, optimizer in {id(each): (path, each) for path, each in reversed(found)}.values():
        node = children[".".join(path)] = _OptimizerNode(optimizer, walker)
        compiled = optimizer is getattr(layer, "optimizer", None)
        node.expand(names.join(name, ".".join(path)), weights, layer.trainable_variables if compiled else None)
    return _LayerNode(layer, children, weights)


def optimizer_node(walker: Walker, optimizer: Any, name: str) -> Node:
    def expand(root: Node) -> None:
        weights: dict[Path, Any] = {}
        for at, group in nodes.groups(root):
            prefix = tuple(filter(None, at.split("/")))
            if isinstance(group, _LayerNode):
                weights |= {(*prefix, WEIGHTS, *path): weight for path, weight in group.weights.items()}
            bare = (item for item in group.children.items() if isinstance(item[1], nodes.Stateful))
            weights |= {
                (*prefix, segment): child.obj for segment, child in bare if isinstance(child.obj, keras.Variable)
            }
        node.expand(name, weights, None)

    node = _OptimizerNode(optimizer, walker)
    walker.defer(name, expand)
    return node


def metric_node(walker: Walker, metric: Any, name: str) -> Node:
    return Group(metric, "record", _tree(walker, naming.metric_parts(metric), name).children, lambda *_: metric)


def _is_unbuilt(layer: Any) -> bool:
    # One with no `build` has made its variables already, if it has any.
    return not layer.built and (not is_default(layer.build) or isinstance(layer, keras.Sequential))


class _LayerNode(Group):
    __slots__ = ("weights",)

    is_watched = adapts = True

    def __init__(self, layer: Any, children: dict[str, Node], weights: dict[Path, Any]) -> None:
        super().__init__(layer, "record", children, _nothing, mode=Mode.LIVE)
        self.weights = weights

    def on_save(self, step: int | None) -> None:
        if isinstance(self.obj, keras.Model):
            text = _config(self.obj)
            self.children[CONFIG] = Plain(text, values.encode(text))

    def on_world_size_change(self, leaf: PerRankLeaf) -> str | None:
        weight = self.weights.get(tuple(leaf.below[1:]))
        return "" if leaf.below == [CONFIG] else None if getattr(weight, "trainable", True) else "taken from process 0"

    def restore(self, matcher: Matcher, saved: Branch, name: str, mode: Mode) -> Build:
        for segment in saved.items.keys() - self.children.keys() - {CONFIG}:
            advice = "Compile the model first. For its weights alone, use midrun.keras.load_model(path, model=model)."
            matcher.report.hint(names.join(name, segment), advice)
        build = matcher.by_name(self, _without(saved, CONFIG), name, mode)

        def finish() -> Any:
            build()
            with matcher.report.calling(name):
                for _, member in naming.layers(self.obj):
                    # Normalization computes what it uses from its variables, and compiled steps hold that.
                    if hasattr(member, "finalize_state"):
                        member.finalize_state()
                        vars(self.obj).update(dict.fromkeys(vars(self.obj).keys() & _COMPILED))
            return self.obj

        return finish


class _OptimizerNode(Group):
    __slots__ = ("_default", "_known", "_trainable", "_walker")

    adapts = True

    def __init__(self, optimizer: Any, walker: Walker) -> None:
        super().__init__(optimizer, "record", {}, lambda *_: optimizer, mode=Mode.LIVE)
        self._walker = walker

    def expand(self, name: str, weights: dict[Path, Any], default: list[Any] | None) -> None:
        """`default` is what to build it on, if need be."""
        self._known, self._default = dict[int, Path](), default
        self._trainable = dict[str, Any]()
        for path, weight in weights.items():
            parts = _parameters(weight) if hasattr(weight, "named_parameters") else [((), weight)]
            for below, variable in parts:
                self._known.setdefault(naming.identity(variable), path + below)
                if isinstance(variable, keras.Variable):
                    self._trainable["/".join(path)] = variable
        self._walk(name)

    def _walk(self, name: str) -> None:
        self.children = _tree(self._walker, naming.optimizer_variables(self.obj, self._known), name).children

    def on_save(self, step: int | None) -> None:
        trains = ["/".join(path) for path in naming.trained_names(self.obj, self._known)]
        self.children[_TRAINS] = Plain(trains, values.encode(trains))

    def restore(self, matcher: Matcher, saved: Branch, name: str, mode: Mode) -> Build:
        listed = saved.items.get(_TRAINS)
        trains = matcher.source.decode(listed.value) if type(listed) is Value else []
        if trains and not self.obj.built:
            if not matcher.report.clean:
                return lambda: None
            if self._default is None and not self._trainable.keys() >= set(trains):
                advice = "Put its model in the state, or call optimizer.build(model.trainable_variables)."
                matcher.report.add(name, "is not built, and the state lacks the weights that it trains", advice)
                return lambda: None
            self.obj.build(self._default or [self._trainable[each] for each in trains])
            self._walk(name)
        return matcher.by_name(self, _without(saved, _TRAINS), name, mode)


def _parameters(module: Any) -> list[tuple[Path, Any]]:
    return [((names.segment(name),), parameter) for name, parameter in module.named_parameters()]


def _tree(walker: Walker, items: Iterable[tuple[Path, Any]], name: str) -> Group:
    root = Group(None, "dict", {}, _nothing, mode=Mode.PURE)
    for path, item in items:
        group: Any = root
        for segment in path[:-1]:
            group = group.children.setdefault(segment, Group(None, "dict", {}, _nothing))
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
    """None if there is none, or if it would hold a pickle or bytecode."""
    if any(isinstance(layer, keras.layers.TorchModuleWrapper) for layer in model._flatten_layers()):
        return None
    try:
        with warnings.catch_warnings(action="ignore"), ObjectSharingScope():
            text = json.dumps(keras.saving.serialize_keras_object(model))
    except Exception:  # any user's `get_config`
        return None
    if '"class_name": "__lambda__"' in text:
        return None
    # Addresses, which would differ between processes.
    numbers: dict[str, int] = {}
    return re.sub(
        r'(?<="shared_object_id": )\d+', lambda found: str(numbers.setdefault(found[0], len(numbers) + 1)), text
    )


def _without(saved: Branch, segment: str) -> Branch:
    return Branch(saved.kind, {key: item for key, item in saved.items.items() if key != segment}, saved.keys)


def _nothing(children: dict[str, Any], in_place: bool) -> None:
    """Variables are filled in place."""
