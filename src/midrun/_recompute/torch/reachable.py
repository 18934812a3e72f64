"""Finding what a region can read and change: from its callable and arguments, down, to any depth.

Modules, arguments and what they hold are the region's *own*, and their contents are always replayed. What a function
merely refers to, in its closure or globals, is *shared* with the rest of the program: it is replayed only if the
forward has changed it. Whatever this misses is left to the check of each replay.
"""

import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from midrun._introspect import rng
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

# The context of the walk is how many steps an object lies from a variable of a function; 0 for the region's own.
_OWN, _VARIABLE, _NEAR = 0, 1, 2
_FEW = 32
HUGE = 10_000  # a list or dict beyond this is not copied at each call, and only its growth is replayed
_LEFT_ALONE = 1 << 30  # added below code that asks `is_recomputing`, and so looks after its own side effects
# Keras's ways from one layer to the whole model.
_LINKS = frozenset(["_inbound_nodes", "_outbound_nodes", "_tracker", "entry_layer"])

Found = Iterable[tuple[int, Any]]
Visit = Callable[["Reach", Any, int], Found]
_visits: dict[type, Visit] = {}


class Reach:
    def __init__(self, *roots: Any) -> None:
        self.modules: list[Any] = []
        self.containers: list[Any] = []  # among them the `__dict__` of each object
        self.objects: list[Any] = []  # functions with closures, and objects with `__slots__`
        self.shared: list[Any] = []  # containers and objects
        self.globals: list[tuple[dict[str, Any], str]] = []
        self.arrays: list[Any] = []  # tensors and NumPy arrays
        self.distant_arrays: list[Any] = []  # deep in what is shared: more likely a record of outputs than an input
        self.holders: list[tuple[Any, str]] = []  # of JAX arrays, with the attribute
        self.generators: list[rng.RNGHandle] = []
        self._own: dict[int, Any] = {}
        self._others: dict[int, Any] = {}
        self._classes: set[type] = set()
        self.add(roots)

    def add(self, roots: Iterable[Any]) -> None:
        """The region's own first, since an object that is both counts as that. A module always is its own."""
        own, others = [(_OWN, root) for root in roots], list[tuple[int, Any]]()

        def expand_own(_: int, obj: Any) -> Iterator[tuple[int, Any]]:
            for found in _visit(obj)(self, obj, _OWN):
                if found[0]:
                    others.append(found)
                else:
                    yield found

        def expand_other(distance: int, obj: Any) -> Found:
            if _visit(obj) in (Reach._module, Reach._holder, Reach._generator):
                own.append((_OWN, obj))
                return ()
            return () if id(obj) in self._own else _visit(obj)(self, obj, distance)

        while own or others:
            for pending, expand, seen in ((own, expand_own, self._own), (others, expand_other, self._others)):
                start, pending[:] = list(pending), []
                for _ in walk(start, expand, seen):
                    pass

    def _container(self, obj: Any, distance: int) -> Found:
        if not isinstance(obj, tuple) and distance < _LEFT_ALONE:
            (self.shared if distance or len(obj) > HUGE else self.containers).append(obj)
        if not obj:
            return ()
        items = obj.values() if isinstance(obj, dict) else obj
        # A long container of records, such as a history or a table, would cost more than the region.
        if len(obj) > (_FEW if distance else LONG) and not _is_active(next(iter(items)), distance):
            return ()
        return _below(items, distance)

    def _object(self, obj: Any, distance: int) -> Found:
        held = members(obj)
        if is_shared(held.values()):
            return ()
        if not distance:
            self.objects.append(obj) if slots(obj) else self.containers.append(held)
        elif distance < _LEFT_ALONE:
            self.shared.append(obj)
        found = _below((value for name, value in held.items() if name not in _LINKS), distance)
        return [*found, *self._of_class(type(obj))]

    def _module(self, module: Any, distance: int) -> Found:
        self.modules.append(module)
        attributes = vars(module)
        if is_transformer_engines(module):
            # Transformer Engine replays its own state. A subclass may have generators.
            held = [module._modules, module._buffers, module._forward_hooks, module._forward_pre_hooks]
            held += [*module._parameters.values(), *(each for each in attributes.values() if kind_of(each) is Kind.RNG)]
            return _below(held, _OWN)
        self.containers.append(attributes)
        held = [value for name, value in attributes.items() if name not in _LINKS]
        if "_is_fsdp_managed_module" in attributes:
            # FSDP2 swaps the parameters as it gathers and frees them.
            held = [*(value for value in held if value is not module._parameters), *module._parameters.values()]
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
        distance = _VARIABLE + _LEFT_ALONE * any(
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
        (self.arrays if distance % _LEFT_ALONE <= _NEAR else self.distant_arrays).append(array)
        return ()

    def _holder(self, holder: Any, distance: int) -> Found:
        self.holders.append((holder, "_value" if is_a(holder, "keras", "Variable") else "_elem"))
        return [(_OWN, vars(holder).get("_value"))]

    def _view(self, view: Any, distance: int) -> Found:
        return [(distance, view.parent)]

    def _generator(self, generator: Any, distance: int) -> Found:
        self.generators.append(rng.handle_of(generator))
        return ()

    def _nothing(self, obj: Any, distance: int) -> Found:
        return ()


def _below(objects: Iterable[Any], distance: int) -> Found:
    distance += bool(distance)
    return [(distance, obj) for obj in objects if type(obj) not in SCALARS]


def _is_active(item: Any, distance: int) -> bool:
    return callable(item) or kind_of(item) is Kind.RNG or (not distance and kind_of(item) in (Kind.ARRAY, Kind.OBJECT))


def _visit(obj: Any) -> Visit:
    return _visits.get(type(obj)) or _visits.setdefault(type(obj), _visit_for(obj))


def _visit_for(obj: Any) -> Visit:
    if is_a(obj, "torchax.tensor", "Tensor") or is_a(obj, "keras", "Variable"):
        return Reach._holder
    if is_a(obj, "torchax.view", "View"):
        return Reach._view
    if is_a(obj, "torch.nn", "Module") or is_a(obj, "keras", "Layer"):
        return Reach._module
    if isinstance(obj, types.FunctionType):
        return Reach._function
    by_kind: dict[Kind, Visit] = {
        Kind.ARRAY: Reach._array,
        Kind.RNG: Reach._generator,
        Kind.CONTAINER: Reach._container,
        Kind.CODE: Reach._callable,
    }
    if kind_of(obj) in by_kind:
        return by_kind[kind_of(obj)]
    if "__wrapped__" in getattr(obj, "__dict__", ()):
        return Reach._wrapper
    return (
        Reach._object
        if kind_of(obj) is Kind.OBJECT and not is_a(obj, "torch.utils.data", "Dataset")
        else Reach._nothing
    )
