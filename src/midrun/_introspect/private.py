"""Looking up other libraries' private names, for the `compat` modules.

A name that a library has dropped is an error. It must never turn into a feature that is silently skipped.
"""

import sys
from typing import Any

from midrun._errors import CheckpointError


def private(library: str, owner: Any, *names: str) -> Any:
    """The first of the attributes `names` that `owner` has. `owner` is an object, or the name of an imported module."""
    holder = sys.modules.get(owner) if isinstance(owner, str) else owner
    for name in names:
        if hasattr(holder, name):
            return getattr(holder, name)
    where = owner if isinstance(owner, str) else getattr(owner, "__name__", type(owner).__name__)
    raise gone(library, f"{where}.{names[0]}")


def gone(library: str, what: str) -> CheckpointError:
    """The error for something private that this version of `library` lacks."""
    version = getattr(sys.modules.get(library), "__version__", "in use")
    return CheckpointError(
        f"midrun needs {what}, which {library} {version} does not have. Install a version of {library} that "
        "midrun supports (see docs/support.md), or a newer midrun."
    )
