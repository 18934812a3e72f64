"""The keywords of `resume` that are meant for one start, and stay in a script that restarts by itself.

Each checkpoint says which of them its process was given. If the newest step has the same, they have done their work.
"""

from typing import Any

from midrun import _patterns
from midrun._checkpoint.run.steps import Run
from midrun._errors import CheckpointError, warn
from midrun._io import tree, values
from midrun._io.formats.native.source import open_native
from midrun._io.tree import Value
from midrun._state.surgery import Rename, Select

KEY = "request"
Request = dict[str, Any]


def describe(step: int | None, select: Select, rename: Rename) -> Request:
    request: Request = {} if step is None else {"step": step}
    if select is not None or rename is not None:
        renames = _spelled(rename) if callable(rename) else [list(pair) for pair in (rename or {}).items()]
        request["surgery"] = [sorted(_patterns.as_patterns(select or (), "select")), renames]
    return request


def _spelled(function: Any) -> str:
    """Enough to tell one from another, in any process."""
    code = getattr(function, "__code__", None)
    texts = [each for each in getattr(code, "co_consts", ()) if type(each) is str]
    return ascii([getattr(function, "__name__", type(function).__name__), getattr(code, "co_names", ()), texts])


def fulfilled(run: Run, steps: list[int], request: Request) -> list[str]:
    """The parts of the request that the newest readable step has been trained on from."""
    for step in reversed(steps) if request else ():
        try:
            source = open_native(run.at(step))
        except CheckpointError:
            continue
        leaf, nonfinite = tree.find(source.internal, KEY), source.index.manifest.nonfinite
        if nonfinite and request.get("step") in nonfinite.last_finite_steps:  # it has diverged again from there
            return []
        earlier = values.decode(leaf.value) if type(leaf) is Value else None
        return [key for key, value in request.items() if type(earlier) is dict and earlier.get(key) == value]
    return []


def announce(request: Request, done: list[str], step: int) -> None:
    given = " and ".join(f"step={request[key]}" if key == "step" else "select= or rename=" for key in done)
    warn(
        f"this run has been trained on from resume({given}) already, so it goes on from step {step}, whole. "
        "Take that out of the script. To apply it once more, call resume a second time."
    )
