"""The private part of torchax that the adapter uses. If a version lacks it, that is an error that says so."""

from typing import Any

from midrun._introspect.private import private

ARRAY = "_elem"  # the attribute of a tensor that holds its JAX array


def array_of(tensor: Any) -> Any:
    return private("torchax", tensor, ARRAY)
