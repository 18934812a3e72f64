"""Finding the objects that a dataset, sampler or `collate_fn` holds, each under a path such as "transform.rng.".

Changed attributes are saved under these paths, and RNGs are seeded in the order in which they are found. So both the
paths and their order are part of the checkpoint format. Closures and globals are not followed.
"""

import inspect
import io
import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from midrun._introspect import rng
from midrun._introspect.kinds import Kind, is_a, is_shared, kind_of
from midrun._introspect.walk import members, sample, walk


def skip_nothing(obj: Any) -> bool:
    return False


def reachable(
    root: Any, skip: Callable[[Any], bool] = skip_nothing, *, whole: bool = False, deep: bool = True
) -> dict[str, Any]:
    """The objects, containers and RNGs that `root` leads to, by path.

    The first walk follows only pipeline stages: samplers, datasets and transforms. If `deep`, a second walk then
    follows everything else. Objects for which `skip` is true are left out. Of a long container only a sample is
    followed, unless `whole`.
    """
    found, seen, postponed = dict[str, Any](), dict[int, Any](), list[tuple[str, Any]]()

    def expand(stages_only: bool, path: str, obj: Any) -> Iterator[tuple[str, Any]]:
        if inspect.ismethod(obj):
            yield path, obj.__self__
        elif kind_of(obj) is Kind.CONTAINER:
            items = members(obj).items() if whole else sample(obj)
            for key, item in items:
                if stages_only and not _is_pipeline_stage(item):
                    postponed.append((f"{path}{key}.", item))
                elif not skip(item):
                    yield f"{path}{key}.", item
        elif is_holder(obj):
            for name, value in attributes_of(obj).items():
                leads_on = (
                    isinstance(value, list | tuple | dict) or inspect.ismethod(value) or _is_pipeline_stage(value)
                )
                if stages_only and not leads_on:
                    postponed.append((f"{path}{name}.", value))
                elif not skip(value):
                    yield f"{path}{name}.", value

    found |= walk([] if skip(root) else [("", root)], partial(expand, True), seen)
    found |= walk([item for item in postponed if deep and not skip(item[1])], partial(expand, False), seen)
    return found


def holders(root: Any, skip: Callable[[Any], bool] = skip_nothing) -> dict[str, Any]:
    """The `reachable` objects that have attributes worth watching."""
    return {path: obj for path, obj in reachable(root, skip).items() if is_holder(obj)}


def attributes_of(holder: Any) -> Mapping[str, Any]:
    return holder.keywords if isinstance(holder, partial) else members(holder)


def is_model(obj: Any) -> bool:
    """Whether it is a module with weights. That belongs to the training loop, even if a sampler refers to it."""
    return is_a(obj, "torch.nn", "Module") and next(itertools.chain(obj.parameters(), obj.buffers()), None) is not None


def _is_pipeline_stage(obj: Any) -> bool:
    """Whether it is a stage of a data pipeline: something that is called, iterated over or indexed."""
    if not hasattr(obj, "__dict__") or inspect.isfunction(obj) or inspect.isclass(obj):
        return False
    if kind_of(obj) is Kind.ARRAY or isinstance(obj, io.IOBase) or is_a(obj, "jax", "Array") or is_model(obj):
        return False
    return callable(obj) or any(hasattr(type(obj), name) for name in ("__iter__", "__getitem__", "state_dict"))


def is_holder(obj: Any) -> bool:
    """Whether it has attributes worth watching. Containers, models and objects that threads share have none."""
    if kind_of(obj) is Kind.CONTAINER or inspect.ismethod(obj):
        return False
    return _is_pipeline_stage(obj) or (
        kind_of(obj) is Kind.OBJECT and not is_model(obj) and not is_shared(members(obj).values())
    )


def held_rngs(root: Any) -> list[rng.RNGHandle]:
    """The RNGs that `root` leads to, apart from the global ones. The seed of each depends on its index in this list."""
    found = reachable(root).values()
    values = [*(value for obj in found if is_holder(obj) for value in attributes_of(obj).values()), *found]
    rngs = {id(value): value for value in values if kind_of(value) is Kind.RNG and not rng.is_global(value)}
    return list(map(rng.handle_of, rngs.values()))
