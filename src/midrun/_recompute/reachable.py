"""Finding the objects that a region can read and change, from its callable and arguments down to any depth.

Modules, arguments and what they hold are the region's *own*, and are always rolled back for its second run. What a
function merely refers to, in its closure or globals, is *shared* with the rest of the program. That is rolled back only
if the forward pass has changed it. Whatever this misses is left to the comparison of the two runs (`torch/check.py`).
"""

import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from midrun._introspect import rng
from midrun._introspect.compat import (
    buffers_of,
    forward_hooks_of,
    forward_pre_hooks_of,
    is_managed_by_fsdp,
    parameters_of,
    submodules_of,
)
from midrun._introspect.kinds import (
    SCALARS,
    Kind,
    is_a,
    is_framework,
    is_library,
    is_shared,
    is_transformer_engines,
    kind_of,
    slots,
)
from midrun._introspect.walk import LONG, functions_of, globals_of, members, walk
from midrun._recompute import compat

# Each object is visited with a *distance*: how many references lie between it and a function's closure or globals.
_OWN, _VARIABLE, _NEAR = 0, 1, 2
# Added to the distance below code that calls `is_recomputing`, and so looks after its own side effects.
_NOT_RESTORED = 1 << 30
_FEW = 32  # the items of a shared container are walked only up to this many
HUGE = 10_000  # a longer list or dict is not copied at each call, and only additions to it are rolled back

Found = Iterable[tuple[int, Any]]
Visitor = Callable[["Reachable", Any, int], Found]
_visitors: dict[type, Visitor] = {}


class Reachable:
    """The objects that can be reached from `roots`, sorted by how they are rolled back."""

    def __init__(self, *roots: Any) -> None:
        self.modules: list[Any] = []
        self.containers: list[Any] = []  # among them the `__dict__` of each object
        self.objects: list[Any] = []  # functions with closures, and objects with `__slots__`
        self.shared: list[Any] = []  # the containers and objects that are not the region's own
        self.globals: list[tuple[dict[str, Any], str]] = []
        self.arrays: list[Any] = []  # tensors and NumPy arrays
        self.distant_arrays: list[Any] = []  # deep in what is shared: more likely a record of outputs than an input
        self.jax_holders: list[tuple[Any, str]] = []  # objects that wrap a JAX array, each with that attribute
        self.nnx_objects: list[Any] = []  # Flax's modules and variables
        self.rngs: list[rng.RNGHandle] = []
        self._own: dict[int, Any] = {}
        self._others: dict[int, Any] = {}
        self._classes: set[type] = set()
        self.add(roots)

    def add(self, roots: Iterable[Any]) -> None:
        """Walk the region's own objects first: one that is also shared counts as its own, and so does any module."""
        own, others = [(_OWN, root) for root in roots], list[tuple[int, Any]]()

        def expand_own(_: int, obj: Any) -> Iterator[tuple[int, Any]]:
            for found in _visitor(obj)(self, obj, _OWN):
                if found[0]:
                    others.append(found)
                else:
                    yield found

        def expand_other(distance: int, obj: Any) -> Found:
            if _visitor(obj) in (Reachable._module, Reachable._jax_holder, Reachable._nnx, Reachable._rng):
                own.append((_OWN, obj))
                return ()
            return () if id(obj) in self._own else _visitor(obj)(self, obj, distance)

        while own or others:
            for pending, expand, seen in ((own, expand_own, self._own), (others, expand_other, self._others)):
                start, pending[:] = list(pending), []
                for _ in walk(start, expand, seen):
                    pass

    def _container(self, obj: Any, distance: int) -> Found:
        if not isinstance(obj, tuple) and distance < _NOT_RESTORED:
            (self.shared if distance or len(obj) > HUGE else self.containers).append(obj)
        if not obj:
            return ()
        items = obj.values() if isinstance(obj, dict) else obj
        # A long container of records, such as a history or a table, would cost more than the region.
        if len(obj) > (_FEW if distance else LONG) and not _is_worth_walking(next(iter(items)), distance):
            return ()
        return _below(items, distance)

    def _object(self, obj: Any, distance: int) -> Found:
        held = members(obj)
        if is_shared(held.values()):
            return ()
        if not distance:
            self.objects.append(obj) if slots(obj) else self.containers.append(held)
        elif distance < _NOT_RESTORED:
            self.shared.append(obj)
        found = _below((value for name, value in held.items() if name not in compat.KERAS_LINKS), distance)
        return [*found, *self._of_class(type(obj))]

    def _module(self, module: Any, distance: int) -> Found:
        self.modules.append(module)
        attributes = vars(module)
        if is_transformer_engines(module):
            # Transformer Engine restores its own state. A subclass may have RNGs.
            held = [table(module) for table in (submodules_of, buffers_of, forward_hooks_of, forward_pre_hooks_of)]
            held += [
                *parameters_of(module).values(),
                *(each for each in attributes.values() if kind_of(each) is Kind.RNG),
            ]
            return _below(held, _OWN)
        self.containers.append(attributes)
        held = [value for name, value in attributes.items() if name not in compat.KERAS_LINKS]
        if is_managed_by_fsdp(module):
            # FSDP2 swaps the parameters as it gathers and frees them.
            held = [*(value for value in held if value is not parameters_of(module)), *parameters_of(module).values()]
        return [*_below(held, _OWN), *self._of_class(type(module))]

    def _of_class(self, kind: type) -> Found:
        if kind in self._classes:
            return ()
        self._classes.add(kind)
        return self._variables(kind, [])

    def _function(self, function: types.FunctionType, distance: int) -> Found:
        if function.__closure__:
            self.objects.append(function)
        held = list(members(function).values())
        # From one of a library's functions to the next, its globals would lead through all of it.
        if is_framework(function) or (distance > _VARIABLE and is_library(function)):
            return [(max(distance, _VARIABLE), value) for value in held]
        return self._variables(function, held)

    def _variables(self, code: Any, held: list[Any]) -> Found:
        used = [(home, name) for home, name in globals_of(code) if name in home]
        self.globals += used
        distance = _VARIABLE + _NOT_RESTORED * any(
            "is_recomputing" in each.__code__.co_names for each in functions_of(code)
        )
        return [(distance, value) for value in (*held, *(home[name] for home, name in used))]

    def _callable(self, obj: Any, distance: int) -> Found:
        """A bound method or a partial adds no distance."""
        held = (
            [*obj.args, obj.func, *obj.keywords.values()]
            if isinstance(obj, functools.partial)
            else members(obj).values()
        )
        return [(distance, value) for value in held]

    def _wrapper(self, wrapper: Any, distance: int) -> Found:
        return [(distance, vars(wrapper).get("__wrapped__"))]

    def _array(self, array: Any, distance: int) -> Found:
        (self.arrays if distance % _NOT_RESTORED <= _NEAR else self.distant_arrays).append(array)
        return ()

    def _jax_holder(self, holder: Any, distance: int) -> Found:
        self.jax_holders.append((holder, compat.jax_array_attribute(holder)))
        return [(_OWN, compat.keras_variable_value(holder))]

    def _nnx(self, obj: Any, distance: int) -> Found:
        self.nnx_objects.append(obj)
        return () if is_a(obj, "flax.nnx", "Variable") else _below(vars(obj).values(), _OWN)

    def _view(self, view: Any, distance: int) -> Found:
        return [(distance, view.parent)]

    def _rng(self, obj: Any, distance: int) -> Found:
        self.rngs.append(rng.handle_of(obj))
        return ()

    def _nothing(self, obj: Any, distance: int) -> Found:
        return ()


def _below(objects: Iterable[Any], distance: int) -> Found:
    distance += bool(distance)
    return [(distance, obj) for obj in objects if type(obj) not in SCALARS]


def _is_worth_walking(item: Any, distance: int) -> bool:
    """Whether a long container that starts with this item may hold something that the region runs or changes."""
    return callable(item) or kind_of(item) is Kind.RNG or (not distance and kind_of(item) in (Kind.ARRAY, Kind.OBJECT))


def _visitor(obj: Any) -> Visitor:
    return _visitors.get(type(obj)) or _visitors.setdefault(type(obj), _choose_visitor(obj))


def _choose_visitor(obj: Any) -> Visitor:
    if is_a(obj, "torchax.tensor", "Tensor") or is_a(obj, "keras", "Variable"):
        return Reachable._jax_holder
    if is_a(obj, "flax.nnx", "Variable") or is_a(obj, "flax.nnx", "Pytree"):
        return Reachable._nnx
    if is_a(obj, "torchax.view", "View"):
        return Reachable._view
    if is_a(obj, "torch.nn", "Module") or is_a(obj, "keras", "Layer"):
        return Reachable._module
    if isinstance(obj, types.FunctionType):
        return Reachable._function
    by_kind: dict[Kind, Visitor] = {
        Kind.ARRAY: Reachable._array,
        Kind.RNG: Reachable._rng,
        Kind.CONTAINER: Reachable._container,
        Kind.CODE: Reachable._callable,
    }
    if kind_of(obj) in by_kind:
        return by_kind[kind_of(obj)]
    if "__wrapped__" in getattr(obj, "__dict__", ()):
        return Reachable._wrapper
    return (
        Reachable._object
        if kind_of(obj) is Kind.OBJECT and not is_a(obj, "torch.utils.data", "Dataset")
        else Reachable._nothing
    )
