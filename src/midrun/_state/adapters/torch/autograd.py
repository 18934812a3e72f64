"""What a parameter has besides its values. This module is the adapter's `Autograd`."""

from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any

import torch

_REQUIRES_GRAD, _GRAD = attrgetter("requires_grad"), attrgetter("grad")


def is_parameter(obj: Any) -> bool:
    return isinstance(obj, torch.nn.Parameter)


def parameters_of(optimizer: Any) -> Iterator[Any]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def keeps_gradient(parameter: Any) -> bool:
    return bool(parameter.is_leaf)


def trainable(parameters: Iterable[Any]) -> list[bool]:
    return list(map(_REQUIRES_GRAD, parameters))


def set_trainable(parameter: Any, flag: bool) -> None:
    parameter.requires_grad_(flag)


def gradients(parameters: Iterable[Any]) -> Iterator[Any]:
    return map(_GRAD, parameters)


def set_gradient(parameter: Any, gradient: Any) -> None:
    parameter.grad = None if gradient is None else gradient.to(parameter.device)
