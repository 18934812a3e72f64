"""Other libraries' private names. One that has gone is an error, and never a feature that is skipped in silence."""

import sys
from typing import Any

from midrun._errors import CheckpointError


def private(library: str, owner: Any, *names: str) -> Any:
    """The first of these attributes that an object has, or a module that is given by its name."""
    holder = sys.modules.get(owner) if isinstance(owner, str) else owner
    for name in names:
        if hasattr(holder, name):
            return getattr(holder, name)
    where = owner if isinstance(owner, str) else getattr(owner, "__name__", type(owner).__name__)
    raise gone(library, f"{where}.{names[0]}")


def gone(library: str, what: str) -> CheckpointError:
    version = getattr(sys.modules.get(library), "__version__", "in use")
    return CheckpointError(
        f"midrun needs {what}, which {library} {version} does not have. Install a version of {library} that "
        "midrun supports (see docs/support.md), or a newer midrun."
    )
