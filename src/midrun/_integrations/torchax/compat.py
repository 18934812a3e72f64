"""The private parts of torch that the state dicts use, besides those in the torch adapter's `compat.py`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.utils._mode_utils

from midrun._introspect.private import private

# What `load_state_dict` returns: a named tuple of `missing_keys` and `unexpected_keys`.
IncompatibleKeys = private("torch", "torch.nn.modules.module", "_IncompatibleKeys")

_no_dispatch = private("torch", "torch.utils._mode_utils", "no_dispatch")
_no_torch_function = private("torch", torch._C, "DisableTorchFunction")


@contextmanager
def plain_torch() -> Iterator[None]:
    """Run torch's own CPU operations, even where torchax has been enabled globally."""
    with _no_dispatch(), _no_torch_function():
        yield
