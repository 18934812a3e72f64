"""Lightning Fabric: the wrappers that its `setup` methods return, which add nothing to a name."""

from typing import Any

from midrun._introspect.kinds import is_a, package_of
from midrun._introspect.private import private
from midrun._state import builtin
from midrun._state.adapters.adapter import Adapter
from midrun._state.nodes import Node, every
from midrun._state.walk import Handler, Unsupported, Walker


def rule(obj: Any) -> Handler | None:
    for module in ("lightning.fabric.wrappers", "lightning_fabric.wrappers"):
        for kind, handler in (
            ("_FabricModule", _module),
            ("_FabricOptimizer", _optimizer),
            ("_FabricDataLoader", _loader),
        ):
            if is_a(obj, module, kind):
                return handler
    return None


def _module(walker: Walker, wrapper: Any, name: str) -> Node:
    """Its public `module` would leave out DDP, which has state too."""
    return builtin.wrapping(walker, wrapper, private(package_of(type(wrapper)), wrapper, "_forward_module"), name)


def _optimizer(walker: Walker, wrapper: Any, name: str) -> Node:
    precision = private(package_of(type(wrapper).__mro__[1]), wrapper, "_strategy").precision
    if (scaler := getattr(precision, "scaler", None)) is not None and scaler.is_enabled():

        def require_scaler(root: Node) -> None:
            if not any(node.obj is precision or node.obj is scaler for _, node in every(root)):
                raise Unsupported("steps through a gradient scaler; put fabric.strategy.precision in the state too")

        walker.defer(name, require_scaler)
    return builtin.wrapping(walker, wrapper, wrapper.optimizer, name)


def _loader(walker: Walker, loader: Any, name: str) -> Node:
    raise Unsupported(
        "is a DataLoader of Fabric's, which cannot be resumed exactly; wrap it, "
        "loader = midrun.resumable(fabric.setup_dataloaders(loader)), then iterate over and save the wrapper"
    )


ADAPTER = Adapter(rule=rule)
