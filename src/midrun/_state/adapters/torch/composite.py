"""Tensors that are made of dense ones: sparse tensors, and subclasses that say how, as torchao's quantized ones do."""

from functools import partial
from typing import Any

import torch

from midrun._state import recreate
from midrun._state.adapters.torch import compat
from midrun._state.adapters.torch.tensor import LazyParameter, tensor_node
from midrun._state.nodes import AnyValue, Group, Mode, Node
from midrun._state.walk import Handler, Unsupported, Walker, invariant, type_name

_SAME_MODEL = "Build the target as it was built when it was saved."
_COMPRESSED = {
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}


def handler(sample: torch.Tensor) -> Handler:
    """The function that makes the nodes for tensors of `sample`'s type."""
    if torch.nn.parameter.is_lazy(sample):
        return lambda walker, obj, name: LazyParameter(obj)
    return _dense_or_sparse if type(sample).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ else _subclass


class Composite(Group):
    """A tensor that is saved as a group of dense ones. Optimizers and change tracking treat it as one tensor."""

    __slots__ = ()

    adapts = True


def _dense_or_sparse(walker: Walker, tensor: torch.Tensor, name: str) -> Node:
    if tensor.layout is torch.strided or not (tensor.is_sparse or tensor.layout in _COMPRESSED):
        return tensor_node(walker, tensor, name)
    plain = tensor.detach()
    if tensor.is_sparse:
        # Not coalesced first, since that would change the order of later sums.
        indices, values = compat.coo_parts(plain)
        parts = {"indices": indices, "values": values, "coalesced": plain.is_coalesced()}
    else:
        compressed, others = (getattr(plain, method)() for method in _COMPRESSED[tensor.layout])
        parts = {"compressed": compressed, "indices": others, "values": plain.values()}
    children: dict[str, Node] = {
        key: AnyValue(node) for key, node in walker.children(tensor, parts.items(), name).items()
    }
    invariants = {"shape": list(tensor.shape), "layout": str(tensor.layout), "dtype": str(tensor.dtype)}
    children |= {key: invariant(value, _SAME_MODEL) for key, value in invariants.items()}

    def rebuild(state: dict[str, Any], in_place: bool) -> torch.Tensor:
        if not in_place:
            return _sparse(state)
        with torch.no_grad():
            return (tensor if tensor.is_sparse else tensor.resize_as_sparse_(_sparse(state))).copy_(_sparse(state))

    return Composite(tensor, "record", children, rebuild, of="torch.sparse")


def _sparse(state: dict[str, Any]) -> torch.Tensor:
    values = state["values"]
    # Have torch check the indices: one that is out of bounds would make it write outside the tensor.
    options = {"size": state["shape"], "device": values.device, "check_invariants": True}
    if "compressed" not in state:
        return torch.sparse_coo_tensor(state["indices"], values, is_coalesced=state["coalesced"], **options)
    layout = next(layout for layout in _COMPRESSED if str(layout) == state["layout"])
    return torch.sparse_compressed_tensor(state["compressed"], state["indices"], values, layout=layout, **options)


def _subclass(walker: Walker, tensor: Any, name: str) -> Node:
    if tensor.is_nested or not compat.is_wrapper_subclass(tensor):
        raise Unsupported(f"is a {type_name(tensor)}, a tensor subclass; call midrun.register for its type")
    inner, context = tensor.__tensor_flatten__()
    children = walker.children(tensor, ((part, getattr(tensor, part)) for part in inner), name)
    if walker.helpers_of is None:
        # Outside an optimizer's state it is filled in place, so its context need not be saved.
        return Composite(
            tensor, "record", children, lambda *_: tensor, mode=Mode.LIVE, of=recreate.label("class", type(tensor))
        )
    # A new optimizer has no state to fill, so save all that is needed to build the tensor again.
    metadata = {"context": context, "shape": list(tensor.shape), "stride": list(tensor.stride())}
    children |= walker.children(tensor, [("%40tensor", metadata)], name)
    return Composite(tensor, "record", children, lambda *_: tensor, of=recreate.label("torch.Tensor", type(tensor)))


def _unflatten(kind: Any, state: dict[str, Any]) -> Any:
    metadata = state.pop("@tensor")
    return kind.__tensor_unflatten__(
        state, metadata["context"], torch.Size(metadata["shape"]), tuple(metadata["stride"])
    )


def _subclass_family(name: str, _: list[str]) -> recreate.Make | None:
    found = recreate.find_class(torch.Tensor, name, lambda kind: hasattr(kind, "__tensor_unflatten__"))
    return found and partial(_unflatten, found)


FAMILIES: dict[str, recreate.Family] = {"torch.sparse": lambda *_: _sparse, "torch.Tensor": _subclass_family}
