"""The arrays of one load: their checks, the read, and the restored values."""

import math
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from midrun._array import dtypes
from midrun._array.info import ArrayInfo
from midrun._io import read
from midrun._io.plan_read import convert
from midrun._io.source import Source
from midrun._io.tree import Saved
from midrun._progress import Progress
from midrun._state import compare, nodes
from midrun._state.nodes import Array, Build, Mode, Node, Stateful
from midrun._state.report import Mismatches

# A saved array by its number, or a saved Python number that is bound for a 0-d array.
SavedArray = int | NDArray[Any]

_SWAP_BYTES = 64 << 20
_KEEP_ADVICE = "To keep the target's leaf, drop the saved one too: rename={<its saved name>: None}."


class _Fill:
    __slots__ = ("array", "first", "info", "name", "target", "value")

    value: Any

    def __init__(self, name: str, target: Array, array: SavedArray, info: ArrayInfo) -> None:
        self.name, self.target, self.array, self.info = name, target, array, info
        self.first: _Fill | None = None  # the earlier fill of the same memory

    def __call__(self) -> Any:
        return self.value


class Fills:
    def __init__(self, source: Source, report: Mismatches, cast: bool, shardings: dict[int, Any] | None = None) -> None:
        """`shardings` are those that the targets are to take, by saved array."""
        self._source, self._report, self.cast = source, report, cast
        self._fills: list[_Fill] = []
        self._by_alias: dict[Hashable, _Fill] = {}
        self._checks: list[tuple[Callable[[], bool], str, str, str]] = []
        self._numbers: list[Callable[[], None]] = []
        self._plan = source.plan_read()
        self._swaps: list[_Fill] = []
        self._progress = Progress()
        self._device: Any = None
        self._in_place: dict[int, _Fill] | None = None
        self._shardings = shardings

    def add(self, name: str, target: Array, array: SavedArray, info: ArrayInfo) -> Build:
        fill = _Fill(name, target, array, info)
        self._fills.append(fill)
        if self._shardings and isinstance(array, int) and array in self._shardings:
            target.take_sharding(self._shardings[array])
        if info.shape != target.shape:
            self._differs(fill, _KEEP_ADVICE * self._report.may_miss(name))
        elif objection := target.objection(info):
            self._report.add(name, objection)
        elif info.dtype != target.dtype:
            self._check_dtype(fill)
        if target.alias is not None and target.in_place:
            first = self._by_alias.setdefault(target.alias, fill)
            if first is not fill:
                fill.first = first
                self.require_equal(first.name, first.array, name, array)
            elif target.repeats and isinstance(array, int) and info.shape == target.shape:
                problem = "the target is an expanded view, and the saved values differ along it"
                self._checks.append((partial(self._repeats, fill), name, problem, "Give the target its own memory."))
        return fill

    def in_place_or(self, array: int, build: Build) -> Any:
        """An array with no target of its own may have been the same memory as one that has, such as a parameter."""
        if self._in_place is None:
            filled = (
                each for each in reversed(self._fills) if each.target.in_place and each.info.dtype == each.target.dtype
            )
            self._in_place = {each.array: each for each in filled if isinstance(each.array, int)}
        return self._in_place.get(array, build)()

    def require_equal(self, first_name: str, first: Saved | SavedArray, name: str, saved: Saved | SavedArray) -> None:
        def equal() -> bool:
            if isinstance(first, np.ndarray) or isinstance(saved, np.ndarray):
                return self._values(name, first) == self._values(name, saved)
            return compare.same(first, self._source, saved, self._source)

        problem = f"is the same object or memory as {first_name} in the target, but their saved values differ"
        self._checks.append((equal, name, problem, "Untie them in the target."))

    def check_values(self) -> None:
        """The checks that need to read. Run them once names, shapes and dtypes are known to fit."""
        for passes, name, problem, advice in self._checks:
            if not passes():
                self._report.add(name, problem, advice)

    def prepare(self, device: Any, progress: Progress, *, verify_first: bool) -> None:
        """Allocate, plan the read, and find what damage can be found before the target changes."""
        rehearsal, later, self._device = self._source.plan_read(), self._source.plan_read(), device
        self._progress, is_counted = progress, progress.is_shown
        blank = (fill for fill in self._fills if fill.target.obj is None)
        self._source.check_allocation([(fill.array, None) for fill in blank if isinstance(fill.array, int)])
        for fill in self._fills:
            if fill.first is None and fill.target.swaps and isinstance(fill.array, int):
                self._swaps.append(fill)
                inspectors = [read.Inspector(slice_=slice_) for slice_ in fill.target.wanted(device)]
                progress.expect(sum(fill.info.size_of(each.slice) for each in inspectors))
                (rehearsal if verify_first else later).add(fill.name, fill.array, inspectors, fill.info.dtype)
            elif fill.first is None:
                views = fill.target.open(fill.info, device)
                if isinstance(fill.array, int):
                    self._plan.add(fill.name, fill.array, views, fill.target.dtype)
                    if is_counted:
                        progress.expect(sum(fill.info.size_of(view.slice) for view in views))
                    if verify_first:
                        rehearsal.add(
                            fill.name, fill.array, [read.Inspector(slice_=w.slice) for w in views], fill.info.dtype
                        )
                else:
                    self._numbers += [partial(view.put, (), fill.array) for view in views]
        self._plan.check_files()
        later.check_files()
        rehearsal.run()

    def changes_target(self) -> bool:
        """Whether `read` writes to the target's own memory."""
        return any(fill.target.in_place and not fill.target.abstract for fill in self._fills)

    def read(self) -> None:
        self._plan.run(self._progress.advance)
        for put in self._numbers:
            put()
        for group in _groups(self._swaps):
            plan = self._source.plan_read()
            for fill in group:
                assert isinstance(fill.array, int)
                plan.add(fill.name, fill.array, fill.target.open(fill.info, self._device), fill.target.dtype)
            plan.run(self._progress.advance)
            self._close(group)

    def replaced(self, target: Node) -> list[Any]:
        """The immutable arrays of the target that will be in no part of the result."""
        filled = {id(fill.target) for fill in self._fills}
        kept = {id(leaf.obj) for _, leaf in nodes.leaves(target) if id(leaf) not in filled}
        # An object's own loading code may read its arrays.
        statefuls = (
            node for _, node in nodes.every(target) if isinstance(node, Stateful) and node.mode is not Mode.PURE
        )
        kept |= {id(leaf.obj) for stateful in statefuls for _, leaf in nodes.leaves(stateful)}
        old = (fill.target.obj for fill in self._fills if not fill.target.in_place and fill.target.obj is not None)
        return list({id(each): each for each in old if id(each) not in kept}.values())

    def close(self) -> None:
        swapped = set(self._swaps)
        self._close([fill for fill in self._fills if fill not in swapped])

    def _close(self, fills: list[_Fill]) -> None:
        for fill in fills:
            try:
                fill.value = fill.target.close((fill.first or fill).target)
            except Exception:
                with self._report.calling(fill.name):
                    raise

    def _check_dtype(self, fill: _Fill) -> None:
        saved, wanted = fill.info.dtype, fill.target.dtype
        kinds = dtypes.category(saved), dtypes.category(wanted)
        if not all(kinds) or (kinds[0] == "complex" and kinds[1] != "complex"):
            self._differs(fill, "")
        elif fill.target.widens(fill.info):
            pass
        elif self.cast:
            if kinds[1] == "int":
                self._require(fill, _in_range, f"some saved values are out of the range of {wanted}", "")
        elif fill.target.narrows(saved):
            advice = "Turn on jax_enable_x64, or pass cast=True to round floats."
            self._require(fill, _survives, f"saved {saved}, with values that would change as {wanted}", advice)
        else:
            self._differs(fill, "Pass cast=True to convert dtypes.")

    def _require(self, fill: _Fill, test: Callable[[Any, Any], bool], problem: str, advice: str) -> None:
        assert isinstance(fill.array, int)
        each = partial(test, dtypes.to_numpy(fill.target.dtype))
        check = partial(read.holds_everywhere, self._source, fill.name, fill.array, each)
        self._checks.append((check, fill.name, problem, advice or "Give the target a wider dtype."))

    def _differs(self, fill: _Fill, advice: str) -> None:
        saved, target = (dtypes.describe(side.dtype, side.shape) for side in (fill.info, fill.target))
        self._report.add(fill.name, f"saved {saved}, target {target}", advice)

    def _values(self, name: str, array: Any) -> bytes:
        values: NDArray[Any] = array if isinstance(array, np.ndarray) else read.read_array(self._source, name, array)
        return values.tobytes()

    def _repeats(self, fill: _Fill) -> bool:
        assert isinstance(fill.array, int)
        values = read.read_array(self._source, fill.name, fill.array)
        first = values[tuple(slice(1 if axis in fill.target.repeats else None) for axis in range(values.ndim))]
        return np.broadcast_to(first, values.shape).tobytes() == values.tobytes()


def _groups(fills: list[_Fill]) -> Iterator[list[_Fill]]:
    group, held = list[_Fill](), 0
    for fill in fills:
        size = math.prod(fill.target.shape) * dtypes.itemsize(fill.target.dtype)
        if group and held + size > _SWAP_BYTES:
            yield group
            group, held = [], 0
        group.append(fill)
        held += size
    yield group


def _survives(dtype: dtypes.DType, values: NDArray[Any]) -> bool:
    back = convert(convert(values, dtype), values.dtype)
    return bool(np.array_equal(back, values, equal_nan=True))


def _in_range(dtype: dtypes.DType, values: NDArray[Any]) -> bool:
    limits = dtypes.extended().iinfo(dtype)
    if values.dtype.kind not in "iu":
        values = values.astype(np.float64)
    return bool(limits.min - 1 < values.min().item() and values.max().item() < limits.max + 1)
