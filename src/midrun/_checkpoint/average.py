"""`average`: the mean of several checkpoints, as a source whose arrays are computed in parts as they are written."""

import math
import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from midrun import _patterns
from midrun._arguments import flags
from midrun._array import dtypes
from midrun._array.slices import Slice
from midrun._checkpoint.api import open_source
from midrun._checkpoint.convert import Conversion, edited, warn_of_ranks
from midrun._checkpoint.run.steps import step_names_of
from midrun._errors import CheckpointError, CheckpointExists, StateMismatch, explained, table
from midrun._io import nonfinite, read, tree
from midrun._io.plan_read import LazyArray, convert
from midrun._io.source import Source, add_lazy
from midrun._io.storage import PathLike, folder_at, split
from midrun._io.tree import Saved, Value
from midrun._progress import progress_bar
from midrun._state.surgery import Select, Surgery

_LISTED = 20  # mismatches


def average(
    sources: Iterable[PathLike],
    destination: PathLike,
    *,
    select: Select = None,
    weights: Iterable[float] | None = None,
    from_last: str | Iterable[str] = (),
    to: str | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
) -> None:
    """Write the mean of several checkpoints, leaf by leaf, with only a few megabytes of each in memory.

    Float arrays are summed in float64, or for float64 in `np.longdouble`, and rounded to their own dtype. Every other
    leaf must be equal in all the sources. The result has no step, metrics or global RNGs.

    Args:
        sources: Checkpoints of any format that `load` reads. They must have the same leaves, shapes and dtypes.
        destination: As for `convert`.
        select: As for `load`. Usually the model's name, such as "model".
        weights: One number for each source, none negative. They are divided by their sum. By default all are equal.
        from_last: Patterns for leaves to take from the last source, such as "**/*.num_batches_tracked".
        to: As for `convert`.
        overwrite: As for `convert`.
        progress: As for `load`.

    Raises:
        StateMismatch: The sources differ in their names, shapes or dtypes, or in a leaf that cannot be averaged.
        CheckpointError: One has NaN or infinity where another has not; or as for `convert`.

    Example:
        >>> import midrun, numpy as np
        >>> for n in (1, 2):
        ...     midrun.save(f"ckpt{n}", {"model": {"w": np.full(2, n, "float32")}, "step": n})
        >>> midrun.average(["ckpt1", "ckpt2"], "mean", select="model", weights=[1, 3])
        >>> midrun.load("mean")
        {'model': {'w': array([1.75, 1.75], dtype=float32)}}
    """
    flags(overwrite=overwrite, progress=progress)
    if isinstance(sources, str | bytes | os.PathLike) or not isinstance(sources, Iterable):
        raise TypeError(
            "sources is a list of checkpoints. For steps of one run, list their folders, or pass "
            "[midrun.open(run, step=n) for n in steps]."
        )
    surgery, paths = Surgery(select), list(sources)
    shares, from_last = _weights(weights, len(paths)), _patterns.as_patterns(from_last, "from_last")
    parent, name = split(target := folder_at(destination, writes=True))
    if (step_names := step_names_of(parent.list())) and step_names.pattern.fullmatch(name):
        raise CheckpointExists(
            f"The destination, {target}, would be a step of a run; nothing was written. Has it been left out? Give a "
            "path outside the run."
        )
    opened = [edited(open_source(path, None), surgery) for path in paths]
    for source in opened:
        warn_of_ranks(source)
    with progress_bar("Averaging", progress) as bar:
        with explained("read the checkpoints to average", "Nothing was written."):
            mean = _Mean(opened, shares).source(from_last)
        Conversion(mean, Surgery(), None).write(destination, to, overwrite, bar)


def _weights(weights: Iterable[float] | None, count: int) -> list[float]:
    if not count:
        raise ValueError("sources is empty, so there is nothing to average. Check the paths, or the glob.")
    try:
        listed = [1.0] * count if weights is None else [] if isinstance(weights, str) else list(map(float, weights))
    except (TypeError, ValueError):
        listed = []
    if len(listed) != count or not 0 < sum(listed) < math.inf or min(listed) < 0:
        raise ValueError(
            f"weights takes one number for each of the {count} sources, none negative and not all 0; got {weights!r}."
        )
    return listed


class _Mean:
    def __init__(self, sources: Sequence[Source], weights: Sequence[float]) -> None:
        self._sources, self._weights = sources, weights
        self._leaves = [dict(tree.leaves(source.tree)) for source in sources]

    def source(self, from_last: Sequence[str]) -> Source:
        """The last source, with the mean in the place of each float array. Raises unless all of them fit."""
        last, is_from_last = self._sources[-1], _patterns.matcher(from_last)
        for pattern in from_last:
            if not any(map(_patterns.matcher([pattern]), self._leaves[-1])):
                raise StateMismatch(f"In from_last, {pattern!r} matches nothing in {last.folder}. Check its spelling.")
        names = dict.fromkeys(name for leaves in self._leaves for name in leaves)
        self._check([name for name in names if not (is_from_last(name) and name in self._leaves[-1])])
        lazy, made = dict(last.lazy), dict[tuple[Any, ...], int]()

        def averaged(name: str, array: int) -> int:
            if is_from_last(name) or not _is_float(last, array):
                return array
            arrays: tuple[Any, ...] = tuple(leaves[name] for leaves in self._leaves)
            if arrays not in made:  # so that arrays which are tied in every source stay tied
                coarse = any(map(Source.is_coarse, self._sources, arrays))
                info = structs.replace(last.info(array), layout=0)
                made[arrays] = add_lazy(lazy, LazyArray(info, partial(self._mean, name, arrays), coarse))
            return made[arrays]

        root = tree.map_arrays(last.tree, "", averaged)
        return last.replace(
            tree=root, lazy=lazy, internal=None, metrics={}, has_late_metrics=False, per_rank=(), unreadable=()
        )

    def _check(self, names: list[str]) -> None:
        unfit = [(name, problem) for name in names if (problem := self._misfit(name))]
        misfits = dict(unfit)
        unequal = [(name, problem) for name in names if name not in misfits and (problem := self._inequality(name))]
        if unfit or unequal:
            advice = [
                "Use select= to average only what they have in common, or convert them to have the same names."
            ] * bool(unfit)
            advice += [
                "Only float arrays are averaged. Leave the others out with select=, or name them in from_last= to take "
                "the last source's."
            ] * bool(unequal)
            raise StateMismatch(
                f"The sources cannot be averaged ({len(unfit) + len(unequal)} of {len(names)} leaves); nothing was "
                f"written.\n{table(unfit + unequal, _LISTED)}\n" + "\n".join(advice)
            )

    def _misfit(self, name: str) -> str | None:
        kinds = [_kind(source, leaves.get(name)) for source, leaves in zip(self._sources, self._leaves, strict=True)]
        other = next((number for number, kind in enumerate(kinds) if kind != kinds[0]), 0)
        return (
            f"{kinds[0]} in {self._sources[0].folder}, {kinds[other]} in {self._sources[other].folder}"
            if other
            else None
        )

    def _inequality(self, name: str) -> str | None:
        first, ours = self._sources[0], self._leaves[0][name]
        for source, leaves in zip(self._sources[1:], self._leaves[1:], strict=True):
            theirs = leaves[name]
            if type(ours) is Value and type(theirs) is Value:
                # By repr, since 1 == 1.0 and nan != nan.
                if (a := repr(first.decode(ours.value))) != (b := repr(source.decode(theirs.value))):
                    return f"{a[:40]} in {first.folder}, {b[:40]} in {source.folder}"
            elif type(ours) is int and type(theirs) is int and not _is_float(first, ours):
                parts = zip(read.parts(first, name, ours), read.parts(source, name, theirs), strict=True)
                if any(x.tobytes() != y.tobytes() for x, y in parts):
                    return f"{_kind(first, ours)}, with other values in {first.folder} than in {source.folder}"
        return None

    def _mean(self, name: str, arrays: Sequence[int], slice_: Slice) -> NDArray[Any]:
        stored = self._sources[0].info(arrays[0]).dtype
        dtype, total = dtypes.to_numpy(stored), None
        is_complex = dtypes.category(stored) == "complex"
        wide: Any = np.clongdouble if is_complex else np.longdouble if dtype.itemsize == 8 else np.float64
        terms = [each for each in zip(self._sources, arrays, self._weights, strict=True) if each[2]]
        with np.errstate(all="ignore"):
            for source, array, weight in terms:
                values = read.read_array(source, name, array, slice_)
                if total is None:
                    total = np.asarray(np.multiply(values, wide(weight), dtype=wide))
                else:
                    np.add(total, values if weight == 1 else np.multiply(values, wide(weight), dtype=wide), out=total)
            assert total is not None
            total /= sum(map(wide, self._weights))
        mean = convert(total, dtype)
        if nonfinite.of_array(mean, stored):
            self._check_all_alike(
                name, [(source, array) for source, array, _ in terms], slice_, ~np.isfinite(total), mean
            )
        return mean

    def _check_all_alike(
        self, name: str, terms: list[tuple[Source, int]], slice_: Slice, where: NDArray[Any], mean: NDArray[Any]
    ) -> None:
        """Where the mean is not finite, as in a mask, every source must have that same value."""
        parts = (read.read_array(source, name, array, slice_)[where].astype(np.complex128) for source, array in terms)
        has_bad, agree = [], True
        for part in parts:
            has_bad.append(int((~np.isfinite(part)).sum()))
            agree &= np.array_equal(part, mean[where].astype(np.complex128), equal_nan=True)
        if not agree:
            raise CheckpointError(
                f"{name} has NaN or infinity in {terms[has_bad.index(max(has_bad))][0].folder} that the other sources "
                "lack; nothing was written. Leave that source out, or name the leaf in from_last=."
            )


def _is_float(source: Source, array: int) -> bool:
    return dtypes.category(source.info(array).dtype) in ("float", "complex")


def _kind(source: Source, leaf: Saved | None) -> str:
    if type(leaf) is int:
        return dtypes.describe(source.info(leaf).dtype, source.info(leaf).shape)
    return "missing" if leaf is None else "a plain value" if type(leaf) is Value else "an empty container"
