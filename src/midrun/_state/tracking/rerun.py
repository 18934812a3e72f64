"""Warning of code at the top of an epoch that a resume in mid-epoch runs a second time.

A loop such as `for epoch in ...: scheduler.step(); for batch in loader: ...` enters the interrupted epoch again, and so
steps the scheduler twice. Any value that changes between `resume` and the loader's first batch is a suspect. But some
loops do a part of every step before they take its batch. So a value that also changes between the next call of `save`
and the next batch is cleared, and the user is warned of the rest.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from midrun._errors import warn
from midrun._introspect import global_rng
from midrun._introspect.digests import deep_digest, is_large
from midrun._introspect.kinds import Kind, kind_of
from midrun._state import adapters, nodes
from midrun._state.nodes import Array, Node, Plain
from midrun._state.tracking.attributes import AttributeTracker
from midrun._state.tracking.detector import display_name

_SMALL_BYTES = 16 << 10


class RerunDetector:
    """Made at the end of a `resume`, with the state's loaders, if one of them is in mid-epoch."""

    def __init__(
        self, state: Any, loaders: dict[str, Node], attributes: AttributeTracker, scratch: Callable[[str], bool]
    ) -> None:
        self._state, self._loaders, self._attributes, self._scratch = state, loaders, attributes, scratch
        self._suspects: set[str] | None = None
        self._before: dict[str, Hashable] | None = None
        self._is_done = False
        self._begin()

    def on_step(self) -> bool:
        """Start the second comparison, if the first is done. Returns False once there is nothing more to do."""
        if self._before is not None or self._suspects is None or self._is_done:
            return False
        self._begin()
        return True

    def _begin(self) -> None:
        self._before = self._values()
        for node in self._loaders.values():
            node.around_first_batch(self._around_batch)

    @contextmanager
    def _around_batch(self) -> Iterator[None]:
        if self._before is not None:
            before, now, self._before = self._before, self._values(), None
            changed = {name for name in before | now if before.get(name) != now.get(name)}
            if self._suspects is None:
                self._suspects = changed
            else:
                self._is_done = True
                _warn(sorted(self._suspects - changed))
        yield

    def _values(self) -> dict[str, Hashable]:
        """Digests of the state's numbers, small arrays and RNGs, by name. A large array counts only as being there.

        Flags are left out, since setting one twice does no harm.
        """
        loaders = tuple(f"{name}/" if name else "" for name in self._loaders)
        leaves = nodes.leaves(adapters.walker().walk(self._state, "saved"))
        found: dict[str, Hashable] = {
            name: _value(leaf)
            for name, leaf in leaves
            if isinstance(leaf, Plain | Array) and not name.startswith(loaders) and type(leaf.obj) is not bool
        }
        for name, state in global_rng.get_rng_states().items():
            found[f"the global random generator of {name}"] = deep_digest(state)
        changes = {display_name(each.name): each for each in self._attributes.changes() if type(each.new) is not bool}
        found |= {name: deep_digest(each.new) for name, each in changes.items()}
        return {name: value for name, value in found.items() if not self._scratch(name)}


def _value(leaf: Plain | Array) -> str:
    if isinstance(leaf, Plain):
        return repr(leaf.encoded)
    return deep_digest(leaf.obj) if kind_of(leaf.obj) is Kind.ARRAY and not is_large(leaf.obj, _SMALL_BYTES) else ""


def _warn(changed: list[str]) -> None:
    if changed:
        warn(
            f"the run resumed in mid-epoch, and {', '.join(changed[:5])}{' and more' * (len(changed) > 5)} changed "
            "before its first batch. If code at the top of the epoch did that, it has now run twice: put it under "
            "`if loader.position == 0`. A change that you meant to make at this restart is fine."
        )
